//! The checks of the masters: TCP, TLS, certificates, `/readyz`, and whether they hide behind a load balancer.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use lifeline_policy::{MAX_BACKENDS, Outcome, Verdict};
use lifeline_proxy::api::{Certificate, Client, Credentials, judge, read_endpoints};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Findings, Level, Node};
use crate::diagnosis::{CHECK_ETCD, CHECK_THE_NETWORK, GIVE_CREDENTIALS, remedy_for};
use crate::error::Error;
use crate::screen::brief;

/// Long enough for two lost SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3500);
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(6);
const EXPIRY_WARNING: Duration = Duration::from_secs(30 * 86_400);

pub(super) struct Exam {
    pub(super) address: SocketAddr,
    /// `None` if TCP got no answer.
    outcome: Option<Outcome>,
    pub(super) certificate: Option<Certificate>,
}

impl Exam {
    pub(super) fn is_serving(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Ready | Outcome::Denied(_)))
    }

    fn lacks_etcd(&self) -> bool {
        matches!(&self.outcome, Some(Outcome::Failed(checks)) if checks.contains("[-]etcd"))
    }

    /// The verdict, and what was seen.
    fn fault(&self) -> Option<(Verdict, String)> {
        Some(match &self.outcome {
            Some(Outcome::Ready | Outcome::Denied(_)) => return None,
            None => (Verdict::Unreachable, "TCP gets no answer".into()),
            Some(Outcome::NotSent) => (Verdict::Unknown, "this node is out of sockets".into()),
            Some(Outcome::Unanswered) if self.certificate.is_some() => {
                (Verdict::Frozen, "TLS completes, /readyz never answers".into())
            }
            Some(Outcome::Unanswered) => (Verdict::Frozen, "TCP connects, TLS never answers".into()),
            Some(Outcome::Refused) => (Verdict::ShuttingDown, "connections are refused".into()),
            Some(Outcome::ShuttingDown) => (Verdict::ShuttingDown, "[-]shutdown".into()),
            Some(Outcome::Failed(why)) => (Verdict::NotReady, why.clone()),
            Some(Outcome::Foreign(why)) => (Verdict::Foreign, why.clone()),
        })
    }
}

/// Whether there are backends, and none answers at all.
pub(super) fn cut_off(exams: &[Exam]) -> bool {
    !exams.is_empty() && exams.iter().all(|exam| exam.outcome.is_none())
}

impl Node {
    /// Those that the upstreams give now, and those that the running proxy knows.
    pub(super) async fn examine_backends(&self, resolved: &[SocketAddr]) -> Vec<Exam> {
        let known = self.proxy.iter().flat_map(|proxy| &proxy.backends).map(|backend| backend.address);
        let addresses: BTreeSet<_> = resolved.iter().copied().chain(known).collect();
        join_all(addresses.into_iter().take(MAX_BACKENDS).map(|address| self.examine_backend(address))).await
    }

    async fn examine_backend(&self, address: SocketAddr) -> Exam {
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.map(|result| result.map(drop));
        if !connected
            .is_ok_and(|result| result.err().is_none_or(|it| it.kind() == std::io::ErrorKind::ConnectionRefused))
        {
            return Exam { address, outcome: None, certificate: None };
        }
        let client = Client::new(address);
        let outcome = judge(client.get(&self.credentials, "/readyz", REQUEST_TIMEOUT).await);
        if matches!(outcome, Outcome::Foreign(_)) {
            // With no credentials, only to see its certificate.
            _ = client.get(&Credentials::none(), "/readyz", REQUEST_TIMEOUT).await;
        }
        Exam { address, outcome: Some(outcome), certificate: client.certificate() }
    }

    pub(super) fn report_backends(&self, exams: &[Exam], findings: &mut Findings) {
        let any_serving = exams.iter().any(Exam::is_serving);
        let stalled = !any_serving && exams.iter().any(Exam::lacks_etcd);
        if cut_off(exams) {
            let tried = exams.iter().map(|exam| exam.address.to_string()).collect::<Vec<_>>().join(" ");
            let what = format!("no master answers at all, so this node's own network may be down: tried {tried}");
            return findings.add(Level::Fail, "network", Error::new(what, CHECK_THE_NETWORK));
        }
        if stalled {
            findings.add(
                Level::Fail,
                "etcd",
                Error::new("etcd is stalled: no master is ready, and their etcd check fails", CHECK_ETCD),
            );
        }
        for exam in exams.iter().filter(|exam| !(stalled && exam.lacks_etcd())) {
            let Exam { address, certificate, .. } = exam;
            let names = certificate
                .as_ref()
                .map(|it| format!("; its certificate names {}", it.names.join(" ")))
                .unwrap_or_default();
            let left = certificate.as_ref().map(|it| it.expires.duration_since(SystemTime::now()).unwrap_or_default());
            let expiry = left.map(|left| brief(left.as_secs_f64())).unwrap_or_default();
            match exam.fault() {
                Some((verdict, seen)) => {
                    let names = if verdict == Verdict::Foreign { &*names } else { "" };
                    let error = Error::new(format!("{address} is {verdict}: {seen}{names}"), remedy_for(verdict));
                    findings.add(if any_serving { Level::Warn } else { Level::Fail }, "master", error);
                }
                None if left.is_some_and(|left| left < EXPIRY_WARNING) => {
                    let what = format!("the certificate of {address} expires in {expiry}");
                    findings.add(
                        Level::Warn,
                        "master",
                        Error::new(what, "renew it, as with `kubeadm certs renew apiserver`"),
                    );
                }
                None => findings.ok("master", format!("{address} answers over TLS{names}, and expires in {expiry}")),
            }
        }
        let denial = exams
            .iter()
            .find_map(|exam| if let Some(Outcome::Denied(status)) = exam.outcome { Some(status) } else { None });
        match denial {
            Some(status) => {
                let what = format!(
                    "/readyz answers {status}, so readiness is unknown; failover off a dead master still works"
                );
                findings.add(Level::Warn, "credentials", Error::new(what, GIVE_CREDENTIALS));
            }
            None if any_serving => findings.ok("credentials", "probes are authorised, and /readyz passes"),
            None => {}
        }
    }

    /// An upstream none of whose addresses the cluster lists as its own is something in between.
    pub(super) async fn check_for_load_balancer(
        &self,
        resolved: &[SocketAddr],
        exams: &[Exam],
        findings: &mut Findings,
    ) {
        let serving: Vec<_> =
            exams.iter().filter(|exam| exam.is_serving() && resolved.contains(&exam.address)).collect();
        let Some(first) = serving.first() else { return };
        let own =
            read_endpoints(&Client::new(first.address), &self.credentials, &Cell::new(true)).await.unwrap_or_default();
        let direct = serving.iter().any(|exam| own.contains(&exam.address) || exam.address.ip().is_loopback());
        let declared = self.choices.load_balancer == Some(true);
        match (own.is_empty(), direct, declared) {
            (true, ..) => findings.ok("load-balancer", "cannot tell, since the cluster's own list cannot be read"),
            (_, true, false) => findings.ok("load-balancer", "the upstreams are the apiservers themselves"),
            (_, false, true) => findings.ok("load-balancer", "the upstream is one, and the config says so"),
            (_, true, true) => {
                let what = "the upstreams are the apiservers themselves, so frozen ones are not left";
                findings.add(Level::Warn, "load-balancer", Error::new(what, "turn load-balancer off"));
            }
            (_, false, false) => {
                let what = format!(
                    "{} looks like a load balancer: the cluster does not list it as an apiserver",
                    first.address
                );
                findings.add(
                    Level::Warn,
                    "load-balancer",
                    Error::new(what, "set load-balancer, and discover-endpoints if this node can reach the masters"),
                );
            }
        }
    }
}
