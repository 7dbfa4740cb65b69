//! The node's flows on each backend. A count is costly, so one is made only when someone asks.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

const FRESH_FOR_A_REPORT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct FlowCounts {
    counts: BTreeMap<SocketAddr, usize>,
    counted_at: Option<Instant>,
    /// A cell, since the policy asks by way of a gauge.
    is_wanted: Cell<bool>,
    waiting: Vec<oneshot::Sender<()>>,
}

impl FlowCounts {
    fn is_within(&self, age: Duration) -> bool {
        self.counted_at.is_some_and(|at| at.elapsed() < age)
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.is_wanted.get()
    }

    pub(super) fn last_on(&self, backend: SocketAddr) -> Option<usize> {
        self.counts.get(&backend).copied()
    }

    /// It is taken to have some until a fresh count finds none.
    pub(super) fn has_flows(&self, backend: SocketAddr, max_age: Duration) -> bool {
        let count = self.last_on(backend);
        if count.is_none() || !self.is_within(max_age) {
            self.is_wanted.set(true);
            return true;
        }
        count != Some(0)
    }

    /// `done` is dropped when the count is fresh, or the helper has answered without one.
    pub(super) fn refresh(&mut self, done: oneshot::Sender<()>) {
        if !self.is_within(FRESH_FOR_A_REPORT) && !self.is_wanted.replace(true) {
            self.waiting.push(done);
        }
    }

    /// Takes what one report of the helper's has.
    pub(super) fn record(&mut self, counts: Option<BTreeMap<SocketAddr, usize>>) {
        self.waiting.clear();
        if let Some(counts) = counts {
            (self.counts, self.counted_at) = (counts, Some(Instant::now()));
            self.is_wanted.set(false);
        }
    }
}
