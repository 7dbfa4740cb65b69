//! Decides when to survey the pods, and does that on a thread of its own. It takes 5 ms for each.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::cost;
use crate::message::{PodPath, Targets};
use crate::survey::{self, Conventions, PodSurvey};

/// An order that asks for a survey waits this long. One that takes longer comes with a later report.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// From the least pressing to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    Routine,
    Asked,
    /// Its clients must be known by the time that it is rejected.
    NewSuspect,
    /// Flows may have been opened since the last survey.
    NewRejection,
}

impl Reason {
    /// How long after a survey of that cost the next may start.
    fn rest(self, cost: Duration) -> Duration {
        let (seconds, times_the_cost) = match self {
            Reason::Routine => (60, 1000),
            Reason::Asked => (2, 100),
            Reason::NewSuspect => (1, 10),
            Reason::NewRejection => (0, 0),
        };
        Duration::from_secs(seconds).max(cost * times_the_cost)
    }
}

struct Job {
    service: SocketAddr,
    masters: BTreeSet<SocketAddr>,
    known: Option<PodPath>,
}

/// Its thread ends when it is dropped.
pub(crate) struct Surveyor {
    jobs: Sender<Job>,
    results: Receiver<(io::Result<PodSurvey>, Duration)>,
    pub(crate) latest: Option<PodSurvey>,
    /// That of the latest.
    cost: Duration,
    /// When one last began for each reason.
    began: BTreeMap<Reason, Instant>,
    is_busy: bool,
    /// The most pressing since one last began.
    reason: Reason,
    /// Those of the last order.
    suspects: Vec<SocketAddr>,
    rejected: Vec<SocketAddr>,
}

impl Surveyor {
    pub(crate) fn start(conventions: Conventions) -> io::Result<Surveyor> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (outbox, results) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            for job in queue {
                let take = || survey::take(job.service, &job.masters, job.known, conventions);
                _ = outbox.send(cost::of(take));
            }
        })?;
        Ok(Surveyor {
            jobs,
            results,
            latest: None,
            cost: Duration::ZERO,
            began: BTreeMap::new(),
            is_busy: false,
            reason: Reason::Routine,
            suspects: Vec::new(),
            rejected: Vec::new(),
        })
    }

    /// Takes in any survey that has ended, and starts the next if that is due.
    pub(crate) fn follow(&mut self, targets: &Targets) {
        self.collect(Duration::ZERO);
        let reason = self.reason_in(targets);
        self.reason = self.reason.max(reason);
        if let Some(service) = targets.service
            && !targets.masters.is_empty()
            && !self.is_busy
            && self.has_rested()
        {
            _ = self.jobs.send(Job {
                service,
                masters: targets.masters.iter().copied().collect(),
                known: self.path(),
            });
            self.began.insert(self.reason, Instant::now());
            (self.is_busy, self.reason) = (true, Reason::Routine);
            if reason == Reason::Asked {
                self.collect(LONGEST_WAIT);
            }
        }
    }

    /// A survey for a lesser reason does not count, or a look at the status would delay a rescue.
    fn has_rested(&self) -> bool {
        let rest = self.reason.rest(self.cost);
        let mut earlier = self.began.range(self.reason..);
        earlier.all(|(_, began)| began.elapsed() >= rest)
    }

    fn reason_in(&mut self, targets: &Targets) -> Reason {
        let adds = |known: &mut Vec<_>, now: &[SocketAddr]| {
            let former = std::mem::replace(known, now.to_vec());
            now.iter().any(|each| !former.contains(each))
        };
        let has_new_suspect = adds(&mut self.suspects, &targets.suspects);
        if adds(&mut self.rejected, &targets.rejected) {
            Reason::NewRejection
        } else if has_new_suspect && self.path() != Some(PodPath::Netfilter) {
            Reason::NewSuspect
        } else if targets.wants_survey {
            Reason::Asked
        } else {
            Reason::Routine
        }
    }

    /// Whether the latest survey may lack flows to a master that has just been rejected.
    pub(crate) fn is_behind(&self) -> bool {
        self.is_busy || self.reason == Reason::NewRejection
    }

    fn path(&self) -> Option<PodPath> {
        self.latest.as_ref()?.cover.path
    }

    fn collect(&mut self, wait: Duration) {
        if let Ok((survey, cost)) = self.results.recv_timeout(wait) {
            // After a failure, the last survey stands.
            self.latest = survey.ok().or(self.latest.take());
            (self.is_busy, self.cost) = (false, cost);
        }
    }
}
