//! The one task that owns the policy: it feeds it events, and carries out its actions.

mod announcer;
mod discovery;
mod drains;
mod fence;
mod flows;
mod handle;
mod handover;
mod journal;
mod message;
mod probes;
mod readings;
mod report;
mod settings;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lifeline_fence::{Fault, Helper};
use lifeline_policy::{Action, Cut, Event, Note, Pool, Settings, Verdict};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use self::discovery::Discovery;
use self::drains::DrainWatcher;
use self::fence::Fence;
use self::flows::Flows;
pub use self::handle::Handle;
use self::journal::{Cuts, Journal};
use self::message::{FenceNews, Message, Outbox};
use self::probes::Probes;
use self::readings::Readings;
use crate::carried::Carried;
use crate::clock::Clock;
use crate::data::{self, DataPath, Notice, Snapshot};
use crate::files::{Files, Watcher};
use crate::metrics::Metrics;
use crate::options::Options;
use crate::saved::Saver;
use crate::status::CutMode;
use crate::sys;

/// How often unused memory is given back, and the watchdog is fed. That is done when the loop is
/// awake anyway, so it may wait until the second.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
const LATEST_HOUSEKEEPING: Duration = Duration::from_secs(2);
/// Closing thousands of connections takes a while, and the first clients to come back must not
/// wait for it all.
const ACTIONS_IN_A_TURN: usize = 32;

pub struct Control {
    options: Options,
    clock: Clock,
    started: SystemTime,
    pool: Pool,

    inbox: mpsc::UnboundedReceiver<Message>,
    notices: mpsc::UnboundedReceiver<Notice>,
    watcher: Watcher,
    /// What the watcher had published when the loop last looked.
    files: Arc<Files>,

    path: Rc<DataPath>,
    snapshot: watch::Sender<Snapshot>,
    flows: Flows,
    probes: Probes,
    discovery: Discovery,
    drains: DrainWatcher,
    /// `None` while it is off.
    fence: Option<Fence>,
    outbox: Outbox,
    saver: Saver,
    journal: Journal,
}

pub enum Beginning {
    /// With the fence's helper, if the options ask for that.
    Fresh(Option<Result<Helper, Fault>>),
    TakeOver(Box<Carried>),
}

impl Control {
    pub async fn start(options: Options, beginning: Beginning) -> io::Result<(Control, Handle)> {
        // Before the watcher's thread starts, or glibc would give it a heap of its own.
        sys::release_memory();
        let clock = Clock::start();
        let metrics = Rc::new(Metrics::new());
        let (outbox, inbox) = Outbox::new();
        let (notifier, notices) = mpsc::unbounded_channel();
        let (snapshot, published) = watch::channel(Snapshot::default());
        let path = Rc::new(DataPath::new(clock, notifier, published, metrics.clone()));
        path.resources.set_limit(options.max_connections);
        let (helper, mut carried) = match beginning {
            Beginning::Fresh(helper) => (helper, None),
            Beginning::TakeOver(carried) => (None, Some(*carried)),
        };
        let mut undialled = Vec::new();
        if let Some(carried) = &mut carried {
            let links = carried
                .backends
                .iter()
                .map(|each| (each.address, Rc::default()));
            snapshot.send_modify(|snapshot| snapshot.links.extend(links));
            // Those that have a backend need nothing else, and do not wait for the disk.
            let joined;
            (joined, undialled) = carried
                .connections
                .drain(..)
                .partition(|each| each.flow.is_some());
            data::adopt(&path, joined);
        }

        let watcher = Watcher::start(options.clone()).await?;
        let files = watcher.current();
        let seed = RandomState::new().hash_one(&files.identity);
        let mut control = Control {
            options,
            clock,
            started: SystemTime::now(),
            pool: Pool::new(
                files.identity.clone(),
                seed,
                Settings::default(),
                clock.now(),
            ),
            inbox,
            notices,
            watcher,
            files,
            path: path.clone(),
            snapshot,
            flows: Flows::default(),
            probes: Probes::new(outbox.clone(), metrics),
            discovery: Discovery::new(outbox.clone()),
            drains: DrainWatcher::new(outbox.clone()),
            fence: helper.map(|helper| Fence::with(helper, outbox.clone())),
            outbox: outbox.clone(),
            saver: Saver::new(),
            journal: Journal::new(),
        };
        journal::log_credentials(&control.files.credentials.status);
        control.tell_policy(Event::CredentialsChanged(control.files.probe_credentials()));
        control.restore_saved();
        match carried {
            Some(carried) => control.resume(carried),
            None => control.apply_options(),
        }
        // The first client must find routes.
        control.turn().await;
        data::adopt(&path, undialled);
        Ok((control, Handle { outbox, path }))
    }

    /// `alive` is called every second or two, for as long as the loop turns.
    pub async fn run(mut self, mut alive: impl FnMut()) -> Infallible {
        let mut last_housekeeping = Instant::now();
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            tokio::select! {
                biased;
                () = self.watcher.changed() => self.follow_files(),
                Some(notice) = self.notices.recv() => self.hear(notice),
                Some(message) = self.inbox.recv() => self.receive(message),
                () = &mut timer => {}
            }
            if last_housekeeping.elapsed() >= HOUSEKEEPING {
                last_housekeeping = Instant::now();
                self.path.resources.tidy();
                self.path.queues.review();
                self.probes.tidy();
                alive();
            }
            let deadline = self
                .turn()
                .await
                .min(last_housekeeping + LATEST_HOUSEKEEPING);
            if deadline != timer.deadline() {
                timer.as_mut().reset(deadline);
            }
        }
    }

    /// Decides and carries out all that is due. Gives the time of the next turn.
    async fn turn(&mut self) -> Instant {
        // Every answer that has arrived is heard before anything is held against a backend.
        while let Ok(notice) = self.notices.try_recv() {
            self.hear(notice);
        }
        while let Ok(message) = self.inbox.try_recv() {
            self.receive(message);
        }
        let mut actions = Vec::new();
        let gauges = Readings {
            flows: &self.flows,
            probes: &self.probes,
            fence: self.fence.as_ref(),
            snapshot: &self.snapshot,
        };
        let deadline = self.pool.advance(self.clock.now(), &gauges, &mut actions);
        self.perform(actions).await;
        if let Some(fence) = &self.fence {
            fence.publish();
        }
        self.clock.instant(deadline)
    }

    fn tell_policy(&mut self, event: Event) {
        self.pool.handle(event, self.clock.now());
    }

    fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Opened(flow) => {
                // A connection that is gone already is of no more interest.
                if let Some(flow) = flow.upgrade() {
                    self.flows.add(&flow);
                    self.tell_policy(Event::Opened(flow.id, flow.address));
                }
            }
            Notice::Closed(id) => {
                self.flows.remove(id);
                self.tell_policy(Event::Closed(id));
            }
            Notice::TimedOut(peer, backend) => self.journal.timed_out(peer, backend),
            Notice::Event(event) => self.tell_policy(event),
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Event(event) => self.tell_policy(event),
            Message::Resolved(source, lookup) => {
                self.discovery.record(&source, &lookup);
                self.tell_fence_of_list();
                self.tell_policy(Event::Resolved(source, lookup.answer));
            }
            Message::Drains(news) => {
                self.drains.hear(news);
                self.tell_policy(Event::Drains(self.drains.list()));
            }
            Message::Fence(news) => {
                if let FenceNews::Report(report) = &news {
                    for freed in &report.freed {
                        self.tell_policy(Event::Freed(freed.server));
                    }
                }
                let Some(fence) = &mut self.fence else { return };
                let watched_masters = fence.watches_masters();
                fence.hear(news, &self.journal);
                if fence.watches_masters() != watched_masters {
                    self.apply_options();
                }
            }
            Message::Configure(options) => {
                self.options = *options;
                self.watcher.configure(self.options.clone());
                self.apply_options();
            }
            Message::Report(reply) => _ = reply.send(self.status()),
            Message::CountFlows(done) => {
                if let Some(fence) = &mut self.fence {
                    fence.count_flows(done);
                }
            }
            Message::SurveyPods => {
                if let Some(fence) = &mut self.fence {
                    fence.survey_pods();
                }
            }
            Message::HandOver(exec) => exec(self.carry()),
        }
    }

    fn cut_mode(&self) -> CutMode {
        if self.options.observe_only {
            CutMode::Observe
        } else {
            CutMode::Enforce
        }
    }

    async fn perform(&mut self, actions: Vec<Action>) {
        // Before any yield: a write that came between the policy's look and this would go untimed.
        for action in &actions {
            if let Action::AwaitWrite(id) = action {
                self.flows.has_fallen_idle(*id);
            }
        }
        let mut cuts = Cuts::new(self.cut_mode());
        for (action, count) in actions.into_iter().zip(1usize..) {
            if count.is_multiple_of(ACTIONS_IN_A_TURN) {
                tokio::task::yield_now().await;
            }
            match action {
                Action::Lookup { source, via } => {
                    if let Some((fence, via)) = self.fence.as_mut().zip(via) {
                        fence.look_for_service(via, &self.files);
                    }
                    let host = &self.options.resolver.host;
                    self.discovery
                        .look_up(source, via, &self.files, host, self.probes.backends());
                }
                Action::Probe {
                    backend,
                    probe,
                    timeout,
                } => self
                    .probes
                    .probe(backend, probe, self.files.credentials.clone(), timeout),
                Action::Disconnect(backend) => self.probes.disconnect(backend),
                Action::SynProbe { backend, timeout } => self.probes.syn_probe(backend, timeout),
                Action::AwaitWrite(_) => {}
                Action::Cut(cut) => self.cut(cut, &mut cuts),
                Action::SetKeepalive { backend, keepalive } => {
                    self.flows.set_keepalive(backend, keepalive)
                }
                Action::Publish(routes) => {
                    if let Some(fence) = &mut self.fence {
                        fence.follow_routes(&routes);
                    }
                    self.snapshot
                        .send_modify(|snapshot| snapshot.routes = routes);
                }
                Action::Fence(orders) => {
                    if let Some(fence) = &mut self.fence {
                        fence.follow(orders, &self.journal);
                    }
                }
                Action::Save(addresses) => {
                    if let Some(folder) = &self.options.state_dir {
                        self.saver.save(folder, self.upstream_names(), addresses);
                    }
                }
                Action::WatchDrains(via) => {
                    let credentials = &self.files.credentials.status;
                    self.drains.move_to(self.probes.client(via), credentials);
                }
                Action::Announce { via, moved } => self.announce(via, &moved),
                Action::Note(note) => self.note(&note),
            }
        }
        self.journal.cuts(cuts);
    }

    fn note(&mut self, note: &Note) {
        self.journal.note(note);
        match *note {
            Note::Added { backend, .. } => {
                self.probes.add(backend);
                self.snapshot
                    .send_modify(|snapshot| _ = snapshot.links.entry(backend).or_default());
            }
            Note::Removed { backend } => {
                self.probes.remove(backend);
                self.flows.forget_backend(backend);
                self.snapshot
                    .send_modify(|snapshot| _ = snapshot.links.remove(&backend));
            }
            Note::Verdict {
                backend, verdict, ..
            } => match verdict {
                Verdict::Unreachable | Verdict::Frozen => self.probes.forget_time(backend),
                Verdict::Ready | Verdict::Unknown => self.watch_spared(|on| on == backend),
                _ => {}
            },
            Note::TooManyBackends | Note::HandshakesAbandoned => {}
        }
    }

    fn cut(&mut self, cut: Cut, cuts: &mut Cuts) {
        let Some(flow) = self.flows.get(cut.connection) else {
            return;
        };
        cuts.add(cut, || flow.peer());
        match self.cut_mode() {
            CutMode::Enforce => flow.cut(cut.cause),
            CutMode::Observe => {
                self.flows.spare(flow.id);
                self.path.metrics.count_spared(cut.cause);
            }
        }
        if cut.cause.is_fault() {
            self.path
                .metrics
                .time_to_cut
                .observe(cut.after.as_secs_f64());
        }
    }

    /// Hands the policy back the connections that it believes it has cut, on the chosen backends.
    fn watch_spared(&mut self, is_chosen: impl Fn(SocketAddr) -> bool) {
        for (id, backend) in self.flows.take_spared(is_chosen) {
            self.tell_policy(Event::Opened(id, backend));
        }
    }
}
