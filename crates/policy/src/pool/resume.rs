//! What one pool tells the next, when a new binary takes over.
//!
//! It is the conclusions, not the evidence. The new pool routes by them until its own first probe
//! is back, and cuts nothing without a witness of its own.

use std::net::SocketAddr;
use std::time::Duration;

use super::Pool;
use crate::action::FenceOrders;
use crate::backend::Backend;
use crate::recorder::Observation;
use crate::source::Source;
use crate::time::Time;
use crate::verdict::Verdict;

#[derive(Clone, Debug, PartialEq)]
pub struct Known {
    pub address: SocketAddr,
    pub sources: Vec<Source>,
    pub verdict: Verdict,
    pub usable: bool,
    pub recovering: bool,
    pub round_trip: Option<Duration>,
    /// Whether its connections have more lenient keepalives than usual.
    pub lenient: bool,
}

impl Pool {
    pub fn known(&self) -> Vec<Known> {
        let known = |backend: &Backend<'_>| {
            let view = backend.view();
            Known {
                lenient: !self.monitor.has_strict_keepalives(view.address),
                address: view.address,
                sources: view.sources,
                verdict: view.verdict,
                usable: view.usable,
                recovering: view.recovering,
                round_trip: view.round_trip,
            }
        };
        self.as_of_last_pass().iter().map(known).collect()
    }

    /// Call it after [`Pool::configure`], and before the connections are reported.
    pub fn resume(
        &mut self,
        backends: &[Known],
        missing: &[SocketAddr],
        orders: FenceOrders,
        now: Time,
    ) {
        let now = self.clock.read(now);
        self.roster.resume(missing, now);
        let addresses = backends.iter().map(|known| known.address);
        self.membership.restore(&addresses.collect::<Vec<_>>(), now);
        for source in self.settings.sources() {
            let listed = backends
                .iter()
                .filter(|known| known.sources.contains(&source));
            let listed: Vec<_> = listed.map(|known| known.address).collect();
            self.membership.resume(&source, &listed);
        }
        self.review_membership(now);
        for known in backends {
            self.presume(known, now);
            self.resume_membership(known, &orders, now);
            // It is no change, and so no news.
            let reported = self.reported.entry(known.address);
            reported.and_modify(|reported| *reported = (known.verdict, known.usable));
        }
        let recovering = backends.iter().filter(|known| known.recovering);
        let recovering: Vec<_> = recovering.map(|known| known.address).collect();
        self.fence.resume(&orders, &recovering, now);
        self.fence_orders = orders;
        self.next_pass = now;
    }

    /// What the sources alone no longer show.
    fn resume_membership(&mut self, known: &Known, orders: &FenceOrders, now: Time) {
        let has_left_its_name =
            known.verdict == Verdict::Retired && known.sources == [Source::Endpoints];
        let is_rejected = orders.rejected.iter().any(|it| it.backend == known.address);
        if has_left_its_name || is_rejected {
            let name = self
                .settings
                .sources()
                .into_iter()
                .find(Source::is_upstream);
            let left = name.filter(|_| has_left_its_name);
            self.membership.resume_master(known.address, left, now);
        }
    }

    fn presume(&mut self, known: &Known, now: Time) {
        let backend = known.address;
        if let Some(round_trip) = known.round_trip {
            self.monitor
                .record(backend, Observation::RoundTrip(round_trip), now);
        }
        if known.recovering {
            self.monitor.resume_probation(backend);
        }
        let verdict = match known.verdict {
            _ if known.usable => Some(Verdict::Ready),
            Verdict::Drained => Some(Verdict::Ready),
            // These say nothing of its health.
            Verdict::Unknown | Verdict::Retired => None,
            verdict => Some(verdict),
        };
        let inherited = Observation::Inherited(verdict, known.lenient);
        self.monitor.record(backend, inherited, now);
    }
}
