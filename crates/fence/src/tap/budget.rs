//! Bounds what the tap reads, and keeps one busy pod or flow from crowding the others out.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(500);
/// Segments in a period: in all, and from one source.
const TOTAL: u32 = 8192;
const SHARE: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Talker {
    Link(i32),
    /// A client's. On the way out, nothing else tells one pod's flow from another's.
    Port(u16),
}

impl Talker {
    pub(super) fn link(&self) -> Option<u32> {
        match *self {
            Talker::Link(interface) => Some(interface as u32),
            Talker::Port(_) => None,
        }
    }

    pub(super) fn port(&self) -> Option<u32> {
        match *self {
            Talker::Port(port) => Some(port.into()),
            Talker::Link(_) => None,
        }
    }
}

/// That of one period.
pub(super) struct ReadBudget {
    pub(super) ends: Instant,
    /// Those that have had their share.
    pub(super) muted: Vec<Talker>,
    total: u32,
    shares: BTreeMap<Talker, u32>,
}

impl ReadBudget {
    pub(super) fn new(now: Instant) -> ReadBudget {
        ReadBudget {
            ends: now + PERIOD,
            muted: Vec::new(),
            total: 0,
            shares: BTreeMap::new(),
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.total >= TOTAL
    }

    /// Whether segments of a client with that port may be going unread.
    pub(super) fn misses(&self, port: u16) -> bool {
        self.is_spent() || self.muted.contains(&Talker::Port(port))
    }

    /// For one segment. Says whether that has muted its source.
    pub(super) fn charge(&mut self, source: Option<Talker>) -> bool {
        if self.is_spent() {
            return false;
        }
        self.total += 1;
        let Some(source) = source else {
            return false;
        };
        let used = self.shares.entry(source).or_default();
        *used += 1;
        let is_over = *used == SHARE;
        self.muted.extend(is_over.then_some(source));
        is_over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_source_is_muted_once_and_many_quiet_ones_spend_the_budget() {
        let mut budget = ReadBudget::new(Instant::now());
        let mutes = (0..2 * SHARE).filter(|_| budget.charge(Some(Talker::Link(7))));
        assert_eq!(mutes.count(), 1);
        assert!(!budget.is_spent());
        (0..=u16::MAX).for_each(|port| _ = budget.charge(Some(Talker::Port(port))));
        assert!(budget.is_spent() && budget.shares.len() <= TOTAL as usize);
        assert_eq!(budget.muted, [Talker::Link(7)]);
    }
}
