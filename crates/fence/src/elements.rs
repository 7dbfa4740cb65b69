//! The keys of the sets, as the kernel lays them out: each part is padded to four bytes.

use std::net::{IpAddr, SocketAddr};

use netlink_bindings::nftables::IterableSetelemListAttrs;

pub(crate) fn in_registers(address: SocketAddr) -> Vec<u8> {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    [&ip[..], &address.port().to_be_bytes(), &[0, 0]].concat()
}

/// Those in one message of a set's listing.
pub(crate) fn keys(listing: &IterableSetelemListAttrs<'_>) -> Vec<Vec<u8>> {
    let Ok(elements) = listing.get_elements() else {
        return Vec::new();
    };
    let elements = elements.get_elem();
    let keys = elements.filter_map(|each| Some(each.get_key().ok()?.get_value().ok()?.to_vec()));
    keys.collect()
}

/// From a key of an address and a port.
pub(crate) fn address(key: &[u8]) -> Option<SocketAddr> {
    let (address, &[high, low, ..]) = key.split_last_chunk::<4>()?;
    Some((ip(address)?, u16::from_be_bytes([high, low])).into())
}

/// From a key of two addresses and a port.
pub(crate) fn client_and_server(key: &[u8]) -> Option<(IpAddr, SocketAddr)> {
    let (client, server) = key.split_at(key.len().checked_sub(4)? / 2);
    Some((ip(client)?, address(server)?))
}

fn ip(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}
