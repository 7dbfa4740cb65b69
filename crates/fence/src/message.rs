//! What goes to the helper and back, as one line of JSON each.
//!
//! A hand-over holds [`Counts`] and [`Fault`] too, so those two are part of a stored format.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The rules match for this long after an order has renewed their lease.
pub const LEASE: Duration = Duration::from_millis(2500);
/// An order that has waited for longer renews nothing. So no rule matches 3 s after either process
/// has stopped.
const FRESH: Duration = Duration::from_millis(500);

/// What the packets of any kube-lifeline on the node have in common. They are never rejected.
#[derive(Clone, Copy)]
pub struct Signature {
    pub ttl: u8,
    /// The socket's `SO_PRIORITY`.
    pub priority: u32,
}

/// It replaces the last one.
#[derive(Debug, Deserialize, Serialize)]
pub struct Order {
    #[serde(flatten)]
    pub(crate) targets: Targets,
    /// On the clock that both processes share. An order may wait while the helper is stopped.
    expires: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Targets {
    pub service: Option<SocketAddr>,
    pub masters: Vec<SocketAddr>,
    /// The tap is open while there is one of these, and sees only their flows.
    pub suspects: Vec<SocketAddr>,
    /// Each flow that leads to one of these suspects is reset at a quiet moment, within this time
    /// of the first order that names it.
    pub draining: BTreeMap<SocketAddr, Duration>,
    /// Flows that are addressed to one of these are reset.
    pub rejected: Vec<SocketAddr>,
    /// Those of them that are also reset behind NAT.
    pub dead: Vec<SocketAddr>,
    pub detour: Option<Detour>,
    /// A connection that would be detoured, but has sent its SYN to one of these, starts afresh.
    pub unreachable: Vec<SocketAddr>,
    /// The masters' flows are to be counted, once. That walks conntrack's whole table.
    pub wants_count: bool,
    /// Someone waits for a fresh [`PodCover`].
    pub wants_survey: bool,
    /// This fence could do no good now, so any other on the node may take over.
    pub yields: bool,
}

/// Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Detour {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Order {
    pub fn new(targets: Targets) -> Order {
        Order {
            targets,
            expires: since_boot() + FRESH + LEASE,
        }
    }

    pub(crate) fn has_expired(&self) -> bool {
        since_boot() >= self.expires
    }

    /// Whether a lease that began now would end before this order does.
    pub(crate) fn covers_a_lease(&self) -> bool {
        since_boot() + LEASE <= self.expires
    }
}

pub(crate) fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub type HelperReply = Result<HelperReport, Fault>;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct HelperReport {
    #[serde(flatten)]
    pub counts: Counts,
    /// Another fence is at work on the node, so the order was not carried out.
    pub stands_by: bool,
    /// Since the last report.
    pub freed: Vec<Freed>,
    /// For each master, if they have been counted since the last report.
    pub flows: Option<BTreeMap<SocketAddr, usize>>,
    /// The suspects that have served a flow since the last report, and how long ago.
    pub served: BTreeMap<SocketAddr, Duration>,
    /// `None` until the first survey has ended.
    pub cover: Option<PodCover>,
}

/// What the fence can do for this node's pods, as their own sockets show it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct PodCover {
    /// `None` until a pod has been seen to use the Service.
    pub path: Option<PodPath>,
    /// Whether there may be pods whose processes the helper cannot see.
    pub is_blind: bool,
    /// The pods whose flows cross neither netfilter nor a link of this host's.
    pub out_of_reach: Vec<String>,
    /// Why there can be no tap.
    pub tap_fault: Option<i32>,
    /// Why there can be no `connect` program, on a path that needs one.
    pub detour_fault: Option<DetourFault>,
}

/// Each needs more of the fence than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum PodPath {
    /// Netfilter translates the Service.
    Netfilter,
    /// Netfilter sees a flow only when a master has been chosen for it.
    TranslatesEarlier,
    BypassesNetfilter,
}

/// A number is the system's code for the error.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum DetourFault {
    NoCapability,
    NoCgroup,
    /// No use of `bpf` is allowed.
    Forbidden(i32),
    /// The kernel does not take the program, or not on that cgroup.
    Refused(i32),
}

/// An open flow of this client's has been reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Freed {
    pub server: SocketAddr,
    pub client: IpAddr,
}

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
    fn an_order_that_has_waited_renews_no_lease() {
        let after = |wait| Order {
            expires: since_boot() + FRESH + LEASE - wait,
            targets: Targets::default(),
        };
        let fate = |order: Order| (order.covers_a_lease(), order.has_expired());
        assert_eq!(fate(after(Duration::ZERO)), (true, false));
        assert_eq!(fate(after(FRESH * 2)), (false, false));
        assert_eq!(fate(after(FRESH + LEASE)), (false, true));
    }
}
