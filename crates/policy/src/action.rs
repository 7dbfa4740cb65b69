//! What the pool decides.

use std::net::SocketAddr;
use std::time::Duration;

use crate::event::ConnectionId;
use crate::probe::Probe;
use crate::routes::Routes;
use crate::settings::Keepalive;
use crate::source::Source;
use crate::time::Time;
use crate::verdict::{Cause, Evidence, Verdict};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Answer with `Event::Resolved`. `via` is where to ask for the cluster's own list.
    Lookup {
        source: Source,
        via: Option<SocketAddr>,
    },
    /// Answer with `Event::Probed`.
    Probe {
        backend: SocketAddr,
        probe: Probe,
        timeout: Duration,
    },
    /// Close the kept connection, and cancel the probes that are on it.
    Disconnect(SocketAddr),
    /// Send a SYN, reset what it opens, and answer with `Event::SynProbed`.
    SynProbe {
        backend: SocketAddr,
        timeout: Duration,
    },
    /// The connection has fallen idle. Give it keepalives, and report its next write with
    /// `Event::Wrote`.
    AwaitWrite(ConnectionId),
    Cut(Cut),
    /// Give this backend's connections, present and future, these keepalive settings.
    SetKeepalive {
        backend: SocketAddr,
        keepalive: Keepalive,
    },
    Publish(Routes),
    /// These replace the fence's last orders.
    Fence(FenceOrders),
    /// These are the addresses to try first at the next start.
    Save(Vec<SocketAddr>),
    /// Move the watch for drains to this backend's kept connection. Answer with `Event::Drains`.
    WatchDrains(SocketAddr),
    /// Write an Event about this node.
    Announce {
        via: SocketAddr,
        moved: Vec<Moved>,
    },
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
    pub manner: Manner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// Cut at once, or by force at the end of a drain.
    Reset,
    /// Cut at a quiet moment.
    Drained,
}

/// The clients that have been moved off one backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moved {
    pub backend: SocketAddr,
    /// The first.
    pub cause: Cause,
    pub connections: usize,
    /// Pods, and the host itself, whose flows the fence has reset.
    pub freed: usize,
}

/// All that the fence is to do. While all is well, that is nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FenceOrders {
    /// Those that may soon be rejected, or whose clients are being freed. Their flows are watched.
    pub suspects: Vec<SocketAddr>,
    /// Each flow that leads to one of these is reset at a quiet moment. No new one is refused.
    pub draining: Vec<Draining>,
    /// Every flow that is addressed to one of these is reset, be it open or new.
    pub rejected: Vec<Rejection>,
    /// Those of them whose flows by way of the Service are reset too.
    pub rejected_behind_service: Vec<SocketAddr>,
    /// A connection to the Service that still waits for the SYN-ACK of one of these takes the
    /// detour with its next SYN.
    pub unreachable: Vec<SocketAddr>,
    /// Where new connections to the `kubernetes` Service go, in place of kube-proxy's choice.
    pub detour: Option<SocketAddr>,
}

impl FenceOrders {
    /// Whether they change no packet.
    pub fn are_passive(&self) -> bool {
        self.draining.is_empty() && self.rejected.is_empty() && self.detour.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draining {
    pub backend: SocketAddr,
    pub cause: Cause,
    /// From when the order is first given.
    pub span: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rejection {
    pub backend: SocketAddr,
    pub cause: Cause,
    pub witness: SocketAddr,
    /// How long after the first suspicion it began.
    pub after: Duration,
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
        evidence: Evidence,
    },
    /// Discovery offered more than the most backends.
    TooManyBackends,
    /// Clients have begun to hang up on seeing the apiserver's certificate.
    HandshakesAbandoned,
}

/// What one pass over the pool's concerns has decided so far, and when the next pass is due.
#[derive(Debug, Default)]
pub(crate) struct Agenda {
    pub(crate) actions: Vec<Action>,
    pub(crate) deadline: Option<Time>,
}

impl Agenda {
    pub(crate) fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(crate) fn note(&mut self, note: Note) {
        self.push(Action::Note(note));
    }

    pub(crate) fn wake_by(&mut self, time: impl Into<Option<Time>>) {
        self.deadline = self.deadline.into_iter().chain(time.into()).min();
    }
}
