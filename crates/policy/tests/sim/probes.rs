//! A node's probes, and the connections that they keep.

use std::io::ErrorKind;
use std::time::Duration;

use lifeline_policy::*;

use crate::master::{Fault, Gate};
use crate::node::Step;
use crate::wire::{Arrival, Segment, User};
use crate::world::{KUBELET_NAME, World, address};

/// One node's probes of one master, and what it has really heard from it.
#[derive(Default)]
pub(crate) struct Prober {
    pub(crate) kept: Option<u64>,
    /// The kept connection of the pool before this one.
    pub(crate) inherited: Option<u64>,
    in_flight: Vec<InFlight>,
    pub(crate) certificate: Option<ServingCertificate>,
    pub(crate) byte: Option<Time>,
    pub(crate) accepted_syn: Option<Time>,
    /// The last `/readyz` or read that passed, and the last `/readyz` that did not.
    pub(crate) pass: Option<Time>,
    pub(crate) failure: Option<Time>,
}

#[derive(Clone)]
struct InFlight {
    probe: Probe,
    number: u64,
    socket: u64,
}

impl World {
    fn prober(&mut self, node: usize, master: usize) -> &mut Prober {
        self.nodes[node].probers.entry(master).or_default()
    }

    pub(crate) fn probe(&mut self, node: usize, master: usize, probe: Probe, timeout: Duration) {
        self.sequence += 1;
        let number = self.sequence;
        if let Some(sent) = &mut self.probes_sent {
            sent.push(probe);
        }
        let prober = self.prober(node, master);
        let same_kind = |other: &InFlight| other.probe == probe && probe.cancels_its_kind();
        let cancels = prober.in_flight.iter().any(same_kind);
        prober.in_flight.retain(|other| !same_kind(other));
        let kept = prober.kept;
        let protocol = kept.and_then(|socket| self.nodes[node].sockets.get(&socket)?.protocol);

        let socket = match (&probe, kept, protocol) {
            (
                Probe::Ping | Probe::Read | Probe::Reread | Probe::Readyz,
                Some(kept),
                Some(Protocol::Http2),
            ) => Some(kept),
            (Probe::Readyz, Some(kept), Some(Protocol::Http1)) if !cancels => Some(kept),
            (Probe::Ping | Probe::Read | Probe::Reread, ..) => panic!("{probe:?} without HTTP/2"),
            _ => None,
        };
        self.launch(node, master, probe, number, socket);
        self.later(timeout, node, Step::ProbeTimeout(master, number));
    }

    /// On `kept`, or else on a new connection.
    fn launch(&mut self, node: usize, master: usize, probe: Probe, number: u64, kept: Option<u64>) {
        let socket = kept.unwrap_or_else(|| self.connect(node, master, User::Probe));
        match &probe {
            _ if kept.is_some() => self.send(node, socket, Segment::Probe(probe, number)),
            Probe::Readyz => self.prober(node, master).kept = Some(socket),
            _ => {}
        }
        self.prober(node, master).in_flight.push(InFlight {
            probe,
            number,
            socket,
        });
        self.close_unused(node, master);
    }

    pub(crate) fn disconnect(&mut self, node: usize, master: usize) {
        let prober = self.prober(node, master);
        let kept = prober.kept.take();
        prober.in_flight.retain(|probe| Some(probe.socket) != kept);
        self.close_unused(node, master);
    }

    pub(crate) fn inherit_kept(&mut self, node: usize, master: usize) {
        let prober = self.prober(node, master);
        prober.inherited = prober.inherited.or(prober.kept.take());
        prober.in_flight.clear();
        self.close_unused(node, master);
    }

    pub(crate) fn close_unused(&mut self, node: usize, master: usize) {
        let node = &mut self.nodes[node];
        let prober = &node.probers[&master];
        let is_used = |socket| {
            prober.kept == Some(socket)
                || prober.inherited == Some(socket)
                || prober.in_flight.iter().any(|probe| probe.socket == socket)
        };
        node.sockets.retain(|&socket, tcp| {
            tcp.user != User::Probe || tcp.master != master || is_used(socket)
        });
    }

    pub(crate) fn probed(&mut self, node: usize, master: usize, number: u64, outcome: Outcome) {
        let (now, fault) = (self.now, self.masters[master].fault);
        let prober = self.prober(node, master);
        let Some(index) = prober
            .in_flight
            .iter()
            .position(|probe| probe.number == number)
        else {
            return;
        };
        let InFlight { probe, socket, .. } = prober.in_flight.remove(index);
        match (&probe, &outcome) {
            (Probe::Readyz | Probe::Read | Probe::Reread, Outcome::Ready)
            | (Probe::Readyz, Outcome::Denied(_)) => {
                prober.pass = Some(now);
                prober.inherited = None;
            }
            (Probe::Readyz, _) => prober.failure = Some(now),
            (Probe::Handshake, Outcome::Ready) if fault != Fault::Says(401) => {
                prober.kept = Some(socket)
            }
            _ => {}
        }
        let protocol = self.nodes[node]
            .sockets
            .get(&socket)
            .and_then(|tcp| tcp.protocol);
        let closes = match outcome {
            Outcome::Unanswered => probe == Probe::Ping || protocol != Some(Protocol::Http2),
            // The apiserver ends an HTTP/2 connection after a 401.
            Outcome::Denied(401) => protocol == Some(Protocol::Http2),
            _ => protocol.is_none(),
        };
        if closes {
            self.prober(node, master)
                .kept
                .take_if(|kept| *kept == socket);
        }
        self.close_unused(node, master);
        self.tell(node, Event::Probed(address(master), probe, outcome));
    }

    pub(crate) fn probe_step(&mut self, node: usize, master: usize, socket: u64, arrival: Arrival) {
        let in_flight = self.prober(node, master).in_flight.iter();
        let on_it: Vec<_> = in_flight
            .filter(|probe| probe.socket == socket)
            .cloned()
            .collect();
        let denies = self.masters[master].fault == Fault::Says(401);
        let protocol = if self.anonymous || denies {
            Protocol::Http1
        } else {
            Protocol::Http2
        };
        let tcp = self.nodes[node]
            .sockets
            .get_mut(&socket)
            .expect("the caller has checked");
        let (was_connected, was_open) = (tcp.connected, tcp.protocol.is_some());
        let outcome = match arrival {
            Arrival::Probed(number, outcome) => return self.probed(node, master, number, outcome),
            Arrival::Connected if on_it.iter().any(|it| it.probe == Probe::RoutineSyn) => {
                Outcome::Ready
            }
            Arrival::Connected => {
                self.keep_alive(node, socket);
                let first = match &on_it[..] {
                    [
                        InFlight {
                            probe: Probe::Eof,
                            number,
                            ..
                        },
                    ] => Segment::Probe(Probe::Eof, *number),
                    _ => Segment::Hello,
                };
                return self.send(node, socket, first);
            }
            Arrival::Greeted => {
                tcp.protocol = Some(protocol);
                self.prober(node, master).certificate = Some(ServingCertificate {
                    hash: self.masters[master].certificate as u64,
                    has_kubelet_name: self.masters[master].gate != Gate::LacksName(KUBELET_NAME),
                });
                for InFlight { probe, number, .. } in on_it {
                    self.send(node, socket, Segment::Probe(probe, number));
                }
                return;
            }
            Arrival::BadCertificate => Outcome::Foreign(CertificateFault::Expired),
            Arrival::Reset | Arrival::GoAway if was_open => Outcome::Failed(ProbeFailure::Http),
            Arrival::Reset if was_connected => {
                Outcome::Failed(ProbeFailure::Tls(ErrorKind::ConnectionReset))
            }
            Arrival::Reset => Outcome::Refused,
            _ => Outcome::Unanswered,
        };
        self.nodes[node].sockets.remove(&socket);
        self.prober(node, master)
            .kept
            .take_if(|kept| *kept == socket);
        for InFlight { probe, number, .. } in on_it {
            let outcome = match probe {
                // The backend may close a kept connection for no fault of its own.
                Probe::Readyz if was_open => {
                    self.prober(node, master)
                        .in_flight
                        .retain(|other| other.number != number);
                    self.launch(node, master, probe, number, None);
                    continue;
                }
                Probe::Ping | Probe::Read | Probe::Reread => Outcome::NotSent,
                Probe::Eof if was_connected => Outcome::Ready,
                _ => outcome.clone(),
            };
            self.probed(node, master, number, outcome);
        }
    }
}
