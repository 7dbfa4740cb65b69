//! The ways in which a probe can fail, and the words for them.

use std::fmt::{self, Display, Formatter};
use std::io;

/// Why a new connection to a backend fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConnectFailure {
    Refused,
    /// They are dropped, or a firewall says that they are prohibited.
    SynsUnanswered,
    HandshakeStalls,
    HandshakeBroken,
    Certificate(CertificateFault),
    /// The certificate lacks this name, which the kubelet uses.
    LacksName(Box<str>),
}

impl Display for ConnectFailure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            ConnectFailure::Refused => f.write_str("connections are refused"),
            ConnectFailure::SynsUnanswered => f.write_str("SYNs are dropped or prohibited"),
            ConnectFailure::HandshakeStalls => f.write_str("TLS handshakes hang"),
            ConnectFailure::HandshakeBroken => f.write_str("TLS handshakes are cut short"),
            ConnectFailure::Certificate(fault) => fault.fmt(f),
            ConnectFailure::LacksName(name) => write!(f, "certificate lacks the name {name}"),
        }
    }
}

/// Why a probe that reached the backend did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeFailure {
    /// A 5xx that lists these failing checks, of which there is at least one.
    Checks(Vec<Check>),
    /// A 5xx that lists none.
    Status(u16),
    Tls(io::ErrorKind),
    /// The connection closed, or the reply was not HTTP.
    Http,
    ReplyTooLarge,
}

impl ProbeFailure {
    pub fn blames_etcd(&self) -> bool {
        matches!(self, ProbeFailure::Checks(checks) if checks.iter().any(Check::is_of_etcd))
    }
}

impl Display for ProbeFailure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            ProbeFailure::Checks(checks) => match &checks[..] {
                [] => f.write_str("a check fails"),
                [only] => write!(f, "[-]{only}"),
                [first, second] => write!(f, "[-]{first} [-]{second}"),
                [first, second, more @ ..] => {
                    write!(f, "[-]{first} [-]{second} and {} more", more.len())
                }
            },
            ProbeFailure::Status(status) => write!(f, "/readyz answers {status}"),
            ProbeFailure::Tls(kind) => write!(f, "TLS: {kind}"),
            ProbeFailure::Http => f.write_str("HTTP: the reply is cut short or malformed"),
            ProbeFailure::ReplyTooLarge => f.write_str("the reply is over 64 KiB"),
        }
    }
}

/// One of the checks that `/readyz` lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Check {
    Etcd,
    EtcdReadiness,
    Shutdown,
    /// Any other. No decision depends on its name, which is kept for the operator.
    Other(Box<str>),
}

impl Check {
    /// `name` must already be safe to print.
    pub fn named(name: &str) -> Check {
        match name {
            "etcd" => Check::Etcd,
            "etcd-readiness" => Check::EtcdReadiness,
            "shutdown" => Check::Shutdown,
            other => Check::Other(other.into()),
        }
    }

    fn is_of_etcd(&self) -> bool {
        matches!(self, Check::Etcd | Check::EtcdReadiness)
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Check::Etcd => "etcd",
            Check::EtcdReadiness => "etcd-readiness",
            Check::Shutdown => "shutdown",
            Check::Other(name) => name,
        })
    }
}

/// Why a backend's certificate was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CertificateFault {
    Expired,
    NotValidYet,
    NameMissing,
    UnknownIssuer,
    Unusable,
}

impl Display for CertificateFault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            CertificateFault::Expired => "certificate has expired",
            CertificateFault::NotValidYet => "certificate is not valid yet",
            CertificateFault::NameMissing => "certificate lacks the name",
            CertificateFault::UnknownIssuer => "certificate from another CA",
            CertificateFault::Unusable => "certificate is unusable",
        })
    }
}
