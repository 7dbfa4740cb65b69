//! A node's clients: they dial, ask, and reconnect when cut.

use std::time::Duration;

use lifeline_policy::*;

use crate::master::{Fault, Gate};
use crate::node::{Habit, Step};
use crate::wire::{Arrival, Segment, Tcp, User};
use crate::world::{World, address, master_at, ms, secs};

impl World {
    pub(crate) fn reconnect(&mut self, index: usize, socket: u64, delay: Duration) {
        let node = &mut self.nodes[index];
        let Some(Tcp {
            user: User::Client(client),
            ..
        }) = node.sockets.remove(&socket)
        else {
            return;
        };
        (node.clients[client].socket, node.clients[client].greeted) = (None, false);
        self.later(
            Duration::ZERO,
            index,
            Step::Event(Event::Closed(ConnectionId(socket))),
        );
        self.later(delay, index, Step::Dial(client));
    }

    pub(crate) fn dial(&mut self, index: usize, number: usize) {
        let order = self.nodes[index].order();
        let client = &mut self.nodes[index].clients[number];
        if client.socket.is_some() || (client.habit == Habit::Once && client.served.is_some()) {
            return;
        }
        let (dial, wake) = client
            .dial
            .get_or_insert_with(|| (client.greeting.dial(self.now), self.now));
        match dial.step(self.now, &order) {
            DialStep::Attempt(backend) => {
                let socket = self.connect(index, master_at(backend), User::Client(number));
                self.masters[master_at(backend)].last_dialled = self.now;
                self.later(
                    self.nodes[index].routes.overdue(backend),
                    index,
                    Step::DialOverdue(socket),
                );
                self.dial(index, number);
            }
            DialStep::Wait(until) if until == *wake => {}
            DialStep::Wait(until) => {
                *wake = until;
                self.later(until - self.now, index, Step::Dial(number));
            }
            DialStep::GiveUp | DialStep::Refuse => {
                (client.dial, client.failed) = (None, Some(self.now));
                self.check_refusal(&order);
                self.nodes[index]
                    .sockets
                    .retain(|_, tcp| tcp.user != User::Client(number));
                self.later(secs(1), index, Step::Dial(number));
            }
        }
    }

    fn check_refusal(&mut self, order: &[Route]) {
        self.refused += 1;
        let lasting = |since: Time| self.now - since > secs(2);
        let could_serve = |route: &Route| {
            let master = &self.masters[master_at(route.backend)];
            let connects = !matches!(master.gate, Gate::Refuses | Gate::Prohibits | Gate::NoRoute)
                && master.drops_syns < 1.0;
            connects
                && !matches!(
                    master.fault,
                    Fault::BlackHole | Fault::Killed | Fault::Terminating
                )
                && lasting(master.changed)
        };
        let linked = !self.link_down && lasting(self.link_changed);
        assert!(
            !linked || !order.iter().any(could_serve),
            "refused at {:?} with {order:?}",
            self.now
        );
    }

    pub(crate) fn client_step(&mut self, index: usize, number: usize, socket: u64, step: Step) {
        let node = &mut self.nodes[index];
        let (master, connected) = (
            node.sockets[&socket].master,
            node.sockets[&socket].connected,
        );
        let (id, backend) = (ConnectionId(socket), address(master));
        let client = &mut node.clients[number];
        if matches!(
            step,
            Step::Arrived(_, Arrival::Greeted | Arrival::Answered | Arrival::Throttled)
        ) {
            node.probers.entry(master).or_default().byte = Some(self.now);
            client.greeted = true;
            node.sockets
                .entry(socket)
                .and_modify(|tcp| tcp.exchanges = tcp.exchanges.after_receiving(900));
        }
        match step {
            Step::DialOverdue(_) if !connected => self.tell(index, Event::DialUnanswered(backend)),
            Step::Arrived(_, arrival @ (Arrival::Reset | Arrival::NoRoute)) if !connected => {
                node.sockets.remove(&socket);
                client
                    .dial
                    .iter_mut()
                    .for_each(|(dial, _)| dial.failed(backend));
                let event = match arrival {
                    Arrival::Reset => Event::DialRefused(backend),
                    _ => Event::DialUnanswered(backend),
                };
                self.tell(index, event);
                self.dial(index, number);
            }
            Step::Arrived(_, Arrival::Connected) => {
                (client.dial, client.socket, client.awaiting_write) = (None, Some(socket), false);
                node.sockets
                    .retain(|&other, tcp| other == socket || tcp.user != User::Client(number));
                node.sockets
                    .entry(socket)
                    .and_modify(|tcp| tcp.name = Some(client.name.into()));
                let overdue = node.routes.overdue(backend);
                self.keep_alive(index, socket);
                self.send(index, socket, Segment::Hello);
                self.later(overdue, index, Step::HelloOverdue(socket));
                self.tell(index, Event::Opened(id, backend));
            }
            Step::HelloOverdue(_) if client.greeted => {}
            Step::HelloOverdue(_) => match client.greeting.overdue(backend, &node.routes) {
                Some(GreetingStep::Leave) => {
                    assert!(client.greeting.leave(backend, Hello::Whole));
                    self.reconnect(index, socket, Duration::ZERO);
                }
                Some(GreetingStep::Wait(again)) => {
                    self.later(again, index, Step::HelloOverdue(socket));
                    self.tell(index, Event::HelloUnanswered(backend));
                }
                None => {}
            },
            Step::Arrived(_, Arrival::Reset) if !client.greeted => {
                if !client.greeting.leave(backend, Hello::Whole) {
                    client.greeting = Greeting::default();
                    self.failed_handshakes += 1;
                }
                self.tell(index, Event::HelloRefused(backend));
                self.reconnect(index, socket, ms(1));
            }
            Step::Arrived(_, ref arrival @ (Arrival::Greeted | Arrival::BadCertificate))
                if matches!(arrival, Arrival::BadCertificate) || client.habit == Habit::Rude =>
            {
                client.greeting = Greeting::default();
                let end = HandshakeEnd {
                    backend,
                    bytes_sent: 30,
                };
                let pause = if client.habit == Habit::Rude {
                    ms(100)
                } else {
                    ms(1)
                };
                self.failed_handshakes += 1;
                self.tell(index, Event::HandshakeFailed(end));
                self.reconnect(index, socket, pause);
            }
            Step::Arrived(_, Arrival::Greeted) | Step::Ask(_) => {
                client.greeting = Greeting::default();
                node.sockets
                    .entry(socket)
                    .and_modify(|tcp| tcp.exchanges = tcp.exchanges.after_sending(500));
                let report = std::mem::take(&mut client.awaiting_write);
                self.send(index, socket, Segment::Request);
                if report {
                    self.tell(index, Event::Wrote(id));
                }
            }
            Step::Arrived(_, Arrival::Answered) => {
                client.served = Some(self.now);
                match client.habit {
                    Habit::Writer => self.later(ms(100), index, Step::Ask(socket)),
                    Habit::Heartbeat => self.later(secs(10), index, Step::Ask(socket)),
                    Habit::Watch | Habit::Rude => {}
                    Habit::Once => self.reconnect(index, socket, Duration::ZERO),
                }
            }
            Step::Arrived(_, Arrival::Throttled) => self.later(secs(1), index, Step::Ask(socket)),
            Step::Arrived(_, Arrival::TimedOut) => {
                if !node.sockets[&socket].forgotten {
                    self.check_blame(index, backend, Cause::DeadFlow);
                }
                let cut = Cut {
                    connection: id,
                    backend,
                    cause: Cause::DeadFlow,
                    witness: backend,
                    after: secs(10),
                    manner: Manner::Reset,
                };
                let long_outage = self.link_down && self.now - self.link_changed > secs(8);
                assert!(
                    !long_outage || self.stopped_until > self.link_changed,
                    "the kernel cut with no witness"
                );
                self.cuts.push((self.now, cut));
                self.reconnect(index, socket, ms(1));
            }
            Step::Arrived(..) => self.reconnect(index, socket, ms(1)),
            _ => {}
        }
    }
}
