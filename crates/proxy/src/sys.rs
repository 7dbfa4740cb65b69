//! The calls that need Linux's or glibc's own interfaces. All `unsafe` code in the shipped binary is here.
#![expect(unsafe_code, reason = "no safe crate reads TCP_INFO, adopts an inherited descriptor, or trims the heap")]

use std::io;
use std::mem::offset_of;
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

use lifeline_policy::{Keepalive, Outstanding, Socket};
use socket2::{SockRef, TcpKeepalive};

pub(crate) fn read_socket(socket: &impl AsFd) -> Option<Socket> {
    // SAFETY: `tcp_info` is made of integers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the descriptor is borrowed for the call, and the kernel writes at most `length` bytes.
    if unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length) } != 0 {
        return None;
    }
    // Kernels before 5.4 do not report the window. There, only unsent bytes with none in flight show it closed.
    let window_known = length as usize > offset_of!(libc::tcp_info, tcpi_snd_wnd);
    let outstanding = match (info.tcpi_unacked > 0, info.tcpi_notsent_bytes > 0) {
        (false, false) => Outstanding::Nothing,
        _ if window_known && info.tcpi_snd_wnd == 0 => Outstanding::WindowClosed,
        (false, true) if !window_known || info.tcpi_snd_wnd < info.tcpi_snd_mss => Outstanding::WindowClosed,
        // Unsent bytes beside an open window have no route, which is as good as lost.
        _ => Outstanding::Unacknowledged,
    };
    let ago = |milliseconds: u32| Duration::from_millis(milliseconds.into());
    Some(Socket {
        outstanding,
        backlog: false,
        // A segment with data in it can skip the kernel's note of the last ACK.
        since_ack: ago(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv)),
        since_sent: ago(info.tcpi_last_data_sent),
        since_received: ago(info.tcpi_last_data_recv),
        round_trip: Duration::from_micros(info.tcpi_rtt.into()),
    })
}

/// Sends small writes at once, and repeats a lost one at an even pace. With the usual doubling, the 5 s of a dead flow
/// hold five tries, and at 10% loss one write in 100,000 would lose them all. With this they hold ten.
pub(crate) fn make_prompt(socket: &impl AsFd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    // A kernel that lacks the option, such as a sandbox's, is only slower to retransmit.
    _ = socket.set_tcp_thin_linear_timeouts(true);
    socket.set_tcp_nodelay(true)
}

pub(crate) fn keep_alive(socket: &impl AsFd, Keepalive { idle, interval, count }: Keepalive) -> io::Result<()> {
    SockRef::from(socket)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(count))
}

/// Makes the close of this socket an RST. That can only fail on a socket that is dead already.
pub(crate) fn reset_on_close(socket: &impl AsFd) {
    _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

/// glibc keeps freed memory, and in a heap for each thread, so one burst of clients would show in the process for good.
pub(crate) fn release_memory() {
    // SAFETY: neither call takes a pointer, and both hold the allocator's locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::malloc_trim(0);
    }
}

/// Takes over a listening socket that systemd passed in. Call it once for each descriptor.
pub fn inherit_listener(fd: RawFd) -> io::Result<TcpListener> {
    // SAFETY: under the socket activation protocol the descriptor is open, and nothing else in the process owns it.
    let listener = unsafe { TcpListener::from_raw_fd(fd) };
    listener.local_addr()?;
    Ok(listener)
}
