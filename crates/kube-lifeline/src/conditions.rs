//! What `run` knows of the node, beside what the proxy knows of its backends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use lifeline_node::Owner;
use lifeline_policy::Tenant;
use lifeline_problem::Problem;
use serde::{Deserialize, Serialize};

use crate::screen::a_few_of;

#[derive(Clone, Default)]
pub(crate) struct Conditions {
    /// Why the config in force is not the one on disk.
    pub(crate) config: Option<Problem>,
    /// Why a listener has been given up.
    pub(crate) port: Option<Problem>,
    /// That the node's conntrack table is full.
    pub(crate) conntrack: Option<Problem>,
    /// `None` unless `install` has set this proxy up.
    pub(crate) coverage: Option<Coverage>,
    /// Whether the settings accept clients that nothing protects.
    pub(crate) allows_bypass: bool,
    pub(crate) upgrades: Upgrades,
    /// The process or service behind each of root's cgroups that is at a limit.
    pub(crate) holders: BTreeMap<Tenant, Owner>,
}

impl Conditions {
    pub(crate) fn name_of(&self, tenant: Tenant) -> String {
        let owner = self.holders.get(&tenant);
        owner.map_or(tenant.to_string(), Owner::to_string)
    }
}

/// Since the process started. It is part of `/status`, and of the hand-over.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Upgrades {
    pub(crate) done: u64,
    pub(crate) refused: u64,
    /// When the last one was done.
    pub(crate) at: Option<f64>,
    /// Why the last one was refused, if it was.
    pub(crate) problem: Option<Problem>,
}

/// No borrow of it is held across an await.
pub(crate) type SharedConditions = Rc<RefCell<Conditions>>;

/// Which of the node's clients are protected. It is part of `/status`.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Coverage {
    /// Why the kubelet does not go through the proxy.
    pub(crate) kubelet_problem: Option<Problem>,
    /// Whether a fence on this node frees the other clients, be it this proxy's or another's.
    pub(crate) fenced: bool,
    /// The others that reach a master past both the relay and the fence.
    pub(crate) unprotected: Vec<Unprotected>,
    /// Whether the settings accept that there are such.
    pub(crate) bypass_allowed: bool,
    /// The address of the `kubernetes` Service, once that is needed and known.
    pub(crate) service: Option<SocketAddr>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Unprotected {
    pub(crate) client: String,
    pub(crate) pid: Option<i32>,
    pub(crate) address: SocketAddr,
}

pub(crate) const TURN_THE_FENCE_ON: &str =
    "run `kube-lifeline install --fence`, or accept that with `install --allow-bypass`";

impl Coverage {
    pub(crate) fn bypass(&self) -> Option<Problem> {
        let mut names: Vec<_> = self.unprotected.iter().map(Unprotected::name).collect();
        names.dedup();
        let what = format!(
            "a dead master would hold {}, past the proxy",
            a_few_of(&names)
        );
        (!names.is_empty()).then(|| Problem::new(what, TURN_THE_FENCE_ON))
    }
}

impl Unprotected {
    fn name(&self) -> String {
        match self.pid {
            Some(pid) => format!("{}[{pid}]", self.client),
            None => self.client.clone(),
        }
    }
}
