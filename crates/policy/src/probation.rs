//! How long a backend that has come back must stay good, before it is chosen over the others.

use std::time::Duration;

use crate::time::{Time, secs};

const SHORTEST: Duration = secs(10);
const MOST_DOUBLINGS: u32 = 3;
const FLAPS_FORGOTTEN: Duration = secs(300);

#[derive(Debug, Default)]
pub(crate) struct Probation {
    /// Whether it has had a fault since it last worked.
    is_owed: bool,
    ends: Option<Time>,
    flaps: u32,
    last_flap: Time,
}

impl Probation {
    pub(crate) fn ends(&self) -> Option<Time> {
        self.ends
    }

    pub(crate) fn has_fault(&mut self) {
        self.is_owed = true;
    }

    /// `last_pass` is when the last `/readyz` that passed was sent.
    pub(crate) fn works(&mut self, last_pass: Option<Time>, now: Time) {
        if std::mem::take(&mut self.is_owed) {
            if now - self.last_flap > FLAPS_FORGOTTEN {
                self.flaps = 0;
            }
            self.ends = Some(now + SHORTEST * (1 << self.flaps.min(MOST_DOUBLINGS)));
            self.flaps = self.flaps.saturating_add(1);
            self.last_flap = now;
        }
        // Time alone does not end it: it takes a probe that was sent after its end.
        self.ends.take_if(|end| last_pass >= Some(*end));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probation_doubles_with_each_flap() {
        let mut probation = Probation::default();
        for (second, ends) in [(10, 20), (30, 50), (60, 100), (400, 410)] {
            probation.has_fault();
            probation.works(None, Time(secs(second)));
            assert_eq!(probation.ends(), Some(Time(secs(ends))));
        }
    }
}
