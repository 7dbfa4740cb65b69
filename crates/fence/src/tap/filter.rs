//! The classic BPF program that picks the tap's segments, and cuts each down to its headers.

use std::net::{IpAddr, SocketAddr};

use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP,
    BPF_LD, BPF_LDX, BPF_MEM, BPF_MISC, BPF_MSH, BPF_RET, BPF_ST, BPF_W, BPF_X, BPF_XOR,
};
use libc::{SKF_AD_IFINDEX, SKF_AD_OFF, SKF_AD_PROTOCOL};
use socket2::SockFilter;

use super::budget::Talker;

const BPF_TAX: u32 = 0x00;
const BPF_TXA: u32 = 0x80;
/// The program's scratch cells. An address is its last 32 bits.
const SOURCE_ADDRESS: u32 = 0;
const DESTINATION_ADDRESS: u32 = 1;
const SOURCE_PORT: u32 = 2;
const DESTINATION_PORT: u32 = 3;
const IP_HEADER_LENGTH: u32 = 4;
const TCP_HEADER_LENGTH: u32 = 20;

type Code = Vec<SockFilter>;

/// It passes the segments that go to one of `to` or come from one of `from`, but for those of
/// `muted`. It compares only a digest of each address, so a few others can pass too.
pub(super) fn program(to: &[SocketAddr], from: &[SocketAddr], muted: &[Talker]) -> Code {
    let load = |cell| statement(BPF_LD | BPF_MEM, cell);
    let digest_of = |address, port| {
        let port = [load(port), statement(BPF_MISC | BPF_TAX, 0)];
        let address = [load(address), statement(BPF_ALU | BPF_XOR | BPF_X, 0)];
        port.into_iter().chain(address).collect()
    };
    let mut outbound = vec![ancillary(SKF_AD_IFINDEX)];
    outbound.extend(drop_any(muted.iter().filter_map(Talker::link)));
    outbound.extend(pass_unless_muted(SOURCE_PORT, muted));
    let inbound = pass_unless_muted(DESTINATION_PORT, muted);
    let parts: [Code; 6] = [
        read_headers(),
        digest_of(DESTINATION_ADDRESS, DESTINATION_PORT),
        if_any(to.iter().map(digest).collect(), outbound),
        digest_of(SOURCE_ADDRESS, SOURCE_PORT),
        if_any(from.iter().map(digest).collect(), inbound),
        vec![discard()],
    ];
    parts.into_iter().flatten().collect()
}

fn digest(end: &SocketAddr) -> u32 {
    let last_bits = match end.ip() {
        IpAddr::V4(ip) => ip.to_bits(),
        IpAddr::V6(ip) => ip.to_bits() as u32,
    };
    last_bits ^ u32::from(end.port())
}

/// Fills the scratch cells, or drops a packet that is not TCP.
fn read_headers() -> Code {
    let store = |cell| statement(BPF_ST, cell);
    let of_family = |protocol_at, source_at, destination_at, length_to_x| {
        vec![
            statement(BPF_LD | BPF_B | BPF_ABS, protocol_at),
            skip_if(libc::IPPROTO_TCP as u32, 1),
            discard(),
            statement(BPF_LD | BPF_W | BPF_ABS, source_at),
            store(SOURCE_ADDRESS),
            statement(BPF_LD | BPF_W | BPF_ABS, destination_at),
            store(DESTINATION_ADDRESS),
            length_to_x,
        ]
    };
    let v4 = of_family(9, 12, 16, statement(BPF_LDX | BPF_B | BPF_MSH, 0));
    let v6 = of_family(6, 20, 36, statement(BPF_LDX | BPF_W | BPF_IMM, 40));

    let mut code = vec![
        ancillary(SKF_AD_PROTOCOL),
        skip_if(libc::ETH_P_IP as u32, 2),
        skip_if(libc::ETH_P_IPV6 as u32, v4.len() as u8 + 2),
        discard(),
    ];
    code.extend(v4);
    code.push(skip(v6.len()));
    code.extend(v6);
    code.extend([
        statement(BPF_LD | BPF_H | BPF_IND, 0),
        store(SOURCE_PORT),
        statement(BPF_LD | BPF_H | BPF_IND, 2),
        store(DESTINATION_PORT),
        statement(BPF_MISC | BPF_TXA, 0),
        store(IP_HEADER_LENGTH),
    ]);
    code
}

/// A filter's result is the number of bytes to keep.
fn pass_unless_muted(client_port: u32, muted: &[Talker]) -> Code {
    let mut code = vec![statement(BPF_LD | BPF_MEM, client_port)];
    code.extend(drop_any(muted.iter().filter_map(Talker::port)));
    code.extend([
        statement(BPF_LD | BPF_MEM, IP_HEADER_LENGTH),
        statement(BPF_ALU | BPF_ADD, TCP_HEADER_LENGTH),
        statement(BPF_RET | BPF_A, 0),
    ]);
    code
}

fn drop_any(values: impl Iterator<Item = u32>) -> Code {
    if_any(values.collect(), vec![discard()])
}

/// Runs `then` if the accumulator is one of `values`, of which there may be 255.
fn if_any(values: Vec<u32>, then: Code) -> Code {
    let tests = values.iter().zip((1..=values.len() as u8).rev());
    let mut code: Code = tests.map(|(&value, rest)| skip_if(value, rest)).collect();
    code.push(skip(then.len()));
    code.extend(then);
    code
}

fn statement(code: u32, constant: u32) -> SockFilter {
    SockFilter::new(code as u16, 0, 0, constant)
}

fn ancillary(field: i32) -> SockFilter {
    statement(BPF_LD | BPF_W | BPF_ABS, (SKF_AD_OFF + field) as u32)
}

fn skip_if(value: u32, count: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | BPF_JEQ) as u16, count, 0, value)
}

fn skip(count: usize) -> SockFilter {
    statement(BPF_JMP | BPF_JA, count as u32)
}

fn discard() -> SockFilter {
    statement(BPF_RET, 0)
}
