//! How many packets the path to one backend loses.
//!
//! Each answered probe shows whether the kernel had to send anything twice. Before a verdict that
//! loss could mimic, a loss test sends many SYNs at once.

use std::time::Duration;

use crate::time::{Time, secs};

/// At 10% loss each way, one test in 30 is answered in full.
pub(crate) const SYNS_IN_A_TEST: u32 = 16;
/// A lossy path that was tested again and again would pass in the end.
const BETWEEN_TESTS: Duration = secs(10);
/// The counts cover between one and two of these.
const PERIOD: Duration = secs(30);
/// One loss is what a short outage leaves behind.
const LOSSY_FROM: u32 = 2;
/// A path stays lossy until this many exchanges in a row have passed. A few can pass by chance, and
/// loss itself makes the probes fewer.
const CLEAN_RUN: u32 = 32;
/// The same for a backend that is seldom asked.
const LOSS_FORGOTTEN: Duration = secs(300);
/// The odds at which a run of lost tries is no longer put down to chance. A node makes a million
/// writes in a few days.
const NOT_CHANCE: f64 = 1e-8;
/// At the kernel's usual timeout of 200 ms, 5 s hold at least this many.
const FEWEST_RETRIES: u32 = 4;
/// For a backend that drops every SYN, so that no test can measure the path.
const RETRIES_IF_UNTESTED: u32 = 6;

/// Exchanges, each of which is a packet and its answer.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    sent: u32,
    lost: u32,
}

impl Counts {
    fn plus(self, other: Counts) -> Counts {
        Counts {
            sent: self.sent + other.sent,
            lost: self.lost + other.lost,
        }
    }

    fn rate(self) -> f64 {
        f64::from(self.lost) / f64::from(self.sent.max(SYNS_IN_A_TEST))
    }
}

#[derive(Clone, Copy, Debug)]
struct Test {
    began: Time,
    /// `None` once it has ended.
    timeout: Option<Time>,
    /// A SYN counts as lost until it is answered. Any other SYN probe to the backend counts too,
    /// since the answers cannot be told apart.
    syns: Counts,
}

#[derive(Debug, Default)]
pub(crate) struct Loss {
    period_began: Time,
    this_period: Counts,
    last_period: Counts,
    test: Option<Test>,
    is_lossy: bool,
    last_loss: Time,
    passed_since_loss: u32,
}

impl Loss {
    pub(crate) fn count_exchange(&mut self, was_lost: bool, now: Time) {
        let lost = was_lost.into();
        self.count(Counts { sent: 1, lost }, now);
    }

    fn count(&mut self, counts: Counts, now: Time) {
        self.this_period = self.this_period.plus(counts);
        if counts.lost == 0 {
            self.passed_since_loss = self.passed_since_loss.saturating_add(counts.sent);
            return;
        }
        self.last_loss = now;
        self.passed_since_loss = 0;
        self.is_lossy |= self.recent().lost >= LOSSY_FROM;
    }

    pub(crate) fn begin_test(&mut self, timeout: Duration, now: Time) {
        self.test = Some(Test {
            began: now,
            timeout: Some(now + timeout),
            syns: Counts {
                sent: SYNS_IN_A_TEST,
                lost: SYNS_IN_A_TEST,
            },
        });
    }

    pub(crate) fn syn_sent(&mut self) {
        if let Some(syns) = self.syns_under_test() {
            *syns = syns.plus(Counts { sent: 1, lost: 1 });
        }
    }

    pub(crate) fn syn_answered(&mut self) {
        if let Some(syns) = self.syns_under_test() {
            syns.lost = syns.lost.saturating_sub(1);
        }
    }

    fn syns_under_test(&mut self) -> Option<&mut Counts> {
        let test = self.test.as_mut()?;
        test.timeout.is_some().then_some(&mut test.syns)
    }

    /// Ends a test that is over, and forgets old counts.
    pub(crate) fn advance(&mut self, now: Time) {
        if now - self.period_began >= PERIOD {
            self.last_period = std::mem::take(&mut self.this_period);
            self.period_began = now;
        }
        if let Some(test) = &mut self.test
            && let Some(timeout) = test.timeout
            && (test.syns.lost == 0 || now >= timeout)
        {
            test.timeout = None;
            // A backend that answers none has some other fault than loss.
            if test.syns.lost < test.syns.sent {
                let syns = test.syns;
                self.count(syns, now);
            }
        }
        let has_passed = self.passed_since_loss >= CLEAN_RUN && self.recent().lost < LOSSY_FROM;
        if has_passed || now - self.last_loss >= LOSS_FORGOTTEN {
            self.is_lossy = false;
        }
    }

    fn recent(&self) -> Counts {
        self.this_period.plus(self.last_period)
    }

    pub(crate) fn has_lost_any(&self) -> bool {
        self.is_lossy || self.recent().lost > 0
    }

    pub(crate) fn is_lossy(&self) -> bool {
        self.is_lossy
    }

    /// When the test that is running gives up.
    pub(crate) fn test_timeout(&self) -> Option<Time> {
        self.test?.timeout
    }

    pub(crate) fn next_test(&self) -> Time {
        self.test
            .map_or(Time::default(), |test| test.began + BETWEEN_TESTS)
    }

    /// The result of the last test, if it has ended and still held at `moment`.
    fn result_at(&self, moment: Time) -> Option<Counts> {
        let test = self.test?;
        (test.timeout.is_none() && moment < self.next_test()).then_some(test.syns)
    }

    pub(crate) fn is_tested(&self, now: Time) -> bool {
        self.result_at(now).is_some()
    }

    /// Whether a test has shown that loss does not explain a silence which began at `since`.
    pub(crate) fn is_ruled_out(&self, since: Time) -> bool {
        !self.is_lossy() && self.result_at(since).is_some_and(|syns| syns.lost == 0)
    }

    /// How many unanswered retransmissions show that a flow is dead, and not unlucky.
    pub(crate) fn retries_of_a_dead_flow(&self, now: Time) -> u32 {
        let mut rate = self.recent().rate();
        let mut fewest = FEWEST_RETRIES;
        match self.result_at(now) {
            Some(syns) if syns.lost == syns.sent => fewest = RETRIES_IF_UNTESTED,
            // Loss that has just set in is still a small part of the recent counts.
            Some(syns) => rate = rate.max(syns.rate()),
            None => {}
        }
        // The first try is no retransmission, and rounding down leaves it out.
        fewest.max(NOT_CHANCE.log(rate.min(0.5)) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::ms;

    #[test]
    fn the_answer_to_another_syn_does_not_make_up_for_a_lost_one() {
        let mut loss = Loss::default();
        loss.begin_test(ms(500), Time::default());
        (1..SYNS_IN_A_TEST).for_each(|_| loss.syn_answered());
        loss.syn_sent();
        loss.syn_answered();
        loss.advance(Time(ms(500)));
        assert!(loss.is_tested(Time(ms(500))) && !loss.is_ruled_out(Time::default()));
    }

    #[test]
    fn a_minute_with_few_probes_and_no_loss_does_not_clear_a_lossy_path() {
        let mut loss = Loss::default();
        let mut is_lossy_after = |second, was_lost| {
            loss.count_exchange(was_lost, Time(secs(second)));
            loss.advance(Time(secs(second)));
            loss.is_lossy()
        };
        assert_eq!([0, 1].map(|at| is_lossy_after(at, true)), [false, true]);
        assert!((1..32).all(|each| is_lossy_after(each * 4, false)));
        assert!(!is_lossy_after(128, false));
    }

    #[test]
    fn the_more_a_path_loses_the_more_retries_it_takes_to_call_a_flow_dead() {
        let retries = |lost_of_100| {
            let mut loss = Loss::default();
            (0..100).for_each(|each| loss.count_exchange(each < lost_of_100, Time::default()));
            loss.retries_of_a_dead_flow(Time::default())
        };
        // Loss of 0%, 1%, 10% and 20% each way.
        assert_eq!([0, 2, 19, 36].map(retries), [4, 4, 11, 18]);
    }
}
