//! Readings that change too often to be events. The pool takes one only when a decision needs it.

use std::net::SocketAddr;
use std::time::Duration;

use crate::event::ConnectionId;
use crate::traffic::{Exchanges, Traffic};

pub trait Gauges {
    /// The backend side of a connection.
    fn connection(&self, id: ConnectionId) -> Option<SocketState>;
    /// The kept connection, or the one that `/readyz` is opening, once TCP has connected.
    fn probe(&self, backend: SocketAddr) -> Option<SocketState>;
    /// The kept connection of the binary before this one, until there is a new one. Its TLS cannot
    /// go on, but its TCP is asked for an acknowledgement along with each SYN probe.
    fn inherited_probe(&self, backend: SocketAddr) -> Option<SocketState>;
    /// What the kept connection speaks, while it is open and past its TLS handshake.
    fn protocol(&self, backend: SocketAddr) -> Option<Protocol>;
    /// What the backend showed in the last TLS handshake that a probe completed.
    fn certificate(&self, backend: SocketAddr) -> Option<ServingCertificate>;
    fn has_route(&self, backend: SocketAddr) -> bool;
    /// Whether the address is this node's own.
    fn is_here(&self, backend: SocketAddr) -> bool;
    /// Whether flows that go past the relay lead to it, or may. Only a count that is younger than
    /// `max_age` rules that out. If there is none, asking causes one, which is costly.
    fn has_flows(&self, backend: SocketAddr, max_age: Duration) -> bool;
    /// Time since any of the relay's connections had a byte from this backend.
    fn since_byte(&self, backend: SocketAddr) -> Option<Duration>;
    /// Time since it last served a flow that goes past the relay. Only a suspect's are seen.
    fn since_flow_served(&self, backend: SocketAddr) -> Option<Duration>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServingCertificate {
    /// Equal for equal certificates.
    pub hash: u64,
    pub has_kubelet_name: bool,
}

/// The kernel's view of one TCP socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketState {
    pub outstanding: Outstanding,
    /// Whether bytes from the backend still wait for the client to read them.
    pub backlog: bool,
    /// Only the relay counts these.
    pub exchanges: Exchanges,
    pub since_ack: Duration,
    pub since_sent: Duration,
    pub since_received: Duration,
    pub round_trip: Duration,
    pub shortest_round_trip: Duration,
    /// How long after the last transmission the kernel sends unacknowledged bytes again.
    pub retransmit_timeout: Duration,
    /// How often the kernel has tried again, by a retransmission or a keepalive, with no answer.
    pub retries: u32,
    /// How many segments it has sent again, in the life of the connection.
    pub retransmitted: u32,
    /// The time left on the kernel's timer, if that has been read. Only this tells of a socket that
    /// has had no route, since none of its tries counts as a transmission.
    pub until_next_try: Option<Duration>,
}

impl SocketState {
    /// Whether our side spoke last, with what may be a request.
    pub(crate) fn awaits_reply(&self) -> bool {
        self.since_sent < self.since_received && !self.exchanges.has_sent_only_flow_control()
    }

    pub(crate) fn traffic(&self) -> Traffic {
        Traffic {
            is_moving: self.backlog || self.outstanding != Outstanding::Nothing,
            exchanges: self.exchanges,
            since_sent: self.since_sent,
            since_received: self.since_received,
        }
    }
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
