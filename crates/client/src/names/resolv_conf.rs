//! `resolv.conf`, with the defaults and the limits of Go's resolver.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use resolv_conf::ScopedIp;

use lifeline_files::Host;

const PORT: u16 = 53;
const MOST_NAMESERVERS: usize = 3;
const MOST_DOTS: u32 = 15;

#[derive(Debug, PartialEq)]
pub(super) struct ResolvConf {
    /// Set if no nameserver is named, so that those of this host itself are asked.
    pub(super) names_none: Option<PathBuf>,
    pub(super) nameservers: Vec<SocketAddr>,
    pub(super) timeout: Duration,
    pub(super) tcp_only: bool,
    suffixes: Vec<String>,
    /// A name with this many dots is tried as it is before any suffix.
    ndots: usize,
}

impl ResolvConf {
    /// The `given` nameservers, if there are any, replace those of the file. This blocks.
    pub(super) fn read(path: PathBuf, host: &Host, given: &[SocketAddr]) -> ResolvConf {
        let text = host.read_text(&path).unwrap_or_default();
        let (conf, _unknown_options) =
            resolv_conf::Config::parse_with_errors(text.replace('\r', "\n").as_bytes());
        let mut nameservers = given.to_vec();
        if nameservers.is_empty() {
            nameservers.extend(
                conf.nameservers
                    .iter()
                    .take(MOST_NAMESERVERS)
                    .map(address_of),
            );
        }
        let names_none = nameservers.is_empty().then_some(path);
        if names_none.is_some() {
            let own: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
            nameservers.extend(own.map(|ip| SocketAddr::new(ip, PORT)));
        }

        let listed = conf
            .get_last_search_or_domain()
            .map(|suffix| suffix.trim_matches('.'));
        let mut suffixes: Vec<_> = listed
            .filter(|suffix| !suffix.is_empty())
            .map(String::from)
            .collect();
        if suffixes.is_empty() {
            suffixes.extend(own_domain());
        }
        ResolvConf {
            names_none,
            nameservers,
            timeout: Duration::from_secs(conf.timeout.clamp(1, 30).into()),
            tcp_only: conf.use_vc,
            suffixes,
            ndots: conf.ndots.min(MOST_DOTS) as usize,
        }
    }

    /// The absolute names to try, in order.
    pub(super) fn candidates(&self, host: &str) -> Vec<String> {
        if host.ends_with('.') {
            return vec![host.into()];
        }
        let mut names: Vec<_> = self
            .suffixes
            .iter()
            .map(|suffix| format!("{host}.{suffix}."))
            .collect();
        let place = if host.matches('.').count() >= self.ndots {
            0
        } else {
            names.len()
        };
        names.insert(place, format!("{host}."));
        names
    }
}

fn address_of(nameserver: &ScopedIp) -> SocketAddr {
    let ScopedIp::V6(ip, Some(zone)) = nameserver else {
        return SocketAddr::new(nameserver.into(), PORT);
    };
    let by_name =
        || rustix::net::netdevice::name_to_index(UdpSocket::bind("[::]:0").ok()?, zone).ok();
    let interface = by_name().or_else(|| zone.parse().ok());
    SocketAddrV6::new(*ip, PORT, 0, interface.unwrap_or_default()).into()
}

/// What follows the first dot in this host's name.
fn own_domain() -> Option<String> {
    let system = rustix::system::uname();
    let (_, domain) = system.nodename().to_str().ok()?.split_once('.')?;
    Some(domain.trim_matches('.').into()).filter(|domain: &String| !domain.is_empty())
}
