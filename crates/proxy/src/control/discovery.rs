//! Runs the lookups that the policy asks for, and remembers how each source has answered.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::task::{self, Task};
use futures_util::FutureExt;
use lifeline_client::names::Lookup;
use lifeline_client::{ApiClient, EndpointsReader};
use lifeline_files::Host;
use lifeline_policy::{Answer, Source};
use lifeline_problem::Problem;
use tracing::{info, warn};

use super::message::{Message, Outbox};
use crate::files::Files;
use crate::status::LookupHistory;

/// How often this host's apiserver manifest is read.
const LOCAL_TTL: Duration = Duration::from_secs(10);

pub(super) struct Discovery {
    sources: BTreeMap<Source, Tracked>,
    /// Kept for as long as the policy asks the same backend for the cluster's list.
    endpoints_client: Option<Rc<ApiClient>>,
    endpoints_reader: Rc<EndpointsReader>,
    outbox: Outbox,
}

#[derive(Default)]
struct Tracked {
    history: LookupHistory,
    in_flight: Option<Task>,
}

impl Discovery {
    pub(super) fn new(outbox: Outbox) -> Discovery {
        Discovery {
            sources: BTreeMap::new(),
            endpoints_client: None,
            endpoints_reader: Rc::default(),
            outbox,
        }
    }

    pub(super) fn track(&mut self, wanted: Vec<Source>) {
        self.sources.retain(|source, _| wanted.contains(source));
        for source in wanted {
            self.sources.entry(source).or_default();
        }
    }

    pub(super) fn resume(&mut self, failures: &BTreeMap<String, u64>) {
        for (source, tracked) in &mut self.sources {
            tracked.history.failures = failures.get(&source.to_string()).copied().unwrap_or(0);
        }
    }

    /// Another identity may be allowed to read what the last one was not.
    pub(super) fn credentials_changed(&mut self) {
        self.endpoints_reader = Rc::default();
        self.endpoints_client = None;
    }

    /// False if the cluster's list is not asked for, or has failed and never been read.
    pub(super) fn can_read_endpoints(&self) -> bool {
        let history = self.sources.get(&Source::Endpoints).map(|it| &it.history);
        history.is_some_and(|history| history.answered.is_some() || history.problem.is_none())
    }

    pub(super) fn histories(&self) -> impl Iterator<Item = (&Source, &LookupHistory)> {
        self.sources
            .iter()
            .map(|(source, tracked)| (source, &tracked.history))
    }

    /// `via` is where to ask for the cluster's list, and `known` are all the backends.
    pub(super) fn look_up(
        &mut self,
        source: Source,
        via: Option<SocketAddr>,
        files: &Arc<Files>,
        host: &Host,
        known: Vec<SocketAddr>,
    ) {
        let files = files.clone();
        let lookup = match (&source, via) {
            (Source::Upstream(name), _) => {
                let Some(upstream) = files.upstreams.get(name).cloned() else {
                    return;
                };
                async move { files.resolver.lookup(&upstream).await }.boxed_local()
            }
            (Source::Endpoints, Some(via)) if Some(via) == files.service => {
                let reader = self.endpoints_reader.clone();
                async move {
                    let addresses = reader.read_from_service(via, &files.credentials).await;
                    screen_endpoints(addresses, &files)
                }
                .boxed_local()
            }
            (Source::Endpoints, Some(via)) => {
                let client = self.endpoints_client(via);
                read_endpoints(self.endpoints_reader.clone(), client, files).boxed_local()
            }
            _ => find_local(host.clone(), known, files).boxed_local(),
        };
        let outbox = self.outbox.clone();
        let tracked = self.sources.entry(source.clone()).or_default();
        tracked.in_flight = Some(task::spawn(async move {
            outbox.send(Message::Resolved(source, lookup.await));
        }));
    }

    fn endpoints_client(&mut self, via: SocketAddr) -> Rc<ApiClient> {
        self.endpoints_client
            .take_if(|client| client.backend() != via);
        self.endpoints_client
            .get_or_insert_with(|| ApiClient::new(via).into())
            .clone()
    }

    pub(super) fn record(&mut self, source: &Source, lookup: &Lookup) {
        let Some(Tracked { history, .. }) = self.sources.get_mut(source) else {
            return;
        };
        if lookup.problem != history.problem {
            match lookup.problem.as_ref().map(Problem::to_string) {
                Some(problem) => {
                    warn!(upstream = %source, problem, "lookup has a problem; known backends are kept")
                }
                None => info!(upstream = %source, "lookup works again"),
            }
        }
        let now = SystemTime::now();
        history.problem.clone_from(&lookup.problem);
        if let Some(problem) = &lookup.problem {
            history.last_problem = Some((now, problem.clone()));
        }
        match &lookup.answer {
            Some(answer) => {
                history.addresses.clone_from(&answer.addresses);
                history.answered = Some(now);
            }
            None => history.failures += 1,
        }
    }
}

async fn read_endpoints(
    reader: Rc<EndpointsReader>,
    client: Rc<ApiClient>,
    files: Arc<Files>,
) -> Lookup {
    let addresses = reader.read(&client, &files.credentials).await;
    screen_endpoints(addresses.map_err(Problem::from), &files)
}

fn screen_endpoints(addresses: Result<Vec<SocketAddr>, Problem>, files: &Files) -> Lookup {
    let answer = addresses.map(|addresses| Answer::whole(addresses, Duration::ZERO));
    files.resolver.screen(answer)
}

async fn find_local(host: Host, known: Vec<SocketAddr>, files: Arc<Files>) -> Lookup {
    let found = tokio::task::spawn_blocking(move || lifeline_node::find_local(&host, &known)).await;
    files.resolver.screen(match found {
        Ok(Some(address)) => Ok(Answer::whole(vec![address], LOCAL_TTL)),
        _ => Err(Problem::new(
            "no apiserver manifest on this host",
            "use --prefer with its address",
        )),
    })
}
