//! One node: the policy, and what carries out its actions.
//!
//! The invariants are checked here, in every scenario, against what really came over the wire.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use lifeline_policy::*;

use crate::wire::{Message, Owner, Tcp};
use crate::world::{Fault, Happening, World, address, master_at, ms, secs};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Habit {
    /// Asks again 100 ms after each answer.
    Writer,
    /// Asks every 10 s.
    Heartbeat,
    /// Asks once, and then only waits.
    Watch,
    /// Asks once, and hangs up.
    Once,
}

#[derive(Clone, Debug)]
pub(crate) enum Arrival {
    Connected,
    Greeted,
    Answered,
    Probed(Outcome),
    Reset,
    TimedOut,
}

pub(crate) enum Step {
    Wake,
    Event(Event),
    Arrived(u64, Arrival),
    Dial(usize),
    DialOverdue(u64),
    HelloOverdue(u64),
    Ask(u64),
    ProbeTimeout(usize, Time),
    Abandon(u64),
}

pub(crate) struct Client {
    pub(crate) habit: Habit,
    pub(crate) dial: Option<(Dial, Time)>,
    pub(crate) socket: Option<u64>,
    pub(crate) greeted: bool,
    pub(crate) replayed: bool,
    pub(crate) awaiting_write: bool,
    pub(crate) served: Option<Time>,
}

/// What this node has really heard from a master.
#[derive(Default)]
pub(crate) struct Heard {
    pub(crate) byte: Option<Time>,
    pub(crate) knock: Option<Time>,
    pub(crate) pass: Option<Time>,
    pub(crate) failure: Option<Time>,
    pub(crate) probe_socket: Option<u64>,
    pub(crate) probe_sent: Option<Time>,
}

pub(crate) struct Node {
    pub(crate) pool: Pool,
    pub(crate) routes: Routes,
    pub(crate) sockets: BTreeMap<u64, Tcp>,
    pub(crate) clients: Vec<Client>,
    pub(crate) patient: Vec<usize>,
    pub(crate) saves: Vec<Vec<SocketAddr>>,
    pub(crate) heard: BTreeMap<usize, Heard>,
    pub(crate) wake: Option<Time>,
}

impl Node {
    pub(crate) fn master_of(&self, client: usize) -> Option<usize> {
        let client = &self.clients[client];
        client.socket.filter(|_| client.greeted).map(|socket| self.sockets[&socket].master)
    }

    /// A middlebox forgets this client's connection.
    pub(crate) fn forget(&mut self, client: usize) {
        let socket = self.clients[client].socket.expect("the client is not connected");
        self.sockets.entry(socket).and_modify(|tcp| tcp.forgotten = true);
    }

    pub(crate) fn forget_probes(&mut self) {
        self.sockets.values_mut().filter(|tcp| tcp.owner == Owner::Probe).for_each(|tcp| tcp.forgotten = true);
    }

    pub(crate) fn order(&self) -> Vec<Route> {
        let on = |backend, tcp: &&Tcp| address(tcp.master) == backend && matches!(tcp.owner, Owner::Client(_));
        self.routes.order(|backend| self.sockets.values().filter(|tcp| on(backend, tcp)).count())
    }
}

struct Readings<'a>(&'a BTreeMap<u64, Tcp>, &'a BTreeMap<usize, Heard>, Time, Duration);

impl Gauges for Readings<'_> {
    fn connection(&self, id: ConnectionId) -> Option<Socket> {
        let Readings(sockets, _, now, round_trip) = *self;
        sockets.get(&id.0).filter(|tcp| tcp.connected).map(|tcp| Socket {
            outstanding: if tcp.unacknowledged { Outstanding::Unacknowledged } else { Outstanding::Nothing },
            backlog: false,
            since_ack: now - tcp.acked,
            since_sent: now - tcp.sent,
            since_received: now - tcp.received,
            round_trip,
        })
    }

    fn probe(&self, backend: SocketAddr) -> Option<Socket> {
        self.connection(ConnectionId(self.1.get(&master_at(backend))?.probe_socket?))
    }

    fn since_byte(&self, backend: SocketAddr) -> Option<Duration> {
        Some(self.2 - self.1.get(&master_at(backend))?.byte?)
    }
}

impl World {
    pub(crate) fn add_node(&mut self, settings: Settings) -> usize {
        self.nodes.push(Node {
            pool: Pool::new(format!("node-{}-{}", self.seed, self.nodes.len()), self.rng.u64(..), settings, self.now),
            routes: Routes::default(),
            sockets: BTreeMap::new(),
            clients: Vec::new(),
            patient: Vec::new(),
            saves: Vec::new(),
            heard: BTreeMap::new(),
            wake: Some(self.now),
        });
        self.later(Duration::ZERO, self.nodes.len() - 1, Step::Wake);
        self.nodes.len() - 1
    }

    pub(crate) fn add_client(&mut self, node: usize, habit: Habit) -> usize {
        let clients = &mut self.nodes[node].clients;
        let client = clients.len();
        clients.push(Client {
            habit,
            dial: None,
            socket: None,
            greeted: false,
            replayed: false,
            awaiting_write: false,
            served: None,
        });
        self.later(Duration::ZERO, node, Step::Dial(client));
        client
    }

    pub(crate) fn later(&mut self, delay: Duration, node: usize, step: Step) {
        self.after(delay, node, Happening::Node(step));
    }

    pub(crate) fn tell(&mut self, node: usize, event: Event) {
        self.nodes[node].pool.handle(event, self.now);
        self.advance(node);
    }

    pub(crate) fn advance(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let mut actions = Vec::new();
        let readings = Readings(&node.sockets, &node.heard, self.now, self.round_trip);
        let deadline = node.pool.advance(self.now, &readings, &mut actions);
        if node.wake.is_none_or(|wake| deadline < wake) {
            node.wake = Some(deadline);
            self.later(deadline - self.now, index, Step::Wake);
        }
        actions.into_iter().for_each(|action| self.perform(index, action));
    }

    fn perform(&mut self, index: usize, action: Action) {
        let node = &mut self.nodes[index];
        match action {
            Action::Publish(routes) => node.routes = routes,
            Action::Save(addresses) => node.saves.push(addresses),
            Action::Note(Note::Removed { backend }) => {
                let heard = node.heard.insert(master_at(backend), Heard::default());
                heard.and_then(|heard| node.sockets.remove(&heard.probe_socket?));
            }
            Action::Note(_) => {}
            Action::Patience { backend, patient: true } => node.patient.push(master_at(backend)),
            Action::Patience { backend, .. } => node.patient.retain(|&master| master != master_at(backend)),
            Action::AwaitWrite(id) => {
                if let Owner::Client(client) = node.sockets[&id.0].owner {
                    node.clients[client].awaiting_write = true;
                }
            }
            Action::Lookup { source, via } => {
                let answer = self.look_up(&source, via);
                self.later(ms(2), index, Step::Event(Event::Resolved(source, answer)));
            }
            Action::Knock { backend, timeout } => {
                let socket = self.connect(index, master_at(backend), Owner::Knock);
                self.later(timeout, index, Step::Abandon(socket));
            }
            Action::Probe { backend, fresh, timeout } => self.probe(index, master_at(backend), fresh, timeout),
            Action::Cut(cut) => {
                self.check_witness(index, &cut);
                self.cuts.push((self.now, cut));
                self.reconnect(index, cut.connection.0, ms(1));
            }
        }
    }

    fn check_witness(&self, node: usize, cut: &Cut) {
        let heard = &self.nodes[node].heard[&master_at(cut.witness)];
        // Evidence does not age while the proxy is stopped.
        let resumed = self.now - self.stopped_until < secs(3);
        let recent = |at: Option<Time>, limit| at.is_some_and(|at| resumed || self.now - at <= limit);
        let sound = match cut.cause {
            Cause::Unreachable => cut.witness != cut.backend && recent(heard.knock, secs(1)),
            Cause::DeadFlow => recent(heard.knock, secs(1)),
            Cause::Preferred | Cause::Rebalance => recent(heard.pass, secs(16)),
            _ => {
                let clean = heard.failure.is_none_or(|at| self.now - at >= secs(15));
                cut.witness != cut.backend && recent(heard.pass, secs(2)) && clean
            }
        };
        assert!(sound, "cut with no witness at {:?}: {cut:?}", self.now);
    }

    fn look_up(&mut self, source: &Source, via: Option<SocketAddr>) -> Option<Answer> {
        let mut masters = match source {
            _ if self.link_down => return None,
            Source::Upstream(name) => {
                self.lookups.push(self.now);
                self.zone.get(name)?.clone()
            }
            Source::Endpoints if self.masters[master_at(via?)].fault == Fault::None => self.endpoints.clone(),
            Source::Local => vec![self.local?],
            _ => return None,
        };
        if let Some(subset) = self.subset {
            self.rng.shuffle(&mut masters);
            masters.truncate(subset);
        }
        Some(Answer::whole(masters.into_iter().map(address).collect(), self.ttl))
    }

    fn probe(&mut self, index: usize, master: usize, fresh: bool, timeout: Duration) {
        self.probes += 1;
        let node = &mut self.nodes[index];
        let heard = node.heard.entry(master).or_default();
        let cancels = heard.probe_sent.replace(self.now).is_some();
        match heard.probe_socket.filter(|socket| node.sockets.contains_key(socket)) {
            Some(kept) if !fresh && !cancels => self.send(index, kept, Message::Readyz),
            old => {
                old.and_then(|socket| node.sockets.remove(&socket));
                let socket = self.connect(index, master, Owner::Probe);
                self.nodes[index].heard.entry(master).or_default().probe_socket = Some(socket);
            }
        }
        self.later(timeout, index, Step::ProbeTimeout(master, self.now));
    }

    fn probed(&mut self, index: usize, master: usize, outcome: Outcome) {
        let node = &mut self.nodes[index];
        let heard = node.heard.entry(master).or_default();
        if matches!(outcome, Outcome::Unanswered | Outcome::Refused) {
            heard.probe_socket.and_then(|socket| node.sockets.remove(&socket));
        }
        if heard.probe_sent.take().is_some() {
            let passed = matches!(outcome, Outcome::Ready | Outcome::Denied(_));
            *(if passed { &mut heard.pass } else { &mut heard.failure }) = Some(self.now);
            self.tell(index, Event::Probed(address(master), outcome));
        }
    }

    pub(crate) fn step(&mut self, index: usize, step: Step) {
        let node = &mut self.nodes[index];
        match step {
            Step::Wake if node.wake.is_some_and(|wake| wake <= self.now) => {
                node.wake = None;
                self.advance(index);
            }
            Step::Wake => {}
            Step::Event(event) => self.tell(index, event),
            Step::Dial(client) => self.dial(index, client),
            Step::Abandon(socket) => _ = node.sockets.remove(&socket),
            Step::ProbeTimeout(master, sent) if node.heard[&master].probe_sent == Some(sent) => {
                self.probed(index, master, Outcome::Unanswered);
            }
            Step::ProbeTimeout(..) => {}
            Step::Arrived(socket, _) | Step::DialOverdue(socket) | Step::HelloOverdue(socket) | Step::Ask(socket) => {
                let Some(tcp) = node.sockets.get_mut(&socket) else { return };
                let (master, owner, was_connected, sent) = (tcp.master, tcp.owner, tcp.connected, tcp.sent);
                if matches!(step, Step::Arrived(_, Arrival::Connected)) {
                    (tcp.connected, tcp.acked, tcp.received) = (true, self.now, self.now);
                }
                match (owner, step) {
                    (Owner::Client(client), step) => self.client_step(index, client, socket, step),
                    (Owner::Knock, Step::Arrived(_, arrival)) => {
                        node.sockets.remove(&socket);
                        let mut knock = Knock::Refused;
                        if matches!(arrival, Arrival::Connected) {
                            node.heard.entry(master).or_default().knock = Some(self.now);
                            knock = Knock::Accepted { took: self.now - sent };
                        }
                        self.tell(index, Event::Knocked(address(master), knock));
                    }
                    (_, Step::Arrived(_, Arrival::Connected)) => {
                        self.keep_alive(index, socket);
                        self.send(index, socket, Message::Hello);
                    }
                    (_, Step::Arrived(_, Arrival::Greeted)) => self.send(index, socket, Message::Readyz),
                    (_, Step::Arrived(_, Arrival::Probed(outcome))) => self.probed(index, master, outcome),
                    (_, Step::Arrived(..)) if was_connected && node.heard[&master].probe_sent.is_none() => {
                        node.sockets.remove(&socket);
                    }
                    (_, Step::Arrived(_, Arrival::TimedOut)) => self.probed(index, master, Outcome::Unanswered),
                    _ => self.probed(index, master, Outcome::Refused),
                }
            }
        }
    }
}
