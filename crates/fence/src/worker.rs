//! Does all that walks conntrack's table, on a thread of its own. A long list of flows must not hold
//! up the renewal of the lease.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use netlink_socket2::NetlinkSocket;

use crate::flows::{self, Phase};
use crate::forger::Forger;
use crate::message::{Fault, Signature, Targets, code};
use crate::survey::Hidden;
use crate::tap::Tap;
use crate::{census, cost, nudge};

/// A nudge can be lost.
const NUDGE_ROUNDS: u32 = 4;
/// A kernel answers only one nudge in half a second.
const BETWEEN_NUDGES: Duration = Duration::from_millis(600);
/// However often it is asked for, counting takes at most a hundredth of a core.
const REST_PER_COST: u32 = 100;
/// The next order waits this long for a count. One that takes longer comes with a later report.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// Its thread ends when it is dropped.
pub(crate) struct Worker {
    jobs: Sender<Job>,
    results: Receiver<Census>,
    nudges: BTreeMap<(SocketAddr, Occasion), Rounds>,
    /// The unreachable backends whose waiting connections have been sent on the detour.
    redirected: BTreeSet<SocketAddr>,
    /// `None` while a count is under way.
    next_count: Option<Instant>,
}

/// Each gets rounds of its own, since each makes a nudge's answer count anew.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Occasion {
    Draining,
    Rejected,
    RejectedBehindNat,
}

#[derive(Clone, Copy)]
struct Rounds {
    done: u32,
    next: Instant,
}

#[derive(Default)]
struct Job {
    nudge: BTreeSet<SocketAddr>,
    /// `None` if no one is to be nudged.
    hidden: Option<Arc<[Hidden]>>,
    /// Each as the address that was dialled, and the backend to which that led.
    redirect: BTreeSet<(SocketAddr, SocketAddr)>,
    /// The clients that are connecting, whatever conntrack says of their port.
    misled: BTreeSet<SocketAddr>,
    count: BTreeSet<SocketAddr>,
}

struct Census {
    counts: io::Result<BTreeMap<SocketAddr, usize>>,
    cost: Duration,
}

impl Worker {
    pub(crate) fn start(own: Signature, forger: Arc<Forger>, tap: Tap) -> Result<Worker, Fault> {
        flows::check().map_err(|error| Fault::Conntrack(code(error)))?;
        let (jobs, queue) = mpsc::channel();
        let (outbox, results) = mpsc::channel();
        let work = move || work(&queue, &outbox, &forger, &tap, own);
        let thread = std::thread::Builder::new().spawn(work);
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
    pub(crate) fn follow(&mut self, in_force: &Targets, hidden: &Arc<[Hidden]>, is_behind: bool) {
        // The last round waits for a list that has every hidden client.
        let most_rounds = NUDGE_ROUNDS - u32::from(is_behind);
        let nudge = self.nudges_due(in_force, most_rounds);
        let job = Job {
            hidden: (!nudge.is_empty()).then(|| hidden.clone()),
            redirect: self.redirects_due(in_force, &nudge),
            nudge,
            ..Job::default()
        };
        if !job.nudge.is_empty() || !job.redirect.is_empty() {
            _ = self.jobs.send(job);
        }
    }

    fn nudges_due(&mut self, in_force: &Targets, most_rounds: u32) -> BTreeSet<SocketAddr> {
        let now = Instant::now();
        let addressed = in_force.rejected.iter().map(|&it| (it, Occasion::Rejected));
        let translated = in_force
            .dead
            .iter()
            .map(|&it| (it, Occasion::RejectedBehindNat));
        let draining = in_force.draining.keys().map(|&it| (it, Occasion::Draining));
        let former = std::mem::take(&mut self.nudges);
        let mut due = BTreeSet::new();
        for key in addressed.chain(translated).chain(draining) {
            let first = Rounds { done: 0, next: now };
            let mut rounds = former.get(&key).copied().unwrap_or(first);
            if rounds.done < most_rounds && now >= rounds.next {
                rounds.done += 1;
                rounds.next = now + BETWEEN_NUDGES;
                due.insert(key.0);
            }
            self.nudges.insert(key, rounds);
        }
        due
    }

    /// Once for a backend that is unreachable, and again after each round of nudges.
    fn redirects_due(
        &mut self,
        in_force: &Targets,
        nudged: &BTreeSet<SocketAddr>,
    ) -> BTreeSet<(SocketAddr, SocketAddr)> {
        let former = std::mem::take(&mut self.redirected);
        let Some(detour) = in_force.detour else {
            return BTreeSet::new();
        };
        self.redirected.extend(&in_force.unreachable);
        let new = self.redirected.difference(&former).chain(nudged);
        new.map(|&backend| (detour.from, backend)).collect()
    }

    /// Sends these clients of the Service on the detour, if their ports still lead to a dead master.
    pub(crate) fn redirect_misled(&self, misled: BTreeSet<SocketAddr>, targets: &Targets) {
        if let Some(detour) = targets.detour
            && !misled.is_empty()
        {
            let ways = targets.dead.iter().map(|&backend| (detour.from, backend));
            _ = self.jobs.send(Job {
                redirect: ways.collect(),
                misled,
                ..Job::default()
            });
        }
    }

    /// Has the masters' flows counted, if that is wanted and due. Gives any count that has ended.
    pub(crate) fn count(&mut self, targets: &Targets) -> Option<BTreeMap<SocketAddr, usize>> {
        let mut wait = Duration::ZERO;
        let is_wanted = targets.wants_count && !targets.masters.is_empty();
        if is_wanted && self.next_count.is_some_and(|due| due <= Instant::now()) {
            (self.next_count, wait) = (None, LONGEST_WAIT);
            _ = self.jobs.send(Job {
                count: targets.masters.iter().copied().collect(),
                ..Job::default()
            });
        }
        let census = self.results.recv_timeout(wait).ok()?;
        self.next_count = Some(Instant::now() + census.cost * REST_PER_COST);
        census.counts.ok()
    }
}

fn work(
    queue: &Receiver<Job>,
    outbox: &Sender<Census>,
    forger: &Forger,
    tap: &Tap,
    own: Signature,
) {
    while let Ok(mut job) = queue.recv() {
        for mut more in queue.try_iter() {
            job.nudge.append(&mut more.nudge);
            job.hidden = more.hidden.or(job.hidden);
            job.redirect.append(&mut more.redirect);
            job.misled.append(&mut more.misled);
            job.count.append(&mut more.count);
        }
        // After a failure, the next round tries again.
        if let Some(hidden) = &job.hidden {
            _ = nudge::clients_of(&job.nudge, hidden, forger, tap);
        }
        // After a failure, those connections wait until their master is rejected.
        _ = redirect(&job.redirect, &job.misled);
        if !job.count.is_empty() {
            let (counts, cost) = cost::of(|| census::count(&job.count, own));
            _ = outbox.send(Census { counts, cost });
        }
    }
}

/// Conntrack sends a SYN where the last one from that port went, unless it has forgotten that.
fn redirect(
    ways: &BTreeSet<(SocketAddr, SocketAddr)>,
    misled: &BTreeSet<SocketAddr>,
) -> io::Result<()> {
    let backends = ways.iter().map(|&(_, backend)| backend).collect();
    let mut socket = NetlinkSocket::new();
    flows::leading_to(&backends, |flow| {
        let is_in_the_way =
            matches!(flow.phase, Phase::Connecting | Phase::Reset) || misled.contains(&flow.client);
        if is_in_the_way && ways.contains(&(flow.dialled, flow.server)) {
            // It may have ended by itself.
            _ = flows::forget(flow, &mut socket);
        }
    })
}
