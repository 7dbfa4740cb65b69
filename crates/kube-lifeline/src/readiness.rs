//! Whether a proxy whose work is its fence protects anything. `helm --wait` goes by this.

use lifeline_policy::Source;
use lifeline_proxy::status::{HelperState, Status};

use crate::conditions::Conditions;
use crate::diagnosis::{Diagnosis, Health};

pub(crate) fn why_not_fencing(status: &Status, conditions: &Conditions) -> Option<String> {
    let diagnosis = Diagnosis::of(status, conditions);
    let Some(fence) = &status.fence else {
        return Some("the fence is off".into());
    };
    // A master that fails counts still, or each pod of a fleet would change its status just then.
    let backends = status.backends.iter();
    let listed = backends.filter(|each| each.view.sources.contains(&Source::Endpoints));
    let masters = listed.count() + status.missing.len();

    if let Some(problem) = fence.problem() {
        Some(format!("the fence does not protect pods: {problem}"))
    } else if diagnosis.health == Health::Down {
        Some(diagnosis.summary)
    } else if masters == 0 {
        Some("the cluster's list of masters has not been read".into())
    } else if masters == 1 {
        Some("the Service has one endpoint, so there is nowhere to move pods to".into())
    } else if fence.helper == HelperState::Starting || fence.service.address.is_none() {
        Some("the fence is starting".into())
    } else {
        None
    }
}
