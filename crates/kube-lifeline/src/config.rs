//! The settings: each is a flag and a key of the same name, and the flag wins.

mod values;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::Args;
use lifeline_policy::{MAX_BACKENDS, Settings, Timings};
use lifeline_proxy::Options;
use lifeline_proxy::discovery::Resolver;
use lifeline_proxy::input::{file, yaml};
use serde::{Deserialize, Serialize};

pub(crate) use self::values::{Address, LogFormat, Nameserver, OrOff, Preference, Span, Target};
use self::values::{Count, one_or_many};
use crate::error::Error;

pub(crate) const CONFIG_FILE: &str = "/etc/kube-lifeline/config.yaml";
pub(crate) const LISTEN: SocketAddr = loopback(6443);
/// For masters whose apiserver has the usual port.
pub(crate) const LISTEN_ELSEWHERE: SocketAddr = loopback(7443);
const ADMIN: SocketAddr = loopback(7446);
const MAX_CONNECTIONS: usize = 10_000;
/// The same as for a bad flag.
const BAD_CONFIG: u8 = 2;

const fn loopback(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port)
}

#[derive(Args, Clone, Default)]
pub(crate) struct Flags {
    #[command(flatten)]
    pub(crate) choices: Choices,
    /// A YAML file with the same settings, and timings [default: /etc/kube-lifeline/config.yaml, if present]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}

#[derive(Args, Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Choices {
    /// A name, an address or an https:// URL of the masters; repeatable [default: the kubeconfig's server]
    #[arg(long, value_name = "HOST[:PORT]")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) upstream: Vec<Target>,
    /// Where clients connect; repeatable [default: 127.0.0.1:6443, or systemd's socket]
    #[arg(long, value_name = "ADDR")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) listen: Vec<Address>,
    /// The CA and credentials for probes; it may appear later [default: the kubelet's usual paths]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// Where /livez, /readyz, /metrics and /status are served, or off [default: 127.0.0.1:7446]
    #[arg(long, value_name = "ADDR")]
    pub(crate) admin: Option<OrOff<Address>>,
    /// Where addresses are saved for a boot without DNS [default: systemd's, else none]
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    /// The first choice of backend: an IP address, or local for this host's apiserver
    #[arg(long, value_name = "IP")]
    pub(crate) prefer: Option<Preference>,
    /// Also read the cluster's own list of apiservers
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    pub(crate) discover_endpoints: Option<bool>,
    /// The upstreams are load balancers
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    pub(crate) load_balancer: Option<bool>,
    /// Drain connections back home over this time, such as 10m [default: off]
    #[arg(long, value_name = "DURATION")]
    pub(crate) rebalance: Option<OrOff<Span<1000, 86_400_000>>>,
    /// Log each cut instead of making it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL", hide_possible_values = true)]
    pub(crate) observe_only: Option<bool>,
    /// text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub(crate) log_format: Option<LogFormat>,
    /// Clients past this many wait until one leaves [default: 10000]
    #[arg(long, value_name = "COUNT")]
    pub(crate) max_connections: Option<Count>,
    /// Ask this nameserver in place of those in resolv.conf; repeatable
    #[arg(long, value_name = "IP[:PORT]")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) nameserver: Vec<Nameserver>,
    /// In a container, where the host's /etc is mounted under [default: /]
    #[arg(long, value_name = "DIR")]
    pub(crate) host_root: Option<PathBuf>,
    #[arg(skip)]
    #[serde(skip_serializing)]
    timings: Option<TimingChoices>,
}

/// The bounds are in milliseconds.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct TimingChoices {
    /// Any longer, and the kernel's keepalive timer could cut before a probe has found the backend silent.
    probe_interval: Option<Span<200, 5000>>,
    unreachable_after: Option<Span<500, 5000>>,
    frozen_after: Option<Span<2000, 300_000>>,
    retire_after: Option<Span<1000, 86_400_000>>,
    drain: Option<Span<1000, 3_600_000>>,
}

impl Flags {
    /// The file, with the flags laid over it.
    pub(crate) fn load(&self) -> Result<Choices, Error> {
        let path = self.config.as_deref().unwrap_or(CONFIG_FILE.as_ref());
        let file = match file::read_text(path, file::LARGEST) {
            Ok(text) => Choices::parse(path, &text)?,
            Err(error) if error.kind() == ErrorKind::NotFound && self.config.is_none() => Choices::default(),
            Err(error) => {
                let what = format!("cannot read {}: {error}", path.display());
                return Err(
                    Error::new(what, "name the config with --config, and check who may read it").with_code(BAD_CONFIG)
                );
            }
        };
        let choices = self.choices.clone().over(file);
        if choices.upstream.len().max(choices.listen.len()).max(choices.nameserver.len()) > MAX_BACKENDS {
            let what = format!("a list in the flags or in {} has over {MAX_BACKENDS} entries", path.display());
            return Err(
                Error::new(what, "list only the masters, or give one DNS name for them all").with_code(BAD_CONFIG)
            );
        }
        Ok(choices)
    }
}

impl Choices {
    pub(crate) fn parse(path: &Path, text: &str) -> Result<Choices, Error> {
        let mut choices: Choices = yaml::parse(text).map_err(|yaml::Error { line, message }| {
            let (what, help) = match (message.split_once(", expected one of "), message.rsplit_once("; ")) {
                (Some((unknown, known)), _) => (unknown.replace("field", "key"), format!("the keys here are {known}")),
                (_, Some((what, help))) => (what.into(), help.into()),
                _ => (message.clone(), "write one `key: value` on each line, indented with spaces; `kube-lifeline run --help` lists the keys".into()),
            };
            Error::new(format!("{}:{line}: {what}", path.display()), help).with_code(BAD_CONFIG)
        })?;
        for named in [&mut choices.kubeconfig, &mut choices.state_dir, &mut choices.host_root] {
            *named = named.take().filter(|it| !it.as_os_str().is_empty()).map(|it| path.with_file_name("").join(it));
        }
        Ok(choices)
    }

    pub(crate) fn over(self, under: Choices) -> Choices {
        fn list<T>(over: Vec<T>, under: Vec<T>) -> Vec<T> {
            if over.is_empty() { under } else { over }
        }
        Choices {
            upstream: list(self.upstream, under.upstream),
            listen: list(self.listen, under.listen),
            kubeconfig: self.kubeconfig.or(under.kubeconfig),
            admin: self.admin.or(under.admin),
            state_dir: self.state_dir.or(under.state_dir),
            prefer: self.prefer.or(under.prefer),
            discover_endpoints: self.discover_endpoints.or(under.discover_endpoints),
            load_balancer: self.load_balancer.or(under.load_balancer),
            rebalance: self.rebalance.or(under.rebalance),
            observe_only: self.observe_only.or(under.observe_only),
            log_format: self.log_format.or(under.log_format),
            max_connections: self.max_connections.or(under.max_connections),
            nameserver: list(self.nameserver, under.nameserver),
            host_root: self.host_root.or(under.host_root),
            timings: self.timings.or(under.timings),
        }
    }

    /// The keys that are set, with their values.
    pub(crate) fn entries(&self) -> serde_json::Map<String, serde_json::Value> {
        let Ok(serde_json::Value::Object(mut entries)) = serde_json::to_value(self) else { return Default::default() };
        entries.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()));
        entries
    }

    pub(crate) fn admin(&self) -> Option<SocketAddr> {
        self.admin.as_ref().map_or(Some(ADMIN), |admin| admin.0.as_ref().map(|address| address.0))
    }

    pub(crate) fn listen(&self) -> Vec<SocketAddr> {
        self.listen.iter().map(|address| address.0).collect()
    }

    pub(crate) fn host_root(&self) -> &Path {
        self.host_root.as_deref().unwrap_or("/".as_ref())
    }

    pub(crate) fn resolver(&self, listeners: Vec<SocketAddr>) -> Resolver {
        let nameservers = self.nameserver.iter().map(|nameserver| nameserver.0).collect();
        Resolver { host_root: self.host_root().into(), nameservers, listeners }
    }

    pub(crate) fn options(&self, listeners: Vec<SocketAddr>) -> Options {
        let (chosen, usual) = (self.timings.clone().unwrap_or_default(), Timings::default());
        let timings = Timings {
            probe_interval: chosen.probe_interval.map_or(usual.probe_interval, |span| span.0),
            unreachable_after: chosen.unreachable_after.map_or(usual.unreachable_after, |span| span.0),
            frozen_after: chosen.frozen_after.map_or(usual.frozen_after, |span| span.0),
            retire_after: chosen.retire_after.map_or(usual.retire_after, |span| span.0),
            drain: chosen.drain.map_or(usual.drain, |span| span.0),
        };
        Options {
            upstreams: self.upstream.iter().map(|target| target.0.clone()).collect(),
            policy: Settings {
                upstreams: Vec::new(),
                prefer: self.prefer.as_ref().map(|preference| preference.0),
                discover_endpoints: self.discover_endpoints.unwrap_or(false),
                load_balancer: self.load_balancer.unwrap_or(false),
                rebalance: self.rebalance.clone().and_then(|rebalance| rebalance.0).map(|span| span.0),
                timings,
            },
            kubeconfig: self.kubeconfig.clone(),
            resolver: self.resolver(listeners),
            state_dir: self.state_dir.clone().or_else(|| std::env::var_os("STATE_DIRECTORY").map(PathBuf::from)),
            observe_only: self.observe_only.unwrap_or(false),
            max_connections: self.max_connections.as_ref().map_or(MAX_CONNECTIONS, |count| count.0),
        }
    }
}
