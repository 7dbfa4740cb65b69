//! Hands the policy's orders to the fence's helper, and keeps what `status` says of the fence.

mod census;
mod link;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use crate::task::{self, Task};
use lifeline_fence::{Detour, Fault, Helper, HelperReport, PodPath, Targets};
use lifeline_policy::{Cause, FenceOrders, Rejection, Routes};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tracing::{info, warn};

use self::census::FlowCounts;
use self::service::ServiceFinder;
use super::journal::Journal;
use super::message::{FenceNews, Outbox};
use crate::carried::{CarriedFence, CarriedHelper, CarriedRejection};
use crate::files::Files;
use crate::status::{CutMode, EntryKind, FenceStatus, HelperState, Rejected, ServiceStatus};
use crate::sys;

/// Dropping it ends the helper, and so lifts the fence.
pub(super) struct Fence {
    mode: CutMode,
    status: FenceStatus,
    orders: FenceOrders,
    backends: BTreeSet<SocketAddr>,
    flows: FlowCounts,
    /// When each suspect last served a flow.
    served: BTreeMap<SocketAddr, Instant>,
    wants_survey: bool,
    /// Whether any backend is usable.
    has_home: bool,
    wanted: watch::Sender<Targets>,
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
            Err(fault) => fence.change(|status| status.helper = HelperState::Failed(fault)),
        }
        fence
    }

    /// For a fence that a reload has turned on. The capabilities for a helper went at the start.
    pub(super) fn without_helper(outbox: Outbox) -> Fence {
        let mut fence = Fence::new(outbox);
        fence.change(|status| status.helper = HelperState::Gone);
        fence
    }

    pub(super) fn carry(&self) -> CarriedFence {
        let helper = match (&self.link, self.status.helper) {
            (Some((task, helper)), _) if !task.is_finished() => Some(Ok(*helper)),
            (None, HelperState::Failed(fault)) => Some(Err(fault)),
            _ => None,
        };
        let rejected = self.status.rejected.iter().filter_map(|each| {
            let order = self
                .orders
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
    pub(super) fn resume(carried: CarriedFence, orders: &FenceOrders, outbox: Outbox) -> Fence {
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
        fence.orders = orders.clone();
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
            orders: FenceOrders::default(),
            backends: BTreeSet::new(),
            flows: FlowCounts::default(),
            served: BTreeMap::new(),
            wants_survey: false,
            has_home: false,
            wanted: watch::Sender::new(Targets {
                yields: true,
                ..Targets::default()
            }),
            link: None,
            service: ServiceFinder::new(outbox),
        }
    }

    pub(super) fn configure(&mut self, mode: CutMode, is_optional: bool) {
        self.mode = mode;
        self.status.is_optional = is_optional;
        self.publish();
    }

    pub(super) fn follow_list(&mut self, is_readable: bool) {
        self.change(|status| status.lacks_list = status.is_optional && !is_readable);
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

    /// Whether the masters are worth the probes that pods need.
    pub(super) fn watches_masters(&self) -> bool {
        let has_failed = matches!(self.status.helper, HelperState::Failed(_));
        !(self.stands_by() || (self.status.is_optional && has_failed))
    }

    fn stands_by(&self) -> bool {
        self.status.helper == HelperState::StandingBy
    }

    fn is_counting(&self) -> bool {
        self.is_working() || self.stands_by()
    }

    /// Whether conntrack has every flow. Elsewhere only a nudge would show where an idle one leads.
    fn can_count(&self) -> bool {
        let path = self.status.cover.as_ref().and_then(|cover| cover.path);
        path != Some(PodPath::BypassesNetfilter)
    }

    /// Call [`Fence::publish`] afterwards, since this may call for a count.
    pub(super) fn has_flows(&self, backend: SocketAddr, max_age: Duration) -> bool {
        self.is_counting() && (!self.can_count() || self.flows.has_flows(backend, max_age))
    }

    pub(super) fn flows_on(&self, backend: SocketAddr) -> Option<usize> {
        if !self.is_counting() || !self.can_count() {
            return None;
        }
        self.flows.last_on(backend)
    }

    pub(super) fn count_flows(&mut self, done: oneshot::Sender<()>) {
        if self.is_counting() {
            self.flows.refresh(done);
            self.publish();
        }
    }

    pub(super) fn survey_pods(&mut self) {
        self.wants_survey = self.is_working();
    }

    pub(super) fn since_flow_served(&self, backend: SocketAddr) -> Option<Duration> {
        Some(self.served.get(&backend)?.elapsed())
    }

    pub(super) fn follow_routes(&mut self, routes: &Routes) {
        self.backends = routes.backends().collect();
        self.served
            .retain(|backend, _| self.backends.contains(backend));
        self.has_home = routes.home().is_some();
        self.publish();
    }

    /// `via` is the backend that is being asked for the cluster's list.
    pub(super) fn look_for_service(&mut self, via: SocketAddr, files: &Files) {
        if files.service.is_some() {
            return self.change(|status| {
                status.service = ServiceStatus {
                    address: files.service,
                    problem: None,
                }
            });
        }
        self.service
            .look(&self.status.service, via, &files.credentials);
    }

    pub(super) fn hear(&mut self, news: FenceNews, journal: &Journal) {
        match news {
            FenceNews::Helper(state) => self.change(|status| status.helper = state),
            FenceNews::Service(service) => self.change(|status| status.service = service),
            FenceNews::Report(report) => self.take_report(report, journal),
        }
    }

    fn take_report(&mut self, report: HelperReport, journal: &Journal) {
        journal.freed(report.freed);
        self.flows.record(report.flows);
        self.wants_survey = false;
        let now = Instant::now();
        let served = report.served.into_iter();
        self.served
            .extend(served.filter_map(|(backend, ago)| Some((backend, now.checked_sub(ago)?))));
        self.change(|status| {
            status.cover = report
                .cover
                .or(status.cover.take())
                .filter(|_| !report.stands_by);
            status.counts.reset += report.counts.reset;
            status.counts.detoured += report.counts.detoured;
            status.helper = if report.stands_by {
                HelperState::StandingBy
            } else {
                HelperState::Working
            };
        });
    }

    /// Logs what that means for the node's clients, if anything.
    fn change(&mut self, change: impl FnOnce(&mut FenceStatus)) {
        let before = (self.status.problem(), self.status.helper);
        change(&mut self.status);
        self.publish();
        let problem = self.status.problem();
        if before == (problem.clone(), self.status.helper) {
            return;
        }
        match problem {
            Some(problem) => warn!(
                problem = problem.what(),
                help = problem.help(),
                "the fence cannot do its work; the relay goes on"
            ),
            None if self.stands_by() => {
                info!("the fence stands by, since another is at work on this node");
            }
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
        self.orders = orders;
        self.publish();
    }

    /// Tells the helper of any change.
    pub(super) fn publish(&self) {
        let (orders, service) = (&self.orders, self.status.service.address);
        let mut wanted = Targets {
            service,
            masters: self.backends.iter().copied().collect(),
            wants_count: self.flows.is_wanted(),
            wants_survey: self.wants_survey,
            yields: true,
            ..Targets::default()
        };
        if self.mode == CutMode::Enforce {
            wanted.rejected = orders.rejected.iter().map(|each| each.backend).collect();
            wanted.draining = (orders.draining.iter())
                .map(|each| (each.backend, each.span))
                .collect();
            wanted.dead.clone_from(&orders.rejected_behind_service);
            wanted.unreachable.clone_from(&orders.unreachable);
            if let (Some(from), Some(to)) = (service, orders.detour) {
                wanted.detour = Some(Detour { from, to });
            }
            // One whose upstream or credentials are wrong must not keep a sound one from working.
            let can_see = self.has_home && service.is_some() && !self.status.lacks_list;
            wanted.yields = !can_see && orders.are_passive();
            if !wanted.yields {
                wanted.suspects.clone_from(&orders.suspects);
            }
        }
        if *self.wanted.borrow() != wanted {
            self.wanted.send_replace(wanted);
        }
    }
}

fn describe(order: &Rejection) -> String {
    let (cause, after) = (order.cause.name(), order.after.as_secs_f64());
    format!("{cause} for {after:.2} s, witness {}", order.witness)
}
