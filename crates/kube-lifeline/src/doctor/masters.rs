//! The checks of the masters: TCP, TLS, certificates and `/readyz`.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use lifeline_client::names::source_towards;
use lifeline_client::probes::{self, READYZ};
use lifeline_client::tcp;
use lifeline_client::{ApiClient, Certificate, Credentials, Identity};
use lifeline_policy::{ConnectFailure, Evidence, MAX_BACKENDS, Outcome, Verdict};
use lifeline_problem::Problem;
use lifeline_terminal::screen::{brief, spaced};
use tokio::time::timeout;

use super::findings::{Findings, Level};
use super::setup::Setup;
use crate::remedy::{self, CHECK_ETCD, CHECK_THE_NETWORK, ETCD_IS_STALLED, GIVE_CREDENTIALS};
use crate::report::BackendReport;

/// Long enough for two lost SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3500);
/// Long enough for a new connection over a satellite link.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
const EXPIRY_WARNING: Duration = Duration::from_secs(30 * 86_400);

pub(super) struct Exam {
    pub(super) address: SocketAddr,
    /// `None` if TCP got no answer.
    outcome: Option<Outcome>,
    certificate: Option<Certificate>,
    /// Whether the process answers the smallest packets, though not a request.
    answers_eof: bool,
    /// Whether another master accepts our credentials, so that a refusal here is this one's fault.
    singled_out: bool,
}

impl Exam {
    pub(super) fn is_serving(&self) -> bool {
        self.fault().is_none()
    }

    fn lacks_etcd(&self) -> bool {
        matches!(&self.outcome, Some(Outcome::Failed(failure)) if failure.blames_etcd())
    }

    fn fault(&self) -> Option<(Verdict, Evidence)> {
        let Some(outcome) = self.outcome.clone() else {
            return Some((
                Verdict::Unreachable,
                Evidence::NewConnections(ConnectFailure::SynsUnanswered),
            ));
        };
        Some(match outcome {
            Outcome::Denied(status @ (401 | 403)) if self.singled_out => {
                (Verdict::RejectsNode, Evidence::AloneIn(status))
            }
            Outcome::Ready | Outcome::Denied(401 | 403) => return None,
            Outcome::Denied(status) => (Verdict::OddAnswer, Evidence::Denied(status)),
            Outcome::NotSent => (Verdict::Unknown, Evidence::NotProbedYet),
            Outcome::Unanswered if self.answers_eof && self.certificate.is_none() => {
                (Verdict::MtuBlackhole, Evidence::LargePacketsLost)
            }
            Outcome::Unanswered => (Verdict::Frozen, Evidence::ProcessSilent),
            Outcome::Refused => (
                Verdict::NotAccepting,
                Evidence::NewConnections(ConnectFailure::Refused),
            ),
            Outcome::ShuttingDown => (Verdict::ShuttingDown, Evidence::ShutdownCheck),
            Outcome::Failed(failure) => (Verdict::NotReady, Evidence::Failed(failure)),
            Outcome::Foreign(fault) => (
                Verdict::Foreign,
                Evidence::NewConnections(ConnectFailure::Certificate(fault)),
            ),
        })
    }

    /// What was seen, in more words than `status` has room for.
    fn describe(&self, verdict: Verdict, evidence: &Evidence) -> String {
        match verdict {
            Verdict::Unreachable => "TCP gets no answer".into(),
            Verdict::Unknown => "this node is out of sockets".into(),
            Verdict::Frozen if self.certificate.is_some() => {
                "TLS completes, /readyz never answers".into()
            }
            Verdict::Frozen => "TCP connects, TLS never answers".into(),
            Verdict::MtuBlackhole => "it answers small packets, and a TLS handshake hangs".into(),
            Verdict::Foreign => format!("{evidence}{}", self.names()),
            _ => evidence.to_string(),
        }
    }

    /// A clause that lists the names in its certificate, if it showed one.
    fn names(&self) -> String {
        match &self.certificate {
            Some(certificate) => format!("; its certificate names {}", spaced(&certificate.names)),
            None => String::new(),
        }
    }
}

/// Whether there are backends, and none answers at all.
pub(super) fn cut_off(exams: &[Exam]) -> bool {
    !exams.is_empty() && exams.iter().all(|exam| exam.outcome.is_none())
}

/// Those that the upstreams give now, and those that the running proxy knows.
pub(super) async fn examine(setup: &Setup, resolved: &[SocketAddr]) -> Vec<Exam> {
    let known = setup.proxy.iter().flat_map(|proxy| &proxy.backends);
    let mut addresses: BTreeSet<_> = known.clone().map(|backend| backend.address).collect();
    addresses.extend(resolved);
    // Such as a master behind a load balancer, or an address that another master has replaced.
    let is_excused = |backend: &&BackendReport| {
        [Evidence::OutOfReach, Evidence::Replaced]
            .iter()
            .any(|excuse| backend.evidence == excuse.to_string())
    };
    for excused in known.filter(is_excused) {
        addresses.remove(&excused.address);
    }
    // A family that this node has no route for is no master's fault.
    let routed: Vec<_> = addresses
        .iter()
        .copied()
        .filter(|&address| source_towards(address).is_some())
        .collect();
    addresses.retain(|address| {
        routed.is_empty()
            || routed
                .iter()
                .any(|other| other.is_ipv4() == address.is_ipv4())
    });

    let addresses = addresses.into_iter().take(MAX_BACKENDS);
    let mut exams = join_all(addresses.map(|address| examine_one(setup, address))).await;
    let signs_in = setup.credentials.status.identity != Identity::Anonymous;
    let any_ready = exams
        .iter()
        .any(|exam| exam.outcome == Some(Outcome::Ready));
    for exam in &mut exams {
        exam.singled_out = signs_in && any_ready;
    }
    exams
}

async fn examine_one(setup: &Setup, address: SocketAddr) -> Exam {
    let kernel_answers = match timeout(CONNECT_TIMEOUT, tcp::connect(address)).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => error.kind() == ErrorKind::ConnectionRefused,
        Err(_) => false,
    };
    let mut exam = Exam {
        address,
        outcome: None,
        certificate: None,
        answers_eof: false,
        singled_out: false,
    };
    if !kernel_answers {
        return exam;
    }
    let client = ApiClient::new(address);
    let outcome = probes::judge(
        client
            .get(&setup.credentials, READYZ, REQUEST_TIMEOUT)
            .await,
    );
    match outcome {
        // With no credentials, only to see its certificate.
        Outcome::Foreign(_) => {
            _ = client
                .get(&Credentials::none(), READYZ, REQUEST_TIMEOUT)
                .await
        }
        Outcome::Unanswered => exam.answers_eof = client.send_eof(CONNECT_TIMEOUT).await.is_ok(),
        _ => {}
    }
    Exam {
        outcome: Some(outcome),
        certificate: client.certificate(),
        ..exam
    }
}

pub(super) fn report(exams: &[Exam], findings: &mut Findings) {
    if cut_off(exams) {
        let tried = spaced(exams.iter().map(|exam| exam.address));
        let what = format!(
            "no master answers at all, so this node's own network may be down: tried {tried}"
        );
        return findings.fail("network", Problem::new(what, CHECK_THE_NETWORK));
    }
    let any_serving = exams.iter().any(Exam::is_serving);
    let stalled = !any_serving && exams.iter().any(Exam::lacks_etcd);
    if stalled {
        findings.fail("etcd", Problem::new(ETCD_IS_STALLED, CHECK_ETCD));
    }
    let gravity = if any_serving {
        Level::Warn
    } else {
        Level::Fail
    };
    for exam in exams.iter().filter(|exam| !(stalled && exam.lacks_etcd())) {
        match exam.fault() {
            Some((verdict, evidence)) => {
                let seen = exam.describe(verdict, &evidence);
                let what = format!("{} is {verdict}: {seen}", exam.address);
                findings.add(
                    gravity,
                    "master",
                    Problem::new(what, verdict.remedy(&evidence)),
                );
            }
            None => report_serving(exam, findings),
        }
    }

    let denial = exams.iter().find_map(|exam| match exam.outcome {
        Some(Outcome::Denied(status)) if exam.is_serving() => Some(status),
        _ => None,
    });
    if let Some(status) = denial {
        let what = format!(
            "/readyz answers {status}, so readiness is unknown; \
             failover off a dead master still works"
        );
        findings.warn("credentials", Problem::new(what, GIVE_CREDENTIALS));
    } else if any_serving {
        findings.ok("credentials", "probes are authorised, and /readyz passes");
    }
}

/// Only a proxy that saw them go can know of them.
pub(super) fn report_missing(setup: &Setup, findings: &mut Findings) {
    for &master in setup.proxy.iter().flat_map(|proxy| &proxy.missing) {
        findings.warn("master", remedy::missing(master));
    }
}

fn report_serving(exam: &Exam, findings: &mut Findings) {
    let address = exam.address;
    let Some(certificate) = &exam.certificate else {
        return findings.ok("master", format!("{address} answers over TLS"));
    };
    let left = certificate
        .expires
        .duration_since(SystemTime::now())
        .unwrap_or_default();
    let expiry = brief(left.as_secs_f64());
    if left < EXPIRY_WARNING {
        let what = format!("the certificate of {address} expires in {expiry}");
        let help = "renew it, as with `kubeadm certs renew apiserver`";
        findings.warn("master", Problem::new(what, help));
    } else {
        let names = exam.names();
        findings.ok(
            "master",
            format!("{address} answers over TLS{names}, and expires in {expiry}"),
        );
    }
}
