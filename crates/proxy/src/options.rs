//! All that the proxy is told at its start, and again at each reload.

use std::net::SocketAddr;
use std::path::PathBuf;

use lifeline_client::names::{ResolverSettings, Upstream};
use lifeline_policy::Settings;

#[derive(Clone, Debug)]
pub struct Options {
    /// With none, the kubeconfig's server is the upstream.
    pub upstreams: Vec<Upstream>,
    /// All but its `upstreams` and its `service`, which the kubeconfig has a part in.
    pub policy: Settings,
    /// Whether a setting asks for the cluster's list. If none does, it is no fault to do without.
    pub needs_endpoints: bool,
    /// Whether to write Events.
    pub announces: bool,
    /// The name of this host's Node, if not the one in the client certificate.
    pub node: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    /// For the status. The resolver's listeners may be more.
    pub listen: Vec<SocketAddr>,
    pub resolver: ResolverSettings,
    pub state_dir: Option<PathBuf>,
    pub observe_only: bool,
    pub max_connections: usize,
}
