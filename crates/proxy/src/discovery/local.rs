//! What is on this very host: its addresses, and its apiserver if it is a master.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::input::{file, yaml};

const MANIFEST_FOLDERS: [&str; 2] = ["/etc/kubernetes/manifests", "/var/lib/rancher/rke2/agent/pod-manifests"];
const DEFAULT_PORT: u16 = 6443;

/// The apiserver that a static pod manifest describes, whether or not it is running.
#[derive(Debug)]
pub struct LocalApiserver {
    pub manifest: PathBuf,
    pub binds: SocketAddr,
    pub advertises: Option<IpAddr>,
}

#[derive(Default, Deserialize)]
struct Pod {
    spec: Spec,
}

#[derive(Default, Deserialize)]
struct Spec {
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
}

impl LocalApiserver {
    pub fn find(host_root: &Path) -> Option<LocalApiserver> {
        let entries = MANIFEST_FOLDERS.iter().filter_map(|folder| fs::read_dir(file::under(host_root, folder)).ok());
        let named =
            entries.flatten().flatten().filter(|it| it.file_name().as_encoded_bytes().starts_with(b"kube-apiserver"));
        // kops has a kube-apiserver-healthcheck beside it, and people leave backups.
        let manifest = named.map(|entry| entry.path()).min_by_key(|path| path.as_os_str().len())?;
        // One that cannot be read claims the default, which is the safe guess.
        let text = file::read_text(&manifest, file::LARGEST).unwrap_or_default();
        let containers = yaml::parse::<Pod>(&text).unwrap_or_default().spec.containers;
        let lines: Vec<_> =
            containers.into_iter().take(1).flat_map(|it| it.command.into_iter().chain(it.args).flatten()).collect();
        let words: Vec<_> =
            lines.iter().flat_map(|line| line.split([' ', '\n', '=', '"', '\''])).filter(|it| !it.is_empty()).collect();
        let flag = |name| words.windows(2).rfind(|pair| pair[0] == name).map(|pair| pair[1]);
        let address = |name| flag(name).and_then(|value| value.parse().ok());
        Some(LocalApiserver {
            manifest,
            binds: SocketAddr::new(
                address("--bind-address").unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
                flag("--secure-port").and_then(|value| value.parse().ok()).unwrap_or(DEFAULT_PORT),
            ),
            advertises: address("--advertise-address"),
        })
    }

    /// Whether a listener on `address` would stop it from starting.
    pub fn claims(&self, address: SocketAddr) -> bool {
        let (ours, theirs) = (address.ip(), self.binds.ip());
        address.port() == self.binds.port() && (ours == theirs || ours.is_unspecified() || theirs.is_unspecified())
    }
}

/// The address that this host would use to reach `peer`. It sends nothing.
fn source_towards(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

fn is_here(address: SocketAddr) -> bool {
    address.ip().is_loopback() || source_towards(address) == Some(address.ip())
}

/// Whether dialling `address` would reach one of `listeners`.
pub fn is_own(address: SocketAddr, listeners: &[SocketAddr]) -> bool {
    let reaches = |listener: &SocketAddr| {
        let wildcard = listener.ip().is_unspecified() && listener.is_ipv4() == address.is_ipv4();
        listener.ip() == address.ip() || (wildcard && is_here(address))
    };
    listeners.iter().any(|listener| listener.port() == address.port() && reaches(listener))
}

/// Where this host's apiserver should be. Without a manifest, it is taken to be like the `known` ones.
pub(crate) fn find_local(host_root: &Path, known: &[SocketAddr]) -> Option<SocketAddr> {
    if let Some(LocalApiserver { binds, advertises, .. }) = LocalApiserver::find(host_root) {
        let bound = Some(binds.ip()).filter(|ip| !ip.is_unspecified());
        // What it advertises may be a virtual address that is on another master just now.
        let advertised = advertises.filter(|&ip| is_here(SocketAddr::new(ip, binds.port())));
        return Some(SocketAddr::new(bound.or(advertised).unwrap_or(Ipv4Addr::LOCALHOST.into()), binds.port()));
    }
    let beside = |&peer: &SocketAddr| Some(SocketAddr::new(source_towards(peer)?, peer.port()));
    known.iter().copied().find(|&address| is_here(address)).or_else(|| known.iter().find_map(beside))
}
