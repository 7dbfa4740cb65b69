//! What the start and the end of each probe add to the observations.

use super::Recorder;
use crate::failure::{ConnectFailure, ProbeFailure};
use crate::observations::{
    Delivery, Exchange, Handshake, LATE, Observations, ReadHang, ReadRefusal, ReadyzRequest,
    Silence, StatusRun,
};
use crate::probe::{Outcome, Probe};
use crate::time::{Time, secs};
use std::time::Duration;

/// An overload is then remembered for about 20 s, in which the whole fleet finds it over.
const MOST_OVERLOAD: u32 = 8;
/// `/readyz` blames etcd only after it has waited this long for it.
const ETCD_CHECK_WAITS: Duration = secs(2);
/// The pause after a 403 doubles from 1 s up to 8.5 minutes, which spares the audit log.
const MOST_DOUBLINGS_AFTER_403: u32 = 9;

impl Recorder {
    pub(super) fn sent(&mut self, probe: Probe, now: Time) {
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
            Probe::Read | Probe::Reread => {
                let head_start = if seen.readyz_blames_etcd() {
                    ETCD_CHECK_WAITS
                } else if seen.points_to_etcd() {
                    LATE
                } else {
                    Duration::ZERO
                };
                *read_in_flight(seen, probe) = Some(now);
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
            Probe::RoutineSyn => seen.kernel.last_routine_syn_sent = Some(now),
        }
    }

    pub(super) fn ended(&mut self, probe: Probe, outcome: Outcome, now: Time) {
        if !matches!(outcome, Outcome::Unanswered | Outcome::NotSent) {
            self.kernel_answered(now);
        }
        let was_queued = self.seen.points_to_a_queue();
        match probe {
            Probe::Ping => self.ping_ended(&outcome, now),
            Probe::Readyz => self.readyz_ended(outcome, now),
            Probe::Read | Probe::Reread => self.read_ended(probe, &outcome, now),
            Probe::Handshake => self.handshake_ended(&outcome, now),
            Probe::Eof => self.eof_ended(&outcome, now),
            Probe::RoutineSyn => self.routine_syn_ended(&outcome, now),
        }
        // The wait so far was the queue's, so a new read must time etcd's trouble.
        if was_queued && self.seen.points_to_etcd() {
            self.seen.reads.hang = None;
            self.seen.reads.is_outdated = true;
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
        let awaited_read = seen.reads.awaited();
        if let Some(hang) = &mut seen.reads.hang
            && awaited_read.is_some_and(|read| read <= sent)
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
            self.is_average_skewed = self.met_an_outage(sent);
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

        // After a 401 the kept connection speaks HTTP/1.1. A new one brings PINGs and reads back.
        let was_denied = readyz.status.is_some_and(|run| run.status == 401);
        seen.new_connections.is_outdated |= was_denied && status != 401;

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

    fn read_ended(&mut self, probe: Probe, outcome: &Outcome, now: Time) {
        let Some(sent) = read_in_flight(&mut self.seen, probe).take() else {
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
            (hang.refusal, hang.until) = (refusal, hang.until.max(sent));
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
        self.is_average_skewed = self.met_an_outage(handshake.sent);
        if now - handshake.sent <= self.seen.handshake_stalls_after() {
            self.connected();
        }
        self.process_answered(now);
        self.holds_connection = true;
        self.retransmitted = 0;
        let was_blocked = self.seen.process.blocked_since.take().is_some();
        // PINGs on the new connection prove nothing of a read on the old one.
        if was_blocked || self.seen.reads.awaited().is_some() {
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

    fn routine_syn_ended(&mut self, outcome: &Outcome, now: Time) {
        match outcome {
            Outcome::Unanswered => self.seen.kernel.last_routine_syn_lost = Some(now),
            Outcome::Refused => self.connect_failed(ConnectFailure::Refused, now),
            _ => {}
        }
    }

    /// It has answered on the kept connection.
    fn process_answered(&mut self, now: Time) {
        self.has_new_answer = true;
        if let Some(silence) = self.seen.process.silence
            && silence.last_seen.is_some()
            && now - silence.arrived >= self.seen.exchange_late_after()
        {
            self.seen.process.last_late_answer = Some(now);
        }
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
}

fn read_in_flight(seen: &mut Observations, probe: Probe) -> &mut Option<Time> {
    if probe == Probe::Reread {
        &mut seen.reads.reread_in_flight
    } else {
        &mut seen.reads.in_flight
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

/// How a probe failed to get past TLS, if it did.
fn connect_failure(outcome: &Outcome) -> Option<ConnectFailure> {
    match outcome {
        Outcome::Refused => Some(ConnectFailure::Refused),
        Outcome::Foreign(fault) => Some(ConnectFailure::Certificate(*fault)),
        Outcome::Failed(ProbeFailure::Tls(_)) => Some(ConnectFailure::HandshakeBroken),
        _ => None,
    }
}
