//! The order in which a new connection tries the backends.

use std::net::SocketAddr;
use std::time::Duration;

use crate::round_trip::RoundTrip;
use crate::time::ms;

/// The least time for which a dial or a ClientHello goes unanswered before something else is tried.
const ANSWER_OVERDUE: Duration = ms(250);
/// A node's usual handful of connections stays together on its home; hundreds spread out.
const SPILL: usize = 8;

/// Best first. Past `Recovering`, choosing one is failing open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Steady,
    /// A load balancer, when the apiservers behind it are known too.
    Standby,
    Recovering,
    Drained,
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
    /// A SYN or a client's handshake has just gone wrong there, and there is no verdict yet.
    pub(crate) suspected: bool,
    /// It has refused connections for so long that no client should wait for it.
    pub(crate) is_down: bool,
    /// How long a dial or a ClientHello may go unanswered before something else is tried.
    pub(crate) overdue: Duration,
}

impl Route {
    pub(crate) fn new(backend: SocketAddr, tier: Tier, round_trip: RoundTrip) -> Route {
        // In steps, so that the routes do not change with each measurement.
        let wait = round_trip.known().unwrap_or_default() * 2;
        let steps = wait.div_duration_f64(ANSWER_OVERDUE) as u32 + 1;
        Route {
            backend,
            tier,
            preferred: false,
            suspected: false,
            is_down: false,
            overdue: ANSWER_OVERDUE * steps,
        }
    }
}

/// A snapshot of every backend, by tier and then by this node's ranking.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes(Vec<Route>);

impl Routes {
    /// `ranked` is in this node's order of preference, which the sort keeps within each tier.
    pub(crate) fn new(mut ranked: Vec<Route>) -> Routes {
        ranked.sort_by_key(|route| (route.tier, !route.preferred));
        Routes(ranked)
    }

    pub fn backends(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().map(|route| route.backend)
    }

    /// How long a dial or a ClientHello to `backend` may go unanswered.
    pub fn overdue(&self, backend: SocketAddr) -> Duration {
        let route = self.0.iter().find(|route| route.backend == backend);
        route.map_or(ANSWER_OVERDUE, |route| route.overdue)
    }

    /// The highest usable backend.
    pub fn home(&self) -> Option<SocketAddr> {
        let best = self.0.first()?;
        best.tier.is_usable().then_some(best.backend)
    }

    /// The order for one new connection, given how many each backend has now.
    pub fn order(&self, load: impl Fn(SocketAddr) -> usize) -> Vec<Route> {
        let mut order = self.0.clone();
        if let Some(index) = self.spill_target(load) {
            order[..=index].rotate_right(1);
        }
        // The hash would send a client that has just failed straight back to where it did.
        order.sort_by_key(|route| {
            (
                !route.tier.is_usable(),
                route.tier.is_usable() && route.suspected,
            )
        });
        order
    }

    /// The place of the least loaded backend of the best tier, if the first has many more than it.
    fn spill_target(&self, load: impl Fn(SocketAddr) -> usize) -> Option<usize> {
        let first = self.0.first()?;
        let is_peer =
            |route: &&Route| (route.tier, route.preferred) == (first.tier, first.preferred);
        let peers = self.0.iter().take_while(is_peer);
        let (index, least) = peers
            .enumerate()
            .min_by_key(|(_, route)| load(route.backend))?;
        (load(first.backend) >= load(least.backend) + SPILL).then_some(index)
    }

    /// Whether `backend` is in trouble while another is not.
    pub(crate) fn should_leave(&self, backend: SocketAddr) -> bool {
        let route = self.0.iter().find(|route| route.backend == backend);
        let in_trouble = route.is_none_or(|route| route.tier >= Tier::Slow);
        in_trouble && self.0.first().is_some_and(|best| best.tier < Tier::Slow)
    }

    /// Whether a connection cut from `backend` would come back somewhere that evens things out.
    pub(crate) fn worth_moving(
        &self,
        backend: SocketAddr,
        load: impl Fn(SocketAddr) -> usize,
    ) -> bool {
        let load_after_cut = |other| load(other).saturating_sub(usize::from(other == backend));
        let Some(next) = self
            .order(load_after_cut)
            .first()
            .map(|route| route.backend)
        else {
            return false;
        };
        let goes_home = Some(next) == self.home();
        let relieves = load(backend) > load(next) + SPILL + 1;
        next != backend && (goes_home || relieves)
    }
}

/// A node's rendezvous score for a backend.
///
/// It is written out here because it must never change: an upgrade would move every home.
pub(crate) fn rank(identity: &str, backend: SocketAddr) -> u64 {
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let mut hash = format!("{identity} {backend}")
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, fnv);
    // FNV barely spreads its last bytes, which is where addresses differ, so SplitMix64 mixes it.
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}
