//! Does all that walks conntrack's table, on a thread of its own. A long list of flows must not hold
//! up the renewal of the lease.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use netlink_socket2::NetlinkSocket;
use rustix::time::{ClockId, clock_gettime};

use crate::census;
use crate::flows::{self, Phase};
use crate::message::{Fault, Signature, Targets, code};
use crate::nudge::Nudger;

/// A nudge can be lost.
const NUDGE_ROUNDS: u32 = 4;
/// A kernel answers only one nudge in half a second.
const BETWEEN_NUDGES: Duration = Duration::from_millis(600);
/// Flows are counted as often as a thousandth of a core allows, within these bounds.
const REST_PER_COST: u32 = 1000;
const SHORTEST_REST: Duration = Duration::from_secs(4);
const LONGEST_REST: Duration = Duration::from_secs(60);

/// Its thread ends when it is dropped.
pub(crate) struct Worker {
    jobs: Sender<Job>,
    results: Receiver<Census>,
    /// For each backend that is rejected, and whether behind NAT too.
    nudges: BTreeMap<(SocketAddr, bool), Rounds>,
    /// The unreachable backends whose waiting connections have been sent on the detour.
    redirected: BTreeSet<SocketAddr>,
    /// `None` while a count is under way.
    next_count: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Rounds {
    done: u32,
    next: Instant,
}

#[derive(Default, PartialEq)]
struct Job {
    nudge: BTreeSet<SocketAddr>,
    /// Each as the address that was dialled, and the backend to which that led.
    redirect: BTreeSet<(SocketAddr, SocketAddr)>,
    count: BTreeSet<SocketAddr>,
}

struct Census {
    counts: io::Result<BTreeMap<SocketAddr, usize>>,
    cost: Duration,
}

impl Worker {
    pub(crate) fn start(own: Signature) -> Result<Worker, Fault> {
        flows::check().map_err(|error| Fault::Conntrack(code(error)))?;
        let nudger = Nudger::open().map_err(|error| Fault::RawSocket(code(error)))?;
        let (jobs, queue) = mpsc::channel();
        let (outbox, results) = mpsc::channel();
        let thread = std::thread::Builder::new().spawn(move || work(&queue, &outbox, &nudger, own));
        thread.map_err(|error| Fault::NotStarted(code(error)))?;
        Ok(Worker {
            jobs,
            results,
            nudges: BTreeMap::new(),
            redirected: BTreeSet::new(),
            next_count: Some(Instant::now()),
        })
    }

    /// Starts the work that is due. `in_force` is what the table now acts on.
    pub(crate) fn plan(&mut self, in_force: &Targets, counted: &[SocketAddr]) {
        let now = Instant::now();
        let mut job = Job {
            nudge: self.nudges_due(in_force, now),
            redirect: self.redirects_due(in_force),
            count: BTreeSet::new(),
        };
        if !job.nudge.is_empty() && self.next_count.is_some() {
            // The count is about to change.
            self.next_count = Some(now + BETWEEN_NUDGES);
        } else if !counted.is_empty() && self.next_count.take_if(|due| *due <= now).is_some() {
            job.count.extend(counted);
        }
        if job != Job::default() {
            _ = self.jobs.send(job);
        }
    }

    fn nudges_due(&mut self, in_force: &Targets, now: Instant) -> BTreeSet<SocketAddr> {
        let addressed = in_force.rejected.iter().map(|&backend| (backend, false));
        let translated = in_force.dead.iter().map(|&backend| (backend, true));
        let former = std::mem::take(&mut self.nudges);
        let mut due = BTreeSet::new();
        for key in addressed.chain(translated) {
            let first = Rounds { done: 0, next: now };
            let mut rounds = former.get(&key).copied().unwrap_or(first);
            if rounds.done < NUDGE_ROUNDS && now >= rounds.next {
                rounds.done += 1;
                rounds.next = now + BETWEEN_NUDGES;
                due.insert(key.0);
            }
            self.nudges.insert(key, rounds);
        }
        due
    }

    fn redirects_due(&mut self, in_force: &Targets) -> BTreeSet<(SocketAddr, SocketAddr)> {
        let former = std::mem::take(&mut self.redirected);
        let Some(detour) = in_force.detour else {
            return BTreeSet::new();
        };
        self.redirected.extend(&in_force.unreachable);
        let new = self.redirected.difference(&former);
        new.map(|&backend| (detour.from, backend)).collect()
    }

    /// The flows on each backend, if they have been counted since the last call.
    pub(crate) fn take_counts(&mut self) -> Option<BTreeMap<SocketAddr, usize>> {
        let census = self.results.try_recv().ok()?;
        let rest = (census.cost * REST_PER_COST).clamp(SHORTEST_REST, LONGEST_REST);
        self.next_count = Some(Instant::now() + rest);
        census.counts.ok()
    }
}

fn work(queue: &Receiver<Job>, outbox: &Sender<Census>, nudger: &Nudger, own: Signature) {
    while let Ok(mut job) = queue.recv() {
        for mut more in queue.try_iter() {
            job.nudge.append(&mut more.nudge);
            job.redirect.append(&mut more.redirect);
            job.count.append(&mut more.count);
        }
        // After a failure, the next round tries again.
        if !job.nudge.is_empty() {
            _ = nudger.nudge_clients_of(&job.nudge);
        }
        // After a failure, those connections wait until their master is rejected.
        _ = redirect(&job.redirect);
        if !job.count.is_empty() {
            let before = cpu_time();
            let counts = census::count(&job.count, own);
            let cost = cpu_time().saturating_sub(before);
            _ = outbox.send(Census { counts, cost });
        }
    }
}

/// Conntrack sends each repeat of a SYN where the first one went, unless it has forgotten that.
fn redirect(ways: &BTreeSet<(SocketAddr, SocketAddr)>) -> io::Result<()> {
    let backends = ways.iter().map(|&(_, backend)| backend).collect();
    let mut socket = NetlinkSocket::new();
    flows::leading_to(&backends, |flow| {
        if flow.phase == Phase::Connecting && ways.contains(&(flow.dialled, flow.server)) {
            // It may have ended by itself.
            _ = flows::forget(flow, &mut socket);
        }
    })
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
