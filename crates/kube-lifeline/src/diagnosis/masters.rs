//! What is wrong with the masters, or with the way to them.

use lifeline_policy::{BackendKind, BackendView, Evidence, Source, Verdict};
use lifeline_proxy::status::{BackendStatus, Status};

use super::{Culprit, Finding, Remarks};
use crate::conditions::Conditions;
use crate::remedy::{self, CHECK_ETCD, CHECK_THE_BALANCER, CHECK_THE_NETWORK, ETCD_IS_STALLED};

pub(super) struct Masters<'a> {
    status: &'a Status,
    /// The backends that ought to serve this node.
    in_service: Vec<&'a BackendView>,
    /// Each of the others is worth a note.
    set_aside: Vec<&'a BackendView>,
}

impl Masters<'_> {
    pub(super) fn of(status: &Status) -> Masters<'_> {
        let any_usable = status.backends.iter().any(|each| each.view.usable);
        let is_set_aside = |backend: &&BackendStatus| match backend.view.verdict {
            Verdict::Unroutable => true,
            Verdict::Retired if backend.view.evidence == Evidence::Replaced => true,
            Verdict::Retired => backend.connections == 0 && any_usable,
            _ => false,
        };
        let (set_aside, in_service): (Vec<_>, _) = status.backends.iter().partition(is_set_aside);
        let [set_aside, in_service] =
            [set_aside, in_service].map(|all| all.iter().map(|each| &each.view).collect());
        Masters {
            status,
            in_service,
            set_aside,
        }
    }

    pub(super) fn are_serving(&self) -> bool {
        // One that is out of discovery still answers, and one with a full queue does in its turn.
        self.in_service.iter().any(|backend| {
            backend.usable || matches!(backend.verdict, Verdict::Retired | Verdict::QueueFull)
        })
    }

    pub(super) fn summary(&self) -> String {
        let usable = self.in_service.iter().filter(|each| each.usable).count();
        format!("{usable} of {} backends usable", self.in_service.len())
    }

    pub(super) fn judge(&self, conditions: &Conditions, remarks: &mut Remarks) {
        // A full table makes every master look bad, so what is seen of them is left out.
        let common = match &conditions.conntrack {
            Some(problem) => Some(Culprit::Conntrack.has(problem)),
            None if self.are_serving() => None,
            None => common_cause(&self.in_service),
        };
        let is_isolated = common
            .as_ref()
            .is_some_and(|finding| matches!(finding.cause, Culprit::Network | Culprit::Conntrack));
        let mut findings = match common {
            Some(finding) => vec![finding],
            None => self.in_service.iter().copied().filter_map(fault).collect(),
        };
        // A load balancer's trouble may be only that of a master behind it.
        findings.sort_by_key(|finding| finding.cause == Culprit::LoadBalancer);
        remarks.findings.extend(findings);
        remarks.findings.extend(self.missing());
        // Without a network DNS fails too, which is no news.
        if !is_isolated {
            self.judge_sources(remarks);
        }
        self.add_notes(&mut remarks.notes);
    }

    /// Those that are not backends any more, and so have no finding yet.
    fn missing(&self) -> impl Iterator<Item = Finding> {
        let is_reported = |address| {
            let mut all = self.in_service.iter();
            all.any(|backend| backend.address == address && backend.verdict.is_bad())
        };
        let missing = self.status.missing.iter().copied();
        let unreported = missing.filter(move |&master| !is_reported(master));
        unreported.map(|master| Culprit::Master.has(&remedy::missing(master)))
    }

    fn judge_sources(&self, remarks: &mut Remarks) {
        let lacks_backend_to_ask = !self.are_serving() && !self.in_service.is_empty();
        for source in &self.status.sources {
            if !(source.source == Source::Endpoints && lacks_backend_to_ask) {
                let problem = source.history.problem.clone();
                let problem = problem.map(|problem| problem.about(&source.source));
                remarks.add_unless(source.is_forgone(), Culprit::Discovery, problem);
            }
        }
        let can_find_masters = self.status.sources.iter().any(|each| !each.is_optional);
        if !can_find_masters {
            let remedy = "give --upstream, or wait for the kubelet's kubeconfig";
            let finding = Culprit::Discovery.found("there is no upstream", remedy);
            remarks.findings.push(finding);
        }
    }

    fn add_notes(&self, notes: &mut Vec<String>) {
        for backend in &self.set_aside {
            let note = why_set_aside(backend);
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        if let ([only], []) = (&self.status.backends[..], &self.status.missing[..]) {
            let address = only.view.address;
            notes.push(format!(
                "{address} is the only backend, so there is nowhere to fail over to"
            ));
        }
    }
}

fn why_set_aside(backend: &BackendView) -> String {
    let address = backend.address;
    let family = if address.is_ipv6() { "IPv6" } else { "IPv4" };
    match backend.evidence {
        Evidence::OutOfReach => {
            "this node cannot reach the masters at the addresses that the cluster lists, so it uses \
             the upstream; behind a load balancer, a client stays on a master that hangs".into()
        }
        Evidence::Replaced => {
            format!("the upstream {address} fails, and the cluster has another master in its place")
        }
        _ if backend.verdict == Verdict::Unroutable => format!(
            "this node has no route for {family}, so it leaves out the masters' {family} addresses"
        ),
        _ if backend.sources.is_empty() => {
            format!("no source lists {address} any more; it is watched while it has flows")
        }
        _ => format!("{address} has left its upstream's name, so the relay avoids it"),
    }
}

fn is_balancer(backend: &BackendView) -> bool {
    backend.kind == BackendKind::Balancer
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
    // A probe through a load balancer has met one master, and says nothing of the others.
    let mut masters = reached.iter().filter(|backend| !is_balancer(backend));
    let blames_etcd = masters.any(|backend| backend.evidence.blames_etcd());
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

fn fault(backend: &BackendView) -> Option<Finding> {
    let BackendView {
        address,
        verdict,
        evidence,
        ..
    } = backend;
    let is_odd = matches!(evidence, Evidence::Denied(_)) && !evidence.blames_credentials();
    if matches!(
        verdict,
        Verdict::Ready | Verdict::Unknown | Verdict::Drained
    ) && !is_odd
    {
        return None;
    }
    let what = format!("{address} is {verdict} ({evidence})");
    Some(if is_balancer(backend) {
        Culprit::LoadBalancer.found(format!("load balancer {what}"), CHECK_THE_BALANCER)
    } else {
        let remedy = remedy::for_master(*verdict, evidence, &backend.sources);
        Culprit::Master.found(format!("master {what}"), &remedy)
    })
}
