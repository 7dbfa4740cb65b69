//! Runs the hunts, and resets the connections of a backend that one finds gone.

use std::net::SocketAddr;
use std::time::Duration;

use super::Pool;
use crate::health::State;
use crate::hunt::{Hunt, HuntStep};
use crate::time::{ms, secs};
use crate::{Action, Cause, Gauges, Knock};

const WITNESSES_ASKED: usize = 3;
/// When this node's link returns, ARP for one backend can lag a second behind ARP for another.
const DOUBT_LINGERS: Duration = ms(1500);
const BETWEEN_HUNTS: Duration = ms(300);
/// Two patient keepalive intervals, so that every live connection has been answered before the count is lowered.
const PATIENCE_LINGERS: Duration = secs(11);

impl Pool {
    pub(super) fn knocked(&mut self, address: SocketAddr, knock: Knock) {
        let now = self.now;
        match knock {
            Knock::Accepted { took } => {
                self.accepted = Some((now, address));
                self.with(address, |backend| {
                    backend.round_trip = took;
                    backend.heard(now);
                });
                for hunt in self.backends.iter_mut().filter_map(|backend| backend.hunt.as_mut()) {
                    hunt.witnessed(address, now.before(took), now);
                }
            }
            Knock::Refused => self.with(address, |backend| backend.refused(now)),
            Knock::NotSent => self.with(address, |backend| {
                backend.hunt = backend.hunt.as_ref().map(|hunt| Hunt::new(hunt.suspected, now + BETWEEN_HUNTS));
            }),
        }
    }

    pub(super) fn run_hunts(&mut self, gauges: &impl Gauges) {
        for index in 0..self.backends.len() {
            let has_others = self.backends.len() > 1;
            let backend = &mut self.backends[index];
            if backend.is_unreachable() {
                backend.last_unreachable = Some(self.now);
                if backend.hunt.is_none() && backend.connections > 0 && has_others {
                    let since = backend.health.trouble_since.unwrap_or(self.now);
                    backend.hunt = Some(Hunt::new(since, self.now + BETWEEN_HUNTS));
                }
            }
            let (address, pace) = (backend.address, backend.pace(&self.settings));
            match backend.hunt.as_mut().and_then(|hunt| hunt.step(self.now, pace)) {
                Some(HuntStep::Knock { witnesses_too }) => {
                    let seek = witnesses_too && backend.connections > 0;
                    self.actions.push(Action::Knock { backend: address, timeout: pace.knock_timeout() });
                    if seek {
                        self.knock_on_witnesses(Some(address));
                    }
                }
                Some(HuntStep::Silent { witness }) => self.conclude_hunt(index, witness, gauges),
                None => {}
            }

            // The kernel's keepalive timer knows no witness rule, so it is held back while the backend is silent.
            let backend = &mut self.backends[index];
            let patient = backend.last_unreachable.is_some_and(|last| self.now - last < PATIENCE_LINGERS);
            if std::mem::replace(&mut backend.patient, patient) != patient {
                self.actions.push(Action::Patience { backend: address, patient });
            }
        }
    }

    pub(super) fn knock_on_witnesses(&mut self, except: Option<SocketAddr>) {
        let candidates = self.routes.0.iter().filter(|route| Some(route.backend) != except);
        for index in
            candidates.filter_map(|route| self.index_of(route.backend)).take(WITNESSES_ASKED).collect::<Vec<_>>()
        {
            let backend = &self.backends[index];
            let timeout = backend.pace(&self.settings).knock_timeout();
            self.actions.push(Action::Knock { backend: backend.address, timeout });
        }
    }

    fn conclude_hunt(&mut self, index: usize, witness: Option<SocketAddr>, gauges: &impl Gauges) {
        let (now, address) = (self.now, self.backends[index].address);
        let mut connections = self.connections_to(address);
        // Those with a write in flight are cut first: someone is waiting on each.
        connections.sort_by_key(|id| self.flows[id].watch.is_none());
        let backend = &mut self.backends[index];
        let Some(&Hunt { suspected, began, .. }) = backend.hunt.as_ref() else { return };

        // A full accept queue drops SYNs too, but goes on acknowledging established connections.
        let mut sockets =
            gauges.probe(address).into_iter().chain(connections.iter().filter_map(|&id| gauges.connection(id)));
        // One that was already on its way when the hunt began says nothing of the time since.
        if sockets.any(|socket| socket.since_ack + socket.round_trip < now - began) {
            return backend.heard(now);
        }
        backend.hunt = None;
        backend.last_unreachable = Some(now);
        backend.health.trouble(State::Unreachable, suspected, now);
        match witness {
            Some(witness) if now >= backend.doubt_until => {
                // The new routes must be out before the clients come back.
                self.publish();
                for id in connections {
                    self.cut(id, Cause::Unreachable, witness, suspected, false);
                }
            }
            Some(_) => {}
            None => backend.doubt_until = now + DOUBT_LINGERS,
        }
        self.wake_by(Some(now));
    }
}
