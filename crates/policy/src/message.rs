//! What goes into the pool and what comes out.

use std::net::SocketAddr;
use std::time::Duration;

use crate::{Answer, Cause, Routes, Source, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

#[derive(Clone, Debug)]
pub enum Event {
    /// A lookup ended, with an answer or without.
    Resolved(Source, Option<Answer>),
    /// The files that lookups depend on have changed.
    ResolverChanged,
    /// The CA or the credentials have changed, so earlier probes may no longer hold.
    CredentialsChanged,
    Probed(SocketAddr, Outcome),
    Knocked(SocketAddr, Knock),
    /// A client's dial got no answer in time, or no route.
    DialUnanswered(SocketAddr),
    DialRefused(SocketAddr),
    HelloUnanswered(SocketAddr),
    /// Counts as a write too, since the client speaks first.
    Opened(ConnectionId, SocketAddr),
    /// The first write to the backend since [`Action::AwaitWrite`].
    Wrote(ConnectionId),
    Closed(ConnectionId),
}

/// How a probe ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ready,
    /// An answer that says nothing of readiness, such as 401 or 403.
    Denied(u16),
    /// A 5xx or a broken exchange, with what failed.
    Failed(String),
    /// `shutdown` is the only failing check.
    ShuttingDown,
    Refused,
    /// The certificate did not verify, with why.
    Foreign(String),
    /// It timed out, or found no route.
    Unanswered,
    /// This node could not send it, which says nothing about the backend.
    NotSent,
}

/// How a knock, a bare TCP handshake, ended. One that gets no answer is not reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knock {
    Accepted { took: Duration },
    Refused,
    NotSent,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Answer with [`Event::Resolved`]. `via` is the backend to ask for the cluster's own list.
    Lookup {
        source: Source,
        via: Option<SocketAddr>,
    },
    /// Answer with [`Event::Probed`]. It cancels a probe in flight; `fresh` forbids the kept connection.
    Probe {
        backend: SocketAddr,
        fresh: bool,
        timeout: Duration,
    },
    Knock {
        backend: SocketAddr,
        timeout: Duration,
    },
    /// Report the connection's next write with [`Event::Wrote`].
    AwaitWrite(ConnectionId),
    Cut(Cut),
    /// Switch this backend's connections to or from [`crate::PATIENT_KEEPALIVE`].
    Patience {
        backend: SocketAddr,
        patient: bool,
    },
    Publish(Routes),
    /// These are the addresses to try first at the next start.
    Save(Vec<SocketAddr>),
    Note(Note),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cut {
    pub connection: ConnectionId,
    pub backend: SocketAddr,
    pub cause: Cause,
    /// The backend whose answer shows that there is somewhere better to go.
    pub witness: SocketAddr,
    /// Time since the first suspicion.
    pub after: Duration,
    /// Whether it fell at a quiet moment of a drain.
    pub quiet: bool,
}

/// A change that an operator should be able to read about.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Added {
        backend: SocketAddr,
        source: Source,
    },
    Removed {
        backend: SocketAddr,
    },
    Verdict {
        backend: SocketAddr,
        verdict: Verdict,
        evidence: String,
    },
    /// Discovery offered more than [`crate::MAX_BACKENDS`].
    TooManyBackends,
}

/// Readings that change too often to be events. The pool takes them only when a decision needs one.
pub trait Gauges {
    /// The backend side of a connection.
    fn connection(&self, id: ConnectionId) -> Option<Socket>;
    /// The socket of the probe in flight, once it is connected.
    fn probe(&self, backend: SocketAddr) -> Option<Socket>;
    /// Time since any connection had a byte from this backend.
    fn since_byte(&self, backend: SocketAddr) -> Option<Duration>;
}

/// The kernel's view of one TCP socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Socket {
    pub outstanding: Outstanding,
    /// Whether bytes from the backend still wait for the client to read them.
    pub backlog: bool,
    pub since_ack: Duration,
    pub since_sent: Duration,
    pub since_received: Duration,
    pub round_trip: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outstanding {
    #[default]
    Nothing,
    /// Bytes wait for an acknowledgement, and the peer's window is open.
    Unacknowledged,
    /// Bytes wait for the peer to read.
    WindowClosed,
}
