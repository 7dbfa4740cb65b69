//! When each backend is probed.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Backend, Pool};
use crate::health::State;
use crate::time::{Time, ms, secs};
use crate::{Action, Gauges, Outcome};

/// While a verdict or a witness is awaited, whatever the configured interval.
const WATCHFUL: Duration = secs(1);
/// Often enough to catch a flap, without the whole fleet leaning on an apiserver that has just started.
const ON_PROBATION: Duration = ms(2500);
const BAD: Duration = secs(9);
const IDLE: Duration = secs(15);

impl Pool {
    pub(super) fn probed(&mut self, address: SocketAddr, outcome: Outcome) {
        let now = self.now;
        self.with(address, |backend| {
            match outcome {
                Outcome::Unanswered => backend.suspect(now, now),
                Outcome::NotSent => {}
                _ => backend.heard(now),
            }
            backend.health.probed(outcome, now);
        });
    }

    pub(super) fn check_probes(&mut self, gauges: &impl Gauges) {
        let frozen_after = self.settings.timings.frozen_after;
        for backend in &mut self.backends {
            if let Some(since) = backend.health.check(backend.address, frozen_after, self.now, gauges) {
                backend.suspect(since, self.now);
            }
        }
    }

    pub(super) fn send_probes(&mut self) {
        for index in 0..self.backends.len() {
            let backend = &self.backends[index];
            let due = backend.health.next_check().unwrap_or_else(|| self.probe_due(backend));
            if due > self.now {
                self.wake_by(Some(due));
                continue;
            }
            let first_check = backend.pace(&self.settings).suspect_after;
            let backend = &mut self.backends[index];
            let fresh = backend.health.state == State::Refusing;
            backend.health.start_probe(self.now, first_check);
            backend.probe_jitter = 0.9 + 0.1 * self.rng.f64();
            self.actions.push(Action::Probe { backend: backend.address, fresh, timeout: backend.health.timeout() });
            self.wake_by(Some(self.now + first_check));
        }
    }

    fn probe_due(&self, backend: &Backend) -> Time {
        let health = &backend.health;
        let Some(sent) = health.last_sent.filter(|_| !health.urgent) else { return self.now };
        let marks = self.backends.iter().filter_map(|other| self.witness_mark(other));
        // A backend that is known to be bad cannot be a witness, so another's trouble is no reason to press it.
        let candidate = health.state.is_good() || backend.connections > 0;
        let first_failure = health.state.is_good() && !health.is_untroubled();

        let configured = self.settings.timings.probe_interval;
        let interval = if self.routes.home().is_none() || first_failure || (candidate && marks.clone().next().is_some())
        {
            WATCHFUL.min(configured)
        } else if backend.connections > 0 || backend.preferred {
            configured
        } else if !health.state.is_good() {
            BAD
        } else if health.probation.is_some() {
            ON_PROBATION
        } else {
            IDLE
        };
        let appointments = marks.filter(|_| candidate).chain(health.probation.filter(|_| health.state.is_good()));
        let due = appointments.filter(|&at| at > sent).fold(sent + interval.mul_f64(backend.probe_jitter), Time::min);
        health.rests_until().map_or(due, |rested| due.max(rested))
    }
}
