//! What must hold for each cut in every scenario, judged by what really happened.

use std::net::SocketAddr;

use lifeline_policy::{Cause, Time};

use crate::master::Gate;
use crate::world::{World, master_at, secs};

impl World {
    /// No master without a fault is cut.
    pub(crate) fn check_blame(&self, node: usize, backend: SocketAddr, cause: Cause) {
        let at = master_at(backend);
        // Nothing tells it from a dead machine, once some other trouble has ended the probes'
        // connection.
        let last_pass = self.nodes[node].probers[&at].pass;
        let cannot_be_asked = self.masters[at].gate == Gate::Prohibits
            && last_pass.is_none_or(|pass| self.now - pass > secs(4));
        let (last, lag) = match cause {
            Cause::Retired | Cause::Preferred | Cause::Rebalance | Cause::Stopping => return,
            Cause::Drained => return,
            Cause::Unreachable if cannot_be_asked => return,
            // An outage leaves a flow with its next retransmission far off.
            Cause::DeadFlow if self.masters[at].last_faulty > self.last_outage => {
                (self.masters[at].last_faulty, secs(30))
            }
            Cause::DeadFlow => (self.last_outage, secs(30)),
            // A recovery shows only with the next probe, which loss can hold up.
            _ if self.loss > 0.0 => (self.masters[at].last_faulty, secs(10)),
            _ => (self.masters[at].last_faulty, secs(3)),
        };
        // Time in which the proxy was stopped does not count.
        let seen_until = last.map(|last| last.max(self.stopped_until) + lag);
        assert!(
            seen_until >= Some(self.now),
            "{backend} was left at {:?} as {cause:?}, and its last fault was at {last:?}",
            self.now
        );
    }

    /// There was somewhere better to go.
    pub(crate) fn check_witness(
        &self,
        node: usize,
        backend: SocketAddr,
        cause: Cause,
        witness: SocketAddr,
    ) {
        let heard = &self.nodes[node].probers[&master_at(witness)];
        // Evidence does not age while the proxy is stopped.
        let resumed = self.now - self.stopped_until < secs(3);
        let slack = self
            .round_trip_to(master_at(witness))
            .max(self.round_trip_to(master_at(backend)))
            * 3;
        let recent = |at: Option<Time>, limit| {
            at.is_some_and(|at| resumed || self.now - at <= limit + slack)
        };
        let has_never_answered = self.nodes[node].probers[&master_at(backend)].pass.is_none();
        let sound = match cause {
            // The last SYN over a link that has never been measured gets 3 s. A probe must then show
            // that the witness is still there.
            Cause::Unreachable if has_never_answered && !recent(heard.accepted_syn, secs(1)) => {
                recent(heard.accepted_syn, secs(4)) && recent(heard.pass, secs(2))
            }
            Cause::Unreachable => witness != backend && recent(heard.accepted_syn, secs(1)),
            Cause::Stopping => true,
            Cause::DeadFlow => recent(heard.accepted_syn, secs(1)),
            Cause::Drained => witness != backend && recent(heard.pass, secs(17)),
            Cause::Preferred | Cause::Rebalance => recent(heard.pass, secs(17)),
            _ => {
                let clean = heard.failure.is_none_or(|at| self.now - at >= secs(15));
                witness != backend && recent(heard.pass, secs(2)) && clean
            }
        };
        assert!(
            sound,
            "{backend} was left at {:?} as {cause:?}, and {witness} is no witness",
            self.now
        );
    }
}
