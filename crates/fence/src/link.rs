//! Sends a packet straight onto a neighbour's link, past netfilter and tc.
#![expect(
    unsafe_code,
    reason = "no well-kept crate builds a packet socket's address or sets its options"
)]

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use netlink_bindings::rt_neigh::{Ndmsg, Request};
use netlink_socket2::NetlinkSocket;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

#[derive(Clone, Copy)]
pub(crate) struct Neighbour {
    interface: i32,
    mac: [u8; 6],
}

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

/// It has no protocol, and so receives nothing.
pub(crate) struct LinkSocket(Socket);

impl LinkSocket {
    pub(crate) fn open() -> io::Result<LinkSocket> {
        let socket = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
        socket.set_nonblocking(true)?;
        let on: libc::c_int = 1;
        // SAFETY: the pointer and the length are those of `on`, which outlives the call.
        let result = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                libc::PACKET_QDISC_BYPASS,
                (&raw const on).cast(),
                size_of_val(&on) as libc::socklen_t,
            )
        };
        if result != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(LinkSocket(socket))
    }

    /// `packet` starts with an IP header of the family of `ip`.
    pub(crate) fn send(&self, packet: &[u8], ip: IpAddr, to: Neighbour) -> io::Result<()> {
        let protocol = match ip {
            IpAddr::V4(_) => libc::ETH_P_IP,
            IpAddr::V6(_) => libc::ETH_P_IPV6,
        };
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
        let address = unsafe { SockAddr::new(storage, length) };
        self.0.send_to(packet, &address).map(drop)
    }
}
