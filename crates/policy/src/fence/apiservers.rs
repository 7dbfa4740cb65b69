//! Tells the apiservers from the load balancers, whether or not the settings say that there are any.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::backend::Backend;
use crate::settings::Settings;
use crate::source::Source;

#[derive(Debug, Default)]
pub(super) struct Apiservers {
    /// The backends that the cluster's own list has shown to be apiservers.
    confirmed: BTreeSet<SocketAddr>,
}

impl Apiservers {
    pub(super) fn confirm(&mut self, backend: SocketAddr) {
        self.confirmed.insert(backend);
    }

    pub(super) fn among<'a, 'b>(
        &mut self,
        backends: &'a [Backend<'b>],
        settings: &Settings,
    ) -> Vec<&'a Backend<'b>> {
        // A name that has one apiserver among its addresses is the masters' own. Its others may be
        // of another family, or have died before this run.
        let listed = backends.iter().filter(|backend| backend.is_endpoint());
        let masters_names: Vec<_> = listed
            .flat_map(|backend| &backend.member.sources)
            .filter(|source| **source != Source::Saved)
            .collect();
        let is_confirmed = |backend: &&Backend<'_>| {
            let mut sources = backend.member.sources.iter();
            self.confirmed.contains(&backend.address())
                || sources.any(|source| masters_names.contains(&source))
        };
        let confirmed = backends.iter().filter(is_confirmed);
        self.confirmed = confirmed.map(Backend::address).collect();

        let is_apiserver = |backend: &&Backend<'_>| {
            // Until the upstreams have answered, a saved address may be one of theirs.
            let may_be_balancer = backend.member.balancer
                || (settings.load_balancer && backend.member.sources.contains(&Source::Saved));
            // Where the list cannot be read, the settings are all that there is to go by.
            !may_be_balancer
                && (self.confirmed.is_empty() || self.confirmed.contains(&backend.address()))
        };
        backends.iter().filter(is_apiserver).collect()
    }
}
