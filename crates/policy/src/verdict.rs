//! The words for a backend's condition, its evidence and its remedy, and for why a connection is
//! cut. Logs, metrics and `status` share them.

use std::fmt;

use crate::failure::{CertificateFault, ConnectFailure, ProbeFailure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ready,
    Unknown,
    Slow,
    Unreachable,
    Frozen,
    NotReady,
    ShuttingDown,
    Retired,
    Foreign,
    NotAccepting,
    MtuBlackhole,
    RejectsNode,
    OddAnswer,
    Unroutable,
    QueueFull,
    Drained,
}

impl Verdict {
    pub const ALL: [Verdict; 16] = [
        Self::Ready,
        Self::Unknown,
        Self::Slow,
        Self::Unreachable,
        Self::Frozen,
        Self::NotReady,
        Self::ShuttingDown,
        Self::Retired,
        Self::Foreign,
        Self::NotAccepting,
        Self::MtuBlackhole,
        Self::RejectsNode,
        Self::OddAnswer,
        Self::Unroutable,
        Self::QueueFull,
        Self::Drained,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Unknown => "unknown",
            Self::Slow => "slow",
            Self::Unreachable => "unreachable",
            Self::Frozen => "frozen",
            Self::NotReady => "not ready",
            Self::ShuttingDown => "shutting down",
            Self::Retired => "retired",
            Self::Foreign => "foreign",
            Self::NotAccepting => "not accepting",
            Self::MtuBlackhole => "mtu blackhole",
            Self::RejectsNode => "rejects node",
            Self::OddAnswer => "odd answer",
            Self::Unroutable => "unroutable",
            Self::QueueFull => "queue full",
            Self::Drained => "drained",
        }
    }

    /// `None` for a verdict that only another release knows.
    pub fn from_name(name: &str) -> Option<Verdict> {
        Verdict::ALL
            .into_iter()
            .find(|verdict| verdict.name() == name)
    }

    /// What to do about one master, while others are well.
    pub fn remedy(self, evidence: &Evidence) -> &'static str {
        match self {
            Self::Unreachable => "check that machine and the path to it",
            Self::Unroutable => "give this node a route for that address family, or ignore it",
            Self::Frozen | Self::Slow => {
                "check that apiserver's process, its load, and its link to etcd"
            }
            Self::NotReady if *evidence == Evidence::ReadHangs => {
                "check that master's link to etcd, and its own member of etcd"
            }
            Self::NotReady => "read that apiserver's log for the failing check",
            Self::QueueFull => {
                "find what fills this node's priority level there, such as a slow webhook: \
                 see /debug/api_priority_and_fairness/dump_requests on that apiserver"
            }
            Self::Foreign | Self::NotAccepting => match evidence {
                Evidence::NewConnections(failure) => remedy_for_new_connections(failure),
                _ => "look again in a few seconds, when a probe has found the cause",
            },
            Self::MtuBlackhole => {
                "lower the MTU or clamp the MSS on the way to it, and let ICMP's \"too big\" through"
            }
            Self::RejectsNode => {
                "compare its --client-ca-file, its authorisation and its clock with the other masters'"
            }
            Self::OddAnswer | Self::Unknown => match evidence {
                Evidence::AloneIn(429) | Evidence::Denied(429) => {
                    "check its load, and any rate limit in front of it"
                }
                _ => "check that this address is an apiserver, and not a gateway or a login page",
            },
            Self::ShuttingDown | Self::Ready => {
                "expected during a restart or a roll; else start that apiserver"
            }
            Self::Retired => {
                "expected during a roll: its clients move once another master is ready"
            }
            Self::Drained => "when the work on it is done, run `kubectl lifeline undrain`",
        }
    }
}

fn remedy_for_new_connections(failure: &ConnectFailure) -> &'static str {
    use CertificateFault::{Expired, NameMissing, NotValidYet, UnknownIssuer, Unusable};
    match failure {
        ConnectFailure::Refused => {
            "check that its apiserver runs, and the firewalls on that master and on the way to it"
        }
        ConnectFailure::SynsUnanswered => {
            "check the firewalls on that master and on the way to it, and its conntrack table"
        }
        ConnectFailure::HandshakeStalls | ConnectFailure::HandshakeBroken => {
            "check that apiserver's limit on open files, its load, and anything that inspects TLS"
        }
        ConnectFailure::Certificate(Expired | NotValidYet) => {
            "renew its certificate, as with `kubeadm certs renew apiserver`, and check the clocks"
        }
        ConnectFailure::Certificate(NameMissing) | ConnectFailure::LacksName(_) => {
            "issue its certificate again with that name, as in kubeadm's certSANs"
        }
        ConnectFailure::Certificate(UnknownIssuer | Unusable) => {
            "check that the address still serves this cluster, and then the CA and the clock"
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a verdict rests on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Evidence {
    NotProbedYet,
    Passes,
    /// `/readyz` gave this status, which says nothing of readiness.
    Denied(u16),
    /// It gave this status, while another backend gave 200.
    AloneIn(u16),
    ProbeLate,
    /// No other probe is late, so the cause may be this node's own queue.
    ReadLate,
    /// The kernel answers, and the process does not.
    ProcessSilent,
    KernelSilent,
    Failed(ProbeFailure),
    ShutdownCheck,
    OutOfDiscovery,
    OperatorsWish,
    /// The cluster lists it, and this node gets there only by way of another address.
    OutOfReach,
    /// It fails, and the cluster lists another master in its place.
    Replaced,
    /// `/readyz` is late too, or blames etcd.
    ReadHangs,
    /// `/readyz`, which no queue holds up, passes meanwhile.
    ReadQueued,
    ReadThrottled,
    LargePacketsLost,
    NoRoute,
    NewConnections(ConnectFailure),
    BeforeUpgrade,
}

impl Evidence {
    pub fn blames_etcd(&self) -> bool {
        match self {
            Evidence::Failed(failure) => failure.blames_etcd(),
            other => *other == Evidence::ReadHangs,
        }
    }

    /// Whether it may be true of this node's identity alone, and so say nothing of pods.
    pub(crate) fn is_about_this_node(&self) -> bool {
        matches!(
            self,
            Evidence::ReadLate
                | Evidence::AloneIn(429)
                | Evidence::NewConnections(ConnectFailure::LacksName(_))
        )
    }

    pub fn blames_credentials(&self) -> bool {
        matches!(self, Evidence::Denied(401 | 403))
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Evidence::NotProbedYet => f.write_str("waiting for a probe"),
            Evidence::Passes => f.write_str("/readyz passes"),
            Evidence::Denied(status) => write!(f, "/readyz answers {status}"),
            Evidence::AloneIn(status) => write!(f, "it alone answers {status}"),
            Evidence::ProbeLate => f.write_str("a probe is over 1 s late"),
            Evidence::ReadLate => f.write_str("a read is over 1 s late"),
            Evidence::ProcessSilent => f.write_str("TCP is up, no byte comes"),
            Evidence::KernelSilent => f.write_str("no ACK, no answer to SYNs"),
            Evidence::Failed(failure) => failure.fmt(f),
            Evidence::ShutdownCheck => f.write_str("[-]shutdown"),
            Evidence::OutOfDiscovery => f.write_str("out of discovery"),
            Evidence::OperatorsWish => f.write_str("by an operator"),
            Evidence::OutOfReach => f.write_str("no direct way there"),
            Evidence::Replaced => f.write_str("another has its place"),
            Evidence::ReadHangs => f.write_str("a read from etcd hangs"),
            Evidence::ReadQueued => f.write_str("requests wait in its queue"),
            Evidence::ReadThrottled => f.write_str("its queue answers 429"),
            Evidence::LargePacketsLost => f.write_str("large packets are lost"),
            Evidence::NoRoute => f.write_str("no route for its family"),
            Evidence::NewConnections(failure) => failure.fmt(f),
            Evidence::BeforeUpgrade => f.write_str("as before the upgrade"),
        }
    }
}

/// Why a connection is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Unreachable,
    Frozen,
    NotReady,
    ShuttingDown,
    Retired,
    MtuBlackhole,
    RejectsNode,
    QueueFull,
    DeadFlow,
    Drained,
    /// The preferred backend is steady again.
    Preferred,
    Rebalance,
    /// The proxy itself is about to exit.
    Stopping,
}

impl Cause {
    pub const ALL: [Cause; 13] = [
        Self::Unreachable,
        Self::Frozen,
        Self::NotReady,
        Self::ShuttingDown,
        Self::Retired,
        Self::MtuBlackhole,
        Self::RejectsNode,
        Self::QueueFull,
        Self::DeadFlow,
        Self::Drained,
        Self::Preferred,
        Self::Rebalance,
        Self::Stopping,
    ];

    /// `None` for a cause that only another release knows.
    pub fn from_name(name: &str) -> Option<Cause> {
        Cause::ALL.into_iter().find(|cause| cause.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Unreachable => Verdict::Unreachable.name(),
            Self::Frozen => Verdict::Frozen.name(),
            Self::NotReady => Verdict::NotReady.name(),
            Self::ShuttingDown => Verdict::ShuttingDown.name(),
            Self::Retired => Verdict::Retired.name(),
            Self::MtuBlackhole => Verdict::MtuBlackhole.name(),
            Self::RejectsNode => Verdict::RejectsNode.name(),
            Self::QueueFull => Verdict::QueueFull.name(),
            Self::DeadFlow => "dead flow",
            Self::Drained => Verdict::Drained.name(),
            Self::Preferred => "preferred",
            Self::Rebalance => "rebalance",
            Self::Stopping => "stopping",
        }
    }

    /// Whether a fault calls for the cut, and not just a preference.
    pub fn is_fault(self) -> bool {
        !matches!(
            self,
            Self::Drained | Self::Preferred | Self::Rebalance | Self::Stopping
        )
    }
}
