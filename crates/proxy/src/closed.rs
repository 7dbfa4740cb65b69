//! Why a connection ended.

use std::io::{self, ErrorKind};

use lifeline_policy::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closed {
    /// Both sides finished in order.
    Finished,
    ClientReset,
    BackendReset,
    /// No dial succeeded while the client was held.
    NoBackend,
    /// Every backend has long refused connections, so the client got a TLS alert at once.
    Refused,
    /// The kernel gave up on the backend side, as it does after unanswered keepalives.
    TimedOut,
    /// At a limit, its tenant held more than its share of the connections or of the memory.
    OverShare,
    Cut(Cause),
}

impl Closed {
    /// One for each name.
    pub(crate) fn all() -> impl Iterator<Item = Closed> {
        let uncut = [
            Self::Finished,
            Self::ClientReset,
            Self::BackendReset,
            Self::NoBackend,
            Self::OverShare,
        ];
        uncut.into_iter().chain(Cause::ALL.map(Self::Cut))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::ClientReset => "client reset",
            Self::BackendReset => "backend reset",
            Self::NoBackend | Self::Refused => "no backend",
            Self::OverShare => "over share",
            Self::TimedOut => Cause::DeadFlow.name(),
            Self::Cut(cause) => cause.name(),
        }
    }

    pub(crate) fn by_backend(error: &io::Error) -> Closed {
        // On a timeout, Linux reports the last ICMP error instead, if there was one.
        match error.kind() {
            ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                Closed::TimedOut
            }
            _ => Closed::BackendReset,
        }
    }
}
