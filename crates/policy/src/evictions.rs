//! Whose connections must move, and on whose witness.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::Backend;
use crate::membership::BackendKind;
use crate::routes::Tier;
use crate::rules::{EvictionRule, Pace, Rule, WitnessRule};
use crate::settings::{Settings, Timings};
use crate::time::{Deadlines, Time, secs};
use crate::verdict::{Cause, Evidence, Verdict};
use crate::witness::{Witness, find_witness, is_same_master, readyz_counts_from};

const ONE_EVICTION_IN: Duration = secs(60);
const SECOND_EVICTION_EVIDENCE: Duration = secs(15);
/// An etcd that serves reads within this time is slow, and not lost.
const SLOW_READ: Duration = secs(3);

/// The decision to move one backend's connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Eviction {
    pub(crate) cause: Cause,
    pub(crate) witness: SocketAddr,
    /// The first suspicion.
    pub(crate) since: Time,
    /// How long the drain may take. Zero is a reset.
    pub(crate) span: Duration,
    /// Whether it counts towards the limit of one a minute.
    is_limited: bool,
}

impl Eviction {
    pub(crate) fn of_dead_flow(witness: SocketAddr, since: Time) -> Eviction {
        Eviction {
            cause: Cause::DeadFlow,
            witness,
            since,
            span: Duration::ZERO,
            is_limited: false,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Evictions {
    current: BTreeMap<SocketAddr, Eviction>,
    limit: EvictionLimit,
    /// When the proxy began to stop, and when it will exit.
    stopping: Option<(Time, Time)>,
}

/// Keeps one kind of client from being moved on again and again.
#[derive(Debug, Default)]
pub(crate) struct EvictionLimit {
    last: Option<LimitedCut>,
}

/// A cut for a fault that overload can cause, and which could therefore set off the next.
#[derive(Clone, Copy, Debug)]
struct LimitedCut {
    at: Time,
    backend: SocketAddr,
    trouble_since: Time,
}

impl Evictions {
    fn of(&self, backend: SocketAddr) -> Option<Eviction> {
        self.current.get(&backend).copied()
    }

    pub(crate) fn stop_within(&mut self, span: Duration, now: Time) {
        self.stopping = Some((now, now + span));
    }

    /// The backend's own, or the proxy's exit if that comes sooner. The fence has no part in that.
    pub(crate) fn for_relay(&self, backend: SocketAddr, now: Time) -> Option<Eviction> {
        let exit = self.stopping.map(|(since, end)| Eviction {
            cause: Cause::Stopping,
            // It needs none, since staying is no choice.
            witness: backend,
            since,
            span: end - now,
            is_limited: false,
        });
        let both = self.of(backend).into_iter().chain(exit);
        both.min_by_key(|eviction| (eviction.cause == Cause::Rebalance, eviction.span))
    }

    /// Decides afresh for every backend, so that each cut rests on the evidence of its moment.
    ///
    /// Gives each backend whose drains must be planned anew.
    pub(crate) fn review(
        &mut self,
        backends: &[Backend<'_>],
        home: Option<SocketAddr>,
        settings: &Settings,
        now: Time,
        deadlines: &mut Deadlines,
    ) -> Vec<SocketAddr> {
        let home = backends
            .iter()
            .find(|backend| Some(backend.address()) == home);
        let mut decided = BTreeMap::new();
        let mut changed = Vec::new();
        for backend in backends.iter().filter(|each| each.has_relayed_clients) {
            let former = self.of(backend.address());
            let wanted = match grounds(backend) {
                Some(rule) => {
                    let case = Case {
                        suspect: backend,
                        backends,
                        rule,
                        ongoing: former,
                    };
                    case.decide(&self.limit, &settings.timings, now, deadlines)
                }
                None => {
                    home.and_then(|home| self.by_preference(backend, home, backends, settings, now))
                }
            };
            let plan = |eviction: Eviction| (eviction.cause, eviction.span);
            if former.map(plan) != wanted.map(plan) {
                changed.push(backend.address());
            }
            if let Some(eviction) = wanted {
                decided.insert(backend.address(), eviction);
            }
        }
        self.current = decided;
        changed
    }

    /// A connection to `backend` has been cut for `eviction`.
    pub(crate) fn carried_out(&mut self, backend: SocketAddr, eviction: Eviction, now: Time) {
        self.limit.carried_out(backend, eviction, now);
    }

    /// A move that no fault calls for: to the preferred backend, past a load balancer, or back home.
    fn by_preference(
        &self,
        backend: &Backend<'_>,
        home: &Backend<'_>,
        backends: &[Backend<'_>],
        settings: &Settings,
        now: Time,
    ) -> Option<Eviction> {
        // Its connections work, and one that was cut could not come back.
        if backend.fails_new_connections() {
            return None;
        }
        // Behind a load balancer, nothing could free a client from a master that freezes.
        let skips_balancer =
            backend.member.is_balancer() && home.member.kind == BackendKind::Master;
        let (cause, span) = if (home.is_preferred() || skips_balancer) && !backend.is_preferred() {
            let steady = home.is_settled() && home.is_trusted(now);
            steady.then_some((Cause::Preferred, settings.timings.drain))?
        } else {
            let span = settings.rebalance?;
            let mut routed = backends
                .iter()
                .filter(|backend| backend.assessment.verdict != Verdict::Unroutable);
            let all_settled = routed.all(Backend::is_settled);
            all_settled.then_some((Cause::Rebalance, span))?
        };
        let ongoing = self
            .of(backend.address())
            .filter(|current| current.cause == cause);
        let since = ongoing.map_or(now, |current| current.since);
        Some(Eviction {
            cause,
            witness: home.address(),
            since,
            span,
            is_limited: false,
        })
    }
}

/// A backend whose fault gives grounds to move its clients.
pub(crate) struct Case<'a> {
    pub(crate) suspect: &'a Backend<'a>,
    pub(crate) backends: &'a [Backend<'a>],
    pub(crate) rule: EvictionRule,
    /// What the last review decided for those clients.
    pub(crate) ongoing: Option<Eviction>,
}

impl Case<'_> {
    pub(crate) fn decide(
        &self,
        limit: &EvictionLimit,
        timings: &Timings,
        now: Time,
        deadlines: &mut Deadlines,
    ) -> Option<Eviction> {
        let Case {
            suspect,
            backends,
            rule,
            ongoing,
        } = *self;
        let is_draining =
            ongoing.is_some_and(|ongoing| ongoing.cause == rule.cause && !ongoing.span.is_zero());
        let witness = match find_witness(rule.witness, suspect, backends, now, deadlines) {
            Witness::Confirmed(witness) => witness,
            Witness::Unconfirmed(witness) if is_draining => witness,
            Witness::Unconfirmed(_) | Witness::None => return None,
        };
        let since = match suspect.member.retired_at {
            Some(retired_at) if rule.cause == Cause::Retired => retired_at,
            _ if rule.cause == Cause::Drained => {
                let begun = ongoing.filter(|_| is_draining);
                begun.map_or(now, |ongoing| ongoing.since)
            }
            _ => suspect.assessment.since,
        };
        let mut pace = rule.pace;
        if rule.is_limited && limit.follows_another(suspect, backends, now) {
            if !deadlines.has_come(since + SECOND_EVICTION_EVIDENCE) {
                return None;
            }
            pace = Pace::Drain;
        }
        Some(Eviction {
            cause: rule.cause,
            witness,
            since,
            span: match pace {
                Pace::Reset => Duration::ZERO,
                Pace::DrainWithin(span) => span,
                Pace::Drain => timings.drain,
            },
            is_limited: rule.is_limited,
        })
    }
}

impl EvictionLimit {
    pub(crate) fn carried_out(&mut self, backend: SocketAddr, eviction: Eviction, now: Time) {
        if eviction.is_limited {
            self.last = Some(LimitedCut {
                at: now,
                backend,
                trouble_since: eviction.since,
            });
        }
    }

    /// Whether a limited cut within the last minute was for some other trouble than the suspect's.
    fn follows_another(&self, suspect: &Backend<'_>, backends: &[Backend<'_>], now: Time) -> bool {
        let Some(last) = self.last else {
            return false;
        };
        if now - last.at >= ONE_EVICTION_IN {
            return false;
        }
        if last.backend == suspect.address() {
            return last.trouble_since != suspect.assessment.since;
        }
        let all = || backends.iter().map(|each| (each.address(), each.seen));
        let own = (suspect.address(), suspect.seen);
        !all().any(|other| other.0 == last.backend && is_same_master(own, other, all(), now))
    }
}

/// The rule by which this backend's connections must move, if they must.
fn grounds(backend: &Backend<'_>) -> Option<EvictionRule> {
    // Any probe but a SYN may have met another apiserver than the clients did.
    let is_about_clients = |rule: &EvictionRule| {
        !backend.member.is_balancer() || rule.witness == WitnessRule::AcceptsSyns
    };
    match backend.rule().relay {
        Some(rule) if is_about_clients(&rule) => Some(rule),
        _ if backend.is_drained => backend.drain_rule()?.relay,
        _ if backend.is_retired() => Rule::of(Verdict::Retired, &Evidence::OutOfDiscovery).relay,
        _ => None,
    }
}

/// Whether the backend has clients that its trouble, or what that may turn into, would move.
pub(crate) fn needs_witness(backend: &Backend<'_>) -> bool {
    let rule = backend.rule();
    if backend.member.is_balancer() {
        false
    } else if rule.relay.is_some() {
        let may_lose_pods = rule.for_pods().is_some() && !has_slow_etcd(backend);
        backend.has_relayed_clients || (backend.has_pods() && may_lose_pods)
    } else {
        // One that is worse than slow has its verdict already, and is only avoided.
        backend.has_clients() && rule.tier <= Tier::Slow
    }
}

/// Its pods stay, maybe for hours. A fleet must not ask for witnesses all that time.
fn has_slow_etcd(backend: &Backend<'_>) -> bool {
    let (reads, assessment) = (&backend.seen.reads, &backend.assessment);
    assessment.evidence.blames_etcd()
        && reads.has_served_since(assessment.since)
        && (reads.hang).is_none_or(|hang| hang.until - hang.sent <= SLOW_READ)
}

/// If a witness may soon be needed against this backend, the time from which `/readyz` can make one.
pub(crate) fn witness_mark(backend: &Backend<'_>, now: Time) -> Option<Time> {
    let is_in_trouble = backend.has_fault() || backend.seen.trouble_since.is_some();
    if is_in_trouble && needs_witness(backend) {
        Some(readyz_counts_from(backend, now))
    } else if backend.has_relayed_clients {
        backend.member.retired_at
    } else {
        None
    }
}
