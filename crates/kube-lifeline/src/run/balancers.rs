//! Keeps finding out who reaches the masters through a load balancer, where no fence can free them.
//!
//! No setting need name that balancer, and the chart's proxy cannot read the kubelet's kubeconfig.
//! So it looks at where the kubelet and kube-proxy are connected, and asks whether that is this
//! cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lifeline_client::names::is_here;
use lifeline_client::{ApiClient, RequestError, probes};
use lifeline_node::ClientFinder;
use lifeline_policy::BackendKind;
use lifeline_proxy::Handle;
use lifeline_proxy::status::Status;
use tokio::sync::watch;
use tokio::time::sleep;

use super::blocking::off_thread;
use super::lasting::{BETWEEN_SURVEYS, LASTING, LastingClients, POD_BUDGET};
use crate::conditions::{SharedConditions, Unprotected};
use crate::config::Config;

/// A search reads every socket of the host's, and gets a thousandth of a core.
const REST_FOR_EACH_SECOND: u32 = 1000;
const SHORTEST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(60);
const MOST_ASKED: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection of the kubelet's or of kube-proxy's: its own port, and its other end.
type Ends = (u16, SocketAddr);

pub(super) async fn run(
    handle: Handle,
    config: watch::Receiver<Config>,
    conditions: SharedConditions,
) -> Infallible {
    let (mut search, mut census) = (Search::default(), Census::default());
    loop {
        sleep(BETWEEN_SURVEYS).await;
        let config = config.borrow().clone();
        // Any other proxy is meant only for the clients that dial it.
        let is_for_the_node = config.fence() || conditions.borrow().coverage.is_some();
        let mut clients = Vec::new();
        if is_for_the_node && let Some(status) = handle.status().await {
            search.run_if_due(&config, &status).await;
            let found = search.found().filter(|&it| !is_master(it, &status));
            let balancers: BTreeSet<_> = found.chain(status.balancers()).collect();
            (clients, census) = off_thread(move || (census.take(balancers), census)).await;
        }
        conditions.borrow_mut().behind_balancer = clients;
    }
}

/// Whether the fence knows the address for a master's, or for the Service's.
fn is_master(address: SocketAddr, status: &Status) -> bool {
    let mut backends = status.backends.iter().map(|backend| &backend.view);
    backends.any(|each| each.address == address && each.kind != BackendKind::Balancer)
        || status.fence.as_ref().and_then(|it| it.service.address) == Some(address)
}

#[derive(Default)]
struct Search {
    finder: ClientFinder,
    due: Option<Instant>,
    /// Whether each leads to this cluster's apiservers.
    asked: BTreeMap<Ends, bool>,
}

impl Search {
    fn found(&self) -> impl Iterator<Item = SocketAddr> {
        let found = self.asked.iter().filter(|(_, is_cluster)| **is_cluster);
        found.map(|((_, remote), _)| *remote)
    }

    async fn run_if_due(&mut self, config: &Config, status: &Status) {
        let knows_masters = status.backends.iter().any(|backend| backend.view.usable);
        if !knows_masters || self.due.is_some_and(|due| Instant::now() < due) {
            return;
        }
        let mut new = self.connections().await;
        self.asked.retain(|ends, _| new.contains(ends));
        let is_backend = |remote| status.backends.iter().any(|it| it.view.address == remote);
        new.retain(|ends| !self.asked.contains_key(ends) && !is_backend(ends.1));
        new.retain(|&(_, remote)| !is_here(remote));
        if new.is_empty() {
            return;
        }
        // The kubelet's probes of pods are over by then.
        sleep(LASTING).await;
        let still_open = self.connections().await;
        for &ends in new.intersection(&still_open).take(MOST_ASKED) {
            let is_cluster = is_this_cluster(ends.1, config.clone()).await;
            self.asked.extend(is_cluster.map(|is_so| (ends, is_so)));
        }
    }

    async fn connections(&mut self) -> BTreeSet<Ends> {
        let (mut finder, start) = (std::mem::take(&mut self.finder), Instant::now());
        let connections;
        (connections, self.finder) = off_thread(move || (finder.of_agents(), finder)).await;
        let rest = (start.elapsed() * REST_FOR_EACH_SECOND).clamp(SHORTEST_REST, LONGEST_REST);
        self.due = Some(Instant::now() + rest);
        connections
    }
}

/// `None` if that cannot be told just now. Credentials go only to a server that the CA vouches for.
async fn is_this_cluster(address: SocketAddr, config: Config) -> Option<bool> {
    let read = move || config.probe_credentials();
    let credentials = off_thread(read).await.filter(|it| it.status.verified)?;
    let client = ApiClient::new(address);
    match client
        .get(&credentials, probes::HANDSHAKE, REQUEST_TIMEOUT)
        .await
    {
        Ok(_) => Some(true),
        Err(RequestError::Certificate(_) | RequestError::Broken(_)) => Some(false),
        Err(_) => None,
    }
}

#[derive(Default)]
struct Census {
    finder: ClientFinder,
    lasting: LastingClients,
}

impl Census {
    /// This blocks.
    fn take(&mut self, mut balancers: BTreeSet<SocketAddr>) -> Vec<Unprotected> {
        // The fence frees the clients of one on this host, by freeing its connections.
        balancers.retain(|&address| !is_here(address));
        let mut clients = BTreeSet::new();
        if !balancers.is_empty() {
            clients = self.finder.on_host(&balancers);
            clients.extend(self.finder.in_pods(&balancers, POD_BUDGET));
        }
        self.lasting.update(clients)
    }
}
