//! Turns an upstream into the addresses that may be dialled. It caches no answer.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use lifeline_policy::{Answer, is_placeholder};

use super::dns;
use super::own::is_own;
use super::resolv_conf::ResolvConf;
use super::upstream::Upstream;
use lifeline_files::{Host, Stamps, file};
use lifeline_problem::Problem;

const HOSTS: &str = "/etc/hosts";
const NSSWITCH: &str = "/etc/nsswitch.conf";
const RESOLV_CONF: &str = "/etc/resolv.conf";
pub const MACHINE_ID: &str = "/etc/machine-id";
/// All that the proxy reads under the host's root.
pub const HOST_FILES: [&str; 4] = [HOSTS, NSSWITCH, RESOLV_CONF, MACHINE_ID];
/// Block lists make for large hosts files.
const LARGEST_HOSTS: u64 = 16 << 20;
/// Stands in for the TTL of an address that did not come from DNS.
const FILE_TTL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct ResolverSettings {
    pub host: Host,
    /// Used in place of those in `resolv.conf`, if there are any.
    pub nameservers: Vec<SocketAddr>,
    /// The proxy's own listeners, which it must never dial.
    pub listeners: Vec<SocketAddr>,
}

/// Each of these blocks.
impl ResolverSettings {
    /// For a process on the host itself, which only asks whether a name leads to one of these.
    pub fn of_listeners(listeners: &[SocketAddr]) -> ResolverSettings {
        ResolverSettings {
            host: Host::default(),
            nameservers: Vec::new(),
            listeners: listeners.to_vec(),
        }
    }

    /// Reads what `resolv.conf` says, and what the hosts file says of `upstreams`.
    pub fn read<'a>(&self, upstreams: impl IntoIterator<Item = &'a Upstream>) -> Resolver {
        let readable = |path| self.host.readable(&self.host.under_root(path));
        let hosts = file::read_text(&readable(HOSTS), LARGEST_HOSTS).unwrap_or_default();
        let entry =
            |upstream: &Upstream| (upstream.host().into(), in_hosts(&hosts, upstream.host()));
        Resolver {
            hosts: upstreams.into_iter().map(entry).collect(),
            dns_first: is_dns_first(&readable(NSSWITCH)),
            resolv_conf: ResolvConf::read(
                self.host.under_root(RESOLV_CONF),
                &self.host,
                &self.nameservers,
            ),
            listeners: self.listeners.clone(),
        }
    }

    pub fn is_the_proxy(&self, upstream: &Upstream) -> bool {
        self.read([upstream]).is_the_proxy(upstream)
    }

    pub fn stamps(&self) -> Stamps {
        let mut stamps = Stamps::on(&self.host);
        for path in [HOSTS, RESOLV_CONF, NSSWITCH] {
            stamps.add(&self.host.under_root(path));
        }
        stamps
    }
}

/// The host's files as they were at one moment. Using it touches no disk.
#[derive(Debug, PartialEq)]
pub struct Resolver {
    hosts: BTreeMap<String, Vec<IpAddr>>,
    /// Whether DNS is asked before the hosts file.
    dns_first: bool,
    resolv_conf: ResolvConf,
    listeners: Vec<SocketAddr>,
}

#[derive(Debug)]
pub struct Lookup {
    pub answer: Option<Answer>,
    /// What went wrong or was left out.
    pub problem: Option<Problem>,
}

impl Resolver {
    pub async fn lookup(&self, upstream: &Upstream) -> Lookup {
        let addresses = self.without_dns(upstream);
        if addresses.is_empty() || (self.dns_first && upstream.ip().is_none()) {
            let answer = dns::lookup(&self.resolv_conf, upstream).await;
            if answer.is_ok() || addresses.is_empty() {
                return self.screen(answer.map_err(Problem::from));
            }
        }
        self.screen(Ok(Answer::whole(addresses, FILE_TTL)))
    }

    /// The listener that `upstream` plainly leads to, as a kubeconfig's server does after
    /// `install`.
    pub fn listener_behind(&self, upstream: &Upstream) -> Option<SocketAddr> {
        let mut addresses = self.without_dns(upstream).into_iter();
        addresses.find(|&address| is_own(address, &self.listeners))
    }

    pub fn is_the_proxy(&self, upstream: &Upstream) -> bool {
        self.listener_behind(upstream).is_some()
    }

    /// The addresses of an upstream that is an address, or is in the hosts file.
    fn without_dns(&self, upstream: &Upstream) -> Vec<SocketAddr> {
        let ips = match upstream.ip() {
            Some(ip) => vec![ip],
            None => self.hosts.get(upstream.host()).cloned().unwrap_or_default(),
        };
        ips.into_iter()
            .map(|ip| SocketAddr::new(ip, upstream.port()))
            .collect()
    }

    /// Leaves out what must never be dialled.
    pub fn screen(&self, result: Result<Answer, Problem>) -> Lookup {
        let mut answer = match result {
            Ok(answer) if !answer.addresses.is_empty() => answer,
            Ok(_) => return self.screen(Err(Problem::bare("the answer is empty"))),
            Err(problem) => {
                return Lookup {
                    answer: None,
                    problem: Some(problem),
                };
            }
        };
        for address in &mut answer.addresses {
            address.set_ip(address.ip().to_canonical());
        }
        answer.addresses.sort();
        answer.addresses.dedup();
        let problem = answer
            .addresses
            .iter()
            .rev()
            .find_map(|&address| self.objection(address));
        answer
            .addresses
            .retain(|&address| self.objection(address).is_none());
        let answer = Some(answer).filter(|answer| !answer.addresses.is_empty());
        Lookup { answer, problem }
    }

    fn objection(&self, address: SocketAddr) -> Option<Problem> {
        let ip = address.ip();
        if is_placeholder(ip) {
            let what = format!("{ip} is kops's placeholder for masters that are not up yet");
            Some(Problem::new(what, "check dns-controller"))
        } else if is_own(address, &self.listeners) {
            let what = format!("{address} is this proxy's own listener");
            Some(Problem::new(what, "name the masters with --upstream"))
        } else if ip.is_unspecified() || ip.is_multicast() {
            Some(Problem::new(
                format!("{ip} is no host's address"),
                "correct the record",
            ))
        } else {
            None
        }
    }
}

fn is_dns_first(nsswitch: &Path) -> bool {
    let text = file::read_text(nsswitch, file::LARGEST).unwrap_or_default();
    let line = text
        .lines()
        .find_map(|line| line.trim().strip_prefix("hosts:"));
    let mut sources = line.unwrap_or_default().split_whitespace();
    sources.find(|source| matches!(*source, "files" | "dns")) == Some("dns")
}

/// hickory's reader keeps every entry, and a block list has hundreds of thousands.
fn in_hosts(hosts: &str, name: &str) -> Vec<IpAddr> {
    let name = name.trim_end_matches('.');
    let address_of = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        words.find(|word| word.trim_end_matches('.').eq_ignore_ascii_case(name))?;
        address.parse().ok()
    };
    hosts.split(['\n', '\r']).filter_map(address_of).collect()
}
