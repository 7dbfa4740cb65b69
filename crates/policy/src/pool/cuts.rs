//! Looks at each relayed connection when it is due, and cuts those that must go.

use std::net::SocketAddr;

use super::Pool;
use crate::action::{Action, Cut, Manner};
use crate::budget::Hint;
use crate::connections::WriteFinding;
use crate::event::ConnectionId;
use crate::evictions::Eviction;
use crate::gauges::{Gauges, SocketState};
use crate::recorder::Observation;
use crate::time::Time;

impl Pool {
    /// The backend's eviction has changed.
    pub(super) fn start_eviction(&mut self, backend: SocketAddr, now: Time) {
        let wanted = self.evictions.for_relay(backend, now);
        match wanted {
            Some(reset) if reset.span.is_zero() => {
                for id in self.connections.on(backend) {
                    self.cut(id, backend, reset, Manner::Reset, now);
                }
            }
            _ => self.connections.replan(backend, wanted, now, &mut self.rng),
        }
    }

    pub(super) fn check_connections(&mut self, gauges: &impl Gauges, now: Time) {
        while let Some((id, backend)) = self.connections.first_due(now) {
            let Some(socket) = gauges.connection(id) else {
                self.connections.close(id);
                continue;
            };
            // Its backend was removed during the dial, so only keepalives can find it dead.
            if !self.reported.contains_key(&backend) {
                self.connections.close(id);
                self.agenda.push(Action::AwaitWrite(id));
                continue;
            }
            self.check_writes(id, backend, socket, now);
            let eviction = self.evictions.for_relay(backend, now);
            let manner = self.connections.check_drain(
                id,
                socket,
                eviction,
                &self.routes,
                now,
                &mut self.rng,
            );
            if let Some((eviction, manner)) = eviction.zip(manner) {
                self.cut(id, backend, eviction, manner, now);
            }
        }
    }

    fn check_writes(
        &mut self,
        id: ConnectionId,
        backend: SocketAddr,
        socket: SocketState,
        now: Time,
    ) {
        // An idle connection's round trip may be hours old.
        if self.connections.is_writing(id) {
            let round_trip = Observation::RoundTrip(socket.round_trip);
            self.monitor.record(backend, round_trip, now);
        }
        let limits = self.monitor.write_limits(backend, now);
        match self.connections.check_writes(id, socket, limits, now) {
            None | Some(WriteFinding::Pending) => {}
            Some(WriteFinding::Answered) => {
                self.monitor.hint(backend, Hint::Replied, now);
                self.agenda.push(Action::AwaitWrite(id));
            }
            Some(WriteFinding::ReplyLate) => self.monitor.hint(backend, Hint::ReplyLate, now),
            Some(WriteFinding::ReplyOverdue) => {
                self.monitor.hint(backend, Hint::ReplyOverdue, now);
                self.agenda.push(Action::AwaitWrite(id));
            }
            Some(WriteFinding::Unacknowledged { since }) => {
                self.monitor.suspect(backend, since, now)
            }
            Some(WriteFinding::DeadFlow {
                since,
                could_be_loss,
            }) => {
                if could_be_loss && !self.monitor.knows_loss(backend, now, &mut self.agenda) {
                    return;
                }
                // The backend itself will do, since the fault is the flow's alone.
                if let Some(witness) = self.monitor.any_that_accepts(now, &mut self.agenda) {
                    let eviction = Eviction::of_dead_flow(witness, since);
                    self.cut(id, backend, eviction, Manner::Reset, now);
                }
            }
        }
    }

    fn cut(
        &mut self,
        connection: ConnectionId,
        backend: SocketAddr,
        eviction: Eviction,
        manner: Manner,
        now: Time,
    ) {
        self.connections.close(connection);
        // It may have been the backend's last.
        self.agenda.wake_by(now);
        self.evictions.carried_out(backend, eviction, now);
        if eviction.cause.is_fault() {
            self.announcements.cut(backend, eviction.cause, now);
        }
        self.agenda.push(Action::Cut(Cut {
            connection,
            backend,
            cause: eviction.cause,
            witness: eviction.witness,
            after: now - eviction.since,
            manner,
        }));
    }
}
