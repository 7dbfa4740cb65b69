//! What `run` knows of the node, beside what the proxy knows of its backends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use lifeline_node::{FoundClient, Owner};
use lifeline_policy::Tenant;
use lifeline_problem::Problem;
use lifeline_terminal::screen::a_few_of;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default)]
pub(crate) struct Conditions {
    /// Why the config in force is not the one on disk.
    pub(crate) config: Option<Problem>,
    /// Why a listener has been given up.
    pub(crate) port: Option<Problem>,
    /// That the node's conntrack table is full.
    pub(crate) conntrack: Option<Problem>,
    /// That the state folder is full or read-only.
    pub(crate) state: Option<Problem>,
    /// That the copies of the kubelet's files are no longer kept up to date.
    pub(crate) mirror: Option<Problem>,
    /// The clients that reach the masters through a load balancer, where nothing can free them.
    pub(crate) behind_balancer: Vec<Unprotected>,
    /// `None` unless `install` has set this proxy up.
    pub(crate) coverage: Option<Coverage>,
    /// Whether the settings accept clients that nothing protects.
    pub(crate) allows_bypass: bool,
    pub(crate) upgrades: Upgrades,
    /// The process or service behind each of root's cgroups that is at a limit.
    pub(crate) holders: BTreeMap<Tenant, Owner>,
}

impl Conditions {
    /// Whether a client that nothing protects is only worth a note.
    pub(crate) fn accepts_unprotected(&self) -> bool {
        self.allows_bypass || self.coverage.as_ref().is_some_and(|it| it.bypass_allowed)
    }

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
        let what = format!(
            "a dead master would hold {}, past the proxy",
            Unprotected::names(&self.unprotected)
        );
        (!self.unprotected.is_empty()).then(|| Problem::new(what, TURN_THE_FENCE_ON))
    }
}

impl Unprotected {
    pub(crate) fn of(FoundClient { owner, remote }: &FoundClient) -> Unprotected {
        Unprotected {
            client: (owner.as_ref()).map_or("an unknown process".into(), |it| it.name.clone()),
            pid: owner.as_ref().and_then(|owner| owner.pid),
            address: *remote,
        }
    }

    /// In words, if there are any.
    pub(crate) fn behind_balancer(clients: &[Unprotected]) -> Option<String> {
        let (balancer, names) = (clients.first()?.address, Unprotected::names(clients));
        Some(format!(
            "not protected, behind the load balancer {balancer}: {names}"
        ))
    }

    fn names(clients: &[Unprotected]) -> String {
        let mut names: Vec<_> = clients.iter().map(Unprotected::name).collect();
        names.dedup();
        a_few_of(&names)
    }

    fn name(&self) -> String {
        match self.pid {
            Some(pid) => format!("{}[{pid}]", self.client),
            None => self.client.clone(),
        }
    }
}
