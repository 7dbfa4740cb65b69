//! Who is on which backend, and each connection's deadlines.

mod idle;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use fastrand::Rng;

use self::idle::IdleWatch;
use self::writes::WriteWatch;
pub(crate) use self::writes::{FIRST_LOOK, WriteFinding, WriteLimits};
use crate::action::Manner;
use crate::backend::BehindFence;
use crate::drain::Drain;
use crate::event::ConnectionId;
use crate::evictions::Eviction;
use crate::gauges::SocketState;
use crate::routes::Routes;
use crate::time::Time;
use crate::verdict::Cause;

/// Among more connections than this, an idle one is left to the kernel, and costs us nothing. A node
/// has a handful.
const MOST_TO_FOLLOW_IDLE: usize = 256;

#[derive(Clone, Debug)]
struct Connection {
    backend: SocketAddr,
    opened: Time,
    watch: Watch,
    /// Boxed, since it is large and rare.
    drain: Option<Box<Drain>>,
}

#[derive(Clone, Copy, Debug)]
enum Watch {
    Writing(WriteWatch),
    Idle(IdleWatch),
    LeftToKernel,
}

impl Connection {
    fn is_writing(&self) -> bool {
        matches!(self.watch, Watch::Writing(_))
    }

    fn next_check(&self) -> Option<Time> {
        let watch = match self.watch {
            Watch::Writing(watch) => Some(watch.next_check),
            Watch::Idle(watch) => Some(watch.next_check),
            Watch::LeftToKernel => None,
        };
        let drain = self.drain.as_ref().map(|drain| drain.next_look());
        watch.into_iter().chain(drain).min()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Connections {
    open: BTreeMap<ConnectionId, Connection>,
    /// The next check of each connection that has one.
    timers: BTreeSet<(Time, ConnectionId)>,
    /// For each backend that has any.
    counts: BTreeMap<SocketAddr, usize>,
    behind_fence: BTreeMap<SocketAddr, BehindFence>,
}

impl Connections {
    /// Of relayed connections.
    pub(crate) fn count(&self, backend: SocketAddr) -> usize {
        self.counts.get(&backend).copied().unwrap_or(0)
    }

    pub(crate) fn behind_fence(&self, backend: SocketAddr) -> Option<BehindFence> {
        self.behind_fence.get(&backend).copied()
    }

    pub(crate) fn has_clients(&self, backend: SocketAddr) -> bool {
        self.count(backend) > 0 || self.behind_fence(backend) == Some(BehindFence::Watched)
    }

    /// Says whether that is a change.
    pub(crate) fn set_behind_fence(&mut self, backends: BTreeMap<SocketAddr, BehindFence>) -> bool {
        std::mem::replace(&mut self.behind_fence, backends) != self.behind_fence
    }

    /// Those with a write in flight come first: someone is waiting on each.
    pub(crate) fn on(&self, backend: SocketAddr) -> Vec<ConnectionId> {
        let mut on_it: Vec<_> = self
            .open
            .iter()
            .filter(|(_, open)| open.backend == backend)
            .collect();
        on_it.sort_by_key(|(_, open)| !open.is_writing());
        on_it.into_iter().map(|(&id, _)| id).collect()
    }

    pub(crate) fn next_check(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// A connection whose check is due, with its backend.
    pub(crate) fn first_due(&self, now: Time) -> Option<(ConnectionId, SocketAddr)> {
        let &(at, id) = self.timers.first()?;
        (at <= now).then(|| (id, self.open[&id].backend))
    }

    /// `eviction` is the backend's, which covers newcomers too.
    pub(crate) fn open(
        &mut self,
        id: ConnectionId,
        backend: SocketAddr,
        eviction: Option<Eviction>,
        now: Time,
        rng: &mut Rng,
    ) {
        self.close(id);
        *self.counts.entry(backend).or_default() += 1;
        let drain = eviction.map(|eviction| plan_drain(eviction, now, now, rng));
        let watch = Watch::Writing(WriteWatch::start(now));
        self.store(
            id,
            Connection {
                backend,
                opened: now,
                watch,
                drain,
            },
        );
    }

    pub(crate) fn close(&mut self, id: ConnectionId) {
        let Some(connection) = self.open.remove(&id) else {
            return;
        };
        if let Some(at) = connection.next_check() {
            self.timers.remove(&(at, id));
        }
        match self.count(connection.backend) {
            1 => self.counts.remove(&connection.backend),
            count => self.counts.insert(connection.backend, count - 1),
        };
    }

    pub(crate) fn wrote(&mut self, id: ConnectionId, now: Time) {
        let Some(mut connection) = self.open.get(&id).cloned() else {
            return;
        };
        if !connection.is_writing() {
            connection.watch = Watch::Writing(WriteWatch::start(now));
            self.store(id, connection);
        }
    }

    pub(crate) fn is_writing(&self, id: ConnectionId) -> bool {
        self.open.get(&id).is_some_and(Connection::is_writing)
    }

    /// Puts a connection's new state in place of the old, and keeps its timer in step.
    fn store(&mut self, id: ConnectionId, connection: Connection) {
        let next_check = connection.next_check();
        let old = self.open.insert(id, connection);
        if let Some(at) = old.and_then(|old| old.next_check()) {
            self.timers.remove(&(at, id));
        }
        if let Some(at) = next_check {
            self.timers.insert((at, id));
        }
    }

    /// Looks at the connection's writes, or at its keepalives, if that is due.
    pub(crate) fn check_writes(
        &mut self,
        id: ConnectionId,
        socket: SocketState,
        limits: WriteLimits,
        now: Time,
    ) -> Option<WriteFinding> {
        let mut connection = self.open.get(&id)?.clone();
        let finding = match &mut connection.watch {
            Watch::Writing(watch) if watch.next_check <= now => watch.look(socket, limits, now),
            Watch::Idle(watch) if watch.next_check <= now => watch.look(socket, limits, now),
            _ => return None,
        };
        if matches!(finding, WriteFinding::Answered | WriteFinding::ReplyOverdue) {
            connection.watch = if self.open.len() <= MOST_TO_FOLLOW_IDLE {
                Watch::Idle(IdleWatch::start(socket, now))
            } else {
                Watch::LeftToKernel
            };
        }
        self.store(id, connection);
        Some(finding)
    }

    /// Plans the drains of `backend` anew, since its eviction has changed to `wanted`.
    pub(crate) fn replan(
        &mut self,
        backend: SocketAddr,
        wanted: Option<Eviction>,
        now: Time,
        rng: &mut Rng,
    ) {
        for id in self.on(backend) {
            let mut connection = self.open[&id].clone();
            let new = wanted.map(|eviction| plan_drain(eviction, connection.opened, now, rng));
            connection.drain = match (connection.drain.take(), new) {
                // A change of verdict must not put off a forced end.
                (Some(old), Some(new)) if old.ends_before(&new) => Some(old),
                (_, new) => new,
            };
            self.store(id, connection);
        }
    }

    /// Takes the next step of the connection's drain, if that is due. Says how to cut it, if now.
    pub(crate) fn check_drain(
        &mut self,
        id: ConnectionId,
        socket: SocketState,
        eviction: Option<Eviction>,
        routes: &Routes,
        now: Time,
        rng: &mut Rng,
    ) -> Option<Manner> {
        let mut connection = self.open.get(&id)?.clone();
        let mut drain = connection
            .drain
            .take()
            .filter(|drain| drain.next_look() <= now)?;
        let Some(eviction) = eviction else {
            self.store(id, connection);
            return None;
        };
        let is_worth_it = || routes.worth_moving(connection.backend, |backend| self.count(backend));
        if eviction.span.is_zero() {
            return Some(Manner::Reset);
        } else if eviction.cause == Cause::Rebalance && !is_worth_it() {
            drain = plan_drain(eviction, connection.opened, now, rng);
        } else if let Some(manner) = drain.look(socket.traffic(), now) {
            return Some(manner);
        }
        connection.drain = Some(drain);
        self.store(id, connection);
        None
    }
}

fn plan_drain(eviction: Eviction, opened: Time, now: Time, rng: &mut Rng) -> Box<Drain> {
    Box::new(match eviction.cause {
        Cause::Rebalance => Drain::unforced(eviction.span, opened, now, rng),
        _ => Drain::within(eviction.span, opened, now, rng),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gauges::Outstanding;
    use crate::test_address;
    use crate::time::{ms, secs};
    use crate::traffic::Exchanges;

    const ID: ConnectionId = ConnectionId(1);
    const LIMITS: WriteLimits = WriteLimits {
        suspect_after: ms(250),
        round_trip: ms(0),
        last_unreachable: None,
        dead_after_retries: 4,
        is_lossy: false,
    };

    fn with_one() -> Connections {
        let mut connections = Connections::default();
        connections.open(
            ID,
            test_address(1),
            None,
            Time::default(),
            &mut Rng::with_seed(1),
        );
        connections
    }

    #[test]
    fn a_write_that_is_never_acknowledged_is_suspect_at_250_ms_and_dead_at_5_s() {
        let mut connections = with_one();
        let mut look = |at| {
            let socket = SocketState {
                outstanding: Outstanding::Unacknowledged,
                since_ack: at,
                since_sent: at,
                retries: 4,
                ..SocketState::default()
            };
            connections.check_writes(ID, socket, LIMITS, Time(at))
        };
        let since = Time::default();
        assert_eq!(look(ms(249)), Some(WriteFinding::Pending));
        assert_eq!(look(ms(250)), Some(WriteFinding::Unacknowledged { since }));
        let dead = WriteFinding::DeadFlow {
            since,
            could_be_loss: true,
        };
        assert_eq!(look(secs(5)), Some(dead));
    }

    #[test]
    fn the_fourth_retry_has_250_ms_to_be_answered() {
        let is_dead = |since_sent| {
            let socket = SocketState {
                outstanding: Outstanding::Unacknowledged,
                since_ack: secs(12),
                since_sent,
                retries: 4,
                ..SocketState::default()
            };
            let finding = with_one().check_writes(ID, socket, LIMITS, Time(secs(12)));
            matches!(finding, Some(WriteFinding::DeadFlow { .. }))
        };
        assert_eq!([ms(249), ms(250)].map(is_dead), [false, true]);
    }

    #[test]
    fn a_write_that_had_no_route_is_left_alone_if_the_kernel_tries_again_soon() {
        let route_is_back = WriteLimits {
            last_unreachable: Some(Time(secs(4))),
            ..LIMITS
        };
        let is_dead = |until_next_try| {
            let socket = SocketState {
                outstanding: Outstanding::Unacknowledged,
                since_ack: secs(5),
                since_sent: secs(5),
                retransmit_timeout: ms(200),
                until_next_try: Some(until_next_try),
                ..SocketState::default()
            };
            let finding = with_one().check_writes(ID, socket, route_is_back, Time(secs(5)));
            matches!(finding, Some(WriteFinding::DeadFlow { .. }))
        };
        assert_eq!(
            [ms(0), ms(3400), ms(3401)].map(is_dead),
            [false, false, true]
        );
    }

    #[test]
    fn flow_control_awaits_no_reply_and_a_request_of_about_its_size_does() {
        let finding = |bytes| {
            let socket = SocketState {
                exchanges: Exchanges::default().after_sending(bytes),
                since_sent: ms(400),
                since_received: ms(401),
                ..SocketState::default()
            };
            with_one().check_writes(ID, socket, LIMITS, Time(ms(400)))
        };
        let (answered, late) = (WriteFinding::Answered, WriteFinding::ReplyLate);
        assert_eq!(
            [35, 48, 38].map(finding),
            [answered, answered, late].map(Some)
        );
    }

    #[test]
    fn a_closed_connection_leaves_no_count_and_no_timer() {
        let mut connections = with_one();
        assert_eq!(connections.count(test_address(1)), 1);
        connections.close(ID);
        assert!(connections.counts.is_empty() && connections.next_check().is_none());
    }
}
