//! The cluster's own list of its apiservers.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use serde::Deserialize;

use crate::connection::ApiRequest;
use crate::credentials::Credentials;
use crate::error::RequestError;
use crate::request::ApiClient;
use lifeline_problem::{OrProblem, Problem};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes";
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
/// Enough for a new connection over a satellite link.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);

/// With one master of three dead, all of them meet it once in 700 times.
const TRIES_AT_THE_SERVICE: u32 = 6;
const BETWEEN_TRIES: Duration = Duration::from_millis(500);

/// An `EndpointSliceList` or an `Endpoints`, which are alike enough to share one shape.
#[derive(Deserialize)]
struct List {
    #[serde(alias = "subsets")]
    items: Option<Vec<Group>>,
}

#[derive(Deserialize)]
struct Group {
    #[serde(alias = "addresses")]
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<Port>>,
}

#[derive(Deserialize)]
struct Endpoint {
    ip: Option<IpAddr>,
    addresses: Option<Vec<IpAddr>>,
}

#[derive(Deserialize)]
pub(crate) struct Port {
    name: Option<String>,
    port: u16,
}

impl Port {
    pub(crate) fn https(ports: &[Port]) -> Option<u16> {
        let is_https = |port: &&Port| port.name.as_deref() == Some("https");
        Some(ports.iter().find(is_https).or(ports.first())?.port)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum EndpointsError {
    #[error("there is no CA to verify the list's sender with")]
    Unverified,
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("the apiserver answers {0}")]
    Status(u16),
    #[error("the answer is not the list that was asked for")]
    Malformed,
}

impl From<EndpointsError> for Problem {
    fn from(error: EndpointsError) -> Problem {
        match error {
            EndpointsError::Unverified => Problem::new(error, "name a kubeconfig that has one"),
            EndpointsError::Status(401 | 403) => {
                Problem::new(error, "use an identity that may get endpoints/kubernetes")
            }
            _ => Problem::bare(error),
        }
    }
}

/// Reads the list for one identity.
#[derive(Debug, Default)]
pub struct EndpointsReader {
    /// Remembered, so that the audit log sees only one refusal.
    slices_refused: Cell<bool>,
}

impl EndpointsReader {
    /// Any one connection to the Service may lead to a dead master, so the next does not wait for it
    /// to fail.
    pub async fn read_from_service(
        &self,
        service: SocketAddr,
        credentials: &Arc<Credentials>,
    ) -> Result<Vec<SocketAddr>, Problem> {
        let try_after = async |tries| {
            tokio::time::sleep(BETWEEN_TRIES * tries).await;
            match self.read(&ApiClient::new(service), credentials).await {
                Err(EndpointsError::Request(error)) => Err(error),
                answer => Ok(answer),
            }
        };
        let tries = (0..TRIES_AT_THE_SERVICE).map(|tries| Box::pin(try_after(tries)));
        let (answer, _) = select_ok(tries).await.or_problem(
            format!("cannot ask the kubernetes Service at {service}"),
            "check kube-proxy or the network plugin on this node, or set `upstream`",
        )?;
        Ok(answer?)
    }

    /// kube-proxy's identity may list only the EndpointSlices, and a node's get only the Endpoints.
    pub async fn read(
        &self,
        client: &ApiClient,
        credentials: &Arc<Credentials>,
    ) -> Result<Vec<SocketAddr>, EndpointsError> {
        if !credentials.status.verified {
            return Err(EndpointsError::Unverified);
        }
        let path = if self.slices_refused.get() {
            ENDPOINTS
        } else {
            SLICES
        };
        let mut reply = client
            .get(credentials, ApiRequest::get(path), TIMEOUT)
            .await?;
        if path == SLICES && matches!(reply.status, 403 | 404) {
            self.slices_refused.set(true);
            reply = client
                .get(credentials, ApiRequest::get(ENDPOINTS), TIMEOUT)
                .await?;
        }
        match reply.status {
            200 => parse(&reply.body),
            status => Err(EndpointsError::Status(status)),
        }
    }
}

fn parse(body: &[u8]) -> Result<Vec<SocketAddr>, EndpointsError> {
    let list: List = serde_json::from_slice(body).map_err(|_| EndpointsError::Malformed)?;
    let mut addresses = Vec::new();
    for group in list.items.unwrap_or_default() {
        let Some(port) = Port::https(&group.ports.unwrap_or_default()) else {
            continue;
        };
        for endpoint in group.endpoints.unwrap_or_default() {
            let ips = endpoint.addresses.into_iter().flatten().chain(endpoint.ip);
            addresses.extend(ips.map(|ip| SocketAddr::new(ip, port)));
        }
    }
    Ok(addresses)
}
