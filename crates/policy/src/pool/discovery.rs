//! Turns what the sources list into the set of backends.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::{Backend, Pool};
use crate::listing::Listing;
use crate::routes::rank;
use crate::time::secs;
use crate::{Action, Answer, MAX_BACKENDS, Note, Prefer, Source};

/// How long an address that no live source lists may stay dead before it is dropped.
const DEAD_ENTRY_EXPIRES: Duration = secs(120);

impl Pool {
    /// Offers addresses saved by an earlier run, which count until every upstream has answered.
    pub fn restore(&mut self, addresses: &[SocketAddr]) {
        self.saved = addresses.to_vec();
        self.saved.sort();
        self.listings.retain(|listing| listing.source != Source::Saved);
        self.listings.push(Listing::new(Source::Saved, None, addresses));
        self.census_due = Some(self.now);
    }

    pub(super) fn adopt_sources(&mut self) {
        let mut wanted = self.settings.sources();
        for listing in self.listings.iter_mut().filter(|listing| !listing.withdrawn) {
            if let Some(index) = wanted.iter().position(|source| *source == listing.source) {
                wanted.remove(index);
            } else if listing.source != Source::Saved {
                listing.withdraw(self.now);
                self.saved.clear();
            }
        }
        self.listings.extend(wanted.into_iter().map(|source| Listing::new(source, Some(self.now), &[])));
        self.census_due = Some(self.now);
    }

    pub(super) fn resolved(&mut self, source: &Source, answer: Option<&Answer>) {
        let desperate = !self.backends.is_empty() && self.routes.home().is_none();
        if let Some(listing) = self.listings.iter_mut().find(|it| it.source == *source && !it.withdrawn) {
            listing.resolved(answer, desperate, self.now, &mut self.rng);
        }
        let waiting = |it: &Listing| matches!(it.source, Source::Upstream(_)) && !it.withdrawn && !it.answered;
        if matches!(source, Source::Upstream(_)) && !self.listings.iter().any(waiting) {
            self.listings.retain(|listing| listing.source != Source::Saved);
        }
        self.census_due = Some(self.now);
    }

    pub(super) fn hurry_lookups(&mut self) {
        self.listings.iter_mut().for_each(|listing| listing.hurry(self.now, &mut self.rng));
    }

    pub(super) fn send_lookups(&mut self) {
        for index in 0..self.listings.len() {
            let listing = &mut self.listings[index];
            let Some(due) = listing.due else { continue };
            if due > self.now {
                self.wake_by(Some(due));
                continue;
            }
            let mut via = None;
            if listing.source == Source::Endpoints {
                let good = self.backends.iter().filter(|backend| backend.health.state.is_good());
                let Some(turn) = listing.failures.checked_rem(good.clone().count()) else { continue };
                via = good.map(|backend| backend.address).nth(turn);
            }
            listing.start_lookup(self.now);
            self.actions.push(Action::Lookup { source: listing.source.clone(), via });
        }
    }

    /// Adds what is newly listed, and retires what no longer is.
    pub(super) fn take_census(&mut self) {
        if self.census_due.is_none_or(|due| due > self.now) {
            return;
        }
        let (now, grace) = (self.now, self.settings.timings.retire_after);
        self.listings.retain(|listing| !listing.withdrawn || listing.members(now, grace).next().is_some());
        let mut listed: BTreeMap<SocketAddr, Vec<Source>> = BTreeMap::new();
        self.census_due = None;
        for listing in &self.listings {
            for (address, expires) in listing.members(now, grace) {
                listed.entry(address).or_default().push(listing.source.clone());
                self.census_due = self.census_due.into_iter().chain(expires).min();
            }
        }
        for backend in &mut self.backends {
            backend.sources = listed.remove(&backend.address).unwrap_or_default();
            backend.retired_at = backend.sources.is_empty().then(|| backend.retired_at.unwrap_or(now));
        }
        let mut overflowing = false;
        for (address, sources) in listed {
            overflowing |= !self.add(address, sources);
        }
        if overflowing && !self.overflowing {
            self.actions.push(Action::Note(Note::TooManyBackends));
        }
        self.overflowing = overflowing;

        for backend in &mut self.backends {
            let local = backend.sources.contains(&Source::Local);
            backend.preferred = match self.settings.prefer {
                Some(Prefer::Address(ip)) => backend.address.ip() == ip,
                Some(Prefer::Local) => local,
                None => false,
            };
            if backend.retired_at.is_none() {
                backend.balancer =
                    self.settings.load_balancer && !local && !backend.sources.contains(&Source::Endpoints);
            }
        }
    }

    /// False if there is no room, even after dropping an idle backend that is retired or only saved.
    fn add(&mut self, address: SocketAddr, sources: Vec<Source>) -> bool {
        if self.backends.len() >= MAX_BACKENDS {
            let spare = |it: &Backend| it.connections == 0 && it.sources.iter().all(|source| *source == Source::Saved);
            let Some(index) = self.backends.iter().position(spare) else { return false };
            self.remove(index);
        }
        self.actions.push(Action::Note(Note::Added { backend: address, source: sources[0].clone() }));
        let mut backend = Backend::new(address, rank(&self.identity, address));
        backend.sources = sources;
        backend.connections = self.flows.values().filter(|flow| flow.backend == address).count();
        self.backends.push(backend);
        self.backends.sort_by_key(|backend| Reverse(backend.rank));
        true
    }

    fn remove(&mut self, index: usize) {
        let address = self.backends.remove(index).address;
        self.listings.iter_mut().filter(|it| it.source == Source::Saved).for_each(|saved| saved.forget(address));
        self.actions.push(Action::Note(Note::Removed { backend: address }));
    }

    /// Drops idle backends that nothing lists, once they can be of no more use, and saves the rest.
    pub(super) fn tidy_membership(&mut self) {
        self.wake_by(self.census_due);
        let serving = self.routes.home().is_some();
        let now = self.now;
        let spent = |backend: &Backend| {
            let long_dead = backend.health.trouble_since.is_some_and(|since| now - since > DEAD_ENTRY_EXPIRES);
            backend.connections == 0
                && match backend.sources[..] {
                    [] => serving || long_dead,
                    [Source::Saved] => serving && long_dead,
                    _ => false,
                }
        };
        while let Some(index) = self.backends.iter().position(spent) {
            self.remove(index);
            self.wake_by(Some(now));
        }

        let worth_saving = |backend: &&Backend| {
            backend.retired_at.is_none() && (backend.health.ever_good || self.saved.contains(&backend.address))
        };
        let keep = self.backends.iter().filter(worth_saving).map(|backend| backend.address);
        if serving && (keep.clone().count() != self.saved.len() || keep.clone().any(|it| !self.saved.contains(&it))) {
            self.saved = keep.collect();
            self.saved.sort();
            self.actions.push(Action::Save(self.saved.clone()));
        }
    }
}
