//! The proxy with its listeners and its settings: the start, reloads, reviews and upgrades.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use lifeline_node::mirror::Pulse;
use lifeline_node::{Owner, conntrack, state};
use lifeline_policy::Tenant;
use lifeline_problem::{OrProblem, Problem};
use lifeline_proxy::task::{self, Task};
use lifeline_proxy::{Beginning, Control, Handle};
use lifeline_terminal::exit::Error;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, timeout};
use tracing::{error, info, warn};

use super::blocking::off_thread;
use super::config_in_force::{Candidate, ConfigInForce};
use super::handover::Handover;
use super::listeners::Listeners;
use super::{balancers, fence, successor, survey};
use crate::admin;
use crate::conditions::{SharedConditions, Upgrades};
use crate::config::{Config, Flags};
use crate::log::Log;
use crate::unix_time::unix_seconds;

/// Of the ports and of the config in force.
const BETWEEN_REVIEWS: Duration = Duration::from_secs(2);

pub(super) struct Running {
    /// Where the next binary is looked for.
    program: PathBuf,
    settings: ConfigInForce,
    config: watch::Sender<Config>,
    handle: Handle,
    listeners: Listeners,
    conditions: SharedConditions,
    admin: Option<(SocketAddr, Task)>,
    mirror: Pulse,
    _surveys: [Task; 2],
}

impl Running {
    /// Gives the control loop too, for the caller to run.
    pub(super) async fn start(flags: Flags) -> Result<(Running, Control, Log), Error> {
        let conditions = SharedConditions::default();
        let (program, listeners, (settings, candidate), beginning) = match Handover::inherit()? {
            Some(handover) => {
                let listeners = Listeners::resume(&handover.listeners);
                let settings = ConfigInForce::resume(flags, handover.config, &listeners.held())?;
                conditions.borrow_mut().upgrades = Upgrades {
                    done: handover.upgrades.done + 1,
                    at: Some(unix_seconds(SystemTime::now())),
                    problem: None,
                    ..handover.upgrades
                };
                (
                    handover.program,
                    listeners,
                    settings,
                    Beginning::TakeOver(handover.proxy.into()),
                )
            }
            None => {
                lifeline_node::mirror::wait_until_filled(&flags.given.host());
                let listeners = Listeners::inherit()?;
                let settings = ConfigInForce::at_start(flags, &listeners.held())?;
                let helper = fence::split_off(&settings.1.config)?;
                (
                    successor::own_path(),
                    listeners,
                    settings,
                    Beginning::Fresh(helper),
                )
            }
        };
        let config = candidate.config.clone();
        let log = Log::start(config.log_format.unwrap_or_default());
        let listen = candidate.bound.addresses.clone();
        let news = match beginning {
            Beginning::Fresh(_) => "listening",
            Beginning::TakeOver(_) => "took over, with every connection",
        };
        info!(version = env!("CARGO_PKG_VERSION"), ?listen, "{news}");
        let started = Control::start(config.options(listen.clone(), listen), beginning).await;
        let (control, handle) =
            started.or_problem("cannot start", "check the limits on tasks and memory")?;
        let config = watch::Sender::new(config);
        let survey = survey::run(handle.clone(), config.subscribe(), conditions.clone());
        let balancers = balancers::run(handle.clone(), config.subscribe(), conditions.clone());
        let mut running = Running {
            program,
            settings,
            config,
            handle,
            listeners,
            conditions,
            admin: None,
            mirror: Pulse::default(),
            _surveys: [
                task::spawn(async move { match survey.await {} }),
                task::spawn(async move { match balancers.await {} }),
            ],
        };
        running.put_in_force(candidate)?;
        Ok((running, control, log))
    }

    pub(super) fn shutdown_delay(&self) -> Duration {
        self.config.borrow().shutdown_delay()
    }

    /// Frees the ports for a successor. A socket that systemd holds goes on queueing clients.
    pub(super) async fn drain(self, span: Duration) {
        drop((self.listeners, self.admin));
        _ = timeout(span, self.handle.drain(span)).await;
    }

    pub(super) async fn maintain(&mut self, mut hangup: Signal, mut upgrade: Signal) -> Infallible {
        // It has started on the text that the last binary had in force, and the file may be newer.
        if self.conditions.borrow().upgrades.done > 0 {
            self.reload().await;
        }
        let mut reviews = tokio::time::interval(BETWEEN_REVIEWS);
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = reviews.tick() => self.review().await,
                _ = hangup.recv() => self.reload().await,
                _ = upgrade.recv() => self.upgrade().await,
            }
        }
    }

    /// Returns only if it is refused.
    async fn upgrade(&mut self) {
        info!(program = ?self.program, "upgrading");
        let Err(problem) = self.become_successor().await;
        let problem = problem.about(format!("not upgraded to {}", self.program.display()));
        error!(
            problem = problem.what(),
            help = problem.help(),
            "nothing has changed"
        );
        let upgrades = &mut self.conditions.borrow_mut().upgrades;
        upgrades.refused += 1;
        upgrades.problem = Some(problem);
    }

    async fn become_successor(&self) -> Result<Infallible, Problem> {
        let upgrades = self.conditions.borrow().upgrades.clone();
        let mut handover =
            Handover::new(self.program.clone(), self.settings.text().into(), upgrades);
        handover.listeners = self.listeners.carry();
        // The trial reads all that there is to hand over now. It gets none of the descriptors.
        let stopping = || Problem::bare("the proxy is stopping");
        let sample = self.handle.hand_over(|carried| carried).await;
        handover.proxy = sample.ok_or_else(stopping)?;
        let trial =
            off_thread(move || successor::try_out(&handover).map(|tried| (handover, tried)));
        // The trial has a bound of its own, which a sick disk can keep it from reaching.
        let trial = timeout(successor::LONGEST_TRIAL + Duration::from_secs(2), trial).await;
        let (mut handover, tried) = trial.or_problem("it does not start", "check the disk")??;
        let failure = self.handle.hand_over(move |carried| {
            handover.proxy = carried;
            successor::become_it(&handover, &tried)
        });
        Err(failure.await.unwrap_or_else(stopping))
    }

    async fn reload(&mut self) {
        let candidate = self.settings.reload(self.listeners.held()).await;
        match candidate.and_then(|candidate| self.put_in_force(candidate)) {
            Ok(()) => info!("reloaded the config"),
            Err(problem) => {
                error!(
                    problem = problem.what(),
                    help = problem.help(),
                    "the config is not reloaded, and nothing has changed"
                );
                self.conditions.borrow_mut().config = Some(problem);
            }
        }
    }

    async fn review(&mut self) {
        let Some(status) = self.handle.status().await else {
            return;
        };
        self.settings.keep_if_it_works(&status).await;
        self.review_host(status.save_problem.clone()).await;

        let is_full = status.connections >= status.max_connections;
        let most_connections = status.largest_share.filter(|_| is_full).unzip().0;
        let mut holders = BTreeMap::new();
        for tenant in most_connections.into_iter().chain(status.over_memory_share) {
            if let Tenant::Root { cgroup: Some(id) } = tenant
                && let Some(owner) = off_thread(move || Owner::of_cgroup(id)).await
            {
                holders.insert(tenant, owner);
            }
        }
        self.conditions.borrow_mut().holders = holders;

        let (held, config) = (self.listeners.held(), self.config.borrow().clone());
        let can_serve = status.backends.iter().any(|backend| backend.view.usable);
        let looks = off_thread(move || held.look(&config, can_serve)).await;
        let lost = self.listeners.review(looks, &self.handle);
        self.conditions.borrow_mut().port = lost.map(|address| {
            Problem::new(
                format!("this host's apiserver claims {address}, so the proxy has moved aside"),
                "run `kube-lifeline install`, or give the proxy and its clients another port",
            )
        });
        if status.listen != self.listeners.open() {
            self.configure_proxy();
        }
    }

    /// What the proxy needs of the kernel, the disk and the mirror.
    async fn review_host(&mut self, save_problem: Option<Problem>) {
        let (config, mut pulse) = (self.config.borrow().clone(), self.mirror);
        let (conntrack, state, mirror, pulse) = off_thread(move || {
            let state = config
                .state_folder()
                .and_then(|folder| state::check(&folder).err());
            let mirror = pulse.check(&config.host()).err();
            (conntrack::full_table(), state, mirror, pulse)
        })
        .await;
        self.mirror = pulse;
        let mut conditions = self.conditions.borrow_mut();
        conditions.conntrack = conntrack;
        conditions.state = state.or(save_problem);
        conditions.mirror = mirror;
    }

    fn put_in_force(
        &mut self,
        Candidate {
            config,
            bound,
            problem,
        }: Candidate,
    ) -> Result<(), Problem> {
        if let Some(problem) = &problem {
            error!(
                problem = problem.what(),
                help = problem.help(),
                "the config is not in force"
            );
        }
        self.conditions.borrow_mut().config = problem;
        self.conditions.borrow_mut().allows_bypass = config.allows_bypass();
        self.listeners.serve(bound, &self.handle)?;
        if config.admin() != self.admin.as_ref().map(|(address, _)| *address) {
            self.admin = config.admin().map(|address| {
                let server = admin::serve(address, self.handle.clone(), self.conditions.clone());
                (address, task::spawn(server))
            });
        }
        let log_format = config.log_format.unwrap_or_default();
        if self
            .config
            .send_replace(config)
            .log_format
            .unwrap_or_default()
            != log_format
        {
            warn!("log-format changes at the next start");
        }
        self.configure_proxy();
        Ok(())
    }

    fn configure_proxy(&self) {
        let options = self
            .config
            .borrow()
            .options(self.listeners.open(), self.listeners.all());
        self.handle.configure(options);
    }
}
