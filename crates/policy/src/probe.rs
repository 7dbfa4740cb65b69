//! The questions that a backend can be asked, and how each can end.

use std::time::Duration;

use crate::failure::{CertificateFault, ProbeFailure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// An HTTP/2 PING on the kept connection. One that times out closes that connection.
    Ping,
    /// `/readyz` on the kept connection, which it opens if there is none. It is large both ways.
    Readyz,
    /// A read that is never cached, on the kept HTTP/2 connection.
    Read,
    /// A second read beside one that hangs. Only the first can show that etcd is merely slow.
    Reread,
    /// A new connection, and one large request on it. If that is answered, it becomes the kept one.
    Handshake,
    /// Connect, half-close, and wait for the process to close too. No packet of it is large.
    Eof,
    /// One SYN between two PINGs. It asks only the kernel, so it costs the apiserver nothing.
    RoutineSyn,
}

impl Probe {
    /// Whether it cancels the backend's probe of the same kind that is in flight.
    pub fn cancels_its_kind(self) -> bool {
        self != Probe::Eof
    }
}

/// How a probe ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It passed.
    Ready,
    /// An answer that says nothing of readiness, such as 401 or 403.
    Denied(u16),
    Failed(ProbeFailure),
    /// `shutdown` is the only failing check.
    ShuttingDown,
    Refused,
    /// The certificate did not verify.
    Foreign(CertificateFault),
    /// It timed out, or found no route.
    Unanswered,
    /// It could not be sent, or its connection closed under it. That says nothing about the
    /// backend.
    NotSent,
}

/// How a SYN probe, half a TCP handshake, ended. One that gets no answer is not reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SynOutcome {
    Accepted { took: Duration },
    Refused,
    NotSent,
}
