//! When the cluster is told that this node's clients have been moved.
//!
//! Every node sees a master fail at the same moment. So each waits until the clients are back,
//! writes once for all that it has moved, and only through a master that is well.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

use crate::action::{Action, Agenda, FenceOrders, Moved};
use crate::time::{Time, jitter, secs};
use crate::verdict::Cause;

const SOONEST: Duration = secs(20);
/// Over this time, a fleet's Events come at a tenth of the rate of its kubelets' Leases.
const SPREAD: Duration = secs(100);
const ONE_IN: Duration = secs(300);
/// An Event's message must stay short.
const MOST_BACKENDS: usize = 4;

#[derive(Debug)]
pub(crate) struct Announcements {
    rng: Rng,
    untold: Vec<Moved>,
    /// Why each backend's flows were last reset. The fence may report a client after the order's end.
    reset_for: BTreeMap<SocketAddr, Cause>,
    due: Option<Time>,
    allowed_from: Time,
}

impl Announcements {
    pub(crate) fn new(seed: u64) -> Announcements {
        Announcements {
            rng: Rng::with_seed(!seed),
            untold: Vec::new(),
            reset_for: BTreeMap::new(),
            due: None,
            allowed_from: Time::default(),
        }
    }

    pub(crate) fn cut(&mut self, backend: SocketAddr, cause: Cause, now: Time) {
        if let Some(moved) = self.entry(backend, cause, now) {
            moved.connections += 1;
        }
    }

    pub(crate) fn follow(&mut self, orders: &FenceOrders) {
        let draining = orders.draining.iter().map(|it| (it.backend, it.cause));
        let rejected = orders.rejected.iter().map(|it| (it.backend, it.cause));
        self.reset_for.extend(draining.chain(rejected));
    }

    pub(crate) fn freed(&mut self, backend: SocketAddr, now: Time) {
        if let Some(&cause) = self.reset_for.get(&backend)
            && cause.is_fault()
            && let Some(moved) = self.entry(backend, cause, now)
        {
            moved.freed += 1;
        }
    }

    pub(crate) fn remove(&mut self, backend: SocketAddr) {
        self.reset_for.remove(&backend);
    }

    /// `None` if the next Event is full.
    fn entry(&mut self, backend: SocketAddr, cause: Cause, now: Time) -> Option<&mut Moved> {
        if self.due.is_none() {
            self.plan(now);
        }
        let is_new = self.untold.iter().all(|each| each.backend != backend);
        if is_new && self.untold.len() < MOST_BACKENDS {
            self.untold.push(Moved {
                backend,
                cause,
                connections: 0,
                freed: 0,
            });
        }
        self.untold.iter_mut().find(|each| each.backend == backend)
    }

    fn plan(&mut self, now: Time) {
        let soonest = self.allowed_from.max(now + SOONEST);
        self.due = Some(soonest + jitter(&mut self.rng, SPREAD, 0.0, 1.0));
    }

    /// `settled` is a backend that has been well for a while, if there is one.
    pub(crate) fn send(&mut self, settled: Option<SocketAddr>, now: Time, agenda: &mut Agenda) {
        if self.due.take_if(|due| *due <= now).is_some() {
            match settled {
                Some(via) => {
                    let moved = std::mem::take(&mut self.untold);
                    agenda.push(Action::Announce { via, moved });
                    self.allowed_from = now + ONE_IN;
                }
                // Drawn again, or the whole fleet would write just as the outage ends.
                None => self.plan(now),
            }
        }
        agenda.wake_by(self.due);
    }
}
