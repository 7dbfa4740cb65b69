//! This host's apiserver, if it is a master.

mod pod;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use lifeline_client::names::{is_here, source_towards};
use lifeline_files::Host;
use lifeline_files::file;
use lifeline_problem::Problem;
use serde::{Deserialize, Serialize};

use self::pod::{Claim, ManifestKind};
use crate::fact;

const MANIFEST_FOLDERS: [&str; 2] = [
    "/etc/kubernetes/manifests",
    "/var/lib/rancher/rke2/agent/pod-manifests",
];

/// The apiserver that a static pod manifest describes, whether or not it is running.
#[derive(Debug, Deserialize, Serialize)]
pub struct LocalApiserver {
    pub(crate) manifest: PathBuf,
    /// `None` if that cannot be told from the manifest.
    claim: Option<Claim>,
}

impl LocalApiserver {
    pub fn find(host: &Host) -> Option<LocalApiserver> {
        fact::mirrored_or(host, fact::APISERVER, || LocalApiserver::read(host))
    }

    fn read(host: &Host) -> Option<LocalApiserver> {
        let read_one = |manifest: PathBuf| {
            let name = manifest.file_name()?.to_string_lossy().into_owned();
            let text = file::read_text(&manifest, file::LARGEST).unwrap_or_default();
            let claim = match pod::read(name.split('.').next()?, &text) {
                ManifestKind::Claims(claim) => Some(claim),
                ManifestKind::Unclear => None,
                ManifestKind::Other => return None,
            };
            Some(LocalApiserver { manifest, claim })
        };
        let found = manifests(host).into_iter().filter_map(read_one);
        // People leave backups, with longer names. The kubelet runs one if the other is broken.
        found.min_by_key(|each| (each.claim.is_none(), each.manifest.as_os_str().len()))
    }

    /// Whether a listener on `address` would certainly stop it from starting.
    pub(crate) fn claims(&self, address: SocketAddr) -> bool {
        let ours = address.ip();
        let overlaps = |claim: Claim| match claim.ip {
            Some(theirs) => ours == theirs || ours.is_unspecified() || theirs.is_unspecified(),
            None => !ours.is_loopback(),
        };
        self.claim
            .is_some_and(|claim| claim.port == address.port() && overlaps(claim))
    }

    /// In words. `None` if that is not known.
    pub(crate) fn binds(&self) -> Option<String> {
        let Claim { ip, port, .. } = self.claim?;
        Some(match ip {
            Some(ip) => SocketAddr::new(ip, port).to_string(),
            None => format!("port {port} of the node's address"),
        })
    }

    pub fn unclear_manifest(&self) -> Option<Problem> {
        let manifest = self.manifest.display();
        let what = format!("cannot tell from {manifest} where the apiserver listens");
        let help = "look for a typo in its YAML, its --bind-address or its --secure-port";
        self.claim.is_none().then(|| Problem::new(what, help))
    }

    /// `known` are other apiservers.
    fn address(&self, known: &[SocketAddr]) -> Option<SocketAddr> {
        let claim = self.claim?;
        let at = |ip| SocketAddr::new(ip, claim.port);
        // What it advertises may be a virtual address that is on another master just now.
        let advertised = claim.advertises.map(at).filter(|&address| is_here(address));
        match claim.ip {
            Some(ip) if !ip.is_unspecified() => Some(at(ip)),
            Some(_) => advertised.or(Some(at(Ipv4Addr::LOCALHOST.into()))),
            None => advertised.or_else(|| like(known).map(|guess| at(guess.ip()))),
        }
    }
}

pub(crate) fn manifest_folders(host: &Host) -> [PathBuf; 2] {
    MANIFEST_FOLDERS.map(|folder| host.under_root(folder))
}

/// The files that the kubelet reads there: all but the hidden ones.
pub(crate) fn manifests(host: &Host) -> Vec<PathBuf> {
    let folders = manifest_folders(host).map(fs::read_dir);
    let entries = folders.into_iter().flatten().flatten().flatten();
    entries
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .collect()
}

/// Where this host's apiserver should be. Without a manifest, it is taken to be like the `known`.
pub fn find_local(host: &Host, known: &[SocketAddr]) -> Option<SocketAddr> {
    let described = LocalApiserver::find(host).and_then(|found| found.address(known));
    described.or_else(|| like(known))
}

fn like(known: &[SocketAddr]) -> Option<SocketAddr> {
    if let Some(&here) = known.iter().find(|&&address| is_here(address)) {
        return Some(here);
    }
    known
        .iter()
        .find_map(|&peer| Some(SocketAddr::new(source_towards(peer)?, peer.port())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_claim_is_that_of_the_manifest_which_the_kubelet_runs() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("etc/kubernetes/manifests");
        fs::create_dir_all(&folder).unwrap();
        let pod = |port| {
            format!("spec: {{containers: [{{command: [kube-apiserver, --secure-port={port}]}}]}}")
        };
        let host = Host {
            root: root.path().into(),
            mirror: None,
        };
        let claimed = || {
            let apiserver = LocalApiserver::find(&host).unwrap();
            let mut ports = 1..=3;
            ports.find(|&port| apiserver.claims((Ipv4Addr::LOCALHOST, port).into()))
        };
        fs::write(folder.join(".hidden"), pod(3)).unwrap();
        fs::write(folder.join("bootstrap-apiserver.yaml"), "spec: [").unwrap();
        assert_eq!(claimed(), None);
        fs::write(folder.join("bootstrap-apiserver.yaml.bak"), pod(2)).unwrap();
        assert_eq!(claimed(), Some(2));
        fs::write(folder.join("bootstrap-apiserver.yaml"), pod(1)).unwrap();
        assert_eq!(claimed(), Some(1));
    }
}
