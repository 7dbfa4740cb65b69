//! Which of this host's links leads to which address of a pod, by rtnetlink and with no `setns`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::net::IpAddr;

use netlink_bindings::traits::{NetlinkRequest, Protocol};
use netlink_bindings::{rt_addr, rt_link};
use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use socket2::{Domain, Socket, Type};

use crate::client::Neighbour;
use crate::{attribute, sockopt};

const HEADER: usize = 16;
/// The kernel sends no more at once.
const LONGEST_REPLY: usize = 32 << 10;
/// Of one namespace. A pod may be allowed to add its own.
const MOST_ADDRESSES: usize = 1 << 16;
const SKIP_STATISTICS: u32 = 1 << 3;
const NETNSA_NSID: u16 = 1;
const NETNSA_PID: u16 = 2;

/// This host's number for another network namespace.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NamespaceId(i32);

pub(super) struct Links {
    /// In each namespace, the indexes of our links' far ends, each with that of its near end.
    peers: BTreeMap<NamespaceId, BTreeMap<u32, i32>>,
}

impl Links {
    pub(super) fn list() -> io::Result<Links> {
        let mut request = rt_link::Request::new().op_getlink_dump(&rt_link::Ifinfomsg::new());
        request.encode().push_ext_mask(SKIP_STATISTICS);
        let mut peers = BTreeMap::<_, BTreeMap<_, _>>::new();
        ask(&request, usize::MAX, |(header, link)| {
            if let Some((namespace, peer)) = far_end(&link) {
                let far_ends = peers.entry(namespace).or_default();
                far_ends.insert(peer, header.ifi_index);
            }
        })?;
        Ok(Links { peers })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    /// That of the process, if a link leads to it.
    pub(super) fn namespace_of(&self, pid: i32) -> Option<NamespaceId> {
        let family = vec![0; 4];
        let request = GetNamespaceId(attribute::push(family, NETNSA_PID, &pid.to_ne_bytes()));
        let mut found = None;
        ask(&request, 1, |id| found = id).ok()?;
        found.filter(|id| self.peers.contains_key(id))
    }

    /// The way to each of `wanted` that is on the far end of a link.
    pub(super) fn leading_to(
        &self,
        namespace: NamespaceId,
        wanted: &BTreeSet<IpAddr>,
    ) -> io::Result<BTreeMap<IpAddr, Neighbour>> {
        let mut found = BTreeMap::new();
        for (ip, peer) in addresses(Some(namespace))? {
            if let Some(&interface) = self.peers[&namespace].get(&peer)
                && wanted.contains(&ip)
            {
                let mac = mac_of(namespace, peer)?;
                found.insert(ip, Neighbour { interface, mac });
            }
        }
        Ok(found)
    }
}

/// Each with the index of its interface. With `None`, they are this host's.
pub(super) fn addresses(namespace: Option<NamespaceId>) -> io::Result<BTreeMap<IpAddr, u32>> {
    let mut request = rt_addr::Request::new().op_getaddr_dump(&rt_addr::Ifaddrmsg::new());
    if let Some(NamespaceId(id)) = namespace {
        request.encode().push_target_netnsid(&id.to_ne_bytes());
    }
    let mut found = BTreeMap::new();
    ask(&request, MOST_ADDRESSES, |(header, entry)| {
        found.extend(ip_of(&entry).map(|ip| (ip, header.ifa_index)));
    })?;
    Ok(found)
}

/// On a point-to-point link, the second attribute is the peer's.
pub(super) fn ip_of(entry: &rt_addr::IterableAddrAttrs<'_>) -> Option<IpAddr> {
    entry.get_local().or_else(|_| entry.get_address()).ok()
}

/// Its namespace and its index there, if it is in another.
pub(super) fn far_end(link: &rt_link::IterableLinkAttrs<'_>) -> Option<(NamespaceId, u32)> {
    let namespace = NamespaceId(link.get_link_netnsid().ok()?);
    Some((namespace, link.get_link().ok()?))
}

fn mac_of(NamespaceId(id): NamespaceId, interface: u32) -> io::Result<[u8; 6]> {
    let header = rt_link::Ifinfomsg {
        ifi_index: interface as i32,
        ..rt_link::Ifinfomsg::new()
    };
    let mut request = rt_link::Request::new().op_getlink_do(&header);
    request.encode().push_target_netnsid(id);
    let mut mac = None;
    ask(&request, 1, |(_, link)| {
        mac = link.get_address().ok().and_then(|mac| mac.try_into().ok());
    })?;
    Ok(mac.unwrap_or_default())
}

/// Visits up to `most` replies. The kernel lists another namespace's addresses only to a socket that
/// asks for strict checks, which netlink-socket2's cannot.
fn ask<Request: NetlinkRequest>(
    request: &Request,
    most: usize,
    mut visit: impl FnMut(Request::ReplyType<'_>),
) -> io::Result<()> {
    let Protocol::Raw { request_type, .. } = request.protocol() else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, None)?;
    sockopt::set(&socket, libc::SOL_NETLINK, libc::NETLINK_GET_STRICT_CHK, 1)?;
    let mut message = [&[0; HEADER], request.payload()].concat();
    let length = message.len() as u32;
    let mut header = NetlinkBuffer::new(&mut message);
    header.set_length(length);
    header.set_message_type(request_type);
    header.set_flags(request.flags() | NLM_F_REQUEST | NLM_F_ACK);
    socket.send(&message)?;

    let (mut datagram, mut visited) = (vec![0; LONGEST_REPLY], 0);
    while visited < most {
        let length = socket.read(&mut datagram)?;
        let end = visit_replies::<Request>(&datagram[..length], |reply| {
            visit(reply);
            visited += 1;
        });
        if let Some(result) = end {
            return result;
        }
    }
    Ok(())
}

/// Gives the request's result, if its last message is in this datagram.
pub(super) fn visit_replies<Request: NetlinkRequest>(
    mut datagram: &[u8],
    mut visit: impl FnMut(Request::ReplyType<'_>),
) -> Option<io::Result<()>> {
    loop {
        let reply = NetlinkBuffer::new_checked(datagram).ok()?;
        if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
            let code = reply.payload().first_chunk().copied();
            return Some(match code.map(i32::from_ne_bytes) {
                Some(0) | None => Ok(()),
                Some(code) => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
            });
        }
        visit(Request::decode_reply(reply.payload()));
        datagram = datagram.get((reply.length() as usize).next_multiple_of(4)..)?;
    }
}

/// netlink-bindings 0.3.5 lacks `RTM_GETNSID`.
pub(super) struct GetNamespaceId(Vec<u8>);

impl NetlinkRequest for GetNamespaceId {
    type ReplyType<'buf> = Option<NamespaceId>;

    fn protocol(&self) -> Protocol {
        Protocol::Raw {
            protonum: libc::NETLINK_ROUTE as u16,
            request_type: libc::RTM_GETNSID,
        }
    }

    fn flags(&self) -> u16 {
        0
    }

    fn payload(&self) -> &[u8] {
        &self.0
    }

    /// After the family comes one attribute: its length, its kind and its value.
    fn decode_reply(reply: &[u8]) -> Option<NamespaceId> {
        let id = reply.get(6..)?.strip_prefix(&NETNSA_NSID.to_ne_bytes())?;
        Some(NamespaceId(i32::from_ne_bytes(*id.first_chunk()?)))
    }
}
