//! The few commands of `bpf(2)` that the detour needs, with their arguments as `linux/bpf.h` has them.
#![expect(
    unsafe_code,
    reason = "a BPF library would bring an ELF loader, for a program of thirty instructions"
)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_ELEM: i32 = 1;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_ARRAY: u32 = 2;
const PROG_TYPE_CGROUP_SOCK_ADDR: u32 = 18;
const NAME: [u8; 16] = *b"kube_lifeline\0\0\0";

#[derive(Clone, Copy)]
pub(super) enum ConnectHook {
    Connect4 = 10,
    Connect6 = 11,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Instruction {
    pub(super) code: u8,
    pub(super) registers: u8,
    pub(super) offset: i16,
    pub(super) immediate: u32,
}

/// One number that a program and this process share.
pub(super) struct Cell(OwnedFd);

#[repr(C)]
struct Element {
    map: RawFd,
    padding: u32,
    key: u64,
    value: u64,
}

impl Cell {
    pub(super) fn new() -> io::Result<Cell> {
        let (key_size, value_size, entries) = (4, 8, 1);
        // SAFETY: these are the command's first fields, and none is a pointer.
        unsafe { open(MAP_CREATE, &[MAP_TYPE_ARRAY, key_size, value_size, entries]) }.map(Cell)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub(super) fn get(&self) -> io::Result<u64> {
        let mut value = 0;
        self.access(MAP_LOOKUP_ELEM, &mut value)?;
        Ok(value)
    }

    pub(super) fn set(&self, mut value: u64) -> io::Result<()> {
        self.access(MAP_UPDATE_ELEM, &mut value)
    }

    fn access(&self, command: i32, value: &mut u64) -> io::Result<()> {
        let key = 0_u32;
        let element = Element {
            map: self.descriptor(),
            padding: 0,
            key: (&raw const key).expose_provenance() as u64,
            value: std::ptr::from_mut(value).expose_provenance() as u64,
        };
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        unsafe { bpf(command, &element) }.map(drop)
    }
}

#[derive(Default)]
#[repr(C)]
struct Program {
    kind: u32,
    length: u32,
    instructions: u64,
    licence: u64,
    log_version_and_flags: [u32; 6],
    name: [u8; 16],
    interface: u32,
    hook: u32,
}

/// The program runs until the link that this gives is closed, as it is when this process ends.
pub(super) fn attach(
    code: &[Instruction],
    hook: ConnectHook,
    cgroup: BorrowedFd<'_>,
) -> io::Result<OwnedFd> {
    let program = Program {
        kind: PROG_TYPE_CGROUP_SOCK_ADDR,
        length: code.len() as u32,
        instructions: code.as_ptr().expose_provenance() as u64,
        licence: c"Apache-2.0".as_ptr().expose_provenance() as u64,
        name: NAME,
        hook: hook as u32,
        ..Program::default()
    };
    // SAFETY: `code` has that length and the licence ends in a zero. Both outlive the call.
    let program = unsafe { open(PROG_LOAD, &program) }?;
    let link = [program.as_raw_fd(), cgroup.as_raw_fd(), hook as i32];
    // SAFETY: these are the command's first fields, and none is a pointer.
    unsafe { open(LINK_CREATE, &link) }
}

/// # Safety
///
/// As for [`bpf`], and the command must give a new descriptor.
unsafe fn open<T>(command: i32, arguments: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the arguments, and nothing else has the descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, arguments)?)) }
}

/// # Safety
///
/// `arguments` must be a start of the command's, with no padding, and each pointer in it valid.
unsafe fn bpf<T>(command: i32, arguments: &T) -> io::Result<RawFd> {
    let pointer = std::ptr::from_ref(arguments);
    // SAFETY: the kernel reads that many bytes, and takes the other fields for zero.
    match unsafe { libc::syscall(libc::SYS_bpf, command, pointer, size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}
