//! The fence's part of `/status`.

use std::net::SocketAddr;

use lifeline_problem::Problem;
use lifeline_proxy::status::{FenceStatus, HelperState};
use serde::{Deserialize, Serialize};

use crate::pods_report::PodsReport;
use crate::unix_time::unix_seconds;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct FenceReport {
    /// Whether its rules are in the kernel.
    pub(crate) active: bool,
    /// Whether it is idle because another proxy's fence is at work on the node.
    pub(crate) standing_by: bool,
    pub(crate) problem: Option<Problem>,
    /// Whether that is no fault, since no setting insists on a fence.
    pub(crate) forgone: bool,
    pub(crate) service: Option<SocketAddr>,
    pub(crate) fenced: Vec<FencedReport>,
    pub(crate) detour: Option<DetourReport>,
    pub(crate) flows_reset: u64,
    pub(crate) flows_detoured: u64,
    /// `None` until the fence has looked at the pods, and unless it is active.
    pub(crate) pods: Option<PodsReport>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct FencedReport {
    pub(crate) backend: SocketAddr,
    pub(crate) reason: String,
    pub(crate) since: f64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct DetourReport {
    pub(crate) backend: SocketAddr,
    pub(crate) since: f64,
}

impl FenceReport {
    pub(super) fn of(fence: &FenceStatus) -> FenceReport {
        let fenced = fence.rejected.iter().map(|rejected| FencedReport {
            backend: rejected.backend,
            reason: rejected.cause.name().into(),
            since: unix_seconds(rejected.since),
        });
        FenceReport {
            active: fence.helper == HelperState::Working,
            standing_by: fence.helper == HelperState::StandingBy,
            problem: fence.problem(),
            forgone: fence.is_forgone(),
            service: fence.service.address,
            fenced: fenced.collect(),
            detour: fence.detour.map(|(backend, since)| DetourReport {
                backend,
                since: unix_seconds(since),
            }),
            flows_reset: fence.counts.reset,
            flows_detoured: fence.counts.detoured,
            pods: PodsReport::of(fence),
        }
    }
}
