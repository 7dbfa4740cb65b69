//! What each verdict does. Routes, evictions and the fence all read it here.

use std::time::Duration;

use crate::routes::Tier;
use crate::time::{ms, secs};
use crate::verdict::{Cause, Evidence, Verdict};

/// An apiserver's etcd check can be 2 s stale, so an earlier pass may date from before a stall
/// that hits them all.
pub(crate) const WITNESS_AFTER: Duration = secs(3);
/// Late in the hang of a read, with just the time left to ask the suspect once more.
pub(crate) const READ_WITNESS_AFTER: Duration = ms(2250);
/// What is left of the promised 8 s after 3 s of stale passes, one gap between probes, and the wait
/// for a witness.
const SHORT_DRAIN: Duration = ms(800);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule {
    /// Its rank for the relay's new connections.
    pub(crate) tier: Tier,
    /// How the relay's connections leave it. With `None`, they stay.
    pub(crate) relay: Option<EvictionRule>,
    pub(crate) pods: Pods,
}

/// What the fence does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pods {
    LeftAlone,
    /// New connections to the Service go elsewhere.
    Avoid,
    /// The same, and its flows are reset at this pace, on the witness that the relay needs.
    Evicted(Pace),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct EvictionRule {
    pub(crate) cause: Cause,
    pub(crate) pace: Pace,
    pub(crate) witness: WitnessRule,
    /// Overload can cause the fault, so one eviction could set off the next.
    pub(crate) is_limited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pace {
    /// No reply is on its way that a drain could wait for.
    Reset,
    DrainWithin(Duration),
    /// Over `timings.drain`.
    Drain,
}

/// What another master must have done since the trouble began.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WitnessRule {
    /// Accepted SYNs at both ends of the burst.
    AcceptsSyns,
    /// Answered `/readyz`, if only to deny our probes.
    Answers,
    /// Given 200. One that only denies our probes may be just as unready.
    IsReady,
    /// Served a read, just now.
    ServesReads,
    /// Given 200, and served a read. A read each second from a whole fleet would fill its queue too.
    HasRoom,
    /// Answered `/readyz`, and be in discovery still.
    IsListed,
    /// Nothing: it need only be usable. Probes for more would load the masters that are left.
    CanTakeOver,
}

impl Rule {
    pub(crate) fn of(verdict: Verdict, evidence: &Evidence) -> Rule {
        use Pace::{Drain, DrainWithin, Reset};
        use Pods::{Avoid, Evicted, LeftAlone};
        use WitnessRule::{
            AcceptsSyns, Answers, CanTakeOver, HasRoom, IsListed, IsReady, ServesReads,
        };

        let evict = |cause, pace, witness, is_limited| {
            Some(EvictionRule {
                cause,
                pace,
                witness,
                is_limited,
            })
        };
        let (limited, unlimited) = (true, false);
        let is_unprobed = *evidence == Evidence::NotProbedYet;
        let read_hangs = *evidence == Evidence::ReadHangs;
        // The last binary's evidence is not carried over, and its rejections must go on.
        let may_lack_etcd = evidence.blames_etcd() || *evidence == Evidence::BeforeUpgrade;
        let short_drain = DrainWithin(SHORT_DRAIN);
        let avoid = if evidence.is_about_this_node() {
            LeftAlone
        } else {
            Avoid
        };

        #[rustfmt::skip]
        let (tier, pods, relay) = match verdict {
            Verdict::Unknown if is_unprobed    => (Tier::Unprobed,     LeftAlone,      None),
            Verdict::Unknown                   => (Tier::Steady,       LeftAlone,      None),
            Verdict::Ready                     => (Tier::Steady,       LeftAlone,      None),
            Verdict::Drained                   => (Tier::Drained,      Evicted(Drain), evict(Cause::Drained,      Drain,       CanTakeOver, unlimited)),
            Verdict::Retired                   => (Tier::Retired,      LeftAlone,      evict(Cause::Retired,      Drain,       IsListed,    unlimited)),
            Verdict::Slow                      => (Tier::Slow,         avoid,          None),
            Verdict::QueueFull                 => (Tier::Slow,         LeftAlone,      evict(Cause::QueueFull,    Drain,       HasRoom,     limited)),
            Verdict::ShuttingDown              => (Tier::ShuttingDown, Evicted(Drain), evict(Cause::ShuttingDown, Drain,       Answers,     unlimited)),
            Verdict::NotReady if read_hangs    => (Tier::NotReady,     Evicted(Reset), evict(Cause::NotReady,     Reset,       ServesReads, limited)),
            Verdict::NotReady if may_lack_etcd => (Tier::NotReady,     Evicted(Reset), evict(Cause::NotReady,     short_drain, IsReady,     limited)),
            Verdict::NotReady                  => (Tier::NotReady,     Avoid,          evict(Cause::NotReady,     short_drain, IsReady,     limited)),
            Verdict::RejectsNode               => (Tier::NotReady,     LeftAlone,      evict(Cause::RejectsNode,  short_drain, IsReady,     unlimited)),
            Verdict::OddAnswer                 => (Tier::NotReady,     avoid,          None),
            Verdict::Foreign                   => (Tier::Foreign,      avoid,          None),
            Verdict::NotAccepting              => (Tier::Frozen,       Avoid,          None),
            Verdict::Frozen                    => (Tier::Frozen,       Evicted(Reset), evict(Cause::Frozen,       Reset,       Answers,     limited)),
            Verdict::MtuBlackhole              => (Tier::Frozen,       Evicted(Reset), evict(Cause::MtuBlackhole, Reset,       Answers,     limited)),
            Verdict::Unreachable               => (Tier::Unreachable,  Evicted(Reset), evict(Cause::Unreachable,  Reset,       AcceptsSyns, unlimited)),
            Verdict::Unroutable                => (Tier::Unreachable,  LeftAlone,      evict(Cause::Unreachable,  Reset,       AcceptsSyns, unlimited)),
        };
        Rule { tier, relay, pods }
    }

    /// How pods' flows leave it. With `None`, they stay.
    pub(crate) fn for_pods(self) -> Option<EvictionRule> {
        match self.pods {
            Pods::LeftAlone | Pods::Avoid => None,
            Pods::Evicted(pace) => Some(EvictionRule {
                pace,
                ..self.relay?
            }),
        }
    }
}

impl Verdict {
    /// Whether an operator should be warned of it.
    pub fn is_trouble(self) -> bool {
        self.is_bad() || Rule::of(self, &Evidence::BeforeUpgrade).tier == Tier::Slow
    }

    /// Whether the backend is to blame for being unable to serve this node.
    pub fn is_bad(self) -> bool {
        self != Verdict::Unroutable && Rule::of(self, &Evidence::BeforeUpgrade).tier > Tier::Slow
    }
}
