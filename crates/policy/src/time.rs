//! Time as a plain value, and a clock that leaves out what the proxy slept through.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A moment, counted from an origin that the caller chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, span: Duration) -> Time {
        Time(self.0 + span)
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Time) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Time {
    pub(crate) fn before(self, span: Duration) -> Time {
        Time(self.0.saturating_sub(span))
    }
}

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A random share of `span`, between `low` and `high`.
pub(crate) fn jitter(rng: &mut fastrand::Rng, span: Duration, low: f64, high: f64) -> Duration {
    span.mul_f64(low + (high - low) * rng.f64())
}

/// Tells whether moments have come, and keeps the earliest one that has not.
#[derive(Debug)]
pub(crate) struct Deadlines {
    now: Time,
    next: Option<Time>,
}

impl Deadlines {
    pub(crate) fn at(now: Time) -> Deadlines {
        Deadlines { now, next: None }
    }

    pub(crate) fn has_come(&mut self, moment: Time) -> bool {
        if moment > self.now {
            self.next = Some(self.next.map_or(moment, |next| next.min(moment)));
        }
        moment <= self.now
    }

    pub(crate) fn next(&self) -> Option<Time> {
        self.next
    }
}

/// Waking this late is ordinary scheduling. Any later, the process was stopped or starved.
const TOLERATED_DELAY: Duration = ms(50);

/// Stands still while the caller oversleeps a deadline, so that no wait can elapse unobserved.
#[derive(Debug, Default)]
pub(crate) struct RunningClock {
    skipped: Duration,
    deadline: Option<Time>,
}

impl RunningClock {
    pub(crate) fn read(&mut self, outside: Time) -> Time {
        if let Some(deadline) = self.deadline {
            let running = outside.before(self.skipped);
            // Zero unless the caller is late, since the difference of two times saturates.
            let overslept = running - (deadline + TOLERATED_DELAY);
            self.skipped += overslept;
        }
        outside.before(self.skipped)
    }

    /// Records when the caller is to return, and gives that moment in the caller's time.
    pub(crate) fn wake_at(&mut self, deadline: Time) -> Time {
        self.deadline = Some(deadline);
        self.outside(deadline)
    }

    pub(crate) fn outside(&self, time: Time) -> Time {
        time + self.skipped
    }
}
