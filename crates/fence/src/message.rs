//! What goes to the helper and back, as one line of JSON each.
//!
//! A helper outlasts the upgrades of its proxy, so every later release must still speak this.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// How long an order holds. Only the next one renews it, so a stopped process fences nothing.
pub const LIFETIME: Duration = Duration::from_secs(3);

/// It replaces the last one.
#[derive(Debug, Deserialize, Serialize)]
pub struct Order {
    pub(crate) dead: Vec<SocketAddr>,
    pub(crate) detour: Option<Detour>,
    /// On the clock that both processes share. An order may wait while the helper is stopped.
    expires: Duration,
}

/// Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Detour {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Order {
    pub fn new(dead: Vec<SocketAddr>, detour: Option<Detour>) -> Order {
        Order {
            dead,
            detour,
            expires: since_boot() + LIFETIME,
        }
    }

    /// Never more than [`LIFETIME`], whatever the sender says.
    pub(crate) fn time_left(&self) -> Duration {
        self.expires.saturating_sub(since_boot()).min(LIFETIME)
    }
}

fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub type HelperReply = Result<Counts, Fault>;

/// Of flows, since the last report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Counts {
    pub reset: u64,
    pub detoured: u64,
}

/// Why there is no fence. A number is the system's code for the error.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Fault {
    NoCapability,
    NotStarted(i32),
    Nftables(i32),
    Conntrack(i32),
    RawSocket(i32),
}

pub(crate) fn code(error: impl Into<io::Error>) -> i32 {
    error.into().raw_os_error().unwrap_or(libc::EPROTO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_cannot_ask_for_more_than_its_lifetime_and_an_old_one_has_none_left() {
        let expiring = |expires| Order {
            expires,
            ..Order::new(Vec::new(), None)
        };
        assert_eq!(expiring(Duration::MAX).time_left(), LIFETIME);
        assert_eq!(expiring(since_boot()).time_left(), Duration::ZERO);
    }
}
