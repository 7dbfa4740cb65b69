//! A plain copy of the last config that worked, for a start under systemd to fall back on.

use std::io;
use std::path::PathBuf;

use lifeline_files::file;

const FILE: &str = "config.last-good.yaml";
/// Where the shipped unit has systemd keep the proxy's state.
const USUAL_FOLDER: &str = "/var/lib/kube-lifeline";

#[derive(Clone)]
pub(crate) struct LastGood {
    path: PathBuf,
    pub(crate) text: Option<String>,
}

/// All of it blocks.
impl LastGood {
    /// `None` unless systemd has started this process. Someone who starts it by hand sees the
    /// error.
    pub(crate) fn of_this_service() -> Option<LastGood> {
        std::env::var_os("NOTIFY_SOCKET")?;
        Some(LastGood::read(std::env::var_os("STATE_DIRECTORY")?.into()))
    }

    pub(crate) fn of_the_usual_service() -> LastGood {
        LastGood::read(USUAL_FOLDER.into())
    }

    fn read(folder: PathBuf) -> LastGood {
        let path = folder.join(FILE);
        let text = file::read_text(&path, file::LARGEST).ok();
        LastGood { path, text }
    }

    pub(crate) fn save(&self) -> io::Result<()> {
        let text = self.text.as_deref().unwrap_or_default();
        file::write_atomically(&self.path, text.as_bytes(), 0o600)
    }
}
