//! Asks `sock_diag(7)` about this host's TCP sockets. Linux 5.9 and later give each one's cgroup.
//!
//! None of it blocks: the kernel has queued each answer by the time that it is asked for.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla as _};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, Timer,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const INET_DIAG_CGROUP_ID: u16 = 21;
const ANY_PORT: u16 = 0;
const NO_COOKIE: [u8; 8] = [0xff; 8];
/// The kernel sizes its datagrams to the reader's buffer, down to this.
const DATAGRAM: usize = 8 << 10;

pub(crate) struct Connected {
    pub(crate) local_port: u16,
    pub(crate) remote: SocketAddr,
    pub(crate) inode: u32,
    pub(crate) uid: u32,
    pub(crate) cgroup: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct SocketOwner {
    pub uid: u32,
    pub cgroup: Option<u64>,
}

/// Of the socket that connects `from` to `to`, if a process still holds that.
pub fn owner_of(from: SocketAddr, to: SocketAddr) -> Option<SocketOwner> {
    let socket = find(from, to)?;
    Some(SocketOwner {
        uid: socket.header.uid,
        cgroup: cgroup(&socket),
    })
}

/// How long until the kernel tries again to send what that socket has outstanding.
pub fn until_next_try(from: SocketAddr, to: SocketAddr) -> Option<Duration> {
    match find(from, to)?.header.timer? {
        // Bytes that could never be sent are on the timer for probing a closed window.
        Timer::Retransmit(left, _) | Timer::Probe(left) => Some(left),
        Timer::KeepAlive(_) | Timer::TimeWait => None,
    }
}

fn find(from: SocketAddr, to: SocketAddr) -> Option<InetResponse> {
    let id = SocketId {
        source_address: from.ip(),
        source_port: from.port(),
        destination_address: to.ip(),
        destination_port: to.port(),
        interface_id: 0,
        cookie: NO_COOKIE,
    };
    let mut found = None;
    ask(id, StateFlags::all(), 0, |socket| {
        // One that has been closed would pass for root's. With no match, the kernel gives a
        // listener.
        let is_held =
            socket.header.inode != 0 && socket.header.socket_id.destination_port == to.port();
        found = is_held.then(|| socket.clone());
    });
    found
}

/// Visits each established socket whose other end has this port.
pub(crate) fn connected_to(port: u16, visit: impl FnMut(Connected)) {
    dump(StateFlags::ESTABLISHED, port, visit);
}

/// Visits each established socket that has not come from a listener.
pub(crate) fn outgoing(mut visit: impl FnMut(Connected)) {
    let mut listening = BTreeSet::new();
    dump(StateFlags::LISTEN, ANY_PORT, |socket| {
        listening.insert(socket.local_port);
    });
    dump(StateFlags::ESTABLISHED, ANY_PORT, |socket| {
        if !listening.contains(&socket.local_port) {
            visit(socket);
        }
    });
}

fn dump(states: StateFlags, port: u16, mut visit: impl FnMut(Connected)) {
    for mut id in [SocketId::new_v4(), SocketId::new_v6()] {
        id.destination_port = port;
        ask(id, states.clone(), NLM_F_DUMP, |socket| {
            let id = &socket.header.socket_id;
            visit(Connected {
                local_port: id.source_port,
                remote: (id.destination_address.to_canonical(), id.destination_port).into(),
                inode: socket.header.inode,
                uid: socket.header.uid,
                cgroup: cgroup(socket),
            });
        });
    }
}

pub(crate) fn cgroup(socket: &InetResponse) -> Option<u64> {
    socket.nlas.iter().find_map(|attribute| match attribute {
        Nla::Other(other) if other.kind() == INET_DIAG_CGROUP_ID && other.value_len() == 8 => {
            let mut id = [0; 8];
            other.emit_value(&mut id);
            Some(u64::from_ne_bytes(id))
        }
        _ => None,
    })
}

fn ask(
    socket_id: SocketId,
    states: StateFlags,
    flags: u16,
    mut visit: impl FnMut(&InetResponse),
) -> Option<()> {
    let is_ipv4 = socket_id.source_address.is_ipv4();
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if is_ipv4 { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states,
        socket_id,
    }));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut buffer = [0; DATAGRAM];
    message.serialize(&mut buffer);

    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )
    .ok()?;
    let request = &buffer[..message.buffer_len()];
    rustix::net::send(&socket, request, SendFlags::DONTWAIT).ok()?;
    loop {
        let (length, _) = rustix::net::recv(&socket, &mut buffer, RecvFlags::DONTWAIT).ok()?;
        visit_sockets(&buffer[..length], &mut visit)?;
    }
}

/// `None` at the first message that is no socket: the end of the list, or an error.
pub(crate) fn visit_sockets(
    mut datagram: &[u8],
    mut visit: impl FnMut(&InetResponse),
) -> Option<()> {
    while !datagram.is_empty() {
        let reply = NetlinkMessage::deserialize(datagram).ok()?;
        let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) = reply.payload
        else {
            return None;
        };
        visit(&found);
        datagram = datagram.get((reply.header.length as usize).next_multiple_of(4)..)?;
    }
    Some(())
}
