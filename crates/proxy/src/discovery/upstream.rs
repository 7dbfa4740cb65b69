//! A configured name or address, with its port.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::input::plain;

/// The host is in lower case, and an IPv6 address has no brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Upstream {
    host: String,
    port: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; write HOST, HOST:PORT, [IPV6]:PORT or https://HOST:PORT")]
pub struct BadUpstream(String);

impl Upstream {
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// A kubeconfig's server, where no scheme means https.
    pub(crate) fn from_server(server: &str) -> Result<Upstream, BadUpstream> {
        if server.contains("://") { server.parse() } else { format!("https://{}", server.trim()).parse() }
    }
}

impl FromStr for Upstream {
    type Err = BadUpstream;

    fn from_str(text: &str) -> Result<Upstream, BadUpstream> {
        let text = text.trim().to_ascii_lowercase();
        let bad = |problem: &str| BadUpstream(plain(problem));
        // Checked first, so that no other message quotes a password.
        if text.contains(['@', '?']) {
            return Err(bad("an upstream takes no user name or query"));
        }
        let (authority, default_port) = match text.split_once("://") {
            Some(("https", rest)) => (rest.trim_end_matches('/'), 443),
            Some(_) => return Err(bad("the only scheme is https")),
            None => (text.as_str(), 6443),
        };
        if authority.contains('/') {
            return Err(bad("an upstream takes no path, since TLS passes through"));
        }
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') && (host.ends_with(']') || !host.contains(':')) => {
                let number = port.parse().ok().filter(|&port| port > 0);
                (host, number.ok_or_else(|| bad(&format!("`{port}` is not a port from 1 to 65535")))?)
            }
            _ => (authority, default_port),
        };
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Ok(Upstream { host: ip.to_canonical().to_string(), port });
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len()) && label.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        let name = host.strip_suffix('.').unwrap_or(host);
        let mistyped_address = name.bytes().all(|it| it.is_ascii_digit() || it == b'.');
        if name.len() > 253 || mistyped_address || !name.split('.').all(is_label) {
            return Err(bad(&format!("`{host}` is neither a DNS name nor an IP address")));
        }
        Ok(Upstream { host: host.into(), port })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Upstream { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
