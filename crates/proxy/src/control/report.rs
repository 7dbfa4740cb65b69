//! Gathers what the control loop knows into a [`Status`].

use std::time::SystemTime;

use lifeline_policy::Source;

use super::Control;
use super::fence::Fence;
use crate::status::{BackendStatus, SourceStatus, Status};

impl Control {
    pub(super) fn status(&mut self) -> Status {
        let now = SystemTime::now();
        let snapshot = self.snapshot.borrow();
        let home = snapshot.routes.home();
        let backends = self.pool.backends().into_iter().map(|view| BackendStatus {
            since: self.journal.verdict_since(view.address).unwrap_or(now),
            steady_since: self.journal.steady_since(view.address),
            probe_time: self.probes.last_time(view.address),
            connections: snapshot
                .links
                .get(&view.address)
                .map_or(0, |link| link.flows()),
            flows: (self.fence.as_ref()).and_then(|fence| fence.flows_on(view.address)),
            home: home == Some(view.address),
            view,
        });
        let mut backends: Vec<_> = backends.collect();
        backends.sort_by_key(|backend| backend.view.address);
        let sources = self
            .discovery
            .histories()
            .map(|(source, history)| SourceStatus {
                source: source.clone(),
                next_lookup: self
                    .pool
                    .next_lookup(source)
                    .map(|at| now + (at - self.clock.now())),
                history: history.clone(),
                is_optional: *source == Source::Endpoints
                    && !self.options.needs_endpoints
                    && self.files.service.is_none(),
            });
        Status {
            now,
            started: self.started,
            listen: self.options.listen.clone(),
            own_addresses: self.options.resolver.listeners.clone(),
            observe_only: self.options.observe_only,
            connections: self.path.resources.open(),
            max_connections: self.path.resources.limit(),
            largest_share: self.path.clients.largest_share(),
            queued_bytes: self.path.queues.total(),
            over_memory_share: self.path.queues.over_share(),
            backends,
            missing: self.pool.missing(),
            drains: self.drains.status().clone(),
            drain_span: self.options.policy.timings.drain,
            save_problem: self.saver.problem(),
            sources: sources.collect(),
            handshakes_abandoned: self.pool.handshakes_abandoned(self.clock.now()),
            credentials: self.files.credentials.status.clone(),
            fence: self.fence.as_ref().map(Fence::status),
            journal: self.journal.entries(),
        }
    }
}
