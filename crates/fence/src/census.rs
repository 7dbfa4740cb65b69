//! Counts the open flows that lead to each master, but for kube-lifeline's own.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use netlink_bindings::inet_diag::{ReqV2, Request, TcpState};
use netlink_socket2::NetlinkSocket;

use crate::flows::{self, Phase};
use crate::message::Signature;

/// `INET_DIAG_TCLASS`, with which the kernel also gives a socket's priority, as its class.
const WITH_CLASS: u8 = 1 << (6 - 1);

pub(crate) fn count(
    servers: &BTreeSet<SocketAddr>,
    own: Signature,
) -> io::Result<BTreeMap<SocketAddr, usize>> {
    let own_ports = own_ports(servers, own)?;
    let mut counts: BTreeMap<_, _> = servers.iter().map(|&server| (server, 0)).collect();
    flows::leading_to(servers, |flow| {
        let is_own = flow.dialled == flow.server && own_ports.contains(&flow.client.port());
        if flow.phase == Phase::Open && !is_own {
            *counts.entry(flow.server).or_default() += 1;
        }
    })?;
    Ok(counts)
}

/// The local ports of the probes and the relayed connections, of every proxy on this node.
fn own_ports(servers: &BTreeSet<SocketAddr>, own: Signature) -> io::Result<BTreeSet<u16>> {
    let mut socket = NetlinkSocket::new();
    let mut ports = BTreeSet::new();
    for (family, port) in flows::families_and_ports(servers) {
        let mut wanted = ReqV2 {
            family,
            protocol: libc::IPPROTO_TCP as u8,
            ext: WITH_CLASS,
            states: 1 << TcpState::Established as u32,
            ..ReqV2::new()
        };
        wanted.sockid.set_dport(port);
        let request = Request::new().op_tcp_diag_dump(&wanted);
        let mut replies = socket.request(&request)?;
        while let Some((found, details)) = replies.recv().transpose()? {
            let class = details.get_class_id();
            if class.is_ok_and(|class| class == own.priority) {
                ports.insert(found.sockid.sport());
            }
        }
    }
    Ok(ports)
}
