//! Checks that the kubelet will have something to dial once the proxy has gone.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use lifeline_client::names::{ResolverSettings, Upstream};
use lifeline_client::{Kubeconfig, tcp};
use lifeline_problem::Problem;

use super::record::Record;
use super::sign_in::sign_in;
use super::systemd::{SERVICE, SOCKET};

/// Long enough for two lost SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3500);

/// The kubelet's kubeconfig before the removal, and after it.
pub(super) struct Removal<'a> {
    pub(super) record: &'a Record,
    pub(super) before: &'a Kubeconfig,
    pub(super) after: &'a Kubeconfig,
    /// The proxy's addresses on which nothing else will listen.
    pub(super) abandoned: &'a [SocketAddr],
}

impl Removal<'_> {
    pub(super) async fn check(&self) -> Result<(), Problem> {
        let checked = match self.why_it_dials_nothing() {
            Some(problem) => Err(problem),
            None => self.check_way_back().await,
        };
        checked.map_err(|problem| {
            problem
                .about("the kubelet would have nothing to dial")
                .and("nothing has changed")
        })
    }

    fn why_it_dials_nothing(&self) -> Option<Problem> {
        let (path, server) = (self.after.path.display(), &self.after.server);
        let is_abandoned = ResolverSettings::of_listeners(self.abandoned).is_the_proxy(server);
        is_abandoned.then(|| {
            Problem::new(
                format!("{path} names {server}, which install did not put there"),
                format!(
                    "set its server to the masters' name, or run `systemctl stop {SOCKET} {SERVICE}` \
                     and start the proxy that was there before. Then try again"
                ),
            )
        })
    }

    /// The masters of that time may have been replaced since.
    async fn check_way_back(&self) -> Result<(), Problem> {
        if !self.record.points_at_proxy(self.before) {
            return Ok(());
        }
        let (servers, help) = match &self.record.displaced {
            Some(old) => (
                old.masters(),
                "list today's masters in that proxy's config".into(),
            ),
            None => (
                vec![self.after.server.clone()],
                format!(
                    "set the server in {} to one that works",
                    self.after.path.display()
                ),
            ),
        };
        // Where the proxy finds no master either, its removal takes nothing away.
        let (listen, name) = (self.record.listen, self.before.verified_name());
        if servers.is_empty()
            || any_accepts(&servers).await
            || sign_in(listen, self.before, name).await.is_err()
        {
            return Ok(());
        }
        let servers = Vec::from_iter(servers.iter().map(Upstream::to_string)).join(", ");
        Err(Problem::new(
            format!("it would go back to {servers}, and only the proxy gets an answer"),
            format!("{help}, and try again"),
        ))
    }
}

async fn any_accepts(servers: &[Upstream]) -> bool {
    let resolver = ResolverSettings::of_listeners(&[]).read(servers);
    let mut connections = Vec::new();
    for server in servers {
        let answer = resolver.lookup(server).await.answer;
        let addresses = answer.into_iter().flat_map(|answer| answer.addresses);
        connections.extend(addresses.map(|address| Box::pin(tcp::connect(address))));
    }
    if connections.is_empty() {
        return false;
    }
    let first = tokio::time::timeout(CONNECT_TIMEOUT, select_ok(connections)).await;
    first.is_ok_and(|connected| connected.is_ok())
}
