//! What to do about a fault, in the words that `status` and `doctor` share.

use std::net::SocketAddr;

use lifeline_policy::{Evidence, Source, Verdict};
use lifeline_problem::Problem;

pub(crate) const CHECK_THE_NETWORK: &str =
    "check this node's link, routes and firewall, then that the addresses are current";
pub(crate) const ETCD_IS_STALLED: &str =
    "etcd is stalled: no master is ready, and their etcd check fails";
pub(crate) const CHECK_ETCD: &str =
    "check etcd's quorum and disks: `etcdctl endpoint status --cluster` on a master";
pub(crate) const SET_SERVER_NAME: &str =
    "add `tls-server-name: kubernetes.default.svc` beside the server in the client's kubeconfig";
pub(crate) const GIVE_CREDENTIALS: &str =
    "give --kubeconfig a file with a valid client certificate or token";
pub(crate) const CHECK_THE_BALANCER: &str =
    "check the load balancer, and that it stops using a master that fails /readyz";

/// For one master, while others are well. Where it is listed decides how to be rid of it.
pub(crate) fn for_master(verdict: Verdict, evidence: &Evidence, sources: &[Source]) -> String {
    let remedy = verdict.remedy(evidence);
    let may_be_gone = matches!(
        verdict,
        Verdict::Unreachable | Verdict::ShuttingDown | Verdict::Foreign
    );
    match sources.iter().find(|source| source.is_upstream()) {
        _ if !may_be_gone => remedy.into(),
        Some(address) if address.is_address() => {
            format!("{remedy}; if it is gone for good, replace it, or take it out of `upstream`")
        }
        Some(name) => format!("{remedy}; if it is gone for good, take its address out of {name}"),
        None => format!("{remedy}; if it is gone for good, replace it"),
    }
}

pub(crate) fn missing(master: SocketAddr) -> Problem {
    Problem::new(
        format!("master {master} has failed and left the cluster, and nothing has replaced it"),
        format!(
            "bring it back or replace it before you stop another. If the control plane is meant \
             to be smaller now, run `kubectl lifeline drain {}`, and then `undrain`",
            master.ip()
        ),
    )
}
