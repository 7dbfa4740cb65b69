//! The raw sockets that route a segment in another's name.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

use crate::segment::bare_ack;

/// A packet to a pod that has gone waits for ARP, and takes up room until that fails.
const SEND_BUFFER: usize = 4 << 20;

pub(crate) struct RawSockets {
    v4: Socket,
    /// `None` on a kernel without IPv6.
    v6: Option<Socket>,
}

impl RawSockets {
    pub(crate) fn open() -> io::Result<RawSockets> {
        Ok(RawSockets {
            v4: raw_socket(Domain::IPV4)?,
            v6: raw_socket(Domain::IPV6).ok(),
        })
    }

    /// Errors are dropped: a client that cannot be reached is not waiting either.
    pub(crate) fn send(&self, packet: &[u8], to: IpAddr) {
        let socket = match to {
            IpAddr::V4(_) => Some(&self.v4),
            IpAddr::V6(_) => self.v6.as_ref(),
        };
        if let Some(socket) = socket {
            _ = socket.send_to(packet, &SocketAddr::new(to, 0).into());
        }
    }

    /// Sends the packet that a table's first rule waits for, and drops.
    pub(crate) fn renew_lease(&self, port: u16) {
        let here = IpAddr::from(Ipv4Addr::LOCALHOST);
        if let Some(packet) = bare_ack((here, 0).into(), (here, port).into(), 0) {
            self.send(&packet, here);
        }
    }
}

/// It only sends, and each packet brings its own IP header.
fn raw_socket(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
    socket.set_nonblocking(true)?;
    socket.set_send_buffer_size(SEND_BUFFER)?;
    Ok(socket)
}
