//! What the pool is told.

use std::net::SocketAddr;
use std::time::Duration;

use crate::client::is_rejection;
use crate::drain_list::DrainList;
use crate::probe::{Outcome, Probe, SynOutcome};
use crate::source::{Answer, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

#[derive(Clone, Debug)]
pub enum Event {
    /// A lookup ended, with an answer or without.
    Resolved(Source, Option<Answer>),
    /// The files that lookups depend on have changed.
    ResolverChanged,
    /// The CA or the credentials have changed, so earlier probes may no longer hold.
    CredentialsChanged(ProbeCredentials),
    Probed(SocketAddr, Probe, Outcome),
    SynProbed(SocketAddr, SynOutcome),
    /// A client's dial got no answer in time, or no route.
    DialUnanswered(SocketAddr),
    DialRefused(SocketAddr),
    HelloUnanswered(SocketAddr),
    /// The backend closed, or sent an alert, in place of an answer to a ClientHello.
    HelloRefused(SocketAddr),
    HandshakeFailed(HandshakeEnd),
    /// Counts as a write too, since the client speaks first.
    Opened(ConnectionId, SocketAddr),
    /// The first write to the backend since the pool last asked to hear of one.
    Wrote(ConnectionId),
    Closed(ConnectionId),
    /// All that operators have drained.
    Drains(DrainList),
    /// The fence has reset the flows of one client of this backend.
    Freed(SocketAddr),
    /// The fence's orders were not renewed in time, and have stopped matching.
    FenceLapsed,
    /// The proxy takes no more clients, and will exit after this long.
    Stopping(Duration),
}

/// What probes sign in with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProbeCredentials {
    pub anonymous: bool,
    /// The name under which the kubelet verifies the apiserver's certificate.
    pub kubelet_name: Option<Box<str>>,
}

/// A connection whose ClientHello was answered has ended before its handshake did.
#[derive(Clone, Debug)]
pub struct HandshakeEnd {
    pub backend: SocketAddr,
    /// How many bytes the client sent after its ClientHello.
    pub bytes_sent: u64,
}

impl HandshakeEnd {
    /// Whether a connection ended before its handshake did. `answered` is whether the backend sent
    /// anything after the client's `bytes_sent`.
    pub fn is_failure(bytes_sent: u64, answered: bool) -> bool {
        is_rejection(bytes_sent) || !answered
    }
}
