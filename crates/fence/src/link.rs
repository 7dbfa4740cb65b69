//! Packet sockets, which send and read on a link itself, past netfilter and tc.
#![expect(
    unsafe_code,
    reason = "no well-kept crate builds or reads a packet socket's address"
)]

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use netlink_bindings::rt_neigh::{Ndmsg, Request};
use netlink_socket2::NetlinkSocket;
use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

use crate::client::Neighbour;
use crate::sockopt;

/// Room for a few thousand segments, while the reader waits for the processor.
const RECEIVE_BUFFER: i32 = 1 << 20;

/// Those whose Ethernet address the kernel knows now.
pub(crate) fn neighbours() -> io::Result<BTreeMap<IpAddr, Neighbour>> {
    let request = Request::new().op_getneigh_dump(&Ndmsg::new());
    let mut socket = NetlinkSocket::new();
    let mut replies = socket.request(&request)?;
    let mut found = BTreeMap::new();
    while let Some((header, entry)) = replies.recv().transpose()? {
        if let (Ok(ip), Ok(mac)) = (entry.get_dst(), entry.get_lladdr())
            && let Ok(mac) = mac.try_into()
            && header.ndm_state & libc::NUD_NOARP == 0
        {
            let interface = header.ndm_ifindex;
            found.insert(ip, Neighbour { interface, mac });
        }
    }
    Ok(found)
}

/// It receives nothing until it listens.
pub(crate) struct LinkSocket(Socket);

/// A packet that a [`LinkSocket`] has seen.
pub(crate) struct Received {
    pub(crate) length: usize,
    pub(crate) is_leaving: bool,
    /// For one that is arriving, this is its sender.
    pub(crate) link: Neighbour,
}

impl LinkSocket {
    pub(crate) fn open() -> io::Result<LinkSocket> {
        let socket = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
        socket.set_nonblocking(true)?;
        sockopt::set(&socket, libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, 1)?;
        Ok(LinkSocket(socket))
    }

    /// On every link, in both directions.
    pub(crate) fn listen(filter: &[SockFilter]) -> io::Result<LinkSocket> {
        let LinkSocket(socket) = LinkSocket::open()?;
        socket.attach_filter(filter)?;
        // It fails in a user namespace, and the usual buffer then has to do.
        _ = sockopt::set(
            &socket,
            libc::SOL_SOCKET,
            libc::SO_RCVBUFFORCE,
            RECEIVE_BUFFER,
        );
        let every_link = Neighbour {
            interface: 0,
            mac: [0; 6],
        };
        socket.bind(&address(libc::ETH_P_ALL, every_link))?;
        Ok(LinkSocket(socket))
    }

    pub(crate) fn replace_filter(&self, filter: &[SockFilter]) -> io::Result<()> {
        self.0.attach_filter(filter)
    }

    /// `packet` starts with an IP header of the family of `ip`.
    pub(crate) fn send(&self, packet: &[u8], ip: IpAddr, to: Neighbour) -> io::Result<()> {
        let protocol = match ip {
            IpAddr::V4(_) => libc::ETH_P_IP,
            IpAddr::V6(_) => libc::ETH_P_IPV6,
        };
        self.0.send_to(packet, &address(protocol, to)).map(drop)
    }

    /// Fills `packet` from its IP header on.
    pub(crate) fn receive(&self, packet: &mut [u8]) -> io::Result<Received> {
        // SAFETY: all zeros is a value of `sockaddr_ll`.
        let mut from: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        let mut room = size_of_val(&from) as libc::socklen_t;
        // SAFETY: each pointer comes with the length of what it points to, which outlives the call.
        let length = unsafe {
            libc::recvfrom(
                self.0.as_raw_fd(),
                packet.as_mut_ptr().cast(),
                packet.len(),
                0,
                (&raw mut from).cast(),
                &raw mut room,
            )
        };
        let [mac @ .., _, _] = from.sll_addr;
        Ok(Received {
            length: length.try_into().map_err(|_| io::Error::last_os_error())?,
            is_leaving: from.sll_pkttype == libc::PACKET_OUTGOING,
            link: Neighbour {
                interface: from.sll_ifindex,
                mac,
            },
        })
    }
}

impl AsFd for LinkSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn address(protocol: i32, to: Neighbour) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the `sockaddr_*` types, and all zeros is a value of it.
    let link = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    link.sll_family = libc::AF_PACKET as u16;
    link.sll_protocol = (protocol as u16).to_be();
    link.sll_ifindex = to.interface;
    link.sll_halen = to.mac.len() as u8;
    link.sll_addr[..to.mac.len()].copy_from_slice(&to.mac);
    let length = size_of::<libc::sockaddr_ll>() as libc::socklen_t;
    // SAFETY: the storage holds a whole `sockaddr_ll`, with its family, and that is its length.
    unsafe { SockAddr::new(storage, length) }
}
