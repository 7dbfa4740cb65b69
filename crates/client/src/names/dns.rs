//! One DNS lookup, through the nameservers and the search list, in the order that Go tries them.
//!
//! hickory-resolver by itself reads `resolv.conf` only once, caches negative answers, races the
//! nameservers, and reports success when one family fails. So each lookup builds a resolver for one
//! nameserver, and asks for A and AAAA apart.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesOrdered;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::proto::rr::{Name, RecordType};
use lifeline_policy::Answer;
use tokio::time::timeout;

use super::resolv_conf::ResolvConf;
use super::upstream::Upstream;
use lifeline_problem::Problem;

/// Some resolvers drop AAAA queries. That must not hold up the A records.
const WAIT_FOR_OTHER_FAMILY: Duration = Duration::from_millis(300);

/// Addresses with their TTLs; none, if the nameserver says that there are none.
type Records = Result<Vec<(IpAddr, u32)>, QueryError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum QueryError {
    #[error("no answer")]
    NoAnswer,
    #[error("the answer is truncated")]
    Truncated,
    #[error("{0}")]
    Code(ResponseCode),
    #[error(transparent)]
    Other(NetError),
}

#[derive(Debug)]
pub(super) enum LookupError {
    NoNameserver {
        resolv_conf: PathBuf,
    },
    Failed {
        error: QueryError,
        asked: Vec<SocketAddr>,
    },
    NoSuchName,
}

impl From<LookupError> for Problem {
    fn from(error: LookupError) -> Problem {
        match error {
            LookupError::NoNameserver { resolv_conf } => Problem::new(
                format!("{} names no nameserver", resolv_conf.display()),
                "add one, or put the name in /etc/hosts",
            ),
            LookupError::Failed { error, asked } => {
                let asked: Vec<_> = asked.iter().map(|server| server.ip().to_string()).collect();
                Problem::new(
                    format!("DNS fails: {error}"),
                    format!("check the nameserver {}", asked.join(", ")),
                )
            }
            LookupError::NoSuchName => Problem::new(
                "DNS has no address for the name",
                "check its spelling and its records",
            ),
        }
    }
}

pub(super) async fn lookup(conf: &ResolvConf, upstream: &Upstream) -> Result<Answer, LookupError> {
    let mut result = search(conf, &conf.nameservers, upstream).await;
    // Go would stop here. But with split DNS, only a later nameserver knows the name.
    for skipped in 1..conf.nameservers.len() {
        if matches!(result, Ok(None))
            && let Ok(Some(answer)) = search(conf, &conf.nameservers[skipped..], upstream).await
        {
            result = Ok(Some(answer));
        }
    }
    match (result, conf.names_none.clone()) {
        (Ok(Some(answer)), _) => Ok(answer),
        (Ok(None), _) => Err(LookupError::NoSuchName),
        (Err(_), Some(resolv_conf)) => Err(LookupError::NoNameserver { resolv_conf }),
        (Err(error), None) => Err(LookupError::Failed {
            error,
            asked: conf.nameservers.clone(),
        }),
    }
}

/// The first name of the search list that has an address. An error is given only if none has.
async fn search(
    conf: &ResolvConf,
    nameservers: &[SocketAddr],
    upstream: &Upstream,
) -> Result<Option<Answer>, QueryError> {
    let mut first_error = None;
    // Unlike hickory's usual parser, this one takes underscores.
    let names = conf
        .candidates(upstream.host())
        .into_iter()
        .filter_map(|name| Name::from_ascii(name).ok());
    for name in names {
        let (v4, v6) = both_families(|kind| ask_in_order(conf, nameservers, &name, kind)).await;
        let records: Vec<_> = v4.iter().chain(&v6).flatten().collect();
        if let Some(ttl) = records.iter().map(|(_, ttl)| *ttl).min() {
            return Ok(Some(Answer {
                addresses: records
                    .iter()
                    .map(|(ip, _)| SocketAddr::new(*ip, upstream.port()))
                    .collect(),
                ttl: Duration::from_secs(ttl.into()),
                covers_v4: v4.is_ok(),
                covers_v6: v6.is_ok(),
            }));
        }
        first_error = first_error.or(v4.and(v6).err());
    }
    first_error.map_or(Ok(None), Err)
}

/// Asks for A and AAAA apart, so that the failure of one is not taken for its addresses leaving.
async fn both_families<F: Future<Output = Records>>(
    ask: impl Fn(RecordType) -> F,
) -> (Records, Records) {
    let v4 = pin!(ask(RecordType::A));
    let v6 = pin!(ask(RecordType::AAAA));
    match select(v4, v6).await {
        Either::Left((Ok(v4), v6)) if !v4.is_empty() => {
            let v6 = timeout(WAIT_FOR_OTHER_FAMILY, v6).await;
            (Ok(v4), v6.unwrap_or(Err(QueryError::NoAnswer)))
        }
        Either::Left((v4, v6)) => (v4, v6.await),
        Either::Right((v6, v4)) => (v4.await, v6),
    }
}

/// The answer of the first nameserver in the list that gives one. All are asked at once, so that
/// the waits for those that are silent overlap.
async fn ask_in_order(
    conf: &ResolvConf,
    nameservers: &[SocketAddr],
    name: &Name,
    kind: RecordType,
) -> Records {
    let queries = nameservers
        .iter()
        .map(|&nameserver| ask(conf, nameserver, name, kind));
    let mut answers: FuturesOrdered<_> = queries.collect();
    let mut first_error = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(records) => return Ok(records),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or(QueryError::NoAnswer))
}

async fn ask(conf: &ResolvConf, nameserver: SocketAddr, name: &Name, kind: RecordType) -> Records {
    let resolver = resolver_for(conf, nameserver).map_err(QueryError::Other)?;
    // A truncated answer is asked for again over TCP.
    let result = timeout(conf.timeout * 2, resolver.lookup(name.clone(), kind)).await;
    match result.unwrap_or(Err(NetError::Timeout)) {
        Ok(lookup) if lookup.message().metadata.truncation => Err(QueryError::Truncated),
        Ok(lookup) => {
            let records = lookup.answers().iter();
            Ok(records
                .filter_map(|record| Some((record.data.ip_addr()?, record.ttl)))
                .collect())
        }
        Err(error) if error.is_no_records_found() => Ok(Vec::new()),
        Err(NetError::Timeout | NetError::NoConnections) => Err(QueryError::NoAnswer),
        Err(NetError::Dns(DnsError::ResponseCode(code))) => Err(QueryError::Code(code)),
        Err(error) => Err(QueryError::Other(error)),
    }
}

fn resolver_for(conf: &ResolvConf, nameserver: SocketAddr) -> Result<TokioResolver, NetError> {
    let ip = nameserver.ip();
    let mut server = if conf.tcp_only {
        NameServerConfig::tcp(ip)
    } else {
        NameServerConfig::udp_and_tcp(ip)
    };
    for connection in &mut server.connections {
        connection.port = nameserver.port();
        connection.bind_addr = source_in_zone(nameserver);
    }
    let config = ResolverConfig::from_name_servers(vec![server]);
    let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    options.timeout = conf.timeout;
    options.attempts = 0;
    options.cache_size = 0;
    options.use_hosts_file = ResolveHosts::Never;
    builder.build()
}

/// hickory knows no zones. Binding to this host's own address in one picks its link all the same.
fn source_in_zone(nameserver: SocketAddr) -> Option<SocketAddr> {
    if !matches!(nameserver, SocketAddr::V6(address) if address.scope_id() != 0) {
        return None;
    }
    let socket = UdpSocket::bind("[::]:0").ok()?;
    socket.connect(nameserver).ok()?;
    // With the port that the kernel chose, since hickory drops the zone when it picks one itself.
    socket.local_addr().ok()
}
