//! A flow as its client knows it, and the way to that client.

use std::net::SocketAddr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ClientEnd {
    pub(crate) local: SocketAddr,
    pub(crate) dialled: SocketAddr,
    /// `None` for one that a packet must be routed to, such as this host's own.
    pub(crate) link: Option<Neighbour>,
}

/// The far end of one of this host's interfaces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Neighbour {
    pub(crate) interface: i32,
    pub(crate) mac: [u8; 6],
}
