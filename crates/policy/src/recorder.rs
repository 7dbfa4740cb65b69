//! The one writer of a backend's [`Observations`].

use std::time::Duration;

use crate::failure::{ConnectFailure, ProbeFailure};
use crate::gauges::{Outstanding, Protocol, ServingCertificate, SocketState};
use crate::observations::{
    Delivery, Exchange, Handshake, LATE, Observations, Outage, ReadHang, ReadRefusal, Readyz,
    ReadyzRequest, Silence, StatusRun,
};
use crate::probe::{Outcome, Probe, SynOutcome};
use crate::round_trip::RoundTrip;
use crate::time::{Time, ms, secs};
use crate::verdict::Verdict;

/// How often a probe that is overdue is looked at.
const RECHECK: Duration = ms(250);
/// An overload is then remembered for about 20 s, in which the whole fleet finds it over.
const MOST_OVERLOAD: u32 = 8;
/// `/readyz` blames etcd only after waiting 2 s for it. Half of that counts.
const HEAD_START: Duration = secs(1);
/// The pause after a 403 doubles from 1 s up to 8.5 minutes, which spares the audit log.
const MOST_DOUBLINGS_AFTER_403: u32 = 9;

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
    /// The kept connection's. It need be read only while [`Recorder::needs_socket`].
    pub(crate) socket: Option<SocketState>,
}

#[derive(Debug)]
pub(crate) struct Recorder {
    seen: Observations,
    /// Whether there is a kept connection that this side has not given up.
    holds_connection: bool,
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
            has_new_answer: false,
            retransmitted: 0,
        }
    }

    pub(crate) fn observations(&self) -> &Observations {
        &self.seen
    }

    /// Reading a socket costs a system call, so it is done only when there is something to learn.
    pub(crate) fn needs_socket(&self, now: Time) -> bool {
        self.has_new_answer || self.seen.round_trip.known().is_none() || self.is_overdue(now)
    }

    /// Whether a probe on the kept connection should have been acknowledged by now.
    pub(crate) fn is_overdue(&self, now: Time) -> bool {
        let since = self.seen.awaits_answer_since();
        since.is_some_and(|sent| now >= sent + self.seen.round_trip.ack_overdue())
    }

    /// When a reading would next show something new.
    pub(crate) fn next_reading(&self, now: Time) -> Option<Time> {
        let seen = &self.seen;
        let late = |sent: Option<Time>, wait| Some(sent? + wait);
        let handshake = seen.new_connections.handshake.map(|each| each.sent);
        let hang = seen.reads.hang.map(|hang| hang.sent);
        let moments = [
            late(seen.awaits_answer_since(), seen.round_trip.ack_overdue()),
            self.is_overdue(now).then_some(now + RECHECK),
            late(seen.process.ping_in_flight, seen.exchange_late_after()),
            late(seen.readyz_awaited(), seen.request_late_after()),
            late(hang, seen.exchange_late_after()),
            late(handshake, seen.handshake_stalls_after()),
            seen.loss.test_timeout(),
        ];
        moments.into_iter().flatten().filter(|&at| at > now).min()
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
                self.kernel_answered();
                self.seen.kernel.last_answer_without_syns = Some(now);
            }
            Observation::RoundTrip(time) => self.seen.round_trip = RoundTrip::measured(time),
            Observation::Reading(reading) => self.read(reading, now),
            Observation::CredentialsChanged => self.credentials_changed(),
            Observation::Inherited(verdict, had_outage) => self.inherit(verdict, had_outage, now),
        }
    }

    fn sent(&mut self, probe: Probe, now: Time) {
        let seen = &mut self.seen;
        let silence = Silence::new(now);
        match probe {
            Probe::Ping => {
                seen.process.ping_in_flight = Some(now);
                seen.process.last_ping_sent = Some(now);
                seen.process.silence.get_or_insert(silence);
                for delivery in deliveries(seen).filter(|each| **each == Delivery::Unknown) {
                    *delivery = Delivery::PingFollows;
                }
            }
            Probe::Readyz => {
                // HTTP/1.1 can cancel a request only by closing its connection.
                let cancels_connection = seen.readyz.in_flight.is_some() && !seen.can_ping();
                let opens_connection = seen.protocol.is_none() || cancels_connection;
                self.holds_connection &= !cancels_connection;
                if opens_connection {
                    seen.new_connections.last_tried = now;
                    seen.new_connections.opening_since.get_or_insert(now);
                }
                if !seen.can_ping() {
                    seen.process.silence.get_or_insert(silence);
                }
                seen.readyz.silence.get_or_insert(silence);
                seen.readyz.last_sent = Some(now);
                seen.readyz.is_outdated = false;
                seen.readyz.in_flight = Some(ReadyzRequest {
                    sent: now,
                    opens_connection,
                    delivery: Delivery::Unknown,
                    is_lost: false,
                });
            }
            Probe::Read => {
                let head_start = if seen.points_to_etcd() {
                    HEAD_START
                } else {
                    Duration::ZERO
                };
                seen.reads.in_flight = Some(now);
                seen.reads.last_sent = Some(now);
                seen.reads.is_outdated = false;
                seen.reads.hang.get_or_insert(ReadHang {
                    sent: now,
                    head_start,
                    delivery: Delivery::Unknown,
                    until: now,
                    refusal: None,
                });
            }
            Probe::Handshake => {
                seen.new_connections.last_tried = now;
                seen.new_connections.is_outdated = false;
                seen.new_connections.handshake = Some(Handshake {
                    sent: now,
                    has_ended: false,
                });
            }
            Probe::Eof => {
                seen.process.last_eof_sent = Some(now);
                seen.process.eofs_unanswered = seen.process.eofs_unanswered.saturating_add(1);
            }
        }
    }

    fn ended(&mut self, probe: Probe, outcome: Outcome, now: Time) {
        if !matches!(outcome, Outcome::Unanswered | Outcome::NotSent) {
            self.kernel_answered();
        }
        match probe {
            Probe::Ping => self.ping_ended(&outcome, now),
            Probe::Readyz => self.readyz_ended(outcome, now),
            Probe::Read => self.read_ended(&outcome, now),
            Probe::Handshake => self.handshake_ended(&outcome, now),
            Probe::Eof => self.eof_ended(&outcome, now),
        }
    }

    fn ping_ended(&mut self, outcome: &Outcome, now: Time) {
        let Some(sent) = self.seen.process.ping_in_flight.take() else {
            return;
        };
        if *outcome != Outcome::Ready {
            if *outcome == Outcome::Unanswered {
                self.holds_connection = false;
                self.seen.readyz.late_in_a_row = self.seen.readyz.late_in_a_row.saturating_add(1);
            }
            return self.connection_gone();
        }
        self.process_answered(now);
        let seen = &mut self.seen;
        seen.process.blocked_since.take_if(|since| *since == sent);
        seen.readyz.is_outdated |= now - sent >= seen.exchange_late_after();

        // Any reply from before this PING was sent would have come ahead of its answer.
        if let Some(request) = seen.readyz.in_flight
            && let Delivery::By(delivered) = request.delivery
        {
            seen.readyz.is_held |= sent - delivered >= LATE;
        }
        if let Some(hang) = &mut seen.reads.hang
            && seen.reads.in_flight.is_some_and(|read| read <= sent)
        {
            hang.until = sent;
        }
        for delivery in deliveries(seen).filter(|each| **each == Delivery::PingFollows) {
            *delivery = Delivery::By(now);
        }
    }

    fn readyz_ended(&mut self, outcome: Outcome, now: Time) {
        let Some(request) = self.seen.readyz.in_flight.take() else {
            return;
        };
        if let Some(failure) = connect_failure(&outcome) {
            // A request opens a connection only when the kept one is gone.
            self.seen.new_connections.was_closed_by_backend |= self.holds_connection;
            self.holds_connection = false;
            self.forget_answers();
            self.seen.inherited = None;
            self.connect_failed(failure, now);
            self.seen.readyz.is_outdated = false;
            return self.readyz_trouble(request.sent, now);
        }
        match outcome {
            Outcome::NotSent => {
                self.seen.process.silence = None;
                self.seen.readyz.silence = None;
            }
            Outcome::Unanswered => {
                self.holds_connection &= self.seen.can_ping();
                self.seen.readyz.late_in_a_row = self.seen.readyz.late_in_a_row.saturating_add(1);
                self.readyz_trouble(request.sent, now);
            }
            answer => self.readyz_answered(request, answer, now),
        }
    }

    fn readyz_answered(&mut self, request: ReadyzRequest, outcome: Outcome, now: Time) {
        let sent = request.sent;
        self.process_answered(now);
        if request.opens_connection {
            self.connected();
            self.seen.new_connections.has_old_credentials &= self.seen.new_connections.is_outdated;
        }
        // A 401 ends an HTTP/2 connection, for no fault of the backend's.
        self.holds_connection = outcome != Outcome::Denied(401) || !self.seen.can_ping();

        let seen = &mut self.seen;
        let is_late = now - sent > seen.request_late_after();
        let status = match outcome {
            Outcome::Ready => Some(200),
            Outcome::Denied(status) => Some(status),
            _ => None,
        };
        seen.inherited = None;
        seen.process.blocked_since = None;
        let readyz = &mut seen.readyz;
        readyz.silence = None;
        readyz.is_held &= now - sent >= LATE;
        readyz.answer = Some((
            Exchange {
                sent,
                answered: now,
            },
            outcome,
        ));
        let Some(status) = status else {
            readyz.late_in_a_row = 0;
            return self.readyz_trouble(sent, now);
        };

        let first = match readyz.status {
            Some(run) if run.status == status => run.first,
            _ => sent,
        };
        readyz.status = Some(StatusRun {
            status,
            first,
            last: sent,
        });
        if is_late {
            readyz.late_in_a_row = readyz.late_in_a_row.saturating_add(1);
            readyz.overload = MOST_OVERLOAD.min(readyz.overload + 2);
            return self.readyz_trouble(sent, now);
        }
        readyz.late_in_a_row = 0;
        readyz.overload = readyz.overload.saturating_sub(1);
        readyz.last_pass = Some(sent);
        // While a read is late, the trouble goes on whatever `/readyz` says.
        if self.late_read(now).is_none() {
            self.seen.trouble_since = None;
        }
    }

    fn read_ended(&mut self, outcome: &Outcome, now: Time) {
        let Some(sent) = self.seen.reads.in_flight.take() else {
            return;
        };
        if !matches!(outcome, Outcome::Unanswered | Outcome::NotSent) {
            self.process_answered(now);
        }
        let was_late = self.late_read(now).is_some();
        let Observations { reads, readyz, .. } = &mut self.seen;
        // Where `/readyz` gets 429 too, it does not come from Priority and Fairness.
        let readyz_passes = readyz.status.is_some_and(|run| run.status == 200);
        let refusal = match outcome {
            Outcome::Unanswered => return,
            Outcome::Failed(_) => Some(ReadRefusal::ServerError),
            Outcome::Denied(429) if readyz_passes => Some(ReadRefusal::TooManyRequests),
            _ => None,
        };
        if let Some(hang) = &mut reads.hang
            && refusal.is_some()
        {
            (hang.refusal, hang.until) = (refusal, sent);
            return;
        }
        reads.hang = None;
        readyz.is_outdated |= was_late;
        match outcome {
            // Only etcd can say that the object is missing.
            Outcome::Ready | Outcome::Denied(404) => {
                reads.last_served = Some(Exchange {
                    sent,
                    answered: now,
                });
                reads.forbidden_in_a_row = 0;
            }
            // An apiserver that has just started says so until it has loaded its rules.
            Outcome::Denied(403) => {
                let doublings = reads.forbidden_in_a_row.min(MOST_DOUBLINGS_AFTER_403);
                reads.forbidden_until = now + secs(1 << doublings);
                reads.forbidden_in_a_row = doublings + 1;
            }
            Outcome::NotSent => reads.is_outdated = was_late,
            _ => {}
        }
    }

    fn handshake_ended(&mut self, outcome: &Outcome, now: Time) {
        let Some(handshake) = self.seen.new_connections.handshake.take() else {
            return;
        };
        if let Some(failure) = connect_failure(outcome) {
            return self.connect_failed(failure, now);
        }
        match outcome {
            Outcome::Failed(_) => self.connect_failed(ConnectFailure::HandshakeBroken, now),
            Outcome::Unanswered => {
                self.seen.new_connections.handshake = Some(Handshake {
                    has_ended: true,
                    ..handshake
                })
            }
            Outcome::Ready => self.connection_replaced(handshake, now),
            _ => {}
        }
    }

    fn connection_replaced(&mut self, handshake: Handshake, now: Time) {
        if now - handshake.sent <= self.seen.handshake_stalls_after() {
            self.connected();
        }
        self.process_answered(now);
        self.holds_connection = true;
        self.retransmitted = 0;
        let was_blocked = self.seen.process.blocked_since.take().is_some();
        // PINGs on the new connection prove nothing of a read on the old one.
        if was_blocked || self.seen.reads.in_flight.is_some() {
            self.connection_gone();
        }
        if std::mem::take(&mut self.seen.new_connections.has_old_credentials) {
            self.seen.readyz.status = None;
            self.seen.readyz.is_outdated = true;
        }
    }

    fn eof_ended(&mut self, outcome: &Outcome, now: Time) {
        let process = &mut self.seen.process;
        if *outcome == Outcome::Ready {
            process.last_eof_answer = Some(now);
            process.eofs_unanswered = 0;
            self.seen.kernel.syns_unanswered_since = None;
            return;
        }
        // Small packets fare no better, so size is not the matter.
        process.blocked_since = None;
        if *outcome == Outcome::Refused {
            self.connect_failed(ConnectFailure::Refused, now);
        }
    }

    fn syn_ended(&mut self, outcome: SynOutcome, now: Time) {
        match outcome {
            SynOutcome::NotSent => return,
            SynOutcome::Accepted { took } => self.seen.round_trip = RoundTrip::measured(took),
            // The kernel's refusal is the same for every client, so it needs no second opinion.
            SynOutcome::Refused => self.connect_failed(ConnectFailure::Refused, now),
        }
        self.kernel_answered();
        self.seen.kernel.syns_unanswered_since = None;
        self.seen.loss.syn_answered();
    }

    fn read(&mut self, reading: Reading, now: Time) {
        if self.seen.can_ping() && reading.protocol != Some(Protocol::Http2) {
            self.connection_gone();
        }
        let seen = &mut self.seen;
        seen.protocol = reading.protocol;
        seen.certificate = reading.certificate;
        if reading.protocol.is_some() {
            seen.new_connections.opening_since = None;
        } else {
            self.retransmitted = 0;
        }
        // Each reading gives the time anew, a few microseconds apart, so only a clear step counts.
        if reading.last_client_byte > seen.process.last_client_byte.map(|last| last + ms(10)) {
            seen.process.last_client_byte = reading.last_client_byte;
            seen.process.eofs_unanswered = 0;
        }
        if seen.kernel.outage.is_some() {
            seen.kernel.last_outage = Some(now);
        }
        seen.loss.advance(now);

        let has_new_answer = std::mem::take(&mut self.has_new_answer);
        if let Some(socket) = reading.socket {
            if has_new_answer || seen.round_trip.known().is_none() {
                seen.round_trip = RoundTrip::measured(socket.round_trip);
            }
            if has_new_answer {
                let before = std::mem::replace(&mut self.retransmitted, socket.retransmitted);
                seen.loss.count_exchange(socket.retransmitted > before);
            }
        }
        if self.is_overdue(now) {
            self.look_at_overdue_probes(reading.socket, now);
        }
        if let Some(sent) = self.late_read(now) {
            self.trouble(sent, now);
        }
        self.look_at_handshake(now);
    }

    fn look_at_overdue_probes(&mut self, socket: Option<SocketState>, now: Time) {
        let acknowledged = socket.filter(|socket| socket.outstanding == Outstanding::Nothing);
        if acknowledged.is_some_and(|socket| socket.since_ack <= RECHECK) {
            self.end_outage();
        }
        let seen = &mut self.seen;
        if let Some(silence) = &mut seen.process.silence {
            look_at(silence, acknowledged.is_some(), now);
        }
        if let Some(silence) = &mut seen.readyz.silence {
            look_at(silence, acknowledged.and(seen.protocol).is_some(), now);
        }

        if let Some(sent) = seen.process.ping_in_flight
            && now >= sent + seen.exchange_late_after()
        {
            // A process that has just woken answers both, in either order.
            let late_at = sent + seen.exchange_late_after();
            let overtakes = |answered| answered >= late_at && now - answered >= RECHECK;
            if seen.process.last_eof_answer.is_some_and(overtakes) {
                seen.process.blocked_since.get_or_insert(sent);
            }
            self.trouble(sent, now);
        }

        let seen = &mut self.seen;
        if let Some(sent) = seen.readyz_awaited()
            && now >= sent + seen.request_late_after()
        {
            // Its own connection may be a dead flow. With HTTP/2, PINGs look into that.
            if acknowledged.is_none() && !seen.can_ping() {
                let is_hopeless =
                    seen.kernel.outage.is_some() || seen.process.blocked_since.is_some();
                seen.readyz.is_outdated = !is_hopeless;
                if let Some(request) = &mut seen.readyz.in_flight {
                    request.is_lost = true;
                }
            }
            self.readyz_trouble(sent, now);
        }
    }

    fn look_at_handshake(&mut self, now: Time) {
        let seen = &mut self.seen;
        let Some(handshake) = seen.new_connections.handshake else {
            return;
        };
        if now < handshake.sent + seen.handshake_stalls_after() {
            return;
        }
        if handshake.has_ended {
            seen.new_connections.handshake = None;
        }
        // If the kept connection is silent too, new connections are not what is wrong.
        if seen.readyz.last_pass >= Some(handshake.sent) {
            self.connect_failed(ConnectFailure::HandshakeStalls, now);
        }
    }

    fn outage(&mut self, outage: Outage, now: Time) {
        self.trouble(outage.since, now);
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
                confirmed: now,
                witness: None,
                lacks_family: verdict == Verdict::Unroutable,
            };
            return self.outage(outage, now);
        }
        self.seen.inherited = Some((verdict, now));
    }

    fn kernel_answered(&mut self) {
        self.seen.kernel.awaits_syn_ack = false;
        self.end_outage();
    }

    fn end_outage(&mut self) {
        if self.seen.kernel.outage.take().is_some() {
            self.forget_answers();
            self.seen.readyz.is_outdated = self.seen.readyz_awaited().is_none();
        }
    }

    /// It has answered on the kept connection.
    fn process_answered(&mut self, now: Time) {
        self.has_new_answer = true;
        // Any other probe that is in flight has its wait counted from now.
        self.seen.process.silence = self.seen.process.ping_in_flight.map(|_| Silence::new(now));
        self.seen.process.eofs_unanswered = 0;
    }

    fn connected(&mut self) {
        self.seen.kernel.syns_unanswered_since = None;
        self.seen.new_connections.failure = None;
        self.seen.new_connections.opening_since = None;
        self.seen.new_connections.was_closed_by_backend = false;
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
        self.trouble(sent, now);
    }

    fn trouble(&mut self, sent: Time, now: Time) {
        self.seen.trouble_since.get_or_insert(sent);
        self.seen.last_trouble = Some(now);
    }
}

/// Those of the requests that wait on the kept connection.
fn deliveries(seen: &mut Observations) -> impl Iterator<Item = &mut Delivery> {
    let readyz = seen.readyz.in_flight.as_mut();
    let read = seen.reads.hang.as_mut();
    let of_readyz = readyz.map(|request| &mut request.delivery);
    of_readyz
        .into_iter()
        .chain(read.map(|hang| &mut hang.delivery))
}

fn look_at(silence: &mut Silence, has_arrived: bool, now: Time) {
    if has_arrived {
        silence.last_seen = Some(now);
    } else if silence.last_seen.is_none() {
        silence.arrived = now;
    }
}

/// How a probe failed to get past TLS, if it did.
fn connect_failure(outcome: &Outcome) -> Option<ConnectFailure> {
    match outcome {
        Outcome::Refused => Some(ConnectFailure::Refused),
        Outcome::Foreign(fault) => Some(ConnectFailure::Certificate(*fault)),
        Outcome::Failed(ProbeFailure::Tls(_)) => Some(ConnectFailure::HandshakeBroken),
        _ => None,
    }
}
