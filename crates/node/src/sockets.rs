//! This host's TCP sockets, and the processes that hold them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use lifeline_problem::plain;
use procfs::ProcResult;
use procfs::net::TcpState;
use procfs::process::FDTarget;

pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub listening: bool,
    inode: u64,
}

pub struct Process {
    pub pid: i32,
    pub name: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

/// Those that are listening or established.
pub fn tcp_sockets() -> Vec<TcpSocket> {
    // By way of this process, since the unit hides /proc/net.
    let own = procfs::process::Process::myself();
    own.map_or(Vec::new(), |own| tcp_sockets_beside(own.pid))
}

/// The same, in the network namespace of any process.
pub(crate) fn tcp_sockets_beside(pid: i32) -> Vec<TcpSocket> {
    let Ok(process) = procfs::process::Process::new(pid) else {
        return Vec::new();
    };
    let canonical =
        |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let entries = [process.tcp(), process.tcp6()]
        .into_iter()
        .filter_map(Result::ok)
        .flatten();
    entries
        .filter(|entry| matches!(entry.state, TcpState::Listen | TcpState::Established))
        .map(|entry| TcpSocket {
            local: canonical(entry.local_address),
            remote: canonical(entry.remote_address),
            listening: entry.state == TcpState::Listen,
            inode: entry.inode,
        })
        .collect()
}

/// Of this process's sockets.
pub(crate) fn own_inodes() -> BTreeSet<u64> {
    socket_inodes(procfs::process::Process::myself()).collect()
}

fn socket_inodes(process: ProcResult<procfs::process::Process>) -> impl Iterator<Item = u64> {
    let descriptors = process
        .and_then(|process| process.fd())
        .into_iter()
        .flatten();
    descriptors.filter_map(|descriptor| match descriptor.ok()?.target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    })
}

pub fn processes() -> impl Iterator<Item = Process> {
    let all = procfs::process::all_processes().into_iter().flatten();
    all.filter_map(|process| {
        let stat = process.ok()?.stat().ok()?;
        Some(Process {
            pid: stat.pid,
            name: plain(&stat.comm),
        })
    })
}

impl Process {
    /// Without root, this finds none for other users' processes.
    pub fn first_held<'a>(&self, sockets: &'a [TcpSocket]) -> Option<&'a TcpSocket> {
        socket_inodes(procfs::process::Process::new(self.pid))
            .find_map(|inode| sockets.iter().find(|socket| socket.inode == inode))
    }
}
