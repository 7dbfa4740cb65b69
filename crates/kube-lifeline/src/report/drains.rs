//! The part of `/status` that tells of drains.

use std::net::IpAddr;

use lifeline_problem::Problem;
use lifeline_proxy::status::{DrainSight, Status};
use serde::{Deserialize, Serialize};

use crate::unix_time::unix_seconds;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct DrainsReport {
    /// Whether a change of the annotation would reach this proxy.
    watching: bool,
    /// Why it would not, or why the annotation cannot be read.
    problem: Option<Problem>,
    /// How long this proxy takes over a drain.
    span_seconds: f64,
    masters: Vec<DrainedReport>,
}

#[derive(Deserialize, Serialize)]
struct DrainedReport {
    address: IpAddr,
    since: f64,
}

impl DrainsReport {
    pub(super) fn of(status: &Status) -> DrainsReport {
        let drains = &status.drains;
        let masters = drains.since.iter().map(|(&address, &since)| DrainedReport {
            address,
            since: unix_seconds(since),
        });
        DrainsReport {
            watching: drains.sight == DrainSight::Watching,
            problem: match &drains.sight {
                DrainSight::Lost(problem) => Some(problem.clone()),
                DrainSight::NoIdentity => Some(Problem::new(
                    "this node cannot watch for drains: its probes are anonymous or unverified",
                    "give --kubeconfig a file with a CA, and a client certificate or token",
                )),
                DrainSight::Starting | DrainSight::Watching => drains.unreadable.clone(),
            },
            span_seconds: status.drain_span.as_secs_f64(),
            masters: masters.collect(),
        }
    }
}
