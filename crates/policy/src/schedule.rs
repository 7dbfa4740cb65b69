//! What the planning of one backend's probes must remember: its jitter, and what clients call for.

use crate::budget::{Budget, Hint};
use crate::observations::Observations;
use crate::probe::Probe;
use crate::time::{Time, secs};
use fastrand::Rng;
use std::collections::BTreeSet;

#[derive(Debug)]
pub(crate) struct Schedule {
    /// The share of each interval by which a probe comes early, to keep a fleet out of step.
    pub(crate) jitter: f64,
    /// The same for renewals. It is drawn anew only with each one, or the earliest draw would win.
    pub(crate) renewal_jitter: f64,
    budget: Budget,
    /// The probes that are to be sent ahead of their time.
    requested: BTreeSet<Probe>,
    last_handshake_was_requested: bool,
}

impl Schedule {
    pub(crate) fn new(now: Time, rng: &mut Rng) -> Schedule {
        let mut budget = Budget::default();
        // A fleet that starts together spreads its first reads and renewals.
        budget.spend(Hint::Replied, now.before(secs(rng.u64(..30))));
        Schedule {
            jitter: 0.0,
            renewal_jitter: 0.8 * rng.f64(),
            budget,
            requested: BTreeSet::new(),
            last_handshake_was_requested: false,
        }
    }

    /// Whether a client has just failed here, and the handshake that settles it is on its way.
    pub(crate) fn checks_a_failure(&self, seen: &Observations) -> bool {
        self.last_handshake_was_requested && seen.new_connections.handshake.is_some()
    }

    pub(crate) fn is_requested(&self, probe: Probe) -> bool {
        self.requested.contains(&probe)
    }

    /// When the handshake that a client's failure calls for may be sent.
    pub(crate) fn next_requested_handshake(&self) -> Time {
        self.budget.available_at(Hint::ConnectFailed)
    }

    pub(crate) fn request_readyz(&mut self) {
        self.requested.insert(Probe::Readyz);
    }

    /// Asks the cheapest question on the kept connection, unless one is on its way.
    pub(crate) fn request_sign_of_life(&mut self, seen: &Observations) {
        if seen.can_ping() {
            if seen.process.ping_in_flight.is_none() {
                self.requested.insert(Probe::Ping);
            }
        } else if seen.trouble_since.is_none() && seen.readyz_awaited().is_none() {
            self.request_readyz();
        }
    }

    /// Whether the hint about a failed connection would change nothing.
    pub(crate) fn has_handshake_planned(&self, seen: &Observations) -> bool {
        self.is_requested(Probe::Handshake) || seen.new_connections.handshake.is_some()
    }

    /// Says whether the hint is acted on.
    pub(crate) fn take_hint(&mut self, hint: Hint, seen: &Observations, now: Time) -> bool {
        let is_of_use = match hint {
            Hint::ReplyLate => seen.trouble_since.is_none(),
            Hint::HelloUnanswered => true,
            // Under overload every client's reply is overdue, and a fleet's reads would keep it so.
            Hint::ReplyOverdue | Hint::Replied => {
                seen.can_read(now) && !seen.is_overloaded() && seen.reads.hang.is_none()
            }
            Hint::ConnectFailed => seen.new_connections.handshake.is_none(),
        };
        // A handshake is put off until the budget allows it, since no other probe can do its work.
        if !is_of_use || !(hint == Hint::ConnectFailed || self.budget.spend(hint, now)) {
            return false;
        }
        match hint {
            Hint::ReplyLate | Hint::HelloUnanswered => self.request_sign_of_life(seen),
            Hint::ReplyOverdue | Hint::Replied => _ = self.requested.insert(Probe::Read),
            Hint::ConnectFailed => _ = self.requested.insert(Probe::Handshake),
        }
        true
    }

    pub(crate) fn sent(&mut self, probe: Probe, now: Time, rng: &mut Rng) {
        let was_requested = self.requested.remove(&probe);
        match probe {
            Probe::Handshake => {
                self.renewal_jitter = 0.1 * rng.f64();
                self.last_handshake_was_requested = was_requested;
                self.budget.spend(Hint::ConnectFailed, now);
            }
            Probe::Readyz | Probe::Ping => self.jitter = 0.1 * rng.f64(),
            Probe::Read | Probe::Reread | Probe::Eof | Probe::RoutineSyn => {}
        }
    }
}
