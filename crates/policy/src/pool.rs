//! The one owner of all state about backends and connections. Each submodule adds one concern to it.

mod backend;
mod discovery;
mod eviction;
mod flows;
mod probing;
mod reach;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use fastrand::Rng;

use self::backend::Backend;
use crate::flow::Flow;
use crate::listing::Listing;
use crate::time::{RunningClock, secs};
use crate::{Action, ConnectionId, Event, Gauges, Note, Routes, Settings, Source, Time, Verdict};

#[derive(Debug)]
pub struct Pool {
    identity: String,
    settings: Settings,
    rng: Rng,
    clock: RunningClock,
    now: Time,
    /// The earliest time asked for during this pass.
    deadline: Time,
    actions: Vec<Action>,

    listings: Vec<Listing>,
    /// When membership is next to be worked out from the listings.
    census_due: Option<Time>,
    overflowing: bool,
    saved: Vec<SocketAddr>,
    /// In this node's order of preference.
    backends: Vec<Backend>,
    routes: Routes,

    flows: BTreeMap<ConnectionId, Flow>,
    flow_timers: BTreeSet<(Time, ConnectionId)>,
    /// The last knock that any backend accepted.
    accepted: Option<(Time, SocketAddr)>,
    next_witness_search: Time,
    /// The last cut for frozen or not ready: when, and the start of the trouble that caused it.
    last_eviction: Option<(Time, Time)>,
}

/// One backend, for display.
#[derive(Clone, Debug, PartialEq)]
pub struct BackendView {
    pub address: SocketAddr,
    pub verdict: Verdict,
    pub evidence: String,
    pub usable: bool,
    /// It came back, and has not been good for long enough yet.
    pub recovering: bool,
    pub sources: Vec<Source>,
}

impl Pool {
    /// `identity` fixes this node's ranking of the backends; `seed` fixes the jitter.
    pub fn new(identity: String, seed: u64, settings: Settings, now: Time) -> Pool {
        let mut pool = Pool {
            identity,
            settings: Settings::default(),
            rng: Rng::with_seed(seed),
            clock: RunningClock::default(),
            now,
            deadline: now,
            actions: Vec::new(),
            listings: Vec::new(),
            census_due: None,
            overflowing: false,
            saved: Vec::new(),
            backends: Vec::new(),
            routes: Routes::default(),
            flows: BTreeMap::new(),
            flow_timers: BTreeSet::new(),
            accepted: None,
            next_witness_search: now,
            last_eviction: None,
        };
        pool.configure(settings, now);
        pool
    }

    pub fn configure(&mut self, settings: Settings, now: Time) {
        self.now = self.clock.read(now);
        self.settings = settings;
        self.adopt_sources();
    }

    /// Records an event. What follows from it comes out of the next [`Pool::advance`].
    pub fn handle(&mut self, event: Event, now: Time) {
        self.now = self.clock.read(now);
        let now = self.now;
        match event {
            Event::Resolved(source, answer) => self.resolved(&source, answer.as_ref()),
            Event::ResolverChanged => self.hurry_lookups(),
            Event::CredentialsChanged => self.backends.iter_mut().for_each(|backend| backend.health.urgent = true),
            Event::Probed(address, outcome) => self.probed(address, outcome),
            Event::Knocked(address, knock) => self.knocked(address, knock),
            Event::DialUnanswered(address) => self.with(address, |backend| backend.suspect(now, now)),
            Event::DialRefused(address) => self.with(address, |backend| backend.refused(now)),
            Event::HelloUnanswered(address) => self.with(address, |backend| backend.call_for_probe(now)),
            Event::Opened(id, address) => self.opened(id, address),
            Event::Wrote(id) => self.wrote(id),
            Event::Closed(id) => self.closed(id),
        }
    }

    /// Decides all that is due, adds it to `actions`, and gives the time at which to call again.
    pub fn advance(&mut self, now: Time, gauges: &impl Gauges, actions: &mut Vec<Action>) -> Time {
        self.now = self.clock.read(now);
        self.deadline = self.now + secs(60);
        self.take_census();
        self.check_probes(gauges);
        self.run_hunts(gauges);
        self.publish();
        self.plan_evictions();
        self.run_flows(gauges);
        self.send_probes();
        self.send_lookups();
        self.tidy_membership();
        for index in 0..self.backends.len() {
            self.wake_by(self.backends[index].hunt.as_ref().map(|hunt| hunt.next));
        }
        actions.append(&mut self.actions);
        self.clock.wake_at(self.deadline.max(self.now))
    }

    pub fn backends(&self) -> Vec<BackendView> {
        self.backends.iter().map(Backend::view).collect()
    }

    /// When `source` is next asked. `None` while it is being asked.
    pub fn next_lookup(&self, source: &Source) -> Option<Time> {
        let listing = self.listings.iter().find(|listing| listing.source == *source && !listing.withdrawn)?;
        Some(self.clock.outside(listing.due?))
    }

    /// Reports changed verdicts, and changed routes.
    fn publish(&mut self) {
        let mut went_bad = false;
        for backend in &mut self.backends {
            if let Some((verdict, evidence)) = backend.news() {
                went_bad |= verdict.is_bad();
                self.actions.push(Action::Note(Note::Verdict { backend: backend.address, verdict, evidence }));
            }
        }
        if went_bad {
            self.hurry_lookups();
        }
        let standby = self.settings.discover_endpoints;
        let mut routes: Vec<_> = self.backends.iter().map(|backend| backend.route(standby)).collect();
        routes.sort_by_key(|route| (route.tier, !route.preferred));
        if routes != self.routes.0 {
            self.routes = Routes(routes);
            self.actions.push(Action::Publish(self.routes.clone()));
        }
    }

    fn index_of(&self, address: SocketAddr) -> Option<usize> {
        self.backends.iter().position(|backend| backend.address == address)
    }

    fn with(&mut self, address: SocketAddr, change: impl FnOnce(&mut Backend)) {
        if let Some(index) = self.index_of(address) {
            change(&mut self.backends[index]);
        }
    }

    fn wake_by(&mut self, time: Option<Time>) {
        self.deadline = time.map_or(self.deadline, |time| time.min(self.deadline));
    }
}
