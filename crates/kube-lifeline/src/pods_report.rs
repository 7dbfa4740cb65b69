//! What a pod on this node gets from the fence. It is part of `/status`.

use lifeline_fence::PodCover;
use lifeline_node::fence;
use lifeline_problem::Problem;
use lifeline_proxy::status::{FenceStatus, HelperState};
use lifeline_terminal::screen::a_few_of;
use serde::{Deserialize, Serialize};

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
