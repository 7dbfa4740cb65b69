//! Hands the policy's orders to the fence's helper, and keeps what `status` says of the fence.

mod link;
mod service;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use crate::task::{self, Task};
use lifeline_client::Credentials;
use lifeline_fence::{Detour, Fault, Helper};
use lifeline_policy::{Cause, FenceOrders, Rejection};
use tokio::sync::watch;
use tracing::{info, warn};

use self::link::Wanted;
use self::service::ServiceFinder;
use super::journal::Journal;
use super::message::{FenceNews, Outbox};
use crate::carried::{CarriedFence, CarriedHelper, CarriedRejection};
use crate::status::{CutMode, EntryKind, FenceStatus, HelperState, Rejected};
use crate::sys;

/// Dropping it ends the helper, and so lifts the fence.
pub(super) struct Fence {
    mode: CutMode,
    status: FenceStatus,
    wanted: watch::Sender<Wanted>,
    /// The helper lasts as long as the task.
    link: Option<(Task, CarriedHelper)>,
    service: ServiceFinder,
}

impl Fence {
    pub(super) fn with(helper: Result<Helper, Fault>, outbox: Outbox) -> Fence {
        let mut fence = Fence::new(outbox.clone());
        match helper {
            Ok(helper) => {
                let (pid, channel) = helper.parts();
                let link = link::run(helper, fence.wanted.subscribe(), outbox);
                fence.link = Some((task::spawn(link), CarriedHelper { pid, channel }));
            }
            Err(fault) => fence.hear(FenceNews::Helper(HelperState::Failed(fault))),
        }
        fence
    }

    /// For a fence that a reload has turned on. The capabilities for a helper went at the start.
    pub(super) fn without_helper(outbox: Outbox) -> Fence {
        let mut fence = Fence::new(outbox);
        fence.hear(FenceNews::Helper(HelperState::Gone));
        fence
    }

    /// `orders` are the policy's, which have the witnesses.
    pub(super) fn carry(&self, orders: &FenceOrders) -> CarriedFence {
        let helper = match (&self.link, self.status.helper) {
            (Some((task, helper)), _) if !task.is_finished() => Some(Ok(*helper)),
            (None, HelperState::Failed(fault)) => Some(Err(fault)),
            _ => None,
        };
        let rejected = self.status.rejected.iter().filter_map(|each| {
            let order = orders
                .rejected
                .iter()
                .find(|order| order.backend == each.backend)?;
            Some(CarriedRejection {
                backend: each.backend,
                cause: each.cause.name().into(),
                witness: order.witness,
                since: each.since,
            })
        });
        CarriedFence {
            helper,
            service: self.status.service.address,
            rejected: rejected.collect(),
            detour: self.status.detour,
            counts: self.status.counts,
        }
    }

    /// Its first order to the helper repeats the last binary's, so there is no gap.
    pub(super) fn resume(carried: CarriedFence, outbox: Outbox) -> Fence {
        let adopt = |helper: CarriedHelper| {
            Helper::from_parts(helper.pid, sys::inherit(helper.channel).ok()?)
        };
        let mut fence = match carried
            .helper
            .and_then(|helper| helper.map(adopt).transpose())
        {
            Some(helper) => Fence::with(helper, outbox),
            None => Fence::without_helper(outbox),
        };
        let rejected = carried.rejected.into_iter().filter_map(|each| {
            Some(Rejected {
                backend: each.backend,
                cause: Cause::from_name(&each.cause)?,
                since: each.since,
            })
        });
        let status = &mut fence.status;
        if status.helper == HelperState::Starting {
            status.helper = HelperState::Working;
        }
        status.service.address = carried.service;
        status.rejected = rejected.collect();
        status.detour = carried.detour;
        status.counts = carried.counts;
        fence
    }

    fn new(outbox: Outbox) -> Fence {
        Fence {
            mode: CutMode::default(),
            status: FenceStatus::default(),
            wanted: watch::Sender::default(),
            link: None,
            service: ServiceFinder::new(outbox),
        }
    }

    pub(super) fn set_mode(&mut self, mode: CutMode) {
        self.mode = mode;
        self.publish();
    }

    pub(super) fn status(&self) -> FenceStatus {
        let mut status = self.status.clone();
        if !self.is_working() {
            status.rejected.clear();
        }
        if !self.is_working() || status.service.address.is_none() {
            status.detour = None;
        }
        status
    }

    fn is_working(&self) -> bool {
        self.status.helper == HelperState::Working
    }

    /// `via` is the backend that is being asked for the cluster's list.
    pub(super) fn look_for_service(&mut self, via: SocketAddr, credentials: &Arc<Credentials>) {
        self.service.look(&self.status.service, via, credentials);
    }

    pub(super) fn hear(&mut self, news: FenceNews) {
        let before = (self.status.problem(), self.is_working());
        match news {
            FenceNews::Helper(state) => self.status.helper = state,
            FenceNews::Counted(counts) => {
                self.status.counts.reset += counts.reset;
                self.status.counts.detoured += counts.detoured;
            }
            FenceNews::Service(service) => {
                self.status.service = service;
                self.publish();
            }
        }
        let problem = self.status.problem();
        if before == (problem.clone(), self.is_working()) {
            return;
        }
        match problem {
            Some(problem) => warn!(
                problem = problem.what(),
                help = problem.help(),
                "the fence cannot do its work; the relay goes on"
            ),
            None => info!("the fence is ready"),
        }
    }

    pub(super) fn follow(&mut self, orders: FenceOrders, journal: &Journal) {
        let now = SystemTime::now();
        // Without a helper, an order is no more than one that is only observed.
        let mode = if self.is_working() {
            self.mode
        } else {
            CutMode::Observe
        };
        let is_ordered = |backend| orders.rejected.iter().any(|each| each.backend == backend);
        let rejected = &mut self.status.rejected;
        for lifted in rejected.extract_if(.., |each| !is_ordered(each.backend)) {
            let detail = format!("it was {}", lifted.cause.name());
            journal.fence(lifted.backend, EntryKind::Unfenced, detail);
        }
        for order in &orders.rejected {
            if rejected.iter().all(|each| each.backend != order.backend) {
                journal.fence(order.backend, EntryKind::Fenced(mode), describe(order));
                rejected.push(Rejected {
                    backend: order.backend,
                    cause: order.cause,
                    since: now,
                });
            }
        }

        let former = self.status.detour.map(|(to, _)| to);
        if orders.detour != former {
            self.status.detour = orders.detour.map(|to| (to, now));
            let detail = match orders.detour {
                Some(_) => "new connections to the Service go here",
                None => "over, and kube-proxy chooses again",
            };
            if let Some(backend) = orders.detour.or(former) {
                journal.fence(backend, EntryKind::Detour(mode), detail.into());
            }
        }
        self.publish();
    }

    fn publish(&self) {
        let status = &self.status;
        let detour = status.service.address.zip(status.detour);
        let wanted = match self.mode {
            CutMode::Observe => Wanted::default(),
            CutMode::Enforce => Wanted {
                dead: status.rejected.iter().map(|each| each.backend).collect(),
                detour: detour.map(|(from, (to, _))| Detour { from, to }),
            },
        };
        if *self.wanted.borrow() != wanted {
            self.wanted.send_replace(wanted);
        }
    }
}

fn describe(order: &Rejection) -> String {
    let (cause, after) = (order.cause.name(), order.after.as_secs_f64());
    format!("{cause} for {after:.2} s, witness {}", order.witness)
}
