//! When one connection that must move is cut. The relay and the fence both go by this.
//!
//! TLS hides the requests, so only sizes and times are known. A client loses a request that is in
//! flight at the cut, or that it sends before it has noticed. So a drain takes the best moment that
//! the connection offers: a long silence, or else the lull after a reply to a client that keeps
//! asking, or at the very end any pause.

use std::time::Duration;

use fastrand::Rng;

use crate::action::Manner;
use crate::time::{Time, jitter, ms, secs};

/// client-go re-lists if a watch ends within a second of its start.
const YOUNGEST_DRAINED: Duration = secs(2);
/// Longer than the gaps in a reply that is being streamed. It is no round number, since a client
/// with that very period would be cut just as it asks again. Leaders ask every 2 s.
const LONG_SILENCE: Duration = ms(1300);
/// By then a reply is whole, and a client that asks ten times a second is yet to ask again.
const LULL: Duration = ms(40);
const LULL_ENDS: Duration = ms(60);
/// This many replies show a client that will ask again.
const STEADY_AFTER: u8 = 3;
const SHORTEST_PAUSE: Duration = ms(5);
/// What an admission webhook gets by default.
const LONGEST_REPLY: Duration = secs(10);
/// HTTP/2's flow control and its PINGs fit in this, and no write does.
const SMALL: u16 = 64;
/// Flow control follows the reply that calls for it as closely as this.
const PROMPTLY: Duration = ms(20);

/// A client's requests and their replies, as far as sizes show them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exchanges {
    /// The bytes that it has sent since its last reply.
    unanswered: u16,
    /// How many of its requests have had a reply, of those that are not small. It wraps around.
    answered: u8,
}

impl Exchanges {
    pub fn after_sending(self, bytes: u32) -> Exchanges {
        let bytes = bytes.try_into().unwrap_or(u16::MAX);
        Exchanges {
            unanswered: self.unanswered.saturating_add(bytes),
            ..self
        }
    }

    pub fn after_receiving(self, bytes: u32) -> Exchanges {
        let is_asked = self.unanswered > SMALL;
        // A server's flow control answers no request.
        if is_asked && bytes <= SMALL.into() {
            return self;
        }
        Exchanges {
            unanswered: 0,
            answered: self.answered.wrapping_add(is_asked.into()),
        }
    }
}

/// What has lately crossed a connection, from the client's side.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// Whether bytes may be on their way, in either direction.
    pub is_moving: bool,
    pub exchanges: Exchanges,
    pub since_sent: Duration,
    pub since_received: Duration,
}

impl Traffic {
    fn silence(&self) -> Duration {
        self.since_sent.min(self.since_received)
    }

    /// A repeated GET is as small as flow control, but does not come on the heels of a reply.
    fn awaits_reply(&self) -> bool {
        match self.exchanges.unanswered {
            0 => false,
            1..=SMALL => self.since_received > self.since_sent + PROMPTLY,
            _ => true,
        }
    }
}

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
    /// `None` until the first look.
    replies: Option<Replies>,
}

/// Tells a client that keeps asking from one that is being streamed a long reply.
#[derive(Clone, Copy, Debug)]
struct Replies {
    last_reading: u8,
    since_first_look: u8,
    /// The look that found the latest.
    latest: Time,
}

impl Replies {
    fn after_look(known: Option<Replies>, reading: u8, now: Time) -> Replies {
        let Some(known) = known else {
            return Replies {
                last_reading: reading,
                since_first_look: 0,
                latest: now,
            };
        };
        let new = reading.wrapping_sub(known.last_reading);
        Replies {
            last_reading: reading,
            since_first_look: known.since_first_look.saturating_add(new),
            latest: if new > 0 { now } else { known.latest },
        }
    }

    fn are_steady(&self, now: Time) -> bool {
        self.since_first_look >= STEADY_AFTER && now - self.latest < LULL_ENDS * 2
    }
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
            replies: None,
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
            replies: None,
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
            replies: None,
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
        let reading = traffic.exchanges.answered;
        self.replies = Some(Replies::after_look(self.replies, reading, now));
        let wait = self.until_quiet(traffic, now);
        if wait.is_zero() {
            return Some(Manner::Drained);
        }
        let end = self.deadline.map(|deadline| deadline.end);
        let stages = self.lull_will_do.into_iter().chain(end);
        self.next_look = stages.filter(|&at| at > now).fold(now + wait, Time::min);
        (now >= end?).then_some(Manner::Reset)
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
        let is_steady = self.replies.is_some_and(|it| it.are_steady(now));
        let silence = traffic.silence();

        if traffic.is_moving {
            shortest
        } else if traffic.awaits_reply() {
            let overdue_in = self.longest_reply.saturating_sub(traffic.since_sent);
            overdue_in.min(shortest)
        } else if takes_any_pause {
            SHORTEST_PAUSE.saturating_sub(silence)
        } else if takes_a_lull && is_steady && silence < LULL_ENDS {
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

    /// Drains a client that asks every `period` ms, and has each reply `takes` ms later. Gives how
    /// many milliseconds after a request the cut came.
    fn cut_of(seed: u64, period: u64, takes: u64) -> (u64, Manner) {
        let (at, manner) = drain(seed, |at| {
            let phase = at % period;
            let before = Exchanges {
                unanswered: 0,
                answered: (at / period) as u8,
            };
            // The server's flow control comes at once, and must not pass for the reply.
            let asked = before.after_sending(500).after_receiving(35);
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
        });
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
    fn flow_control_after_a_reply_and_an_answered_ping_are_no_requests() {
        let small = Exchanges::default().after_sending(39);
        let awaits = |exchanges, since_received| {
            let traffic = Traffic {
                is_moving: false,
                exchanges,
                since_sent: ms(40),
                since_received,
            };
            traffic.awaits_reply()
        };
        assert!(!awaits(small, ms(41)));
        assert!(awaits(small, secs(30)));
        assert!(!awaits(small.after_receiving(39), ms(39)));
    }
}
