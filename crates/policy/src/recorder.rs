//! The one writer of a backend's [`Observations`].

mod probes;
mod readings;

use std::time::Duration;

use crate::failure::ConnectFailure;
use crate::gauges::{Protocol, ServingCertificate, SocketState};
use crate::observations::{Observations, Outage, Readyz};
use crate::probe::{Outcome, Probe, SynOutcome};
use crate::round_trip::RoundTrip;
use crate::time::Time;
use crate::verdict::Verdict;

#[derive(Debug)]
pub(crate) enum Observation {
    Sent(Probe),
    Ended(Probe, Outcome),
    SynSent,
    /// A SYN probe, or a client's dial that was refused.
    SynEnded(SynOutcome),
    /// Its SYNs are given up after this long.
    LossTestSent(Duration),
    /// A burst got no answer, and neither did the connections that are open.
    Outage(Outage),
    /// A burst got no answer, while the connections that are open did.
    SynsDropped,
    RoundTrip(Duration),
    /// Taken on every pass. It is also how the passing of time is recorded.
    Reading(Reading),
    CredentialsChanged,
    /// What the binary before this one found, and whether there had been an outage lately.
    Inherited(Option<Verdict>, bool),
}

#[derive(Debug)]
pub(crate) struct Reading {
    pub(crate) protocol: Option<Protocol>,
    pub(crate) certificate: Option<ServingCertificate>,
    pub(crate) last_client_byte: Option<Time>,
    pub(crate) last_flow_served: Option<Time>,
    /// The kept connection's. It need be read only while [`Recorder::needs_socket`].
    pub(crate) socket: Option<SocketState>,
}

#[derive(Debug)]
pub(crate) struct Recorder {
    seen: Observations,
    /// Whether there is a kept connection that this side has not given up.
    holds_connection: bool,
    /// Whether the kernel's average round trip on the kept connection still holds a wait for ARP.
    is_average_skewed: bool,
    /// Whether the kept connection has had an answer since its socket was last read.
    has_new_answer: bool,
    /// The kept connection's count of retransmitted segments, at its last answer.
    retransmitted: u32,
}

impl Recorder {
    pub(crate) fn new(now: Time) -> Recorder {
        let mut seen = Observations::default();
        seen.new_connections.last_tried = now;
        Recorder {
            seen,
            holds_connection: false,
            is_average_skewed: false,
            has_new_answer: false,
            retransmitted: 0,
        }
    }

    pub(crate) fn observations(&self) -> &Observations {
        &self.seen
    }

    pub(crate) fn record(&mut self, observation: Observation, now: Time) {
        match observation {
            Observation::Sent(probe) => self.sent(probe, now),
            Observation::Ended(probe, outcome) => self.ended(probe, outcome, now),
            Observation::SynSent => {
                self.seen.kernel.awaits_syn_ack = true;
                self.seen.kernel.last_syn_sent = Some(now);
                self.seen.kernel.syns_unanswered_since.get_or_insert(now);
                self.seen.loss.syn_sent();
            }
            Observation::SynEnded(outcome) => self.syn_ended(outcome, now),
            Observation::LossTestSent(timeout) => self.seen.loss.begin_test(timeout, now),
            Observation::Outage(outage) => self.outage(outage, now),
            Observation::SynsDropped => {
                self.kernel_answered(now);
                self.seen.kernel.last_answer_without_syns = Some(now);
            }
            Observation::RoundTrip(time) => self.seen.round_trip = RoundTrip::measured(time),
            Observation::Reading(reading) => self.read(reading, now),
            Observation::CredentialsChanged => self.credentials_changed(),
            Observation::Inherited(verdict, had_outage) => self.inherit(verdict, had_outage, now),
        }
    }

    fn syn_ended(&mut self, outcome: SynOutcome, now: Time) {
        match outcome {
            SynOutcome::NotSent => return,
            // The kept connection has measured the path since.
            SynOutcome::Accepted { took }
                if self.met_an_outage(now.before(took)) && self.seen.readyz.answer.is_some() => {}
            SynOutcome::Accepted { took } => self.seen.round_trip = RoundTrip::measured(took),
            // The kernel's refusal is the same for every client, so it needs no second opinion.
            SynOutcome::Refused => self.connect_failed(ConnectFailure::Refused, now),
        }
        self.kernel_answered(now);
        self.seen.kernel.syns_unanswered_since = None;
        self.seen.loss.syn_answered();
    }

    /// A SYN that was sent then may have waited a second for ARP, which says nothing of the path.
    fn met_an_outage(&self, sent: Time) -> bool {
        Some(sent) <= self.seen.kernel.last_outage
    }

    fn outage(&mut self, outage: Outage, now: Time) {
        self.unqueued_trouble(outage.since, now);
        let since = self.seen.kernel.outage.unwrap_or(outage).since;
        self.seen.kernel.outage = Some(Outage { since, ..outage });
        self.seen.kernel.last_outage = Some(now);
        // The monitor closes it, since its next retransmission can be far off.
        if self.seen.can_ping() {
            self.holds_connection = false;
            self.connection_gone();
        }
        // What comes back may be another process, or another machine.
        self.forget_answers();
        self.seen.inherited = None;
        self.seen.new_connections.failure = None;
        self.seen.new_connections.was_closed_by_backend = false;
    }

    /// The kept connection stays until a new one has replaced it, since it may be the only way in.
    fn credentials_changed(&mut self) {
        let seen = &mut self.seen;
        seen.readyz.status = None;
        seen.readyz.is_outdated |= seen.trouble_since.is_some();
        seen.reads.forbidden_in_a_row = 0;
        seen.reads.forbidden_until = Time::default();
        seen.new_connections.handshake = None;
        seen.new_connections.is_outdated = true;
        seen.new_connections.has_old_credentials = true;
    }

    fn inherit(&mut self, verdict: Option<Verdict>, had_outage: bool, now: Time) {
        self.seen.kernel.last_outage = had_outage.then_some(now);
        let Some(verdict) = verdict else { return };
        self.seen.reads.is_outdated = verdict == Verdict::QueueFull;
        if matches!(verdict, Verdict::Unreachable | Verdict::Unroutable) {
            // As an outage, so that any answer from its kernel ends it.
            let outage = Outage {
                since: now,
                silent_since: now,
                confirmed: now,
                witness: None,
                lacks_family: verdict == Verdict::Unroutable,
            };
            return self.outage(outage, now);
        }
        self.seen.inherited = Some((verdict, now));
    }

    fn kernel_answered(&mut self, now: Time) {
        self.seen.kernel.awaits_syn_ack = false;
        self.end_outage(now);
    }

    fn end_outage(&mut self, now: Time) {
        self.seen.kernel.last_answer = Some(now);
        if self.seen.kernel.outage.take().is_some() {
            self.forget_answers();
            self.seen.readyz.is_outdated = self.seen.readyz_awaited().is_none();
        }
    }

    fn connect_failed(&mut self, failure: ConnectFailure, now: Time) {
        let since = match &self.seen.new_connections.failure {
            Some((former, since)) if *former == failure => *since,
            _ => {
                // The kept connection tells a firewall from a shutdown.
                self.seen.readyz.is_outdated |= failure == ConnectFailure::Refused;
                now
            }
        };
        self.seen.new_connections.failure = Some((failure, since));
        self.seen.new_connections.opening_since = None;
    }

    /// The probes on the kept HTTP/2 connection will get no answer.
    fn connection_gone(&mut self) {
        let seen = &mut self.seen;
        seen.protocol = None;
        seen.process.ping_in_flight = None;
        seen.readyz.in_flight = None;
        seen.readyz.is_outdated = true;
        seen.reads.in_flight = None;
        seen.reads.reread_in_flight = None;
        seen.reads.is_outdated |= seen.reads.hang.take().is_some();
    }

    /// There is no way to ask the process, so what it last answered can no longer be renewed.
    fn forget_answers(&mut self) {
        let seen = &mut self.seen;
        seen.process.silence = None;
        seen.process.blocked_since = None;
        seen.new_connections.opening_since = None;
        seen.readyz = Readyz {
            answer: None,
            silence: None,
            is_held: false,
            ..seen.readyz
        };
    }

    /// When the hang of the reads began, if they are late.
    fn late_read(&self, now: Time) -> Option<Time> {
        let sent = self.seen.reads.hang?.sent;
        (now >= sent + self.seen.exchange_late_after()).then_some(sent)
    }

    fn readyz_trouble(&mut self, sent: Time, now: Time) {
        self.seen.readyz.last_trouble = Some(now);
        self.unqueued_trouble(sent, now);
    }

    fn unqueued_trouble(&mut self, sent: Time, now: Time) {
        self.seen.last_unqueued_trouble = Some(now);
        self.trouble(sent, now);
    }

    fn trouble(&mut self, sent: Time, now: Time) {
        self.seen.trouble_since.get_or_insert(sent);
        self.seen.last_trouble = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{ms, secs};

    /// A SYN that waits for ARP to be asked again, when a link is back, is timed at this.
    const WAIT_FOR_ARP: Duration = secs(1);
    const PATH: Duration = ms(1);

    /// An outage ends at 10 s. The kept connection is dialled at `dialled`, and answers at 11 s.
    fn after_an_outage(dialled: Time) -> Recorder {
        let at = |seconds| Time(secs(seconds));
        let mut recorder = Recorder::new(at(0));
        let outage = Outage {
            since: at(7),
            silent_since: at(7),
            confirmed: at(10),
            witness: None,
            lacks_family: false,
        };
        recorder.record(Observation::Outage(outage), at(10));
        recorder.record(Observation::Sent(Probe::Readyz), dialled);
        recorder.record(Observation::Ended(Probe::Readyz, Outcome::Ready), at(11));
        let socket = SocketState {
            round_trip: WAIT_FOR_ARP,
            shortest_round_trip: PATH,
            ..SocketState::default()
        };
        let reading = Reading {
            protocol: Some(Protocol::Http2),
            certificate: None,
            last_client_byte: None,
            last_flow_served: None,
            socket: Some(socket),
        };
        recorder.record(Observation::Reading(reading), at(11));
        recorder
    }

    #[test]
    fn what_was_sent_into_an_outage_does_not_make_the_path_look_long() {
        let mut recorder = after_an_outage(Time(secs(10)));
        assert_eq!(recorder.seen.round_trip.known(), Some(PATH));
        let took = WAIT_FOR_ARP;
        let late_answer = Observation::SynEnded(SynOutcome::Accepted { took });
        recorder.record(late_answer, Time(secs(11)));
        assert_eq!(recorder.seen.round_trip.known(), Some(PATH));
    }

    #[test]
    fn on_a_later_connection_a_long_round_trip_is_congestion_and_counts() {
        let recorder = after_an_outage(Time(ms(10_500)));
        assert_eq!(recorder.seen.round_trip.known(), Some(WAIT_FOR_ARP));
    }
}
