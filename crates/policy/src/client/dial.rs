//! Which backend one waiting client dials next, and when it gives up.

use std::net::SocketAddr;
use std::time::Duration;

use crate::routes::{Route, Tier};
use crate::time::{RunningClock, Time, ms, secs};

/// Between the racers, so that the ranking decides the race and not the round trip.
const STAGGER: Duration = ms(50);
/// A lost SYN must not send a client to a bad backend, but seconds of silence from the good may.
const TRY_ALL_AFTER: Duration = secs(2);
/// Under client-go's 10 s limit for a TLS handshake.
const HOLD: Duration = secs(8);

#[derive(Debug)]
pub struct Dial {
    clock: RunningClock,
    /// Tried only when it is the one backend, or no other has connected.
    avoid: Option<SocketAddr>,
    began: Time,
    next_attempt: Time,
    /// In one round, each backend is tried once at most. `None` before the first attempt.
    round_ends: Option<Time>,
    tried: Vec<SocketAddr>,
    failed: Vec<SocketAddr>,
    /// In any round.
    ever_failed: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialStep {
    /// Start this attempt beside those in flight, then ask again.
    Attempt(SocketAddr),
    Wait(Time),
    /// Every backend has long refused connections, and has just refused this one. Tell the client
    /// so in a way that it does not retry.
    Refuse,
    GiveUp,
}

impl Dial {
    pub(super) fn new(now: Time, avoid: Option<SocketAddr>) -> Dial {
        let mut clock = RunningClock::default();
        clock.wake_at(now);
        Dial {
            clock,
            avoid,
            began: now,
            next_attempt: now,
            round_ends: None,
            tried: Vec::new(),
            failed: Vec::new(),
            ever_failed: Vec::new(),
        }
    }

    /// `order` is the current [`crate::Routes::order`].
    pub fn step(&mut self, now: Time, order: &[Route]) -> DialStep {
        let now = self.clock.read(now);
        let give_up_at = self.began + HOLD;
        if now >= give_up_at {
            return DialStep::GiveUp;
        }
        let has_refused =
            |route: &Route| route.is_down && self.ever_failed.contains(&route.backend);
        if !order.is_empty() && order.iter().all(has_refused) {
            return DialStep::Refuse;
        }
        if now >= self.next_attempt {
            self.next_attempt = now + STAGGER;
            if let Some(route) = self.choose_in_any_round(now, order) {
                // The first choice has a head start, so that a healthy home is the only one
                // dialled.
                if self.round_ends.is_none() {
                    self.next_attempt = now + route.overdue;
                    self.round_ends = Some(self.next_attempt);
                }
                self.tried.push(route.backend);
                return DialStep::Attempt(route.backend);
            }
        }
        DialStep::Wait(self.clock.wake_at(self.next_attempt.min(give_up_at)))
    }

    /// An attempt failed outright, so the next need not wait.
    pub fn failed(&mut self, backend: SocketAddr) {
        self.failed.push(backend);
        if !self.ever_failed.contains(&backend) {
            self.ever_failed.push(backend);
        }
        self.next_attempt = self.began;
    }

    fn choose_in_any_round(&mut self, now: Time, order: &[Route]) -> Option<Route> {
        let choice = self.choose(now, order);
        let round_is_over = self.round_ends.is_some_and(|end| now >= end);
        if choice.is_some() || !round_is_over {
            return choice;
        }
        self.tried.clear();
        self.failed.clear();
        let choice = self.choose(now, order)?;
        self.round_ends = Some(now + choice.overdue);
        Some(choice)
    }

    fn choose(&self, now: Time, order: &[Route]) -> Option<Route> {
        let tries_all = now - self.began >= TRY_ALL_AFTER;
        let avoid = self.avoid.filter(|_| order.len() > 1 && !tries_all);
        let is_open =
            |route: &&Route| Some(route.backend) != avoid && !self.failed.contains(&route.backend);
        let mut open = order.iter().filter(is_open).peekable();
        let best = open.peek()?.tier;
        let worst = if tries_all {
            Tier::Unreachable
        } else {
            best.max(Tier::Recovering)
        };
        open.find(|route| route.tier <= worst && !self.tried.contains(&route.backend))
            .copied()
    }
}
