//! Sends the probes, has their results recorded, and joins each backend with its verdict. It cuts
//! nothing.

mod syns;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

use crate::action::{Action, Agenda};
use crate::assess::{Inputs, assess};
use crate::backend::Backend;
use crate::budget::Hint;
use crate::connections::{Connections, WriteLimits};
use crate::event::ProbeCredentials;
use crate::gauges::{Gauges, Outstanding, SocketState};
use crate::membership::Member;
use crate::nearness::Nearness;
use crate::observations::Observations;
use crate::planner::{self, Planner};
use crate::probation::Probation;
use crate::probe::{Outcome, Probe};
use crate::reachability::Reachability;
use crate::recorder::{Observation, Reading, Recorder};
use crate::schedule::Schedule;
use crate::settings::{Keepalive, Prefer, Settings, Timings};
use crate::time::{Deadlines, Time, secs};
use crate::verdict::Verdict;

/// Two lenient keepalive intervals, so that every live connection has been answered before the
/// count is lowered.
const LENIENCY_LINGERS: Duration = secs(11);

#[derive(Debug, Default)]
pub(crate) struct Monitor {
    timings: Timings,
    prefers_nearest: bool,
    credentials: ProbeCredentials,
    backends: BTreeMap<SocketAddr, Monitored>,
    reachability: Reachability,
    nearness: Nearness,
}

#[derive(Debug)]
struct Monitored {
    recorder: Recorder,
    schedule: Schedule,
    probation: Probation,
    /// What its connections were last given.
    keepalive: Keepalive,
}

impl Monitor {
    pub(crate) fn configure(&mut self, settings: &Settings) {
        self.timings = settings.timings;
        self.prefers_nearest = settings.prefer == Some(Prefer::Nearest);
        self.reachability
            .configure(settings.timings.unreachable_after);
    }

    pub(crate) fn add(&mut self, backend: SocketAddr, now: Time, rng: &mut Rng) {
        let monitored = Monitored {
            recorder: Recorder::new(now),
            schedule: Schedule::new(now, rng),
            probation: Probation::default(),
            keepalive: Keepalive::STRICT,
        };
        self.backends.insert(backend, monitored);
        self.reachability.add(backend);
    }

    pub(crate) fn remove(&mut self, backend: SocketAddr) {
        self.backends.remove(&backend);
        self.reachability.remove(backend);
        self.nearness.remove(backend);
    }

    /// Every backend with its verdict, in this node's order.
    pub(crate) fn join<'a>(
        &'a self,
        members: &'a [Member],
        connections: &Connections,
        deadlines: &mut Deadlines,
        now: Time,
    ) -> Vec<Backend<'a>> {
        let all: Vec<_> = observations(&self.backends).map(|(_, seen)| seen).collect();
        let backend = |member: &'a Member| {
            let monitored = &self.backends[&member.address];
            let seen = monitored.recorder.observations();
            let inputs = Inputs {
                own: seen,
                all: &all,
                is_balancer: member.is_balancer(),
                credentials: &self.credentials,
                timings: &self.timings,
                now,
            };
            Backend {
                member,
                seen,
                assessment: assess(inputs, deadlines),
                probation_ends: monitored.probation.ends(),
                has_relayed_clients: connections.count(member.address) > 0,
                behind_fence: connections.behind_fence(member.address),
                is_near: self.prefers_nearest && self.nearness.is_near(member.address),
                has_failed_a_client: monitored.schedule.checks_a_failure(seen),
                excuse: None,
                is_drained: false,
            }
        };
        members.iter().map(backend).collect()
    }

    fn seen(&self, backend: SocketAddr) -> &Observations {
        self.backends[&backend].recorder.observations()
    }

    /// A result can come for a backend that has been removed since.
    pub(crate) fn record(&mut self, backend: SocketAddr, observation: Observation, now: Time) {
        if let Some(monitored) = self.backends.get_mut(&backend) {
            monitored.recorder.record(observation, now);
        }
    }

    pub(crate) fn has_strict_keepalives(&self, backend: SocketAddr) -> bool {
        self.backends[&backend].keepalive == Keepalive::STRICT
    }

    /// The binary before this one had it on probation.
    pub(crate) fn resume_probation(&mut self, backend: SocketAddr) {
        if let Some(monitored) = self.backends.get_mut(&backend) {
            monitored.probation.has_fault();
        }
    }

    pub(crate) fn credentials_changed(&mut self, credentials: ProbeCredentials, now: Time) {
        self.credentials = credentials;
        for monitored in self.backends.values_mut() {
            let recorder = &mut monitored.recorder;
            recorder.record(Observation::CredentialsChanged, now);
        }
    }

    /// Its verdict is about to be acted on again, and may be out of date.
    pub(crate) fn request_readyz(&mut self, backend: SocketAddr) {
        if let Some(monitored) = self.backends.get_mut(&backend) {
            monitored.schedule.request_readyz();
        }
    }

    /// Whether a client's failure at this backend is being looked into already.
    pub(crate) fn has_handshake_planned(&self, backend: SocketAddr) -> bool {
        self.backends.get(&backend).is_some_and(|monitored| {
            let seen = monitored.recorder.observations();
            monitored.schedule.has_handshake_planned(seen)
        })
    }

    pub(crate) fn hint(&mut self, backend: SocketAddr, hint: Hint, now: Time) {
        let Some(monitored) = self.backends.get_mut(&backend) else {
            return;
        };
        let seen = monitored.recorder.observations();
        let is_taken = monitored.schedule.take_hint(hint, seen, now);
        // That probe may have been acknowledged just before the end, and then it too only waits.
        if is_taken && hint == Hint::ReplyLate && seen.awaits_answer_since().is_some() {
            self.suspect(backend, now, now);
        }
    }

    pub(crate) fn probed(
        &mut self,
        backend: SocketAddr,
        probe: Probe,
        outcome: Outcome,
        now: Time,
    ) {
        let routine_syn_sent = (self.backends.get(&backend))
            .and_then(|each| each.recorder.observations().kernel.last_routine_syn_sent);
        match outcome {
            // Its timeout is short, so all of that counts as silence.
            Outcome::Unanswered if probe == Probe::RoutineSyn => {
                self.suspect(backend, routine_syn_sent.unwrap_or(now), now)
            }
            Outcome::Unanswered => self.suspect(backend, now, now),
            Outcome::NotSent => {}
            _ => self.reachability.end_burst(backend, now),
        }
        // An EOF probe is a new connection like a client's, and its failure proves as little.
        // Where the kept connection is in trouble too, it says nothing of new ones.
        let monitored = self.backends.get(&backend);
        if (probe, &outcome) == (Probe::Eof, &Outcome::Unanswered)
            && monitored.is_some_and(|each| each.recorder.observations().trouble_since.is_none())
        {
            self.hint(backend, Hint::ConnectFailed, now);
        }
        self.record(backend, Observation::Ended(probe, outcome), now);
    }

    /// Takes a reading of each backend, and runs the bursts.
    pub(crate) fn observe(
        &mut self,
        members: &[Member],
        connections: &Connections,
        gauges: &impl Gauges,
        now: Time,
        agenda: &mut Agenda,
    ) {
        for backend in members.iter().map(|member| member.address) {
            self.take_reading(backend, gauges, now);
            self.run_burst(backend, connections, gauges, now, agenda);
            self.adjust_keepalive(backend, now, agenda);
        }

        let backends = self.join(members, connections, &mut Deadlines::at(now), now);
        let condition = |each: &Backend<'_>| (each.has_fault(), each.works(), each.is_usable());
        let conditions: Vec<_> = backends.iter().map(condition).collect();
        let mut usable = Vec::new();
        for (member, (has_fault, works, is_usable)) in members.iter().zip(conditions) {
            let Some(monitored) = self.backends.get_mut(&member.address) else {
                continue;
            };
            if has_fault {
                monitored.probation.has_fault();
            } else if works {
                let last_pass = monitored.recorder.observations().readyz.last_pass;
                monitored.probation.works(last_pass, now);
            }
            if is_usable && self.prefers_nearest {
                usable.push(member.address);
            }
        }
        self.nearness.review(usable.into_iter());
    }

    fn take_reading(&mut self, backend: SocketAddr, gauges: &impl Gauges, now: Time) {
        let recorder = &self.backends[&backend].recorder;
        let mut socket = None;
        if recorder.needs_socket(now) {
            socket = gauges.probe(backend);
        }
        let moment = |ago: Option<Duration>| ago.map(|ago| now.before(ago));
        let reading = Reading {
            protocol: gauges.protocol(backend),
            certificate: gauges.certificate(backend),
            last_client_byte: moment(gauges.since_byte(backend)),
            last_flow_served: moment(gauges.since_flow_served(backend)),
            socket,
        };
        let was_untroubled = recorder.observations().trouble_since.is_none();
        self.record(backend, Observation::Reading(reading), now);
        if let Some(socket) = socket {
            self.nearness.measured(backend, socket.shortest_round_trip);
        }

        let recorder = &self.backends[&backend].recorder;
        let seen = recorder.observations();
        let mut silent_since = None;
        if recorder.is_overdue(now) {
            // After an upgrade it has clients, and no PING asks for them yet.
            let is_presumed = matches!(seen.inherited, Some((Verdict::Ready, _)));
            let is_unanswered = socket.is_none_or(|socket| is_unanswered(socket, seen));
            let has_turned_late = was_untroubled && seen.trouble_since.is_some();
            if is_presumed || is_unanswered || has_turned_late {
                silent_since = seen.awaits_answer_since();
            }
        }
        // SYN probes show at which step a handshake stalls.
        if let Some(handshake) = seen.new_connections.handshake {
            let half_stalled = handshake.sent + seen.handshake_stalls_after() / 2;
            if now >= half_stalled && seen.kernel.last_syn_sent < Some(half_stalled) {
                silent_since.get_or_insert(now);
            }
        }
        if let Some(since) = silent_since {
            self.suspect(backend, since, now);
        }
    }

    /// The kernel's keepalive timer knows nothing of witnesses or of loss, so it is held back
    /// where either matters.
    fn adjust_keepalive(&mut self, backend: SocketAddr, now: Time, agenda: &mut Agenda) {
        let Some(monitored) = self.backends.get_mut(&backend) else {
            return;
        };
        let seen = monitored.recorder.observations();
        let last_outage = seen.kernel.last_outage;
        let keepalive = if last_outage.is_some_and(|last| now - last < LENIENCY_LINGERS) {
            Keepalive::LENIENT
        } else if seen.loss.is_lossy() {
            Keepalive::LOSSY
        } else {
            Keepalive::STRICT
        };
        if monitored.keepalive != keepalive {
            monitored.keepalive = keepalive;
            agenda.push(Action::SetKeepalive { backend, keepalive });
        }
    }

    pub(crate) fn write_limits(&self, backend: SocketAddr, now: Time) -> WriteLimits {
        let seen = self.seen(backend);
        WriteLimits {
            suspect_after: seen.round_trip.ack_overdue(),
            round_trip: seen.round_trip.known().unwrap_or_default(),
            last_unreachable: seen.kernel.last_outage,
            dead_after_retries: seen.loss.retries_of_a_dead_flow(now),
            is_lossy: seen.loss.is_lossy(),
        }
    }

    pub(crate) fn send_probes(
        &mut self,
        members: &[Member],
        connections: &Connections,
        now: Time,
        rng: &mut Rng,
        agenda: &mut Agenda,
    ) {
        let mut deadlines = Deadlines::at(now);
        let all = self.join(members, connections, &mut deadlines, now);
        let (mut probes, mut loss_tests) = (Vec::new(), Vec::new());
        for backend in &all {
            let planner = Planner {
                backend,
                all: &all,
                schedule: &self.backends[&backend.address()].schedule,
                credentials: &self.credentials,
                timings: &self.timings,
                now,
            };
            for (probe, due) in planner.next_probes() {
                if due.is_some_and(|due| deadlines.has_come(due)) {
                    probes.push((backend.address(), probe, planner::timeout(probe, backend)));
                }
            }
            if planner
                .loss_test()
                .is_some_and(|due| deadlines.has_come(due))
            {
                loss_tests.push(backend.address());
            }
        }
        agenda.wake_by(deadlines.next());

        for backend in loss_tests {
            self.test_loss(backend, now, agenda);
        }
        for (backend, probe, timeout) in probes {
            let Some(monitored) = self.backends.get_mut(&backend) else {
                continue;
            };
            monitored.recorder.record(Observation::Sent(probe), now);
            monitored.schedule.sent(probe, now, rng);
            agenda.push(Action::Probe {
                backend,
                probe,
                timeout,
            });
            // A handshake can change the routes, and an EOF probe can have another close behind it.
            if matches!(probe, Probe::Handshake | Probe::Eof) {
                agenda.wake_by(now);
            }
        }
        for monitored in self.backends.values() {
            agenda.wake_by(monitored.recorder.next_reading(now));
        }
        agenda.wake_by(self.reachability.next_step());
    }
}

fn observations(
    backends: &BTreeMap<SocketAddr, Monitored>,
) -> impl Iterator<Item = (SocketAddr, &Observations)> {
    let each = backends.iter();
    each.map(|(&backend, monitored)| (backend, monitored.recorder.observations()))
}

/// Whether the socket waits for an ACK: of its bytes, or of a keepalive.
fn is_unanswered(socket: SocketState, seen: &Observations) -> bool {
    // The second keepalive, since a single loss is common.
    let keepalive_overdue =
        Keepalive::STRICT.idle + Keepalive::STRICT.interval + seen.round_trip.ack_overdue();
    socket.outstanding == Outstanding::Unacknowledged || socket.since_ack > keepalive_overdue
}
