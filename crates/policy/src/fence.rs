//! The fence: what becomes of the clients that do not go through the relay.
//!
//! The policy cannot see those clients. So it takes every apiserver to have some, until it has
//! rejected them. That gets each one probed, witnessed and evicted like one with relayed clients.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

use crate::action::{FenceOrders, Rejection};
use crate::backend::Backend;
use crate::evictions::Eviction;
use crate::routes::Routes;
use crate::rules::Pods;
use crate::source::Source;
use crate::time::{Time, jitter, ms, secs};
use crate::verdict::Verdict;

/// A backend is not forgotten before its idle clients have had their nudges.
const SHORTEST_REJECTION: Duration = secs(5);
/// Long enough for a backend that has recovered to answer a probe.
const AFTER_A_LAPSE: Duration = ms(1500);

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// Its relayed connections are being drained. The fence cannot see a quiet moment, so it waits
    /// for the drain's forced end.
    Draining {
        ends: Time,
    },
    Rejected {
        since: Time,
        rejection: Rejection,
    },
}

#[derive(Debug, Default)]
pub(crate) struct FencePolicy {
    /// The backends that the cluster's own list has shown to be apiservers.
    confirmed: BTreeSet<SocketAddr>,
    stages: BTreeMap<SocketAddr, Stage>,
    /// Nothing is rejected before this.
    resumes: Time,
}

/// What one review is told of the other concerns.
pub(crate) struct Survey<'a> {
    pub(crate) backends: &'a [Backend<'a>],
    pub(crate) routes: &'a Routes,
    /// The eviction that is in force against a backend now.
    pub(crate) eviction: &'a dyn Fn(SocketAddr) -> Option<Eviction>,
    /// Whether an address is this node's own.
    pub(crate) is_here: &'a dyn Fn(SocketAddr) -> bool,
    pub(crate) now: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Review {
    pub(crate) orders: FenceOrders,
    /// The backends that may have clients which a verdict would free.
    pub(crate) watched: BTreeSet<SocketAddr>,
    /// The evictions that this review has carried out.
    pub(crate) carried_out: Vec<(SocketAddr, Eviction)>,
    pub(crate) next: Option<Time>,
}

impl FencePolicy {
    pub(crate) fn review(&mut self, survey: &Survey<'_>, rng: &mut Rng) -> Review {
        let apiservers = self.apiservers(survey.backends);
        let mut review = Review::default();
        let mut former = std::mem::take(&mut self.stages);
        for backend in &apiservers {
            let address = backend.address();
            if backend.rule().pods != Pods::Evicted {
                if !backend.is_retired() && backend.assessment.verdict != Verdict::Unroutable {
                    review.watched.insert(address);
                }
                continue;
            }
            if (survey.is_here)(address) {
                continue;
            }
            let stage = self.advance(
                backend,
                former.remove(&address),
                &apiservers,
                survey,
                &mut review,
                rng,
            );
            match stage {
                Some(Stage::Rejected { rejection, .. }) => review.orders.rejected.push(rejection),
                _ => _ = review.watched.insert(address),
            }
            self.stages.extend(stage.map(|stage| (address, stage)));
        }
        review.orders.detour = detour(&apiservers, survey.routes);
        review
    }

    /// The next stage of a backend that fails its clients.
    fn advance(
        &self,
        backend: &Backend<'_>,
        stage: Option<Stage>,
        apiservers: &[&Backend<'_>],
        survey: &Survey<'_>,
        review: &mut Review,
        rng: &mut Rng,
    ) -> Option<Stage> {
        let (address, now) = (backend.address(), survey.now);
        let mut better = apiservers
            .iter()
            .filter(|other| survey.routes.is_better(other.address(), address));
        if let Some(Stage::Rejected { .. }) = stage {
            // The others may be slow for a moment, as when the dead master was etcd's leader.
            return stage.filter(|_| better.next().is_some());
        }
        // The witness may be a load balancer on this host, which answers with the link down.
        if !better.any(|other| !other.seen.kernel.awaits_syn_ack) {
            return None;
        }
        let eviction = (survey.eviction)(address)?;
        let ends = match stage {
            Some(Stage::Draining { ends }) => ends.min(now + eviction.span),
            _ => now + jitter(rng, eviction.span, 0.85, 1.0),
        };
        let ends = ends.max(self.resumes);
        if now < ends {
            review.next = Some(review.next.map_or(ends, |next| next.min(ends)));
            return Some(Stage::Draining { ends });
        }
        review.carried_out.push((address, eviction));
        let rejection = Rejection {
            backend: address,
            cause: eviction.cause,
            witness: eviction.witness,
            after: now - eviction.since,
        };
        Some(Stage::Rejected {
            since: now,
            rejection,
        })
    }

    /// The backends that are not load balancers, whether or not the settings say that any is.
    fn apiservers<'a, 'b>(&mut self, backends: &'a [Backend<'b>]) -> Vec<&'a Backend<'b>> {
        // A name that has one apiserver among its addresses is the masters' own. Its others may be
        // of another family, or have died before this run.
        let listed = backends.iter().filter(|backend| is_endpoint(backend));
        let masters_names: Vec<_> = listed
            .flat_map(|backend| &backend.member.sources)
            .filter(|source| **source != Source::Saved)
            .collect();
        let is_confirmed = |backend: &&Backend<'_>| {
            let mut sources = backend.member.sources.iter();
            self.confirmed.contains(&backend.address())
                || sources.any(|source| masters_names.contains(&source))
        };
        let confirmed = backends.iter().filter(is_confirmed);
        self.confirmed = confirmed.map(Backend::address).collect();

        // Where the list cannot be read, the settings are all that there is to go by.
        let is_apiserver = |backend: &&Backend<'_>| {
            !backend.member.balancer
                && (self.confirmed.is_empty() || self.confirmed.contains(&backend.address()))
        };
        backends.iter().filter(is_apiserver).collect()
    }

    /// The orders went unrenewed, so clients may be back on a backend that has recovered. Each
    /// rejection needs new evidence. Gives the backends that were rejected.
    pub(crate) fn lapsed(&mut self, now: Time) -> Vec<SocketAddr> {
        self.resumes = now + AFTER_A_LAPSE;
        std::mem::take(&mut self.stages).into_keys().collect()
    }

    /// Goes on with the orders of the binary before this one, for as long as their grounds hold.
    pub(crate) fn resume(&mut self, orders: &FenceOrders, now: Time) {
        for &rejection in &orders.rejected {
            self.confirmed.insert(rejection.backend);
            self.stages.insert(
                rejection.backend,
                Stage::Rejected {
                    since: now,
                    rejection,
                },
            );
        }
    }

    /// Whether the backend must stay a member, though nothing lists it.
    pub(crate) fn holds(&self, backend: SocketAddr, now: Time) -> bool {
        matches!(
            self.stages.get(&backend),
            Some(Stage::Rejected { since, .. }) if now - *since < SHORTEST_REJECTION
        )
    }
}

fn is_endpoint(backend: &Backend<'_>) -> bool {
    backend.member.sources.contains(&Source::Endpoints)
}

/// The best of the Service's endpoints, while kube-proxy may still choose a bad one.
///
/// An address counts as an endpoint for 30 s after the list has dropped it, in which time
/// kube-proxy catches up.
fn detour(apiservers: &[&Backend<'_>], routes: &Routes) -> Option<SocketAddr> {
    let endpoints = apiservers.iter().filter(|backend| is_endpoint(backend));
    let (bad, others): (Vec<&&Backend<'_>>, Vec<_>) =
        endpoints.partition(|backend| backend.rule().pods != Pods::LeftAlone);
    let bad = bad.first()?.address();
    routes.backends().find(|&candidate| {
        others.iter().any(|other| other.address() == candidate) && routes.is_better(candidate, bad)
    })
}
