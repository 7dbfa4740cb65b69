//! What every check starts from: the config, the kubeconfig, the upstreams, and the running proxy.

use std::net::SocketAddr;
use std::sync::Arc;

use lifeline_client::names::{ResolverSettings, Upstream};
use lifeline_client::{Credentials, Kubeconfig, service};
use lifeline_node::port::UsualPort;
use lifeline_problem::Problem;
use lifeline_terminal::screen::spaced;

use super::findings::{Findings, Level};
use crate::admin;
use crate::config::{Config, Flags};
use crate::report::{ProxyReport, SourceReport};

pub(super) struct Setup {
    pub(super) config: Config,
    /// The proxy's own view, if it is running.
    pub(super) proxy: Option<ProxyReport>,
    pub(super) resolver: ResolverSettings,
    pub(super) kubeconfig: Option<Kubeconfig>,
    pub(super) credentials: Arc<Credentials>,
}

impl Setup {
    pub(super) async fn gather(flags: &Flags, findings: &mut Findings) -> Setup {
        let config = match flags.load() {
            Ok(config) => {
                findings.ok("config", "the settings are valid");
                config
            }
            Err(error) => {
                findings.fail("config", error.problem);
                flags.given.clone()
            }
        };
        let proxy = match config.admin() {
            Some(address) => admin::fetch(address).await.ok().map(|report| report.proxy),
            None => None,
        };
        let mut listeners = match &proxy {
            Some(proxy) => proxy.listen.clone(),
            None => config.listen(),
        };
        if listeners.is_empty() {
            listeners.push(UsualPort::survey(&config.host()).address_for_proxy());
        }
        let (kubeconfig, credentials) = match config.load_kubeconfig() {
            Ok(kubeconfig) => {
                let credentials = check_credentials(&kubeconfig, findings);
                (Some(kubeconfig), credentials)
            }
            Err(error) => {
                findings.fail("credentials", error.into());
                (None, Credentials::none())
            }
        };
        Setup {
            resolver: config.resolver(listeners),
            config,
            proxy,
            kubeconfig,
            credentials,
        }
    }

    /// Whether the running proxy frees the clients that do not dial it.
    pub(super) fn is_fenced(&self) -> bool {
        let enforcing = self.proxy.as_ref().filter(|proxy| !proxy.observe_only);
        let fence = enforcing.and_then(|proxy| proxy.fence.as_ref());
        fence.is_some_and(|fence| fence.active && !fence.forgone)
    }

    /// The listener that the kubelet's kubeconfig points at, if it points at one.
    pub(super) fn kubelet_listener(&self) -> Option<SocketAddr> {
        let server = &self.kubeconfig.as_ref()?.server;
        self.resolver.read([server]).listener_behind(server)
    }

    /// As the chart's pod does, which then needs no upstream.
    fn asks_the_service(&self) -> bool {
        let server = self.kubeconfig.as_ref().map(|it| &it.server);
        server.is_some_and(|server| service::behind(server).is_some())
    }

    /// The config's, else the running proxy's, else the kubeconfig's.
    fn upstreams(&self) -> Vec<Upstream> {
        let mut upstreams = self.config.upstreams();
        if upstreams.is_empty() {
            let sources = self.proxy.iter().flat_map(|proxy| &proxy.upstreams);
            upstreams.extend(sources.filter_map(|source| SourceReport::upstream(&source.name)));
        }
        if upstreams.is_empty() && !self.asks_the_service() {
            upstreams.extend(
                self.kubeconfig
                    .iter()
                    .map(|kubeconfig| kubeconfig.server.clone()),
            );
        }
        upstreams
    }

    pub(super) async fn resolve(&self, findings: &mut Findings) -> Vec<SocketAddr> {
        let upstreams = self.upstreams();
        if upstreams.is_empty() && !self.asks_the_service() {
            let help = "give --upstream or --kubeconfig";
            findings.fail("discovery", Problem::new("there is no upstream", help));
        }
        let resolver = self.resolver.read(&upstreams);
        let mut all = Vec::new();
        for upstream in &upstreams {
            let lookup = resolver.lookup(upstream).await;
            let addresses = lookup
                .answer
                .map(|answer| answer.addresses)
                .unwrap_or_default();
            match lookup.problem.map(|problem| problem.about(upstream)) {
                Some(problem) if addresses.is_empty() => findings.fail("discovery", problem),
                Some(problem) => findings.warn("discovery", problem),
                None => {
                    let listed = spaced(addresses.iter().map(SocketAddr::ip));
                    findings.ok("discovery", format!("{upstream} is {listed}"));
                }
            }
            all.extend(addresses);
        }
        all
    }
}

fn check_credentials(kubeconfig: &Kubeconfig, findings: &mut Findings) -> Arc<Credentials> {
    let credentials = Credentials::for_probes(kubeconfig);
    let status = &credentials.status;
    if let Some(problem) = &status.problem {
        let level = if status.plugin_skipped {
            Level::Warn
        } else {
            Level::Fail
        };
        findings.add(level, "credentials", problem.clone());
    } else {
        let path = kubeconfig.path.display();
        findings.ok(
            "credentials",
            format!("{path}: a CA; {}", status.identity.describe()),
        );
    }
    credentials
}
