//! The headers of a TCP segment: those that the tap reads, and those that the fence forges.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, PacketBuilder, PacketBuilderStep};
use etherparse::{Ipv6Header, TcpHeader};

/// The longest IPv4 header, and the fixed part of a TCP header.
pub(crate) const LONGEST_HEADERS: usize = 60 + TcpHeader::MIN_LEN;
const TTL: u8 = 64;
const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Segment {
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
    pub(crate) ttl: u8,
    pub(crate) sequence: u32,
    /// `None` for the SYN that opens a flow.
    pub(crate) acknowledgement: Option<u32>,
    pub(crate) payload_length: u32,
    /// Whether it has a FIN.
    pub(crate) is_last: bool,
}

impl Segment {
    /// `packet` starts with its IP header. `None` too for a reset, which needs no answer.
    pub(crate) fn parse(packet: &[u8]) -> Option<Segment> {
        let ip = IpHeader::parse(packet)?;
        // etherparse would want the options too, which the tap does not take.
        let tcp: &[u8; TcpHeader::MIN_LEN] = packet.get(ip.length..)?.first_chunk()?;
        let port = |at: usize| u16::from_be_bytes([tcp[at], tcp[at + 1]]);
        let number = |at: usize| u32::from(port(at)) << 16 | u32::from(port(at + 2));
        let acknowledgement = match tcp[13] & (SYN | RST | ACK) {
            SYN => None,
            ACK => Some(number(8)),
            _ => return None,
        };
        let tcp_length = u16::from(tcp[12] >> 4) * 4;
        Some(Segment {
            source: (ip.source, port(0)).into(),
            destination: (ip.destination, port(2)).into(),
            ttl: ip.ttl,
            sequence: number(4),
            acknowledgement,
            payload_length: ip.payload_length.saturating_sub(tcp_length).into(),
            is_last: tcp[13] & FIN != 0,
        })
    }

    /// The sequence number after its last byte.
    pub(crate) fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.payload_length)
    }

    /// The one reset that its sender takes now. The addresses are those that the sender knows.
    pub(crate) fn reset(&self, from: SocketAddr, to: SocketAddr) -> Option<Vec<u8>> {
        match self.acknowledgement {
            Some(expected) => reset(from, to, expected),
            None => bytes_of(forge(from, to, 0)?.rst().ack(self.sequence.wrapping_add(1))),
        }
    }
}

struct IpHeader {
    source: IpAddr,
    destination: IpAddr,
    ttl: u8,
    length: usize,
    payload_length: u16,
}

impl IpHeader {
    /// `None` unless a TCP header comes next.
    fn parse(packet: &[u8]) -> Option<IpHeader> {
        if let Ok(v4) = Ipv4HeaderSlice::from_slice(packet) {
            let is_tcp = v4.protocol() == IpNumber::TCP && v4.fragments_offset().value() == 0;
            return is_tcp.then(|| IpHeader {
                source: v4.source_addr().into(),
                destination: v4.destination_addr().into(),
                ttl: v4.ttl(),
                length: v4.slice().len(),
                payload_length: v4.payload_len().unwrap_or(0),
            });
        }
        let v6 = Ipv6HeaderSlice::from_slice(packet).ok()?;
        (v6.next_header() == IpNumber::TCP).then(|| IpHeader {
            source: v6.source_addr().into(),
            destination: v6.destination_addr().into(),
            ttl: v6.hop_limit(),
            length: Ipv6Header::LEN,
            payload_length: v6.payload_length(),
        })
    }
}

/// With its IP header.
pub(crate) fn reset(from: SocketAddr, to: SocketAddr, sequence: u32) -> Option<Vec<u8>> {
    bytes_of(forge(from, to, sequence)?.rst())
}

/// With its IP header. The table's rules know it by its sequence number and its window of zero.
pub(crate) fn bare_ack(from: SocketAddr, to: SocketAddr, acknowledgement: u32) -> Option<Vec<u8>> {
    let sequence = 0;
    bytes_of(forge(from, to, sequence)?.ack(acknowledgement))
}

fn forge(from: SocketAddr, to: SocketAddr, sequence: u32) -> Option<PacketBuilderStep<TcpHeader>> {
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), TTL),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), TTL),
        _ => return None,
    };
    let window = 0;
    Some(ip.tcp(from.port(), to.port(), sequence, window))
}

fn bytes_of(tcp: PacketBuilderStep<TcpHeader>) -> Option<Vec<u8>> {
    let mut packet = Vec::new();
    tcp.write(&mut packet, &[]).ok()?;
    Some(packet)
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketHeaders, TransportHeader};

    use super::*;

    const ENDS: [[&str; 2]; 2] = [
        ["10.244.0.2:40000", "10.96.0.1:443"],
        ["[fd00:244::2]:40000", "[fd00:96::1]:443"],
    ];

    fn numbers_of(reset: &[u8]) -> (bool, u32, Option<u32>) {
        let headers = PacketHeaders::from_ip_slice(reset).unwrap();
        let Some(TransportHeader::Tcp(tcp)) = headers.transport else {
            panic!("not TCP");
        };
        let acknowledgement = tcp.ack.then_some(tcp.acknowledgment_number);
        (tcp.rst, tcp.sequence_number, acknowledgement)
    }

    #[test]
    fn the_headers_alone_give_a_segment_and_its_exact_reset() {
        for ends in ENDS {
            let [pod, service] = ends.map(|end| end.parse::<SocketAddr>().unwrap());
            let mut packet = Vec::new();
            let tcp = forge(pod, service, 7).unwrap().ack(0x8000_0009);
            tcp.write(&mut packet, &[0; 300]).unwrap();
            let segment = Segment::parse(&packet[..packet.len() - 300]).unwrap();
            assert_eq!((segment.source, segment.destination), (pod, service));
            assert_eq!((segment.sequence, segment.payload_length), (7, 300));
            let reset = segment.reset(service, pod).unwrap();
            assert_eq!(numbers_of(&reset), (true, 0x8000_0009, None));
            assert_eq!(Segment::parse(&reset), None);

            let syn = bytes_of(forge(pod, service, u32::MAX).unwrap().syn()).unwrap();
            let refusal = Segment::parse(&syn).unwrap().reset(service, pod).unwrap();
            assert_eq!(numbers_of(&refusal), (true, 0, Some(0)));
        }
    }
}
