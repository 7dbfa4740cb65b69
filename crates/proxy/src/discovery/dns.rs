//! One DNS lookup, through the nameservers and search list that `resolv.conf` has at that moment.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::rr::RecordType;
use lifeline_policy::Answer;
use tokio::time::timeout;

use super::Upstream;
use crate::input::{file, plain};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Some resolvers drop AAAA queries. That must not hold up the A records.
const WAIT_FOR_OTHER_FAMILY: Duration = Duration::from_millis(300);
/// glibc's limits.
const MOST_NAMESERVERS: usize = 3;
const MOST_SUFFIXES: usize = 6;

/// Records with their TTLs; none, if the nameserver says that there are none.
type Records = Result<Vec<(IpAddr, u32)>, String>;

pub(super) async fn lookup(upstream: &Upstream, resolv_conf: &Path, given: &[SocketAddr]) -> Result<Answer, String> {
    let text = file::read_text(resolv_conf, file::LARGEST).unwrap_or_default().replace('\r', "\n");
    let (conf, _unknown_options) = resolv_conf::Config::parse_with_errors(text.as_bytes());
    let listed = conf.nameservers.iter().take(MOST_NAMESERVERS).map(|ip| SocketAddr::new(ip.into(), 53));
    let nameservers = if given.is_empty() { listed.collect() } else { given.to_vec() };
    if nameservers.is_empty() {
        return Err(plain(&format!(
            "{} names no nameserver; add one, or put the name in /etc/hosts",
            resolv_conf.display()
        )));
    }
    let resolver = resolver(&nameservers).map_err(|error| error.to_string())?;

    for name in candidates(upstream.host(), &conf) {
        let [v4, v6] = both_families(&resolver, &name).await;
        let records: Vec<_> = v4.iter().chain(&v6).flatten().collect();
        if let Some(ttl) = records.iter().map(|(_, ttl)| *ttl).min() {
            return Ok(Answer {
                addresses: records.iter().map(|(ip, _)| SocketAddr::new(*ip, upstream.port())).collect(),
                ttl: Duration::from_secs(ttl.into()),
                covers_v4: v4.is_ok(),
                covers_v6: v6.is_ok(),
            });
        }
        // Only a clear "no" moves on to the next suffix, which might name another cluster.
        if let Err(error) = v4.and(v6) {
            let asked: Vec<_> = nameservers.iter().map(|it| it.ip().to_string()).collect();
            return Err(plain(&format!("DNS fails: {error}; check the nameserver {}", asked.join(", "))));
        }
    }
    Err("DNS has no address for the name; check its spelling and its records".into())
}

fn resolver(nameservers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let configure = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        // With split DNS, the nameserver that does not know the name is often the quicker one.
        server.trust_negative_responses = nameservers.len() == 1;
        server
    };
    let config = ResolverConfig::from_name_servers(nameservers.iter().map(configure).collect());
    let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    (options.timeout, options.attempts, options.cache_size) = (TIMEOUT, 0, 0);
    (options.use_hosts_file, options.num_concurrent_reqs) = (ResolveHosts::Never, MOST_NAMESERVERS);
    builder.build()
}

/// The absolute names to try, in glibc's order.
fn candidates(host: &str, conf: &resolv_conf::Config) -> Vec<String> {
    if host.ends_with('.') {
        return vec![host.into()];
    }
    let suffixes = conf.get_last_search_or_domain().map(|suffix| suffix.trim_matches('.')).filter(|it| !it.is_empty());
    let mut names: Vec<_> = suffixes.take(MOST_SUFFIXES).map(|suffix| format!("{host}.{suffix}.")).collect();
    let as_it_is = if host.matches('.').count() >= conf.ndots as usize { 0 } else { names.len() };
    names.insert(as_it_is, format!("{host}."));
    names
}

/// Asks for A and AAAA apart, so that the failure of one is not taken for its addresses leaving.
async fn both_families(resolver: &TokioResolver, name: &str) -> [Records; 2] {
    let (v4, v6) = (pin!(query(resolver, name, RecordType::A)), pin!(query(resolver, name, RecordType::AAAA)));
    let (first, other, v4_first) = match select(v4, v6).await {
        Either::Left((v4, v6)) => (v4, v6, true),
        Either::Right((v6, v4)) => (v6, v4, false),
    };
    let patience =
        if v4_first && first.as_ref().is_ok_and(|it| !it.is_empty()) { WAIT_FOR_OTHER_FAMILY } else { TIMEOUT * 2 };
    let second = timeout(patience, other).await.unwrap_or_else(|_| Err("no answer".into()));
    if v4_first { [first, second] } else { [second, first] }
}

async fn query(resolver: &TokioResolver, name: &str, kind: RecordType) -> Records {
    match timeout(TIMEOUT * 2, resolver.lookup(name, kind)).await.unwrap_or(Err(NetError::Timeout)) {
        Ok(lookup) if lookup.message().metadata.truncation => Err("the answer is truncated".into()),
        Ok(lookup) => {
            Ok(lookup.answers().iter().filter_map(|record| Some((record.data.ip_addr()?, record.ttl))).collect())
        }
        Err(error) if error.is_no_records_found() => Ok(Vec::new()),
        Err(NetError::Timeout | NetError::NoConnections) => Err("no answer".into()),
        Err(NetError::Dns(DnsError::ResponseCode(code))) => Err(code.to_string()),
        Err(error) => Err(error.to_string()),
    }
}
