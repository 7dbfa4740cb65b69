//! Reads the status as an operator would: is it a master, etcd, DNS, credentials, or this node's
//! own network?

use lifeline_policy::{BackendView, Evidence, MOST_QUEUED, Source, Verdict};
use lifeline_problem::Problem;
use lifeline_proxy::status::{BackendStatus, Status};
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::pods_report::PodsReport;
use crate::remedy::{
    CHECK_ETCD, CHECK_THE_NETWORK, ETCD_IS_STALLED, GIVE_CREDENTIALS, SET_SERVER_NAME,
};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    Healthy,
    Degraded,
    Down,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Diagnosis {
    pub(crate) health: Health,
    pub(crate) summary: String,
    /// Gravest first.
    pub(crate) findings: Vec<Finding>,
    /// Worth knowing, and no fault.
    #[serde(default)]
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Finding {
    cause: Culprit,
    pub(crate) message: String,
    pub(crate) remedy: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Culprit {
    Master,
    Etcd,
    Network,
    Conntrack,
    Discovery,
    Credentials,
    CertificateName,
    Limit,
    Fence,
    Config,
    Port,
    Kubelet,
    Bypass,
    Upgrade,
    Starting,
    /// In the report of a later release.
    #[serde(untagged)]
    Other(String),
}

impl Culprit {
    fn found(self, message: impl Into<String>, remedy: &str) -> Finding {
        Finding {
            cause: self,
            message: message.into(),
            remedy: remedy.into(),
        }
    }

    fn has(self, problem: &Problem) -> Finding {
        self.found(problem.what(), problem.help())
    }
}

impl Diagnosis {
    pub(crate) fn of(status: &Status, conditions: &Conditions) -> Diagnosis {
        let (kept_for_pods, all): (Vec<_>, Vec<_>) =
            (status.backends.iter()).partition(|backend| is_kept_for_pods(backend, status));
        let all = all.iter().map(|backend| &backend.view);
        let (unroutable, backends): (Vec<_>, Vec<_>) =
            all.partition(|backend| backend.verdict == Verdict::Unroutable);
        let usable = backends.iter().filter(|backend| backend.usable).count();
        // One that is out of discovery still answers, and one with a full queue does in its turn.
        let still_serves = |backend: &&BackendView| {
            matches!(backend.verdict, Verdict::Retired | Verdict::QueueFull)
        };
        let serving = usable > 0 || backends.iter().any(still_serves);

        // A full table makes every master look bad, so what is seen of them is left out.
        let common = match &conditions.conntrack {
            Some(problem) => Some(Culprit::Conntrack.has(problem)),
            None if serving => None,
            None => common_cause(&backends),
        };
        let isolated = common
            .as_ref()
            .is_some_and(|finding| matches!(finding.cause, Culprit::Network | Culprit::Conntrack));
        let mut findings = match common {
            Some(finding) => vec![finding],
            None => backends.iter().copied().filter_map(master).collect(),
        };
        for source in &status.sources {
            // Without a network DNS fails too, and the cluster's list cannot be read without a
            // backend. Neither is news.
            let is_explained = isolated || (!serving && source.source == Source::Endpoints);
            if let Some(problem) = source.history.problem.clone().filter(|_| !is_explained) {
                findings.push(Culprit::Discovery.has(&problem.about(&source.source)));
            }
        }
        if status.sources.is_empty() {
            let remedy = "give --upstream, or wait for the kubelet's kubeconfig";
            findings.push(Culprit::Discovery.found("there is no upstream", remedy));
        }
        findings.extend(credentials(status));
        findings.extend(clients(status, conditions));
        findings.extend(fence(status));
        if !serving && findings.is_empty() {
            let message = "waiting for the first lookup and probe";
            findings.push(Culprit::Starting.found(message, "look again in a few seconds"));
        }

        let mut notes = Vec::from_iter(missing_family(&unroutable));
        notes.extend(kept_for_pods.iter().map(|backend| {
            let address = backend.view.address;
            format!("no source lists {address} any more; it is watched while it has flows")
        }));
        if let Some(pods) = status.fence.as_ref().and_then(PodsReport::of) {
            findings.extend(pods.not_detoured.iter().map(|why| Culprit::Fence.has(why)));
            match pods.bypass() {
                Some(bypass) if conditions.allows_bypass => notes.push(bypass.what().into()),
                bypass => findings.extend(bypass.map(|why| Culprit::Bypass.has(&why))),
            }
        }
        add_conditions(conditions, &mut findings, &mut notes);

        let (health, summary) = match findings.first() {
            None => (
                Health::Healthy,
                format!("{usable} of {} backends usable", backends.len()),
            ),
            Some(first) if serving => (Health::Degraded, first.message.clone()),
            Some(first) => (Health::Down, first.message.clone()),
        };
        Diagnosis {
            health,
            summary,
            findings,
            notes,
        }
    }
}

/// A watch can keep a master that has left discovery in use for days, and that is no fault.
fn is_kept_for_pods(backend: &BackendStatus, status: &Status) -> bool {
    backend.view.verdict == Verdict::Retired
        && backend.connections == 0
        && backend.flows > Some(0)
        && status.backends.iter().any(|other| other.view.usable)
}

/// When no backend is usable, what they have in common.
fn common_cause(backends: &[&BackendView]) -> Option<Finding> {
    let mut reached = backends.to_vec();
    reached.retain(|backend| backend.verdict != Verdict::Unreachable);
    let Some(first) = reached.first() else {
        let message = match backends {
            [] => return None,
            [only] => format!(
                "{} is unreachable: it is down, or this node's own network is",
                only.address
            ),
            _ => "no master answers at all: this node's own network is probably down".into(),
        };
        return Some(Culprit::Network.found(message, CHECK_THE_NETWORK));
    };

    let all_are = |verdicts: &[Verdict]| {
        reached
            .iter()
            .all(|backend| verdicts.contains(&backend.verdict))
    };
    let blames_etcd = reached.iter().any(|backend| backend.evidence.blames_etcd());
    if blames_etcd && all_are(&[Verdict::Slow, Verdict::Frozen, Verdict::NotReady]) {
        return Some(Culprit::Etcd.found(ETCD_IS_STALLED, CHECK_ETCD));
    }
    if reached.len() > 1 && all_are(&[Verdict::Slow, Verdict::Frozen]) {
        let message =
            "every master is late at once: etcd is probably stalled, or all are overloaded";
        return Some(Culprit::Etcd.found(message, CHECK_ETCD));
    }
    if reached.len() > 1 && all_are(&[Verdict::MtuBlackhole]) {
        let message = "large packets are lost on the way to every master";
        let remedy = "lower this node's MTU or clamp its MSS, and let ICMP's \"too big\" through";
        return Some(Culprit::Network.found(message, remedy));
    }
    if all_are(&[Verdict::Foreign]) {
        let message = format!("no master verifies: {}", first.evidence);
        let remedy =
            "check the kubeconfig's CA, this node's clock, and that the upstream is this cluster";
        return Some(Culprit::Credentials.found(message, remedy));
    }
    None
}

fn missing_family(unroutable: &[&BackendView]) -> Option<String> {
    let family = if unroutable.first()?.address.is_ipv6() {
        "IPv6"
    } else {
        "IPv4"
    };
    Some(format!(
        "this node has no route for {family}, so it leaves out the masters' {family} addresses"
    ))
}

fn master(backend: &BackendView) -> Option<Finding> {
    let BackendView {
        address,
        verdict,
        evidence,
        ..
    } = backend;
    let is_odd = matches!(evidence, Evidence::Denied(_)) && !evidence.blames_credentials();
    if matches!(verdict, Verdict::Ready | Verdict::Unknown) && !is_odd {
        return None;
    }
    let message = format!("master {address} is {verdict} ({evidence})");
    Some(Culprit::Master.found(message, verdict.remedy(evidence)))
}

fn credentials(status: &Status) -> Option<Finding> {
    let credentials = &status.credentials;
    if let Some(problem) = &credentials.problem {
        if !credentials.verified {
            return Some(Culprit::Credentials.has(&problem.clone().about("probes are unverified")));
        }
        // Anonymous probes are as good as any where `/readyz` is open to them.
        if !credentials.plugin_skipped {
            return Some(Culprit::Credentials.has(problem));
        }
    }
    let mut backends = status.backends.iter().map(|backend| &backend.view);
    let denied =
        backends.find(|backend| backend.usable && backend.evidence.blames_credentials())?;
    let message = format!(
        "probes are not authorised ({}), so readiness is unknown",
        denied.evidence
    );
    Some(Culprit::Credentials.found(message, GIVE_CREDENTIALS))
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

fn fence(status: &Status) -> Option<Finding> {
    let problem = status.fence.as_ref()?.problem()?;
    Some(Culprit::Fence.has(&problem.about("the fence does not protect pods")))
}

fn add_conditions(conditions: &Conditions, findings: &mut Vec<Finding>, notes: &mut Vec<String>) {
    findings.extend(conditions.port.iter().map(|why| Culprit::Port.has(why)));
    findings.extend(conditions.config.iter().map(|why| Culprit::Config.has(why)));
    findings.extend(
        conditions
            .upgrades
            .problem
            .iter()
            .map(|why| Culprit::Upgrade.has(why)),
    );
    let Some(coverage) = &conditions.coverage else {
        return;
    };
    if let Some(why) = coverage.kubelet_problem.clone() {
        findings.push(Culprit::Kubelet.has(&why.about("the kubelet is not protected")));
    }
    match coverage.bypass() {
        Some(bypass) if coverage.bypass_allowed => notes.push(bypass.what().into()),
        Some(bypass) => findings.push(Culprit::Bypass.has(&bypass)),
        None => {}
    }
}
