//! What one source of addresses has said over time, and when to ask it again.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;

use crate::MAX_BACKENDS;
use crate::time::{Time, jitter, ms, secs};

/// A TTL of zero is legal; without a floor, every node would query as fast as DNS can answer.
const SHORTEST_REFRESH: Duration = secs(1);
const LONGEST_REFRESH: Duration = secs(60);
/// After a failure, whatever the negative TTL, and while no backend is usable.
const RETRY: Duration = secs(3);
const ENDPOINTS_REFRESH: Duration = secs(30);
/// One master's trouble is often the start of a roll, whose new masters must be learnt before the last old one goes.
const ENDPOINTS_HURRIED: Duration = secs(5);
const HURRY_FOR: Duration = secs(120);

const MISSES: u32 = 2;
/// A name that gives one address of three at random leaves one out this often in a row once in ten million times.
const MISSES_IF_ROTATING: u32 = 40;
/// Masters are not replaced this quickly, so a second address that drops out this soon is being rotated.
const QUICKER_THAN_A_ROLL: Duration = secs(30);
const SAME_ANSWERS_END_ROTATION: u32 = 20;

/// The addresses that kops publishes before its masters exist.
pub fn is_placeholder(ip: IpAddr) -> bool {
    ip == Ipv4Addr::new(203, 0, 113, 123) || ip == Ipv6Addr::new(0xfd00, 0xdead, 0xadd, 0, 0, 0, 0, 0)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Upstream(String),
    /// The cluster's own list.
    Endpoints,
    /// This host's apiserver.
    Local,
    Saved,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Source::Upstream(name) => name,
            Source::Endpoints => "endpoints",
            Source::Local => "local",
            Source::Saved => "saved",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub addresses: Vec<SocketAddr>,
    pub ttl: Duration,
    /// Whether it is the whole truth about that family. Only then does an absence count.
    pub covers_v4: bool,
    pub covers_v6: bool,
}

impl Answer {
    pub fn whole(addresses: Vec<SocketAddr>, ttl: Duration) -> Answer {
        Answer { addresses, ttl, covers_v4: true, covers_v6: true }
    }

    fn covers(&self, address: SocketAddr) -> bool {
        if address.is_ipv4() { self.covers_v4 } else { self.covers_v6 }
    }
}

#[derive(Clone, Copy, Debug)]
enum Entry {
    Present,
    Missing { since: Time, answers: u32 },
}

#[derive(Debug)]
pub(crate) struct Listing {
    pub(crate) source: Source,
    entries: BTreeMap<SocketAddr, Entry>,
    /// `None` while a lookup is in flight, or if there will be no more.
    pub(crate) due: Option<Time>,
    asked: Option<Time>,
    hurried_until: Time,
    pub(crate) failures: usize,
    pub(crate) answered: bool,
    pub(crate) withdrawn: bool,
    /// Whether the name seems to answer with a changing subset of its addresses.
    rotating: bool,
    same_answers: u32,
    /// When an answer last left out an address, and whether that was the latest answer.
    last_drop: Option<(Time, bool)>,
}

impl Listing {
    pub(crate) fn new(source: Source, due: Option<Time>, addresses: &[SocketAddr]) -> Listing {
        Listing {
            source,
            entries: addresses.iter().take(MAX_BACKENDS).map(|&address| (address, Entry::Present)).collect(),
            due,
            asked: None,
            hurried_until: Time::default(),
            failures: 0,
            answered: false,
            withdrawn: false,
            rotating: false,
            same_answers: 0,
            last_drop: None,
        }
    }

    pub(crate) fn start_lookup(&mut self, now: Time) {
        self.due = None;
        self.asked = Some(now);
    }

    /// Takes in a lookup's result and plans the next. `desperate` is whether no backend is usable.
    pub(crate) fn resolved(&mut self, answer: Option<&Answer>, desperate: bool, now: Time, rng: &mut Rng) {
        let answer = answer.filter(|answer| !answer.addresses.is_empty());
        self.failures = if answer.is_some() { 0 } else { self.failures + 1 };
        if let Some(answer) = answer {
            self.record(answer, now);
        }
        let wait = match (&self.source, answer) {
            (Source::Endpoints, _) if now < self.hurried_until || (1..=3).contains(&self.failures) => {
                jitter(rng, ENDPOINTS_HURRIED, 1.0, 1.5)
            }
            (Source::Endpoints, _) => jitter(rng, ENDPOINTS_REFRESH, 0.9, 1.1),
            // Late rather than early: a cache would only repeat its answer.
            (_, Some(answer)) if !desperate => jitter(rng, answer.ttl.min(LONGEST_REFRESH), 1.0, 1.1),
            (_, Some(answer)) => jitter(rng, answer.ttl.min(RETRY), 0.5, 1.0),
            (_, None) => jitter(rng, RETRY, 0.5, 1.0),
        };
        self.due = Some(now + wait.clamp(SHORTEST_REFRESH, LONGEST_REFRESH));
    }

    fn record(&mut self, answer: &Answer, now: Time) {
        self.answered = true;
        let (mut dropped, mut returned) = (false, false);
        for (address, entry) in &mut self.entries {
            match (answer.addresses.contains(address), &mut *entry) {
                (true, Entry::Present) => {}
                (true, Entry::Missing { .. }) => (*entry, returned) = (Entry::Present, true),
                (false, _) if !answer.covers(*address) => {}
                (false, Entry::Present) => (*entry, dropped) = (Entry::Missing { since: now, answers: 1 }, true),
                (false, Entry::Missing { answers, .. }) => *answers = answers.saturating_add(1),
            }
        }
        for &address in answer.addresses.iter().take(MAX_BACKENDS + 1) {
            self.entries.insert(address, Entry::Present);
        }
        while self.entries.len() > MAX_BACKENDS + 1 {
            let missing = self.entries.iter().filter_map(|(&address, entry)| match entry {
                Entry::Missing { since, .. } => Some((*since, address)),
                Entry::Present => None,
            });
            match missing.min() {
                Some((_, longest_gone)) => self.entries.remove(&longest_gone),
                None => self.entries.pop_last().map(|(_, entry)| entry),
            };
        }

        self.same_answers = if dropped || returned { 0 } else { self.same_answers.saturating_add(1) };
        let dropped_lately = self.last_drop.is_some_and(|(at, latest)| latest || now - at < QUICKER_THAN_A_ROLL);
        let hint = dropped && (returned || dropped_lately);
        self.rotating = matches!(self.source, Source::Upstream(_))
            && (self.rotating || hint)
            && self.same_answers < SAME_ANSWERS_END_ROTATION;
        self.last_drop = if dropped { Some((now, true)) } else { self.last_drop.map(|(at, _)| (at, false)) };
    }

    /// Brings the next lookup forward, within the rate limit.
    pub(crate) fn hurry(&mut self, now: Time, rng: &mut Rng) {
        let (gap, spread) = match self.source {
            Source::Endpoints => (ENDPOINTS_HURRIED, secs(2)),
            _ => (SHORTEST_REFRESH, ms(100)),
        };
        let soonest = self.asked.map_or(now, |asked| now.max(asked + gap)) + jitter(rng, spread, 0.0, 1.0);
        self.due = self.due.map(|due| due.min(soonest));
        self.hurried_until = now + HURRY_FOR;
    }

    /// The source is no longer configured: its addresses leave as if they had left its answers.
    pub(crate) fn withdraw(&mut self, now: Time) {
        (self.withdrawn, self.due) = (true, None);
        self.entries.values_mut().for_each(|entry| *entry = Entry::Missing { since: now, answers: u32::MAX });
    }

    pub(crate) fn forget(&mut self, address: SocketAddr) {
        self.entries.remove(&address);
    }

    /// Each address that still counts, with the time at which it will stop counting if no answer brings it back.
    pub(crate) fn members(&self, now: Time, grace: Duration) -> impl Iterator<Item = (SocketAddr, Option<Time>)> {
        let misses = if self.rotating { MISSES_IF_ROTATING } else { MISSES };
        self.entries.iter().filter_map(move |(&address, entry)| match *entry {
            Entry::Missing { since, answers } if answers >= misses => {
                (now < since + grace).then_some((address, Some(since + grace)))
            }
            _ => Some((address, None)),
        })
    }
}
