//! TCP and the apiservers: retransmission, loss, keepalives, and the CPU that each request costs.

use std::time::Duration;

use lifeline_policy::{KEEPALIVE, Outcome, PATIENT_KEEPALIVE, Time};

use crate::node::{Arrival, Step};
use crate::world::{Fault, Happening, World, ms, secs};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Message {
    Syn,
    Hello,
    Request,
    Readyz,
}

pub(crate) enum Packet {
    /// With how many times it has been lost.
    Transmit(Message, u32),
    Ack,
    /// At the apiserver since that time.
    Serve(Message, Time),
    Reply(Arrival, Duration),
    Keepalive(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Client(usize),
    Probe,
    Knock,
}

#[derive(Debug)]
pub(crate) struct Tcp {
    pub(crate) master: usize,
    pub(crate) owner: Owner,
    pub(crate) connected: bool,
    pub(crate) unacknowledged: bool,
    /// A middlebox has forgotten it.
    pub(crate) forgotten: bool,
    pub(crate) acked: Time,
    pub(crate) sent: Time,
    pub(crate) received: Time,
}

impl World {
    pub(crate) fn connect(&mut self, node: usize, master: usize, owner: Owner) -> u64 {
        self.sequence += 1;
        let (id, now) = (self.sequence, self.now);
        let tcp = Tcp {
            master,
            owner,
            connected: false,
            unacknowledged: false,
            forgotten: false,
            acked: now,
            sent: now,
            received: now,
        };
        self.nodes[node].sockets.insert(id, tcp);
        self.carry(node, id, Packet::Transmit(Message::Syn, 0));
        id
    }

    pub(crate) fn send(&mut self, node: usize, socket: u64, message: Message) {
        self.carry(node, socket, Packet::Transmit(message, 0));
    }

    pub(crate) fn keep_alive(&mut self, node: usize, socket: u64) {
        self.after(KEEPALIVE.idle, node, Happening::Packet(socket, Packet::Keepalive(0)));
    }

    pub(crate) fn reset_all(&mut self, master: usize) {
        for node in 0..self.nodes.len() {
            let sockets = self.nodes[node].sockets.iter().filter(|(_, tcp)| tcp.master == master && tcp.connected);
            for socket in sockets.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.arrive(self.round_trip, node, socket, Arrival::Reset);
            }
        }
    }

    fn arrive(&mut self, delay: Duration, node: usize, socket: u64, arrival: Arrival) {
        self.after(delay, node, Happening::Node(Step::Arrived(socket, arrival)));
    }

    pub(crate) fn carry(&mut self, node: usize, socket: u64, packet: Packet) {
        let (now, trip) = (self.now, self.round_trip);
        let patient = self.nodes[node].patient.clone();
        let Some(tcp) = self.nodes[node].sockets.get_mut(&socket) else { return };
        let master = &self.masters[tcp.master];
        let open = !self.link_down && !tcp.forgotten && master.fault != Fault::BlackHole;
        let passes = open && self.rng.f64() >= self.loss;
        let answered = passes && self.rng.f64() >= self.loss;
        let (delay, next) = match packet {
            Packet::Transmit(Message::Syn, lost) if !answered || self.rng.f64() < master.drops_syns => {
                (secs(1) * (1 << lost), Packet::Transmit(Message::Syn, lost + 1))
            }
            Packet::Transmit(..) if answered && master.fault == Fault::Killed => {
                return self.arrive(trip, node, socket, Arrival::Reset);
            }
            Packet::Transmit(Message::Syn, _) => return self.arrive(trip, node, socket, Arrival::Connected),
            Packet::Transmit(message, lost) => {
                (tcp.unacknowledged, tcp.sent) = (true, now);
                // A lost ACK costs nothing, since the reply carries it again.
                if !passes {
                    // With TCP_THIN_LINEAR_TIMEOUTS, the timeout starts to double only after six tries.
                    ((ms(200) + trip) * (1 << lost.saturating_sub(5)), Packet::Transmit(message, lost + 1))
                } else {
                    self.after(trip, node, Happening::Packet(socket, Packet::Ack));
                    (trip, Packet::Serve(message, now))
                }
            }
            Packet::Ack => return (tcp.unacknowledged, tcp.acked) = (false, now),
            Packet::Serve(message, since) => {
                let master = tcp.master;
                self.serve(master, message, since)
            }
            Packet::Reply(arrival, timeout) if !passes => (timeout, Packet::Reply(arrival, timeout * 2)),
            Packet::Reply(arrival, _) => {
                (tcp.received, tcp.acked) = (now, now);
                return self.arrive(Duration::ZERO, node, socket, arrival);
            }
            Packet::Keepalive(missed) => {
                let keepalive = if patient.contains(&tcp.master) { PATIENT_KEEPALIVE } else { KEEPALIVE };
                if tcp.unacknowledged || now - tcp.acked < keepalive.idle {
                    ((tcp.acked + keepalive.idle - now).max(ms(100)), Packet::Keepalive(0))
                } else if missed >= keepalive.count {
                    return self.arrive(Duration::ZERO, node, socket, Arrival::TimedOut);
                } else if answered {
                    tcp.acked = now;
                    (keepalive.idle, Packet::Keepalive(0))
                } else {
                    (keepalive.interval, Packet::Keepalive(missed + 1))
                }
            }
        };
        self.after(delay, node, Happening::Packet(socket, next));
    }

    fn serve(&mut self, master: usize, message: Message, since: Time) -> (Duration, Packet) {
        let master = &mut self.masters[master];
        let waited = self.now - since;
        let (arrival, cost) = match (master.fault, message) {
            (Fault::NoEtcd, Message::Readyz) if waited >= secs(4) => (Arrival::Probed(failed()), 1350),
            (Fault::Frozen | Fault::BlackHole, _)
            | (Fault::NoEtcd, Message::Readyz | Message::Request)
            | (Fault::ProbesHang, Message::Readyz) => return (ms(20), Packet::Serve(message, since)),
            (Fault::Killed, _) => (Arrival::Reset, 0),
            (_, Message::Hello | Message::Syn) => {
                *self.handshakes_each_second.entry(self.now.0.as_secs()).or_default() += 1;
                (Arrival::Greeted, 9000)
            }
            (_, Message::Request) => (Arrival::Answered, 1000),
            (fault, Message::Readyz) => {
                let outcome = match fault {
                    Fault::Failing => failed(),
                    Fault::ShuttingDown => Outcome::ShuttingDown,
                    Fault::Denying => Outcome::Denied(401),
                    Fault::Foreign => Outcome::Foreign("unknown issuer".into()),
                    _ => Outcome::Ready,
                };
                (Arrival::Probed(outcome), 1350)
            }
        };
        master.busy_until = master.busy_until.max(self.now) + Duration::from_micros(cost) / master.cores;
        (master.busy_until - self.now, Packet::Reply(arrival, ms(200) + self.round_trip))
    }
}

fn failed() -> Outcome {
    Outcome::Failed("[-]etcd".into())
}
