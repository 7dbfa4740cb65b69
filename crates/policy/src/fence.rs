//! The fence: what becomes of the clients that do not go through the relay.
//!
//! A pod can connect at any moment, so every apiserver that is listed is taken to have some, until
//! they are rejected. That gets each one probed and witnessed like one with relayed clients.

mod detour;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

use self::detour::{Detours, answers};
use crate::action::{Draining, FenceOrders, Rejection};
use crate::backend::{Backend, BehindFence, Excuse};
use crate::evictions::{Case, Eviction, EvictionLimit};
use crate::gauges::Gauges;
use crate::membership::BackendKind;
use crate::rules::{EvictionRule, Pace, Pods};
use crate::settings::{Settings, Switch};
use crate::time::{Deadlines, Time, jitter, ms, secs};
use crate::verdict::{Cause, Verdict};

/// By then a rejected backend's idle clients have had their nudges.
const NUDGES_TAKE: Duration = secs(5);
/// An unlisted backend has had no new client for much longer than this.
const RECOUNT_UNLISTED: Duration = secs(10);
/// Long enough for a backend that has recovered to answer a probe.
const AFTER_A_LAPSE: Duration = ms(1500);
/// The helper gets an order a little late, and may need two tries at a busy flow.
const DRAIN_OVERRUNS: Duration = secs(2);

#[derive(Clone, Copy, Debug)]
enum Stage {
    Draining {
        eviction: Eviction,
        ends: Time,
    },
    /// A master that an operator has drained works, and may be the only one that some client dials.
    /// So it is never rejected.
    Drained,
    Rejected {
        rejection: Rejection,
        since: Time,
    },
}

#[derive(Debug, Default)]
pub(crate) struct FencePolicy {
    detours: Detours,
    stages: BTreeMap<SocketAddr, Stage>,
    /// Pods have their own, or a pause that moved only the relay would hold them on a dead master.
    limit: EvictionLimit,
    /// Nothing is rejected before this.
    resumes: Time,
}

/// What one review is told of the other concerns.
pub(crate) struct Survey<'a> {
    /// In this node's order.
    pub(crate) backends: &'a [Backend<'a>],
    pub(crate) settings: &'a Settings,
    pub(crate) gauges: &'a dyn Gauges,
    pub(crate) now: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Review {
    pub(crate) orders: FenceOrders,
    pub(crate) behind_fence: BTreeMap<SocketAddr, BehindFence>,
}

impl FencePolicy {
    pub(crate) fn review(
        &mut self,
        survey: &Survey<'_>,
        deadlines: &mut Deadlines,
        rng: &mut Rng,
    ) -> Review {
        let apiservers = apiservers(survey);
        self.detours.observe(&apiservers, survey.now);

        let mut review = Review::default();
        let mut former = std::mem::take(&mut self.stages);
        for backend in &apiservers {
            let address = backend.address();
            let stage = former.remove(&address);
            let stage = self.next_stage(backend, stage, &apiservers, survey, deadlines, rng);
            self.stages.extend(stage.map(|stage| (address, stage)));
            review.orders.draining.extend(quiet_drain(backend, stage));
            if let Some(Stage::Rejected { rejection, .. }) = stage {
                review.orders.rejected.push(rejection);
                review.behind_fence.insert(address, BehindFence::Rejected);
            } else if may_have_pods(backend, survey) {
                review.behind_fence.insert(address, BehindFence::Watched);
            }
        }
        self.guard_service(&apiservers, survey, deadlines, &mut review.orders);
        let is_suspect =
            |backend: &&&Backend<'_>| self.is_suspect(backend, &review, survey, deadlines);
        let suspects = apiservers.iter().filter(is_suspect);
        review.orders.suspects = suspects.map(|backend| backend.address()).collect();
        review
    }

    /// Watching costs each of the node's packets a little, so it ends when no reset is to come.
    fn is_suspect(
        &self,
        backend: &Backend<'_>,
        review: &Review,
        survey: &Survey<'_>,
        deadlines: &mut Deadlines,
    ) -> bool {
        let (address, rule) = (backend.address(), backend.rule());
        if let Some(&Stage::Rejected { since, .. }) = self.stages.get(&address) {
            return review.orders.rejected_behind_service.contains(&address)
                || !deadlines.has_come(since + NUDGES_TAKE);
        }
        if (review.orders.draining.iter()).any(|each| each.backend == address) {
            return true;
        }
        // A master that has vanished or frozen is slow first.
        let may_be_failing =
            backend.assessment.verdict == Verdict::Slow && rule.pods == Pods::Avoid;
        (may_be_failing || rule.for_pods().is_some())
            && review.behind_fence.contains_key(&address)
            && !survey.gauges.is_here(address)
    }

    fn next_stage(
        &mut self,
        backend: &Backend<'_>,
        stage: Option<Stage>,
        apiservers: &[&Backend<'_>],
        survey: &Survey<'_>,
        deadlines: &mut Deadlines,
        rng: &mut Rng,
    ) -> Option<Stage> {
        let (address, now) = (backend.address(), survey.now);
        let rule = rule_for_pods(backend)?;
        let is_wish = rule.cause == Cause::Drained;
        if survey.gauges.is_here(address) {
            return None;
        }
        // One that is slow will do, as all are when the dead master was etcd's leader.
        let mut better = apiservers
            .iter()
            .filter(|other| answers(other, now) && self.detours.is_better(other, backend));
        let draining = match stage {
            Some(Stage::Drained) if is_wish => return stage,
            Some(Stage::Rejected { since, .. }) if !is_wish => {
                // `/readyz` can go on failing for seconds after etcd is back.
                let has_recovered = backend.assessment.evidence.blames_etcd()
                    && backend.seen.reads.has_served_since(since);
                let holds = !has_recovered && better.next().is_some();
                return stage.filter(|_| holds);
            }
            // The end of an operator's drain is no ground to reject a master that then shuts down.
            Some(Stage::Draining { eviction, ends })
                if is_wish == (eviction.cause == Cause::Drained) =>
            {
                Some((eviction, ends))
            }
            _ => None,
        };
        // The witness may be a load balancer on this host, which answers with the link down.
        if !better.any(|other| !other.seen.kernel.awaits_syn_ack)
            || !has_lasted(backend, rule, survey, deadlines)
        {
            return None;
        }

        let case = Case {
            suspect: backend,
            backends: survey.backends,
            rule,
            ongoing: draining.map(|(eviction, _)| eviction),
        };
        let eviction = case.decide(&self.limit, &survey.settings.timings, now, deadlines)?;
        let ends = match draining {
            Some((_, ends)) if is_wish => ends,
            Some((_, ends)) => ends.min(now + eviction.span),
            None if is_wish => now + eviction.span + DRAIN_OVERRUNS,
            None => now + jitter(rng, eviction.span, 0.85, 1.0),
        };
        if !deadlines.has_come(ends.max(self.resumes)) {
            return Some(Stage::Draining { eviction, ends });
        }
        if is_wish {
            return Some(Stage::Drained);
        }
        self.limit.carried_out(address, eviction, now);
        let rejection = Rejection {
            backend: address,
            cause: eviction.cause,
            witness: eviction.witness,
            after: now - eviction.since,
        };
        Some(Stage::Rejected {
            rejection,
            since: now,
        })
    }

    /// Adds the orders for flows by way of the Service.
    ///
    /// Those are reset only while a detour keeps new ones away. A master that comes back is used by
    /// kube-proxy before any probe can have found it well, and its new clients must not be refused.
    fn guard_service(
        &mut self,
        apiservers: &[&Backend<'_>],
        survey: &Survey<'_>,
        deadlines: &mut Deadlines,
        orders: &mut FenceOrders,
    ) {
        let mut endpoints = apiservers.to_vec();
        endpoints.retain(|backend| backend.member.is_endpoint());
        for backend in apiservers {
            let address = backend.address();
            let Some(&Stage::Rejected { since, .. }) = self.stages.get(&address) else {
                continue;
            };
            // kube-proxy can know an endpoint that the list did not have at its last reading. So a
            // count from before the rejection may have missed its clients.
            let has_flows = || survey.gauges.has_flows(address, survey.now - since);
            // Where the cluster's list cannot be read, any backend may be on it.
            if backend.member.is_endpoint()
                || endpoints.is_empty()
                || (!deadlines.has_come(since + NUDGES_TAKE) && has_flows())
            {
                orders.rejected_behind_service.push(address);
            }
        }

        let rejected = &mut orders.rejected_behind_service;
        // kube-proxy uses a drained master that has restarted before the list shows it here.
        let is_shunned =
            |backend: &&&Backend<'_>| backend.is_drained || rejected.contains(&backend.address());
        let to_avoid = endpoints.iter().chain(apiservers.iter().filter(is_shunned));
        let to_avoid: Vec<_> = to_avoid.copied().collect();
        orders.detour = self.detours.choose(&endpoints, &to_avoid, survey.now);
        if orders.detour.is_some() {
            endpoints.retain(|backend| backend.assessment.verdict == Verdict::Unreachable);
            orders.unreachable = endpoints.iter().map(|each| each.address()).collect();
        } else if !endpoints.is_empty() {
            rejected.clear();
            orders.draining.clear();
        }
    }

    /// The orders went unrenewed, so clients may be back on a backend that has recovered. Each
    /// rejection needs new evidence. Gives the backends that were rejected.
    pub(crate) fn lapsed(&mut self, now: Time) -> Vec<SocketAddr> {
        self.resumes = now + AFTER_A_LAPSE;
        std::mem::take(&mut self.stages).into_keys().collect()
    }

    /// Goes on with the orders of the binary before this one, for as long as their grounds hold.
    pub(crate) fn resume(&mut self, orders: &FenceOrders, recovering: &[SocketAddr], now: Time) {
        self.detours.resume(orders.detour, recovering);
        for &rejection in &orders.rejected {
            let stage = Stage::Rejected {
                rejection,
                since: now,
            };
            self.stages.insert(rejection.backend, stage);
        }
    }

    /// Whether the backend must stay a member, though nothing lists it.
    pub(crate) fn holds(&self, backend: SocketAddr, now: Time) -> bool {
        matches!(
            self.stages.get(&backend),
            Some(Stage::Rejected { since, .. }) if now - *since < NUDGES_TAKE
        )
    }
}

fn rule_for_pods(backend: &Backend<'_>) -> Option<EvictionRule> {
    let of_drain = || backend.drain_rule()?.for_pods();
    backend.rule().for_pods().or_else(of_drain)
}

/// Only a master that still serves its flows has quiet moments to tell from the others.
fn quiet_drain(backend: &Backend<'_>, stage: Option<Stage>) -> Option<Draining> {
    let Stage::Draining { eviction, .. } = stage? else {
        return None;
    };
    (rule_for_pods(backend)?.pace == Pace::Drain).then_some(Draining {
        backend: backend.address(),
        cause: eviction.cause,
        span: eviction.span,
    })
}

/// The backends that may be rejected, which a load balancer never is.
fn apiservers<'a>(survey: &Survey<'a>) -> Vec<&'a Backend<'a>> {
    let (backends, settings) = (survey.backends.iter(), survey.settings);
    // Where the cluster's list cannot be read, the operator's word is all that there is to go by.
    let is_vouched_for = settings.fence == Switch::On || settings.load_balancer == Some(false);
    let goes_by_settings = is_vouched_for && !backends.clone().any(|it| it.member.is_endpoint());
    let is_apiserver = |backend: &&Backend<'_>| match backend.member.kind {
        BackendKind::Master => true,
        BackendKind::Unknown => goes_by_settings,
        BackendKind::Balancer => false,
    };
    backends.filter(is_apiserver).collect()
}

fn may_have_pods(backend: &Backend<'_>, survey: &Survey<'_>) -> bool {
    if backend.assessment.verdict == Verdict::Unroutable
        || backend.excuse == Some(Excuse::OutOfReach)
    {
        return false;
    }
    !backend.member.is_unlisted() || survey.gauges.has_flows(backend.address(), RECOUNT_UNLISTED)
}

/// Whether the fault has gone on for so long that a pod is better off cut than waiting.
fn has_lasted(
    backend: &Backend<'_>,
    rule: EvictionRule,
    survey: &Survey<'_>,
    deadlines: &mut Deadlines,
) -> bool {
    // A drain is a wait of its own.
    if rule.pace != Pace::Reset {
        return true;
    }
    backend.assessment.stall.is_some_and(|stall| {
        let due = stall.since + survey.settings.timings.fence_after;
        deadlines.has_come(due) && stall.proven_until >= due
    })
}
