//! What the policy may ask about sockets, at the moment of a decision.

use std::net::SocketAddr;
use std::time::Duration;

use lifeline_client::names::{is_here, source_towards};
use lifeline_policy::{ConnectionId, Gauges, Protocol, ServingCertificate, SocketState};
use tokio::sync::watch;

use super::fence::Fence;
use super::flows::Flows;
use super::probes::Probes;
use crate::data::Snapshot;

pub(super) struct Readings<'a> {
    pub(super) flows: &'a Flows,
    pub(super) probes: &'a Probes,
    pub(super) fence: Option<&'a Fence>,
    pub(super) snapshot: &'a watch::Sender<Snapshot>,
}

impl Gauges for Readings<'_> {
    fn connection(&self, id: ConnectionId) -> Option<SocketState> {
        self.flows.get(id)?.socket()
    }

    fn probe(&self, backend: SocketAddr) -> Option<SocketState> {
        self.probes.socket(backend)
    }

    fn inherited_probe(&self, backend: SocketAddr) -> Option<SocketState> {
        self.probes.inherited_socket(backend)
    }

    fn protocol(&self, backend: SocketAddr) -> Option<Protocol> {
        self.probes.protocol(backend)
    }

    fn certificate(&self, backend: SocketAddr) -> Option<ServingCertificate> {
        self.probes.certificate(backend)
    }

    fn has_route(&self, backend: SocketAddr) -> bool {
        source_towards(backend).is_some()
    }

    fn is_here(&self, backend: SocketAddr) -> bool {
        is_here(backend)
    }

    fn has_flows(&self, backend: SocketAddr, max_age: Duration) -> bool {
        self.fence
            .is_some_and(|fence| fence.has_flows(backend, max_age))
    }

    fn since_byte(&self, backend: SocketAddr) -> Option<Duration> {
        self.snapshot.borrow().links.get(&backend)?.since_byte()
    }

    fn since_flow_served(&self, backend: SocketAddr) -> Option<Duration> {
        self.fence?.since_flow_served(backend)
    }
}
