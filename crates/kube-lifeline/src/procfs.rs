//! This host's TCP sockets, and the processes that hold them.

use std::fmt;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use lifeline_proxy::input::plain;

pub(crate) struct TcpSocket {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) listening: bool,
    inode: u64,
}

pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) name: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

/// Those that are listening or established.
pub(crate) fn tcp_sockets() -> Vec<TcpSocket> {
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default());
    let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, state @ ("01" | "0A"), _, _, _, _, _, inode, ..] => Some(TcpSocket {
            local: address(local)?,
            remote: address(remote)?,
            listening: state == "0A",
            inode: inode.parse().ok()?,
        }),
        _ => None,
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect()
}

/// The kernel prints an address as 32-bit words in this machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(words.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

pub(crate) fn processes() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        Some(Process { pid, name: plain(fs::read_to_string(entry.path().join("comm")).ok()?.trim()) })
    })
}

impl Process {
    /// Without root, this is false for other users' processes.
    pub(crate) fn holds(&self, socket: &TcpSocket) -> bool {
        let target = format!("socket:[{}]", socket.inode);
        let mut descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten().flatten();
        descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|link| link.as_os_str() == &*target))
    }
}
