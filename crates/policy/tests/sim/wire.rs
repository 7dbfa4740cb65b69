//! TCP: ordered delivery, retransmission, loss in each direction, closed windows, keepalives, and
//! paths that lose only large packets.

use std::collections::VecDeque;
use std::time::Duration;

use lifeline_policy::{Exchanges, Keepalive, Outcome, Probe, Protocol, Time};

use crate::master::{Fault, Gate, LosesLarge};
use crate::node::Step;
use crate::world::{Happening, World, ms, secs};

const SHORTEST_TIMEOUT: Duration = ms(200);
/// A connection whose SYN-ACK was lost has this timeout, until its first bytes are acknowledged.
const TIMEOUT_WITHOUT_A_SAMPLE: Duration = secs(3);
const LONGEST_TIMEOUT: Duration = secs(120);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Segment {
    Hello,
    Request,
    /// With the number that its answer carries.
    Probe(Probe, u64),
}

#[derive(Clone, Debug)]
pub(crate) enum Arrival {
    Connected,
    Greeted,
    /// The TLS handshake has come, with a certificate that does not verify.
    BadCertificate,
    Answered,
    /// A client's request has got 429.
    Throttled,
    Probed(u64, Outcome),
    /// The apiserver takes no more requests on this HTTP/2 connection.
    GoAway,
    Reset,
    NoRoute,
    TimedOut,
}

pub(crate) enum Packet {
    /// With how many have been lost before it.
    Syn(u32),
    /// The retransmission timer with that number has run out.
    Retransmit(u64),
    /// For the first so many segments.
    Ack(usize),
    /// At the apiserver since that time.
    Serve(Segment, Time),
    Reply {
        arrival: Arrival,
        large: bool,
    },
    /// The apiserver's kernel sends its replies again, after this timeout.
    RepeatReplies(Duration),
    Keepalive(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum User {
    Client(usize),
    Probe,
    SynProbe,
}

#[derive(Debug)]
pub(crate) struct Tcp {
    pub(crate) master: usize,
    pub(crate) user: User,
    pub(crate) connected: bool,
    /// For a probe's connection whose TLS handshake is done.
    pub(crate) protocol: Option<Protocol>,
    /// The name that its ClientHello asks for, if it is verified under that alone.
    pub(crate) name: Option<Box<str>>,
    pub(crate) exchanges: Exchanges,
    /// A middlebox has forgotten it.
    pub(crate) forgotten: bool,

    /// Counts of segments: all that were written, those that have arrived, and those that are
    /// known to have.
    written: usize,
    delivered: usize,
    acknowledged: usize,
    undelivered: VecDeque<Segment>,
    last_delivery: Time,
    /// Each with whether it is large. The first has been lost, and the rest wait behind it.
    replies: VecDeque<(Arrival, bool)>,
    pub(crate) window_closed: bool,
    /// They back off as retries do, even while each is answered.
    window_probes: u32,

    pub(crate) acked: Time,
    pub(crate) sent: Time,
    pub(crate) received: Time,
    timer: u64,
    lost_syn_ack: bool,
    /// The timeout for a packet's first try, less the round trip.
    pub(crate) first_timeout: Duration,
    /// How many retries keep that timeout before it doubles.
    pub(crate) linear_retries: u32,
    pub(crate) retransmit_timeout: Duration,
    pub(crate) retries: u32,
    pub(crate) total_retries: u32,
    /// How many have been sent since the last acknowledgement.
    pub(crate) keepalives_missed: u32,
}

impl Tcp {
    pub(crate) fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.written
    }
}

impl Segment {
    /// With a post-quantum key share, a ClientHello is over 1,200 bytes.
    pub(crate) fn is_large(&self) -> bool {
        matches!(self, Segment::Hello | Segment::Probe(Probe::Readyz, _))
    }
}

impl World {
    pub(crate) fn connect(&mut self, node: usize, master: usize, user: User) -> u64 {
        self.sequence += 1;
        let (id, now) = (self.sequence, self.now);
        let tcp = Tcp {
            master,
            user,
            connected: false,
            protocol: None,
            name: None,
            exchanges: Exchanges::default(),
            forgotten: false,
            written: 0,
            delivered: 0,
            acknowledged: 0,
            undelivered: VecDeque::new(),
            last_delivery: now,
            replies: VecDeque::new(),
            window_closed: false,
            window_probes: 0,
            acked: now,
            sent: now,
            received: now,
            timer: 0,
            lost_syn_ack: false,
            first_timeout: SHORTEST_TIMEOUT,
            linear_retries: self.linear_retries,
            retransmit_timeout: SHORTEST_TIMEOUT,
            retries: 0,
            total_retries: 0,
            keepalives_missed: 0,
        };
        self.nodes[node].sockets.insert(id, tcp);
        self.carry(node, id, Packet::Syn(0));
        id
    }

    pub(crate) fn send(&mut self, node: usize, socket: u64, segment: Segment) {
        let Some(tcp) = self.nodes[node].sockets.get_mut(&socket) else {
            return;
        };
        let (is_first, follows_a_hole) = (tcp.is_acknowledged(), !tcp.undelivered.is_empty());
        tcp.written += 1;
        tcp.undelivered.push_back(segment);
        if is_first {
            self.start_timer(node, socket);
        }
        if !follows_a_hole {
            self.transmit(node, socket);
        }
    }

    pub(crate) fn keep_alive(&mut self, node: usize, socket: u64) {
        self.schedule(Keepalive::STRICT.idle, node, socket, Packet::Keepalive(0));
    }

    /// Tells each of the master's connections that `is_chosen` of its end.
    pub(crate) fn end_all(&mut self, master: usize, end: &Arrival, is_chosen: fn(&Tcp) -> bool) {
        for node in 0..self.nodes.len() {
            let sockets = self.nodes[node].sockets.iter();
            let open = sockets.filter(|(_, tcp)| tcp.master == master && is_chosen(tcp));
            for socket in open.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.arrive(self.round_trip_to(master), node, socket, end.clone());
            }
        }
    }

    pub(crate) fn carry(&mut self, node: usize, socket: u64, packet: Packet) {
        let Some(tcp) = self.nodes[node].sockets.get_mut(&socket) else {
            return;
        };
        match packet {
            Packet::Syn(lost) => self.send_syn(node, socket, lost),
            Packet::Retransmit(timer) if timer != tcp.timer || tcp.is_acknowledged() => {}
            Packet::Retransmit(_) => {
                if tcp.window_closed {
                    tcp.window_probes += 1;
                } else {
                    tcp.retries += 1;
                    tcp.total_retries += 1;
                }
                self.start_timer(node, socket);
                self.transmit(node, socket);
            }
            Packet::Ack(count) => self.acknowledge(node, socket, count),
            Packet::Serve(segment, since) => self.serve(node, socket, segment, since),
            Packet::Reply { arrival, large } => {
                tcp.replies.push_back((arrival, large));
                if tcp.replies.len() == 1 {
                    let master = tcp.master;
                    self.send_replies(node, socket, SHORTEST_TIMEOUT + self.round_trip_to(master));
                }
            }
            Packet::RepeatReplies(timeout) => {
                self.send_replies(node, socket, LONGEST_TIMEOUT.min(timeout * 2))
            }
            Packet::Keepalive(missed) => self.send_keepalive(node, socket, missed),
        }
    }

    fn tcp(&mut self, node: usize, socket: u64) -> &mut Tcp {
        let tcp = self.nodes[node].sockets.get_mut(&socket);
        tcp.expect("the caller has checked")
    }

    fn schedule(&mut self, delay: Duration, node: usize, socket: u64, packet: Packet) {
        self.after(delay, node, Happening::Packet(socket, packet));
    }

    fn arrive(&mut self, delay: Duration, node: usize, socket: u64, arrival: Arrival) {
        self.after(delay, node, Happening::Node(Step::Arrived(socket, arrival)));
    }

    /// Whether one packet of the connection gets through, in either direction.
    fn passes(&mut self, node: usize, socket: u64) -> bool {
        let tcp = &self.nodes[node].sockets[&socket];
        let is_cut_off = self.masters[tcp.master].fault == Fault::BlackHole;
        !self.link_down && !tcp.forgotten && !is_cut_off && self.rng.f64() >= self.loss
    }

    /// The round trip of one packet.
    fn draw_round_trip(&mut self, master: usize) -> Duration {
        self.round_trip + self.masters[master].distance + self.jitter.mul_f64(self.rng.f64())
    }

    fn send_syn(&mut self, node: usize, socket: u64, lost: u32) {
        let at = self.tcp(node, socket).master;
        let arrives = self.passes(node, socket) && self.rng.f64() >= self.masters[at].drops_syns;
        let is_answered = arrives && self.passes(node, socket);
        self.tcp(node, socket).lost_syn_ack |= arrives && !is_answered;
        let master = &self.masters[at];
        let arrival = match master.gate {
            Gate::NoRoute => return self.arrive(Duration::ZERO, node, socket, Arrival::NoRoute),
            _ if !is_answered => {
                return self.schedule(secs(1) * (1 << lost), node, socket, Packet::Syn(lost + 1));
            }
            Gate::Prohibits => Arrival::NoRoute,
            Gate::Refuses => Arrival::Reset,
            _ if matches!(master.fault, Fault::Killed | Fault::Terminating) => Arrival::Reset,
            _ => Arrival::Connected,
        };
        let trip = self.draw_round_trip(at);
        self.arrive(trip, node, socket, arrival);
    }

    fn start_timer(&mut self, node: usize, socket: u64) {
        let master = self.tcp(node, socket).master;
        // The kernel allows for the spread of the round trips too.
        let trip = self.round_trip_to(master) + self.jitter / 2;
        let tcp = self.tcp(node, socket);
        let first = if tcp.lost_syn_ack && tcp.acknowledged == 0 {
            TIMEOUT_WITHOUT_A_SAMPLE
        } else {
            tcp.first_timeout + trip
        };
        let doublings = tcp.retries.saturating_sub(tcp.linear_retries) + tcp.window_probes;
        let backoff = 1 << doublings.min(10);
        tcp.retransmit_timeout = LONGEST_TIMEOUT.min(first * backoff);
        tcp.timer += 1;
        let (timeout, timer) = (tcp.retransmit_timeout, tcp.timer);
        self.schedule(timeout, node, socket, Packet::Retransmit(timer));
    }

    /// Sends what has not arrived, up to the first loss. With nothing left, it sends a duplicate.
    fn transmit(&mut self, node: usize, socket: u64) {
        let (now, at) = (self.now, self.tcp(node, socket).master);
        let trip = self.draw_round_trip(at);
        let master = &self.masters[at];
        let (is_killed, stops_reading) = (master.fault == Fault::Killed, master.stops_reading);
        let loses_large = master.loses_large == Some(LosesLarge::Upward);
        self.tcp(node, socket).sent = now;
        let mut any_arrived = false;
        while self.passes(node, socket) {
            let tcp = self.tcp(node, socket);
            if loses_large && tcp.undelivered.front().is_some_and(Segment::is_large) {
                break;
            }
            any_arrived = true;
            tcp.window_closed = stops_reading && tcp.undelivered.front() == Some(&Segment::Request);
            if is_killed || tcp.window_closed {
                break;
            }
            let Some(segment) = tcp.undelivered.pop_front() else {
                break;
            };
            tcp.delivered += 1;
            // A later segment never overtakes an earlier one.
            tcp.last_delivery = tcp.last_delivery.max(now + trip);
            let (delay, is_last) = (tcp.last_delivery - now, tcp.undelivered.is_empty());
            self.schedule(delay, node, socket, Packet::Serve(segment, now));
            if is_last {
                break;
            }
        }
        if !any_arrived || !self.passes(node, socket) {
            return;
        }
        if is_killed {
            return self.arrive(trip, node, socket, Arrival::Reset);
        }
        let delivered = self.tcp(node, socket).delivered;
        self.schedule(trip, node, socket, Packet::Ack(delivered));
    }

    fn acknowledge(&mut self, node: usize, socket: u64, count: usize) {
        let now = self.now;
        let tcp = self.tcp(node, socket);
        (tcp.acked, tcp.keepalives_missed) = (now, 0);
        if count <= tcp.acknowledged {
            return;
        }
        tcp.acknowledged = count;
        tcp.retries = 0;
        tcp.window_probes = 0;
        if !tcp.is_acknowledged() {
            self.start_timer(node, socket);
        }
    }

    fn serve(&mut self, node: usize, socket: u64, segment: Segment, since: Time) {
        let now = self.now;
        let tcp = &self.nodes[node].sockets[&socket];
        let master = &mut self.masters[tcp.master];
        let Some(arrival) = master.serve(&segment, tcp.name.as_deref(), now - since, now) else {
            return self.schedule(ms(20), node, socket, Packet::Serve(segment, since));
        };
        if segment == Segment::Hello && matches!(tcp.user, User::Client(_)) {
            *self
                .handshakes_each_second
                .entry(now.0.as_secs())
                .or_default() += 1;
        }
        let is_request = matches!(
            segment,
            Segment::Probe(Probe::Readyz | Probe::Read | Probe::Reread, _)
        );
        let goes_away = is_request
            && tcp.protocol == Some(Protocol::Http2)
            && self.rng.f64() < master.goaway_chance;
        let (delay, large) = (master.busy_until - now, segment.is_large());
        self.schedule(delay, node, socket, Packet::Reply { arrival, large });
        if goes_away {
            let (arrival, large) = (Arrival::GoAway, false);
            self.schedule(delay, node, socket, Packet::Reply { arrival, large });
        }
    }

    /// Sends the replies that wait, up to the first loss. That one is sent again after `timeout`.
    fn send_replies(&mut self, node: usize, socket: u64, timeout: Duration) {
        let (now, at) = (self.now, self.tcp(node, socket).master);
        let loses_large = self.masters[at].loses_large == Some(LosesLarge::Downward);
        while let Some((arrival, large)) = self.tcp(node, socket).replies.front().cloned() {
            if (large && loses_large) || !self.passes(node, socket) {
                return self.schedule(timeout, node, socket, Packet::RepeatReplies(timeout));
            }
            let tcp = self.tcp(node, socket);
            tcp.replies.pop_front();
            tcp.received = now;
            // Each reply acknowledges what has arrived before it.
            if tcp.last_delivery <= now {
                let delivered = tcp.delivered;
                self.acknowledge(node, socket, delivered);
            }
            self.tcp(node, socket).acked = now;
            self.arrive(Duration::ZERO, node, socket, arrival);
        }
    }

    fn send_keepalive(&mut self, node: usize, socket: u64, missed: u32) {
        let (now, at) = (self.now, self.tcp(node, socket).master);
        let keepalive = self.nodes[node].keepalive(at);
        let is_answered = self.passes(node, socket) && self.passes(node, socket);
        let tcp = self.tcp(node, socket);
        let (delay, missed) = if !tcp.is_acknowledged() || now - tcp.acked < keepalive.idle {
            ((tcp.acked + keepalive.idle - now).max(ms(100)), 0)
        } else if missed >= keepalive.count {
            return self.arrive(Duration::ZERO, node, socket, Arrival::TimedOut);
        } else if is_answered {
            tcp.acked = now;
            (keepalive.idle, 0)
        } else {
            (keepalive.interval, missed + 1)
        };
        tcp.keepalives_missed = missed;
        self.schedule(delay, node, socket, Packet::Keepalive(missed));
    }
}
