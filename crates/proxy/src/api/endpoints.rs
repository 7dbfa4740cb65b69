//! The cluster's own list of its apiservers.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;

use super::{Client, Credentials, Reply};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes";
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const TIMEOUT: Duration = Duration::from_secs(5);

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
struct Port {
    name: Option<String>,
    port: u16,
}

/// Tries the EndpointSlices while `slices_allowed`, and clears that on a refusal, so that the audit log sees only one.
pub async fn read_endpoints(
    client: &Client,
    credentials: &Rc<Credentials>,
    slices_allowed: &Cell<bool>,
) -> Result<Vec<SocketAddr>, String> {
    if !credentials.status.verified {
        return Err("there is no CA to verify the list's sender with; name a kubeconfig that has one".into());
    }
    let get = async |path| client.get(credentials, path, TIMEOUT).await.map_err(|failure| failure.to_string());
    let mut reply = get(if slices_allowed.get() { SLICES } else { ENDPOINTS }).await?;
    if slices_allowed.get() && matches!(reply.status, 403 | 404) {
        slices_allowed.set(false);
        reply = get(ENDPOINTS).await?;
    }
    match reply {
        Reply { status: 200, body } => parse(&body),
        Reply { status: status @ (401 | 403), .. } => {
            Err(format!("the apiserver answers {status}; use an identity that may get endpoints/kubernetes"))
        }
        Reply { status, .. } => Err(format!("the apiserver answers {status}")),
    }
}

fn parse(body: &[u8]) -> Result<Vec<SocketAddr>, String> {
    let list: List = serde_json::from_slice(body).map_err(|_| "the answer is not a list of endpoints")?;
    let mut addresses = Vec::new();
    for group in list.items.unwrap_or_default() {
        let ports = group.ports.unwrap_or_default();
        let Some(port) = ports.iter().find(|port| port.name.as_deref() == Some("https")).or(ports.first()) else {
            continue;
        };
        let ips = group.endpoints.into_iter().flatten().flat_map(|it| it.addresses.into_iter().flatten().chain(it.ip));
        addresses.extend(ips.map(|ip| SocketAddr::new(ip, port.port)));
    }
    Ok(addresses)
}
