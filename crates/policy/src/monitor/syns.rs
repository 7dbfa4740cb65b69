//! Sends the SYN probes: the bursts, the calls for witnesses, and the loss tests.

use super::{Monitor, is_unanswered, observations};
use crate::action::{Action, Agenda};
use crate::backend::BehindFence;
use crate::budget::Hint;
use crate::connections::Connections;
use crate::gauges::{Gauges, SocketState};
use crate::loss::SYNS_IN_A_TEST;
use crate::observations::Outage;
use crate::probe::SynOutcome;
use crate::reachability::{SynProbe, UnansweredBurst};
use crate::recorder::Observation;
use crate::time::Time;
use crate::witness::is_same_master;
use std::net::SocketAddr;

impl Monitor {
    /// Something sent to `backend` at `since` has had no answer.
    pub(crate) fn suspect(&mut self, backend: SocketAddr, since: Time, now: Time) {
        let Some(monitored) = self.backends.get_mut(&backend) else {
            return;
        };
        let seen = monitored.recorder.observations();
        if seen.kernel.outage.is_none() && self.reachability.suspect(backend, since, now) {
            // Unanswered SYNs are an outage only if a connection that is open was asked too.
            monitored.schedule.request_sign_of_life(seen);
        }
    }

    pub(crate) fn syn_probed(&mut self, backend: SocketAddr, outcome: SynOutcome, now: Time) {
        let Some(monitored) = self.backends.get(&backend) else {
            return;
        };
        match outcome {
            SynOutcome::Accepted { took } => {
                let witness = (backend, monitored.recorder.observations());
                let is_another_master = |suspect| {
                    let suspect = (suspect, self.backends[&suspect].recorder.observations());
                    !is_same_master(suspect, witness, observations(&self.backends), now)
                };
                self.reachability
                    .accepted(backend, took, is_another_master, now);
            }
            SynOutcome::Refused => self.reachability.end_burst(backend, now),
            SynOutcome::NotSent => self.reachability.not_sent(backend, now),
        }
        self.record(backend, Observation::SynEnded(outcome), now);
    }

    pub(super) fn run_burst(
        &mut self,
        backend: SocketAddr,
        connections: &Connections,
        gauges: &impl Gauges,
        now: Time,
        agenda: &mut Agenda,
    ) {
        let has_clients = connections.has_clients(backend);
        let round_trip = |backend| self.backends[&backend].recorder.observations().round_trip;
        // Its clients are still waiting for a witness, or for the outage to last. Either takes
        // another burst.
        if has_clients && let Some(outage) = self.seen(backend).kernel.outage {
            let has_pods = connections.behind_fence(backend) == Some(BehindFence::Watched);
            let pods_due = has_pods.then(|| outage.silent_since + self.timings.fence_after);
            self.reachability
                .repeat(backend, outage.since, pods_due, &round_trip, now);
        }
        let mut syns = Vec::new();
        let ended = self
            .reachability
            .step(backend, has_clients, &round_trip, now, &mut syns);
        self.send_syns(syns, now, agenda);
        if let Some(burst) = ended {
            self.conclude_burst(backend, burst, connections, gauges, now, agenda);
        }
    }

    fn send_syns(&mut self, syns: Vec<SynProbe>, now: Time, agenda: &mut Agenda) {
        for SynProbe { backend, timeout } in syns {
            self.record(backend, Observation::SynSent, now);
            agenda.push(Action::SynProbe { backend, timeout });
        }
    }

    fn conclude_burst(
        &mut self,
        backend: SocketAddr,
        burst: UnansweredBurst,
        connections: &Connections,
        gauges: &impl Gauges,
        now: Time,
        agenda: &mut Agenda,
    ) {
        let seen = self.seen(backend);
        let kept = gauges.probe(backend);
        let clients = connections.on(backend).into_iter();
        let mut open: Vec<_> = clients.filter_map(|id| gauges.connection(id)).collect();
        open.extend(kept.or_else(|| gauges.inherited_probe(backend)));
        // No probe's connection outlasts an outage, so the clients' keepalives are all that can end
        // one without a SYN. They may come between two bursts.
        let outage = seen.kernel.outage;
        let counts_from = outage.map_or(burst.burst_began, |outage| outage.confirmed);
        // An ACK that was already on its way then says nothing of the time since.
        let is_acknowledged =
            |socket: &SocketState| socket.since_ack + socket.round_trip < now - counts_from;
        let was_asked = open.is_empty()
            || open.iter().any(|&socket| is_unanswered(socket, seen))
            || (kept.is_some() && seen.awaits_answer_since().is_some());
        // A firewall or a full accept queue drops SYNs too, and spares the connections that are
        // open.
        if open.iter().any(is_acknowledged) || !(was_asked || outage.is_some()) {
            self.reachability.end_burst(backend, now);
            self.record(backend, Observation::SynsDropped, now);
            return self.hint(backend, Hint::ConnectFailed, now);
        }

        if seen.can_ping() {
            agenda.push(Action::Disconnect(backend));
        }
        let silent_since = match outage {
            // The fault may be this node's link, after which the masters come back one by one.
            _ if burst.witness.is_none() => now,
            Some(outage) => outage.silent_since,
            // What was suspect was left over from an earlier outage, or is one dead flow.
            None if seen.kernel.last_answer > Some(burst.suspected) => burst.burst_began,
            None => burst.suspected,
        };
        let outage = Outage {
            since: burst.suspected,
            silent_since,
            confirmed: now,
            witness: self.reachability.conclude(backend, burst, now),
            lacks_family: self.lacks_family_of(backend, gauges),
        };
        self.record(backend, Observation::Outage(outage), now);
        // The next pass starts the next burst.
        agenda.wake_by(now);
    }

    /// Whether this node has routes to some backends, and none to any of this one's address family.
    fn lacks_family_of(&self, backend: SocketAddr, gauges: &impl Gauges) -> bool {
        if gauges.has_route(backend) {
            return false;
        }
        let mut routed = Vec::from_iter(self.backends.keys());
        routed.retain(|&&other| gauges.has_route(other));
        let is_of_other_family = |other: &&SocketAddr| other.is_ipv4() != backend.is_ipv4();
        !routed.is_empty() && routed.iter().all(is_of_other_family)
    }

    /// Whether the path's loss has just been measured. If not, this sets about it.
    pub(crate) fn knows_loss(
        &mut self,
        backend: SocketAddr,
        now: Time,
        agenda: &mut Agenda,
    ) -> bool {
        let loss = &self.seen(backend).loss;
        let is_tested = loss.is_tested(now);
        if now >= loss.next_test() {
            self.test_loss(backend, now, agenda);
        }
        is_tested
    }

    pub(super) fn test_loss(&mut self, backend: SocketAddr, now: Time, agenda: &mut Agenda) {
        let timeout = self.reachability.syn_timeout(self.seen(backend).round_trip);
        self.record(backend, Observation::LossTestSent(timeout), now);
        for _ in 0..SYNS_IN_A_TEST {
            agenda.push(Action::SynProbe { backend, timeout });
        }
    }

    /// A backend that has just accepted a connection. Without one, this sets about finding one.
    pub(crate) fn any_that_accepts(
        &mut self,
        now: Time,
        agenda: &mut Agenda,
    ) -> Option<SocketAddr> {
        let round_trip = |backend| self.backends[&backend].recorder.observations().round_trip;
        let mut syns = Vec::new();
        let found = self
            .reachability
            .any_that_accepts(&round_trip, now, &mut syns);
        self.send_syns(syns, now, agenda);
        found
    }
}
