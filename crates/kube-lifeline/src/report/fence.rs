//! The fence's part of `/status`.

use std::net::SocketAddr;

use lifeline_fence::PodCover;
use lifeline_node::fence;
use lifeline_problem::Problem;
use lifeline_proxy::status::{FenceStatus, HelperState};
use serde::{Deserialize, Serialize};

use crate::screen::a_few_of;
use crate::unix_time::unix_seconds;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct FenceReport {
    /// Whether its rules are in the kernel.
    pub(crate) active: bool,
    /// Whether it is idle because another proxy's fence is at work on the node.
    pub(crate) standing_by: bool,
    pub(crate) problem: Option<Problem>,
    pub(crate) service: Option<SocketAddr>,
    pub(crate) fenced: Vec<FencedReport>,
    pub(crate) detour: Option<DetourReport>,
    pub(crate) flows_reset: u64,
    pub(crate) flows_detoured: u64,
    /// `None` until the fence has looked at the pods, and unless it is active.
    pub(crate) pods: Option<PodsReport>,
}

/// What a pod on this node gets.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct PodsReport {
    pub(crate) summary: String,
    /// Both are `None` until a pod has been seen to use the Service.
    pub(crate) freed: Option<bool>,
    pub(crate) detoured: Option<bool>,
    pub(crate) not_detoured: Option<Problem>,
    /// Those that get neither.
    pub(crate) out_of_reach: Vec<String>,
}

impl PodsReport {
    pub(crate) fn of(fence: &FenceStatus) -> Option<PodsReport> {
        let is_active = fence.helper == HelperState::Working;
        fence
            .cover
            .as_ref()
            .filter(|_| is_active)
            .map(PodsReport::from)
    }

    pub(crate) fn bypass(&self) -> Option<Problem> {
        let names = &self.out_of_reach;
        (!names.is_empty()).then(|| fence::out_of_reach(&a_few_of(names)))
    }
}

impl From<&PodCover> for PodsReport {
    fn from(cover: &PodCover) -> PodsReport {
        let is_freed = fence::why_not_freed(cover).is_none();
        PodsReport {
            summary: fence::describe(cover).into(),
            freed: cover.path.map(|_| is_freed),
            detoured: cover.path.map(|_| cover.detour_fault.is_none()),
            not_detoured: fence::why_not_detoured(cover).filter(|_| is_freed),
            out_of_reach: cover.out_of_reach.clone(),
        }
    }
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
