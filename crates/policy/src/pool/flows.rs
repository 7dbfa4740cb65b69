//! Follows each connection: watches its writes, finds it dead, and carries out its drain.

use std::net::SocketAddr;
use std::time::Duration;

use super::Pool;
use crate::flow::{Flow, Watch};
use crate::time::{Time, ms, secs};
use crate::{Action, Cause, ConnectionId, Cut, Gauges, Outstanding, Socket};

/// Half the time that makes a suspect, so that a later write is not blamed for the age of an earlier one.
const FIRST_LOOK: Duration = ms(125);
const LOOK_AGAIN: Duration = secs(1);
const DEAD_AFTER: Duration = secs(5);
const WITNESS_FRESH: Duration = secs(1);
const WITNESS_WAIT: Duration = ms(100);

impl Pool {
    pub(super) fn opened(&mut self, id: ConnectionId, address: SocketAddr) {
        self.closed(id);
        let eviction = self.index_of(address).and_then(|index| self.backends[index].eviction);
        let drain = eviction.map(|eviction| self.new_drain(eviction, self.now));
        self.with(address, |backend| backend.connections += 1);
        self.flows.insert(id, Flow { backend: address, opened: self.now, watch: None, drain });
        self.wrote(id);
    }

    pub(super) fn wrote(&mut self, id: ConnectionId) {
        let watch = Watch { since: self.now, check: self.now + FIRST_LOOK };
        self.change_flow(id, |flow| flow.watch = flow.watch.or(Some(watch)));
    }

    pub(super) fn closed(&mut self, id: ConnectionId) {
        self.change_flow(id, |flow| (flow.watch, flow.drain) = (None, None));
        if let Some(flow) = self.flows.remove(&id) {
            self.with(flow.backend, |backend| backend.connections -= 1);
        }
    }

    pub(super) fn connections_to(&self, address: SocketAddr) -> Vec<ConnectionId> {
        self.flows.iter().filter(|(_, flow)| flow.backend == address).map(|(&id, _)| id).collect()
    }

    /// Changes a flow and keeps its timer in step.
    pub(super) fn change_flow(&mut self, id: ConnectionId, change: impl FnOnce(&mut Flow)) {
        let Some(flow) = self.flows.get_mut(&id) else { return };
        if let Some(wake) = flow.wake() {
            self.flow_timers.remove(&(wake, id));
        }
        change(flow);
        self.flow_timers.extend(flow.wake().map(|wake| (wake, id)));
    }

    pub(super) fn cut(&mut self, id: ConnectionId, cause: Cause, witness: SocketAddr, since: Time, quiet: bool) {
        let Some(&Flow { backend, .. }) = self.flows.get(&id) else { return };
        self.closed(id);
        self.actions.push(Action::Cut(Cut { connection: id, backend, cause, witness, after: self.now - since, quiet }));
    }

    pub(super) fn run_flows(&mut self, gauges: &impl Gauges) {
        while let Some(&(_, id)) = self.flow_timers.first().filter(|(wake, _)| *wake <= self.now) {
            match (self.index_of(self.flows[&id].backend), gauges.connection(id)) {
                (Some(index), Some(socket)) => {
                    self.look_at_writes(id, index, socket);
                    self.continue_drain(id, index, socket);
                }
                _ => self.closed(id),
            }
        }
        self.wake_by(self.flow_timers.first().map(|(wake, _)| *wake));
    }

    fn look_at_writes(&mut self, id: ConnectionId, index: usize, socket: Socket) {
        let now = self.now;
        let Some(watch) = self.flows[&id].watch.filter(|watch| watch.check <= now) else { return };
        let backend = &mut self.backends[index];
        backend.round_trip = socket.round_trip;
        let since = watch.since.max(now.before(socket.since_ack));
        let suspect_at = since + backend.pace(&self.settings).suspect_after;
        // After an outage of the whole path, the next retransmission can be seconds away.
        let dead_at = backend.last_unreachable.map_or(since, |last| since.max(last)) + DEAD_AFTER;

        let awaits_reply = socket.since_sent < socket.since_received;
        let watch = match socket.outstanding {
            Outstanding::Nothing if awaits_reply && socket.since_sent < FIRST_LOOK => {
                Some(Watch { since: now, check: now + (FIRST_LOOK - socket.since_sent) })
            }
            Outstanding::Nothing => {
                if awaits_reply {
                    backend.reply_is_overdue(now);
                }
                self.actions.push(Action::AwaitWrite(id));
                None
            }
            Outstanding::WindowClosed => Some(Watch { since: now + LOOK_AGAIN, check: now + LOOK_AGAIN }),
            Outstanding::Unacknowledged if now < suspect_at => Some(Watch { since, check: suspect_at }),
            Outstanding::Unacknowledged if now < dead_at => {
                backend.suspect(since, now);
                Some(Watch { since, check: dead_at.min(now + LOOK_AGAIN) })
            }
            Outstanding::Unacknowledged => match self.accepted.filter(|(at, _)| now - *at < WITNESS_FRESH) {
                Some((_, witness)) => return self.cut(id, Cause::DeadFlow, witness, since, false),
                None => {
                    if now >= self.next_witness_search {
                        self.next_witness_search = now + WITNESS_FRESH;
                        self.knock_on_witnesses(None);
                    }
                    Some(Watch { since, check: now + WITNESS_WAIT })
                }
            },
        };
        self.change_flow(id, |flow| flow.watch = watch);
    }

    fn continue_drain(&mut self, id: ConnectionId, index: usize, socket: Socket) {
        let now = self.now;
        let Some(&Flow { backend, opened, drain: Some(mut drain), .. }) = self.flows.get(&id) else { return };
        if drain.check > now {
            return;
        }
        let Some(eviction) = self.backends[index].eviction else { return self.change_flow(id, |it| it.drain = None) };
        let elective = eviction.cause == Cause::Rebalance;
        let load = |address| self.index_of(address).map_or(0, |index| self.backends[index].connections);
        let wait = drain.until_quiet(socket, now);

        if elective && !self.routes.worth_moving(backend, load) {
            drain = self.new_drain(eviction, opened);
        } else if wait.is_zero() || (now >= drain.end && !elective) {
            if matches!(eviction.cause, Cause::Frozen | Cause::NotReady) {
                self.last_eviction = Some((now, eviction.since));
            }
            let quiet = wait.is_zero() && !eviction.span.is_zero();
            return self.cut(id, eviction.cause, eviction.witness, eviction.since, quiet);
        } else {
            drain.check = if now < drain.end { drain.end.min(now + wait) } else { now + wait };
        }
        self.change_flow(id, |flow| flow.drain = Some(drain));
    }
}
