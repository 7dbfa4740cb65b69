//! Puts all that the control loop knows into a [`Carried`], and takes it out again.

use std::time::Duration;

use lifeline_policy::{Cause, Event, FenceOrders, Keepalive, Known, Rejection, Source, Verdict};

use super::Control;
use super::fence::Fence;
use crate::carried::{Carried, CarriedBackend, CarriedFence};

impl Control {
    pub(super) fn carry(&self) -> Carried {
        let known = self.pool.known();
        let carry_backend = |known: Known| CarriedBackend {
            address: known.address,
            sources: known.sources.iter().map(Source::to_string).collect(),
            verdict: known.verdict.name().into(),
            since: self.journal.verdict_since(known.address),
            usable: known.usable,
            recovering: known.recovering,
            round_trip: known.round_trip,
            lenient: known.lenient,
            probe_socket: self.probes.descriptor(known.address),
        };
        let histories = self.discovery.histories();
        Carried {
            started: Some(self.started),
            connections: self.path.clients.carry(),
            backends: known.into_iter().map(carry_backend).collect(),
            missing: self.pool.missing(),
            drained: self.drains.status().since.clone(),
            fence: self.fence.as_ref().map(Fence::carry),
            counters: self.path.metrics.carry(),
            lookup_failures: histories
                .map(|(source, history)| (source.to_string(), history.failures))
                .collect(),
            events: self.journal.carry(),
        }
    }

    /// All but the connections, which are running already.
    pub(super) fn resume(&mut self, carried: Carried) {
        let orders = carried.fence.as_ref().map(orders_of).unwrap_or_default();
        self.fence = carried
            .fence
            .map(|fence| Fence::resume(fence, &orders, self.outbox.clone()));
        self.apply_options();
        self.started = carried.started.unwrap_or(self.started);
        self.path.metrics.resume(carried.counters);
        self.drains.resume(carried.drained);
        self.tell_policy(Event::Drains(self.drains.list()));
        self.discovery.resume(&carried.lookup_failures);
        self.journal.resume(carried.events, &carried.backends);

        let sources: Vec<_> = self
            .discovery
            .histories()
            .map(|(source, _)| source.clone())
            .collect();
        let mut known = Vec::new();
        for backend in carried.backends {
            let address = backend.address;
            self.probes.resume(address, backend.probe_socket);
            if backend.lenient {
                self.flows.set_keepalive(address, Keepalive::LENIENT);
            }
            let lists_it = |source: &&Source| backend.sources.contains(&source.to_string());
            known.push(Known {
                address,
                sources: sources.iter().filter(lists_it).cloned().collect(),
                verdict: Verdict::from_name(&backend.verdict).unwrap_or(Verdict::Slow),
                usable: backend.usable,
                recovering: backend.recovering,
                round_trip: backend.round_trip,
                lenient: backend.lenient,
            });
        }

        self.pool
            .resume(&known, &carried.missing, orders, self.clock.now());
    }
}

fn orders_of(fence: &CarriedFence) -> FenceOrders {
    let rejected = fence.rejected.iter().filter_map(|each| {
        Some(Rejection {
            backend: each.backend,
            cause: Cause::from_name(&each.cause)?,
            witness: each.witness,
            after: Duration::ZERO,
        })
    });
    let rejected: Vec<_> = rejected.collect();
    let detour = fence.detour.map(|(to, _)| to);
    FenceOrders {
        // The policy's first pass narrows these down, before the helper has had an order.
        rejected_behind_service: rejected.iter().map(|each| each.backend).collect(),
        draining: Vec::new(),
        unreachable: Vec::new(),
        suspects: Vec::new(),
        rejected,
        detour,
    }
}
