//! One backend as a whole: a read-only join of what each concern knows of it, for one moment.

use std::net::SocketAddr;
use std::time::Duration;

use crate::assess::Assessment;
use crate::failure::ConnectFailure;
use crate::membership::{BackendKind, Member};
use crate::observations::Observations;
use crate::routes::{Route, Tier};
use crate::rules::Rule;
use crate::settings::Settings;
use crate::source::Source;
use crate::time::{Deadlines, Time, secs};
use crate::verdict::{Evidence, Verdict};

/// Longer than an apiserver takes to restart, during which clients are better off waiting.
const DOWN_AFTER: Duration = secs(10);

#[derive(Clone, Debug)]
pub(crate) struct Backend<'a> {
    pub(crate) member: &'a Member,
    pub(crate) seen: &'a Observations,
    /// It takes no account of discovery or of drains, so its verdict is never `Retired` or `Drained`.
    pub(crate) assessment: Assessment,
    pub(crate) probation_ends: Option<Time>,
    pub(crate) has_relayed_clients: bool,
    /// `None` if the fence is off, or has no part in it.
    pub(crate) behind_fence: Option<BehindFence>,
    /// Whether `prefer: nearest` is set, and it is among the nearest.
    pub(crate) is_near: bool,
    /// Whether a client has just failed here, and the handshake that settles it is on its way.
    pub(crate) has_failed_a_client: bool,
    pub(crate) excuse: Option<Excuse>,
    /// Whether an operator has drained it, and another master can take its clients.
    pub(crate) is_drained: bool,
}

/// Of the clients that reach a backend past the relay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BehindFence {
    /// It may have some, which a verdict would free.
    Watched,
    /// They are kept from it until it recovers.
    Rejected,
}

/// Why its failure is no master's fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Excuse {
    /// This node reaches the masters only by way of a load balancer, or at other addresses.
    OutOfReach,
    /// The config gives this address, and the cluster has another master in its place.
    Replaced,
}

/// One backend, for display.
#[derive(Clone, Debug, PartialEq)]
pub struct BackendView {
    pub address: SocketAddr,
    pub kind: BackendKind,
    pub verdict: Verdict,
    pub evidence: Evidence,
    pub usable: bool,
    /// It came back, and has not been good for long enough yet.
    pub recovering: bool,
    /// Whether a drain holds for it, whatever its verdict.
    pub is_drained: bool,
    pub sources: Vec<Source>,
    pub round_trip: Option<Duration>,
}

impl Backend<'_> {
    pub(crate) fn address(&self) -> SocketAddr {
        self.member.address
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.has_relayed_clients || self.has_pods()
    }

    /// Whether it is taken to have clients that the fence could free.
    pub(crate) fn has_pods(&self) -> bool {
        self.behind_fence == Some(BehindFence::Watched)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.member.retired_at.is_some()
    }

    pub(crate) fn is_preferred(&self) -> bool {
        self.member.preferred || self.is_near
    }

    /// The rule for its assessment.
    pub(crate) fn rule(&self) -> Rule {
        Rule::of(self.assessment.verdict, &self.assessment.evidence)
    }

    /// The rule for its drain, which holds where its assessment moves no client.
    pub(crate) fn drain_rule(&self) -> Option<Rule> {
        let rule = || Rule::of(Verdict::Drained, &Evidence::OperatorsWish);
        self.is_drained.then(rule)
    }

    /// Whether it serves the connections that it has, and takes new ones.
    pub(crate) fn works(&self) -> bool {
        self.rule().tier.is_usable()
    }

    pub(crate) fn has_fault(&self) -> bool {
        self.rule().tier > Tier::Unprobed
    }

    pub(crate) fn fails_new_connections(&self) -> bool {
        matches!(self.assessment.evidence, Evidence::NewConnections(_))
    }

    /// Whether this node can get no connection to it.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.seen.kernel.outage.is_some() || self.seen.new_connections.failure.is_some()
    }

    /// Whether the kept connection is served, whatever becomes of new ones.
    pub(crate) fn serves_open_connections(&self) -> bool {
        self.works() || (self.fails_new_connections() && self.seen.trouble_since.is_none())
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.works() && !self.is_retired() && !self.is_drained
    }

    /// Whether a drained master's clients can come here. A load balancer may lead them back.
    pub(crate) fn can_take_over(&self) -> bool {
        self.is_usable() && !self.member.is_balancer()
    }

    /// Usable, past any probation, and with no failure since its last pass.
    pub(crate) fn is_settled(&self) -> bool {
        self.is_usable() && self.probation_ends.is_none() && self.seen.trouble_since.is_none()
    }

    /// Whether clients may be moved to it: it works, and has done so for a while.
    pub(crate) fn is_trusted(&self, now: Time) -> bool {
        self.works() && self.seen.has_clean_record(now) && self.seen.readyz.last_pass.is_some()
    }

    /// The verdict to route by, in which discovery and drains have their part.
    fn verdict_and_evidence(&self) -> (Verdict, &Evidence) {
        if self.is_drained && !self.has_fault() {
            (Verdict::Drained, &Evidence::OperatorsWish)
        } else if self.is_retired() && !self.has_fault() {
            (Verdict::Retired, &Evidence::OutOfDiscovery)
        } else {
            (self.assessment.verdict, &self.assessment.evidence)
        }
    }

    /// The verdict to show, which blames no master that has an excuse.
    pub(crate) fn shown(&self) -> (Verdict, &Evidence) {
        match self.excuse {
            Some(Excuse::OutOfReach) => (Verdict::Unroutable, &Evidence::OutOfReach),
            Some(Excuse::Replaced) => (Verdict::Retired, &Evidence::Replaced),
            None => self.verdict_and_evidence(),
        }
    }

    pub(crate) fn route(&self, settings: &Settings, deadlines: &mut Deadlines) -> Route {
        let (verdict, evidence) = self.verdict_and_evidence();
        let tier = match Rule::of(verdict, evidence).tier {
            Tier::Steady if self.probation_ends.is_some() => Tier::Recovering,
            Tier::Steady if self.member.is_balancer() && settings.discover_endpoints => {
                Tier::Standby
            }
            tier => tier,
        };
        let is_down = match self.seen.new_connections.failure {
            Some((ConnectFailure::Refused, since)) => deadlines.has_come(since + DOWN_AFTER),
            // It must not keep clients waiting when all of the other family refuse.
            _ => verdict == Verdict::Unroutable,
        };
        Route {
            preferred: self.is_preferred(),
            suspected: self.seen.kernel.awaits_syn_ack || self.has_failed_a_client,
            is_down,
            ..Route::new(self.address(), tier, self.seen.round_trip)
        }
    }

    pub(crate) fn view(&self) -> BackendView {
        let (verdict, evidence) = self.shown();
        BackendView {
            address: self.address(),
            kind: self.member.kind,
            verdict,
            evidence: evidence.clone(),
            usable: self.is_usable(),
            recovering: self.is_usable() && self.probation_ends.is_some(),
            is_drained: self.is_drained,
            sources: self.member.sources.clone(),
            round_trip: self.seen.round_trip.known(),
        }
    }
}
