//! The TCP flows that lead to some addresses, as conntrack lists them.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_bindings::conntrack::{
    IterableConntrackAttrs, IterableTupleAttrs, NfCtTcpState, Nfgenmsg, Request,
};
use netlink_bindings::traits::{NetlinkRequest, Protocol};
use netlink_socket2::NetlinkSocket;

/// The kernel's `CTA_FILTER_F_*`, which no header exports.
const BY_PROTOCOL: u32 = 1 << 3;
const BY_SOURCE_PORT: u32 = 1 << 4;
/// `IPCTNL_MSG_CT_DELETE`, in conntrack's subsystem.
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;

#[derive(Clone, Copy)]
pub(crate) struct TrackedFlow {
    pub(crate) client: SocketAddr,
    pub(crate) dialled: SocketAddr,
    /// Where it leads, after any NAT.
    pub(crate) server: SocketAddr,
    pub(crate) phase: Phase,
    /// Whether it is in any zone but the default one.
    pub(crate) has_zone: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    /// Its SYN has had no answer.
    Connecting,
    Open,
    /// Its client sends again by itself, or has gone.
    Closing,
    /// Conntrack keeps it for 10 s, and takes a new connection from its port for a part of it.
    Reset,
}

/// Fails unless this kernel answers for conntrack over netlink.
pub(crate) fn check() -> io::Result<()> {
    let request = Request::new().op_get_stats_dump(&Nfgenmsg::new());
    let mut socket = NetlinkSocket::new();
    let mut replies = socket.request(&request)?;
    while replies.recv().transpose()?.is_some() {}
    Ok(())
}

/// Calls `visit` with each flow. None is kept, however many there are.
pub(crate) fn leading_to(
    servers: &BTreeSet<SocketAddr>,
    mut visit: impl FnMut(TrackedFlow),
) -> io::Result<()> {
    on_ports_of(servers, |flow| {
        if servers.contains(&flow.server) {
            visit(flow);
        }
    })
}

/// The same, for those that lead to any address with the port of one of `servers`.
pub(crate) fn on_ports_of(
    servers: &BTreeSet<SocketAddr>,
    mut visit: impl FnMut(TrackedFlow),
) -> io::Result<()> {
    let mut socket = NetlinkSocket::new();
    // The kernel walks its whole table for each request, so one serves all that share a port. Some
    // kernels would invert a test of the address for IPv6 anyway.
    for (family, port) in families_and_ports(servers) {
        let mut request = Request::new().op_get_dump(&header(family));
        request
            .encode()
            .nested_tuple_reply()
            .nested_tuple_proto()
            .push_proto_num(libc::IPPROTO_TCP as u8)
            .push_proto_src_port(port)
            .end_nested()
            .end_nested()
            .nested_filter()
            .push_orig_flags(0)
            .push_reply_flags(BY_PROTOCOL | BY_SOURCE_PORT);
        let mut replies = socket.request(&request)?;
        while let Some((_, entry)) = replies.recv().transpose()? {
            if let Some(flow) = parse(&entry) {
                visit(flow);
            }
        }
    }
    Ok(())
}

fn families_and_ports(servers: &BTreeSet<SocketAddr>) -> BTreeSet<(u8, u16)> {
    let each = |server: &SocketAddr| (family_of(*server), server.port());
    servers.iter().map(each).collect()
}

fn family_of(address: SocketAddr) -> u8 {
    match address {
        SocketAddr::V4(_) => libc::AF_INET as u8,
        SocketAddr::V6(_) => libc::AF_INET6 as u8,
    }
}

fn header(family: u8) -> Nfgenmsg {
    Nfgenmsg {
        nfgen_family: family,
        ..Nfgenmsg::new()
    }
}

pub(crate) fn parse(entry: &IterableConntrackAttrs<'_>) -> Option<TrackedFlow> {
    const SYN_SENT: u8 = NfCtTcpState::SynSent as u8;
    const ESTABLISHED: u8 = NfCtTcpState::Established as u8;
    const CLOSE_WAIT: u8 = NfCtTcpState::CloseWait as u8;
    const CLOSE: u8 = NfCtTcpState::Close as u8;

    let tcp = entry.get_protoinfo().ok()?.get_protoinfo_tcp().ok()?;
    let phase = match tcp.get_tcp_state().ok()? {
        SYN_SENT => Phase::Connecting,
        // After a half-close, the client may still be waiting for its reply.
        ESTABLISHED | CLOSE_WAIT => Phase::Open,
        CLOSE => Phase::Reset,
        _ => Phase::Closing,
    };
    let original = entry.get_tuple_orig().ok()?;
    let has_zone = entry.get_zone().is_ok() || original.get_tuple_zone().is_ok();
    let (client, dialled) = ends(original)?;
    let (server, _) = ends(entry.get_tuple_reply().ok()?)?;
    Some(TrackedFlow {
        client,
        dialled,
        server,
        phase,
        has_zone,
    })
}

/// The source and the destination.
fn ends(tuple: IterableTupleAttrs<'_>) -> Option<(SocketAddr, SocketAddr)> {
    let ips = tuple.get_tuple_ip().ok()?;
    let ports = tuple.get_tuple_proto().ok()?;
    let (source, destination): (IpAddr, IpAddr) = match ips.get_ip_v4_src() {
        Ok(source) => (source.into(), ips.get_ip_v4_dst().ok()?.into()),
        Err(_) => (
            ips.get_ip_v6_src().ok()?.into(),
            ips.get_ip_v6_dst().ok()?.into(),
        ),
    };
    Some((
        (source, ports.get_proto_src_port().ok()?).into(),
        (destination, ports.get_proto_dst_port().ok()?).into(),
    ))
}

/// Makes conntrack forget the flow, so that NAT chooses anew for its next packet.
pub(crate) fn forget(flow: TrackedFlow, socket: &mut NetlinkSocket) -> io::Result<()> {
    let mut request = Request::new().op_get_do(&header(family_of(flow.client)));
    let ips = request.encode().nested_tuple_orig().nested_tuple_ip();
    let ips = match (flow.client.ip(), flow.dialled.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ips.push_ip_v4_src(from).push_ip_v4_dst(to),
        (IpAddr::V6(from), IpAddr::V6(to)) => ips.push_ip_v6_src(from).push_ip_v6_dst(to),
        _ => return Ok(()),
    };
    ips.end_nested()
        .nested_tuple_proto()
        .push_proto_num(libc::IPPROTO_TCP as u8)
        .push_proto_src_port(flow.client.port())
        .push_proto_dst_port(flow.dialled.port());
    Ok(socket.request(&Delete(request.payload()))?.recv_ack()?)
}

/// netlink-bindings 0.3.5 lacks this request. Its payload is that of a `get`.
struct Delete<'a>(&'a [u8]);

impl NetlinkRequest for Delete<'_> {
    type ReplyType<'buf> = ();

    fn protocol(&self) -> Protocol {
        Protocol::Raw {
            protonum: libc::NETLINK_NETFILTER as u16,
            request_type: DELETE,
        }
    }

    fn flags(&self) -> u16 {
        0
    }

    fn payload(&self) -> &[u8] {
        self.0
    }

    fn decode_reply(_: &[u8]) {}
}
