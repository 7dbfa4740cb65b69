//! What the gauges and the passing of time add to the observations.

use super::{Reading, Recorder};
use crate::failure::ConnectFailure;
use crate::gauges::{Outstanding, Protocol, SocketState};
use crate::observations::Silence;
use crate::round_trip::RoundTrip;
use crate::time::{Time, ms};
use std::time::Duration;

/// How often a probe that is overdue is looked at.
const RECHECK: Duration = ms(250);
/// An average round trip that is off by less puts no verdict off.
const SKEW: Duration = ms(50);

impl Recorder {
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

    pub(super) fn read(&mut self, reading: Reading, now: Time) {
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
        let is_new = |time, last: Option<Time>| time > last.map(|last| last + ms(10));
        let last_client_byte = reading.last_client_byte.max(reading.last_flow_served);
        if is_new(last_client_byte, seen.process.last_client_byte) {
            seen.process.last_client_byte = last_client_byte;
            seen.process.eofs_unanswered = 0;
        }
        if is_new(reading.last_flow_served, seen.kernel.last_flow_served) {
            seen.kernel.last_flow_served = reading.last_flow_served;
        }
        if seen.kernel.outage.is_some() {
            seen.kernel.last_outage = Some(now);
        }
        seen.loss.advance(now);

        let has_new_answer = std::mem::take(&mut self.has_new_answer);
        if let Some(socket) = reading.socket {
            if has_new_answer || seen.round_trip.known().is_none() {
                // The average begins with the SYN, and takes dozens of answers to forget it.
                self.is_average_skewed &= socket.round_trip > socket.shortest_round_trip + SKEW;
                seen.round_trip = RoundTrip::measured(if self.is_average_skewed {
                    socket.shortest_round_trip
                } else {
                    socket.round_trip
                });
            }
            if has_new_answer {
                let before = std::mem::replace(&mut self.retransmitted, socket.retransmitted);
                seen.loss.count_exchange(socket.retransmitted > before, now);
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
            self.end_outage(now);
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
            self.unqueued_trouble(sent, now);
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
}

fn look_at(silence: &mut Silence, has_arrived: bool, now: Time) {
    if has_arrived {
        silence.last_seen = Some(now);
    } else if silence.last_seen.is_none() {
        silence.arrived = now;
    }
}
