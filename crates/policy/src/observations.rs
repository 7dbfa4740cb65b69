//! What has been seen of one backend. It holds no verdict, and only `recorder` writes it.

use std::net::SocketAddr;
use std::time::Duration;

use crate::failure::ConnectFailure;
use crate::gauges::{Protocol, ServingCertificate};
use crate::loss::Loss;
use crate::probe::Outcome;
use crate::round_trip::RoundTrip;
use crate::time::{Time, ms, secs};
use crate::verdict::Verdict;

/// What the backend itself may take over an answer. The path's share comes on top.
pub(crate) const LATE: Duration = secs(1);
/// In a large fleet, `/readyz` can hide the loss of etcd for 3 s.
pub(crate) const READ_QUEUED_FOR: Duration = ms(3500);
/// On a lossy path, the time for five retransmissions comes on top too.
const LOSS_ALLOWANCE: Duration = ms(6200);
/// Longer than one lost SYN takes to be sent again.
const HANDSHAKE_STALLS: Duration = ms(1500);
/// An etcd stall reaches the apiservers seconds apart, and leaves them so.
const CLEAN_RECORD: Duration = secs(15);
const LATENESS_REMEMBERED: Duration = secs(20);

#[derive(Debug, Default)]
pub(crate) struct Observations {
    pub(crate) round_trip: RoundTrip,
    pub(crate) loss: Loss,
    /// What the kept connection speaks, while there is one.
    pub(crate) protocol: Option<Protocol>,
    pub(crate) certificate: Option<ServingCertificate>,

    pub(crate) kernel: Kernel,
    pub(crate) process: SignsOfLife,
    pub(crate) readyz: Readyz,
    pub(crate) reads: Reads,
    pub(crate) new_connections: NewConnections,

    /// When the first late or failed probe of the present trouble was sent. It takes a prompt
    /// answer from `/readyz` to end the trouble.
    pub(crate) trouble_since: Option<Time>,
    /// The last moment at which a probe was seen late or failed.
    pub(crate) last_trouble: Option<Time>,
    /// The same for the probes that no queue of this node's can hold up.
    pub(crate) last_unqueued_trouble: Option<Time>,
    /// What the binary before this one found, and when this one took over. It is dropped with the
    /// first answer to `/readyz`.
    pub(crate) inherited: Option<(Verdict, Time)>,
}

/// A probe that was answered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exchange {
    pub(crate) sent: Time,
    pub(crate) answered: Time,
}

/// What SYN probes show.
#[derive(Debug, Default)]
pub(crate) struct Kernel {
    /// A burst that nothing answered, if the kernel has not been heard from since.
    pub(crate) outage: Option<Outage>,
    /// The last moment at which there was an outage.
    pub(crate) last_outage: Option<Time>,
    /// When it last answered a probe of any kind.
    pub(crate) last_answer: Option<Time>,
    /// Whether a SYN probe has been sent since the kernel was last heard from.
    pub(crate) awaits_syn_ack: bool,
    pub(crate) last_syn_sent: Option<Time>,
    pub(crate) last_routine_syn_sent: Option<Time>,
    pub(crate) last_routine_syn_lost: Option<Time>,
    /// When the first SYN probe was sent since one last got through.
    pub(crate) syns_unanswered_since: Option<Time>,
    /// When it last acknowledged an open connection during a burst that it did not answer.
    pub(crate) last_answer_without_syns: Option<Time>,
    /// When it last served a flow that goes past the relay, perhaps by another way than probes go.
    pub(crate) last_flow_served: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outage {
    /// The first suspicion.
    pub(crate) since: Time,
    /// Since when it has been silent without a break, while another master was not.
    pub(crate) silent_since: Time,
    /// When the last burst ended.
    pub(crate) confirmed: Time,
    /// Another master that answered throughout that burst.
    pub(crate) witness: Option<SocketAddr>,
    /// Whether this node has a route to no backend of this one's address family.
    pub(crate) lacks_family: bool,
}

/// What PINGs, EOF probes and clients show.
#[derive(Debug, Default)]
pub(crate) struct SignsOfLife {
    pub(crate) ping_in_flight: Option<Time>,
    pub(crate) last_ping_sent: Option<Time>,
    /// The PING, or else the `/readyz`, that waits for any answer from the process.
    pub(crate) silence: Option<Silence>,
    /// When a client last had a byte from it.
    pub(crate) last_client_byte: Option<Time>,
    /// When it last answered a probe that was overdue.
    pub(crate) last_late_answer: Option<Time>,
    pub(crate) last_eof_sent: Option<Time>,
    pub(crate) last_eof_answer: Option<Time>,
    /// EOF probes that have been sent since its last sign of life.
    pub(crate) eofs_unanswered: u32,
    /// When a PING was sent that EOF probes have overtaken, if nothing large has been answered
    /// since. The process runs, so something blocks the kept connection.
    pub(crate) blocked_since: Option<Time>,
}

/// A wait for an answer, which goes on when the probe is sent again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Silence {
    pub(crate) sent: Time,
    /// When the probe reached the backend's kernel, at the earliest. Time before that is the
    /// path's fault.
    pub(crate) arrived: Time,
    /// When a probe was last seen to have been acknowledged, and to be waiting still.
    pub(crate) last_seen: Option<Time>,
}

/// Whether a request has reached the process. HTTP/2 keeps its frames in order, so the answer to a
/// later PING proves it, however many packets are lost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Delivery {
    #[default]
    Unknown,
    PingFollows,
    By(Time),
}

#[derive(Debug, Default)]
pub(crate) struct Readyz {
    pub(crate) in_flight: Option<ReadyzRequest>,
    pub(crate) last_sent: Option<Time>,
    /// Whether something has happened since then that may change its answer.
    pub(crate) is_outdated: bool,
    /// The last one, unless there has been no way to ask since.
    pub(crate) answer: Option<(Exchange, Outcome)>,
    /// When the last one was sent that got a prompt status other than 5xx.
    pub(crate) last_pass: Option<Time>,
    pub(crate) status: Option<StatusRun>,
    /// The wait on a connection that is past its TLS handshake.
    pub(crate) silence: Option<Silence>,
    /// Whether the process has held one for over [`LATE`], with no prompt answer since.
    pub(crate) is_held: bool,
    /// The last moment at which one was seen late or failed.
    pub(crate) last_trouble: Option<Time>,
    /// How many in a row have timed out or passed late.
    pub(crate) late_in_a_row: u32,
    /// How overloaded the backend looks. A late pass adds 2, and a prompt one subtracts 1.
    pub(crate) overload: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadyzRequest {
    pub(crate) sent: Time,
    pub(crate) opens_connection: bool,
    pub(crate) delivery: Delivery,
    /// It is late, and has not reached the backend. The next one need not wait for it.
    pub(crate) is_lost: bool,
}

/// The last status other than 5xx, and when the first and the last request in a row that got it
/// were sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StatusRun {
    pub(crate) status: u16,
    pub(crate) first: Time,
    pub(crate) last: Time,
}

/// Reads that are never cached. They wait in the queue of the node's own clients, and need etcd.
#[derive(Debug, Default)]
pub(crate) struct Reads {
    pub(crate) in_flight: Option<Time>,
    pub(crate) reread_in_flight: Option<Time>,
    pub(crate) last_sent: Option<Time>,
    pub(crate) last_served: Option<Exchange>,
    pub(crate) hang: Option<ReadHang>,
    /// Whether a hang was left unsettled, by an upgrade or the loss of the kept connection.
    pub(crate) is_outdated: bool,
    /// How many in a row have got 403.
    pub(crate) forbidden_in_a_row: u32,
    pub(crate) forbidden_until: Time,
}

/// No read has been served since `sent`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadHang {
    pub(crate) sent: Time,
    /// How long `/readyz` shows the trouble to have lasted before that.
    pub(crate) head_start: Duration,
    pub(crate) delivery: Delivery,
    /// The last moment at which the process is known not to have served one.
    pub(crate) until: Time,
    pub(crate) refusal: Option<ReadRefusal>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReadRefusal {
    TooManyRequests,
    ServerError,
}

#[derive(Debug, Default)]
pub(crate) struct NewConnections {
    /// With when it was first seen.
    pub(crate) failure: Option<(ConnectFailure, Time)>,
    pub(crate) handshake: Option<Handshake>,
    /// When one was last tried, by a handshake probe or by a `/readyz` that needed one.
    pub(crate) last_tried: Time,
    /// When `/readyz` began to try for a connection, if it has not got past TLS since.
    pub(crate) opening_since: Option<Time>,
    /// Whether the last kept connection was ended by the backend, and none has opened since.
    pub(crate) was_closed_by_backend: bool,
    /// Whether the credentials have changed, or been accepted again, since one was last tried.
    pub(crate) is_outdated: bool,
    /// Whether the kept connection has the credentials of before the last change.
    pub(crate) has_old_credentials: bool,
}

/// A handshake probe that is not settled yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handshake {
    pub(crate) sent: Time,
    /// It has ended with no answer, which means nothing until the kept connection has been asked.
    pub(crate) has_ended: bool,
}

impl Observations {
    /// PINGs and reads need HTTP/2.
    pub(crate) fn can_ping(&self) -> bool {
        self.protocol == Some(Protocol::Http2)
    }

    pub(crate) fn can_read(&self, now: Time) -> bool {
        self.can_ping() && now >= self.reads.forbidden_until
    }

    /// A stall that ends makes only one pass late, which is no overload.
    pub(crate) fn is_overloaded(&self) -> bool {
        self.readyz.overload > 2
    }

    /// Whether its silence is more likely a backlog than a freeze.
    pub(crate) fn answers_late(&self, now: Time) -> bool {
        let last = self.process.last_late_answer;
        last.is_some_and(|last| now - last < LATENESS_REMEMBERED)
    }

    pub(crate) fn has_clean_record(&self, now: Time) -> bool {
        self.trouble_since.is_none()
            && self
                .last_trouble
                .is_none_or(|last| now - last >= CLEAN_RECORD)
    }

    /// When the `/readyz` was sent that the next one must wait for.
    pub(crate) fn readyz_awaited(&self) -> Option<Time> {
        let request = self.readyz.in_flight?;
        (!request.is_lost).then_some(request.sent)
    }

    /// When the oldest PING or `/readyz` in flight was sent.
    pub(crate) fn awaits_answer_since(&self) -> Option<Time> {
        let both = [self.process.ping_in_flight, self.readyz_awaited()];
        both.into_iter().flatten().min()
    }

    /// Whether the PING in flight has taken longer than it would on a path with no loss.
    pub(crate) fn is_ping_overdue(&self, now: Time) -> bool {
        let sent = self.process.ping_in_flight;
        sent.is_some_and(|sent| now >= sent + LATE + self.round_trip.exchange())
    }

    /// Since when the process has shown no sign of life, though it has a probe to answer.
    pub(crate) fn process_quiet_since(&self) -> Option<Time> {
        let silence = self.process.silence?;
        silence.last_seen?;
        let signs = [self.process.last_client_byte, self.process.last_eof_answer];
        Some(signs.into_iter().flatten().fold(silence.arrived, Time::max))
    }

    /// The wait for a `/readyz`, where no read can show whether requests hang.
    pub(crate) fn request_silence(&self) -> Option<Silence> {
        let is_forbidden = self.reads.forbidden_in_a_row > 0 && self.reads.hang.is_none();
        if self.can_ping() && !is_forbidden {
            return None;
        }
        self.readyz.silence
    }

    pub(crate) fn readyz_blames_etcd(&self) -> bool {
        matches!(&self.readyz.answer, Some((_, Outcome::Failed(failure))) if failure.blames_etcd())
    }

    /// Whether a read that hangs is etcd's fault. No queue holds `/readyz` up, or gives a 5xx.
    pub(crate) fn points_to_etcd(&self) -> bool {
        let refusal = self.reads.hang.and_then(|hang| hang.refusal);
        self.readyz.is_held
            || self.readyz_blames_etcd()
            || refusal == Some(ReadRefusal::ServerError)
    }

    /// Whether a read that hangs is the fault of Priority and Fairness: it got 429, or `/readyz`
    /// has passed for too long since.
    pub(crate) fn points_to_a_queue(&self) -> bool {
        let Some(hang) = self.reads.hang.filter(|_| !self.points_to_etcd()) else {
            return false;
        };
        let is_outlasted = |from| self.readyz.last_pass >= Some(from + READ_QUEUED_FOR);
        hang.refusal == Some(ReadRefusal::TooManyRequests)
            || hang.proven_from().is_some_and(is_outlasted)
    }

    pub(crate) fn loss_allowance(&self) -> Duration {
        if self.loss.is_lossy() {
            LOSS_ALLOWANCE
        } else {
            Duration::ZERO
        }
    }

    /// For a PING or a read, which never open a connection.
    pub(crate) fn exchange_late_after(&self) -> Duration {
        LATE + self.round_trip.exchange() + self.loss_allowance()
    }

    /// For `/readyz`, which may have to open a connection first.
    pub(crate) fn request_late_after(&self) -> Duration {
        LATE + self.round_trip.new_connection() + self.loss_allowance()
    }

    pub(crate) fn handshake_stalls_after(&self) -> Duration {
        HANDSHAKE_STALLS + self.round_trip.new_connection() + self.loss_allowance()
    }
}

impl Silence {
    pub(crate) fn new(sent: Time) -> Silence {
        Silence {
            sent,
            arrived: sent,
            last_seen: None,
        }
    }
}

impl Reads {
    /// When the oldest that is in flight was sent.
    pub(crate) fn awaited(&self) -> Option<Time> {
        let both = [self.in_flight, self.reread_in_flight];
        both.into_iter().flatten().min()
    }

    pub(crate) fn has_served_since(&self, moment: Time) -> bool {
        self.last_served.is_some_and(|read| read.answered > moment)
    }
}

impl ReadHang {
    pub(crate) fn began(&self) -> Time {
        self.sent.before(self.head_start)
    }

    /// Since when the process is known to have had the read, and the trouble to have lasted.
    pub(crate) fn proven_from(&self) -> Option<Time> {
        match self.delivery {
            Delivery::By(time) => Some(time.before(self.head_start)),
            Delivery::Unknown | Delivery::PingFollows => None,
        }
    }
}
