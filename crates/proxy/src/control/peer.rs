//! Tells which process a client is, by the cgroup of its socket. Unlike a search of `/proc`, that needs no privilege.

use std::collections::VecDeque;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

use crate::data::Flow;
use crate::input::plain;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_CGROUP_ID: u16 = 21;
/// A `nlmsghdr` and an `inet_diag_msg`, after which the attributes start.
const REPLY_HEAD: usize = 16 + 72;
const MOST_CGROUPS_SEARCHED: usize = 2000;

pub(crate) struct Peer {
    address: Option<SocketAddr>,
    cgroup: Option<u64>,
}

impl Peer {
    pub(crate) fn of(flow: &Flow) -> Peer {
        let address = flow.client.peer_addr().ok();
        Peer { address, cgroup: address.zip(flow.client.local_addr().ok()).and_then(|(from, to)| cgroup_of(from, to)) }
    }

    /// The process, if it is alone in its cgroup or leads a service; otherwise the address. This blocks.
    pub(super) fn name(&self) -> String {
        let address = || self.address.map_or("unknown".into(), |address| address.to_string());
        self.process().unwrap_or_else(address)
    }

    fn process(&self) -> Option<String> {
        let folder = find_cgroup(self.cgroup?)?;
        let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
        match members.lines().collect::<Vec<_>>()[..] {
            [pid] if pid != "0" => {
                Some(format!("{}[{pid}]", fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim()))
            }
            _ => folder.file_name()?.to_str().filter(|name| name.ends_with(".service")).map(String::from),
        }
        .map(|name| plain(&name))
    }
}

/// Asks `sock_diag(7)` about the socket that connects `from` to `to`. Linux 5.9 and later give its cgroup.
fn cgroup_of(from: SocketAddr, to: SocketAddr) -> Option<u64> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = if from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let request = [
        // nlmsghdr: length, type, flags, then sequence and port.
        &72u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // inet_diag_req_v2: family, protocol, any state, the socket's ends, any interface, no cookie.
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &octets(from.ip()),
        &octets(to.ip()),
        &[0; 4],
        &[0xff; 8],
    ];
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG)).ok()?;
    send(&socket, &request.concat(), SendFlags::DONTWAIT).ok()?;
    let mut reply = [0; 512];
    let (length, _) = recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return None;
    }
    let mut attributes = reply.get(REPLY_HEAD..length)?;
    while let [a, b, c, d, value @ ..] = attributes {
        if u16::from_ne_bytes([*c, *d]) == INET_DIAG_CGROUP_ID {
            return value.first_chunk().copied().map(u64::from_ne_bytes);
        }
        attributes = attributes.get(usize::from(u16::from_ne_bytes([*a, *b])).max(4).next_multiple_of(4)..)?;
    }
    None
}

/// A cgroup's id is its folder's inode number. Services are near the top, so the search is by breadth.
fn find_cgroup(id: u64) -> Option<PathBuf> {
    let root = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .map(PathBuf::from)
        .into_iter()
        .find(|it| it.join("cgroup.controllers").exists());
    let mut queue = VecDeque::from_iter(root);
    for _ in 0..MOST_CGROUPS_SEARCHED {
        let entries = fs::read_dir(queue.pop_front()?).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            if entry.ino() == id {
                return Some(entry.path());
            }
            queue.push_back(entry.path());
        }
    }
    None
}
