//! What one source of addresses has answered over time, and when to ask it again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

use crate::settings::MAX_BACKENDS;
use crate::source::{Answer, Source};
use crate::time::{Time, jitter, ms, secs};

/// A TTL of zero is legal; without a floor, every node would query as fast as DNS can answer.
const SHORTEST_REFRESH: Duration = secs(1);
const LONGEST_REFRESH: Duration = secs(60);
/// After a failure, whatever the negative TTL, and while no backend is usable.
const RETRY: Duration = secs(3);
const ENDPOINTS_REFRESH: Duration = secs(30);
/// One master's trouble is often the start of a roll, whose new masters must be learnt before the
/// last old one goes.
const ENDPOINTS_HURRIED: Duration = secs(5);
const HURRY_FOR: Duration = secs(120);

/// How many answers in a row must leave an address out before that counts.
const MISSES: u32 = 2;
/// A name that gives one address of three at random leaves one out this often in a row once in ten
/// million times.
const MISSES_IF_ROTATING: u32 = 40;
/// Masters are not replaced this quickly, so a second address that drops out this soon is rotated.
const QUICKER_THAN_A_ROLL: Duration = secs(30);
const SAME_ANSWERS_END_ROTATION: u32 = 20;
/// One more than fits, so that the excess can be noticed and reported.
const MOST_ENTRIES: usize = MAX_BACKENDS + 1;

/// How badly a new answer is needed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    Routine,
    /// No backend is usable.
    Urgent,
}

#[derive(Clone, Copy, Debug)]
enum Entry {
    Present,
    Missing { since: Time, answers: u32 },
}

#[derive(Debug)]
pub(super) struct Listing {
    pub(super) source: Source,
    entries: BTreeMap<SocketAddr, Entry>,
    rotation: Rotation,
    /// `None` while a lookup is in flight, or if there will be no more.
    pub(super) due: Option<Time>,
    asked: Option<Time>,
    hurried_until: Time,
    /// Lookups in a row that gave no address.
    pub(super) failures: usize,
    pub(super) answered: bool,
    pub(super) withdrawn: bool,
}

impl Listing {
    pub(super) fn new(source: Source, due: Option<Time>, addresses: &[SocketAddr]) -> Listing {
        let addresses = addresses.iter().take(MAX_BACKENDS);
        Listing {
            source,
            entries: addresses
                .map(|&address| (address, Entry::Present))
                .collect(),
            rotation: Rotation::default(),
            due,
            asked: None,
            hurried_until: Time::default(),
            failures: 0,
            answered: false,
            withdrawn: false,
        }
    }

    pub(super) fn start_lookup(&mut self, now: Time) {
        self.due = None;
        self.asked = Some(now);
    }

    /// Takes in a lookup's result, and plans the next.
    pub(super) fn resolved(
        &mut self,
        answer: Option<&Answer>,
        need: Need,
        now: Time,
        rng: &mut Rng,
    ) {
        // An empty answer carries no information.
        let answer = answer.filter(|answer| !answer.addresses.is_empty());
        match answer {
            Some(answer) => self.record(answer, now),
            None => self.failures += 1,
        }
        // The next backend is asked soon, but a lasting refusal must not fill the audit log.
        let newly_failing = (1..=3).contains(&self.failures);
        let wait = match (&self.source, answer, need) {
            (Source::Endpoints, ..) if now < self.hurried_until || newly_failing => {
                jitter(rng, ENDPOINTS_HURRIED, 1.0, 1.5)
            }
            (Source::Endpoints, None, Need::Urgent) => jitter(rng, ENDPOINTS_HURRIED, 1.0, 1.5),
            (Source::Endpoints, ..) => jitter(rng, ENDPOINTS_REFRESH, 0.9, 1.1),
            // Late rather than early: a cache would only repeat its answer.
            (_, Some(answer), Need::Routine) => {
                jitter(rng, answer.ttl.min(LONGEST_REFRESH), 1.0, 1.1)
            }
            (_, Some(answer), Need::Urgent) => jitter(rng, answer.ttl.min(RETRY), 0.5, 1.0),
            (_, None, _) => jitter(rng, RETRY, 0.5, 1.0),
        };
        self.due = Some(now + wait.clamp(SHORTEST_REFRESH, LONGEST_REFRESH));
    }

    fn record(&mut self, answer: &Answer, now: Time) {
        self.answered = true;
        self.failures = 0;
        let mut change = Change::default();
        for (&address, entry) in &mut self.entries {
            if answer.addresses.contains(&address) {
                change.returned |= matches!(entry, Entry::Missing { .. });
                *entry = Entry::Present;
            } else if answer.covers(address) {
                match entry {
                    Entry::Present => {
                        change.dropped = true;
                        *entry = Entry::Missing {
                            since: now,
                            answers: 1,
                        };
                    }
                    Entry::Missing { answers, .. } => *answers = answers.saturating_add(1),
                }
            }
        }
        for &address in answer.addresses.iter().take(MOST_ENTRIES) {
            self.entries.insert(address, Entry::Present);
        }
        self.trim();
        if self.source.is_upstream() {
            self.rotation.observe(change, now);
        }
    }

    /// Forgets the addresses that have been missing longest, and then the highest.
    fn trim(&mut self) {
        while self.entries.len() > MOST_ENTRIES {
            let missing = self
                .entries
                .iter()
                .filter_map(|(&address, entry)| match entry {
                    Entry::Missing { since, .. } => Some((*since, address)),
                    Entry::Present => None,
                });
            if let Some((_, longest_gone)) = missing.min() {
                self.entries.remove(&longest_gone);
            } else {
                self.entries.pop_last();
            }
        }
    }

    /// Brings the next lookup forward, within the rate limit.
    pub(super) fn hurry(&mut self, now: Time, rng: &mut Rng) {
        let (gap, spread) = match self.source {
            Source::Endpoints => (ENDPOINTS_HURRIED, secs(2)),
            _ => (SHORTEST_REFRESH, ms(100)),
        };
        let allowed = self.asked.map_or(now, |asked| now.max(asked + gap));
        // Every node sees the same master fail at the same moment.
        let soonest = allowed + jitter(rng, spread, 0.0, 1.0);
        self.due = self.due.map(|due| due.min(soonest));
        self.hurried_until = now + HURRY_FOR;
    }

    /// The source is no longer configured: its addresses leave as if they had left its answers.
    pub(super) fn withdraw(&mut self, now: Time) {
        self.withdrawn = true;
        self.due = None;
        for entry in self.entries.values_mut() {
            *entry = Entry::Missing {
                since: now,
                answers: u32::MAX,
            };
        }
    }

    pub(super) fn forget(&mut self, address: SocketAddr) {
        self.entries.remove(&address);
    }

    /// Each address that still counts, with when it will stop counting unless it is listed again.
    pub(super) fn members(
        &self,
        now: Time,
        grace: Duration,
    ) -> impl Iterator<Item = (SocketAddr, Option<Time>)> {
        let misses = if self.rotation.suspected {
            MISSES_IF_ROTATING
        } else {
            MISSES
        };
        self.entries
            .iter()
            .filter_map(move |(&address, entry)| match *entry {
                Entry::Missing { since, answers } if answers >= misses => {
                    let expires = since + grace;
                    (now < expires).then_some((address, Some(expires)))
                }
                _ => Some((address, None)),
            })
    }
}

/// How one answer differs from those before it.
#[derive(Clone, Copy, Debug, Default)]
struct Change {
    dropped: bool,
    returned: bool,
}

/// Whether a name seems to answer with a changing subset of its addresses.
#[derive(Debug, Default)]
struct Rotation {
    suspected: bool,
    same_answers: u32,
    last_drop: Option<Time>,
    last_answer_dropped: bool,
}

impl Rotation {
    fn observe(&mut self, change: Change, now: Time) {
        let dropped_lately = self.last_answer_dropped
            || self
                .last_drop
                .is_some_and(|at| now - at < QUICKER_THAN_A_ROLL);
        if change.dropped && (change.returned || dropped_lately) {
            self.suspected = true;
        }
        if change.dropped || change.returned {
            self.same_answers = 0;
        } else {
            self.same_answers = self.same_answers.saturating_add(1);
        }
        if self.same_answers >= SAME_ANSWERS_END_ROTATION {
            self.suspected = false;
        }
        if change.dropped {
            self.last_drop = Some(now);
        }
        self.last_answer_dropped = change.dropped;
    }
}
