//! Counts the open flows that lead to each master, but for kube-lifeline's own.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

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
    let host = HostSockets::to(servers, own)?;
    let mut counts: BTreeMap<_, _> = servers.iter().map(|&server| (server, 0)).collect();
    flows::leading_to(servers, |flow| {
        // Conntrack cannot tell a probe, and keeps one that met a dead master for minutes.
        let may_be_own = flow.dialled == flow.server && host.addresses.contains(&flow.client.ip());
        if flow.phase == Phase::Open && (!may_be_own || host.others.contains(&flow.client)) {
            *counts.entry(flow.server).or_default() += 1;
        }
    })?;
    Ok(counts)
}

/// The local ends of this host's sockets that are connected to the masters' ports.
#[derive(Default)]
struct HostSockets {
    addresses: BTreeSet<IpAddr>,
    /// Those that belong to no kube-lifeline.
    others: BTreeSet<SocketAddr>,
}

impl HostSockets {
    fn to(servers: &BTreeSet<SocketAddr>, own: Signature) -> io::Result<HostSockets> {
        let mut found = HostSockets::default();
        let mut socket = NetlinkSocket::new();
        for port in BTreeSet::from_iter(servers.iter().map(SocketAddr::port)) {
            found.add(libc::AF_INET, port, own, &mut socket)?;
            // Java dials IPv4 from such sockets too. A kernel may lack them.
            _ = found.add(libc::AF_INET6, port, own, &mut socket);
        }
        Ok(found)
    }

    fn add(
        &mut self,
        family: i32,
        port: u16,
        own: Signature,
        socket: &mut NetlinkSocket,
    ) -> io::Result<()> {
        let mut wanted = ReqV2 {
            family: family as u8,
            protocol: libc::IPPROTO_TCP as u8,
            ext: WITH_CLASS,
            states: 1 << TcpState::Established as u32 | 1 << TcpState::SynSent as u32,
            ..ReqV2::new()
        };
        wanted.sockid.set_dport(port);
        let request = Request::new().op_tcp_diag_dump(&wanted);
        let mut replies = socket.request(&request)?;
        while let Some((found, details)) = replies.recv().transpose()? {
            let ip = match found.sockid.src {
                [a, b, c, d, ..] if family == libc::AF_INET => IpAddr::from([a, b, c, d]),
                octets => IpAddr::from(octets).to_canonical(),
            };
            self.addresses.insert(ip);
            if details.get_class_id().ok() != Some(own.priority) {
                self.others.insert((ip, found.sockid.sport()).into());
            }
        }
        Ok(())
    }
}
