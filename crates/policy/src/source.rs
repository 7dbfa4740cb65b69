//! Where addresses come from, and what a source says when it is asked.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A configured name or address, as `host:port`.
    Upstream(String),
    /// The cluster's own list.
    Endpoints,
    /// This host's apiserver.
    Local,
    /// The addresses that an earlier run left on disk.
    Saved,
}

impl Source {
    pub fn is_upstream(&self) -> bool {
        matches!(self, Source::Upstream(_))
    }

    /// Whether it is an upstream that is given as an address, and not as a name.
    pub fn is_address(&self) -> bool {
        matches!(self, Source::Upstream(name) if name.parse::<SocketAddr>().is_ok())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Source::Upstream(name) => name,
            Source::Endpoints => "endpoints",
            Source::Local => "local",
            Source::Saved => "saved",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub addresses: Vec<SocketAddr>,
    pub ttl: Duration,
    /// Whether it is the whole truth about that family. Only then does an absence count.
    pub covers_v4: bool,
    pub covers_v6: bool,
}

impl Answer {
    pub fn whole(addresses: Vec<SocketAddr>, ttl: Duration) -> Answer {
        Answer {
            addresses,
            ttl,
            covers_v4: true,
            covers_v6: true,
        }
    }

    pub(crate) fn covers(&self, address: SocketAddr) -> bool {
        if address.is_ipv4() {
            self.covers_v4
        } else {
            self.covers_v6
        }
    }
}

/// The addresses that kops publishes before its masters exist.
pub fn is_placeholder(ip: IpAddr) -> bool {
    ip == Ipv4Addr::new(203, 0, 113, 123)
        || ip == Ipv6Addr::new(0xfd00, 0xdead, 0xadd, 0, 0, 0, 0, 0)
}
