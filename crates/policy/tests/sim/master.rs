//! An apiserver: its faults, its answers, and the CPU that each costs it.

use std::time::Duration;

use lifeline_policy::{Check, Outcome, Probe, ProbeFailure, Time};

use crate::wire::{Arrival, Segment};
use crate::world::secs;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Fault {
    #[default]
    None,
    BlackHole,
    Frozen,
    Killed,
    /// Requests hang, and `/readyz` says 500 after 4 s.
    NoEtcd,
    /// The same in a large fleet, where `/readyz` gives its last result at once: 200 for 3 s more.
    NoEtcdCached,
    /// Each request to etcd takes this long. A check of `/readyz` gives up after 2 s.
    SlowEtcd(Duration),
    /// `/readyz` says 500 at once, for a check other than etcd's.
    Failing,
    /// `/readyz` never answers, and all else does.
    ProbesHang,
    ShuttingDown,
    /// Every probe's request gets this status.
    Says(u16),
    /// Priority and Fairness holds every request of the node's. `/readyz` is exempt.
    QueueFull,
    /// It answers each of them with 429 instead.
    Throttles,
    /// SIGTERM with no shutdown delay: it stops listening and sends GOAWAY, and watches linger.
    Terminating,
}

/// What becomes of a new connection. Those that are open are not touched.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Gate {
    #[default]
    Open,
    Refuses,
    Prohibits,
    /// The node has no route to its address family.
    NoRoute,
    /// Its kernel shakes hands, and the process accepts nothing.
    AcceptStalls,
    HandshakeStalls,
    ClosesHandshake,
    BadCertificate,
    LacksName(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LosesLarge {
    Upward,
    Downward,
}

#[derive(Default)]
pub(crate) struct Master {
    pub(crate) fault: Fault,
    pub(crate) gate: Gate,
    pub(crate) loses_large: Option<LosesLarge>,
    /// The share of SYNs that it drops.
    pub(crate) drops_syns: f64,
    pub(crate) forbids_reads: bool,
    /// It leaves its clients' requests unread, until their windows close.
    pub(crate) stops_reading: bool,
    /// Its `--goaway-chance`.
    pub(crate) goaway_chance: f64,
    /// The number of its serving certificate.
    pub(crate) certificate: usize,
    /// When it last had a fault for which clients may be cut.
    pub(crate) last_faulty: Option<Time>,
    /// Added to the round trip that all masters share.
    pub(crate) distance: Duration,
    pub(crate) changed: Time,
    /// By a client.
    pub(crate) last_dialled: Time,
    pub(crate) cores: u32,
    pub(crate) busy_until: Time,
    pub(crate) cpu: Duration,
}

impl Master {
    /// Whether clients that are connected to it have reason to leave.
    pub(crate) fn is_faulty(&self) -> bool {
        let spares_clients = matches!(self.fault, Fault::None | Fault::Says(302 | 404 | 429));
        // To a node that has no connection but idle ones, a process that accepts nothing looks
        // just like one that has stopped.
        !spares_clients || self.loses_large.is_some() || self.gate == Gate::AcceptStalls
    }

    /// The answer, which is ready at `busy_until`. `None` while the segment hangs.
    pub(crate) fn serve(
        &mut self,
        segment: &Segment,
        name: Option<&str>,
        waited: Duration,
        now: Time,
    ) -> Option<Arrival> {
        let holds_requests = match self.fault {
            Fault::NoEtcd | Fault::NoEtcdCached | Fault::QueueFull => true,
            Fault::SlowEtcd(delay) => waited < delay,
            _ => false,
        };
        let (arrival, microseconds) = match (self.fault, segment) {
            (Fault::Frozen | Fault::BlackHole, _) => return None,
            (Fault::Killed, _) => (Arrival::Reset, 0),
            (_, Segment::Hello) => (self.greet(name)?, 7650),
            (_, Segment::Request | Segment::Probe(Probe::Read | Probe::Reread, _))
                if holds_requests && !self.is_forbidden(segment) =>
            {
                return None;
            }
            (Fault::Throttles, Segment::Request) => (Arrival::Throttled, 1000),
            (_, Segment::Request) => (Arrival::Answered, 1000),
            (_, Segment::Probe(probe, number)) => {
                let (outcome, cost) = match probe {
                    Probe::Eof if self.gate == Gate::AcceptStalls => return None,
                    Probe::Eof | Probe::Ping => (Outcome::Ready, 220),
                    Probe::RoutineSyn => unreachable!("a SYN never reaches the process"),
                    Probe::Readyz => (self.readyz(waited, now)?, 1400),
                    Probe::Read | Probe::Reread => self.read(),
                    Probe::Handshake => (Outcome::Ready, 1400),
                };
                (Arrival::Probed(*number, outcome), cost)
            }
        };
        let cost = Duration::from_micros(microseconds);
        self.cpu += cost;
        self.busy_until = self.busy_until.max(now) + cost / self.cores;
        Some(arrival)
    }

    fn is_forbidden(&self, segment: &Segment) -> bool {
        self.forbids_reads && matches!(segment, Segment::Probe(..))
    }

    fn greet(&self, name: Option<&str>) -> Option<Arrival> {
        match self.gate {
            Gate::AcceptStalls | Gate::HandshakeStalls => None,
            Gate::ClosesHandshake => Some(Arrival::Reset),
            Gate::BadCertificate => Some(Arrival::BadCertificate),
            Gate::LacksName(lacked) if name == Some(lacked) => Some(Arrival::BadCertificate),
            _ => Some(Arrival::Greeted),
        }
    }

    /// With its cost in microseconds.
    fn read(&self) -> (Outcome, u64) {
        if self.forbids_reads {
            (Outcome::Denied(403), 1400)
        } else if self.fault == Fault::Throttles {
            (Outcome::Denied(429), 1400)
        } else {
            (self.status(), 2000)
        }
    }

    fn status(&self) -> Outcome {
        match self.fault {
            Fault::Says(status) => Outcome::Denied(status),
            _ => Outcome::Ready,
        }
    }

    fn readyz(&self, waited: Duration, now: Time) -> Option<Outcome> {
        let failing = |check| Some(Outcome::Failed(ProbeFailure::Checks(vec![check])));
        match self.fault {
            Fault::NoEtcd if waited < secs(4) => None,
            Fault::NoEtcdCached if now - self.changed < secs(3) => Some(Outcome::Ready),
            Fault::NoEtcd | Fault::NoEtcdCached => failing(Check::Etcd),
            Fault::SlowEtcd(delay) if waited < delay.min(secs(2)) * 2 => None,
            Fault::SlowEtcd(delay) if delay > secs(2) => failing(Check::Etcd),
            Fault::Failing => failing(Check::named("informer-sync")),
            Fault::ProbesHang => None,
            Fault::ShuttingDown | Fault::Terminating => Some(Outcome::ShuttingDown),
            _ => Some(self.status()),
        }
    }
}
