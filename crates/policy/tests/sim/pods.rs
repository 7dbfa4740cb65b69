//! Pods that dial the Service, and what they live through. They meet the masters' faults and the
//! fence's orders, but no loss, which would be the same with the proxy and without.

use std::time::Duration;

use lifeline_policy::{FenceOrders, Time};

use crate::master::{Fault, Master};
use crate::world::{World, address, master_at, ms, secs};

const TICK: Duration = ms(10);
/// client-go gives up a connection whose PING has had no answer by then.
const GIVES_UP_AFTER: Duration = secs(45);
/// A visitor gives its whole request no longer.
const DIAL_TIMEOUT: Duration = secs(30);
const REDIAL_AFTER: Duration = secs(1);
/// An apiserver that has stopped renewing its lease stays among the endpoints for this long.
const STAYS_LISTED: Duration = secs(25);
const LEADER_REQUEST_TIMEOUT: Duration = secs(5);
const LEADER_RETRY: Duration = secs(2);
const LEADER_RENEW_DEADLINE: Duration = secs(10);
const BETWEEN_VISITORS: Duration = ms(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Watch,
    Writer,
    Leader,
    /// It needs no etcd, and does not come back once it is cut.
    Exec,
    /// A new connection for one request, which is not tried again.
    Visitor,
}

pub(crate) const LONG_LIVED: [Kind; 4] = [Kind::Watch, Kind::Writer, Kind::Leader, Kind::Exec];

#[derive(Clone, Copy, Debug)]
enum Link {
    Idle {
        until: Time,
    },
    Dialling {
        master: usize,
        since: Time,
        next_syn: Time,
    },
    Open {
        master: usize,
        last_heard: Time,
    },
    Ended,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    /// Connections that were reset, refused or given up.
    pub(crate) broken: u32,
    pub(crate) broken_by_fence: u32,
    pub(crate) longest_wait: Duration,
    pub(crate) has_lost_lease: bool,
}

pub(crate) struct Pod {
    pub(crate) kind: Kind,
    pub(crate) tally: Tally,
    link: Link,
    /// Decides kube-proxy's choices, so that they are the same with the proxy and without.
    rng: fastrand::Rng,
    /// Since when it has wanted an answer, and when it last asked for it. Both may be to come.
    wants_since: Time,
    asked: Time,
}

pub(crate) struct Pods {
    pub(crate) all: Vec<Pod>,
    /// The places in `all` of those that have not ended.
    running: Vec<usize>,
    /// For each master, when it last renewed its place among the endpoints.
    renewed: Vec<Option<Time>>,
    next_visitor: Time,
}

impl Pods {
    /// One of each long-lived kind on each master.
    pub(crate) fn start(world: &World) -> Pods {
        let mut pods = Pods {
            all: Vec::new(),
            running: Vec::new(),
            renewed: Vec::new(),
            next_visitor: world.now,
        };
        let last_heard = world.now;
        for kind in LONG_LIVED {
            for &master in &world.endpoints {
                pods.add(kind, Link::Open { master, last_heard }, world);
            }
        }
        pods
    }

    fn add(&mut self, kind: Kind, link: Link, world: &World) {
        let index = self.all.len();
        self.running.push(index);
        self.all.push(Pod {
            kind,
            tally: Tally::default(),
            link,
            rng: fastrand::Rng::with_seed(world.seed << 20 | index as u64),
            wants_since: world.now,
            asked: world.now,
        });
    }

    pub(crate) fn run(&mut self, world: &mut World, span: Duration) {
        let end = world.now + span;
        while world.now < end {
            world.run(TICK.min(end - world.now));
            self.list_endpoints(world);
            if world.now >= self.next_visitor {
                self.next_visitor = world.now + BETWEEN_VISITORS;
                self.add(Kind::Visitor, Link::Idle { until: world.now }, world);
            }
            let no_orders = FenceOrders::default();
            let orders = world.nodes.first().map_or(&no_orders, |node| &node.fence);
            for &index in &self.running {
                self.all[index].step(world, orders);
            }
            (self.running).retain(|&index| !matches!(self.all[index].link, Link::Ended));
            let links = self.running.iter().map(|&index| self.all[index].link);
            world.flows = links.filter_map(Link::connected_to).collect();
        }
    }

    fn list_endpoints(&mut self, world: &mut World) {
        self.renewed.resize(world.masters.len(), None);
        for (master, renewed) in world.masters.iter().zip(&mut self.renewed) {
            if matches!(master.fault, Fault::ShuttingDown | Fault::Terminating) {
                *renewed = None;
            } else if service_time(master, true).is_some() && master.fault != Fault::Failing {
                *renewed = Some(world.now);
            }
        }
        let is_listed = |&master: &usize| {
            self.renewed[master].is_some_and(|renewed| world.now - renewed < STAYS_LISTED)
        };
        world.endpoints = (0..world.masters.len()).filter(is_listed).collect();
    }
}

impl Link {
    fn connected_to(self) -> Option<usize> {
        match self {
            Link::Open { master, .. } => Some(master),
            _ => None,
        }
    }
}

/// How long a pod's request takes. What the master holds against the node's identity is no matter.
fn service_time(master: &Master, needs_etcd: bool) -> Option<Duration> {
    match master.fault {
        Fault::BlackHole | Fault::Frozen | Fault::Killed => None,
        Fault::NoEtcd | Fault::NoEtcdCached if needs_etcd => None,
        Fault::SlowEtcd(delay) if needs_etcd => Some(delay),
        _ => Some(Duration::ZERO),
    }
}

impl Pod {
    fn step(&mut self, world: &World, orders: &FenceOrders) {
        let now = world.now;
        let waited = now - self.wants_since;
        self.tally.longest_wait = self.tally.longest_wait.max(waited);
        self.tally.has_lost_lease |= self.kind == Kind::Leader && waited > LEADER_RENEW_DEADLINE;
        match self.link {
            _ if self.kind == Kind::Visitor && waited >= DIAL_TIMEOUT => self.break_off(now),
            Link::Idle { until } if now >= until => self.send_syn(None, now, world, orders),
            Link::Dialling { since, .. } if now - since >= DIAL_TIMEOUT => self.break_off(now),
            Link::Dialling {
                master,
                since,
                next_syn,
            } if now >= next_syn => {
                let is_forgotten = orders.unreachable.contains(&address(master));
                self.send_syn(Some(master).filter(|_| !is_forgotten), since, world, orders);
            }
            Link::Open { master, last_heard } => self.converse(master, last_heard, world, orders),
            _ => {}
        }
    }

    /// `tracked` is where conntrack has sent this connection's earlier SYNs.
    fn send_syn(
        &mut self,
        tracked: Option<usize>,
        since: Time,
        world: &World,
        orders: &FenceOrders,
    ) {
        let now = world.now;
        let by_kube_proxy = self.rng.choice(&world.endpoints).copied();
        let Some(master) = tracked.or(orders.detour.map(master_at)).or(by_kube_proxy) else {
            return self.break_off(now);
        };
        if orders.rejected_behind_service.contains(&address(master)) {
            self.tally.broken_by_fence += 1;
            return self.break_off(now);
        }
        // The kernel's wait doubles: it sends again after 1, 3 and 7 s.
        let next_syn = now + (now - since) + secs(1);
        let fault = world.masters[master].fault;
        let refuses = matches!(fault, Fault::Killed | Fault::Terminating);
        if world.link_down || fault == Fault::BlackHole {
            self.link = Link::Dialling {
                master,
                since,
                next_syn,
            };
        } else if refuses && orders.detour.is_some() {
            // The fence drops that refusal, and conntrack forgets the connection.
            self.link = Link::Idle { until: next_syn };
        } else if refuses {
            self.break_off(now);
        } else {
            let last_heard = now;
            self.link = Link::Open { master, last_heard };
            self.asked = self.asked.max(now);
        }
    }

    fn converse(&mut self, master: usize, last_heard: Time, world: &World, orders: &FenceOrders) {
        let (now, server) = (world.now, &world.masters[master]);
        if orders.rejected_behind_service.contains(&address(master)) {
            self.tally.broken_by_fence += 1;
            return self.break_off(now);
        }
        let is_reset = server.fault == Fault::Killed && !world.link_down;
        if is_reset || now - last_heard >= GIVES_UP_AFTER {
            return self.break_off(now);
        }
        if self.kind == Kind::Leader && now - self.asked >= LEADER_REQUEST_TIMEOUT {
            self.asked = now + LEADER_RETRY;
        }
        if world.link_down || service_time(server, false).is_none() {
            return;
        }
        let last_heard = now;
        self.link = Link::Open { master, last_heard };
        let takes = service_time(server, self.kind != Kind::Exec);
        if takes.is_none_or(|takes| now < self.asked + takes) {
            return;
        }
        let pause = match self.kind {
            Kind::Watch | Kind::Exec => TICK,
            Kind::Writer => ms(100),
            Kind::Leader => LEADER_RETRY,
            Kind::Visitor => return self.link = Link::Ended,
        };
        (self.wants_since, self.asked) = (now + pause, now + pause);
    }

    fn break_off(&mut self, now: Time) {
        self.tally.broken += 1;
        let was_open = self.link.connected_to().is_some();
        let until = match self.kind {
            Kind::Exec | Kind::Visitor => return self.link = Link::Ended,
            Kind::Leader => now + LEADER_RETRY,
            Kind::Watch | Kind::Writer if was_open => now,
            Kind::Watch | Kind::Writer => now + REDIAL_AFTER,
        };
        self.link = Link::Idle { until };
    }
}
