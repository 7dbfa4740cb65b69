//! The last good addresses, kept as a hint for a boot without DNS.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use crate::Task;
use crate::input::file;

const FILE: &str = "addresses.json";
const VERSION: u32 = 1;

#[derive(Clone, Deserialize, Serialize)]
struct Saved {
    version: u32,
    upstreams: Vec<String>,
    addresses: Vec<SocketAddr>,
}

/// What was saved for these very upstreams.
pub(crate) fn load(folder: &Path, upstreams: &[String]) -> Vec<SocketAddr> {
    let path = folder.join(FILE);
    let problem = match file::read_text(&path, file::LARGEST).map(|text| serde_json::from_str::<Saved>(&text)) {
        Ok(Ok(saved)) if saved.version != VERSION => format!("it has version {}, from a newer release", saved.version),
        Ok(Ok(saved)) if saved.upstreams == upstreams => return saved.addresses,
        Ok(Ok(_)) => return Vec::new(),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Vec::new(),
        Err(error) => error.to_string(),
        Ok(Err(error)) => format!("it is corrupt at line {}", error.line()),
    };
    warn!(file = ?path, problem, "ignoring the saved addresses; they will be written anew");
    Vec::new()
}

/// Writes off the proxy's thread, since a sick disk can block for long, and only the newest of what has queued up.
pub(crate) struct Saver {
    latest: watch::Sender<Option<(PathBuf, Saved)>>,
    _writer: Task,
}

impl Saver {
    pub(crate) fn new() -> Saver {
        let (latest, mut changes) = watch::channel(None::<(PathBuf, Saved)>);
        let writer = Task::spawn(async move {
            let mut failing = false;
            while changes.changed().await.is_ok() {
                let Some((folder, saved)) = changes.borrow_and_update().clone() else { continue };
                let path = folder.join(FILE);
                let write = move || {
                    std::fs::create_dir_all(&folder)?;
                    file::write_atomically(&folder.join(FILE), &serde_json::to_vec_pretty(&saved)?, 0o644)
                };
                let error = tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into())).err();
                if let Some(error) = error.as_ref().filter(|_| !failing) {
                    warn!(file = ?path, %error, "cannot save addresses, so a boot without DNS will find no master; check --state-dir");
                }
                failing = error.is_some();
            }
        });
        Saver { latest, _writer: writer }
    }

    pub(crate) fn save(&self, folder: &Path, upstreams: &[String], addresses: Vec<SocketAddr>) {
        self.latest
            .send_replace(Some((folder.into(), Saved { version: VERSION, upstreams: upstreams.to_vec(), addresses })));
    }
}
