//! Which backend one waiting client dials next, and when it gives up.

use std::net::SocketAddr;
use std::time::Duration;

use crate::routes::{Route, Tier};
use crate::time::{RunningClock, Time, ms, secs};

/// How long a dial or a ClientHello may go unanswered before something else is tried.
pub const PATIENCE: Duration = ms(250);
/// Between the racers, so that the ranking decides the race and not the round trip.
const STAGGER: Duration = ms(50);
/// A lost SYN must not send a client to a bad backend, but seconds of silence from all the good ones may.
const TRY_ALL_AFTER: Duration = secs(2);
/// Under client-go's 10 s limit for a TLS handshake.
const HOLD: Duration = secs(8);

#[derive(Debug)]
pub struct Dial {
    clock: RunningClock,
    began: Time,
    next: Time,
    round_ends: Option<Time>,
    tried: Vec<SocketAddr>,
    failed: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialStep {
    /// Start this attempt beside those in flight, then ask again.
    Attempt(SocketAddr),
    Wait(Time),
    GiveUp,
}

impl Dial {
    pub fn new(now: Time) -> Dial {
        let mut clock = RunningClock::default();
        clock.wake_at(now);
        Dial { clock, began: now, next: now, round_ends: None, tried: Vec::new(), failed: Vec::new() }
    }

    /// `order` is the current [`crate::Routes::order`].
    pub fn step(&mut self, now: Time, order: &[Route]) -> DialStep {
        let now = self.clock.read(now);
        if now - self.began >= HOLD {
            return DialStep::GiveUp;
        }
        if now >= self.next {
            let mut choice = self.choose(now, order);
            if choice.is_none() && self.round_ends.is_some_and(|end| now >= end) {
                self.tried.clear();
                self.failed.clear();
                self.round_ends = Some(now + PATIENCE);
                choice = self.choose(now, order);
            }
            self.next = now + if choice.is_some() && self.round_ends.is_none() { PATIENCE } else { STAGGER };
            if let Some(backend) = choice {
                self.round_ends.get_or_insert(now + PATIENCE);
                self.tried.push(backend);
                return DialStep::Attempt(backend);
            }
        }
        DialStep::Wait(self.clock.wake_at(self.next.min(self.began + HOLD)))
    }

    /// An attempt failed outright, so the next need not wait.
    pub fn failed(&mut self, backend: SocketAddr) {
        self.failed.push(backend);
        self.next = self.began;
    }

    fn choose(&self, now: Time, order: &[Route]) -> Option<SocketAddr> {
        let mut open = order.iter().filter(|route| !self.failed.contains(&route.backend)).peekable();
        let best = open.peek()?.tier;
        let worst = if now - self.began >= TRY_ALL_AFTER { Tier::Unreachable } else { best.max(Tier::Recovering) };
        open.find(|route| route.tier <= worst && !self.tried.contains(&route.backend)).map(|route| route.backend)
    }
}
