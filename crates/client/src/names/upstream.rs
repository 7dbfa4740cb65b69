//! A configured name or address, with its port.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use lifeline_problem::Problem;

/// The host is in lower case, and an IPv6 address has no brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Upstream {
    host: String,
    port: u16,
}

#[derive(Debug, thiserror::Error)]
pub enum BadUpstream {
    #[error("an upstream takes no user name or query")]
    UserOrQuery,
    #[error("the only scheme is https")]
    Scheme,
    #[error("an upstream takes no path, since TLS passes through")]
    Path,
    #[error("`{0}` is not a port from 1 to 65535")]
    Port(String),
    #[error("`{0}` is neither a DNS name nor an IP address")]
    Host(String),
}

impl From<BadUpstream> for Problem {
    fn from(bad: BadUpstream) -> Problem {
        Problem::new(
            bad,
            "write HOST, HOST:PORT, [IPV6]:PORT or https://HOST:PORT",
        )
    }
}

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
        if server.contains("://") {
            server.parse()
        } else {
            format!("https://{}", server.trim()).parse()
        }
    }
}

impl FromStr for Upstream {
    type Err = BadUpstream;

    fn from_str(text: &str) -> Result<Upstream, BadUpstream> {
        let text = text.trim().to_ascii_lowercase();
        // Checked first, so that no other message quotes a password.
        if text.contains(['@', '?']) {
            return Err(BadUpstream::UserOrQuery);
        }
        let (authority, default_port) = match text.split_once("://") {
            Some(("https", rest)) => (rest.trim_end_matches('/'), 443),
            Some(_) => return Err(BadUpstream::Scheme),
            None => (text.as_str(), 6443),
        };
        if authority.contains('/') {
            return Err(BadUpstream::Path);
        }
        let (host, port) = match split_port(authority) {
            Some((host, port)) => match port.parse() {
                Ok(number @ 1..) => (host, number),
                _ => return Err(BadUpstream::Port(port.into())),
            },
            None => (authority, default_port),
        };

        let unbracketed = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'));
        let host = match unbracketed.unwrap_or(host).parse::<IpAddr>() {
            Ok(ip) => ip.to_canonical().to_string(),
            Err(_) if is_dns_name(host) => host.into(),
            Err(_) => return Err(BadUpstream::Host(host.into())),
        };
        Ok(Upstream { host, port })
    }
}

/// The last colon starts a port unless it belongs to an IPv6 address.
fn split_port(authority: &str) -> Option<(&str, &str)> {
    let (host, port) = authority.rsplit_once(':')?;
    let inside_brackets = port.ends_with(']');
    let in_bare_address = host.contains(':') && !host.ends_with(']');
    (!inside_brackets && !in_bare_address).then_some((host, port))
}

fn is_dns_name(host: &str) -> bool {
    let name = host.strip_suffix('.').unwrap_or(host);
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_allowed);
    let mistyped_address = name
        .bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b'.');
    name.len() <= 253 && !mistyped_address && name.split('.').all(is_label)
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Upstream { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}
