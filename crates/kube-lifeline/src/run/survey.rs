//! On a node that `install` has set up, keeps finding out who goes past the proxy.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lifeline_client::names::is_here;
use lifeline_client::{ApiClient, Kubeconfig, service};
use lifeline_node::fence::FencingMarker;
use lifeline_node::install::Record;
use lifeline_node::{ClientFinder, FoundClient, KUBELET};
use lifeline_problem::Problem;
use lifeline_proxy::Handle;
use lifeline_proxy::status::{HelperState, Status};
use tokio::sync::watch;

use super::blocking::off_thread;
use super::lasting::{BETWEEN_SURVEYS, LASTING, LastingClients, POD_BUDGET};
use crate::conditions::{Coverage, SharedConditions};
use crate::config::Config;

/// While the kubelet is not seen, so that `status` is right by the time that `install` ends.
const BETWEEN_SURVEYS_WITHOUT_KUBELET: Duration = Duration::from_secs(1);
const SERVICE_RETRY: Duration = Duration::from_secs(60);

pub(super) async fn run(
    handle: Handle,
    config: watch::Receiver<Config>,
    conditions: SharedConditions,
) -> Infallible {
    let mut surveyor = Surveyor::default();
    let mut marker = FencingMarker::default();
    let mut next_service_lookup = Instant::now();
    loop {
        let config = config.borrow().clone();
        if let Some(status) = handle.status().await {
            marker.set(is_fencing(&status));
            let usable = status.backends.iter().find(|backend| backend.view.usable);
            let via = usable.map(|backend| backend.view.address);
            let for_service = config.clone();
            let coverage;
            (surveyor, coverage) = off_thread(move || {
                let coverage = surveyor.survey(&config, &status);
                (surveyor, coverage)
            })
            .await;
            let lacks_service =
                (coverage.as_ref()).is_some_and(|found| !found.fenced && found.service.is_none());
            conditions.borrow_mut().coverage = coverage;

            if let Some(via) =
                via.filter(|_| lacks_service && Instant::now() >= next_service_lookup)
                && let Some(credentials) = off_thread(move || for_service.probe_credentials()).await
            {
                next_service_lookup = Instant::now() + SERVICE_RETRY;
                surveyor.service = service::address(&ApiClient::new(via), &credentials)
                    .await
                    .ok();
            }
        }
        let pause = match surveyor.kubelet_missed {
            Some(_) => BETWEEN_SURVEYS_WITHOUT_KUBELET,
            None => BETWEEN_SURVEYS,
        };
        tokio::time::sleep(pause).await;
    }
}

fn is_fencing(status: &Status) -> bool {
    let fence = status.fence.as_ref().filter(|_| !status.observe_only);
    fence.is_some_and(|fence| fence.helper == HelperState::Working && fence.problem().is_none())
}

#[derive(Default)]
struct Surveyor {
    finder: ClientFinder,
    service: Option<SocketAddr>,
    /// Since when the kubelet has not been going through the proxy.
    kubelet_missed: Option<Instant>,
    bypassing: LastingClients,
}

impl Surveyor {
    /// This blocks.
    fn survey(&mut self, config: &Config, status: &Status) -> Option<Coverage> {
        // Another proxy on the same node, such as one that is run by hand, is not the installed
        // one.
        let is_ours = |listen: &SocketAddr| status.own_addresses.contains(listen);
        let Some(listen) = Record::installed_listener(&config.host()).filter(is_ours) else {
            self.kubelet_missed = None;
            return None;
        };
        let now = Instant::now();
        let masters = status.backends.iter().map(|backend| backend.view.address);
        let servers = masters
            .chain(self.service)
            .chain([listen])
            .chain(status.listen.clone())
            .collect();
        let mut clients = self.finder.on_host(&servers);

        let kubelet_problem = kubelet_problem(config, listen, status, &clients);
        self.kubelet_missed =
            (kubelet_problem.as_ref()).map(|_| self.kubelet_missed.unwrap_or(now));
        let has_lasted = |since: Instant| now - since >= LASTING;

        let fenced = is_fencing(status) || FencingMarker::exists();
        if fenced {
            clients.clear();
        } else {
            clients.extend(self.finder.in_pods(&servers, POD_BUDGET));
        }
        // A master's own components dial its own apiserver by design, and go down with it.
        let is_elsewhere = |remote| Some(remote) == self.service || !is_here(remote);
        clients.retain(|client| !client.is(KUBELET) && is_elsewhere(client.remote));
        // The fence is no remedy for those behind a load balancer, which are reported apart.
        clients.retain(|client| !status.balancers().any(|address| address == client.remote));

        Some(Coverage {
            kubelet_problem: kubelet_problem
                .filter(|_| self.kubelet_missed.is_some_and(has_lasted)),
            fenced,
            unprotected: self.bypassing.update(clients),
            bypass_allowed: config.allows_bypass() || status.lacks_optional_fence(),
            service: self.service,
        })
    }
}

fn kubelet_problem(
    config: &Config,
    listen: SocketAddr,
    status: &Status,
    clients: &BTreeSet<FoundClient>,
) -> Option<Problem> {
    let run_install = "run `kube-lifeline install`";
    // The file counts even for a kubelet that is still connected, since it decides the next start.
    if let Ok(Kubeconfig { path, server, .. }) = config.load_kubeconfig()
        && !config.resolver(vec![listen]).is_the_proxy(&server)
    {
        let what = format!("{} points at {server}, not at the proxy", path.display());
        return Some(Problem::new(what, run_install));
    }
    // Where the kernel names no owner, any client may be the kubelet.
    let may_be_kubelet = |client: &FoundClient| client.is(KUBELET) || client.owner.is_none();
    // The name localhost can lead to a listener of either family.
    let is_relayed =
        |client: &FoundClient| client.remote == listen || status.listen.contains(&client.remote);
    if (clients.iter()).any(|client| is_relayed(client) && may_be_kubelet(client)) {
        return None;
    }
    Some(match clients.iter().find(|client| client.is(KUBELET)) {
        Some(FoundClient { remote, .. }) => {
            Problem::new(format!("it is connected straight to {remote}"), run_install)
        }
        None => Problem::new(
            format!("it has no connection to {listen}"),
            "see `systemctl status kubelet`, and if it is running, `kube-lifeline doctor`",
        ),
    })
}
