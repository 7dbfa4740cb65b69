//! What an operator can choose, and the fixed numbers that the I/O side must share.

use std::net::IpAddr;
use std::time::Duration;

use crate::Source;
use crate::time::{ms, secs};

/// Far more than any control plane has, and few enough to probe and to keep descriptors for.
pub const MAX_BACKENDS: usize = 64;

/// TCP keepalive settings for a connection's backend side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
}

/// The kernel ends an idle dead flow after 10 s. At 10% loss both ways, eight misses in a row have odds of 2 in a million.
pub const KEEPALIVE: Keepalive = Keepalive { idle: secs(2), interval: secs(1), count: 8 };

/// For when the kernel must not do the cutting. 127 is the highest count that Linux takes.
pub const PATIENT_KEEPALIVE: Keepalive = Keepalive { idle: secs(2), interval: secs(5), count: 127 };

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Each as `host:port`. The policy only tells them apart.
    pub upstreams: Vec<String>,
    pub prefer: Option<Prefer>,
    pub discover_endpoints: bool,
    pub load_balancer: bool,
    pub rebalance: Option<Duration>,
    pub timings: Timings,
}

impl Settings {
    /// Every source that is to be looked up.
    pub fn sources(&self) -> Vec<Source> {
        let upstreams = self.upstreams.iter().cloned().map(Source::Upstream);
        let local = self.prefer == Some(Prefer::Local);
        upstreams
            .chain(self.discover_endpoints.then_some(Source::Endpoints))
            .chain(local.then_some(Source::Local))
            .collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefer {
    Address(IpAddr),
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timings {
    /// The longest gap between probes of a backend that carries connections.
    pub probe_interval: Duration,
    /// How long a backend's kernel must be wholly silent.
    pub unreachable_after: Duration,
    /// How long a backend's process must be wholly silent.
    pub frozen_after: Duration,
    /// How long an address must be out of discovery.
    pub retire_after: Duration,
    /// The length of an unhurried drain.
    pub drain: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Timings {
            // As rare as the 2 s promised to an idle watch allows, since every node's probes load the apiservers.
            probe_interval: ms(1100),
            unreachable_after: ms(800),
            frozen_after: secs(3),
            retire_after: secs(30),
            drain: secs(30),
        }
    }
}
