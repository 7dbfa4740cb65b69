//! The words for a backend's condition and for why a connection is cut, shared by logs, metrics and `status`.

use std::fmt;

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
}

impl Verdict {
    pub const ALL: [Verdict; 9] = [
        Self::Ready,
        Self::Unknown,
        Self::Slow,
        Self::Unreachable,
        Self::Frozen,
        Self::NotReady,
        Self::ShuttingDown,
        Self::Retired,
        Self::Foreign,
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
        }
    }

    /// Whether the backend is known to be unable to serve.
    pub fn is_bad(self) -> bool {
        !matches!(self, Self::Ready | Self::Unknown | Self::Slow | Self::Retired)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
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
    DeadFlow,
    /// The preferred backend is steady again.
    Preferred,
    Rebalance,
}

impl Cause {
    pub const ALL: [Cause; 8] = [
        Self::Unreachable,
        Self::Frozen,
        Self::NotReady,
        Self::ShuttingDown,
        Self::Retired,
        Self::DeadFlow,
        Self::Preferred,
        Self::Rebalance,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unreachable => Verdict::Unreachable.name(),
            Self::Frozen => Verdict::Frozen.name(),
            Self::NotReady => Verdict::NotReady.name(),
            Self::ShuttingDown => Verdict::ShuttingDown.name(),
            Self::Retired => Verdict::Retired.name(),
            Self::DeadFlow => "dead flow",
            Self::Preferred => "preferred",
            Self::Rebalance => "rebalance",
        }
    }
}
