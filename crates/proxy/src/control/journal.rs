//! Writes each change and each cut to the log, and keeps the latest for `status`.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::SystemTime;

use crate::task::{self, Task};
use lifeline_client::CredentialsStatus;
use lifeline_fence::Freed;
use lifeline_policy::{Cause, Cut, MAX_BACKENDS, Manner, Note, Verdict};
use tokio::sync::mpsc;
use tracing::{info, warn};

use crate::carried::{CarriedBackend, CarriedEvent};
use crate::peer::Peer;
use crate::status::{CutMode, Entry, EntryKind};

const ENTRIES_KEPT: usize = 100;
/// Of the cuts made at one moment, this many get a line each. The rest are counted, or they would
/// bury their verdict.
const CUTS_NAMED: usize = 16;
const BATCHES_QUEUED: usize = 256;

/// The cuts of one moment.
pub(super) struct Cuts {
    mode: CutMode,
    named: Vec<CutLine<Peer>>,
    more: BTreeMap<(SocketAddr, Cause), usize>,
}

struct CutLine<Client> {
    client: Client,
    backend: SocketAddr,
    cause: Cause,
    evidence: String,
}

impl Cuts {
    pub(super) fn new(mode: CutMode) -> Cuts {
        Cuts {
            mode,
            named: Vec::new(),
            more: BTreeMap::new(),
        }
    }

    /// `peer` is called only for a cut that gets a line of its own.
    pub(super) fn add(&mut self, cut: Cut, peer: impl FnOnce() -> Peer) {
        if self.named.len() == CUTS_NAMED {
            *self.more.entry((cut.backend, cut.cause)).or_default() += 1;
            return;
        }
        let how = match cut.manner {
            Manner::Drained => "drained",
            Manner::Reset => "reset",
        };
        let after = cut.after.as_secs_f64();
        self.named.push(CutLine {
            client: peer(),
            backend: cut.backend,
            cause: cut.cause,
            evidence: match cut.cause {
                Cause::Stopping => format!("{how} after {after:.2} s"),
                _ => format!("{how} after {after:.2} s, witness {}", cut.witness),
            },
        });
    }

    /// This blocks, to name each client's process.
    fn into_lines(self) -> Vec<CutLine<String>> {
        let named = self.named.into_iter().map(|line| CutLine {
            client: line.client.name(),
            backend: line.backend,
            cause: line.cause,
            evidence: line.evidence,
        });
        let counted = self
            .more
            .into_iter()
            .map(|((backend, cause), count)| CutLine {
                client: format!("{count} more"),
                backend,
                cause,
                evidence: "at the same moment".into(),
            });
        named.chain(counted).collect()
    }
}

#[derive(Clone, Default)]
struct Entries(Rc<RefCell<VecDeque<Entry>>>);

impl Entries {
    fn add(&self, backend: SocketAddr, kind: EntryKind, detail: String) {
        let mut entries = self.0.borrow_mut();
        if entries.len() == ENTRIES_KEPT {
            entries.pop_front();
        }
        entries.push_back(Entry {
            at: SystemTime::now(),
            backend,
            kind,
            detail,
        });
    }
}

pub(super) struct Journal {
    entries: Entries,
    verdict_since: BTreeMap<SocketAddr, SystemTime>,
    steady_since: BTreeMap<SocketAddr, SystemTime>,
    /// Naming a client's process reads files, so it comes after the cut, and off the proxy's
    /// thread.
    cuts: mpsc::Sender<Cuts>,
    freed: mpsc::Sender<Vec<Freed>>,
    _writers: [Task; 2],
}

impl Journal {
    pub(super) fn new() -> Journal {
        let entries = Entries::default();
        let (cuts, queue) = mpsc::channel(BATCHES_QUEUED);
        let (freed, freed_queue) = mpsc::channel(BATCHES_QUEUED);
        let writers = [
            task::spawn(write_cuts(queue, entries.clone())),
            task::spawn(write_freed(freed_queue, entries.clone())),
        ];
        Journal {
            entries,
            verdict_since: BTreeMap::new(),
            steady_since: BTreeMap::new(),
            cuts,
            freed,
            _writers: writers,
        }
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        self.entries.0.borrow().iter().cloned().collect()
    }

    pub(super) fn carry(&self) -> Vec<CarriedEvent> {
        let carry = |entry: Entry| CarriedEvent {
            at: entry.at,
            backend: entry.backend,
            kind: entry.kind.name().into(),
            detail: entry.detail,
            cut: match entry.kind {
                EntryKind::Cut { cause, client, .. } => Some((cause.name().into(), client)),
                _ => None,
            },
        };
        self.entries().into_iter().map(carry).collect()
    }

    pub(super) fn resume(&mut self, events: Vec<CarriedEvent>, backends: &[CarriedBackend]) {
        let entries = events.into_iter().filter_map(|event| {
            Some(Entry {
                at: event.at,
                backend: event.backend,
                kind: EntryKind::from_name(&event.kind, event.cut)?,
                detail: event.detail,
            })
        });
        self.entries.0.replace(entries.take(ENTRIES_KEPT).collect());
        let since = backends
            .iter()
            .filter_map(|each| Some((each.address, each.since?)));
        self.verdict_since.extend(since);
        let usable = backends.iter().filter(|each| each.usable);
        self.steady_since
            .extend(usable.filter_map(|each| Some((each.address, each.since?))));
    }

    pub(super) fn steady_since(&self, backend: SocketAddr) -> Option<SystemTime> {
        self.steady_since.get(&backend).copied()
    }

    fn track_steadiness(&mut self, backend: SocketAddr, verdict: Verdict) {
        match verdict {
            Verdict::Ready | Verdict::Unknown => {
                self.steady_since
                    .entry(backend)
                    .or_insert_with(SystemTime::now);
            }
            // In a large fleet, some node finds some master slow in every minute.
            Verdict::Slow | Verdict::QueueFull => {}
            _ => _ = self.steady_since.remove(&backend),
        }
    }

    pub(super) fn verdict_since(&self, backend: SocketAddr) -> Option<SystemTime> {
        self.verdict_since.get(&backend).copied()
    }

    /// If the queue is full, these cuts show only in the metrics.
    pub(super) fn cuts(&self, cuts: Cuts) {
        if !cuts.named.is_empty() {
            _ = self.cuts.try_send(cuts);
        }
    }

    /// If the queue is full, these too show only in the metrics.
    pub(super) fn freed(&self, freed: Vec<Freed>) {
        if !freed.is_empty() {
            _ = self.freed.try_send(freed);
        }
    }

    pub(super) fn timed_out(&self, client: Peer, backend: SocketAddr) {
        let mut cuts = Cuts::new(CutMode::Enforce);
        cuts.named.push(CutLine {
            client,
            backend,
            cause: Cause::DeadFlow,
            evidence: "TCP keepalives went unanswered".into(),
        });
        self.cuts(cuts);
    }

    /// One change of the fence's orders.
    pub(super) fn fence(&self, backend: SocketAddr, kind: EntryKind, detail: String) {
        match kind {
            EntryKind::Fenced(_) => warn!(%backend, detail, "{}", kind.name()),
            _ => info!(%backend, detail, "{}", kind.name()),
        }
        self.entries.add(backend, kind, detail);
    }

    pub(super) fn note(&mut self, note: &Note) {
        match *note {
            // It was added before an upgrade.
            Note::Added { backend, .. } if self.verdict_since.contains_key(&backend) => {}
            Note::Added {
                backend,
                ref source,
            } => {
                info!(%backend, %source, "backend added");
                self.entries
                    .add(backend, EntryKind::Added, format!("from {source}"));
                self.verdict_since.insert(backend, SystemTime::now());
            }
            Note::Removed { backend } => {
                info!(%backend, "backend removed");
                self.entries
                    .add(backend, EntryKind::Removed, "no source lists it".into());
                self.verdict_since.remove(&backend);
                self.steady_since.remove(&backend);
            }
            Note::Verdict {
                backend,
                verdict,
                ref evidence,
            } => {
                self.track_steadiness(backend, verdict);
                let evidence = evidence.to_string();
                if verdict.is_trouble() {
                    warn!(%backend, verdict = verdict.name(), evidence, "verdict");
                } else {
                    info!(%backend, verdict = verdict.name(), evidence, "verdict");
                }
                self.entries.add(
                    backend,
                    EntryKind::Verdict,
                    format!("{verdict}: {evidence}"),
                );
                self.verdict_since.insert(backend, SystemTime::now());
            }
            Note::TooManyBackends => warn!(
                limit = MAX_BACKENDS,
                "ignoring backends past the limit; check that the upstreams name only apiservers"
            ),
            Note::HandshakesAbandoned => warn!(
                "clients keep closing in mid-handshake: the apiserver's certificate probably lacks \
                 the name that they dial; set tls-server-name in their kubeconfig, or run \
                 `kube-lifeline doctor`"
            ),
        }
    }
}

async fn write_cuts(mut queue: mpsc::Receiver<Cuts>, entries: Entries) {
    while let Some(cuts) = queue.recv().await {
        let mode = cuts.mode;
        let lines = tokio::task::spawn_blocking(|| cuts.into_lines()).await;
        for CutLine {
            client,
            backend,
            cause,
            evidence,
        } in lines.unwrap_or_default()
        {
            let kind = EntryKind::Cut {
                cause,
                client: client.clone(),
                mode,
            };
            warn!(%backend, reason = cause.name(), client, evidence, "{}", kind.name());
            entries.add(backend, kind, evidence);
        }
    }
}

async fn write_freed(mut queue: mpsc::Receiver<Vec<Freed>>, entries: Entries) {
    while let Some(freed) = queue.recv().await {
        let mut by_backend = BTreeMap::<_, Vec<_>>::new();
        for Freed { server, client } in freed {
            by_backend.entry(server).or_default().push(client);
        }
        for (backend, clients) in by_backend {
            let detail = tokio::task::spawn_blocking(move || name_clients(&clients)).await;
            let detail = detail.unwrap_or_default();
            warn!(%backend, detail, "{}", EntryKind::Freed.name());
            entries.add(backend, EntryKind::Freed, detail);
        }
    }
}

/// This blocks.
fn name_clients(clients: &[IpAddr]) -> String {
    let (named, more) = clients.split_at(clients.len().min(CUTS_NAMED));
    let mut names = lifeline_node::pods::names_at(named);
    if !more.is_empty() {
        names.push(format!("{} more", more.len()));
    }
    names.join(", ")
}

pub(super) fn log_credentials(status: &CredentialsStatus) {
    let verified = status.verified;
    let identity = status.identity.describe();
    match &status.problem {
        Some(problem) => warn!(
            verified,
            identity,
            problem = problem.to_string(),
            "probes lack their credentials"
        ),
        None => {
            let kubeconfig = status
                .kubeconfig
                .as_ref()
                .map(|path| path.display().to_string());
            info!(
                verified,
                identity, kubeconfig, "read the credentials for probes"
            );
        }
    }
}
