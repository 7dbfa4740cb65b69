//! Runs the bursts of SYN probes that show whether each backend's kernel is there.

mod burst;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use self::burst::UnansweredBurst;
use self::burst::{Burst, BurstPace, BurstStep};
use crate::round_trip::RoundTrip;
use crate::time::{Time, ms, secs};

/// However many bursts want it as a witness, a backend is asked at most this often.
const BETWEEN_WITNESS_CALLS: Duration = ms(20);
/// However many clients have trouble, a backend that has answered gets a burst at most this often.
const SHORTEST_GAP: Duration = ms(250);
/// When this node's link returns, ARP for one backend can lag a second behind ARP for another.
const LINK_SETTLES: Duration = ms(1500);
const BETWEEN_BURSTS: Duration = ms(300);
const WITNESS_FRESH: Duration = secs(1);

/// Gives the round trip to a backend.
type RoundTrips<'a> = &'a dyn Fn(SocketAddr) -> RoundTrip;

/// One that is to be sent.
pub(crate) struct SynProbe {
    pub(crate) backend: SocketAddr,
    pub(crate) timeout: Duration,
}

/// The way from this node to one backend.
#[derive(Debug, Default)]
struct Path {
    next_witness_call: Time,
    burst: Option<Burst>,
    /// When its kernel last ended a burst by answering.
    cleared: Option<Time>,
    /// Until when its silence may be the fault of this node's own network.
    excused_until: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Reachability {
    unreachable_after: Duration,
    paths: BTreeMap<SocketAddr, Path>,
    /// The last SYN probe that any backend accepted.
    last_accepted: Option<(Time, SocketAddr)>,
    next_witness_search: Time,
}

impl Reachability {
    pub(crate) fn configure(&mut self, unreachable_after: Duration) {
        self.unreachable_after = unreachable_after;
    }

    pub(crate) fn add(&mut self, backend: SocketAddr) {
        self.paths.insert(backend, Path::default());
    }

    pub(crate) fn remove(&mut self, backend: SocketAddr) {
        self.paths.remove(&backend);
    }

    pub(crate) fn syn_timeout(&self, round_trip: RoundTrip) -> Duration {
        BurstPace::new(self.unreachable_after, round_trip, Duration::ZERO).syn_timeout()
    }

    /// A first burst waits only for the nearest witness. If that one has died too, the next waits
    /// for the farthest.
    fn burst_pace(
        &self,
        backend: SocketAddr,
        is_repeat: bool,
        round_trip: RoundTrips<'_>,
    ) -> BurstPace {
        let others = self.paths.keys().filter(|&&other| other != backend);
        let round_trips = others.filter_map(|&other| round_trip(other).known());
        let witness = if is_repeat {
            round_trips.max()
        } else {
            round_trips.min()
        };
        BurstPace::new(
            self.unreachable_after,
            round_trip(backend),
            witness.unwrap_or_default(),
        )
    }

    pub(crate) fn next_step(&self) -> Option<Time> {
        let bursts = self.paths.values().filter_map(|path| path.burst.as_ref());
        bursts.map(|burst| burst.next_step).min()
    }

    /// Something sent to `backend` at `since` has had no answer. Says whether that starts a burst.
    pub(crate) fn suspect(&mut self, backend: SocketAddr, since: Time, now: Time) -> bool {
        let Some(path) = self.paths.get_mut(&backend) else {
            return false;
        };
        if path.burst.is_some() {
            return false;
        }
        let start = path
            .cleared
            .map_or(now, |cleared| now.max(cleared + SHORTEST_GAP));
        path.burst = Some(Burst::new(since, start));
        true
    }

    /// Its kernel has answered.
    pub(crate) fn end_burst(&mut self, backend: SocketAddr, now: Time) {
        if let Some(path) = self.paths.get_mut(&backend)
            && path.burst.take().is_some()
        {
            path.cleared = Some(now);
        }
    }

    /// It accepted a SYN probe, which also makes it a witness against every other master.
    pub(crate) fn accepted(
        &mut self,
        backend: SocketAddr,
        took: Duration,
        is_another_master: impl Fn(SocketAddr) -> bool,
        now: Time,
    ) {
        self.last_accepted = Some((now, backend));
        self.end_burst(backend, now);
        for (&suspect, path) in &mut self.paths {
            if let Some(burst) = &mut path.burst
                && is_another_master(suspect)
            {
                burst.witnessed(backend, now.before(took), now);
            }
        }
    }

    /// This node could not send a SYN probe, so the burst proves nothing and starts again.
    pub(crate) fn not_sent(&mut self, backend: SocketAddr, now: Time) {
        if let Some(path) = self.paths.get_mut(&backend)
            && let Some(burst) = &mut path.burst
        {
            *burst = Burst::new(burst.suspected, now + BETWEEN_BURSTS);
        }
    }

    /// Plans another burst at a backend that is unreachable already. One is to end just at `due`.
    pub(crate) fn repeat(
        &mut self,
        backend: SocketAddr,
        since: Time,
        due: Option<Time>,
        round_trip: RoundTrips<'_>,
        now: Time,
    ) {
        let length = self.burst_pace(backend, true, round_trip).length();
        let mut start = now + BETWEEN_BURSTS;
        // The usual one would not be over in time for that one to start.
        if let Some(due) = due
            && now < due
            && due.before(length) < start + length
        {
            start = now.max(due.before(length));
        }
        if let Some(path) = self.paths.get_mut(&backend) {
            let burst = path.burst.get_or_insert_with(|| Burst::new(since, start));
            burst.is_repeat = true;
        }
    }

    /// Adds the SYN probes that are due to `syns`. Witnesses are asked only if there are clients to
    /// move.
    pub(crate) fn step(
        &mut self,
        backend: SocketAddr,
        has_clients: bool,
        round_trip: RoundTrips<'_>,
        now: Time,
        syns: &mut Vec<SynProbe>,
    ) -> Option<UnansweredBurst> {
        let is_repeat = self.paths.get(&backend)?.burst.as_ref()?.is_repeat;
        let pace = self.burst_pace(backend, is_repeat, round_trip);
        let burst = self.paths.get_mut(&backend)?.burst.as_mut()?;
        let step = burst.step(now, pace)?;
        let mut timeout = self.syn_timeout(round_trip(backend));
        match step {
            BurstStep::Ended(unanswered) => return Some(unanswered),
            BurstStep::Open => timeout = timeout.max(RoundTrip::default().exchange()),
            BurstStep::AskSuspect | BurstStep::AskSuspectAndWitnesses => {}
        }
        syns.push(SynProbe { backend, timeout });
        if step == BurstStep::AskSuspectAndWitnesses && has_clients {
            self.call_witnesses(Some(backend), round_trip, now, syns);
        }
        None
    }

    /// All of them, since any number may have died with the suspect.
    fn call_witnesses(
        &mut self,
        suspect: Option<SocketAddr>,
        round_trip: RoundTrips<'_>,
        now: Time,
        syns: &mut Vec<SynProbe>,
    ) {
        let mut called = Vec::new();
        for (&backend, path) in &mut self.paths {
            if Some(backend) != suspect && now >= path.next_witness_call {
                path.next_witness_call = now + BETWEEN_WITNESS_CALLS;
                called.push(backend);
            }
        }
        syns.extend(called.into_iter().map(|backend| SynProbe {
            backend,
            timeout: self.syn_timeout(round_trip(backend)),
        }));
    }

    /// Ends a burst that has found an outage. Gives the witness, if connections may be cut.
    pub(crate) fn conclude(
        &mut self,
        backend: SocketAddr,
        burst: UnansweredBurst,
        now: Time,
    ) -> Option<SocketAddr> {
        let path = self.paths.get_mut(&backend)?;
        path.burst = None;
        if burst.witness.is_none() {
            path.excused_until = now + LINK_SETTLES;
        }
        if now < path.excused_until {
            return None;
        }
        burst.witness
    }

    /// A backend that has just accepted a connection. Without one, this asks them all.
    pub(crate) fn any_that_accepts(
        &mut self,
        round_trip: RoundTrips<'_>,
        now: Time,
        syns: &mut Vec<SynProbe>,
    ) -> Option<SocketAddr> {
        if let Some((at, backend)) = self.last_accepted
            && now - at < WITNESS_FRESH
        {
            return Some(backend);
        }
        if now >= self.next_witness_search {
            self.next_witness_search = now + WITNESS_FRESH;
            self.call_witnesses(None, round_trip, now, syns);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Timings;
    use crate::test_address;

    /// Runs a whole burst at backend 1, while backend 2 accepts a SYN at each step that is `up`.
    fn witness_of_burst(up: impl Fn(Duration) -> bool) -> Option<SocketAddr> {
        let (suspect, other) = (test_address(1), test_address(2));
        let mut reachability = Reachability::default();
        reachability.configure(Timings::default().unreachable_after);
        reachability.add(suspect);
        reachability.suspect(suspect, Time::default(), Time::default());
        let on_a_lan = |_| RoundTrip::measured(Duration::ZERO);
        let mut syns = Vec::new();
        for _ in 0..100 {
            let now = reachability.next_step().unwrap();
            if let Some(burst) = reachability.step(suspect, false, &on_a_lan, now, &mut syns) {
                assert!(syns.len() >= 16);
                return reachability.conclude(suspect, burst, now);
            }
            if up(now.0) {
                reachability.accepted(other, Duration::ZERO, |_| true, now);
            }
        }
        panic!("the burst never ends");
    }

    #[test]
    fn a_witness_must_answer_at_both_ends_of_the_burst() {
        assert_eq!(witness_of_burst(|_| true), Some(test_address(2)));
        assert_eq!(witness_of_burst(|elapsed| elapsed < ms(100)), None);
        assert_eq!(witness_of_burst(|elapsed| elapsed >= ms(300)), None);
    }
}
