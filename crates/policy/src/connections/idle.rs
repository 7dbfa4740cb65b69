//! Follows an idle connection's keepalives. Where the path loses nothing, that finds a dead flow in
//! half the time that the kernel takes.

use std::time::Duration;

use super::writes::{WriteFinding, WriteLimits};
use crate::gauges::{Outstanding, SocketState};
use crate::settings::Keepalive;
use crate::time::{Time, ms, secs};

/// Between the fourth keepalive and the fifth. A flow that is well is looked at only this often.
const SILENT_FOR: Duration = ms(4500);
const WHILE_SILENT: Duration = ms(50);
const LOOK_AGAIN: Duration = secs(1);
/// For the loss test and for a witness.
const VERDICT_TAKES: Duration = ms(100);

#[derive(Clone, Copy, Debug)]
pub(super) struct IdleWatch {
    pub(super) next_check: Time,
    /// How many keepalives had gone unanswered when the silence was first seen. Zero if it has not been.
    missed_at_first: u32,
    /// How many had at the last look.
    missed: u32,
}

impl IdleWatch {
    pub(super) fn start(socket: SocketState, now: Time) -> IdleWatch {
        IdleWatch {
            next_check: (now.before(socket.since_ack) + SILENT_FOR).max(now + WHILE_SILENT),
            missed_at_first: 0,
            missed: 0,
        }
    }

    pub(super) fn look(
        &mut self,
        socket: SocketState,
        limits: WriteLimits,
        now: Time,
    ) -> WriteFinding {
        if socket.since_ack < SILENT_FOR {
            *self = IdleWatch::start(socket, now);
            return WriteFinding::Pending;
        }
        let last_ack = now.before(socket.since_ack);
        // An outage or loss explains the silence, and the kernel's own limit allows for both.
        let is_explained = limits.is_lossy || limits.last_unreachable >= Some(last_ack);
        if is_explained || socket.outstanding != Outstanding::Nothing || socket.retries == 0 {
            *self = IdleWatch::start(socket, now);
            self.next_check = now + LOOK_AGAIN;
            return WriteFinding::Pending;
        }

        if self.missed_at_first == 0 {
            self.missed_at_first = socket.retries;
        }
        // The latest may be on its way, so it counts only from the next look on.
        let missed = std::mem::replace(&mut self.missed, socket.retries);
        // One must be missed while we watch. Those before may have met an outage that we slept through.
        if missed <= self.missed_at_first.max(limits.dead_after_retries) {
            self.next_check = now + WHILE_SILENT + limits.round_trip * 2;
            return WriteFinding::Pending;
        }
        self.next_check = now + VERDICT_TAKES;
        WriteFinding::DeadFlow {
            since: last_ack + Keepalive::STRICT.idle,
            could_be_loss: true,
        }
    }
}
