//! All that the pool keeps about one backend.

use std::net::SocketAddr;
use std::time::Duration;

use super::eviction::Eviction;
use crate::health::{Health, State};
use crate::hunt::{Hunt, Pace};
use crate::routes::{Route, Tier};
use crate::time::{Time, ms, secs};
use crate::{BackendView, Settings, Source, Verdict};

/// However many clients have doubts, a backend is asked at most this often.
const SHORTEST_GAP: Duration = ms(250);
/// HTTP/2 flow control gets no reply either, and a busy watch sends it all the time.
const BETWEEN_EARLY_PROBES: Duration = secs(5);
/// A round trip measured under congestion must not put failover off for long.
const LONGEST_ROUND_TRIP: Duration = secs(1);

#[derive(Debug)]
pub(super) struct Backend {
    pub(super) address: SocketAddr,
    pub(super) rank: u64,
    pub(super) sources: Vec<Source>,
    pub(super) retired_at: Option<Time>,
    pub(super) preferred: bool,
    /// Its probes and its clients may meet different apiservers.
    pub(super) balancer: bool,
    pub(super) connections: usize,

    pub(super) health: Health,
    /// The share of the interval that passes before the next probe.
    pub(super) probe_jitter: f64,
    next_early_probe: Time,
    pub(super) round_trip: Duration,

    pub(super) hunt: Option<Hunt>,
    /// When its kernel last ended a hunt.
    cleared: Option<Time>,
    /// The last moment at which it was held to be unreachable.
    pub(super) last_unreachable: Option<Time>,
    /// Until when its silence may be the fault of this node's own network.
    pub(super) doubt_until: Time,
    pub(super) patient: bool,

    pub(super) eviction: Option<Eviction>,
    reported: (Verdict, bool),
}

impl Backend {
    pub(super) fn new(address: SocketAddr, rank: u64) -> Backend {
        Backend {
            address,
            rank,
            sources: Vec::new(),
            retired_at: None,
            preferred: false,
            balancer: false,
            connections: 0,
            health: Health::new(),
            probe_jitter: 1.0,
            next_early_probe: Time::default(),
            round_trip: Duration::ZERO,
            hunt: None,
            cleared: None,
            last_unreachable: None,
            doubt_until: Time::default(),
            patient: false,
            eviction: None,
            reported: (Verdict::Unknown, false),
        }
    }

    pub(super) fn is_unreachable(&self) -> bool {
        self.health.state == State::Unreachable
    }

    pub(super) fn is_usable(&self) -> bool {
        self.health.state.is_good() && self.retired_at.is_none()
    }

    pub(super) fn pace(&self, settings: &Settings) -> Pace {
        Pace::new(settings.timings.unreachable_after, self.round_trip.min(LONGEST_ROUND_TRIP))
    }

    /// Something sent to it at `since` has had no answer.
    pub(super) fn suspect(&mut self, since: Time, now: Time) {
        if self.hunt.is_none() && !self.is_unreachable() {
            self.hunt = Some(Hunt::new(since, self.cleared.map_or(now, |cleared| now.max(cleared + SHORTEST_GAP))));
        }
    }

    /// Its kernel has answered.
    pub(super) fn heard(&mut self, now: Time) {
        if self.hunt.take().is_some() {
            self.cleared = Some(now);
        }
        self.health.heard();
    }

    pub(super) fn refused(&mut self, now: Time) {
        self.heard(now);
        self.health.refused(now);
    }

    pub(super) fn call_for_probe(&mut self, now: Time) {
        let recent = self.health.last_sent.is_some_and(|sent| now - sent < SHORTEST_GAP);
        self.health.urgent |= !recent && self.health.state.is_good() && self.health.next_check().is_none();
    }

    /// A client that waits for a reply writes nothing, so only a probe can find that its master has vanished.
    pub(super) fn reply_is_overdue(&mut self, now: Time) {
        if now < self.next_early_probe || !self.health.state.is_good() {
            return;
        }
        self.next_early_probe = now + BETWEEN_EARLY_PROBES;
        match self.health.next_check() {
            // That probe may have been acknowledged just before the end, and then it too only waits.
            Some(_) => self.suspect(now, now),
            None => self.health.urgent = true,
        }
    }

    fn verdict(&self) -> Verdict {
        match self.health.state.verdict() {
            Verdict::Ready | Verdict::Unknown if self.retired_at.is_some() => Verdict::Retired,
            verdict => verdict,
        }
    }

    fn evidence(&self) -> String {
        if self.verdict() == Verdict::Retired { "out of discovery".into() } else { self.health.state.evidence() }
    }

    /// The verdict and its evidence, if they have changed since the last call.
    pub(super) fn news(&mut self) -> Option<(Verdict, String)> {
        let current = (self.verdict(), self.is_usable());
        (std::mem::replace(&mut self.reported, current) != current).then(|| (current.0, self.evidence()))
    }

    pub(super) fn route(&self, balancers_stand_by: bool) -> Route {
        let tier = match self.verdict() {
            Verdict::Unknown if self.health.state == State::Unprobed => Tier::Unprobed,
            Verdict::Ready | Verdict::Unknown if self.health.probation.is_some() => Tier::Recovering,
            Verdict::Ready | Verdict::Unknown if self.balancer && balancers_stand_by => Tier::Standby,
            Verdict::Ready | Verdict::Unknown => Tier::Steady,
            Verdict::Retired => Tier::Retired,
            Verdict::Slow => Tier::Slow,
            Verdict::ShuttingDown => Tier::ShuttingDown,
            Verdict::NotReady => Tier::NotReady,
            Verdict::Foreign => Tier::Foreign,
            Verdict::Frozen => Tier::Frozen,
            Verdict::Unreachable => Tier::Unreachable,
        };
        Route { backend: self.address, tier, preferred: self.preferred }
    }

    pub(super) fn view(&self) -> BackendView {
        BackendView {
            address: self.address,
            verdict: self.verdict(),
            evidence: self.evidence(),
            usable: self.is_usable(),
            recovering: self.is_usable() && self.health.probation.is_some(),
            sources: self.sources.clone(),
        }
    }
}
