//! One burst of knocks, which settles whether a backend's kernel is there.
//!
//! Other backends are knocked on near the burst's start and near its end. Silence from the suspect counts against it
//! only if they answered at both ends, and three more knocks followed the later answer.

use std::net::SocketAddr;
use std::time::Duration;

use crate::time::{Time, ms};

/// Eight were too few at 30% loss.
const KNOCKS: u32 = 16;
const KNOCKS_AFTER_WITNESS: u32 = 3;
/// Not from the first knock on, since most suspicions are one lost packet and end there.
const OPENING: [u32; 3] = [2, 5, 8];
const CLOSING_FROM: u32 = 12;
const SUSPECT_AFTER: Duration = ms(250);
const LAST_WAIT: Duration = ms(150);

/// The waits of the unreachable verdict, scaled to a backend's round trip.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    /// How long bytes may go unacknowledged before a hunt starts.
    pub(crate) suspect_after: Duration,
    spacing: Duration,
    last_wait: Duration,
}

impl Pace {
    pub(crate) fn new(unreachable_after: Duration, round_trip: Duration) -> Pace {
        let burst = unreachable_after.saturating_sub(SUSPECT_AFTER + LAST_WAIT);
        Pace {
            suspect_after: SUSPECT_AFTER.max(round_trip * 2 + ms(50)),
            spacing: (burst / KNOCKS).max(round_trip / 4).max(ms(5)),
            last_wait: LAST_WAIT.max(round_trip * 2),
        }
    }

    /// Long enough for an answer even if the round trip has just grown a great deal.
    pub(crate) fn knock_timeout(self) -> Duration {
        self.last_wait + ms(450)
    }
}

#[derive(Debug)]
pub(crate) struct Hunt {
    /// When the silence that caused it began.
    pub(crate) suspected: Time,
    pub(crate) began: Time,
    pub(crate) next: Time,
    knocks: u32,
    wanted: u32,
    opened: bool,
    closing_since: Option<Time>,
    witness: Option<SocketAddr>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum HuntStep {
    Knock { witnesses_too: bool },
    Silent { witness: Option<SocketAddr> },
}

impl Hunt {
    pub(crate) fn new(suspected: Time, start: Time) -> Hunt {
        Hunt {
            suspected,
            began: start,
            next: start,
            knocks: 0,
            wanted: KNOCKS,
            opened: false,
            closing_since: None,
            witness: None,
        }
    }

    pub(crate) fn step(&mut self, now: Time, pace: Pace) -> Option<HuntStep> {
        if now < self.next {
            return None;
        }
        if self.knocks == self.wanted {
            return Some(HuntStep::Silent { witness: self.witness });
        }
        let witnesses_too = if self.knocks >= CLOSING_FROM {
            self.closing_since.get_or_insert(now);
            self.opened && self.witness.is_none()
        } else {
            !self.opened && OPENING.contains(&self.knocks)
        };
        self.knocks += 1;
        self.next = now + if self.knocks == self.wanted { pace.last_wait } else { pace.spacing };
        Some(HuntStep::Knock { witnesses_too })
    }

    /// Another backend accepted a knock that was sent at `sent`.
    pub(crate) fn witnessed(&mut self, by: SocketAddr, sent: Time, now: Time) {
        match self.closing_since {
            None => self.opened |= sent >= self.began,
            Some(since) if self.opened && sent >= since && self.witness.is_none() => {
                self.witness = Some(by);
                if self.knocks == self.wanted {
                    self.next = now;
                }
                self.wanted = self.wanted.max(self.knocks + KNOCKS_AFTER_WITNESS);
            }
            Some(_) => {}
        }
    }
}
