//! What `status` has found. It is also the JSON, each field of which is kept in later releases.

use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use crate::cluster::Annotation;
use crate::fleet::report::{OwnHealth, ProxyAnswer};
use crate::fleet::{AskedNode, Fleet};
use crate::masters::{self, MasterRow};

#[derive(Serialize)]
pub(super) struct Overview {
    /// Healthy, degraded or down, or unknown if no proxy has answered.
    pub(super) health: NodeState,
    pub(super) summary: String,
    pub(super) drained: Vec<IpAddr>,
    pub(super) masters: Vec<MasterRow>,
    pub(super) nodes: Vec<NodeRow>,
}

/// Gravest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub(super) enum NodeState {
    Down,
    Unprotected,
    Unknown,
    Degraded,
    Healthy,
}

impl From<NodeState> for &str {
    fn from(state: NodeState) -> &'static str {
        match state {
            NodeState::Down => "down",
            NodeState::Unprotected => "unprotected",
            NodeState::Unknown => "unknown",
            NodeState::Degraded => "degraded",
            NodeState::Healthy => "healthy",
        }
    }
}

#[derive(Serialize)]
pub(super) struct NodeRow {
    pub(super) name: String,
    pub(super) state: NodeState,
    pub(super) reasons: Vec<Complaint>,
    /// Worth knowing, and no fault.
    pub(super) notes: Vec<String>,
    /// One for each proxy on it.
    pub(super) versions: Vec<String>,
    pub(super) fence: bool,
    pub(super) home: Option<SocketAddr>,
    pub(super) connections: usize,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Complaint {
    pub(super) message: String,
    pub(super) remedy: String,
}

impl Overview {
    pub(super) fn of(fleet: &Fleet, annotation: Annotation) -> Overview {
        // The nodes themselves report one that cannot be read.
        let drains = annotation.unwrap_or_default();
        let masters = masters::rows(fleet, &drains);
        let nodes = Vec::from_iter(fleet.nodes.iter().map(NodeRow::of));
        let health = match nodes.iter().map(|node| node.state).min() {
            _ if !fleet.has_a_proxy() => NodeState::Unknown,
            Some(state @ (NodeState::Healthy | NodeState::Down)) => state,
            _ => NodeState::Degraded,
        };
        let healthy = nodes.iter().filter(|node| node.state == NodeState::Healthy);
        let good = masters::distinct(&masters).filter(|row| row.is_good());
        let summary = format!(
            "{} of {} nodes are healthy, and {} of {} masters are ready",
            healthy.count(),
            nodes.len(),
            good.count(),
            masters::distinct(&masters).count()
        );
        Overview {
            health,
            summary: if fleet.has_a_proxy() {
                summary
            } else {
                "no proxy has answered".into()
            },
            drained: drains.0.into_iter().collect(),
            masters,
            nodes,
        }
    }
}

impl NodeRow {
    fn of(node: &AskedNode) -> NodeRow {
        let proxies = node.proxies();
        let backends = || proxies.iter().flat_map(|proxy| &proxy.backends);
        let (state, reasons) = judge(node);
        let fence = proxies.iter().any(ProxyAnswer::has_working_fence);
        let mut notes = Vec::new();
        if matches!(state, NodeState::Healthy | NodeState::Degraded) {
            notes.extend(proxies.iter().filter_map(ProxyAnswer::why_deaf));
            notes.extend((!fence).then(|| "it has no working fence to free its pods".into()));
        }
        NodeRow {
            name: node.node.name.clone(),
            state,
            reasons,
            notes,
            versions: proxies.iter().map(|it| it.version.to_string()).collect(),
            fence,
            home: backends().find(|it| it.home).map(|it| it.address),
            connections: backends().map(|it| it.connections as usize).sum(),
        }
    }
}

fn judge(node: &AskedNode) -> (NodeState, Vec<Complaint>) {
    let complaint = |message: &str, remedy: &str| Complaint {
        message: message.into(),
        remedy: remedy.into(),
    };
    let proxies = match &node.answers {
        Ok(proxies) => proxies,
        Err(why) => {
            let remedy = "check that `kubectl port-forward` reaches that node, or run `kube-lifeline status` on it";
            return (NodeState::Unknown, vec![complaint(why, remedy)]);
        }
    };
    let unprotected = |message, remedy| (NodeState::Unprotected, vec![complaint(message, remedy)]);
    let diagnoses = || proxies.iter().map(|proxy| &proxy.diagnosis);
    let state = match diagnoses().map(|diagnosis| diagnosis.health).max() {
        None => {
            let remedy = "install it, or give --admin-port if it has another";
            return unprotected("no proxy runs there", remedy);
        }
        _ if proxies.iter().all(|proxy| proxy.observe_only) => {
            return unprotected("its proxy only observes", "turn observe-only off");
        }
        Some(OwnHealth::Healthy) => NodeState::Healthy,
        Some(OwnHealth::Degraded) => NodeState::Degraded,
        Some(OwnHealth::Down) => NodeState::Down,
    };
    let mut reasons = Vec::new();
    for finding in diagnoses().flat_map(|diagnosis| &diagnosis.findings) {
        let reason = complaint(&finding.message.to_string(), &finding.remedy.to_string());
        if !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }
    (state, reasons)
}
