//! The settings: each is a flag and a key of the same name, and the flag wins.

mod values;

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use lifeline_client::names::{ResolverSettings, Upstream};
use lifeline_client::{Credentials, Kubeconfig, KubeconfigError};
use lifeline_files::yaml::{self, YamlFault};
use lifeline_files::{Host, MIRROR_VARIABLE};
use lifeline_policy::{MAX_BACKENDS, Settings, Switch, Timings};
use lifeline_problem::Problem;
use lifeline_proxy::Options;
use lifeline_terminal::exit::{Code, Error};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::values::{Address, Choice, LogFormat, Preference, Target};
use self::values::{Count, Nameserver, OrOff, Span, one_or_many};

pub(crate) const CONFIG_FILE: &str = "/etc/kube-lifeline/config.yaml";
const ADMIN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7446);
/// A pod is told the name of its Node by this.
const NODE_VARIABLE: &str = "KUBE_LIFELINE_NODE";
const MAX_CONNECTIONS: usize = 10_000;

#[derive(Args, Clone, Default)]
pub(crate) struct Flags {
    #[command(flatten)]
    pub(crate) given: Config,
    /// A YAML file with the same settings, and timings [default: /etc/kube-lifeline/config.yaml, if
    /// present]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}

#[derive(Args, Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Config {
    /// A name, an address or an https:// URL of the masters; repeatable [default: the kubeconfig's
    /// server]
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
    /// The first choice of backend: an IP address, local for this host's apiserver, or nearest
    #[arg(long, value_name = "IP")]
    pub(crate) prefer: Option<Preference>,
    /// Also read the cluster's own list of apiservers [default: true, unless there is an upstream]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) discover_endpoints: Option<bool>,
    /// Also free pods, and all else on the node that dials the masters; implies
    /// --discover-endpoints. With auto, it is no fault where that cannot work
    #[arg(long, value_name = "true|false|auto")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) fence: Option<Choice>,
    /// Stay healthy though some clients are not protected
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) allow_bypass: Option<bool>,
    /// The upstreams are load balancers [default: the cluster's own list tells]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) load_balancer: Option<bool>,
    /// Drain connections back home over this time, such as 10m [default: off]
    #[arg(long, value_name = "DURATION")]
    pub(crate) rebalance: Option<OrOff<Span<1000, 86_400_000>>>,
    /// Log each cut instead of making it
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) observe_only: Option<bool>,
    /// Write an Event on the Node when clients have been moved [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) events: Option<bool>,
    /// On SIGTERM, stop listening and drain connections within this time, such as 20s [default: 0]
    #[arg(long, value_name = "DURATION")]
    pub(crate) shutdown_delay: Option<Span<0, 3_600_000>>,
    /// text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub(crate) log_format: Option<LogFormat>,
    /// Past this many, whoever holds the most waits or gives way [default: 10000]
    #[arg(long, value_name = "COUNT")]
    pub(crate) max_connections: Option<Count>,
    /// Ask this nameserver in place of those in resolv.conf; repeatable
    #[arg(long, value_name = "IP[:PORT]")]
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) nameserver: Vec<Nameserver>,
    /// In a container, where the host's /etc is mounted under [default: /]
    #[arg(long, value_name = "DIR")]
    pub(crate) host_root: Option<PathBuf>,
    /// It comes from the environment alone.
    #[arg(skip = std::env::var_os(MIRROR_VARIABLE).map(PathBuf::from))]
    #[serde(skip)]
    mirror: Option<PathBuf>,
    #[arg(skip)]
    #[serde(skip_serializing)]
    timings: Option<TimingConfig>,
}

/// The bounds are in milliseconds.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct TimingConfig {
    /// Any longer, and the kernel's keepalive timer could cut before a probe has found the backend
    /// silent.
    probe_interval: Option<Span<200, 5000>>,
    unreachable_after: Option<Span<500, 5000>>,
    frozen_after: Option<Span<2000, 300_000>>,
    fence_after: Option<Span<0, 300_000>>,
    retire_after: Option<Span<1000, 86_400_000>>,
    drain: Option<Span<1000, 3_600_000>>,
}

impl Flags {
    pub(crate) fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(CONFIG_FILE.as_ref())
    }

    /// The file, with the flags laid over it. This blocks.
    pub(crate) fn load(&self) -> Result<Config, Error> {
        self.over_text(&self.read()?)
    }

    /// The file's text, which is empty if the usual file is not there. This blocks.
    pub(crate) fn read(&self) -> Result<String, Error> {
        match self.given.host().read_text(self.path()) {
            Ok(text) => Ok(text),
            Err(error) if error.kind() == ErrorKind::NotFound && self.config.is_none() => {
                Ok(String::new())
            }
            Err(error) => {
                let what = format!("cannot read {}: {error}", self.path().display());
                let help = "name the config with --config, and check who may read it";
                Err(bad_config(Problem::new(what, help)))
            }
        }
    }

    pub(crate) fn over_text(&self, text: &str) -> Result<Config, Error> {
        let path = self.path();
        let config = self.given.clone().over(Config::parse(path, text)?);
        let lengths = [
            config.upstream.len(),
            config.listen.len(),
            config.nameserver.len(),
        ];
        if lengths.into_iter().any(|length| length > MAX_BACKENDS) {
            let path = path.display();
            let what = format!("a list in the flags or in {path} has over {MAX_BACKENDS} entries");
            let help = "list only the masters, or give one DNS name for them all";
            return Err(bad_config(Problem::new(what, help)));
        }
        Ok(config)
    }
}

fn bad_config(problem: Problem) -> Error {
    Error {
        problem,
        code: Code::BadConfig,
    }
}

fn explain(fault: YamlFault) -> Problem {
    let general = "write one `key: value` on each line, indented with spaces; \
                   `kube-lifeline run --help` lists the keys";
    match fault {
        YamlFault::UnknownKey { key, known } => Problem::new(
            format!("unknown key `{key}`"),
            format!("the keys here are `{}`", known.join("`, `")),
        ),
        // serde can carry a value's `Problem` only in its one-line form.
        YamlFault::Refused(line) => Problem::from(line),
        YamlFault::WrongType { found, wanted } => {
            Problem::new(format!("invalid type: {found}, expected {wanted}"), general)
        }
        YamlFault::Malformed(what) => Problem::new(what, general),
    }
}

impl Config {
    pub(crate) fn parse(path: &Path, text: &str) -> Result<Config, Error> {
        let mut config: Config = yaml::parse(text).map_err(|error| {
            let place = format!("{}:{}", path.display(), error.line);
            bad_config(explain(error.fault).about(place))
        })?;
        // A relative path starts from the config's own folder.
        let folder = path.with_file_name("");
        for setting in [
            &mut config.kubeconfig,
            &mut config.state_dir,
            &mut config.host_root,
        ] {
            let named = setting.take().filter(|named| !named.as_os_str().is_empty());
            *setting = named.map(|named| folder.join(named));
        }
        Ok(config)
    }

    pub(crate) fn over(self, under: Config) -> Config {
        fn list<T>(over: Vec<T>, under: Vec<T>) -> Vec<T> {
            if over.is_empty() { under } else { over }
        }
        Config {
            upstream: list(self.upstream, under.upstream),
            listen: list(self.listen, under.listen),
            kubeconfig: self.kubeconfig.or(under.kubeconfig),
            admin: self.admin.or(under.admin),
            state_dir: self.state_dir.or(under.state_dir),
            prefer: self.prefer.or(under.prefer),
            discover_endpoints: self.discover_endpoints.or(under.discover_endpoints),
            fence: self.fence.or(under.fence),
            allow_bypass: self.allow_bypass.or(under.allow_bypass),
            load_balancer: self.load_balancer.or(under.load_balancer),
            rebalance: self.rebalance.or(under.rebalance),
            observe_only: self.observe_only.or(under.observe_only),
            events: self.events.or(under.events),
            shutdown_delay: self.shutdown_delay.or(under.shutdown_delay),
            log_format: self.log_format.or(under.log_format),
            max_connections: self.max_connections.or(under.max_connections),
            nameserver: list(self.nameserver, under.nameserver),
            host_root: self.host_root.or(under.host_root),
            mirror: self.mirror.or(under.mirror),
            timings: self.timings.or(under.timings),
        }
    }

    /// The keys that are set, with their values.
    pub(crate) fn entries(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut entries)) = serde_json::to_value(self) else {
            return Map::new();
        };
        entries.retain(|_, value| !value.is_null() && *value != Value::Array(Vec::new()));
        entries
    }

    pub(crate) fn admin(&self) -> Option<SocketAddr> {
        match self.admin {
            None => Some(ADMIN),
            Some(OrOff::Off) => None,
            Some(OrOff::On(Address(address))) => Some(address),
        }
    }

    pub(crate) fn listen(&self) -> Vec<SocketAddr> {
        self.listen.iter().map(|address| address.0).collect()
    }

    pub(crate) fn upstreams(&self) -> Vec<Upstream> {
        self.upstream
            .iter()
            .map(|target| target.0.clone())
            .collect()
    }

    pub(crate) fn shutdown_delay(&self) -> Duration {
        self.shutdown_delay.map(Duration::from).unwrap_or_default()
    }

    pub(crate) fn fence(&self) -> bool {
        self.fence_switch() != Switch::Off
    }

    pub(crate) fn fence_switch(&self) -> Switch {
        self.fence.map(|choice| choice.0).unwrap_or_default()
    }

    /// The fence must know the apiservers that the Service leads to. Without an upstream, only the
    /// list shows whether the kubeconfig's server is a load balancer or a single master.
    pub(crate) fn discovers_endpoints(&self) -> bool {
        self.discover_endpoints.unwrap_or(self.upstream.is_empty()) || self.fence()
    }

    /// A proxy that only observes has promised to protect nobody.
    pub(crate) fn allows_bypass(&self) -> bool {
        self.allow_bypass == Some(true) || self.observe_only == Some(true)
    }

    /// This blocks.
    pub(crate) fn probe_credentials(&self) -> Option<Arc<Credentials>> {
        Some(Credentials::for_probes(&self.load_kubeconfig().ok()?))
    }

    pub(crate) fn state_folder(&self) -> Option<PathBuf> {
        let from_systemd = || std::env::var_os("STATE_DIRECTORY").map(PathBuf::from);
        self.state_dir.clone().or_else(from_systemd)
    }

    pub(crate) fn host(&self) -> Host {
        Host {
            root: self.host_root.clone().unwrap_or(Host::default().root),
            mirror: self.mirror.clone(),
        }
    }

    /// This blocks.
    pub(crate) fn load_kubeconfig(&self) -> Result<Kubeconfig, KubeconfigError> {
        Kubeconfig::load(self.kubeconfig.as_deref(), &self.host())
    }

    pub(crate) fn resolver(&self, listeners: Vec<SocketAddr>) -> ResolverSettings {
        ResolverSettings {
            host: self.host(),
            nameservers: self.nameserver.iter().map(|server| server.0).collect(),
            listeners,
        }
    }

    /// `own` has the addresses of `listen`, and those that the proxy has given up for now.
    pub(crate) fn options(&self, listen: Vec<SocketAddr>, own: Vec<SocketAddr>) -> Options {
        let policy = Settings {
            upstreams: Vec::new(),
            prefer: self.prefer.map(|preference| preference.0),
            discover_endpoints: self.discovers_endpoints(),
            service: None,
            fence: self.fence_switch(),
            load_balancer: self.load_balancer,
            rebalance: match self.rebalance {
                Some(OrOff::On(span)) => Some(span.0),
                Some(OrOff::Off) | None => None,
            },
            timings: self.timings.unwrap_or_default().over(Timings::default()),
        };
        Options {
            upstreams: self.upstreams(),
            policy,
            needs_endpoints: self.discover_endpoints == Some(true)
                || self.fence_switch() == Switch::On,
            announces: self.events.unwrap_or(true),
            node: std::env::var(NODE_VARIABLE).ok(),
            kubeconfig: self.kubeconfig.clone(),
            listen,
            resolver: self.resolver(own),
            state_dir: self.state_folder(),
            observe_only: self.observe_only.unwrap_or_default(),
            max_connections: self
                .max_connections
                .map_or(MAX_CONNECTIONS, |count| count.0),
        }
    }
}

impl TimingConfig {
    fn over(self, usual: Timings) -> Timings {
        Timings {
            probe_interval: self.probe_interval.map(Duration::from),
            unreachable_after: self
                .unreachable_after
                .map_or(usual.unreachable_after, Duration::from),
            frozen_after: self.frozen_after.map(Duration::from),
            fence_after: self.fence_after.map_or(usual.fence_after, Duration::from),
            retire_after: self.retire_after.map_or(usual.retire_after, Duration::from),
            drain: self.drain.map_or(usual.drain, Duration::from),
        }
    }
}
