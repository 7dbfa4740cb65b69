//! The calls that need Linux's or glibc's own interfaces. All `unsafe` code in the proxy's process
//! is here.
#![expect(
    unsafe_code,
    reason = "no safe crate reads TCP_INFO or SO_MEMINFO, passes descriptors to an `exec`, or trims the heap"
)]

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use lifeline_policy::{Exchanges, Outstanding, SocketState};

/// A socket option's value, and how many bytes of it this kernel knows.
///
/// # Safety
///
/// `T` must be made of integers alone.
unsafe fn get_option<T>(
    socket: &impl AsFd,
    level: libc::c_int,
    name: libc::c_int,
) -> Option<(T, usize)> {
    // SAFETY: zero is a valid integer.
    let mut value: T = unsafe { std::mem::zeroed() };
    let mut length = size_of::<T>() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the descriptor is borrowed for the call, and the kernel writes at most `length`
    // bytes.
    let result = unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut length) };
    (result == 0).then_some((value, length as usize))
}

/// What the kernel has spent on bytes that are unread, unsent or unacknowledged.
pub(crate) fn queued_memory(socket: &impl AsFd) -> usize {
    // SAFETY: it is an array of integers.
    let found = unsafe { get_option::<[u32; 9]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO) };
    let (figures, _) = found.unwrap_or_default();
    let queues = [libc::SK_MEMINFO_RMEM_ALLOC, libc::SK_MEMINFO_WMEM_QUEUED];
    queues.iter().map(|&at| figures[at as usize] as usize).sum()
}

pub(crate) fn read_socket(socket: &impl AsFd) -> Option<SocketState> {
    // SAFETY: `tcp_info` is made of integers.
    let (info, length) =
        unsafe { get_option::<libc::tcp_info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }?;
    // Kernels before 5.4 do not report the window. There, only unsent bytes with none in flight
    // show it closed.
    let window_known = length > offset_of!(libc::tcp_info, tcpi_snd_wnd);
    let in_flight = info.tcpi_unacked > 0;
    let unsent = info.tcpi_notsent_bytes > 0;
    let outstanding = match (in_flight, unsent) {
        (false, false) => Outstanding::Nothing,
        _ if window_known && info.tcpi_snd_wnd == 0 => Outstanding::WindowClosed,
        (false, true) if !window_known || info.tcpi_snd_wnd < info.tcpi_snd_mss => {
            Outstanding::WindowClosed
        }
        // Unsent bytes beside an open window have no route, which is as good as lost.
        _ => Outstanding::Unacknowledged,
    };
    let ago = |milliseconds: u32| Duration::from_millis(milliseconds.into());
    Some(SocketState {
        outstanding,
        backlog: false,
        exchanges: Exchanges::default(),
        // A segment with data in it can skip the kernel's note of the last ACK.
        since_ack: ago(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv)),
        since_sent: ago(info.tcpi_last_data_sent),
        since_received: ago(info.tcpi_last_data_recv),
        round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        // The kernel gives the largest number until it has a sample.
        shortest_round_trip: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
        retransmit_timeout: Duration::from_micros(info.tcpi_rto.into()),
        // Bytes that could never be sent, for want of a route, are counted under probes.
        retries: u32::from(info.tcpi_retransmits) + u32::from(info.tcpi_probes),
        retransmitted: info.tcpi_total_retrans,
        until_next_try: None,
    })
}

/// glibc keeps freed memory, and in a heap for each thread, so one burst of clients would show in
/// the process for good.
pub(crate) fn release_memory() {
    // SAFETY: neither call takes a pointer, and both hold the allocator's locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::malloc_trim(0);
    }
}

/// Held while a descriptor's `FD_CLOEXEC` is tested and set, or is cleared for an `exec`.
static INHERITABLE: Mutex<()> = Mutex::new(());

/// Takes over a descriptor from systemd or from the last binary.
///
/// The number comes from outside, so this refuses any descriptor that has an owner here already.
pub fn inherit(fd: RawFd) -> io::Result<OwnedFd> {
    let _one_at_a_time = INHERITABLE.lock();
    // SAFETY: it takes no pointer, and fails for a descriptor that is not open.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    if flags < 0 || flags & libc::FD_CLOEXEC != 0 || fd <= libc::STDERR_FILENO {
        return Err(io::Error::other(format!(
            "descriptor {fd} was not passed to this process"
        )));
    }
    set_flags(fd, libc::FD_CLOEXEC)?;
    // SAFETY: it is open, and had no owner. Every descriptor that this process opens has
    // `FD_CLOEXEC`, and so does one that has been through here before.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn set_flags(fd: RawFd, flags: libc::c_int) -> io::Result<()> {
    // SAFETY: it takes no pointer, and fails for a descriptor that is not open.
    match unsafe { libc::fcntl(fd, libc::F_SETFD, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Replaces the program, and leaves it `kept`. It must call [`unblock_signals`] once it handles
/// them. If this returns, nothing has changed.
pub fn exec(command: &mut Command, kept: &[RawFd]) -> io::Error {
    // Between the `exec` and the new handlers, any of them would end the process.
    mask_signals(libc::SIG_BLOCK);
    let _no_inheriting = INHERITABLE.lock();
    let inheritable = kept.iter().try_for_each(|&fd| set_flags(fd, 0));
    let error = inheritable.err().unwrap_or_else(|| command.exec());
    for &fd in kept {
        _ = set_flags(fd, libc::FD_CLOEXEC);
    }
    // SAFETY: it installs no handler. The standard library has reset this one for the new program.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    unblock_signals();
    error
}

pub fn unblock_signals() {
    mask_signals(libc::SIG_UNBLOCK);
}

fn mask_signals(how: libc::c_int) {
    // SAFETY: the set is made of integers, is emptied before its use, and outlives each call.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR2] {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(how, &set, std::ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::IntoRawFd;

    use super::*;

    #[test]
    fn only_a_descriptor_with_no_owner_is_inherited_and_only_once() {
        let owned = File::open("/dev/null").unwrap();
        for fd in [owned.as_raw_fd(), libc::STDIN_FILENO, -1, RawFd::MAX] {
            assert!(inherit(fd).is_err(), "{fd}");
        }
        // Like one that has come through an `exec`, a plain duplicate lacks `FD_CLOEXEC`.
        let passed = rustix::io::dup(&owned).unwrap().into_raw_fd();
        let first = inherit(passed);
        assert!(first.is_ok() && inherit(passed).is_err());
    }
}
