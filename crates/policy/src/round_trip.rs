//! The measured round trip to a backend, with which every wait grows.

use std::time::Duration;

use crate::time::{ms, secs};

/// A satellite link. Until a round trip has been measured, it may be this long.
const SLOWEST_LINK: Duration = ms(1500);
/// A round trip measured under congestion must not put failover off for long.
const LONGEST: Duration = secs(2);
/// A little over the kernel's first retransmission.
pub(crate) const ACK_OVERDUE: Duration = ms(250);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RoundTrip(Option<Duration>);

impl RoundTrip {
    pub(crate) fn measured(time: Duration) -> RoundTrip {
        RoundTrip(Some(time.min(LONGEST)))
    }

    pub(crate) fn known(self) -> Option<Duration> {
        self.0
    }

    /// The time to allow for one exchange on a connection that is open.
    pub(crate) fn exchange(self) -> Duration {
        self.0.unwrap_or(SLOWEST_LINK) * 2
    }

    /// How long bytes may go unacknowledged before SYN probes are sent.
    pub(crate) fn ack_overdue(self) -> Duration {
        ACK_OVERDUE.max(self.0.unwrap_or_default() * 2 + ms(50))
    }

    /// The time to allow for TCP, the two flights of TLS 1.2, and a request.
    pub(crate) fn new_connection(self) -> Duration {
        self.exchange() * 2
    }
}
