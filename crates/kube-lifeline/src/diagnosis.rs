//! Reads the status as an operator would: is it a master, etcd, DNS, credentials, or this node's own network?

use lifeline_policy::Verdict;
use lifeline_proxy::status::{BackendStatus, Status};
use serde::{Deserialize, Serialize};

use crate::error::Error;

pub(crate) const CHECK_THE_NETWORK: &str =
    "check this node's link, routes and firewall, then that the addresses are current";
pub(crate) const CHECK_ETCD: &str = "check etcd's quorum and disks: `etcdctl endpoint status --cluster` on a master";
pub(crate) const SET_SERVER_NAME: &str =
    "add `tls-server-name: kubernetes.default.svc` beside the server in the client's kubeconfig";
pub(crate) const GIVE_CREDENTIALS: &str = "give --kubeconfig a file with a valid client certificate or token";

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
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Finding {
    /// One of `master`, `etcd`, `network`, `discovery`, `credentials`, `certificate-name`, `limit` and `starting`.
    pub(crate) cause: String,
    pub(crate) message: String,
    pub(crate) remedy: String,
}

fn finding(cause: &str, message: impl Into<String>, remedy: &str) -> Finding {
    Finding { cause: cause.into(), message: message.into(), remedy: remedy.into() }
}

fn advice(cause: &str, subject: &str, problem: &str) -> Finding {
    let Error { what, help, .. } = Error::from_advice(problem);
    finding(cause, format!("{subject}{what}"), &help)
}

fn verdict(backend: &BackendStatus) -> Option<Verdict> {
    Verdict::ALL.into_iter().find(|verdict| verdict.name() == backend.verdict)
}

/// What to do about one master, while others are well.
pub(crate) fn remedy_for(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Unreachable => "check that machine and the path to it; if it is gone for good, take it out of DNS",
        Verdict::Frozen | Verdict::Slow => "check that apiserver's process, its load, and its link to etcd",
        Verdict::NotReady => "read that apiserver's log for the failing check",
        Verdict::Foreign => {
            "if that address now serves another cluster, take it out of DNS; else check the CA and the clock"
        }
        _ => "expected during a restart or a roll; else start that apiserver, or take it out of DNS",
    }
}

impl Diagnosis {
    pub(crate) fn of(status: &Status) -> Diagnosis {
        let usable = status.backends.iter().filter(|backend| backend.usable).count();
        let serving = usable > 0 || status.backends.iter().any(|backend| verdict(backend) == Some(Verdict::Retired));

        let mut findings = if serving { Vec::new() } else { Vec::from_iter(common_cause(&status.backends)) };
        let isolated = findings.iter().any(|finding| finding.cause == "network");
        if findings.is_empty() {
            findings.extend(status.backends.iter().filter_map(master));
        }
        // Without a network DNS fails too, and the cluster's list cannot be read without a backend: neither is news.
        let sources = status.upstreams.iter().filter(|source| !isolated && (serving || source.name != "endpoints"));
        findings.extend(
            sources.filter_map(|it| Some(advice("discovery", &format!("{}: ", it.name), it.problem.as_ref()?))),
        );
        if status.upstreams.is_empty() {
            findings.push(finding(
                "discovery",
                "there is no upstream",
                "give --upstream, or wait for the kubelet's kubeconfig",
            ));
        }
        findings.extend(credentials(status));
        if status.handshakes_abandoned {
            let message = "clients close in mid-handshake: the certificate probably lacks the name they dial";
            findings.push(finding("certificate-name", message, SET_SERVER_NAME));
        }
        if status.connections >= status.max_connections {
            let message = format!("at the limit of {} connections, so new clients wait", status.max_connections);
            findings.push(finding("limit", message, "find the client that leaks them, or raise max-connections"));
        }
        if !serving && findings.is_empty() {
            findings.push(finding("starting", "waiting for the first lookup and probe", "look again in a few seconds"));
        }

        let count = format!("{usable} of {} backends usable", status.backends.len());
        let (health, summary) = match findings.first() {
            None => (Health::Healthy, count),
            Some(first) => (if serving { Health::Degraded } else { Health::Down }, first.message.clone()),
        };
        Diagnosis { health, summary, findings }
    }
}

/// When no backend is usable, what they have in common.
fn common_cause(backends: &[BackendStatus]) -> Option<Finding> {
    let is = |backend: &BackendStatus, verdicts: &[Verdict]| verdict(backend).is_some_and(|it| verdicts.contains(&it));
    let reached: Vec<_> = backends.iter().filter(|backend| !is(backend, &[Verdict::Unreachable])).collect();
    let all = |verdicts: &[Verdict]| reached.iter().all(|backend| is(backend, verdicts));
    let blames_etcd = reached.iter().any(|backend| backend.evidence.contains("[-]etcd"));
    Some(match backends {
        [] => return None,
        [only] if reached.is_empty() => finding(
            "network",
            format!("{} is unreachable: it is down, or this node's own network is", only.address),
            CHECK_THE_NETWORK,
        ),
        _ if reached.is_empty() => {
            finding("network", "no master answers at all: this node's own network is probably down", CHECK_THE_NETWORK)
        }
        _ if blames_etcd && all(&[Verdict::Slow, Verdict::Frozen, Verdict::NotReady]) => {
            finding("etcd", "etcd is stalled: no master is ready, and their etcd check fails", CHECK_ETCD)
        }
        [_, _, ..] if reached.len() > 1 && all(&[Verdict::Slow, Verdict::Frozen]) => {
            finding("etcd", "every master is late at once: etcd is probably stalled, or all are overloaded", CHECK_ETCD)
        }
        _ if all(&[Verdict::Foreign]) => {
            let remedy = "check the kubeconfig's CA, this node's clock, and that the upstream is this cluster";
            finding("credentials", format!("no master verifies: {}", reached[0].evidence), remedy)
        }
        _ => return None,
    })
}

fn master(backend: &BackendStatus) -> Option<Finding> {
    let verdict = verdict(backend).filter(|verdict| !matches!(verdict, Verdict::Ready | Verdict::Unknown))?;
    Some(finding(
        "master",
        format!("master {} is {verdict} ({})", backend.address, backend.evidence),
        remedy_for(verdict),
    ))
}

fn credentials(status: &Status) -> Option<Finding> {
    let denied = status.backends.iter().find(|backend| backend.usable && verdict(backend) == Some(Verdict::Unknown));
    match (&status.credentials.problem, denied) {
        (Some(problem), _) if !status.credentials.verified => {
            Some(advice("credentials", "probes are unverified: ", problem))
        }
        (Some(problem), _) if !status.credentials.plugin_skipped => Some(advice("credentials", "", problem)),
        (_, Some(backend)) => Some(finding(
            "credentials",
            format!("probes are not authorised ({}), so readiness is unknown", backend.evidence),
            GIVE_CREDENTIALS,
        )),
        _ => None,
    }
}
