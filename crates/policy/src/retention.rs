//! Which backends are worth remembering, in this run and for the next.

use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::Backend;
use crate::source::Source;
use crate::time::{Time, secs};

/// How long an address that no live source lists may stay dead before it is dropped.
const DEAD_ENTRY_EXPIRES: Duration = secs(120);

/// The idle backends that nothing lists, and that can be of no more use.
pub(crate) fn spent(backends: &[Backend<'_>], now: Time) -> Vec<SocketAddr> {
    // During an outage, any of them may turn out to be the way back.
    if !backends.iter().any(Backend::is_usable) {
        return Vec::new();
    }
    let is_spent = |backend: &&Backend<'_>| {
        let dead_since = backend.seen.trouble_since;
        let long_dead = dead_since.is_some_and(|since| now - since > DEAD_ENTRY_EXPIRES);
        match backend.member.sources[..] {
            [] => true,
            [Source::Saved] => long_dead,
            _ => false,
        }
    };
    let idle = backends.iter().filter(|backend| !backend.has_clients());
    idle.filter(is_spent).map(Backend::address).collect()
}

/// The addresses that are on disk, in order.
#[derive(Debug, Default)]
pub(crate) struct SavedAddresses(Vec<SocketAddr>);

impl SavedAddresses {
    pub(crate) fn new(addresses: &[SocketAddr]) -> SavedAddresses {
        let mut addresses = addresses.to_vec();
        addresses.sort();
        SavedAddresses(addresses)
    }

    /// Gives the addresses to write, if they have changed.
    pub(crate) fn update(&mut self, backends: &[Backend<'_>]) -> Option<Vec<SocketAddr>> {
        // During an outage there is no telling which addresses will matter after it.
        if !backends.iter().any(Backend::is_usable) {
            return None;
        }
        let has_worked = |backend: &&Backend<'_>| {
            backend.seen.readyz.last_pass.is_some() || self.0.contains(&backend.address())
        };
        let listed = backends.iter().filter(|backend| !backend.is_retired());
        let mut wanted: Vec<_> = listed.filter(has_worked).map(Backend::address).collect();
        wanted.sort();
        if wanted == self.0 {
            return None;
        }
        self.0.clone_from(&wanted);
        Some(wanted)
    }
}
