//! Whether the masters hide behind a load balancer, and whether the config agrees.

use std::net::SocketAddr;

use lifeline_client::{ApiClient, EndpointsReader};
use lifeline_problem::Problem;

use super::findings::Findings;
use super::masters::Exam;
use super::setup::Setup;

const CHECK: &str = "load-balancer";

/// An upstream none of whose addresses the cluster lists as its own is something in between.
pub(super) async fn check(
    setup: &Setup,
    resolved: &[SocketAddr],
    exams: &[Exam],
    findings: &mut Findings,
) {
    let serving = exams
        .iter()
        .filter(|exam| exam.is_serving())
        .map(|exam| exam.address);
    let serving: Vec<_> = serving
        .filter(|address| resolved.contains(address))
        .collect();
    let Some(&first) = serving.first() else {
        return;
    };
    let listed = EndpointsReader::default()
        .read(&ApiClient::new(first), &setup.credentials)
        .await;
    let listed = listed.unwrap_or_default();
    if listed.is_empty() {
        return findings.ok(
            CHECK,
            "cannot tell, since the cluster's own list cannot be read",
        );
    }

    let is_apiserver =
        |address: &SocketAddr| listed.contains(address) || address.ip().is_loopback();
    let direct = serving.iter().any(is_apiserver);
    match (direct, setup.config.load_balancer) {
        (true, Some(true)) => {
            let what =
                "the upstreams look like the apiservers themselves, so frozen ones are not left";
            let help = "turn load-balancer off, unless the masters advertise a balancer's address";
            findings.warn(CHECK, Problem::new(what, help));
        }
        (true, _) => findings.ok(CHECK, "the upstreams are the apiservers themselves"),
        (false, Some(true)) => findings.ok(CHECK, "the upstream is one, and the config says so"),
        (false, Some(false)) => {
            findings.ok(
                CHECK,
                "the config says that the upstreams are the masters' other addresses",
            );
        }
        (false, None) if setup.config.discovers_endpoints() => {
            let message = format!("{first} is one, so the proxy goes to the masters where it can");
            findings.ok(CHECK, message);
        }
        (false, None) => {
            let what = format!(
                "{first} looks like a load balancer: the cluster does not list it as an apiserver"
            );
            findings.warn(CHECK, Problem::new(what, "set discover-endpoints"));
        }
    }
}
