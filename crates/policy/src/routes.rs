//! The order in which a new connection tries the backends.

use std::net::SocketAddr;

/// A node's usual handful of connections stays together on its home; hundreds spread out.
const SPILL: usize = 8;

/// Best first. Past `Recovering`, choosing one is failing open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Steady,
    /// A load balancer, when the apiservers behind it are known too.
    Standby,
    Recovering,
    Unprobed,
    Retired,
    Slow,
    ShuttingDown,
    NotReady,
    Foreign,
    Frozen,
    Unreachable,
}

impl Tier {
    pub(crate) fn is_usable(self) -> bool {
        self <= Tier::Recovering
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub backend: SocketAddr,
    pub(crate) tier: Tier,
    pub(crate) preferred: bool,
}

/// A snapshot of every backend, by tier and then by this node's ranking.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes(pub(crate) Vec<Route>);

impl Routes {
    /// The highest usable backend.
    pub fn home(&self) -> Option<SocketAddr> {
        self.0.first().filter(|route| route.tier.is_usable()).map(|route| route.backend)
    }

    /// The order for one new connection, given how many each backend has now.
    pub fn order(&self, load: impl Fn(SocketAddr) -> usize) -> Vec<Route> {
        let mut order = self.0.clone();
        if let Some(home) = self.0.first().filter(|home| !home.preferred) {
            let peers = self.0.iter().take_while(|route| route.tier == home.tier);
            let least = peers.map(|route| load(route.backend)).zip(0..).min();
            if let Some((_, index)) = least.filter(|(least, _)| load(home.backend) >= least + SPILL) {
                order[..=index].rotate_right(1);
            }
        }
        order
    }

    /// Whether a ClientHello that `backend` has not answered should be replayed to another.
    pub fn should_leave(&self, backend: SocketAddr) -> bool {
        let tier = self.0.iter().find(|route| route.backend == backend).map_or(Tier::Unreachable, |route| route.tier);
        tier >= Tier::Slow && self.0.first().is_some_and(|best| best.tier < Tier::Slow)
    }

    /// Whether a connection cut from `backend` would come back somewhere that evens things out.
    pub(crate) fn worth_moving(&self, backend: SocketAddr, load: impl Fn(SocketAddr) -> usize) -> bool {
        let without = |other| load(other).saturating_sub(usize::from(other == backend));
        self.order(without).first().is_some_and(|next| {
            next.backend != backend
                && (Some(next.backend) == self.home() || load(backend) > load(next.backend) + SPILL + 1)
        })
    }
}

/// A node's rendezvous score for a backend. It must not change between releases, or an upgrade would move every home.
pub(crate) fn rank(identity: &str, backend: SocketAddr) -> u64 {
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let mut hash = format!("{identity} {backend}").bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
    // FNV barely spreads its last bytes, which is where addresses differ: finish with SplitMix64's mixer.
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}
