//! The nodes, and the pod through which each one's loopback can be reached.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use lifeline_problem::{Problem, plain};
use serde::de::DeserializeOwned;

use super::Cluster;

const PAGE: u32 = 500;
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// The name of the proxy's container, in the chart and in what `manifest` prints.
const CONTAINER: &str = "kube-lifeline";

#[derive(Clone)]
pub(crate) struct KubeNode {
    pub(crate) name: String,
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) is_ready: bool,
}

/// Where a proxy may be listening, and a pod on the host's network that leads there.
#[derive(Clone)]
pub(crate) struct Listener {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) port: u16,
}

struct HostPod {
    namespace: String,
    name: String,
    /// If it is a proxy's own.
    admin_port: Option<u16>,
}

impl Cluster {
    /// Those that the selector chooses.
    pub(crate) async fn nodes(&self) -> Result<Vec<KubeNode>, Problem> {
        self.nodes_with(self.scope.selector.as_deref()).await
    }

    pub(crate) async fn control_plane(&self) -> Result<Vec<KubeNode>, Problem> {
        self.nodes_with(Some(CONTROL_PLANE)).await
    }

    pub(crate) async fn node(&self, name: &str) -> Result<Option<KubeNode>, Problem> {
        let api = Api::all(self.client.clone());
        let params = ListParams::default().fields(&format!("metadata.name={name}"));
        let found = list(&api, params, |node| Some(summarise(node)));
        Ok(self.call("find that node", found).await?.pop())
    }

    async fn nodes_with(&self, labels: Option<&str>) -> Result<Vec<KubeNode>, Problem> {
        let api = Api::all(self.client.clone());
        let params = ListParams::default().labels(labels.unwrap_or_default());
        self.call(
            "list the nodes",
            list(&api, params, |node| Some(summarise(node))),
        )
        .await
    }

    /// By the node's name.
    pub(crate) async fn listeners(&self) -> Result<BTreeMap<String, Vec<Listener>>, Problem> {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (node, pod) in self.call("list the pods", self.host_pods()).await? {
            by_node.entry(node).or_default().push(pod);
        }
        let each = by_node.into_iter();
        Ok(each
            .map(|(node, pods)| (node, self.listeners_among(&pods)))
            .collect())
    }

    async fn host_pods(&self) -> kube::Result<Vec<(String, HostPod)>> {
        let api = match &self.scope.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let with = |fields| list(&api, ListParams::default().fields(fields), host_pod);
        match with("status.phase=Running,spec.hostNetwork=true").await {
            // Before Kubernetes 1.28, pods cannot be selected by their network.
            Err(kube::Error::Api(status)) if status.code == 400 => {
                with("status.phase=Running").await
            }
            result => result,
        }
    }

    fn listeners_among(&self, pods: &[HostPod]) -> Vec<Listener> {
        let rank = |pod: &&HostPod| (pod.admin_port.is_none(), pod.namespace != "kube-system");
        let Some(pod) = pods.iter().min_by_key(rank) else {
            return Vec::new();
        };
        let mut ports = BTreeSet::from([self.scope.admin_port]);
        ports.extend(pods.iter().filter_map(|pod| pod.admin_port));
        let listener = |port| Listener {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            port,
        };
        ports.into_iter().map(listener).collect()
    }
}

/// A page at a time, and of each object only what `keep` takes.
async fn list<K: Clone + Debug + DeserializeOwned, T>(
    api: &Api<K>,
    params: ListParams,
    keep: fn(K) -> Option<T>,
) -> kube::Result<Vec<T>> {
    let (mut params, mut kept) = (params.limit(PAGE), Vec::new());
    loop {
        let page = api.list(&params).await?;
        kept.extend(page.items.into_iter().filter_map(keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

fn summarise(node: Node) -> KubeNode {
    let name = plain(&node.name_any());
    let status = node.status.unwrap_or_default();
    let addresses = status.addresses.into_iter().flatten();
    let mut conditions = status.conditions.into_iter().flatten();
    KubeNode {
        name,
        addresses: addresses.filter_map(|it| it.address.parse().ok()).collect(),
        is_ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
    }
}

/// With the name of its node.
fn host_pod(pod: Pod) -> Option<(String, HostPod)> {
    let spec = pod.spec.filter(|spec| spec.host_network == Some(true))?;
    let proxy = spec.containers.into_iter().find(|it| it.name == CONTAINER);
    let admin_port = proxy.and_then(|proxy| match proxy.liveness_probe?.http_get?.port {
        IntOrString::Int(port) => port.try_into().ok(),
        IntOrString::String(_) => None,
    });
    let found = HostPod {
        namespace: pod.metadata.namespace?,
        name: pod.metadata.name?,
        admin_port,
    };
    let is_ending = pod.metadata.deletion_timestamp.is_some();
    (!is_ending).then_some((spec.node_name?, found))
}
