//! Whether a backend's connections should move, and the witness that lets them.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Backend, Pool};
use crate::flow::Drain;
use crate::health::State;
use crate::time::{Time, ms, secs};
use crate::{Cause, Verdict};

/// An apiserver's etcd check can be 2 s stale, so an earlier pass may date from before a stall that hits them all.
const WITNESS_AFTER: Duration = secs(3);
/// Candidates are probed every second; a pass older than this is from before they were.
const WITNESS_FRESH: Duration = secs(2);
/// What is left of the promised 8 s after 3 s of stale passes, one gap between probes, and the wait for a witness.
const NOT_READY_DRAIN: Duration = ms(800);
const ONE_EVICTION_IN: Duration = secs(60);
const SECOND_EVICTION_EVIDENCE: Duration = secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Eviction {
    pub(super) cause: Cause,
    pub(super) witness: SocketAddr,
    pub(super) since: Time,
    pub(super) span: Duration,
}

impl Pool {
    /// The verdict that calls for moving this backend's connections, and since when.
    fn charge(&self, backend: &Backend) -> Option<(Cause, Time)> {
        let cause = match backend.health.state.verdict() {
            _ if backend.balancer => None,
            Verdict::Frozen => Some(Cause::Frozen),
            Verdict::NotReady => Some(Cause::NotReady),
            Verdict::ShuttingDown => Some(Cause::ShuttingDown),
            _ => None,
        };
        cause.zip(backend.health.trouble_since).or(backend.retired_at.map(|at| (Cause::Retired, at)))
    }

    /// If a witness may soon be needed against this backend, the time from which a probe can make one.
    pub(super) fn witness_mark(&self, backend: &Backend) -> Option<Time> {
        let may_be_cut = !backend.balancer && !matches!(backend.health.state, State::Foreign(_));
        let mark = backend.health.trouble_since.filter(|_| may_be_cut).map(|since| since + WITNESS_AFTER);
        mark.or(backend.retired_at).filter(|_| backend.connections > 0)
    }

    fn witness(&self, against: &Backend, cause: Cause, mark: Time) -> Option<SocketAddr> {
        let mark = mark.max(self.now.before(WITNESS_FRESH));
        let fit = |other: &&Backend| {
            other.address != against.address
                && other.health.vouches(mark, self.now)
                && (cause != Cause::NotReady || other.health.state == State::Ready)
                && (cause != Cause::Retired || other.retired_at.is_none())
        };
        self.backends.iter().find(fit).map(|other| other.address)
    }

    fn eviction_for_verdict(&self, backend: &Backend) -> Option<Eviction> {
        let (cause, since) = self.charge(backend)?;
        let mut span = self.settings.timings.drain;
        let mark = if cause == Cause::Retired { since } else { since + WITNESS_AFTER };
        if matches!(cause, Cause::Frozen | Cause::NotReady) {
            // The suspect is checked again too: it may be recovering from the same stall as the witness.
            backend.health.last_trouble.filter(|&seen| seen >= mark)?;
            let another = self.last_eviction.is_some_and(|(at, of)| of != since && self.now - at < ONE_EVICTION_IN);
            match cause {
                _ if another && self.now - since < SECOND_EVICTION_EVIDENCE => return None,
                _ if another => {}
                Cause::Frozen => span = Duration::ZERO,
                _ => span = NOT_READY_DRAIN,
            }
        }
        Some(Eviction { cause, witness: self.witness(backend, cause, mark)?, since, span })
    }

    /// A move that no fault calls for: back to the preferred backend, or back home.
    fn eviction_by_choice(&self, backend: &Backend) -> Option<Eviction> {
        let settled = |it: &Backend| it.is_usable() && it.health.probation.is_none() && it.health.is_untroubled();
        let home = &self.backends[self.index_of(self.routes.home()?)?];
        let (cause, span) = if home.preferred && !backend.preferred {
            let steady = settled(home) && home.health.vouches(Time::default(), self.now);
            steady.then_some((Cause::Preferred, self.settings.timings.drain))?
        } else {
            let span = self.settings.rebalance?;
            self.backends.iter().all(settled).then_some((Cause::Rebalance, span))?
        };
        let since = backend.eviction.filter(|current| current.cause == cause).map_or(self.now, |it| it.since);
        Some(Eviction { cause, witness: home.address, since, span })
    }

    /// Runs before every cut, so each one rests on the evidence of that moment.
    pub(super) fn plan_evictions(&mut self) {
        for index in 0..self.backends.len() {
            let backend = &self.backends[index];
            let wanted = match backend.connections {
                0 => None,
                _ if self.charge(backend).is_some() => self.eviction_for_verdict(backend),
                _ => self.eviction_by_choice(backend),
            };
            let address = backend.address;
            let former = std::mem::replace(&mut self.backends[index].eviction, wanted);
            if former.map(|it| (it.cause, it.span)) == wanted.map(|it| (it.cause, it.span)) {
                continue;
            }
            let keep_sooner = former.is_some_and(|former| former.cause != Cause::Rebalance);
            for id in self.connections_to(address) {
                let drain = wanted.map(|eviction| self.new_drain(eviction, self.flows[&id].opened));
                self.change_flow(id, |flow| {
                    let sooner = flow.drain.filter(|old| keep_sooner && drain.is_some_and(|new| old.end < new.end));
                    flow.drain = sooner.or(drain);
                });
            }
        }
    }

    pub(super) fn new_drain(&mut self, eviction: Eviction, opened: Time) -> Drain {
        let plan = if eviction.cause == Cause::Rebalance { Drain::elective } else { Drain::over };
        plan(eviction.span, opened, self.now, &mut self.rng)
    }
}
