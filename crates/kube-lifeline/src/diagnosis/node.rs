//! What is wrong on this node: its credentials, its clients, its fence and its files.

use lifeline_node::KUBELET;
use lifeline_policy::MOST_QUEUED;
use lifeline_problem::Problem;
use lifeline_proxy::status::Status;

use super::{Culprit, Finding, Remarks};
use crate::conditions::{Conditions, Coverage, Unprotected};
use crate::pods_report::PodsReport;
use crate::remedy::{GIVE_CREDENTIALS, SET_SERVER_NAME};

pub(super) fn judge(status: &Status, conditions: &Conditions, remarks: &mut Remarks) {
    credentials(status, remarks);
    remarks.findings.extend(clients(status, conditions));
    fence(status, conditions, remarks);
    remarks.add(Culprit::Port, conditions.port.as_ref());
    remarks.add(Culprit::Config, conditions.config.as_ref());
    remarks.add(Culprit::Upgrade, conditions.upgrades.problem.as_ref());
    remarks.add(Culprit::Mirror, conditions.mirror.as_ref());
    remarks.add(Culprit::State, conditions.state.as_ref());

    let coverage = conditions.coverage.as_ref();
    let kubelet = coverage.and_then(|coverage| coverage.kubelet_problem.clone());
    let kubelet = kubelet.map(|why| why.about("the kubelet is not protected"));
    remarks.add(Culprit::Kubelet, kubelet.as_ref());
    let is_accepted = conditions.accepts_unprotected();
    remarks.add_unless(
        is_accepted,
        Culprit::Bypass,
        coverage.and_then(Coverage::bypass),
    );
    remarks.add_unless(
        is_accepted,
        Culprit::Bypass,
        behind_balancer(status, conditions),
    );
}

fn credentials(status: &Status, remarks: &mut Remarks) {
    let credentials = &status.credentials;
    match credentials.problem.clone() {
        Some(problem) if !credentials.verified => {
            let problem = problem.about("probes are unverified");
            return remarks.add(Culprit::Credentials, Some(&problem));
        }
        // Anonymous probes are as good as any where `/readyz` is open to them.
        Some(problem) if !credentials.plugin_skipped => {
            return remarks.add(Culprit::Credentials, Some(&problem));
        }
        _ => {}
    }
    let mut backends = status.backends.iter().map(|backend| &backend.view);
    let denied = backends.find(|backend| backend.usable && backend.evidence.blames_credentials());
    let problem = denied.map(|denied| {
        let evidence = &denied.evidence;
        let what = format!("probes are not authorised ({evidence}), so readiness is unknown");
        Problem::new(what, GIVE_CREDENTIALS)
    });
    // A node whose kubelet signs in by a plugin has no other identity to give.
    remarks.add_unless(credentials.plugin_skipped, Culprit::Credentials, problem);
}

fn clients(status: &Status, conditions: &Conditions) -> Vec<Finding> {
    let mut findings = Vec::new();
    if status.handshakes_abandoned {
        let message =
            "clients close in mid-handshake: the certificate probably lacks the name they dial";
        findings.push(Culprit::CertificateName.found(message, SET_SERVER_NAME));
    }
    let limit = status.max_connections;
    if status.connections >= limit {
        let mut message = format!("at the limit of {limit} connections");
        if let Some((tenant, count)) = status.largest_share {
            let who = conditions.name_of(tenant);
            message += &format!(", and {who} holds {count} of them or more");
        }
        let remedy =
            "others still get in, in its place. Stop that client, or raise max-connections";
        findings.push(Culprit::Limit.found(message, remedy));
    }
    if let Some(tenant) = status.over_memory_share {
        let (limit, who) = (MOST_QUEUED >> 20, conditions.name_of(tenant));
        let message = format!("at the limit of {limit} MiB left unread, and {who} holds the most");
        let remedy = "its longest queues are reset. Stop that client, or find why it does not read";
        findings.push(Culprit::Limit.found(message, remedy));
    }
    findings
}

fn fence(status: &Status, conditions: &Conditions, remarks: &mut Remarks) {
    let Some(fence) = &status.fence else {
        return;
    };
    let problem = (fence.problem()).map(|why| why.about("the fence does not protect pods"));
    remarks.add_unless(fence.is_forgone(), Culprit::Fence, problem);
    if let Some(pods) = PodsReport::of(fence) {
        remarks.add(Culprit::Fence, pods.not_detoured.as_ref());
        remarks.add_unless(conditions.allows_bypass, Culprit::Bypass, pods.bypass());
    }
}

fn behind_balancer(status: &Status, conditions: &Conditions) -> Option<Problem> {
    let clients = &conditions.behind_balancer;
    let what = Unprotected::behind_balancer(clients)?;
    let has_kubelet = clients.iter().any(|each| each.client.starts_with(KUBELET));
    let way_past = match status.listen.first() {
        Some(listen) if !has_kubelet => format!("point them at {listen}"),
        _ => "run `kube-lifeline install` on this node, and point the others at its relay".into(),
    };
    Some(Problem::new(
        what,
        format!(
            "{way_past}. Or have the balancer close the connections of a master that fails /readyz, \
             and set allow-bypass"
        ),
    ))
}
