//! Tells the clients that stay from those that come and go between two surveys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use lifeline_node::FoundClient;

use crate::conditions::Unprotected;

pub(super) const BETWEEN_SURVEYS: Duration = Duration::from_secs(4);
/// A kubelet that restarts, or one `kubectl` command, is over sooner.
pub(super) const LASTING: Duration = Duration::from_millis(3500);
/// For each survey. It is enough for about ten pods.
pub(super) const POD_BUDGET: Duration = Duration::from_millis(5);
const MOST_LISTED: usize = 64;

/// Since when each has been seen.
#[derive(Default)]
pub(super) struct LastingClients(BTreeMap<FoundClient, Instant>);

impl LastingClients {
    /// Takes in one survey's clients, and gives those that have lasted.
    pub(super) fn update(&mut self, clients: BTreeSet<FoundClient>) -> Vec<Unprotected> {
        let now = Instant::now();
        let with_start = |client| {
            let since = self.0.get(&client).copied().unwrap_or(now);
            (client, since)
        };
        self.0 = clients.into_iter().map(with_start).collect();
        let lasting = self.0.iter().filter(|(_, since)| now - **since >= LASTING);
        let lasting = lasting.take(MOST_LISTED);
        lasting.map(|(client, _)| Unprotected::of(client)).collect()
    }
}
