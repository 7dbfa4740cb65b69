//! Who has a port, who has a claim on it, and which one the proxy should take.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use lifeline_proxy::discovery::LocalApiserver;
use socket2::{Domain, Socket, Type};

use crate::config::{LISTEN, LISTEN_ELSEWHERE};
use crate::error::Error;
use crate::procfs::{self, Process};

/// Room for every client on a node to come back at once.
const BACKLOG: i32 = 4096;

pub(crate) struct Holder {
    pub(crate) address: SocketAddr,
    pub(crate) process: Option<Process>,
}

impl Holder {
    /// The listener that stands in the way of `wanted`.
    pub(crate) fn of(wanted: SocketAddr) -> Option<Holder> {
        let overlaps = |other: SocketAddr| {
            let covers = |wide: SocketAddr, narrow: SocketAddr| {
                wide.ip().is_unspecified() && (wide.is_ipv6() || narrow.is_ipv4())
            };
            other.port() == wanted.port()
                && (other.ip() == wanted.ip() || covers(other, wanted) || covers(wanted, other))
        };
        let socket = procfs::tcp_sockets().into_iter().find(|socket| socket.listening && overlaps(socket.local))?;
        // systemd holds the socket too; the service behind it is the better name.
        let process =
            procfs::processes().filter(|process| process.holds(&socket)).max_by_key(|process| process.pid != 1);
        Some(Holder { address: socket.local, process })
    }

    pub(crate) fn is(&self, name: &str) -> bool {
        self.process.as_ref().is_some_and(|process| process.name == name)
    }

    pub(crate) fn complaint(&self, wanted: SocketAddr) -> Error {
        let who = self.process.as_ref().map_or("a process that only root can name".into(), Process::to_string);
        let other =
            if wanted == LISTEN_ELSEWHERE { "another --listen".into() } else { format!("--listen {LISTEN_ELSEWHERE}") };
        let help = if self.is("kube-apiserver") {
            format!("start it with --bind-address=<this node's IP>, or use {other}")
        } else if self.is("kube-lifeline") {
            "a proxy is running already; see `kube-lifeline status`".into()
        } else {
            format!("stop it, or use {other}")
        };
        Error::new(format!("cannot listen on {wanted}: {who} holds {}", self.address), help)
    }
}

/// An apiserver that finds its port taken exits, so its claim counts even while it is down.
pub(crate) fn check_unclaimed(address: SocketAddr, host_root: &Path) -> Result<(), Error> {
    match LocalApiserver::find(host_root).filter(|apiserver| apiserver.claims(address)) {
        Some(LocalApiserver { manifest, binds, .. }) => Err(Error::new(
            format!("will not listen on {address}: the apiserver in {} claims {binds}", manifest.display()),
            format!("use --listen {LISTEN_ELSEWHERE}, or start the apiserver with --bind-address=<this node's IP>"),
        )),
        None => Ok(()),
    }
}

/// The address for the proxy on this host, with the reason.
pub(crate) fn choose(host_root: &Path) -> (SocketAddr, String) {
    let running = Holder::of(LISTEN).filter(|holder| holder.is("kube-apiserver")).map(|holder| holder.address);
    match (LocalApiserver::find(host_root), running) {
        (Some(it), _) if it.claims(LISTEN) => (LISTEN_ELSEWHERE, format!("this host's apiserver claims {}", it.binds)),
        (_, Some(held)) => (LISTEN_ELSEWHERE, format!("this host's apiserver holds {held}")),
        (Some(it), None) => (LISTEN, format!("this host's apiserver binds only {}", it.binds)),
        (None, None) => (LISTEN, "this host has no apiserver".into()),
    }
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Why [`listen`] failed. This searches `/proc` for the port's owner.
pub(crate) fn explain(address: SocketAddr, error: &io::Error) -> Error {
    let help = match (error.kind(), Holder::of(address)) {
        (ErrorKind::AddrInUse, Some(holder)) => return holder.complaint(address),
        (ErrorKind::PermissionDenied, _) => "use a port of 1024 or higher, or systemd's socket",
        _ => "give --listen an address that this host has, and a free port",
    };
    Error::new(format!("cannot listen on {address}: {error}"), help)
}
