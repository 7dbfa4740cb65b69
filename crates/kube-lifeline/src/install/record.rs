//! What `install` changed, kept so that any later release can undo it.

use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use lifeline_proxy::api::Kubeconfig;
use lifeline_proxy::input::file;
use serde::{Deserialize, Serialize};

use crate::error::{Error, OrError};

/// Apart from the state folder, which the proxy can write to.
const FOLDER: &str = "/var/lib/kube-lifeline-install";
const RECORD: &str = "record.json";
/// The kubeconfig as it was, and as `install` left it.
pub(super) const BACKUP: &str = "kubeconfig.backup";
pub(super) const INSTALLED: &str = "kubeconfig.installed";
const VERSION: u32 = 1;

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Record {
    version: u32,
    pub(super) finished: bool,
    pub(super) listen: SocketAddr,
    pub(super) proxy_was_running: bool,
    pub(super) files: Vec<Change>,
    /// Set once the backup is safe, and before the file is changed.
    pub(super) kubeconfig: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Change {
    pub(super) path: PathBuf,
    pub(super) before: Option<String>,
    /// `None` for the program itself.
    pub(super) after: Option<String>,
}

pub(super) fn kept(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// Byte for byte, with any byte order mark.
pub(super) fn read(path: &Path) -> Result<String, Error> {
    let what = format!("cannot read {}", path.display());
    let bytes = file::read(path, 4 * file::LARGEST).or_error(&what, "check the path, and run as root")?;
    String::from_utf8(bytes).or_error(what, "save it as UTF-8")
}

pub(super) fn write(path: &Path, bytes: &[u8], mode_if_new: u32) -> Result<(), Error> {
    let folder = DirBuilder::new()
        .recursive(true)
        .mode(if path.starts_with(FOLDER) { 0o700 } else { 0o755 })
        .create(path.with_file_name(""));
    let written = folder.and_then(|()| file::write_atomically(path, bytes, mode_if_new));
    written.or_error(format!("cannot write {}", path.display()), "check that the disk has room, and is not read-only")
}

impl Record {
    pub(super) fn new(listen: SocketAddr, files: Vec<Change>, proxy_was_running: bool) -> Record {
        Record { version: VERSION, finished: false, listen, proxy_was_running, files, kubeconfig: None }
    }

    pub(super) fn load() -> Result<Option<Record>, Error> {
        let path = kept(RECORD);
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Ok(None);
        }
        Record::parse(&read(&path)?).map(Some)
    }

    fn parse(text: &str) -> Result<Record, Error> {
        let by_hand = format!(
            "copy {} over the kubelet's kubeconfig, restart the kubelet, and remove {FOLDER}",
            kept(BACKUP).display()
        );
        let what = format!("{} is damaged", kept(RECORD).display());
        let value: serde_json::Value = serde_json::from_str(text).or_error(&what, &by_hand)?;
        if value["version"].as_u64() > Some(VERSION.into()) {
            return Err(Error::new(
                "a newer release of kube-lifeline was installed here",
                "run that release's uninstall",
            ));
        }
        serde_json::from_value(value).or_error(what, by_hand)
    }

    pub(super) fn save(&self) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(self).or_error("cannot record the install", "use paths that are UTF-8")?;
        write(&kept(RECORD), &json, 0o600)
    }

    pub(super) fn move_kubelet(&mut self, path: &Path, original: &str, edited: &str) -> Result<(), Error> {
        if read(path)? != original {
            return Err(Error::new(format!("{} changed during the install", path.display()), "run install again"));
        }
        write(&kept(BACKUP), original.as_bytes(), 0o600)?;
        write(&kept(INSTALLED), edited.as_bytes(), 0o600)?;
        self.kubeconfig = Some(std::path::absolute(path).unwrap_or_else(|_| path.into()));
        self.save()?;
        write(path, edited.as_bytes(), 0o600)
    }

    pub(super) fn points_at_proxy(&self, kubeconfig: &Kubeconfig) -> bool {
        crate::config::Choices::default().resolver(vec![self.listen]).is_the_proxy(&kubeconfig.server)
    }

    pub(super) fn kubelet_is_moved(&self) -> bool {
        self.kubeconfig
            .as_deref()
            .is_some_and(|path| Kubeconfig::load(Some(path)).is_ok_and(|it| self.points_at_proxy(&it)))
    }

    /// The record goes first: without it, what is left is only litter.
    pub(super) fn discard(self) {
        _ = fs::remove_file(kept(RECORD));
        _ = fs::remove_dir_all(FOLDER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = include_str!("../../../../tests/fixtures/install-record-v1.json");

    #[test]
    fn a_version_1_record_opens_whole() {
        let record = Record::parse(FIRST).unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), serde_json::from_str::<serde_json::Value>(FIRST).unwrap());
    }

    #[test]
    fn a_newer_or_damaged_record_is_refused_with_the_way_out() {
        assert!(Record::parse(r#"{"version": 2}"#).unwrap_err().what.contains("newer release"));
        assert!(Record::parse(&FIRST[..40]).unwrap_err().help.contains("kubeconfig.backup"));
    }
}
