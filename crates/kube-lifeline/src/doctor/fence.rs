//! Whether the fence works here, or would, and what a pod gets from it.

use lifeline_client::{ApiClient, service};
use lifeline_fence::Fault;
use lifeline_node::fence;
use lifeline_problem::{OrProblem, Problem};

use super::findings::Findings;
use super::masters::Exam;
use super::setup::Setup;
use crate::pods_report::PodsReport;

const CHECK: &str = "fence";
const KERNEL_IS_FIT: &str = "this kernel has what it needs";

pub(super) async fn check(setup: &Setup, exams: &[Exam], findings: &mut Findings) {
    match setup.proxy.as_ref().map(|proxy| proxy.fence.as_ref()) {
        // The proxy may be in a sandbox, so its own word counts for more than a trial here.
        Some(Some(report)) => match (&report.problem, &report.pods) {
            (Some(problem), _) if report.forgone => {
                findings.ok(CHECK, format!("cannot work on this node: {problem}"));
            }
            (Some(problem), _) => findings.fail(CHECK, problem.clone()),
            (None, Some(pods)) => add_pods(pods, setup, findings),
            (None, None) if report.standing_by => {
                findings.ok(
                    CHECK,
                    "stands by, since another proxy's is at work on this node",
                );
            }
            (None, None) => findings.ok(CHECK, "on; it has yet to look at the pods"),
        },
        _ if !setup.config.fence() => {
            let message = "off; with --fence, pods that use the kubernetes Service are freed too";
            findings.ok(CHECK, message);
        }
        Some(None) => {
            let what = "the running proxy has no fence";
            findings.fail(CHECK, Problem::new(what, "restart it with the fence on"));
        }
        None => match lifeline_fence::check(fence::OWN_PACKETS, fence::PODS) {
            Err(Fault::NoCapability) => {
                findings.ok(CHECK, "only root can see whether it would work");
            }
            Err(fault) => findings.fail(CHECK, fence::explain(fault)),
            Ok(()) => match survey(setup, exams).await {
                Ok(Some(pods)) => add_pods(&pods, setup, findings),
                Ok(None) => findings.ok(CHECK, KERNEL_IS_FIT),
                Err(problem) => findings.fail(CHECK, problem),
            },
        },
    }
}

/// `None` if no master can tell the Service's address.
async fn survey(setup: &Setup, exams: &[Exam]) -> Result<Option<PodsReport>, Problem> {
    let Some(serving) = exams.iter().find(|exam| exam.is_serving()) else {
        return Ok(None);
    };
    let service = service::address(&ApiClient::new(serving.address), &setup.credentials).await?;
    let masters = exams.iter().map(|exam| exam.address).collect();
    let cover = lifeline_fence::check_pods(service, &masters, fence::PODS)
        .or_problem("cannot look at the pods", "allow netlink, and mount /proc")?;
    match fence::why_not_freed(&cover) {
        Some(problem) => Err(problem),
        None => Ok(Some(PodsReport::from(&cover))),
    }
}

fn add_pods(pods: &PodsReport, setup: &Setup, findings: &mut Findings) {
    match &pods.not_detoured {
        Some(problem) => findings.warn(CHECK, problem.clone()),
        None => findings.ok(CHECK, &pods.summary),
    }
    match pods.bypass() {
        Some(bypass) if setup.config.allow_bypass == Some(true) => {
            findings.ok(CHECK, bypass.what())
        }
        Some(bypass) => findings.warn(CHECK, bypass),
        None => {}
    }
}
