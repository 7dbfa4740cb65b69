//! Who has a port, who has a claim on it, and which one the proxy should take.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use lifeline_files::Host;
use lifeline_problem::Problem;
use socket2::{Domain, Socket, Type};

use crate::apiserver::LocalApiserver;
use crate::sockets::{self, Process, TcpSocket};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub const LISTEN: SocketAddr = SocketAddr::new(LOOPBACK, 6443);
/// For masters whose apiserver has the usual port.
pub const LISTEN_ELSEWHERE: SocketAddr = SocketAddr::new(LOOPBACK, 7443);
/// Room for every client on a node to come back at once.
const BACKLOG: i32 = 4096;

/// A listener that stands in the way.
pub struct Holder {
    address: SocketAddr,
    process: Option<Process>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Apiserver,
    Proxy,
    Systemd,
    Other,
    /// Only root can name another user's.
    Unknown,
}

impl Holder {
    pub fn of(wanted: SocketAddr) -> Option<Holder> {
        let socket = listener_on(wanted)?;
        let holders = sockets::processes()
            .filter(|process| process.first_held(std::slice::from_ref(&socket)).is_some());
        // systemd holds the socket too; the service behind it is the better name.
        let process = holders.max_by_key(|process| process.pid != 1);
        Some(Holder {
            address: socket.local,
            process,
        })
    }

    pub fn program(&self) -> Program {
        match self.process.as_ref().map(|process| process.name.as_str()) {
            Some("kube-apiserver") => Program::Apiserver,
            Some("kube-lifeline") => Program::Proxy,
            Some("systemd") => Program::Systemd,
            Some(_) => Program::Other,
            None => Program::Unknown,
        }
    }

    pub fn complaint(&self, wanted: SocketAddr) -> Problem {
        let who = match &self.process {
            Some(process) => process.to_string(),
            None => "a process that only root can name".into(),
        };
        let other = if wanted == LISTEN_ELSEWHERE {
            "another --listen".into()
        } else {
            format!("--listen {LISTEN_ELSEWHERE}")
        };
        let help = match self.program() {
            Program::Apiserver => {
                format!("start it with --bind-address=<this node's IP>, or use {other}")
            }
            Program::Proxy => "a proxy is running already; see `kube-lifeline status`".into(),
            Program::Systemd | Program::Other | Program::Unknown => {
                format!("stop it, or use {other}")
            }
        };
        Problem::new(
            format!("cannot listen on {wanted}: {who} holds {}", self.address),
            help,
        )
    }
}

fn listener_on(address: SocketAddr) -> Option<TcpSocket> {
    let mut all = sockets::tcp_sockets().into_iter();
    all.find(|socket| socket.listening && overlap(socket.local, address))
}

pub(crate) fn is_listened_on(address: SocketAddr) -> bool {
    listener_on(address).is_some()
}

fn overlap(one: SocketAddr, other: SocketAddr) -> bool {
    // [::] covers IPv4 too.
    let covers = |wide: SocketAddr, narrow: SocketAddr| {
        wide.ip().is_unspecified() && (wide.is_ipv6() || narrow.is_ipv4())
    };
    one.port() == other.port()
        && (one.ip() == other.ip() || covers(one, other) || covers(other, one))
}

/// An apiserver that finds its port taken exits, so its claim counts even while it is down. A
/// manifest that is unclear claims nothing.
pub fn check_unclaimed(address: SocketAddr, host: &Host) -> Result<(), Problem> {
    let Some(apiserver) = LocalApiserver::find(host).filter(|found| found.claims(address)) else {
        return Ok(());
    };
    let manifest = apiserver.manifest.display();
    Err(Problem::new(
        format!(
            "will not listen on {address}: the apiserver in {manifest} claims {}",
            apiserver.binds().unwrap_or_default()
        ),
        format!(
            "use --listen {LISTEN_ELSEWHERE}, or start the apiserver with --bind-address=<this node's IP>"
        ),
    ))
}

/// What this host's apiserver means for the proxy's usual address.
pub enum UsualPort {
    Claimed(String),
    Held(SocketAddr),
    LeftFree(String),
    Unclear,
    NoApiserver,
}

impl UsualPort {
    pub fn survey(host: &Host) -> UsualPort {
        let running = Holder::of(LISTEN).filter(|holder| holder.program() == Program::Apiserver);
        match (LocalApiserver::find(host), running) {
            (Some(apiserver), _) if apiserver.claims(LISTEN) => {
                UsualPort::Claimed(apiserver.binds().unwrap_or_default())
            }
            (_, Some(holder)) => UsualPort::Held(holder.address),
            (Some(apiserver), None) => apiserver
                .binds()
                .map_or(UsualPort::Unclear, UsualPort::LeftFree),
            (None, None) => UsualPort::NoApiserver,
        }
    }

    pub fn address_for_proxy(&self) -> SocketAddr {
        match self {
            UsualPort::Claimed(_) | UsualPort::Held(_) | UsualPort::Unclear => LISTEN_ELSEWHERE,
            UsualPort::LeftFree(_) | UsualPort::NoApiserver => LISTEN,
        }
    }
}

impl fmt::Display for UsualPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            UsualPort::Claimed(address) => write!(f, "this host's apiserver claims {address}"),
            UsualPort::Held(address) => write!(f, "this host's apiserver holds {address}"),
            UsualPort::LeftFree(address) => write!(f, "this host's apiserver binds only {address}"),
            UsualPort::Unclear => f.write_str("this host's apiserver may claim any port"),
            UsualPort::NoApiserver => f.write_str("this host has no apiserver"),
        }
    }
}

/// It reads no file, and does not block.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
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
pub fn explain(address: SocketAddr, error: &io::Error) -> Problem {
    let help = match (error.kind(), Holder::of(address)) {
        (ErrorKind::AddrInUse, Some(holder)) => return holder.complaint(address),
        (ErrorKind::PermissionDenied, _) => "use a port of 1024 or higher, or systemd's socket",
        _ => "give --listen an address that this host has, and a free port",
    };
    Problem::new(format!("cannot listen on {address}: {error}"), help)
}
