//! The one task that owns the policy: it feeds it events, and carries out its actions.

mod actions;
mod handle;
mod journal;
mod peer;
mod report;
mod sources;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use lifeline_policy::{ConnectionId, Event, Gauges, Outcome, Pool, Settings, Socket, Source};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

pub use self::handle::Handle;
use self::journal::Journal;
pub(crate) use self::peer::Peer;
use self::sources::Sources;
use crate::Task;
use crate::api::Client;
use crate::discovery::{Lookup, Resolver, Upstream};
use crate::input::file;
use crate::shared::Shared;
use crate::status::Status;

/// How often files are checked for changes, and the watchdog is fed.
const HOUSEKEEPING: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Options {
    /// With none, the kubeconfig's server is the upstream.
    pub upstreams: Vec<Upstream>,
    /// All but its `upstreams`, which are filled in from the above.
    pub policy: Settings,
    pub kubeconfig: Option<PathBuf>,
    pub resolver: Resolver,
    pub state_dir: Option<PathBuf>,
    pub observe_only: bool,
    pub max_connections: usize,
}

pub(crate) enum Message {
    Event(Event),
    Probed(SocketAddr, Outcome, Duration),
    Resolved(Source, Lookup),
    /// The kernel ended a connection whose keepalives went unanswered.
    TimedOut(Peer, SocketAddr),
    Configure(Box<Options>),
    Report(oneshot::Sender<Status>),
}

/// The I/O side of one backend.
struct Backend {
    client: Rc<Client>,
    probe: Option<Task>,
    probe_time: Option<Duration>,
    verdict_since: SystemTime,
}

pub struct Control {
    options: Options,
    shared: Rc<Shared>,
    inbox: mpsc::UnboundedReceiver<Message>,
    pool: Pool,
    backends: BTreeMap<SocketAddr, Backend>,
    sources: Sources,
    journal: Journal,
    started: SystemTime,
}

impl Control {
    pub fn new(options: Options) -> (Control, Handle) {
        let (outbox, inbox) = mpsc::unbounded_channel();
        let shared = Rc::new(Shared::new(outbox));
        let machine = file::read_text(&file::under(&options.resolver.host_root, "/etc/machine-id"), file::LARGEST);
        let identity =
            format!("{} {}", rustix::system::uname().nodename().to_string_lossy(), machine.unwrap_or_default().trim());
        let seed = std::hash::RandomState::new().hash_one(&identity);
        let mut control = Control {
            pool: Pool::new(identity, seed, Settings::default(), shared.now()),
            options: options.clone(),
            shared: shared.clone(),
            inbox,
            backends: BTreeMap::new(),
            sources: Sources::new(),
            journal: Journal::new(),
            started: SystemTime::now(),
        };
        control.configure(options);
        (control, Handle { shared })
    }

    /// `alive` is called once a second, for as long as the loop turns.
    pub async fn run(mut self, mut alive: impl FnMut()) -> Infallible {
        let mut housekeeping = interval(HOUSEKEEPING);
        housekeeping.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut actions = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = housekeeping.tick() => {
                    self.follow_files();
                    self.shared.budget.tidy();
                    alive();
                }
                Some(message) = self.inbox.recv() => self.receive(message),
                () = &mut timer => {}
            }
            // Every answer that has arrived is heard before anything is held against a backend.
            while let Ok(message) = self.inbox.try_recv() {
                self.receive(message);
            }
            let gauges = Readings { shared: &self.shared, backends: &self.backends };
            let deadline = self.shared.origin + self.pool.advance(self.shared.now(), &gauges, &mut actions).0;
            if deadline != timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            self.perform(std::mem::take(&mut actions)).await;
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Event(event) => self.handle(event),
            Message::Probed(address, outcome, took) => self.probed(address, outcome, took),
            Message::Resolved(source, lookup) => self.resolved(source, lookup),
            Message::TimedOut(peer, backend) => self.journal.timed_out(peer, backend),
            Message::Configure(options) => self.configure(*options),
            Message::Report(reply) => _ = reply.send(self.report()),
        }
    }

    fn handle(&mut self, event: Event) {
        self.pool.handle(event, self.shared.now());
    }

    fn configure(&mut self, options: Options) {
        self.options = options;
        self.shared.budget.set_limit(self.options.max_connections);
        if self.shared.observe_only.replace(self.options.observe_only) != self.options.observe_only {
            self.shared.flows.borrow().values().for_each(|flow| flow.set_keepalive(&self.shared));
            self.watch_spared(None);
        }
        self.follow_files();
        self.adopt_upstreams();
    }
}

struct Readings<'a> {
    shared: &'a Shared,
    backends: &'a BTreeMap<SocketAddr, Backend>,
}

impl Gauges for Readings<'_> {
    fn connection(&self, id: ConnectionId) -> Option<Socket> {
        self.shared.flows.borrow().get(&id)?.socket()
    }

    fn probe(&self, backend: SocketAddr) -> Option<Socket> {
        self.backends.get(&backend)?.client.socket()
    }

    fn since_byte(&self, backend: SocketAddr) -> Option<Duration> {
        self.shared.link(backend).last_byte.get().map(|at| at.elapsed())
    }
}
