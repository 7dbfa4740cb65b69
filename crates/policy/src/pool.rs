//! Joins the concerns: it hands each event to those that it touches, and runs them in order.
//!
//! No concern reaches into another. What one must know of the others is passed to it here.

mod cuts;
mod resume;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

pub use self::resume::Known;
use crate::action::{Action, Agenda, FenceOrders, Note};
use crate::announcements::Announcements;
use crate::backend::{Backend, BackendView};
use crate::budget::Hint;
use crate::client::AbandonedHandshakes;
use crate::connections::{Connections, FIRST_LOOK};
use crate::event::{Event, HandshakeEnd};
use crate::evictions::Evictions;
use crate::excuses;
use crate::fence::{FencePolicy, Review, Survey};
use crate::gauges::Gauges;
use crate::membership::{Membership, Need};
use crate::monitor::Monitor;
use crate::probe::SynOutcome;
use crate::retention::{self, SavedAddresses};
use crate::roster::Roster;
use crate::routes::Routes;
use crate::settings::{Settings, Switch};
use crate::source::Source;
use crate::time::{Deadlines, RunningClock, Time, secs};
use crate::verdict::Verdict;
use crate::withdrawals::Withdrawals;

const LONGEST_SLEEP: Duration = secs(60);

#[derive(Debug)]
pub struct Pool {
    settings: Settings,
    rng: Rng,
    clock: RunningClock,
    agenda: Agenda,
    /// Before this, [`Pool::advance`] has nothing to decide.
    next_pass: Time,
    last_pass: Time,

    membership: Membership,
    monitor: Monitor,
    connections: Connections,
    evictions: Evictions,
    fence: FencePolicy,
    handshakes: AbandonedHandshakes,
    saved: SavedAddresses,
    roster: Roster,
    withdrawals: Withdrawals,
    announcements: Announcements,

    /// What was last published: the routes, the fence's orders, and each backend's verdict and
    /// whether it was usable.
    routes: Routes,
    fence_orders: FenceOrders,
    reported: BTreeMap<SocketAddr, (Verdict, bool)>,
}

impl Pool {
    /// `identity` fixes this node's ranking of the backends; `seed` fixes the jitter.
    pub fn new(identity: String, seed: u64, settings: Settings, now: Time) -> Pool {
        let mut pool = Pool {
            settings: Settings::default(),
            rng: Rng::with_seed(seed),
            clock: RunningClock::default(),
            agenda: Agenda::default(),
            next_pass: Time::default(),
            last_pass: now,
            membership: Membership::new(identity),
            monitor: Monitor::default(),
            connections: Connections::default(),
            evictions: Evictions::default(),
            fence: FencePolicy::default(),
            handshakes: AbandonedHandshakes::default(),
            saved: SavedAddresses::default(),
            roster: Roster::default(),
            withdrawals: Withdrawals::default(),
            announcements: Announcements::new(seed),
            routes: Routes::default(),
            fence_orders: FenceOrders::default(),
            reported: BTreeMap::new(),
        };
        pool.configure(settings, now);
        pool
    }

    pub fn configure(&mut self, settings: Settings, now: Time) {
        let now = self.clock.read(now);
        let sources = settings.sources();
        // The file names the upstreams that it is for, so it must be written again.
        if self
            .settings
            .sources()
            .iter()
            .any(|old| !sources.contains(old))
        {
            self.saved = SavedAddresses::default();
        }
        if !settings.discover_endpoints {
            self.roster = Roster::default();
        }
        self.membership.adopt(sources, now);
        self.monitor.configure(&settings);
        self.settings = settings;
        self.next_pass = now;
    }

    /// Offers addresses saved by an earlier run, which count until every source has had its say.
    pub fn restore(&mut self, addresses: &[SocketAddr], now: Time) {
        self.next_pass = Time::default();
        self.saved = SavedAddresses::new(addresses);
        self.membership.restore(addresses, self.clock.read(now));
    }

    pub fn backends(&self) -> Vec<BackendView> {
        self.as_of_last_pass().iter().map(Backend::view).collect()
    }

    /// The masters that have died, and that nothing has replaced.
    pub fn missing(&self) -> Vec<SocketAddr> {
        self.roster.missing()
    }

    fn as_of_last_pass(&self) -> Vec<Backend<'_>> {
        let (members, now) = (self.membership.members(), self.last_pass);
        let mut backends =
            self.monitor
                .join(members, &self.connections, &mut Deadlines::at(now), now);
        self.withdrawals.assign(&mut backends, now);
        excuses::assign(&mut backends, &self.roster.missing());
        backends
    }

    /// When `source` is next asked. `None` while it is being asked.
    pub fn next_lookup(&self, source: &Source) -> Option<Time> {
        let due = self.membership.next_lookup(source)?;
        Some(self.clock.outside(due))
    }

    /// Whether clients keep hanging up on seeing the apiserver's certificate.
    pub fn handshakes_abandoned(&mut self, now: Time) -> bool {
        self.handshakes.in_burst(self.clock.read(now))
    }

    /// Records an event. What follows from it comes out of the next [`Pool::advance`].
    pub fn handle(&mut self, event: Event, now: Time) {
        let now = self.clock.read(now);
        // Clients come and go by the thousand, and none needs a look before its first write does.
        let can_wait = match &event {
            Event::Opened(..) | Event::Wrote(_) | Event::Closed(_) => true,
            Event::HandshakeFailed(end) => self.monitor.has_handshake_planned(end.backend),
            _ => false,
        };
        self.next_pass = self
            .next_pass
            .min(if can_wait { now + FIRST_LOOK } else { now });
        match event {
            Event::Resolved(source, answer) => {
                // An upstream's first answer comes before any probe, and is no emergency.
                let has_tried =
                    !self.membership.members().is_empty() || source == Source::Endpoints;
                let need = if has_tried && self.routes.home().is_none() {
                    Need::Urgent
                } else {
                    Need::Routine
                };
                self.membership
                    .resolved(&source, answer.as_ref(), need, now, &mut self.rng);
            }
            Event::ResolverChanged => self.membership.hurry_lookups(now, &mut self.rng),
            Event::CredentialsChanged(credentials) => {
                self.monitor.credentials_changed(credentials, now)
            }
            Event::Probed(backend, probe, outcome) => {
                self.monitor.probed(backend, probe, outcome, now)
            }
            Event::SynProbed(backend, outcome) => self.monitor.syn_probed(backend, outcome, now),
            Event::DialRefused(backend) => {
                self.monitor.syn_probed(backend, SynOutcome::Refused, now)
            }
            Event::DialUnanswered(backend) => {
                self.monitor.suspect(backend, now, now);
                self.monitor.hint(backend, Hint::ConnectFailed, now);
            }
            Event::HelloUnanswered(backend) => {
                self.monitor.hint(backend, Hint::HelloUnanswered, now);
                self.monitor.hint(backend, Hint::ConnectFailed, now);
            }
            Event::HelloRefused(backend) => self.monitor.hint(backend, Hint::ConnectFailed, now),
            Event::HandshakeFailed(end) => self.handshake_failed(end, now),
            Event::Opened(id, backend) => {
                let eviction = self.evictions.for_relay(backend, now);
                self.connections
                    .open(id, backend, eviction, now, &mut self.rng);
            }
            Event::Wrote(id) => self.connections.wrote(id, now),
            Event::Closed(id) => self.connections.close(id),
            Event::Stopping(span) => {
                self.evictions.stop_within(span, now);
                for backend in self.routes.backends() {
                    let wanted = self.evictions.for_relay(backend, now);
                    self.connections.replan(backend, wanted, now, &mut self.rng);
                }
            }
            Event::Drains(list) => self.withdrawals.hear(list, now),
            Event::Freed(backend) => self.announcements.freed(backend, now),
            Event::FenceLapsed => {
                for backend in self.fence.lapsed(now) {
                    self.monitor.request_readyz(backend);
                }
            }
        }
    }

    /// Decides all that is due, adds it to `actions`, and gives the time at which to call again.
    pub fn advance(&mut self, now: Time, gauges: &impl Gauges, actions: &mut Vec<Action>) -> Time {
        let now = self.clock.read(now);
        if now < self.next_pass {
            return self.clock.wake_at(self.next_pass);
        }
        self.last_pass = now;
        // Evidence comes first, then verdicts, then the cuts that rest on them, then new questions.
        self.review_membership(now);
        let members = self.membership.members();
        self.monitor
            .observe(members, &self.connections, gauges, now, &mut self.agenda);
        self.act_on_verdicts(gauges, now);
        self.check_connections(gauges, now);
        self.monitor.send_probes(
            self.membership.members(),
            &self.connections,
            now,
            &mut self.rng,
            &mut self.agenda,
        );

        self.agenda.wake_by(self.connections.next_check());
        actions.append(&mut self.agenda.actions);
        let latest = now + LONGEST_SLEEP;
        let deadline = self.agenda.deadline.take().unwrap_or(latest);
        self.next_pass = deadline.clamp(now, latest);
        self.clock.wake_at(self.next_pass)
    }

    fn handshake_failed(&mut self, end: HandshakeEnd, now: Time) {
        if self.handshakes.client_closed(end.bytes_sent, now) {
            self.agenda.note(Note::HandshakesAbandoned);
        }
        self.monitor.hint(end.backend, Hint::ConnectFailed, now);
    }

    fn review_membership(&mut self, now: Time) {
        let is_idle = |backend| self.connections.count(backend) == 0;
        let works = |backend| {
            self.reported
                .get(&backend)
                .is_some_and(|&(_, usable)| usable)
        };
        for note in self.membership.review(&self.settings, is_idle, works, now) {
            self.follow_membership(note, now);
        }
    }

    /// Keeps every concern's table in step with the members.
    fn follow_membership(&mut self, note: Note, now: Time) {
        match note {
            Note::Added { backend, .. } => {
                self.monitor.add(backend, now, &mut self.rng);
                self.reported.insert(backend, (Verdict::Unknown, false));
            }
            Note::Removed { backend } => {
                self.monitor.remove(backend);
                self.reported.remove(&backend);
                self.announcements.remove(backend);
            }
            _ => {}
        }
        self.agenda.note(note);
    }

    /// Routes, evictions and the fence all follow from the same verdicts.
    fn act_on_verdicts(&mut self, gauges: &impl Gauges, now: Time) {
        let mut deadlines = Deadlines::at(now);
        let members = self.membership.members();
        let mut backends = self
            .monitor
            .join(members, &self.connections, &mut deadlines, now);
        self.withdrawals.assign(&mut backends, now);
        if self.settings.discover_endpoints {
            self.roster.observe(&backends, self.withdrawals.list(), now);
        }
        excuses::assign(&mut backends, &self.roster.missing());

        // The new routes must be out before the clients come back.
        let went_bad = report_verdicts(&backends, &mut self.reported, &mut self.agenda);
        let route = |backend: &Backend<'_>| backend.route(&self.settings, &mut deadlines);
        let routes = Routes::new(backends.iter().map(route).collect());
        if routes != self.routes {
            self.routes = routes;
            self.agenda.push(Action::Publish(self.routes.clone()));
        }

        let home = self.routes.home();
        self.withdrawals
            .place_watch(&backends, home, now, &mut self.agenda);
        let changed = self
            .evictions
            .review(&backends, home, &self.settings, now, &mut deadlines);
        let mut fence = Review::default();
        if self.settings.fence != Switch::Off {
            let survey = Survey {
                backends: &backends,
                settings: &self.settings,
                gauges,
                now,
            };
            fence = self.fence.review(&survey, &mut deadlines, &mut self.rng);
        } else {
            self.fence = FencePolicy::default();
        }
        self.agenda.wake_by(deadlines.next());

        let mut spent = retention::spent(&backends, now);
        spent.retain(|&backend| !self.fence.holds(backend, now));
        // After a removal, the save waits for the pass that follows at once.
        if spent.is_empty()
            && let Some(addresses) = self.saved.update(&backends)
        {
            self.agenda.push(Action::Save(addresses));
        }
        let answering = backends
            .iter()
            .filter(|each| each.serves_open_connections());
        let answering: Vec<_> = answering.map(Backend::address).collect();
        // The Service leads to the same masters, so it is of use only if these are the wrong ones.
        let service = (self.settings.service).filter(|_| backends.iter().all(Backend::is_cut_off));
        let is_settled_home =
            |each: &&Backend<'_>| Some(each.address()) == home && each.is_settled();
        let settled = backends.iter().find(is_settled_home).map(Backend::address);

        for backend in changed {
            self.start_eviction(backend, now);
        }
        self.order_fence(fence, now);
        for backend in spent {
            let note = self.membership.remove(backend);
            self.follow_membership(note, now);
            self.agenda.wake_by(now);
        }
        // Its replacement may be in DNS already.
        if went_bad {
            self.membership.hurry_lookups(now, &mut self.rng);
        }
        let answers = |backend| answering.contains(&backend);
        self.membership
            .send_lookups(answers, service, now, &mut self.agenda);
        self.announcements.send(settled, now, &mut self.agenda);
    }

    fn order_fence(&mut self, review: Review, now: Time) {
        // The concerns that came before must see which backends have clients now.
        if self.connections.set_behind_fence(review.behind_fence) {
            self.agenda.wake_by(now);
        }
        self.announcements.follow(&review.orders);
        if review.orders != self.fence_orders {
            self.fence_orders = review.orders;
            self.agenda.push(Action::Fence(self.fence_orders.clone()));
        }
    }
}

/// Notes each verdict that differs from the one in `reported`. Says whether any has gone bad.
fn report_verdicts(
    backends: &[Backend<'_>],
    reported: &mut BTreeMap<SocketAddr, (Verdict, bool)>,
    agenda: &mut Agenda,
) -> bool {
    let mut went_bad = false;
    for backend in backends {
        let (verdict, evidence) = backend.shown();
        let current = (verdict, backend.is_usable());
        if reported.insert(backend.address(), current) != Some(current) {
            went_bad |= verdict.is_bad();
            agenda.note(Note::Verdict {
                backend: backend.address(),
                verdict,
                evidence: evidence.clone(),
            });
        }
    }
    went_bad
}
