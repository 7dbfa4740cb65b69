//! Derives a backend's verdict from what has been seen of it. Nothing here is stored.
//!
//! Each layer asks one question, and counts only while those before it find nothing. Missing
//! evidence is not evidence: a layer that cannot be asked finds nothing.

use std::time::Duration;

use crate::event::ProbeCredentials;
use crate::failure::ConnectFailure;
use crate::observations::{Delivery, Observations, READ_QUEUED_FOR, ReadRefusal, Silence};
use crate::probe::Outcome;
use crate::settings::Timings;
use crate::time::{Deadlines, Time, ms, secs};
use crate::verdict::{Evidence, Verdict};

/// Longer than an etcd election, and than the 2 s pause that must cut nothing.
pub(crate) const READ_HANGS_FOR: Duration = ms(2500);
/// A failure that took this long waited for a check to time out, so it is no hiccup.
const SLOW_FAILURE: Duration = secs(2);
/// An apiserver without etcd takes 4 s to say so.
const FAILURE_TAKES: Duration = secs(5);
/// `/readyz` waits for etcd twice, so an etcd that takes 2 s holds it for 4. This much of its wait
/// is no stall.
const SLOW_ETCD_ALLOWANCE: Duration = ms(1500);
/// On a lossy path, a silence may begin with an answer that was sent and lost. This much of it is
/// no stall.
const LOST_ANSWER_ALLOWANCE: Duration = ms(1500);
/// Long enough for a new connection's `/readyz` to be answered even by an apiserver without etcd.
pub(crate) const BLOCKED_FOR: Duration = secs(6);
/// Credentials that expire or are replaced do so on all backends within this time.
const DENIAL_LASTS: Duration = secs(1);
/// A finding ends unless it is seen again within this time. A bad backend is asked every 9 s.
const FINDING_EXPIRES: Duration = secs(15);
/// The same for another backend's 200, which is asked for every 15 s.
const PASS_EXPIRES: Duration = secs(60);
/// The time that a running process takes over an EOF probe, on a busy machine.
pub(crate) const EOF_TAKES: Duration = ms(100);
/// How much of a read's head start counts towards a stall. An etcd that takes 3 s fails `/readyz`
/// too, so the read must get more than that.
const HEAD_START_OF_A_STALL: Duration = ms(250);

#[derive(Clone, Debug)]
pub(crate) struct Assessment {
    pub(crate) verdict: Verdict,
    pub(crate) evidence: Evidence,
    /// When the trouble behind the verdict began.
    pub(crate) since: Time,
    /// When it was last seen.
    pub(crate) last_seen: Time,
    /// `None` if it may be serving pods, however badly.
    pub(crate) stall: Option<Stall>,
}

/// A time in which the backend has served nobody. Any sign of recovery ends it, so that brief
/// troubles never add up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stall {
    pub(crate) since: Time,
    pub(crate) proven_until: Time,
}

impl Assessment {
    fn stalled(self, since: Time, proven_until: Time) -> Assessment {
        let stall = Stall {
            since,
            proven_until,
        };
        Assessment {
            stall: Some(stall),
            ..self
        }
    }
}

/// All that a verdict depends on.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub(crate) own: &'a Observations,
    /// Those of every backend, this one included.
    pub(crate) all: &'a [&'a Observations],
    /// A load balancer answers EOF probes itself, and each request may meet another apiserver.
    pub(crate) is_balancer: bool,
    pub(crate) credentials: &'a ProbeCredentials,
    pub(crate) timings: &'a Timings,
    pub(crate) now: Time,
}

type Layer = fn(Inputs<'_>, &mut Deadlines) -> Option<Assessment>;

const LAYERS: [Layer; 11] = [
    kernel,
    large_packets,
    process,
    requests,
    before_upgrade,
    shutdown,
    storage,
    readiness,
    queue,
    identity,
    new_connections,
];

/// `deadlines` learns when time alone may change the verdict.
pub(crate) fn assess(inputs: Inputs<'_>, deadlines: &mut Deadlines) -> Assessment {
    let fault = LAYERS.iter().find_map(|layer| layer(inputs, deadlines));
    fault.unwrap_or_else(|| without_a_fault(inputs))
}

impl Inputs<'_> {
    /// `began` is for a finding that comes before any probe counts as late.
    fn found(&self, verdict: Verdict, evidence: Evidence, began: Time) -> Assessment {
        Assessment {
            verdict,
            evidence,
            since: self.own.trouble_since.unwrap_or(began),
            last_seen: self.own.last_trouble.unwrap_or(began).max(began),
            stall: None,
        }
    }

    fn frozen(
        &self,
        silence: Silence,
        stalled_since: Time,
        deadlines: &mut Deadlines,
    ) -> Option<Assessment> {
        let last_seen = silence.last_seen?;
        if deadlines.has_come(last_seen + FINDING_EXPIRES) {
            return None;
        }
        let frozen = Assessment {
            last_seen,
            ..self.found(Verdict::Frozen, Evidence::ProcessSilent, silence.sent)
        };
        Some(frozen.stalled(stalled_since, last_seen))
    }

    /// The stall that a read shows, if one hangs.
    fn stall_of_reads(&self) -> Option<Stall> {
        let hang = self.own.reads.hang?;
        let Delivery::By(delivered) = hang.delivery else {
            return None;
        };
        Some(Stall {
            since: delivered.before(hang.head_start.min(HEAD_START_OF_A_STALL)),
            proven_until: hang.until,
        })
    }
}

fn kernel(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let outage = inputs.own.kernel.outage?;
    let (verdict, evidence) = if outage.lacks_family {
        (Verdict::Unroutable, Evidence::NoRoute)
    } else {
        (Verdict::Unreachable, Evidence::KernelSilent)
    };
    let silent = Assessment {
        since: outage.since,
        ..inputs.found(verdict, evidence, outage.since)
    };
    // The relay's clients go the way that probes do, so a pod that is served lifts only the stall.
    let last_served = inputs.own.kernel.last_flow_served.unwrap_or_default();
    Some(silent.stalled(outage.silent_since.max(last_served), outage.confirmed))
}

/// Each `/readyz` is large both ways, so a path that loses large packets blocks the kept
/// connection within seconds. An EOF probe needs only the smallest packets.
fn large_packets(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let own = inputs.own;
    let since = own.process.blocked_since?;
    let small_ones_pass_for = own.process.last_eof_answer? - since;
    if small_ones_pass_for < BLOCKED_FOR + own.round_trip.new_connection() * 2
        || !own.loss.is_ruled_out(since)
    {
        return None;
    }
    let blocked = inputs.found(Verdict::MtuBlackhole, Evidence::LargePacketsLost, since);
    Some(blocked.stalled(since, since + small_ones_pass_for))
}

/// How long the process must show no sign of life to be frozen.
pub(crate) fn frozen_after(own: &Observations, timings: &Timings) -> Duration {
    if own.can_ping() {
        timings.frozen_after_ping() + own.round_trip.exchange()
    } else {
        timings.frozen_after_request() + own.round_trip.new_connection()
    }
}

/// How many EOF probes it must leave unanswered too. At 20% loss each way, 2 in 5 are lost.
pub(crate) fn eofs_to_be_frozen(own: &Observations) -> u32 {
    if own.loss.has_lost_any() { 16 } else { 8 }
}

/// A reply that is lost on one connection says nothing of the process. So it must be silent towards
/// every client, and towards many new connections.
fn process(inputs: Inputs<'_>, deadlines: &mut Deadlines) -> Option<Assessment> {
    let own = inputs.own;
    let quiet_since = own.process_quiet_since()?;
    let mut frozen_at = quiet_since + frozen_after(own, inputs.timings);
    // EOF probes that cannot connect are no guard against loss.
    if own.new_connections.failure.is_some() {
        frozen_at = frozen_at + own.loss_allowance() * 4;
    }
    if !deadlines.has_come(frozen_at) {
        return None;
    }
    if !inputs.is_balancer {
        let needed = eofs_to_be_frozen(own);
        let last_is_overdue = own.process.last_eof_sent? + EOF_TAKES + own.round_trip.exchange();
        let overdue = own.process.eofs_unanswered + u32::from(deadlines.has_come(last_is_overdue));
        if overdue <= needed {
            return None;
        }
    }
    let mut stalled_since = quiet_since;
    if own.loss.is_lossy() {
        stalled_since = stalled_since + LOST_ANSWER_ALLOWANCE;
    }
    inputs.frozen(own.process.silence?, stalled_since, deadlines)
}

/// The process accepts connections, and serves no request.
fn requests(inputs: Inputs<'_>, deadlines: &mut Deadlines) -> Option<Assessment> {
    let own = inputs.own;
    let silence = own.request_silence()?;
    let mut wait = inputs.timings.frozen_after_request() + own.round_trip.new_connection();
    if matches!(own.readyz.answer, Some((_, Outcome::Failed(_)))) {
        wait = wait.max(FAILURE_TAKES);
    }
    let last_client_byte = own.process.last_client_byte.unwrap_or_default();
    let quiet_since = last_client_byte.max(silence.arrived);
    if !deadlines.has_come(quiet_since + wait) || !own.loss.is_ruled_out(silence.arrived) {
        return None;
    }
    inputs.frozen(silence, quiet_since + SLOW_ETCD_ALLOWANCE, deadlines)
}

fn before_upgrade(inputs: Inputs<'_>, deadlines: &mut Deadlines) -> Option<Assessment> {
    let (verdict, at) = inputs.own.inherited?;
    if matches!(verdict, Verdict::Ready | Verdict::Slow) || deadlines.has_come(at + FINDING_EXPIRES)
    {
        return None;
    }
    // It was seen at the upgrade and not since, whatever else is late now.
    Some(Assessment {
        verdict,
        evidence: Evidence::BeforeUpgrade,
        since: at,
        last_seen: at,
        stall: None,
    })
}

fn shutdown(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let own = inputs.own;
    if let Some((exchange, Outcome::ShuttingDown)) = &own.readyz.answer {
        let evidence = Evidence::ShutdownCheck;
        return Some(inputs.found(Verdict::ShuttingDown, evidence, exchange.sent));
    }
    // A refusal alone says nothing of the connections that are open. A shutdown ends them too, and
    // serves no `/readyz` once it has stopped listening.
    let Some((ConnectFailure::Refused, since)) = own.new_connections.failure else {
        return None;
    };
    if !own.new_connections.was_closed_by_backend || own.readyz.last_pass >= Some(since) {
        return None;
    }
    let evidence = Evidence::NewConnections(ConnectFailure::Refused);
    Some(inputs.found(Verdict::ShuttingDown, evidence, since))
}

fn storage(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let hang = inputs.own.reads.hang?;
    if hang.until - hang.proven_from()? < READ_HANGS_FOR || !inputs.own.points_to_etcd() {
        return None;
    }
    Some(Assessment {
        stall: inputs.stall_of_reads(),
        ..inputs.found(Verdict::NotReady, Evidence::ReadHangs, hang.sent)
    })
}

fn readiness(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let Some((exchange, Outcome::Failed(failure))) = &inputs.own.readyz.answer else {
        return None;
    };
    if is_hiccup(inputs.own) {
        return None;
    }
    let evidence = Evidence::Failed(failure.clone());
    let failing = inputs.found(Verdict::NotReady, evidence, exchange.sent);
    // A slow etcd fails `/readyz` too, so that counts as a stall only where no read can be made.
    if inputs.own.can_ping() && inputs.own.reads.forbidden_in_a_row == 0 {
        let stall = inputs.stall_of_reads();
        return Some(Assessment { stall, ..failing });
    }
    let since = failing.since;
    Some(failing.stalled(since, exchange.sent))
}

/// Whether the only trouble is one quick failure of `/readyz`. It takes a second one to change the
/// verdict.
fn is_hiccup(own: &Observations) -> bool {
    let Some((exchange, Outcome::Failed(_))) = &own.readyz.answer else {
        return false;
    };
    own.readyz.last_pass.is_some()
        && own.trouble_since == Some(exchange.sent)
        && own.last_trouble == Some(exchange.answered)
        && exchange.answered - exchange.sent < SLOW_FAILURE
}

/// Priority and Fairness holds reads up, or turns them away, and lets `/readyz` pass.
fn queue(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let own = inputs.own;
    let hang = own.reads.hang?;
    let readyz_is_well_from = own.readyz.last_trouble.unwrap_or_default();
    let certain_at = hang.proven_from()?.max(readyz_is_well_from) + READ_QUEUED_FOR;
    if hang.until < certain_at || own.readyz.last_pass < Some(certain_at) {
        return None;
    }
    let evidence = match hang.refusal {
        Some(ReadRefusal::TooManyRequests) => Evidence::ReadThrottled,
        Some(ReadRefusal::ServerError) | None => Evidence::ReadQueued,
    };
    Some(inputs.found(Verdict::QueueFull, evidence, hang.sent))
}

/// Whether `status` from one backend, while another gives 200, is that backend's fault.
pub(crate) fn counts_against_one(status: u16, credentials: &ProbeCredentials) -> bool {
    // Whether anonymous access is on says nothing of how clients with credentials fare.
    status != 200 && !(credentials.anonymous && matches!(status, 401 | 403))
}

/// A status from every backend is about our probes. From one alone, it is about that one.
fn identity(inputs: Inputs<'_>, _: &mut Deadlines) -> Option<Assessment> {
    let Some((_, Outcome::Denied(_))) = inputs.own.readyz.answer else {
        return None;
    };
    let run = inputs.own.readyz.status?;
    if inputs.is_balancer
        || !counts_against_one(run.status, inputs.credentials)
        || run.last - run.first < DENIAL_LASTS
    {
        return None;
    }
    let counts_from = run.first.max(inputs.now.before(PASS_EXPIRES));
    let mut statuses = inputs.all.iter().filter_map(|other| other.readyz.status);
    if !statuses.any(|other| other.status == 200 && other.last >= counts_from) {
        return None;
    }
    let verdict = match run.status {
        401 | 403 => Verdict::RejectsNode,
        _ => Verdict::OddAnswer,
    };
    Some(Assessment {
        verdict,
        evidence: Evidence::AloneIn(run.status),
        since: run.first,
        last_seen: run.last,
        stall: None,
    })
}

fn new_connections(inputs: Inputs<'_>, deadlines: &mut Deadlines) -> Option<Assessment> {
    let own = inputs.own;
    let (mut failure, since) = (own.new_connections.failure.clone())
        .or_else(|| opening_stalls(own, deadlines))
        .or_else(|| lacks_kubelet_name(inputs))?;
    if failure == ConnectFailure::HandshakeStalls && drops_syns(own, deadlines) {
        failure = ConnectFailure::SynsUnanswered;
    }
    let verdict = match failure {
        ConnectFailure::Certificate(_) | ConnectFailure::LacksName(_) => Verdict::Foreign,
        ConnectFailure::Refused
        | ConnectFailure::SynsUnanswered
        | ConnectFailure::HandshakeStalls
        | ConnectFailure::HandshakeBroken => Verdict::NotAccepting,
    };
    Some(Assessment {
        since,
        ..inputs.found(verdict, Evidence::NewConnections(failure), since)
    })
}

fn drops_syns(own: &Observations, deadlines: &mut Deadlines) -> bool {
    let since = own.kernel.syns_unanswered_since;
    since.is_some_and(|since| deadlines.has_come(since + own.round_trip.ack_overdue()))
}

/// There is no kept connection and no way to get one, yet something else shows the backend alive.
fn opening_stalls(own: &Observations, deadlines: &mut Deadlines) -> Option<(ConnectFailure, Time)> {
    let since = own.new_connections.opening_since?;
    let signs = [
        own.kernel.last_answer_without_syns,
        own.process.last_eof_answer,
        own.process.last_client_byte,
    ];
    let is_alive = signs.into_iter().any(|sign| sign > Some(since));
    let has_stalled = deadlines.has_come(since + own.handshake_stalls_after());
    (is_alive && has_stalled).then_some((ConnectFailure::HandshakeStalls, since))
}

/// If no master's certificate has the name, the kubelet's kubeconfig is what is wrong.
fn lacks_kubelet_name(inputs: Inputs<'_>) -> Option<(ConnectFailure, Time)> {
    if inputs.own.certificate?.has_kubelet_name {
        return None;
    }
    let name = inputs.credentials.kubelet_name.clone()?;
    let mut certificates = inputs.all.iter().filter_map(|other| other.certificate);
    let another_has_it = certificates.any(|other| other.has_kubelet_name);
    // No probe has failed, so there is no time to go by.
    another_has_it.then_some((ConnectFailure::LacksName(name), Time::default()))
}

fn without_a_fault(inputs: Inputs<'_>) -> Assessment {
    let own = inputs.own;
    let inherited = own.inherited.map(|(verdict, _)| verdict);
    let is_troubled = own.trouble_since.is_some() && !is_hiccup(own);
    // An outage is trouble too, and says nothing of the process that answers after it.
    let is_just_back = own.readyz.answer.is_none() && own.last_trouble <= own.kernel.last_outage;
    let status = match &own.readyz.answer {
        Some((_, Outcome::Denied(status))) => *status,
        Some((_, Outcome::Failed(_))) => own.readyz.status.map_or(200, |run| run.status),
        _ => 200,
    };
    let (verdict, evidence) = if is_troubled && own.last_unqueued_trouble < own.trouble_since {
        (Verdict::Slow, Evidence::ReadLate)
    } else if is_troubled && !is_just_back || inherited == Some(Verdict::Slow) {
        (Verdict::Slow, Evidence::ProbeLate)
    } else if own.readyz.answer.is_none() && inherited != Some(Verdict::Ready) {
        (Verdict::Unknown, Evidence::NotProbedYet)
    } else if status == 200 {
        (Verdict::Ready, Evidence::Passes)
    } else {
        (Verdict::Unknown, Evidence::Denied(status))
    };
    inputs.found(verdict, evidence, inputs.now)
}
