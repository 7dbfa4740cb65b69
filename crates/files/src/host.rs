//! Where this process finds the host's files.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use crate::file;

/// Names [`Host::mirror`]. It is not a flag, so that it outlives an operator's own `ExecStart=`.
pub const MIRROR_VARIABLE: &str = "KUBE_LIFELINE_MIRROR";

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// Where the host's `/etc` is mounted under.
    pub root: PathBuf,
    /// A folder of copies, for a proxy that may not read the originals.
    ///
    /// The kubelet's kubeconfig lies beside the cluster's keys, and is replaced by renaming. No
    /// mount can show that one file and follow it, so another process keeps a copy up to date.
    pub mirror: Option<PathBuf>,
}

/// As a process on the host itself sees it, which may read the originals.
impl Default for Host {
    fn default() -> Host {
        Host {
            root: "/".into(),
            mirror: None,
        }
    }
}

impl Host {
    /// `path` under the root, where an absolute link must stay under the root too.
    pub fn under_root(&self, path: &str) -> PathBuf {
        let joined = self.root.join(path.trim_start_matches('/'));
        if let Ok(target) = fs::read_link(&joined)
            && let Ok(from_root) = target.strip_prefix("/")
        {
            return self.root.join(from_root);
        }
        joined
    }

    /// The copy if there is one, and otherwise the original.
    pub fn readable(&self, original: &Path) -> PathBuf {
        match self
            .mirror
            .as_ref()
            .map(|folder| place_in(folder, original))
        {
            Some(copy) if copy.is_file() => copy,
            _ => original.into(),
        }
    }

    pub fn read_text(&self, original: &Path) -> io::Result<String> {
        file::read_text(&self.readable(original), file::LARGEST)
    }
}

/// Where the copy of `original` is kept. It never leads out of `folder`.
pub fn place_in(folder: &Path, original: &Path) -> PathBuf {
    let mut below = PathBuf::new();
    for component in original.components() {
        match component {
            Component::Normal(name) => below.push(name),
            Component::ParentDir => _ = below.pop(),
            _ => {}
        }
    }
    folder.join(below)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_folder() {
        let place = |path: &str| place_in("/mirror".as_ref(), path.as_ref());
        assert_eq!(place("/etc/k/../pki/./ca"), Path::new("/mirror/etc/pki/ca"));
        assert_eq!(place("/../../etc/shadow"), Path::new("/mirror/etc/shadow"));
    }
}
