//! Makes idle clients speak, so that they meet the reset.
//!
//! A forged RST would need the flow's sequence number, which conntrack does not tell. A bare ACK
//! needs none: TCP answers a segment that is outside its window with an ACK of its own.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use crate::flows::{self, Phase};
use crate::link::{self, LinkSocket};
use crate::raw::{RawSockets, bare_ack};

pub(crate) struct Nudger {
    routed: RawSockets,
    /// `None` where a sandbox forbids packet sockets.
    on_link: Option<LinkSocket>,
}

impl Nudger {
    pub(crate) fn open() -> io::Result<Nudger> {
        Ok(Nudger {
            routed: RawSockets::open()?,
            on_link: LinkSocket::open().ok(),
        })
    }

    /// Each nudge comes in the name of the address that its client dialled.
    pub(crate) fn nudge_clients_of(&self, servers: &BTreeSet<SocketAddr>) -> io::Result<()> {
        let neighbours = link::neighbours().unwrap_or_default();
        flows::leading_to(servers, |flow| {
            let client = flow.client.ip();
            if flow.phase != Phase::Open {
                return;
            }
            let Some(packet) = bare_ack(flow.dialled, flow.client) else {
                return;
            };
            // A network policy or the host's firewall may drop what is routed to a pod. Routing is
            // for this host's own clients, and it makes the kernel look for a pod that it forgot.
            match (&self.on_link, neighbours.get(&client)) {
                (Some(socket), Some(&pod)) => _ = socket.send(&packet, client, pod),
                _ => self.routed.send(&packet, client),
            }
        })
    }
}
