//! The check of who connects past the proxy.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use lifeline_client::names::is_here;
use lifeline_node::ClientFinder;
use lifeline_node::sockets::{self, Process};
use lifeline_problem::Problem;

use super::findings::{Findings, Level};
use super::masters::Exam;
use super::setup::Setup;
use crate::conditions::{Coverage, TURN_THE_FENCE_ON, Unprotected};

pub(super) fn check(setup: &Setup, exams: &[Exam], findings: &mut Findings) {
    let Some(proxy) = &setup.proxy else {
        return;
    };
    let coverage = proxy.coverage.as_ref();
    if let Some(problem) = coverage.and_then(|coverage| coverage.kubelet_problem.clone()) {
        findings.warn("kubelet", problem.about("the kubelet is not protected"));
    }
    if let Some(what) = Unprotected::behind_balancer(&proxy.behind_balancer) {
        if setup.config.allows_bypass() || coverage.is_some_and(|it| it.bypass_allowed) {
            findings.ok("bypass", what);
        } else {
            findings.warn("bypass", Problem::new(what, "see `kube-lifeline status`"));
        }
    }
    if setup.is_fenced() || coverage.is_some_and(|coverage| coverage.fenced) {
        return findings.ok(
            "bypass",
            "whoever connects straight to a master is left to the fence",
        );
    }
    let examined = exams.iter().map(|exam| exam.address);
    let masters = examined.chain(proxy.backends.iter().map(|backend| backend.address));
    let problems = match coverage {
        Some(coverage) => all_clients(coverage, masters),
        None => kubelet_and_kube_proxy(&masters.collect()),
    };
    if problems.is_empty() {
        let message = match (rustix::process::geteuid().is_root(), coverage) {
            (true, Some(_)) => "no other client connects past the proxy",
            (true, None) => "neither the kubelet nor kube-proxy connects past the proxy",
            (false, _) => "only root can see who connects past the proxy",
        };
        findings.ok("bypass", message);
    }
    for problem in problems {
        match coverage {
            Some(coverage) if coverage.bypass_allowed => findings.ok("bypass", problem.what()),
            _ => findings.add(Level::Warn, "bypass", problem),
        }
    }
}

/// Unlike the proxy, root can name each process on the host, and has time for every pod.
fn all_clients(coverage: &Coverage, masters: impl Iterator<Item = SocketAddr>) -> Vec<Problem> {
    let elsewhere = masters.filter(|&master| !is_here(master));
    let servers = elsewhere.chain(coverage.service).collect();
    let is_other = |process: &Process| !matches!(&*process.name, "kubelet" | "kube-lifeline");
    let on_host = holders(&servers).filter(|(process, _)| is_other(process));
    let in_pods = ClientFinder::default().in_pods(&servers, Duration::MAX);
    let in_pods = in_pods.into_iter();
    let in_pods =
        in_pods.filter_map(|each| Some((format!("the pod of {}", each.owner?), each.remote)));
    let clients = on_host.map(|(process, remote)| (process.to_string(), remote));
    let describe = |(who, remote)| goes_past(who, remote, TURN_THE_FENCE_ON);
    clients.chain(in_pods).map(describe).collect()
}

/// For a proxy that `install` has not set up, and that so may be meant for a few clients only.
fn kubelet_and_kube_proxy(masters: &BTreeSet<SocketAddr>) -> Vec<Problem> {
    let describe = |(process, remote): (Process, _)| {
        let help = match &*process.name {
            "kubelet" => {
                "run `kube-lifeline install`, \
                 or restart the kubelet if its kubeconfig has been changed"
            }
            "kube-proxy" => "turn the fence on, or point the kube-proxy ConfigMap at the proxy",
            _ => return None,
        };
        Some(goes_past(process, remote, help))
    };
    holders(masters).filter_map(describe).collect()
}

fn goes_past(who: impl std::fmt::Display, remote: SocketAddr, help: &str) -> Problem {
    Problem::new(format!("{who} connects past the proxy, to {remote}"), help)
}

/// Each process that is connected to one of `servers`, with that one.
fn holders(servers: &BTreeSet<SocketAddr>) -> impl Iterator<Item = (Process, SocketAddr)> + use<> {
    let mut direct = sockets::tcp_sockets();
    direct.retain(|socket| servers.contains(&socket.remote));
    sockets::processes().filter_map(move |process| {
        let remote = process.first_held(&direct)?.remote;
        Some((process, remote))
    })
}
