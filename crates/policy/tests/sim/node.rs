//! One node: the policy, and what carries out its actions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use lifeline_policy::*;

use crate::master::{Fault, Gate, Master};
use crate::probes::Prober;
use crate::wire::{Arrival, Segment, Tcp, User};
use crate::world::{Happening, KUBELET_NAME, SERVICE, World, address, master_at, ms};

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
    /// Hangs up on every certificate, and tries again 100 ms later.
    Rude,
}

pub(crate) enum Step {
    Wake,
    Event(Event),
    Arrived(u64, Arrival),
    Dial(usize),
    DialOverdue(u64),
    HelloOverdue(u64),
    Ask(u64),
    ProbeTimeout(usize, u64),
    Abandon(u64),
}

pub(crate) struct Client {
    pub(crate) habit: Habit,
    /// The name that it verifies.
    pub(crate) name: &'static str,
    pub(crate) dial: Option<(Dial, Time)>,
    pub(crate) socket: Option<u64>,
    pub(crate) greeted: bool,
    pub(crate) greeting: Greeting,
    pub(crate) awaiting_write: bool,
    pub(crate) served: Option<Time>,
    /// When the proxy last told it that no master can serve it.
    pub(crate) failed: Option<Time>,
}

pub(crate) struct Node {
    pub(crate) pool: Pool,
    pub(crate) routes: Routes,
    pub(crate) fence: FenceOrders,
    pub(crate) sockets: BTreeMap<u64, Tcp>,
    pub(crate) clients: Vec<Client>,
    /// For each master whose connections do not have the strict keepalives.
    pub(crate) lenient: BTreeMap<usize, Keepalive>,
    pub(crate) saves: Vec<Vec<SocketAddr>>,
    pub(crate) probers: BTreeMap<usize, Prober>,
    /// The master on which it watches for drains.
    pub(crate) watches: Option<usize>,
    pub(crate) wake: Option<Time>,
}

impl Node {
    pub(crate) fn master_of(&self, client: usize) -> Option<usize> {
        let client = &self.clients[client];
        client
            .socket
            .filter(|_| client.greeted)
            .map(|socket| self.sockets[&socket].master)
    }

    pub(crate) fn keepalive(&self, master: usize) -> Keepalive {
        *self.lenient.get(&master).unwrap_or(&Keepalive::STRICT)
    }

    pub(crate) fn tcp_of(&mut self, client: usize) -> &mut Tcp {
        let socket = self.clients[client].socket;
        socket
            .and_then(|socket| self.sockets.get_mut(&socket))
            .expect("the client is not connected")
    }

    /// A middlebox forgets this client's connection.
    pub(crate) fn forget(&mut self, client: usize) {
        self.tcp_of(client).forgotten = true;
    }

    pub(crate) fn forget_probes(&mut self) {
        self.sockets
            .values_mut()
            .filter(|tcp| tcp.user == User::Probe)
            .for_each(|tcp| tcp.forgotten = true);
    }

    pub(crate) fn order(&self) -> Vec<Route> {
        let on = |backend, tcp: &&Tcp| {
            address(tcp.master) == backend && matches!(tcp.user, User::Client(_))
        };
        self.routes
            .order(|backend| self.sockets.values().filter(|tcp| on(backend, tcp)).count())
    }
}

struct Readings<'a> {
    sockets: &'a BTreeMap<u64, Tcp>,
    probers: &'a BTreeMap<usize, Prober>,
    masters: &'a [Master],
    local: Option<usize>,
    flows: &'a BTreeSet<usize>,
    counted_none: Option<Time>,
    served: &'a BTreeMap<usize, Time>,
    now: Time,
    round_trip: Duration,
}

impl Readings<'_> {
    fn kept(&self, backend: SocketAddr) -> Option<u64> {
        self.probers.get(&master_at(backend))?.kept
    }
}

impl Gauges for Readings<'_> {
    fn connection(&self, id: ConnectionId) -> Option<SocketState> {
        let tcp = self.sockets.get(&id.0).filter(|tcp| tcp.connected)?;
        let round_trip = self.round_trip + self.masters[tcp.master].distance;
        Some(SocketState {
            outstanding: if tcp.is_acknowledged() {
                Outstanding::Nothing
            } else if tcp.window_closed {
                Outstanding::WindowClosed
            } else {
                Outstanding::Unacknowledged
            },
            backlog: false,
            exchanges: tcp.exchanges,
            since_ack: self.now - tcp.acked,
            since_sent: self.now - tcp.sent,
            since_received: self.now - tcp.received,
            round_trip,
            shortest_round_trip: round_trip,
            retransmit_timeout: tcp.retransmit_timeout,
            retries: if tcp.is_acknowledged() {
                tcp.keepalives_missed
            } else {
                tcp.retries
            },
            retransmitted: tcp.total_retries,
            until_next_try: None,
        })
    }

    fn probe(&self, backend: SocketAddr) -> Option<SocketState> {
        self.connection(ConnectionId(self.kept(backend)?))
    }

    fn inherited_probe(&self, backend: SocketAddr) -> Option<SocketState> {
        let socket = self.probers.get(&master_at(backend))?.inherited?;
        self.connection(ConnectionId(socket))
    }

    fn protocol(&self, backend: SocketAddr) -> Option<Protocol> {
        self.sockets.get(&self.kept(backend)?)?.protocol
    }

    fn certificate(&self, backend: SocketAddr) -> Option<ServingCertificate> {
        self.probers.get(&master_at(backend))?.certificate
    }

    fn has_route(&self, backend: SocketAddr) -> bool {
        self.masters[master_at(backend)].gate != Gate::NoRoute
    }

    fn is_here(&self, backend: SocketAddr) -> bool {
        self.local == Some(master_at(backend))
    }

    fn has_flows(&self, backend: SocketAddr, max_age: Duration) -> bool {
        let is_ruled_out = self.counted_none.is_some_and(|at| self.now - at < max_age);
        !is_ruled_out && self.flows.contains(&master_at(backend))
    }

    fn since_byte(&self, backend: SocketAddr) -> Option<Duration> {
        Some(self.now - self.probers.get(&master_at(backend))?.byte?)
    }

    fn since_flow_served(&self, backend: SocketAddr) -> Option<Duration> {
        Some(self.now - *self.served.get(&master_at(backend))?)
    }
}

impl World {
    pub(crate) fn add_node(&mut self, settings: Settings) -> usize {
        self.nodes.push(Node {
            pool: Pool::new(
                format!("node-{}-{}", self.seed, self.nodes.len()),
                self.rng.u64(..),
                settings,
                self.now,
            ),
            routes: Routes::default(),
            fence: FenceOrders::default(),
            sockets: BTreeMap::new(),
            clients: Vec::new(),
            lenient: BTreeMap::new(),
            saves: Vec::new(),
            probers: BTreeMap::new(),
            watches: None,
            wake: Some(self.now),
        });
        let node = self.nodes.len() - 1;
        let credentials = ProbeCredentials {
            anonymous: self.anonymous,
            kubelet_name: Some(KUBELET_NAME.into()),
        };
        self.nodes[node]
            .pool
            .handle(Event::CredentialsChanged(credentials), self.now);
        self.later(Duration::ZERO, node, Step::Wake);
        node
    }

    pub(crate) fn add_client(&mut self, node: usize, habit: Habit) -> usize {
        let clients = &mut self.nodes[node].clients;
        let client = clients.len();
        clients.push(Client {
            habit,
            name: KUBELET_NAME,
            dial: None,
            socket: None,
            greeted: false,
            greeting: Greeting::default(),
            awaiting_write: false,
            served: None,
            failed: None,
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
        let readings = Readings {
            sockets: &node.sockets,
            probers: &node.probers,
            masters: &self.masters,
            local: self.local,
            flows: &self.flows,
            counted_none: self.counted_none,
            served: &self.served,
            now: self.now,
            round_trip: self.round_trip + self.jitter / 2,
        };
        let deadline = node.pool.advance(self.now, &readings, &mut actions);
        if node.wake.is_none_or(|wake| deadline < wake) {
            node.wake = Some(deadline);
            self.later(deadline - self.now, index, Step::Wake);
        }
        actions
            .into_iter()
            .for_each(|action| self.perform(index, action));
    }

    fn perform(&mut self, index: usize, action: Action) {
        let node = &mut self.nodes[index];
        match action {
            Action::Publish(routes) => node.routes = routes,
            Action::Save(addresses) => node.saves.push(addresses),
            Action::Note(Note::Removed { backend }) => {
                node.probers.insert(master_at(backend), Prober::default());
                self.close_unused(index, master_at(backend));
            }
            Action::Announce { moved, .. } => self.announcements.push((self.now, moved)),
            Action::Note(_) => {}
            Action::WatchDrains(via) => {
                node.watches = Some(master_at(via));
                self.send_drains(index);
            }
            Action::SetKeepalive { backend, keepalive } => {
                node.lenient.remove(&master_at(backend));
                if keepalive != Keepalive::STRICT {
                    node.lenient.insert(master_at(backend), keepalive);
                }
            }
            Action::AwaitWrite(id) => {
                if let User::Client(client) = node.sockets[&id.0].user {
                    node.clients[client].awaiting_write = true;
                }
            }
            Action::Lookup { source, via } => {
                let answer = self.look_up(&source, via);
                self.later(ms(2), index, Step::Event(Event::Resolved(source, answer)));
            }
            Action::SynProbe { backend, timeout } => {
                if let Some(socket) = node
                    .probers
                    .get(&master_at(backend))
                    .and_then(|prober| prober.inherited)
                {
                    self.send(index, socket, Segment::Request);
                }
                let socket = self.connect(index, master_at(backend), User::SynProbe);
                self.later(timeout, index, Step::Abandon(socket));
            }
            Action::Probe {
                backend,
                probe,
                timeout,
            } => self.probe(index, master_at(backend), probe, timeout),
            Action::Disconnect(backend) => self.disconnect(index, master_at(backend)),
            Action::Fence(orders) => {
                let former = std::mem::replace(&mut node.fence, orders.clone());
                for new in &orders.rejected {
                    assert_ne!(Some(master_at(new.backend)), self.local);
                    assert_ne!(Some(new.backend), orders.detour);
                    if !former.rejected.contains(new) {
                        self.check_blame(index, new.backend, new.cause);
                        self.check_witness(index, new.backend, new.cause, new.witness);
                    }
                }
                self.fence_orders.push((self.now, orders));
            }
            Action::Cut(cut) => {
                if !node.sockets[&cut.connection.0].forgotten {
                    self.check_blame(index, cut.backend, cut.cause);
                }
                self.check_witness(index, cut.backend, cut.cause, cut.witness);
                self.cuts.push((self.now, cut));
                self.reconnect(index, cut.connection.0, ms(1));
            }
        }
    }

    fn look_up(&mut self, source: &Source, via: Option<SocketAddr>) -> Option<Answer> {
        let mut masters = match source {
            _ if self.link_down => return None,
            Source::Upstream(name) => {
                self.lookups.push(self.now);
                self.zone.get(name)?.clone()
            }
            Source::Endpoints if via == Some(SERVICE) => {
                self.asked_the_service += 1;
                self.endpoints.clone()
            }
            Source::Endpoints if self.masters[master_at(via?)].fault == Fault::None => {
                self.endpoints.clone()
            }
            Source::Local => vec![self.local?],
            _ => return None,
        };
        if let Some(subset) = self.subset {
            self.rng.shuffle(&mut masters);
            masters.truncate(subset);
        }
        Some(Answer::whole(
            masters.into_iter().map(address).collect(),
            self.ttl,
        ))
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
            Step::ProbeTimeout(master, number) => {
                self.probed(index, master, number, Outcome::Unanswered)
            }
            Step::Arrived(socket, _)
            | Step::DialOverdue(socket)
            | Step::HelloOverdue(socket)
            | Step::Ask(socket) => {
                let Some(tcp) = node.sockets.get_mut(&socket) else {
                    return;
                };
                let (master, user) = (tcp.master, tcp.user);
                if matches!(step, Step::Arrived(_, Arrival::Connected)) {
                    tcp.connected = true;
                    (tcp.acked, tcp.received) = (self.now, self.now);
                }
                match (user, step) {
                    (User::Client(client), step) => self.client_step(index, client, socket, step),
                    (User::Probe, Step::Arrived(_, arrival)) => {
                        self.probe_step(index, master, socket, arrival)
                    }
                    (User::SynProbe, Step::Arrived(_, arrival)) => {
                        node.sockets.remove(&socket);
                        let outcome = match arrival {
                            Arrival::Connected => {
                                node.probers.entry(master).or_default().accepted_syn =
                                    Some(self.now);
                                SynOutcome::Accepted {
                                    took: self.round_trip_to(master),
                                }
                            }
                            Arrival::Reset => SynOutcome::Refused,
                            _ => return,
                        };
                        self.tell(index, Event::SynProbed(address(master), outcome));
                    }
                    _ => {}
                }
            }
        }
    }
}
