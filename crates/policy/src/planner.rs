//! When each probe of one backend is due, and how long it may take. It keeps no state.

use crate::assess::{
    BLOCKED_FOR, EOF_TAKES, READ_HANGS_FOR, counts_against_one, eofs_to_be_frozen, frozen_after,
};
use crate::backend::{Backend, BehindFence};
use crate::event::ProbeCredentials;
use crate::evictions::{needs_witness, witness_mark};
use crate::observations::{Delivery, LATE};
use crate::probe::Probe;
use crate::rules::WitnessRule;
use crate::schedule::Schedule;
use crate::settings::Timings;
use crate::time::{Time, ms, secs};
use crate::verdict::{Evidence, Verdict};
use crate::witness::{ROOM_LASTS, read_counts_from, witnesses};
use std::time::Duration;

/// While a verdict or a witness is awaited, whatever the configured interval.
const WATCHFUL: Duration = secs(1);
/// While a read hangs, and etcd is yet to be told from a queue. PINGs come twice as often.
const BESIDE_A_READ: Duration = ms(500);
/// An idle watch then leaves an apiserver without etcd in about 4.5 s: 2.5 s of stale passes, half
/// of this, and half a second of reads.
const BESIDE_PINGS: Duration = ms(3400);
/// The same for the 9 s promised to pods, whose read must hang for 3.25 s.
const BESIDE_PINGS_FOR_PODS: Duration = ms(2700);
/// Often enough to catch a flap, without the whole fleet leaning on an apiserver that just started.
const ON_PROBATION: Duration = ms(2500);
const WHILE_DRAINING: Duration = ms(2500);
const BAD: Duration = secs(9);
const IDLE: Duration = secs(15);
/// A firewall may limit the rate of SYNs, and the clients' own must not be crowded out.
const AFTER_A_LOST_SYN: Duration = secs(600);
const BETWEEN_EOF_PROBES: Duration = secs(10);
/// The EOF probes that a frozen verdict needs are spread over this time.
const EOF_SERIES: Duration = ms(1100);
/// Half as many follow in this time, just before the fence would reset pods. A process that has
/// woken by then is heard, even if its answer to the PING is lost.
const LAST_EOF_SERIES: Duration = ms(320);
/// Only a new handshake shows a certificate that has been replaced, or has expired.
const RENEW_IN_USE: Duration = secs(90);
const RENEW_IDLE: Duration = secs(300);
const LONGEST_HANDSHAKE_BACKOFF: Duration = secs(8);
/// Witnesses are asked early too, so that one which shares the stall gets it on its record.
const FIRST_WITNESS_READ: Duration = ms(500);

/// An apiserver without etcd takes 4 s to say so.
const TIMEOUT: Duration = secs(6);
const MOST_DOUBLINGS: u32 = 3;
/// A PING that waits is what shows a process to be frozen still, when its accept queue has filled.
const PING_TIMEOUT: Duration = secs(300);
/// Half a second more than a lost SYN costs.
const EOF_TIMEOUT: Duration = ms(1500);

pub(crate) fn timeout(probe: Probe, backend: &Backend<'_>) -> Duration {
    let seen = backend.seen;
    let base = match probe {
        // A load balancer gets no EOF probes, so only this replaces a kept connection that is stuck.
        Probe::Ping if !backend.member.is_balancer() => PING_TIMEOUT,
        // Each timeout can cost the backend a new TLS handshake, and a fleet's worth of those every
        // 6 s would keep an overloaded apiserver overloaded.
        Probe::Ping | Probe::Readyz => {
            TIMEOUT * (1 << seen.readyz.late_in_a_row.min(MOST_DOUBLINGS))
        }
        Probe::Read | Probe::Reread | Probe::Handshake => TIMEOUT,
        Probe::Eof => EOF_TIMEOUT,
        Probe::RoutineSyn => return seen.round_trip.ack_overdue(),
    };
    base + seen.round_trip.new_connection() + seen.loss_allowance()
}

/// Works out when each probe of one backend is due.
pub(crate) struct Planner<'a> {
    pub(crate) backend: &'a Backend<'a>,
    pub(crate) all: &'a [Backend<'a>],
    pub(crate) schedule: &'a Schedule,
    pub(crate) credentials: &'a ProbeCredentials,
    pub(crate) timings: &'a Timings,
    pub(crate) now: Time,
}

impl Planner<'_> {
    /// In the order of sending. The PING follows a read, so that its answer proves the read's
    /// delivery. It comes before `/readyz`, so that no large packet is ahead of it.
    pub(crate) fn next_probes(&self) -> [(Probe, Option<Time>); 6] {
        let read = self.read();
        let mut readyz = self.readyz();
        let mut ping = self.ping();
        let is_due = |due: Option<Time>| due.is_some_and(|at| at <= self.now);
        // The two go together where they can, since that wakes the apiserver only once.
        if is_due(ping) && readyz.is_some_and(|at| self.may_come_early(at)) {
            readyz = Some(self.now);
        }
        if self.can_send_ping() && (is_due(read) || is_due(readyz)) {
            ping = Some(self.now);
        }
        let reads = &self.backend.seen.reads;
        let kind_of_read = if reads.hang.is_some() && reads.in_flight.is_some() {
            Probe::Reread
        } else {
            Probe::Read
        };
        [
            (kind_of_read, read),
            (Probe::Ping, ping),
            (Probe::Readyz, readyz),
            (Probe::Handshake, self.handshake()),
            (Probe::Eof, self.eof()),
            (
                Probe::RoutineSyn,
                self.routine_syn().filter(|_| !is_due(ping)),
            ),
        ]
    }

    /// When to test the path for loss, ahead of a verdict that loss could mimic.
    pub(crate) fn loss_test(&self) -> Option<Time> {
        let seen = self.backend.seen;
        let (since, wait) = match (seen.process.blocked_since, seen.request_silence()) {
            (Some(since), _) => (since, BLOCKED_FOR),
            (None, Some(silence)) if silence.last_seen.is_some() && !seen.is_overloaded() => {
                (silence.arrived, self.timings.frozen_after_request())
            }
            _ => return None,
        };
        if seen.loss.is_ruled_out(since) || seen.loss.is_lossy() {
            return None;
        }
        Some((since + wait.saturating_sub(ms(500))).max(seen.loss.next_test()))
    }

    fn after(&self, last: Option<Time>, interval: Duration) -> Time {
        let early_by = self.schedule.jitter;
        last.map_or(Time::default(), |last| {
            last + interval.mul_f64(1.0 - early_by)
        })
    }

    fn is_in_use(&self) -> bool {
        self.backend.has_clients() || self.backend.member.preferred
    }

    /// When the backend's stall will have lasted long enough for the fence.
    fn pods_due(&self) -> Option<Time> {
        let stall = self.backend.assessment.stall?;
        let due = stall.since + self.timings.fence_after;
        self.backend.has_pods().then_some(due)
    }

    fn none_usable(&self) -> bool {
        !self.all.iter().any(Backend::is_usable)
    }

    /// When a read began to hang, if it has yet to lead to a verdict.
    fn unexplained_hang(&self) -> Option<Time> {
        let hang = self.backend.seen.reads.hang?;
        let assessment = &self.backend.assessment;
        let is_explained =
            assessment.verdict == Verdict::QueueFull || assessment.evidence == Evidence::ReadHangs;
        (!is_explained && !self.backend.seen.is_overloaded()).then_some(hang.sent)
    }

    fn can_send_ping(&self) -> bool {
        self.backend.seen.can_ping() && self.backend.seen.process.ping_in_flight.is_none()
    }

    fn ping(&self) -> Option<Time> {
        if !self.can_send_ping() {
            return None;
        }
        let seen = self.backend.seen;
        let last = seen.process.last_ping_sent;
        let interval = self.timings.ping_interval();
        let read_needs_proof =
            (seen.reads.hang).is_some_and(|hang| hang.delivery == Delivery::Unknown);
        if self.schedule.is_requested(Probe::Ping) || read_needs_proof {
            return Some(self.now);
        }
        // It takes a PING that is sent at that moment to prove a hang long enough.
        let or_at = |regular: Time, moment: Option<Time>| match moment {
            Some(moment) if Some(moment) > last => regular.min(moment),
            _ => regular,
        };
        if self.unexplained_hang().is_some() {
            let regular = self.after(last, interval.min(BESIDE_A_READ / 2));
            let proven_from = seen.reads.hang.and_then(|hang| hang.proven_from());
            let verdict_due = proven_from.map(|from| from + READ_HANGS_FOR);
            return Some(or_at(regular, verdict_due));
        }
        if seen.readyz_awaited().is_some() || seen.reads.awaited().is_some() {
            let regular = self.after(last, interval.min(BESIDE_A_READ));
            let held_at = match seen.readyz.in_flight.map(|request| request.delivery) {
                Some(Delivery::By(delivered)) => Some(delivered + LATE),
                _ => None,
            };
            return Some(or_at(or_at(regular, held_at), self.pods_due()));
        }
        self.is_in_use().then(|| self.routine_ping())
    }

    fn routine_ping(&self) -> Time {
        let (backend, seen) = (self.backend, self.backend.seen);
        let interval = if backend.has_relayed_clients || backend.member.preferred {
            self.timings.ping_interval()
        } else {
            self.timings.ping_interval_for_pods()
        };
        let regular = self.after(seen.process.last_ping_sent, interval);
        // A byte that a client gets says as much as the answer to a PING, and costs nothing. But
        // only PINGs measure the path's loss, so they go on once there has been any.
        match seen.process.last_client_byte {
            Some(byte) if !seen.loss.has_lost_any() && seen.trouble_since.is_none() => {
                regular.max(byte + interval / 2)
            }
            _ => regular,
        }
    }

    /// Halfway between two PINGs, which halves the time to find that an idle client's master is gone.
    fn routine_syn(&self) -> Option<Time> {
        let (backend, seen) = (self.backend, self.backend.seen);
        let last_ping = seen.process.last_ping_sent?;
        let half = self.timings.ping_interval() / 2;
        let is_all_well = backend.works() && seen.trouble_since.is_none() && self.can_send_ping();
        let has_asked = seen.kernel.last_routine_syn_sent >= Some(last_ping)
            || seen.process.last_client_byte >= Some(last_ping);
        // On a long link, or at a short interval, the next PING is sent before the SYN could be
        // missed.
        let is_of_use = backend.has_relayed_clients
            && !backend.member.is_balancer()
            && seen.round_trip.ack_overdue() <= half;
        if !is_all_well || has_asked || !is_of_use {
            return None;
        }
        let rested = (seen.kernel.last_routine_syn_lost).map(|lost| lost + AFTER_A_LOST_SYN);
        Some(
            self.after(Some(last_ping), half)
                .max(rested.unwrap_or_default()),
        )
    }

    /// Whether a routine `/readyz` may go with the PING that is due now.
    fn may_come_early(&self, due: Time) -> bool {
        due <= self.now + ms(500)
            && self.is_in_use()
            && self.backend.probation_ends.is_none()
            && self.readyz_interval() >= BESIDE_PINGS_FOR_PODS
    }

    /// The moments from which a `/readyz` counts for or against an eviction.
    fn witness_marks(&self) -> impl Iterator<Item = Time> {
        // One that is known to be bad cannot be a witness, so another's trouble does not press it.
        let takes_part = self.backend.works() || needs_witness(self.backend);
        let suspects = if takes_part { self.all } else { &[] };
        suspects
            .iter()
            .filter_map(|suspect| witness_mark(suspect, self.now))
    }

    /// When the backend began to give a status that may be its fault alone.
    fn denied_since(&self, backend: &Backend<'_>) -> Option<Time> {
        let run = backend.seen.readyz.status?;
        let counts =
            !backend.member.is_balancer() && counts_against_one(run.status, self.credentials);
        counts.then_some(run.first)
    }

    fn readyz_interval(&self) -> Duration {
        let (backend, seen) = (self.backend, self.backend.seen);
        let has_failed_once = backend.works() && seen.trouble_since.is_some();
        let is_ready = |other: &Backend<'_>| other.assessment.verdict == Verdict::Ready;
        let is_newly_denied = |since| seen.readyz.last_sent < Some(since + secs(2));
        let may_be_denied_alone = backend.works()
            && self.denied_since(backend).is_some_and(is_newly_denied)
            && self.all.iter().any(is_ready);
        let awaits_verdict = self.none_usable()
            || has_failed_once
            || may_be_denied_alone
            || self.witness_marks().next().is_some();
        let is_rejected = backend.behind_fence == Some(BehindFence::Rejected);
        // A probe that finds no connection costs the master nothing.
        let awaits_return = is_rejected && seen.protocol.is_none();
        if awaits_return || (awaits_verdict && !seen.is_overloaded()) {
            WATCHFUL.min(self.timings.request_interval())
        } else if is_rejected || (backend.has_pods() && seen.can_ping()) {
            BESIDE_PINGS_FOR_PODS.max(self.timings.request_interval())
        } else if self.is_in_use() && seen.can_ping() {
            BESIDE_PINGS.max(self.timings.request_interval())
        } else if self.is_in_use() {
            self.timings.request_interval()
        } else if !backend.serves_open_connections() {
            BAD
        } else if backend.probation_ends.is_some() {
            ON_PROBATION
        } else {
            IDLE
        }
    }

    fn readyz(&self) -> Option<Time> {
        let (backend, seen) = (self.backend, self.backend.seen);
        // Behind a PING that is overdue, a request can only wait too.
        if seen.readyz_awaited().is_some() || seen.is_ping_overdue(self.now) {
            return None;
        }
        // Under overload every answer is late and calls for another probe, which would keep it so.
        let is_wanted = seen.readyz.is_outdated || self.schedule.is_requested(Probe::Readyz);
        let Some(sent) = seen.readyz.last_sent else {
            return Some(self.now);
        };
        if is_wanted && !seen.is_overloaded() {
            return Some(self.now);
        }

        // A decision waits on a probe that is sent at one of these moments.
        let mut moments = Vec::from_iter(self.witness_marks());
        if backend.works() {
            moments.extend(backend.probation_ends);
        }
        if backend.assessment.verdict == Verdict::Ready {
            moments.extend(self.all.iter().filter_map(|other| self.denied_since(other)));
        }
        // Its answer shows that only new connections stall.
        if let Some(handshake) = seen.new_connections.handshake {
            moments.push(handshake.sent + seen.handshake_stalls_after() / 2);
        }
        if let Some(since) = self.unexplained_hang() {
            moments.push((since + BESIDE_A_READ / 2).max(sent + BESIDE_A_READ));
        }
        let regular = self.after(Some(sent), self.readyz_interval());
        let due = moments
            .into_iter()
            .filter(|&at| at > sent)
            .fold(regular, Time::min);

        // A backend that is slow time after time is left in peace for a while.
        let mut rested = Time::default();
        if backend.assessment.verdict == Verdict::Slow
            && let Some(last) = seen.readyz.last_trouble
        {
            rested = last + LATE * seen.readyz.late_in_a_row.saturating_sub(1).min(5);
        }
        Some(due.max(rested))
    }

    fn read(&self) -> Option<Time> {
        let seen = self.backend.seen;
        if !seen.can_read(self.now) || seen.is_ping_overdue(self.now) {
            return None;
        }
        if seen.reads.hang.is_some() {
            return self.read_again();
        }
        // A read settles in 1.5 s what `/readyz` has left open.
        let is_news = seen.reads.last_sent < seen.readyz.last_sent;
        // An overload is forgotten only with prompt passes, and pods are freed only on a read.
        let may_be_asked =
            !seen.is_overloaded() || (self.backend.has_pods() && seen.readyz_blames_etcd());
        let points_to_etcd = is_news && seen.points_to_etcd() && may_be_asked;
        if self.schedule.is_requested(Probe::Read) || seen.reads.is_outdated || points_to_etcd {
            return Some(self.now);
        }
        // One with a mark on its record cannot be a witness, so it is spared the reads.
        if !self.backend.is_trusted(self.now) {
            return None;
        }
        let suspects = self.all.iter().filter(|other| needs_witness(other));
        suspects
            .filter_map(|suspect| self.read_as_witness(suspect))
            .min()
    }

    fn read_again(&self) -> Option<Time> {
        let (backend, reads) = (self.backend, &self.backend.seen.reads);
        if backend.seen.points_to_etcd() && needs_witness(backend) {
            let served = witnesses(WitnessRule::ServesReads, backend, self.all, self.now)
                .filter_map(|witness| Some(witness.seen.reads.last_served?.answered));
            // It must fail a read that is sent after a witness has served one.
            if served.min() > reads.last_sent {
                return Some(self.now);
            }
        }
        if reads.in_flight.is_some() {
            return None;
        }
        let pause = match backend.assessment.verdict {
            // A drain must end soon after the queue has room again.
            Verdict::QueueFull if backend.has_relayed_clients => WHILE_DRAINING,
            Verdict::QueueFull => BAD,
            _ => WATCHFUL,
        };
        Some(reads.last_sent? + pause)
    }

    fn read_as_witness(&self, suspect: &Backend<'_>) -> Option<Time> {
        let reads = &self.backend.seen.reads;
        let first = suspect.seen.reads.hang?.began() + FIRST_WITNESS_READ;
        let mut marks = [first, read_counts_from(suspect)?].into_iter();
        if let Some(mark) = marks.find(|&mark| reads.last_sent < Some(mark)) {
            return Some(mark);
        }
        let pause = match suspect.assessment.verdict {
            Verdict::QueueFull => ROOM_LASTS / 2,
            // The suspect must have time to fail a read in between.
            _ => WATCHFUL + suspect.seen.round_trip.exchange(),
        };
        let last_served = reads.last_served.map(|read| read.answered);
        Some(reads.last_sent.max(last_served)? + pause)
    }

    fn handshake(&self) -> Option<Time> {
        let (backend, seen) = (self.backend, self.backend.seen);
        let connections = &seen.new_connections;
        // With no kept connection, `/readyz` opens one itself.
        if connections.handshake.is_some() || seen.protocol.is_none() {
            return None;
        }
        if connections.is_outdated {
            return Some(self.now);
        }
        let last = connections.last_tried;
        let retry = |since: Time| {
            let longest = if self.none_usable() {
                WATCHFUL * 2
            } else {
                LONGEST_HANDSHAKE_BACKOFF
            };
            last + (last - since).clamp(WATCHFUL, longest)
        };
        // If it passes, it replaces the kept connection. If not, large packets may be lost.
        if let Some(since) = seen.process.blocked_since {
            return Some(retry(since));
        }
        // Any other is avoided already, and may be too busy for more handshakes.
        let is_denied = matches!(backend.assessment.evidence, Evidence::AloneIn(_));
        if !backend.serves_open_connections() && !is_denied {
            return None;
        }
        if backend.fails_new_connections() {
            return Some(retry(backend.assessment.since));
        }
        if self.schedule.is_requested(Probe::Handshake) {
            return Some(self.schedule.next_requested_handshake());
        }
        let interval = if self.is_in_use() {
            RENEW_IN_USE
        } else {
            RENEW_IDLE
        };
        Some(last + interval.mul_f64(1.0 - self.schedule.renewal_jitter))
    }

    fn eof(&self) -> Option<Time> {
        let (backend, seen) = (self.backend, self.backend.seen);
        let last = seen.process.last_eof_sent.unwrap_or_default();
        let mut due = Vec::new();
        if backend.has_clients() && backend.is_usable() && !seen.is_overloaded() {
            // A new connection of our own has shown as much as an EOF probe would.
            due.push(last.max(seen.new_connections.last_tried) + BETWEEN_EOF_PROBES);
        }
        if let Some(silence) = seen.process.silence
            && seen.awaits_answer_since().is_some()
            && !backend.member.is_balancer()
        {
            due.extend(self.eof_in_silence(silence.sent, last));
        }
        due.into_iter().min()
    }

    /// Whether the process runs, and only the kept connection is stuck. `sent` is when the silence
    /// began, and `last` when the last EOF probe was sent.
    fn eof_in_silence(&self, sent: Time, last: Time) -> Option<Time> {
        let seen = self.backend.seen;
        // A fleet's EOF probes would keep a backlog going, so they wait unless a cut could follow.
        let has_somewhere_better = self
            .all
            .iter()
            .any(|other| other.address() != self.backend.address() && other.is_trusted(self.now));
        if seen.answers_late(self.now) && !(needs_witness(self.backend) && has_somewhere_better) {
            return None;
        }
        let needed = eofs_to_be_frozen(seen);
        if seen.process.eofs_unanswered >= needed {
            if let Some(end) = self.pods_due().map(|due| due.before(EOF_TAKES))
                && last < end
            {
                let gap = LAST_EOF_SERIES / (needed / 2);
                return Some((end.before(LAST_EOF_SERIES).max(last) + gap).min(end));
            }
            return Some(last + BETWEEN_EOF_PROBES / 2);
        }
        let regular = (sent + seen.exchange_late_after()).max(last + WATCHFUL);
        let Some(quiet_since) = seen.process_quiet_since() else {
            return Some(regular);
        };
        // Those that a frozen verdict needs end just before it is due.
        let first = (quiet_since + frozen_after(seen, self.timings)).before(EOF_SERIES + ms(150));
        Some(first.max(last + EOF_SERIES / needed).min(regular))
    }
}
