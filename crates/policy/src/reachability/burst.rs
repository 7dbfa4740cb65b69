//! One burst of SYN probes, which settles whether a backend's kernel is there.
//!
//! Other backends get SYN probes near the burst's start and near its end. Silence from the suspect
//! counts against it only if they answered at both ends, and three more SYNs followed the later
//! answer.

use std::net::SocketAddr;
use std::time::Duration;

use crate::round_trip::{ACK_OVERDUE, RoundTrip};
use crate::time::{Time, ms};

/// Eight were too few at 30% loss.
const SYNS: u32 = 16;
const SYNS_AFTER_WITNESS: u32 = 3;
/// Not from the first SYN on, since most suspicions are one lost packet and end there.
const OPENING: [u32; 3] = [2, 5, 8];
const CLOSING_FROM: u32 = 12;
/// For the last SYN alone. The others have had longer, and any one answer is enough.
const LAST_WAIT: Duration = ms(75);

/// The waits of the unreachable verdict, scaled to a backend's round trip.
#[derive(Clone, Copy, Debug)]
pub(super) struct BurstPace {
    spacing: Duration,
    last_wait: Duration,
}

impl BurstPace {
    /// `witness` is the round trip to the backend that the burst may have to wait for.
    pub(super) fn new(
        unreachable_after: Duration,
        suspect: RoundTrip,
        witness: Duration,
    ) -> BurstPace {
        let sending = unreachable_after.saturating_sub(ACK_OVERDUE + LAST_WAIT);
        let known = suspect.known().unwrap_or_default();
        BurstPace {
            // The first witness is asked ten SYNs before its answer is needed.
            spacing: (sending / SYNS).max(known.max(witness) / 8).max(ms(5)),
            last_wait: LAST_WAIT.max(suspect.exchange()).max(witness),
        }
    }

    /// From its first SYN to its end, at the least.
    pub(super) fn length(self) -> Duration {
        self.spacing * (SYNS - 1) + self.last_wait
    }

    /// Long enough for an answer even if the round trip has just grown a great deal.
    pub(super) fn syn_timeout(self) -> Duration {
        self.last_wait + ms(450)
    }
}

#[derive(Debug)]
pub(super) struct Burst {
    /// When the silence that caused it began.
    pub(super) suspected: Time,
    began: Time,
    pub(super) next_step: Time,
    sent: u32,
    wanted: u32,
    /// Whether another backend answered near the start.
    opening_witnessed: bool,
    /// Whether an earlier burst has found no witness.
    pub(super) is_repeat: bool,
    closing_since: Option<Time>,
    witness: Option<SocketAddr>,
}

#[derive(Debug, PartialEq)]
pub(super) enum BurstStep {
    /// The first SYN, which waits long enough to measure a link that has just become slow.
    Open,
    AskSuspect,
    AskSuspectAndWitnesses,
    Ended(UnansweredBurst),
}

/// A burst that got no answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct UnansweredBurst {
    pub(crate) suspected: Time,
    pub(crate) burst_began: Time,
    pub(crate) witness: Option<SocketAddr>,
}

impl Burst {
    pub(super) fn new(suspected: Time, start: Time) -> Burst {
        Burst {
            suspected,
            began: start,
            next_step: start,
            sent: 0,
            wanted: SYNS,
            opening_witnessed: false,
            is_repeat: false,
            closing_since: None,
            witness: None,
        }
    }

    pub(super) fn step(&mut self, now: Time, pace: BurstPace) -> Option<BurstStep> {
        if now < self.next_step {
            return None;
        }
        if self.sent == self.wanted {
            let unanswered = UnansweredBurst {
                suspected: self.suspected,
                burst_began: self.began,
                witness: self.witness,
            };
            return Some(BurstStep::Ended(unanswered));
        }
        let needs_witness = if self.sent >= CLOSING_FROM {
            self.closing_since.get_or_insert(now);
            self.opening_witnessed && self.witness.is_none()
        } else {
            !self.opening_witnessed && OPENING.contains(&self.sent)
        };
        self.sent += 1;
        let wait = if self.sent == self.wanted {
            pace.last_wait
        } else {
            pace.spacing
        };
        self.next_step = now + wait;
        Some(if self.sent == 1 {
            BurstStep::Open
        } else if needs_witness {
            BurstStep::AskSuspectAndWitnesses
        } else {
            BurstStep::AskSuspect
        })
    }

    /// Another backend accepted a SYN that was sent at `sent`.
    pub(super) fn witnessed(&mut self, by: SocketAddr, sent: Time, now: Time) {
        let Some(closing_since) = self.closing_since else {
            self.opening_witnessed |= sent >= self.began;
            return;
        };
        if !self.opening_witnessed || sent < closing_since || self.witness.is_some() {
            return;
        }
        self.witness = Some(by);
        // The burst was only waiting for its last answers, and now has more to send.
        if self.sent == self.wanted {
            self.next_step = now;
        }
        self.wanted = self.wanted.max(self.sent + SYNS_AFTER_WITNESS);
    }
}
