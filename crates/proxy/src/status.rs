//! What the proxy sees and what it did, at one moment.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use lifeline_client::CredentialsStatus;
use lifeline_fence::{Counts, Fault, PodCover};
use lifeline_policy::{BackendKind, BackendView, Cause, Source, Tenant};
use lifeline_problem::Problem;

#[derive(Clone, Debug)]
pub struct Status {
    pub now: SystemTime,
    pub started: SystemTime,
    pub listen: Vec<SocketAddr>,
    /// Those, and any that it has given up for now.
    pub own_addresses: Vec<SocketAddr>,
    pub observe_only: bool,
    pub connections: usize,
    pub max_connections: usize,
    /// Who holds the most, and at least how many. `None` while there are only a few.
    pub largest_share: Option<(Tenant, usize)>,
    /// The memory that waits for peers to read it.
    pub queued_bytes: usize,
    /// Who has lately lost connections for holding the most of that.
    pub over_memory_share: Option<Tenant>,
    /// Whether clients keep hanging up on seeing the apiserver's certificate.
    pub handshakes_abandoned: bool,
    /// By address.
    pub backends: Vec<BackendStatus>,
    /// The masters that have died, and that nothing has replaced.
    pub missing: Vec<SocketAddr>,
    pub drains: DrainsStatus,
    /// `timings.drain`.
    pub drain_span: Duration,
    /// Why the addresses could not be saved.
    pub save_problem: Option<Problem>,
    pub sources: Vec<SourceStatus>,
    pub credentials: CredentialsStatus,
    /// `None` while the fence is off.
    pub fence: Option<FenceStatus>,
    /// Oldest first.
    pub journal: Vec<Entry>,
}

impl Status {
    /// The backends that answer for the masters, and that the cluster does not know as its own. The
    /// fence never rejects one, whatever `load-balancer` says.
    pub fn balancers(&self) -> impl Iterator<Item = SocketAddr> {
        let views = self.backends.iter().map(|backend| &backend.view);
        let knows_masters = views
            .clone()
            .any(|view| view.sources.contains(&Source::Endpoints));
        let balancers = views.filter(move |view| match view.kind {
            BackendKind::Balancer => true,
            BackendKind::Unknown => knows_masters && view.usable,
            BackendKind::Master => false,
        });
        balancers.map(|view| view.address)
    }

    pub fn lacks_optional_fence(&self) -> bool {
        self.fence.as_ref().is_some_and(FenceStatus::is_forgone)
    }
}

#[derive(Clone, Debug)]
pub struct BackendStatus {
    pub view: BackendView,
    /// When it got its verdict.
    pub since: SystemTime,
    /// Since when it has been in service with no fault, but for moments of slowness.
    pub steady_since: Option<SystemTime>,
    /// How long the last probe took, unless the backend has gone silent.
    pub probe_time: Option<Duration>,
    pub connections: usize,
    /// The open flows that go past the relay, as the fence last counted them.
    pub flows: Option<usize>,
    pub home: bool,
}

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub source: Source,
    /// `None` while it is being asked.
    pub next_lookup: Option<SystemTime>,
    pub history: LookupHistory,
    /// Whether it is read with no setting that asks for it.
    pub is_optional: bool,
}

impl SourceStatus {
    /// Whether the proxy does without it, and that is no fault.
    pub fn is_forgone(&self) -> bool {
        self.is_optional && self.history.answered.is_none()
    }
}

#[derive(Clone, Debug, Default)]
pub struct LookupHistory {
    /// The last answer that had any address, and when it came.
    pub addresses: Vec<SocketAddr>,
    pub answered: Option<SystemTime>,
    /// What is wrong as of the last lookup.
    pub problem: Option<Problem>,
    /// It stays after lookups work again.
    pub last_problem: Option<(SystemTime, Problem)>,
    pub failures: u64,
}

#[derive(Clone, Debug, Default)]
pub struct DrainsStatus {
    /// Each master that an operator has drained, and since when.
    pub since: BTreeMap<IpAddr, SystemTime>,
    /// Why the annotation's latest value has changed nothing.
    pub unreadable: Option<Problem>,
    pub sight: DrainSight,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DrainSight {
    #[default]
    Starting,
    Watching,
    /// Probes are anonymous or unverified.
    NoIdentity,
    Lost(Problem),
}

#[derive(Clone, Debug, Default)]
pub struct FenceStatus {
    /// Whether it is on only where it can work.
    pub is_optional: bool,
    /// Whether it rejects nothing for want of the cluster's list. Only an optional one holds back so.
    pub lacks_list: bool,
    pub helper: HelperState,
    pub service: ServiceStatus,
    pub rejected: Vec<Rejected>,
    /// Where new connections to the Service go, and since when.
    pub detour: Option<(SocketAddr, SystemTime)>,
    /// Since the start.
    pub counts: Counts,
    /// `None` until the helper has looked at the pods, and while it stands by.
    pub cover: Option<PodCover>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum HelperState {
    #[default]
    Starting,
    Working,
    /// Another proxy's fence is at work on this node.
    StandingBy,
    Failed(Fault),
    /// It has not answered an order for as long as one lasts.
    Stalled,
    /// It has ended, or the fence was off at the start. Only a restart brings a new one.
    Gone,
}

/// The `kubernetes` Service, as this node reaches it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceStatus {
    pub address: Option<SocketAddr>,
    /// Why the address is unknown.
    pub problem: Option<Problem>,
}

#[derive(Clone, Debug)]
pub struct Rejected {
    pub backend: SocketAddr,
    pub cause: Cause,
    pub since: SystemTime,
}

impl FenceStatus {
    /// Whether it cannot work here, and that is no fault.
    pub fn is_forgone(&self) -> bool {
        let has_broken = matches!(self.helper, HelperState::Stalled | HelperState::Gone);
        self.is_optional && !has_broken && self.problem().is_some()
    }

    /// Why some or all of its clients are unprotected.
    pub fn problem(&self) -> Option<Problem> {
        let restart = "restart the proxy";
        match self.helper {
            HelperState::Starting | HelperState::Working if self.lacks_list => Some(Problem::new(
                "this node's identity cannot read the cluster's list of masters",
                "install the Helm chart, which has an identity of its own",
            )),
            HelperState::Starting | HelperState::Working | HelperState::StandingBy => {
                let not_freed = || lifeline_node::fence::why_not_freed(self.cover.as_ref()?);
                self.service.problem.clone().or_else(not_freed)
            }
            HelperState::Failed(fault) => Some(lifeline_node::fence::explain(fault)),
            HelperState::Stalled => Some(Problem::new("its helper does not answer", restart)),
            HelperState::Gone => Some(Problem::new("its helper is not running", restart)),
        }
    }
}

/// One thing that happened to a backend, or to a connection on it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub at: SystemTime,
    pub backend: SocketAddr,
    pub kind: EntryKind,
    pub detail: String,
}

#[derive(Clone, Debug)]
pub enum EntryKind {
    Added,
    Removed,
    Verdict,
    Fenced(CutMode),
    Unfenced,
    /// The fence has reset flows of the clients that the detail names.
    Freed,
    Detour(CutMode),
    Cut {
        cause: Cause,
        /// The client's process, or else its address.
        client: String,
        mode: CutMode,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CutMode {
    #[default]
    Enforce,
    /// The cut is logged, and the connection lives on.
    Observe,
}

impl EntryKind {
    /// `cut` is a cut's cause and client. `None` for what only another release knows.
    pub(crate) fn from_name(name: &str, cut: Option<(String, String)>) -> Option<EntryKind> {
        let cut = cut.and_then(|(cause, client)| Some((Cause::from_name(&cause)?, client)));
        let mut all = vec![
            Self::Added,
            Self::Removed,
            Self::Verdict,
            Self::Unfenced,
            Self::Freed,
        ];
        for mode in [CutMode::Enforce, CutMode::Observe] {
            all.extend([Self::Fenced(mode), Self::Detour(mode)]);
            all.extend(cut.clone().map(|(cause, client)| Self::Cut {
                cause,
                client,
                mode,
            }));
        }
        all.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(&self) -> &'static str {
        match self {
            EntryKind::Added => "added",
            EntryKind::Removed => "removed",
            EntryKind::Verdict => "verdict",
            EntryKind::Fenced(CutMode::Enforce) => "fenced",
            EntryKind::Fenced(CutMode::Observe) => "would fence",
            EntryKind::Unfenced => "unfenced",
            EntryKind::Freed => "freed",
            EntryKind::Detour(CutMode::Enforce) => "detour",
            EntryKind::Detour(CutMode::Observe) => "would detour",
            EntryKind::Cut {
                mode: CutMode::Enforce,
                ..
            } => "cut",
            EntryKind::Cut {
                mode: CutMode::Observe,
                ..
            } => "would cut",
        }
    }
}
