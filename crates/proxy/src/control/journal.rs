//! Writes each change and each cut to the log, and keeps the latest for `status`.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::SystemTime;

use lifeline_policy::{Cause, Cut, MAX_BACKENDS, Note, Verdict};
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::Peer;
use crate::Task;
use crate::data::Flow;
use crate::status::{Event, unix_seconds};

const EVENTS_KEPT: usize = 100;
/// Of cuts made at one moment, this many get a line each and the rest are counted, or they would bury their verdict.
const CUTS_NAMED: usize = 16;
const BATCHES_QUEUED: usize = 256;

/// The cuts of one moment.
pub(super) struct Cuts {
    observed_only: bool,
    named: Vec<(Peer, SocketAddr, Cause, String)>,
    more: BTreeMap<(SocketAddr, Cause), usize>,
}

impl Cuts {
    pub(super) fn new(observed_only: bool) -> Cuts {
        Cuts { observed_only, named: Vec::new(), more: BTreeMap::new() }
    }

    /// Call it while the client's socket is still there to be asked about.
    pub(super) fn add(&mut self, cut: Cut, flow: &Flow) {
        if self.named.len() < CUTS_NAMED {
            let how = if cut.quiet { "drained" } else { "reset" };
            let detail = format!("{how} after {:.2} s, witness {}", cut.after.as_secs_f64(), cut.witness);
            self.named.push((Peer::of(flow), cut.backend, cut.cause, detail));
        } else {
            *self.more.entry((cut.backend, cut.cause)).or_default() += 1;
        }
    }
}

#[derive(Clone, Default)]
struct Record(Rc<RefCell<VecDeque<Event>>>);

impl Record {
    fn add(&self, kind: &str, backend: SocketAddr, detail: String, cut: Option<(Cause, String)>) {
        let mut events = self.0.borrow_mut();
        if events.len() == EVENTS_KEPT {
            events.pop_front();
        }
        let (reason, client) = cut.map(|(cause, client)| (cause.name().into(), client)).unzip();
        events.push_back(Event {
            at: unix_seconds(SystemTime::now()),
            kind: kind.into(),
            backend,
            detail,
            reason,
            client,
        });
    }

    async fn add_cuts(&self, Cuts { observed_only, named, more }: Cuts) {
        let name = move || {
            named.into_iter().map(|(peer, backend, cause, detail)| (peer.name(), backend, cause, detail)).collect()
        };
        let named: Vec<_> = tokio::task::spawn_blocking(name).await.unwrap_or_default();
        let counted = more
            .into_iter()
            .map(|((backend, cause), count)| (format!("{count} more"), backend, cause, "at the same moment".into()));
        let kind = if observed_only { "would cut" } else { "cut" };
        for (client, backend, cause, evidence) in named.into_iter().chain(counted) {
            warn!(%backend, reason = cause.name(), client, evidence, "{kind}");
            self.add(kind, backend, evidence, Some((cause, client)));
        }
    }
}

pub(super) struct Journal {
    record: Record,
    /// Naming a client's process reads files, so it comes after the cut, and off the proxy's thread.
    cuts: mpsc::Sender<Cuts>,
    _namer: Task,
}

impl Journal {
    pub(super) fn new() -> Journal {
        let record = Record::default();
        let (cuts, mut queue) = mpsc::channel(BATCHES_QUEUED);
        let writer = record.clone();
        let namer = Task::spawn(async move {
            while let Some(cuts) = queue.recv().await {
                writer.add_cuts(cuts).await;
            }
        });
        Journal { record, cuts, _namer: namer }
    }

    pub(super) fn events(&self) -> Vec<Event> {
        self.record.0.borrow().iter().cloned().collect()
    }

    /// If the queue is full, these cuts show only in the metrics.
    pub(super) fn cuts(&self, cuts: Cuts) {
        if !cuts.named.is_empty() {
            _ = self.cuts.try_send(cuts);
        }
    }

    pub(super) fn timed_out(&self, peer: Peer, backend: SocketAddr) {
        let named = vec![(peer, backend, Cause::DeadFlow, "TCP keepalives went unanswered".into())];
        self.cuts(Cuts { named, ..Cuts::new(false) });
    }

    pub(super) fn note(&self, note: &Note) {
        match note {
            Note::Added { backend, source } => {
                info!(%backend, %source, "backend added");
                self.record.add("added", *backend, format!("from {source}"), None);
            }
            Note::Removed { backend } => {
                info!(%backend, "backend removed");
                self.record.add("removed", *backend, "no source lists it".into(), None);
            }
            Note::Verdict { backend, verdict, evidence } => {
                if verdict.is_bad() || *verdict == Verdict::Slow {
                    warn!(%backend, verdict = verdict.name(), evidence, "verdict");
                } else {
                    info!(%backend, verdict = verdict.name(), evidence, "verdict");
                }
                self.record.add("verdict", *backend, format!("{verdict}: {evidence}"), None);
            }
            Note::TooManyBackends => warn!(
                limit = MAX_BACKENDS,
                "ignoring backends past the limit; check that the upstreams name only apiservers"
            ),
        }
    }
}
