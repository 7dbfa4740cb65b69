//! Sends a client a segment in the name of the address that it dialled.

use std::io;

use crate::client::ClientEnd;
use crate::link::LinkSocket;
use crate::raw::RawSockets;
use crate::segment::{self, Segment};

pub(crate) struct Forger {
    routed: RawSockets,
    /// `None` where a sandbox forbids packet sockets.
    on_link: Option<LinkSocket>,
}

impl Forger {
    pub(crate) fn open() -> io::Result<Forger> {
        Ok(Forger {
            routed: RawSockets::open()?,
            on_link: LinkSocket::open().ok(),
        })
    }

    /// Makes an idle client speak. TCP answers a segment that is outside its window with an ACK,
    /// which has the number that a reset needs.
    pub(crate) fn nudge(&self, client: &ClientEnd) {
        if let Some(packet) = segment::bare_ack(client.dialled, client.local, 0) {
            self.send(&packet, client);
        }
    }

    /// The client ignores it, unless it has sent `segment`.
    pub(crate) fn reset(&self, client: &ClientEnd, segment: &Segment) {
        if let Some(packet) = segment.reset(client.dialled, client.local) {
            self.send(&packet, client);
        }
    }

    /// Ends a flow whose master works, at both ends. With its socket gone, the client's kernel answers
    /// the ACK with a reset of that very number, which takes the flow's own way through any NAT.
    pub(crate) fn end_flow(&self, client: &ClientEnd, client_next: u32, server_next: u32) {
        let (from, to) = (client.dialled, client.local);
        let reset = segment::reset(from, to, server_next);
        for packet in reset
            .into_iter()
            .chain(segment::bare_ack(from, to, client_next))
        {
            self.send(&packet, client);
        }
    }

    /// A network policy or the host's firewall may drop what is routed to a pod. Routing is for
    /// this host's own clients, and it makes the kernel look for a pod that it forgot.
    fn send(&self, packet: &[u8], client: &ClientEnd) {
        let ip = client.local.ip();
        match (&self.on_link, client.link) {
            (Some(socket), Some(pod)) => _ = socket.send(packet, ip, pod),
            _ => self.routed.send(packet, ip),
        }
    }
}
