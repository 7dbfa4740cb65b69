//! Follows a connection's writes until they are acknowledged.
//!
//! `TCP_USER_TIMEOUT` cannot do this work. It knows of no witness, and it kills a live peer that is
//! slow to read.

use std::time::Duration;

use crate::gauges::{Outstanding, SocketState};
use crate::time::{Time, ms, secs};

/// Half the time that makes a suspect, so that a later write is not blamed for an earlier one's
/// age.
pub(crate) const FIRST_LOOK: Duration = ms(125);
/// Longer than nearly every reply of a healthy apiserver takes.
const REPLY_OVERDUE: Duration = ms(350);
const LOOK_AGAIN: Duration = secs(1);
/// After an outage, a flow is left alone if it sends again this soon. That is the promised 5 s,
/// less the time to notice that the path is back.
const RESUMES_WITHIN: Duration = ms(4400);
const DEAD_AFTER: Duration = secs(5);
/// However few the retries were, unless the path is lossy. client-go itself gives a silent
/// connection up after 45 s.
const DEAD_AT_LATEST: Duration = secs(30);
/// A dead flow is cut only with a witness, whose answer may take this long.
const WITNESS_WAIT: Duration = ms(100);

/// Bytes were written, and have not yet been seen acknowledged.
#[derive(Clone, Copy, Debug)]
pub(super) struct WriteWatch {
    began: Time,
    since: Time,
    reported_late: bool,
    pub(super) next_check: Time,
}

/// What is known of the path to a backend, against which a write is judged.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteLimits {
    pub(crate) suspect_after: Duration,
    pub(crate) round_trip: Duration,
    /// The last moment at which the backend was held to be unreachable.
    pub(crate) last_unreachable: Option<Time>,
    /// How many unanswered retransmissions the path's loss does not explain.
    pub(crate) dead_after_retries: u32,
    pub(crate) is_lossy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WriteFinding {
    /// It is too early to say.
    Pending,
    /// All is acknowledged, and the backend spoke last.
    Answered,
    /// All is acknowledged, and no reply has come yet.
    ReplyLate,
    /// None has come since either, and the watch ends.
    ReplyOverdue,
    Unacknowledged {
        since: Time,
    },
    DeadFlow {
        since: Time,
        /// It rests on the count of retries, and so on a fresh measure of the path's loss.
        could_be_loss: bool,
    },
}

impl WriteWatch {
    pub(super) fn start(now: Time) -> WriteWatch {
        WriteWatch {
            began: now,
            since: now,
            reported_late: false,
            next_check: now + FIRST_LOOK,
        }
    }

    pub(super) fn look(
        &mut self,
        socket: SocketState,
        limits: WriteLimits,
        now: Time,
    ) -> WriteFinding {
        match socket.outstanding {
            Outstanding::Nothing if !socket.awaits_reply() => WriteFinding::Answered,
            Outstanding::Nothing => self.await_reply(socket, limits, now),
            // A peer that is slow to read is alive, so none of this time counts against it.
            Outstanding::WindowClosed => {
                self.next_check = now + LOOK_AGAIN;
                self.since = self.next_check;
                WriteFinding::Pending
            }
            Outstanding::Unacknowledged => self.judge_silence(socket, limits, now),
        }
    }

    fn await_reply(&mut self, socket: SocketState, limits: WriteLimits, now: Time) -> WriteFinding {
        // A client with several requests in flight goes on writing, so its last write is no guide.
        let asked = self.began.max(now.before(socket.since_received));
        let overdue_at = asked + REPLY_OVERDUE + limits.round_trip * 2;
        let late_at = now.before(socket.since_sent) + FIRST_LOOK + limits.round_trip;
        self.since = now;
        self.next_check = overdue_at.min(now + FIRST_LOOK);
        if now >= late_at && !self.reported_late {
            self.reported_late = true;
            WriteFinding::ReplyLate
        } else if now >= overdue_at {
            WriteFinding::ReplyOverdue
        } else {
            if now < late_at {
                self.next_check = self.next_check.min(late_at);
            }
            WriteFinding::Pending
        }
    }

    fn judge_silence(
        &mut self,
        socket: SocketState,
        limits: WriteLimits,
        now: Time,
    ) -> WriteFinding {
        let since = self.since.max(now.before(socket.since_ack));
        self.since = since;
        let suspect_at = since + limits.suspect_after;
        let mut dead_at = since + DEAD_AFTER + limits.round_trip * 4;
        let mut could_be_loss = false;
        if let Some(outage_ended) = limits.last_unreachable.filter(|&last| last > since) {
            dead_at = dead_at.max(fair_chance_ends(socket, limits, outage_ended, now));
        } else if limits.is_lossy || now < since + DEAD_AT_LATEST {
            could_be_loss = true;
            if failed_retries(socket, limits) < limits.dead_after_retries {
                dead_at = now + LOOK_AGAIN;
            }
        }
        if now < suspect_at {
            self.next_check = suspect_at;
            WriteFinding::Pending
        } else if now < dead_at {
            self.next_check = dead_at.min(now + LOOK_AGAIN);
            WriteFinding::Unacknowledged { since }
        } else {
            self.next_check = now + WITNESS_WAIT;
            WriteFinding::DeadFlow {
                since,
                could_be_loss,
            }
        }
    }
}

/// The last one counts only when its answer is overdue.
fn failed_retries(socket: SocketState, limits: WriteLimits) -> u32 {
    let is_on_its_way = socket.since_sent < limits.suspect_after;
    socket.retries.saturating_sub(is_on_its_way.into())
}

/// Until when a flow that an outage held up may still resume by itself.
fn fair_chance_ends(
    socket: SocketState,
    limits: WriteLimits,
    outage_ended: Time,
    now: Time,
) -> Time {
    if outage_ended >= now {
        return now + LOOK_AGAIN / 2;
    }
    let last_sent = now.before(socket.since_sent);
    let next_sent = match socket.until_next_try {
        Some(wait) => now + wait,
        None => last_sent + socket.retransmit_timeout,
    };
    let last_chance = if next_sent <= outage_ended + RESUMES_WITHIN {
        next_sent
    } else {
        last_sent
    };
    // The kernel rounds a long timer up, by as much as an eighth.
    let slack = if last_chance > last_sent {
        socket.retransmit_timeout / 8
    } else {
        Duration::ZERO
    };
    last_chance + slack + limits.suspect_after
}
