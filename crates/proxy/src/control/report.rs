//! Puts the status together.

use std::time::SystemTime;

use lifeline_policy::{BackendView, Source};

use super::Control;
use super::sources::Tracked;
use crate::status::{BackendStatus, Status, UpstreamStatus, unix_seconds};

impl Control {
    pub(super) fn report(&self) -> Status {
        let now = SystemTime::now();
        let home = self.shared.routes.load().home();
        let backend = |view: BackendView| {
            let backend = self.backends.get(&view.address);
            BackendStatus {
                address: view.address,
                verdict: view.verdict.name().into(),
                evidence: view.evidence,
                since: unix_seconds(backend.map_or(now, |backend| backend.verdict_since)),
                probe_seconds: backend.and_then(|backend| backend.probe_time).map(|took| took.as_secs_f64()),
                connections: self.shared.flows.borrow().values().filter(|flow| flow.address == view.address).count(),
                sources: view.sources.iter().map(Source::to_string).collect(),
                usable: view.usable,
                recovering: view.recovering,
                home: home == Some(view.address),
            }
        };
        let upstream = |(source, tracked): (&Source, &Tracked)| UpstreamStatus {
            name: source.to_string(),
            next_lookup_at: self.pool.next_lookup(source).map(|at| unix_seconds(now + (at - self.shared.now()))),
            ..tracked.status.clone()
        };
        let mut backends: Vec<_> = self.pool.backends().into_iter().map(backend).collect();
        backends.sort_by_key(|backend| backend.address);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            now: unix_seconds(now),
            started_at: unix_seconds(self.started),
            listen: self.options.resolver.listeners.clone(),
            observe_only: self.options.observe_only,
            connections: self.shared.budget.open(),
            max_connections: self.shared.budget.limit(),
            handshakes_abandoned: self.shared.handshakes.borrow().in_burst(self.shared.now()),
            backends,
            upstreams: self.sources.tracked.iter().map(upstream).collect(),
            credentials: self.sources.credentials().status.clone(),
            events: self.journal.events(),
        }
    }
}
