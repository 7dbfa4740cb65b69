//! What the plugin reads of a proxy's `/status`. It comes from a node, and may be of any release.

use std::fmt;
use std::net::SocketAddr;

use lifeline_policy::{Source, Verdict};
use lifeline_problem::plain;
use serde::Deserialize;

/// Safe to print.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "String")]
pub(crate) struct NodeText(String);

impl From<String> for NodeText {
    fn from(text: String) -> NodeText {
        NodeText(plain(&text))
    }
}

impl fmt::Display for NodeText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Deserialize)]
pub(crate) struct ProxyAnswer {
    pub(crate) diagnosis: OwnDiagnosis,
    pub(crate) version: NodeText,
    /// Times are on the node's own clock.
    pub(crate) now: f64,
    pub(crate) started_at: f64,
    pub(crate) observe_only: bool,
    pub(crate) backends: Vec<SeenBackend>,
    #[serde(default)]
    pub(crate) missing: Vec<SocketAddr>,
    #[serde(default)]
    pub(crate) behind_balancer: Vec<BalancedClient>,
    #[serde(default)]
    pub(crate) drains: SeenDrains,
    pub(crate) fence: Option<SeenFence>,
}

#[derive(Deserialize)]
pub(crate) struct OwnDiagnosis {
    pub(crate) health: OwnHealth,
    pub(crate) findings: Vec<OwnFinding>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OwnHealth {
    Healthy,
    Degraded,
    Down,
}

#[derive(Deserialize)]
pub(crate) struct OwnFinding {
    pub(crate) message: NodeText,
    pub(crate) remedy: NodeText,
}

#[derive(Deserialize)]
pub(crate) struct SeenBackend {
    pub(crate) address: SocketAddr,
    pub(crate) verdict: NodeText,
    pub(crate) since: f64,
    pub(crate) steady_since: Option<f64>,
    pub(crate) connections: u32,
    pub(crate) flows: Option<u32>,
    pub(crate) usable: bool,
    pub(crate) home: bool,
    sources: Vec<String>,
    #[serde(default)]
    pub(crate) load_balancer: bool,
    #[serde(default)]
    pub(crate) drained: bool,
}

impl SeenBackend {
    /// Whether the cluster's own list has it.
    pub(crate) fn is_endpoint(&self) -> bool {
        self.sources.contains(&Source::Endpoints.to_string())
    }

    /// Whether the node takes it for a master that it ought to be able to use.
    pub(crate) fn is_master(&self) -> bool {
        let verdict = Verdict::from_name(&self.verdict.0);
        !self.load_balancer && !matches!(verdict, Some(Verdict::Retired | Verdict::Unroutable))
    }
}

#[derive(Deserialize)]
pub(crate) struct BalancedClient {
    pub(crate) address: SocketAddr,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct SeenDrains {
    pub(crate) watching: bool,
    pub(crate) problem: Option<NodeText>,
    pub(crate) span_seconds: f64,
}

#[derive(Deserialize)]
pub(crate) struct SeenFence {
    pub(crate) active: bool,
    pub(crate) problem: Option<NodeText>,
}

impl ProxyAnswer {
    pub(crate) fn has_working_fence(&self) -> bool {
        let works = |fence: &SeenFence| fence.active && fence.problem.is_none();
        self.fence.as_ref().is_some_and(works) && !self.observe_only
    }

    /// Why a drain would move none of its clients.
    pub(crate) fn why_deaf(&self) -> Option<String> {
        match &self.drains.problem {
            _ if self.observe_only => Some("its proxy only observes".into()),
            _ if self.drains.watching => None,
            Some(problem) => Some(problem.to_string()),
            None => Some(format!(
                "its proxy, {}, does not watch for drains",
                self.version
            )),
        }
    }
}
