//! What an operator can choose, and the fixed numbers that the I/O side must share.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::source::Source;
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

impl Keepalive {
    /// The kernel ends an idle dead flow after 10 s, unless the policy has found it sooner.
    pub const STRICT: Keepalive = Keepalive {
        idle: secs(1),
        interval: secs(1),
        count: 9,
    };

    /// For a path that loses packets. At 20% loss both ways, this many misses in a row have odds
    /// of 1 in 100,000 million.
    pub const LOSSY: Keepalive = Keepalive {
        count: 25,
        ..Keepalive::STRICT
    };

    /// For when the kernel must not do the cutting. 127 is the highest count that Linux takes.
    pub const LENIENT: Keepalive = Keepalive {
        idle: secs(1),
        interval: secs(5),
        count: 127,
    };
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Each as `host:port`. The policy only tells them apart.
    pub upstreams: Vec<String>,
    pub prefer: Option<Prefer>,
    pub discover_endpoints: bool,
    /// The `kubernetes` Service, to ask for the cluster's list while no backend can be reached.
    pub service: Option<SocketAddr>,
    /// Whether the upstreams are load balancers. With `None`, the cluster's list tells.
    pub load_balancer: Option<bool>,
    /// It needs `discover_endpoints`, to know where the Service leads.
    pub fence: Switch,
    pub rebalance: Option<Duration>,
    pub timings: Timings,
}

impl Settings {
    /// Every source that is to be looked up.
    pub fn sources(&self) -> Vec<Source> {
        let mut sources: Vec<_> = self
            .upstreams
            .iter()
            .cloned()
            .map(Source::Upstream)
            .collect();
        if self.discover_endpoints {
            sources.push(Source::Endpoints);
        }
        if self.prefer == Some(Prefer::Local) {
            sources.push(Source::Local);
        }
        sources
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Switch {
    #[default]
    Off,
    /// On where it can work. Nobody has asked for it, so it is no fault where it cannot.
    Auto,
    On,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefer {
    Address(IpAddr),
    Local,
    Nearest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timings {
    /// The longest that a backend with connections goes unasked. The default depends on the probe.
    pub probe_interval: Option<Duration>,
    /// How long a backend's kernel must be wholly silent.
    pub unreachable_after: Duration,
    /// How long a backend's process must be wholly silent. The default depends on the probe.
    pub frozen_after: Option<Duration>,
    /// How long a backend must have served nobody, before the fence resets its flows.
    pub fence_after: Duration,
    /// How long an address must be out of discovery.
    pub retire_after: Duration,
    /// The length of an unhurried drain.
    pub drain: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Timings {
            probe_interval: None,
            unreachable_after: ms(725),
            frozen_after: None,
            // Half a second more than the trouble that must cut no pod. A leader survives 5 s.
            fence_after: ms(3500),
            retire_after: secs(30),
            drain: secs(30),
        }
    }
}

/// Every node's probes load the apiservers, so each is as rare as the promises allow.
impl Timings {
    pub(crate) fn ping_interval(&self) -> Duration {
        self.probe_interval.unwrap_or(ms(500))
    }

    /// For a backend whose only clients are pods, which wait for `fence_after` anyway. On the
    /// defaults, the two leave 150 ms of the 4.5 s in which pods are freed.
    pub(crate) fn ping_interval_for_pods(&self) -> Duration {
        let default = (self.fence_after / 4).clamp(ms(500), ms(850));
        self.probe_interval.unwrap_or(default)
    }

    /// Between two of `/readyz`, where there are no PINGs.
    pub(crate) fn request_interval(&self) -> Duration {
        self.probe_interval.unwrap_or(ms(1100))
    }

    /// A little over the 2 s pause that must cut nothing.
    pub(crate) fn frozen_after_ping(&self) -> Duration {
        self.frozen_after.unwrap_or(ms(2250))
    }

    /// Longer, since a request can also be waiting for etcd.
    pub(crate) fn frozen_after_request(&self) -> Duration {
        self.frozen_after.unwrap_or(secs(3))
    }
}
