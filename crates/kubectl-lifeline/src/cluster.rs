//! What the plugin asks of the apiserver.

mod annotation;
mod config;
mod errors;
mod forward;
mod nodes;
mod transport;

use std::time::Duration;

use kube::Client;
use lifeline_problem::Problem;

pub(crate) use self::annotation::Annotation;
pub(crate) use self::forward::NoReport;
pub(crate) use self::nodes::{KubeNode, Listener};
use crate::cli::{KubectlFlags, Scope};

/// A page of a long list takes more than a node's report does.
const SHORTEST_API_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Cluster {
    client: Client,
    scope: Scope,
}

impl Cluster {
    pub(crate) async fn connect(flags: &KubectlFlags, scope: &Scope) -> Result<Cluster, Problem> {
        Ok(Cluster {
            client: transport::client(config::load(flags).await?)?,
            scope: scope.clone(),
        })
    }

    fn node_timeout(&self) -> Duration {
        match self.scope.request_timeout {
            Duration::ZERO => Duration::MAX,
            limit => limit,
        }
    }

    /// `what` is what is being done, as in "list the nodes".
    async fn call<T>(
        &self,
        what: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Problem> {
        let limit = self.node_timeout().max(SHORTEST_API_TIMEOUT);
        let problem = match tokio::time::timeout(limit, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => errors::explain(&error),
            Err(_) => Problem::new("the apiserver does not answer", errors::TRY_KUBECTL),
        };
        Err(problem.about(format!("cannot {what}")))
    }
}
