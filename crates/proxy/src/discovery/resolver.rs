//! Turns an upstream into the addresses that may be dialled. It keeps nothing between lookups, so nothing goes stale.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use lifeline_policy::{Answer, is_placeholder};

use super::{Upstream, dns, is_own};
use crate::input::file::{self, Stamps};

const HOSTS: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Block lists make for large hosts files.
const LARGEST_HOSTS: u64 = 16 << 20;
/// Stands in for the TTL of an address that did not come from DNS.
const FILE_TTL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct Resolver {
    /// Where the host's `/etc` is to be found.
    pub host_root: PathBuf,
    /// Used in place of those in `resolv.conf`, if there are any.
    pub nameservers: Vec<SocketAddr>,
    /// The proxy's own listeners, which it must never dial.
    pub listeners: Vec<SocketAddr>,
}

#[derive(Debug)]
pub struct Lookup {
    pub answer: Option<Answer>,
    /// What went wrong or was left out, with the remedy.
    pub problem: Option<String>,
}

impl Resolver {
    pub async fn lookup(&self, upstream: &Upstream) -> Lookup {
        match self.without_dns(upstream) {
            Some(addresses) => self.screen(Ok(Answer::whole(addresses, FILE_TTL))),
            None => {
                self.screen(dns::lookup(upstream, &file::under(&self.host_root, RESOLV_CONF), &self.nameservers).await)
            }
        }
    }

    /// Whether `upstream` is plainly this proxy, as a kubeconfig's server is once the kubelet has been moved.
    pub fn is_the_proxy(&self, upstream: &Upstream) -> bool {
        self.without_dns(upstream).is_some_and(|addresses| addresses.iter().any(|&it| is_own(it, &self.listeners)))
    }

    /// The addresses of an upstream that is an address, or is in the hosts file.
    pub fn without_dns(&self, upstream: &Upstream) -> Option<Vec<SocketAddr>> {
        let ips = upstream.ip().map(|ip| vec![ip]).unwrap_or_else(|| {
            let hosts = file::read_text(&file::under(&self.host_root, HOSTS), LARGEST_HOSTS).unwrap_or_default();
            in_hosts(&hosts, upstream.host())
        });
        (!ips.is_empty()).then(|| ips.into_iter().map(|ip| SocketAddr::new(ip, upstream.port())).collect())
    }

    /// Leaves out what must never be dialled.
    pub(crate) fn screen(&self, result: Result<Answer, String>) -> Lookup {
        let mut answer = match result {
            Ok(answer) => answer,
            Err(problem) => return Lookup { answer: None, problem: Some(problem) },
        };
        let mut problem = answer.addresses.is_empty().then(|| "the answer is empty".to_string());
        answer.addresses.iter_mut().for_each(|address| address.set_ip(address.ip().to_canonical()));
        answer.addresses.sort();
        answer.addresses.dedup();
        answer.addresses.retain(|&address| {
            let ip = address.ip();
            problem = Some(if is_placeholder(ip) {
                format!("{ip} is kops's placeholder for masters that are not up yet; check dns-controller")
            } else if is_own(address, &self.listeners) {
                format!("{address} is this proxy's own listener; name the masters with --upstream")
            } else if ip.is_unspecified() || ip.is_multicast() {
                format!("{ip} is no host's address; correct the record")
            } else {
                return true;
            });
            false
        });
        Lookup { answer: Some(answer).filter(|answer| !answer.addresses.is_empty()), problem }
    }

    pub(crate) fn stamps(&self) -> Stamps {
        let mut stamps = Stamps::default();
        [HOSTS, RESOLV_CONF].iter().for_each(|path| stamps.add(&file::under(&self.host_root, path)));
        stamps
    }
}

fn in_hosts(hosts: &str, name: &str) -> Vec<IpAddr> {
    let is_name = |word: &str| word.trim_end_matches('.').eq_ignore_ascii_case(name.trim_end_matches('.'));
    let address_of = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next().filter(|_| words.any(is_name))?.parse().ok()
    };
    hosts.split(['\n', '\r']).filter_map(address_of).collect()
}
