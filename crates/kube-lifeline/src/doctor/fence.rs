//! Whether the fence works here, or would.

use lifeline_client::{ApiClient, service};
use lifeline_fence::Fault;
use lifeline_node::fence::{self, ServicePath};
use lifeline_problem::Problem;

use super::findings::Findings;
use super::masters::Exam;
use super::setup::Setup;

const CHECK: &str = "fence";

pub(super) async fn check(setup: &Setup, exams: &[Exam], findings: &mut Findings) {
    let running = setup.proxy.as_ref().map(|proxy| proxy.fence.as_ref());
    let works = match running {
        // The proxy may be in a sandbox, so its own word counts for more than a trial here.
        Some(Some(report)) => report.problem.clone().map_or(Ok(()), Err),
        _ if !setup.config.fence() => {
            let message = "off; with --fence, pods that use the kubernetes Service are freed too";
            return findings.ok(CHECK, message);
        }
        Some(None) => Err(Problem::new(
            "the running proxy has no fence",
            "restart it with the fence on",
        )),
        None => match lifeline_fence::check(fence::OWN_PACKETS) {
            Err(Fault::NoCapability) => {
                return findings.ok(CHECK, "only root can see whether it would work");
            }
            result => result.map_err(fence::explain),
        },
    };
    match works {
        Ok(()) => check_service(setup, exams, findings).await,
        Err(problem) => findings.fail(CHECK, problem),
    }
}

async fn check_service(setup: &Setup, exams: &[Exam], findings: &mut Findings) {
    let Some(serving) = exams.iter().find(|exam| exam.is_serving()) else {
        return findings.ok(CHECK, "this kernel has what it needs");
    };
    let client = ApiClient::new(serving.address);
    let address = match service::address(&client, &setup.credentials).await {
        Ok(address) => address,
        Err(problem) => return findings.fail(CHECK, problem),
    };
    match fence::service_path(address).await {
        ServicePath::Netfilter => {
            let message = format!("this kernel has what it needs, and sees the way to {address}");
            findings.ok(CHECK, message);
        }
        ServicePath::Bypass(problem) => findings.fail(CHECK, problem),
        ServicePath::Unknown => {
            let what = format!("this node cannot connect to the Service at {address}");
            findings.warn(CHECK, Problem::new(what, "check that kube-proxy runs here"));
        }
    }
}
