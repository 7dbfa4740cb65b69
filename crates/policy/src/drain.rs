//! When one connection that must move is cut. The relay and the fence both go by this.
//!
//! A client loses a request that is in flight at the cut, or that it sends before it has noticed.
//! So a drain takes the best moment that the connection offers: a long silence, or else the lull
//! after a reply to a client that keeps asking, or at the very end any pause.

use std::time::Duration;

use fastrand::Rng;

use crate::action::Manner;
use crate::time::{Time, jitter, ms, secs};
use crate::traffic::{Sightings, Traffic};

/// client-go re-lists if a watch ends within a second of its start.
const YOUNGEST_DRAINED: Duration = secs(2);
/// Longer than the gaps in a reply that is being streamed. It is no round number, since a client
/// with that very period would be cut just as it asks again. Leaders ask every 2 s.
const LONG_SILENCE: Duration = ms(1300);
/// By then a reply is whole, and a client that asks ten times a second is yet to ask again.
const LULL: Duration = ms(40);
const LULL_ENDS: Duration = ms(60);
const SHORTEST_PAUSE: Duration = ms(5);
/// What an admission webhook gets by default.
const LONGEST_REPLY: Duration = secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Drain {
    next_look: Time,
    long_silence: Duration,
    /// After this long, a request is taken to need no reply.
    longest_reply: Duration,
    /// `None` for one that takes only a long silence.
    lull_will_do: Option<Time>,
    /// `None` for one that is never forced.
    deadline: Option<Deadline>,
    sightings: Sightings,
}

#[derive(Clone, Copy, Debug)]
struct Deadline {
    any_pause_will_do: Time,
    end: Time,
}

impl Drain {
    /// Each stage begins at a random time, so that a fleet's clients do not move at once.
    pub fn within(span: Duration, opened: Time, now: Time, rng: &mut Rng) -> Drain {
        let start = now + jitter(rng, span, 0.0, 0.5);
        let end = now + jitter(rng, span, 0.85, 1.0);
        Drain {
            next_look: start.max(opened + YOUNGEST_DRAINED).min(end),
            long_silence: LONG_SILENCE.min(span / 8),
            longest_reply: LONGEST_REPLY.min(span * 3 / 8),
            lull_will_do: Some(start + span / 4),
            deadline: Some(Deadline {
                any_pause_will_do: end.before(span / 20),
                end,
            }),
            sightings: Sightings::default(),
        }
    }

    /// It starts anywhere in the span.
    pub(crate) fn unforced(span: Duration, opened: Time, now: Time, rng: &mut Rng) -> Drain {
        let start = now + jitter(rng, span, 0.0, 1.0).max(LULL);
        Drain {
            next_look: start.max(opened + YOUNGEST_DRAINED),
            long_silence: LONG_SILENCE,
            longest_reply: LONGEST_REPLY,
            lull_will_do: None,
            deadline: None,
            sightings: Sightings::default(),
        }
    }

    /// For a client that has just come back, and may land elsewhere the next time. It is not forced.
    pub fn again(now: Time) -> Drain {
        // Its watches start again up to a second after it has connected.
        let start = now + YOUNGEST_DRAINED + secs(1);
        Drain {
            next_look: start,
            long_silence: LONG_SILENCE,
            longest_reply: LONGEST_REPLY,
            lull_will_do: Some(start + LONG_SILENCE),
            deadline: None,
            sightings: Sightings::default(),
        }
    }

    pub fn next_look(&self) -> Time {
        self.next_look
    }

    pub(crate) fn ends_before(&self, other: &Drain) -> bool {
        let both = self.deadline.zip(other.deadline);
        both.is_some_and(|(own, other)| own.end < other.end)
    }

    /// Call it when the next look is due. Says how to cut the connection, if now.
    pub fn look(&mut self, traffic: Traffic, now: Time) -> Option<Manner> {
        self.sightings.note(traffic.exchanges, now);
        let wait = self.until_quiet(traffic, now);
        if wait.is_zero() {
            return Some(Manner::Drained);
        }
        let end = self.deadline.map(|deadline| deadline.end);
        let stages = self.lull_will_do.into_iter().chain(end);
        self.next_look = stages.filter(|&at| at > now).fold(now + wait, Time::min);
        (now >= end?).then_some(Manner::Reset)
    }

    fn is_safe_lull(&self, now: Time) -> bool {
        // A re-list costs less than a lost write, so the last lulls are taken all the same.
        let can_wait = self
            .deadline
            .is_none_or(|it| now + self.long_silence < it.any_pause_will_do);
        let has_young_watch = self
            .sightings
            .has_renewed_a_watch_within(self.long_silence, now);
        self.sightings.has_asked_again_within(LULL_ENDS * 2, now) && !(has_young_watch && can_wait)
    }

    /// The soonest that the connection can count as quiet.
    fn until_quiet(&self, traffic: Traffic, now: Time) -> Duration {
        let takes_a_lull = self.lull_will_do.is_some_and(|from| now >= from);
        let takes_any_pause = self.deadline.is_some_and(|it| now >= it.any_pause_will_do);
        let shortest = if takes_a_lull {
            LULL
        } else {
            self.long_silence
        };
        let silence = traffic.silence();

        if traffic.is_moving {
            shortest
        } else if traffic.awaits_reply() {
            let overdue_in = self.longest_reply.saturating_sub(traffic.since_sent);
            overdue_in.min(shortest)
        } else if takes_any_pause {
            SHORTEST_PAUSE.saturating_sub(silence)
        } else if takes_a_lull && silence < LULL_ENDS && self.is_safe_lull(now) {
            LULL.saturating_sub(silence)
        } else {
            // A lull that has been missed may end at any moment.
            self.long_silence.saturating_sub(silence).min(shortest)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Exchanges;

    const SPAN: Duration = secs(30);
    /// How long a client on a busy node may take to notice a cut.
    const NOTICES_IN: u64 = 15;

    /// Gives the time of the cut, from the drain's start. `traffic` is that at each millisecond.
    fn drain(seed: u64, traffic: impl Fn(u64) -> Traffic) -> (u64, Manner) {
        let began = Time(secs(100));
        let mut drain = Drain::within(SPAN, Time::default(), began, &mut Rng::with_seed(seed));
        for _ in 0..10_000 {
            let elapsed = drain.next_look() - began;
            assert!(elapsed <= SPAN);
            let at = elapsed.as_millis() as u64;
            if let Some(manner) = drain.look(traffic(at), drain.next_look()) {
                return (at, manner);
            }
        }
        panic!("never cut");
    }

    /// It asks every `period` ms, has each reply `takes` ms later, and renews a watch every `renewal`.
    fn writer(at: u64, period: u64, takes: u64, renewal: u64) -> Traffic {
        let exchange = |before: Exchanges, _| before.after_sending(500).after_receiving(900);
        let before = (0..at / period).fold(Exchanges::default(), exchange);
        let before = (0..at / renewal).fold(before, |before, _| before.after_receiving(31));
        // The server's flow control comes at once, and must not pass for the reply.
        let (asked, phase) = (before.after_sending(500).after_receiving(35), at % period);
        let (exchanges, since_received) = match phase.checked_sub(takes) {
            Some(since_reply) => (asked.after_receiving(900), since_reply),
            None => (asked, phase),
        };
        Traffic {
            is_moving: false,
            exchanges,
            since_sent: ms(phase),
            since_received: ms(since_received),
        }
    }

    /// Gives how many milliseconds after a request such a writer is cut.
    fn cut_of(seed: u64, period: u64, takes: u64) -> (u64, Manner) {
        let (at, manner) = drain(seed, |at| writer(at, period, takes, u64::MAX));
        (at % period, manner)
    }

    #[test]
    fn a_steady_writer_is_cut_after_a_reply_and_well_before_its_next_request() {
        for (period, takes) in [(100, 5), (125, 10), (125, 45), (250, 150), (1000, 700)] {
            for seed in 0..200 {
                let (phase, manner) = cut_of(seed, period, takes);
                assert!(
                    (takes..=period - NOTICES_IN).contains(&phase) && manner == Manner::Drained,
                    "{phase} ms into {period}, with replies in {takes}"
                );
            }
        }
    }

    #[test]
    fn one_with_no_lull_is_cut_after_a_reply_and_one_that_always_waits_by_force() {
        for seed in 0..200 {
            let (phase, manner) = cut_of(seed, 33, 10);
            assert!(phase >= 10 && manner == Manner::Drained);
            assert_eq!(cut_of(seed, 50, 49).1, Manner::Reset);
        }
    }

    #[test]
    fn a_reply_that_trickles_has_24_s_to_finish() {
        for seed in 0..200 {
            // The client follows each piece with flow control.
            let (at, _) = drain(seed, |at| Traffic {
                is_moving: false,
                exchanges: Exchanges::default().after_sending(48),
                since_sent: ms(at % 300),
                since_received: ms(at % 300),
            });
            assert!(at >= 24_000, "{at}");
        }
    }

    #[test]
    fn a_writer_is_not_cut_within_a_second_of_renewing_a_watch_unless_it_always_does() {
        for seed in 0..200 {
            let (at, _) = drain(seed, |at| writer(at, 125, 10, 2000));
            assert!(at % 2000 > 1000, "{at}");
            let (at, _) = drain(seed, |at| writer(at, 125, 10, 500));
            assert!((50..70).contains(&(at % 125)), "{at}");
        }
    }
}
