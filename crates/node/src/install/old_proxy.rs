//! The nginx or HAProxy that Kubespray runs on a worker: a static pod that the kubelet dials on
//! loopback.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use lifeline_client::names::{ResolverSettings, Upstream};
use lifeline_files::{Host, file, yaml};
use lifeline_problem::Problem;
use serde_json::Value;

use crate::apiserver;

/// The name of the manifest up to its first dot, and that of the config.
const KINDS: [(&str, &str); 2] = [("nginx-proxy", "nginx.conf"), ("haproxy", "haproxy.cfg")];

#[derive(Clone)]
pub struct OldProxy {
    pub manifest: PathBuf,
    /// Those on the port that the kubelet dials. There is at least one.
    pub listeners: Vec<SocketAddr>,
    pub masters: Vec<Upstream>,
}

impl OldProxy {
    /// The one that `server`, the kubelet's, leads to.
    pub fn find(server: &Upstream, host: &Host) -> Result<Option<OldProxy>, Problem> {
        let is_dialled =
            |old: &OldProxy| ResolverSettings::of_listeners(&old.listeners).is_the_proxy(server);
        let all = apiserver::manifests(host).into_iter();
        let all = all.filter_map(|manifest| {
            OldProxy::described(&manifest, &read(&manifest)?, server.port())
        });
        match &Vec::from_iter(all.filter(is_dialled))[..] {
            [one, other, ..] => Err(Problem::new(
                format!(
                    "both {} and {} describe a proxy on {server}",
                    one.manifest.display(),
                    other.manifest.display()
                ),
                "move the one that is not in use out of that folder, since the kubelet would run it",
            )),
            found => Ok(found.first().cloned()),
        }
    }

    /// `text` is the manifest's.
    pub(super) fn described(manifest: &Path, text: &str, port: u16) -> Option<OldProxy> {
        let stem = manifest.file_name()?.to_str()?.split('.').next()?;
        let (_, config) = KINDS.into_iter().find(|(name, _)| *name == stem)?;
        let pod: Value = yaml::parse_as_kubernetes(text).ok()?;
        let volumes = pod["spec"]["volumes"].as_array()?.iter();
        let mut mounted = volumes.filter_map(|volume| volume["hostPath"]["path"].as_str());
        let text = mounted.find_map(|path| match Path::new(path) {
            file if file.ends_with(config) => read(file),
            folder => read(&folder.join(config)),
        })?;
        let (mut listeners, masters) = addresses_in(&text);
        listeners.retain(|listener| listener.port() == port && listener.ip().is_loopback());
        Some(OldProxy {
            manifest: manifest.into(),
            listeners,
            masters,
        })
    }
}

fn read(path: &Path) -> Option<String> {
    file::read_text(path, file::LARGEST).ok()
}

/// Where either program listens, and its servers. Both give each in one statement.
fn addresses_in(config: &str) -> (Vec<SocketAddr>, Vec<Upstream>) {
    let lines = config.split(['\n', '\r']);
    let uncommented = lines.filter_map(|line| line.split('#').next());
    let (mut listeners, mut servers) = (Vec::new(), Vec::new());
    for statement in uncommented.flat_map(|line| line.split([';', '{', '}'])) {
        let mut words = statement.split_whitespace();
        let keyword = words.next();
        let Some(address) = words.find_map(with_port) else {
            continue;
        };
        match (keyword, address.ip()) {
            (Some("listen" | "bind"), Some(ip)) => listeners.push((ip, address.port()).into()),
            (Some("server"), _) if !servers.contains(&address) => servers.push(address),
            _ => {}
        }
    }
    (listeners, servers)
}

/// HAProxy takes an IPv6 address without brackets too.
fn with_port(word: &str) -> Option<Upstream> {
    let (host, port) = word.trim_matches(['"', '\'']).rsplit_once(':')?;
    let port: u16 = port.parse().ok()?;
    match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string().parse().ok(),
        Err(_) => format!("{host}:{port}").parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NGINX: &str = "stream {
  upstream kube_apiserver {
    least_conn;
    server 10.0.0.1:6443 max_fails=1;
    # server 10.0.0.8:6443; server 10.0.0.9:6443;
    server [fd00::2]:6443; server third.example:6443;
  }
  server {
    listen        127.0.0.1:6443;
    listen        [::1]:6443;
    proxy_pass    kube_apiserver;
  }
}
http { server { listen 8081; } }
";
    const HAPROXY: &str = "defaults
    timeout server 15m
frontend healthz
  bind *:8081
frontend kube_api_frontend
  bind 127.0.0.1:6443
  bind ::1:6443
backend kube_api_backend
  default-server inter 15s source 10.0.0.50:0
  server first 10.0.0.1:6443 check
  server second fd00::2:6443 check # server fourth 10.0.0.9:6443
\tserver\tthird\tthird.example:6443
";

    #[test]
    fn both_configs_give_their_listeners_and_their_masters_however_lines_end() {
        for config in [NGINX, HAPROXY] {
            for newline in ["\n", "\r\n", "\r"] {
                let (listeners, masters) = addresses_in(&config.replace('\n', newline));
                assert_eq!(format!("{listeners:?}"), "[127.0.0.1:6443, [::1]:6443]");
                assert_eq!(
                    Vec::from_iter(masters.iter().map(Upstream::to_string)),
                    ["10.0.0.1:6443", "[fd00::2]:6443", "third.example:6443"]
                );
            }
        }
    }
}
