//! The eBPF program that changes the address in a `connect`. In C, for IPv4:
//!
//! ```c
//! if (ctx->user_ip4 == FROM_IP && ctx->user_port == FROM_PORT && ctx->protocol == IPPROTO_TCP
//!     && bpf_ktime_get_boot_ns() < lease_ends) {
//!     ctx->user_ip4 = TO_IP, ctx->user_port = TO_PORT;
//!     __sync_fetch_and_add(&count, 1);
//! }
//! return 1;
//! ```
//!
//! It is assembled here, with the addresses in it. A compiled one would need clang, and a loader.

use std::net::{IpAddr, SocketAddr};

use super::bpf::{Cell, ConnectHook, Instruction};
use crate::message::Detour;

/// Offsets in `struct bpf_sock_addr`.
const USER_IP4: i16 = 4;
const USER_IP6: i16 = 8;
const USER_PORT: i16 = 24;
const PROTOCOL: i16 = 36;

/// Opcodes. A word has 32 bits, and a long 64.
const COPY: u8 = 0xbf;
const SET_WORD: u8 = 0xb4;
const SET_LONG: u8 = 0x18;
const LOAD_WORD: u8 = 0x61;
const LOAD_LONG: u8 = 0x79;
const STORE_WORD: u8 = 0x63;
const ATOMIC_ADD_LONG: u8 = 0xdb;
const JUMP_UNLESS_WORD_IS: u8 = 0x56;
const JUMP_IF_AT_LEAST: u8 = 0x3d;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// Registers.
const RESULT: u8 = 0;
const ARGUMENT: u8 = 1;
const SCRATCH: u8 = 2;
const CONTEXT: u8 = 6;
/// In place of a source register, it asks for the address of a map's value.
const MAP_VALUE: u8 = 2;

const KTIME_GET_BOOT_NS: u32 = 125;
const PROCEED: u32 = 1;

pub(super) fn assemble(
    detour: Detour,
    hook: ConnectHook,
    lease_ends: &Cell,
    count: &Cell,
) -> Vec<Instruction> {
    let mut code = vec![instruction(COPY, CONTEXT, ARGUMENT, 0, 0)];
    let is_tcp = (PROTOCOL, libc::IPPROTO_TCP as u32);
    for (field, value) in fields(detour.from, hook).into_iter().chain([is_tcp]) {
        code.push(instruction(LOAD_WORD, SCRATCH, CONTEXT, field, 0));
        code.push(instruction(JUMP_UNLESS_WORD_IS, SCRATCH, 0, 0, value));
    }
    code.push(instruction(CALL, 0, 0, 0, KTIME_GET_BOOT_NS));
    code.extend(address_of(lease_ends));
    code.push(instruction(LOAD_LONG, SCRATCH, SCRATCH, 0, 0));
    code.push(instruction(JUMP_IF_AT_LEAST, RESULT, SCRATCH, 0, 0));

    for (field, value) in fields(detour.to, hook) {
        code.push(instruction(SET_WORD, SCRATCH, 0, 0, value));
        code.push(instruction(STORE_WORD, CONTEXT, SCRATCH, field, 0));
    }
    code.extend(address_of(count));
    code.push(instruction(SET_WORD, RESULT, 0, 0, 1));
    code.push(instruction(ATOMIC_ADD_LONG, SCRATCH, RESULT, 0, 0));

    // Every jump leads here.
    for (after, each) in (0..).zip(code.iter_mut().rev()) {
        if [JUMP_UNLESS_WORD_IS, JUMP_IF_AT_LEAST].contains(&each.code) {
            each.offset = after;
        }
    }
    code.push(instruction(SET_WORD, RESULT, 0, 0, PROCEED));
    code.push(instruction(EXIT, 0, 0, 0, 0));
    code
}

/// The words that hold an address, by their offsets. An IPv6 socket has an IPv4 address as mapped.
fn fields(address: SocketAddr, hook: ConnectHook) -> Vec<(i16, u32)> {
    let (start, octets) = match (address.ip(), hook) {
        (IpAddr::V4(ip), ConnectHook::Connect4) => (USER_IP4, ip.octets().to_vec()),
        (IpAddr::V4(ip), ConnectHook::Connect6) => {
            (USER_IP6, ip.to_ipv6_mapped().octets().to_vec())
        }
        (IpAddr::V6(ip), _) => (USER_IP6, ip.octets().to_vec()),
    };
    let words = octets.as_chunks().0.iter().copied().map(u32::from_ne_bytes);
    let port = (USER_PORT, address.port().to_be().into());
    (start..).step_by(4).zip(words).chain([port]).collect()
}

fn address_of(cell: &Cell) -> [Instruction; 2] {
    let descriptor = cell.descriptor() as u32;
    let second_half = instruction(0, 0, 0, 0, 0);
    [
        instruction(SET_LONG, SCRATCH, MAP_VALUE, 0, descriptor),
        second_half,
    ]
}

fn instruction(code: u8, target: u8, source: u8, offset: i16, immediate: u32) -> Instruction {
    Instruction {
        code,
        // In C they are bit fields, whose order is the machine's.
        registers: if cfg!(target_endian = "little") {
            source << 4 | target
        } else {
            target << 4 | source
        },
        offset,
        immediate,
    }
}
