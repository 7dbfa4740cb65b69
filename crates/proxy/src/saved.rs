//! The last good addresses, kept as a hint for a boot without DNS.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use crate::task::{self, Task};
use lifeline_client::names::Upstream;
use lifeline_files::file;
use lifeline_problem::Problem;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::{info, warn};

const FILE: &str = "addresses.json";
const VERSION: u32 = 1;
const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Deserialize, Serialize)]
struct Saved {
    version: u32,
    upstreams: Vec<String>,
    addresses: Vec<SocketAddr>,
}

#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is corrupt at line {}", .0.line())]
    Corrupt(#[from] serde_json::Error),
    #[error("it has version {0}, from a newer release")]
    Newer(u32),
}

/// What was saved for these very upstreams. This blocks.
pub(crate) fn load(folder: &Path, upstreams: &[String]) -> Vec<SocketAddr> {
    let path = folder.join(FILE);
    match read(&path) {
        Ok(saved) if saved.upstreams == upstreams => return saved.addresses,
        Ok(_) => {}
        Err(LoadError::Unreadable(error))
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
        Err(error) => {
            let problem = error.to_string();
            warn!(file = ?path, problem, "ignoring the saved addresses; they will be written anew");
        }
    }
    Vec::new()
}

/// The upstreams that the saved addresses are for. This blocks.
pub(crate) fn upstreams(folder: &Path) -> Vec<Upstream> {
    let names = read(&folder.join(FILE))
        .map(|saved| saved.upstreams)
        .unwrap_or_default();
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

fn read(path: &Path) -> Result<Saved, LoadError> {
    let saved: Saved = serde_json::from_str(&file::read_text(path, file::LARGEST)?)?;
    if saved.version != VERSION {
        return Err(LoadError::Newer(saved.version));
    }
    Ok(saved)
}

fn write(folder: &Path, saved: &Saved) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    file::write_atomically(
        &folder.join(FILE),
        &serde_json::to_vec_pretty(saved)?,
        0o644,
    )
}

/// Writes off the proxy's thread, since a sick disk can block for long.
pub(crate) struct Saver {
    /// Of what queues up behind a slow write, only the newest is written.
    latest: watch::Sender<Option<(PathBuf, Saved)>>,
    problem: Rc<RefCell<Option<Problem>>>,
    _writer: Task,
}

impl Saver {
    pub(crate) fn new() -> Saver {
        let (latest, changes) = watch::channel(None);
        let problem = Rc::default();
        Saver {
            latest,
            _writer: task::spawn(keep_writing(changes, Rc::clone(&problem))),
            problem,
        }
    }

    /// Why the last write failed, if it did.
    pub(crate) fn problem(&self) -> Option<Problem> {
        self.problem.borrow().clone()
    }

    pub(crate) fn save(&self, folder: &Path, upstreams: Vec<String>, addresses: Vec<SocketAddr>) {
        let saved = Saved {
            version: VERSION,
            upstreams,
            addresses,
        };
        self.latest.send_replace(Some((folder.into(), saved)));
    }
}

async fn keep_writing(
    mut changes: watch::Receiver<Option<(PathBuf, Saved)>>,
    problem: Rc<RefCell<Option<Problem>>>,
) {
    while changes.changed().await.is_ok() {
        let Some((folder, saved)) = changes.borrow_and_update().clone() else {
            continue;
        };
        let path = folder.join(FILE);
        let failing = problem.borrow().is_some();
        let written = tokio::task::spawn_blocking(move || write(&folder, &saved)).await;
        let result = written.unwrap_or_else(|panic| Err(panic.into()));
        if let Err(error) = &result
            && !failing
        {
            warn!(file = ?path, %error, "cannot save addresses, so a restart may find no master; check --state-dir");
        }
        if failing && result.is_ok() {
            info!(file = ?path, "the addresses are saved again");
        }
        let explain = |error| lifeline_node::state::explain(&path, error);
        problem.replace(result.as_ref().err().map(explain));
        if result.is_err() {
            tokio::time::sleep(RETRY).await;
            changes.mark_changed();
        }
    }
}
