//! The socket options that neither socket2 nor rustix has.
#![expect(unsafe_code, reason = "there is no other way to set them")]

use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;

pub(crate) fn set(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (pointer, length) = (&raw const value, size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and the length are those of `value`, which outlives the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer.cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
