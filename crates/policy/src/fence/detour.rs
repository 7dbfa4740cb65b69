//! Ranks the apiservers as pods find them, and chooses where new connections to the Service go.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::backend::Backend;
use crate::probation::Probation;
use crate::routes::Tier;
use crate::rules::Pods;
use crate::time::Time;

#[derive(Debug, Default)]
pub(super) struct Detours {
    /// Apart from the relay's, which also follow trouble that is this node's alone.
    probations: BTreeMap<SocketAddr, Probation>,
    target: Option<SocketAddr>,
}

impl Detours {
    pub(super) fn resume(&mut self, target: Option<SocketAddr>, recovering: &[SocketAddr]) {
        self.target = target;
        if target.is_some() {
            for &backend in recovering {
                self.probations.entry(backend).or_default().has_fault();
            }
        }
    }

    pub(super) fn observe(&mut self, apiservers: &[&Backend<'_>], now: Time) {
        let mut former = std::mem::take(&mut self.probations);
        for backend in apiservers {
            let mut probation = former.remove(&backend.address()).unwrap_or_default();
            if backend.rule().pods == Pods::LeftAlone {
                probation.works(backend.seen.readyz.last_pass, now);
            } else {
                probation.has_fault();
            }
            self.probations.insert(backend.address(), probation);
        }
    }

    fn tier(&self, backend: &Backend<'_>) -> Tier {
        let rule = backend.rule();
        if backend.seen.new_connections.failure.is_some() {
            // One that has stopped is worse than one that still serves from its cache.
            rule.tier.max(Tier::Foreign)
        } else if rule.pods != Pods::LeftAlone {
            rule.tier
        } else if backend.is_drained {
            Tier::Drained
        } else if self.probations[&backend.address()].ends().is_some() {
            Tier::Recovering
        } else {
            Tier::Steady
        }
    }

    pub(super) fn is_better(&self, one: &Backend<'_>, other: &Backend<'_>) -> bool {
        self.tier(one) < self.tier(other)
    }

    /// The best of the endpoints that answer, if it is better than one of `to_avoid`.
    ///
    /// An address counts as an endpoint for 30 s after the list has dropped it, in which time
    /// kube-proxy catches up.
    pub(super) fn choose(
        &mut self,
        endpoints: &[&Backend<'_>],
        to_avoid: &[&Backend<'_>],
        now: Time,
    ) -> Option<SocketAddr> {
        // A detour would then tie every waiting SYN to one master, with no sign that it is better.
        if may_have_lost_link(endpoints) {
            self.target = None;
            return None;
        }
        let candidates = endpoints.iter().filter(|backend| answers(backend, now));
        // Among equals it takes one that serves this node too. Then it stays where it is, since
        // each change is a commit to nftables.
        let best = candidates.min_by_key(|backend| {
            let is_a_change = Some(backend.address()) != self.target;
            (self.tier(backend), !backend.works(), is_a_change)
        });
        let is_of_use = |best: &&&Backend<'_>| to_avoid.iter().any(|bad| self.is_better(best, bad));
        self.target = best.filter(is_of_use).map(|best| best.address());
        self.target
    }
}

/// Whether an endpoint has gone silent, and no other has been heard from since.
fn may_have_lost_link(endpoints: &[&Backend<'_>]) -> bool {
    let kernels = endpoints.iter().map(|backend| &backend.seen.kernel);
    let last_answer = kernels.clone().filter_map(|it| it.last_answer).max();
    let mut outages = kernels.filter_map(|it| it.outage);
    // Just after an upgrade none has been heard, and the inherited detour must stay.
    last_answer.is_some_and(|last| outages.any(|outage| last <= outage.since))
}

/// Whether a client that came now would get a connection, and a process that reads from it.
pub(super) fn answers(backend: &Backend<'_>, now: Time) -> bool {
    let (seen, rule) = (backend.seen, backend.rule());
    let is_in_touch = !backend.is_cut_off() && (seen.readyz.answer.is_some() || backend.works());
    // Without PINGs, silence may be a wait for etcd. It takes a verdict then.
    let quiet_since = seen.process_quiet_since().filter(|_| seen.can_ping());
    let is_silent = quiet_since.is_some_and(|since| now - since >= seen.exchange_late_after());
    let can_serve = rule.pods == Pods::LeftAlone || rule.tier <= Tier::NotReady;
    is_in_touch && !is_silent && can_serve && !backend.member.is_unlisted()
}
