//! Keeps up with the kubeconfig and the resolver's files, and runs the lookups.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use lifeline_policy::{Answer, Event, Settings, Source};
use tracing::{info, warn};

use super::{Control, Message};
use crate::Task;
use crate::api::{Client, Credentials, CredentialsWatch, read_endpoints};
use crate::discovery::saved::{self, Saver};
use crate::discovery::{Lookup, Upstream, find_local};
use crate::input::file::Stamps;
use crate::status::{UpstreamStatus, unix_seconds};

/// How often this host's apiserver manifest is read.
const LOCAL_TTL: Duration = Duration::from_secs(10);

pub(super) struct Sources {
    credentials: CredentialsWatch,
    resolver_files: Stamps,
    /// The kubeconfig's last server that was not this proxy.
    inherited: Option<Upstream>,
    upstreams: BTreeMap<String, Upstream>,
    pub(super) tracked: BTreeMap<Source, Tracked>,
    endpoints_client: Option<Rc<Client>>,
    slices_allowed: Rc<Cell<bool>>,
    saver: Saver,
}

#[derive(Default)]
pub(super) struct Tracked {
    pub(super) status: UpstreamStatus,
    lookup: Option<Task>,
}

impl Sources {
    pub(super) fn new() -> Sources {
        Sources {
            credentials: CredentialsWatch::new(),
            resolver_files: Stamps::default(),
            inherited: None,
            upstreams: BTreeMap::new(),
            tracked: BTreeMap::new(),
            endpoints_client: None,
            slices_allowed: Rc::default(),
            saver: Saver::new(),
        }
    }

    pub(super) fn credentials(&self) -> Rc<Credentials> {
        self.credentials.current.clone()
    }

    fn names(&self) -> Vec<String> {
        self.upstreams.keys().cloned().collect()
    }
}

impl Control {
    pub(super) fn follow_files(&mut self) {
        let stamps = self.options.resolver.stamps();
        if stamps != self.sources.resolver_files {
            self.sources.resolver_files = stamps;
            self.handle(Event::ResolverChanged);
        }

        let before = self.sources.credentials();
        if self.sources.credentials.refresh(self.options.kubeconfig.as_deref()) {
            let now = self.sources.credentials();
            if now.status != before.status {
                let (verified, identity) = (now.status.verified, now.status.identity.describe());
                match &now.status.problem {
                    Some(problem) => warn!(verified, identity, problem, "probes lack their credentials"),
                    None => {
                        info!(verified, identity, kubeconfig = now.status.kubeconfig, "read the credentials for probes")
                    }
                }
            }
            self.sources.slices_allowed.set(true);
            self.handle(Event::CredentialsChanged);
            self.adopt_upstreams();
        }
    }

    /// Tells the policy of its settings, with the upstreams that the options or else the kubeconfig give.
    pub(super) fn adopt_upstreams(&mut self) {
        let (sources, options) = (&mut self.sources, &self.options);
        let server = sources.credentials.server.clone();
        sources.inherited = server.clone().filter(|it| !options.resolver.is_the_proxy(it)).or(sources.inherited.take());
        // A server that is this proxy is still looked up, so that the log and the status say what is wrong.
        let fallback = sources.inherited.clone().or(server).filter(|_| options.upstreams.is_empty());
        let upstreams = options.upstreams.iter().cloned().chain(fallback).map(|it| (it.to_string(), it)).collect();
        let were_none = std::mem::replace(&mut sources.upstreams, upstreams).is_empty();

        let settings = Settings { upstreams: sources.names(), ..options.policy.clone() };
        let wanted = settings.sources();
        sources.tracked.retain(|source, _| wanted.contains(source));
        wanted.into_iter().for_each(|source| _ = sources.tracked.entry(source).or_default());

        if let Some(folder) = options.state_dir.as_ref().filter(|_| were_none && !settings.upstreams.is_empty()) {
            let saved = Answer::whole(saved::load(folder, &settings.upstreams), Duration::ZERO);
            options.resolver.screen(Ok(saved)).answer.inspect(|saved| self.pool.restore(&saved.addresses));
        }
        self.pool.configure(settings, self.shared.now());
    }

    pub(super) fn save(&self, addresses: Vec<SocketAddr>) {
        if let Some(folder) = &self.options.state_dir {
            self.sources.saver.save(folder, &self.sources.names(), addresses);
        }
    }

    pub(super) fn look_up(&mut self, source: Source, via: Option<SocketAddr>) {
        let resolver = self.options.resolver.clone();
        let lookup = match (&source, via) {
            (Source::Upstream(name), _) => {
                let Some(upstream) = self.sources.upstreams.get(name).cloned() else { return };
                async move { resolver.lookup(&upstream).await }.boxed_local()
            }
            (Source::Endpoints, Some(via)) => {
                let kept = self.sources.endpoints_client.take().filter(|client| client.backend() == via);
                let client =
                    self.sources.endpoints_client.insert(kept.unwrap_or_else(|| Client::new(via).into())).clone();
                let (credentials, slices_allowed) = (self.sources.credentials(), self.sources.slices_allowed.clone());
                async move {
                    let addresses = read_endpoints(&client, &credentials, &slices_allowed).await;
                    resolver.screen(addresses.map(|addresses| Answer::whole(addresses, Duration::ZERO)))
                }
                .boxed_local()
            }
            _ => {
                let local = find_local(&resolver.host_root, &self.backends.keys().copied().collect::<Vec<_>>());
                let local = local
                    .ok_or_else(|| "no apiserver manifest on this host; use --prefer with its address".to_string());
                async move { resolver.screen(local.map(|address| Answer::whole(vec![address], LOCAL_TTL))) }
                    .boxed_local()
            }
        };
        let shared = self.shared.clone();
        let tracked = self.sources.tracked.entry(source.clone()).or_default();
        tracked.lookup = Some(Task::spawn(async move { shared.send(Message::Resolved(source, lookup.await)) }));
    }

    pub(super) fn resolved(&mut self, source: Source, Lookup { answer, problem }: Lookup) {
        let Some(Tracked { status, .. }) = self.sources.tracked.get_mut(&source) else { return };
        let now = Some(unix_seconds(SystemTime::now()));
        match &problem {
            _ if problem == status.problem => {}
            Some(problem) => warn!(upstream = %source, problem, "lookup has a problem; known backends are kept"),
            None => info!(upstream = %source, "lookup works again"),
        }
        if problem.is_some() {
            (status.last_error, status.last_error_at) = (problem.clone(), now);
        }
        status.problem = problem;
        match &answer {
            Some(answer) => (status.addresses, status.answered_at) = (answer.addresses.clone(), now),
            None => status.failures += 1,
        }
        self.handle(Event::Resolved(source, answer));
    }
}
