//! The simulated cluster, its clock, and the record of what its clients lived through.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use lifeline_policy::{
    Cause, Cut, DrainList, FenceOrders, Moved, Probe, Protocol, Settings, Time, Verdict,
};

use crate::master::{Fault, Gate, Master};
use crate::node::{Habit, Node, Step};
use crate::wire::{Arrival, Packet};

pub(crate) const NAME: &str = "api.example:6443";
pub(crate) const KUBELET_NAME: &str = "api.example";
pub(crate) const SERVICE: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 96)), 443);
/// Masters from this number on have IPv6 addresses.
pub(crate) const FIRST_V6: usize = 600;

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) fn address(master: usize) -> SocketAddr {
    let port = 7000 + master as u16;
    match master {
        FIRST_V6.. => SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, port], port)),
        _ => SocketAddr::from(([198, 18, (master / 256) as u8, master as u8], port)),
    }
}

pub(crate) fn master_at(address: SocketAddr) -> usize {
    usize::from(address.port() - 7000)
}

pub(crate) fn defaults() -> Settings {
    Settings {
        upstreams: vec![NAME.into()],
        ..Settings::default()
    }
}

pub(crate) enum Happening {
    Node(Step),
    Packet(u64, Packet),
}

pub(crate) struct World {
    pub(crate) now: Time,
    pub(crate) seed: u64,
    pub(crate) rng: fastrand::Rng,
    queue: BTreeMap<(Time, u64), (usize, Happening)>,
    pub(crate) sequence: u64,

    pub(crate) masters: Vec<Master>,
    pub(crate) nodes: Vec<Node>,
    /// Whether probes have no credentials, and so use HTTP/1.1.
    pub(crate) anonymous: bool,
    pub(crate) link_down: bool,
    pub(crate) link_changed: Time,
    pub(crate) loss: f64,
    pub(crate) round_trip: Duration,
    /// Each packet's round trip is longer by up to this much.
    pub(crate) jitter: Duration,
    /// How many of a new connection's retries come at an even pace. Under BBR, none does.
    pub(crate) linear_retries: u32,
    /// When the link or a master last lost every packet.
    pub(crate) last_outage: Option<Time>,
    pub(crate) stopped_until: Time,

    /// What each name answers. One that is absent fails.
    pub(crate) zone: BTreeMap<String, Vec<usize>>,
    pub(crate) ttl: Duration,
    /// Answer with this many of the addresses, picked at random.
    pub(crate) subset: Option<usize>,
    pub(crate) endpoints: Vec<usize>,
    /// What the annotation says.
    pub(crate) drained: DrainList,
    /// The master that is on the node itself.
    pub(crate) local: Option<usize>,
    /// The masters to which pods are connected.
    pub(crate) flows: BTreeSet<usize>,
    /// When a count last found no flow at all, as one for `status` may.
    pub(crate) counted_none: Option<Time>,
    /// When the tap last saw each master serve a pod.
    pub(crate) served: BTreeMap<usize, Time>,

    pub(crate) cuts: Vec<(Time, Cut)>,
    /// Each change of any node's fence.
    pub(crate) fence_orders: Vec<(Time, FenceOrders)>,
    pub(crate) announcements: Vec<(Time, Vec<Moved>)>,
    pub(crate) asked_the_service: usize,
    pub(crate) refused: usize,
    pub(crate) lookups: Vec<Time>,
    pub(crate) failed_handshakes: usize,
    /// Set it to record them.
    pub(crate) probes_sent: Option<Vec<Probe>>,
    /// Those of clients.
    pub(crate) handshakes_each_second: BTreeMap<u64, usize>,
}

impl World {
    /// Three masters in DNS, and no node yet.
    pub(crate) fn new(seed: u64) -> World {
        let mut world = World {
            now: Time(secs(1000)),
            seed,
            rng: fastrand::Rng::with_seed(seed),
            queue: BTreeMap::new(),
            sequence: 0,
            masters: Vec::new(),
            nodes: Vec::new(),
            anonymous: false,
            link_down: false,
            link_changed: Time::default(),
            loss: 0.0,
            round_trip: ms(1),
            jitter: Duration::ZERO,
            // With TCP_THIN_LINEAR_TIMEOUTS, the timeout starts to double only after six tries.
            linear_retries: 5,
            last_outage: None,
            stopped_until: Time::default(),
            zone: BTreeMap::from([(NAME.into(), vec![0, 1, 2])]),
            ttl: secs(5),
            subset: None,
            endpoints: Vec::new(),
            drained: DrainList::default(),
            local: None,
            flows: BTreeSet::new(),
            counted_none: None,
            served: BTreeMap::new(),
            cuts: Vec::new(),
            fence_orders: Vec::new(),
            announcements: Vec::new(),
            asked_the_service: 0,
            refused: 0,
            lookups: Vec::new(),
            failed_handshakes: 0,
            probes_sent: None,
            handshakes_each_second: BTreeMap::new(),
        };
        (0..3).for_each(|_| _ = world.add_master());
        world
    }

    /// One node with these clients, settled, at a random phase of its timers.
    pub(crate) fn settled(seed: u64, habits: &[Habit]) -> World {
        World::new(seed).with_node(defaults(), habits)
    }

    /// The same, with probes that have no credentials.
    pub(crate) fn settled_anonymously(seed: u64, habits: &[Habit]) -> World {
        World {
            anonymous: true,
            ..World::new(seed)
        }
        .with_node(defaults(), habits)
    }

    pub(crate) fn with_node(mut self, settings: Settings, habits: &[Habit]) -> World {
        let node = self.add_node(settings);
        self.run(secs(1));
        habits
            .iter()
            .for_each(|&habit| _ = self.add_client(node, habit));
        let phase = ms(self.rng.u64(..10_000));
        self.run(secs(20) + phase);
        self
    }

    /// Many nodes that boot over ten seconds, each with a heartbeat and two watches.
    pub(crate) fn fleet(seed: u64, nodes: usize, settings: &Settings) -> World {
        let mut world = World::new(seed);
        for _ in 0..nodes {
            let node = world.add_node(settings.clone());

            for habit in [Habit::Heartbeat, Habit::Watch, Habit::Watch] {
                world.add_client(node, habit);
            }
            world.run(secs(10) / nodes as u32);
        }
        world.run(secs(16));
        world.handshakes_each_second.clear();
        world
    }

    pub(crate) fn add_master(&mut self) -> usize {
        self.masters.push(Master {
            cores: self.masters.last().map_or(16, |last| last.cores),
            certificate: self.masters.len(),
            ..Master::default()
        });
        self.masters.len() - 1
    }

    pub(crate) fn publish(&mut self, masters: &[usize]) {
        self.zone.insert(NAME.into(), masters.to_vec());
    }

    pub(crate) fn set(&mut self, master: usize, fault: Fault) {
        (self.masters[master].fault, self.masters[master].changed) = (fault, self.now);
        match fault {
            Fault::Killed => self.end_all(master, &Arrival::Reset, |tcp| tcp.connected),
            Fault::Terminating => self.end_all(master, &Arrival::GoAway, |tcp| {
                tcp.protocol == Some(Protocol::Http2)
            }),
            _ => {}
        }
    }

    pub(crate) fn set_gate(&mut self, master: usize, gate: Gate) {
        (self.masters[master].gate, self.masters[master].changed) = (gate, self.now);
    }

    /// On average.
    pub(crate) fn round_trip_to(&self, master: usize) -> Duration {
        self.round_trip + self.masters[master].distance + self.jitter / 2
    }

    /// How many of that kind have been sent since `probes_sent` was set.
    pub(crate) fn count_probes(&self, kind: &Probe) -> usize {
        self.probes_sent
            .iter()
            .flatten()
            .filter(|probe| *probe == kind)
            .count()
    }

    pub(crate) fn set_all(&mut self, fault: Fault) {
        (0..self.masters.len()).for_each(|master| self.set(master, fault));
    }

    pub(crate) fn set_link_down(&mut self, down: bool) {
        (self.link_down, self.link_changed) = (down, self.now);
    }

    /// Replaces a master as a cloud does: it vanishes, its successor starts, and DNS lags.
    pub(crate) fn replace(&mut self, old: usize) {
        self.set(old, Fault::BlackHole);
        self.run(secs(10));
        let new = self.add_master();
        let listed: Vec<_> = self.zone[NAME]
            .iter()
            .copied()
            .filter(|&master| master != old)
            .chain([new])
            .collect();
        self.publish(&listed);
        self.run(secs(20));
    }

    pub(crate) fn after(&mut self, delay: Duration, node: usize, happening: Happening) {
        self.sequence += 1;
        self.queue
            .insert((self.now + delay, self.sequence), (node, happening));
    }

    pub(crate) fn run(&mut self, span: Duration) {
        let end = self.now + span;
        // Faults change only between two runs.
        for master in &mut self.masters {
            if master.is_faulty() {
                master.last_faulty = Some(end);
            }
            if self.link_down || master.fault == Fault::BlackHole {
                self.last_outage = Some(end);
            }
        }
        while let Some(entry) = self
            .queue
            .first_entry()
            .filter(|entry| entry.key().0 <= end)
        {
            let ((at, _), (node, happening)) = entry.remove_entry();
            self.now = at;
            match happening {
                Happening::Node(step) if at < self.stopped_until => {
                    self.after(self.stopped_until - at, node, Happening::Node(step));
                }
                Happening::Node(step) => self.step(node, step),
                Happening::Packet(socket, packet) => self.carry(node, socket, packet),
            }
        }
        self.now = end;
    }

    /// Runs until `done`, and gives the time that took. Fails after `limit`.
    #[track_caller]
    pub(crate) fn within(&mut self, limit: Duration, done: impl Fn(&World) -> bool) -> Duration {
        let start = self.now;
        while !done(self) {
            assert!(
                self.now - start < limit,
                "not within {limit:?}: {:#?}",
                self.nodes[0].pool.backends()
            );
            self.run(ms(5));
        }
        self.now - start
    }

    /// Opens a connection every 100 ms for `span`, and gives the longest that one waited to be
    /// served.
    pub(crate) fn slowest_new_connection(&mut self, span: Duration) -> Duration {
        let mut opened = Vec::new();
        for _ in 0..span.as_millis() / 100 {
            opened.push((self.add_client(0, Habit::Once), self.now));
            self.run(ms(100));
        }
        self.run(secs(10));
        assert_eq!(self.refused, 0);
        let waited = |&(client, at): &(usize, Time)| {
            self.nodes[0].clients[client].served.expect("never served") - at
        };
        opened.iter().map(waited).max().unwrap_or_default()
    }

    /// The master that the first node's first client is on.
    pub(crate) fn home(&self) -> usize {
        self.nodes[0]
            .master_of(0)
            .expect("the first client is not connected")
    }

    /// Whether every client of the first node is connected, and none to `master`.
    pub(crate) fn all_off(&self, master: usize) -> bool {
        (0..self.nodes[0].clients.len()).all(|client| {
            self.nodes[0]
                .master_of(client)
                .is_some_and(|on| on != master)
        })
    }

    pub(crate) fn verdict(&self, master: usize) -> Option<Verdict> {
        self.nodes[0]
            .pool
            .backends()
            .iter()
            .find(|backend| backend.address == address(master))
            .map(|backend| backend.verdict)
    }

    pub(crate) fn evidence(&self, master: usize) -> String {
        let backends = self.nodes[0].pool.backends();
        let backend = backends
            .iter()
            .find(|backend| backend.address == address(master));
        backend
            .map(|backend| backend.evidence.to_string())
            .unwrap_or_default()
    }

    pub(crate) fn known(&self) -> Vec<usize> {
        let mut known: Vec<_> = self.nodes[0]
            .pool
            .backends()
            .iter()
            .map(|backend| master_at(backend.address))
            .collect();
        known.sort();
        known
    }

    pub(crate) fn causes(&self) -> Vec<Cause> {
        self.cuts.iter().map(|(_, cut)| cut.cause).collect()
    }

    /// Served connections on each master.
    pub(crate) fn loads(&self) -> Vec<usize> {
        let mut loads = vec![0; self.masters.len()];
        for node in &self.nodes {
            (0..node.clients.len())
                .filter_map(|client| node.master_of(client))
                .for_each(|master| loads[master] += 1);
        }
        loads
    }
}
