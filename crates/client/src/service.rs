//! The address of the `kubernetes` Service.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::Deserialize;

use crate::connection::ApiRequest;
use crate::credentials::Credentials;
use crate::endpoints::{EndpointsError, Port, TIMEOUT};
use crate::names::Upstream;
use crate::request::ApiClient;
use crate::tls::SERVICE_NAME;
use lifeline_problem::Problem;

/// A list, since kube-proxy's identity may not `get`. RBAC can still limit it to this one name.
const PATH: &str = "/api/v1/namespaces/default/services?fieldSelector=metadata.name%3Dkubernetes&resourceVersion=0";

#[derive(Deserialize)]
struct List {
    items: Vec<Service>,
}

#[derive(Deserialize)]
struct Service {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(rename = "clusterIP")]
    cluster_ip: IpAddr,
    ports: Vec<Port>,
}

/// The Service's address, if `server` is its name. The kubelet tells it to every container, and a
/// pod that guards the Service cannot depend on the cluster's DNS.
pub fn behind(server: &Upstream) -> Option<SocketAddr> {
    if server.host() != SERVICE_NAME {
        return None;
    }
    let variable = |name| std::env::var(name).ok();
    Some(SocketAddr::new(
        variable("KUBERNETES_SERVICE_HOST")?.parse().ok()?,
        variable("KUBERNETES_SERVICE_PORT")?.parse().ok()?,
    ))
}

pub async fn address(
    client: &ApiClient,
    credentials: &Arc<Credentials>,
) -> Result<SocketAddr, Problem> {
    let help = "use a kubeconfig with a CA, and an identity that may list services/kubernetes";
    let explain = |error| Problem::new(error, help).about("cannot read the kubernetes Service");
    read(client, credentials).await.map_err(explain)
}

async fn read(
    client: &ApiClient,
    credentials: &Arc<Credentials>,
) -> Result<SocketAddr, EndpointsError> {
    if !credentials.status.verified {
        return Err(EndpointsError::Unverified);
    }
    let reply = client
        .get(credentials, ApiRequest::get(PATH), TIMEOUT)
        .await?;
    match reply.status {
        200 => parse(&reply.body).ok_or(EndpointsError::Malformed),
        status => Err(EndpointsError::Status(status)),
    }
}

fn parse(body: &[u8]) -> Option<SocketAddr> {
    let list: List = serde_json::from_slice(body).ok()?;
    let spec = &list.items.first()?.spec;
    Some(SocketAddr::new(spec.cluster_ip, Port::https(&spec.ports)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_the_cluster_ip_and_the_port_named_https() {
        let body = r#"{"items": [{"spec": {"clusterIP": "fd00::1", "ports": [
            {"name": "other", "port": 80}, {"name": "https", "port": 443, "targetPort": 6443}
        ]}}]}"#;
        assert_eq!(parse(body.as_bytes()), "[fd00::1]:443".parse().ok());
        assert_eq!(parse(body.replace("fd00::1", "None").as_bytes()), None);
        assert_eq!(parse(br#"{"items": []}"#), None);
    }
}
