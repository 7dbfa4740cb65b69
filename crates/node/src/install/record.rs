//! What `install` changed, kept so that any later release can undo it.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use lifeline_client::Kubeconfig;
use lifeline_client::names::ResolverSettings;
use lifeline_files::Host;
use lifeline_problem::{OrProblem, Problem};
use serde::{Deserialize, Serialize};

use super::disk::{RECORD_FOLDER, read_exactly, write};
use super::takeover::Displaced;
use crate::fact;
use crate::port::{LISTEN, LISTEN_ELSEWHERE};

const RECORD: &str = "record.json";
/// The kubeconfig as it was, and as `install` left it.
pub(super) const BACKUP: &str = "kubeconfig.backup";
pub(super) const INSTALLED: &str = "kubeconfig.installed";
/// Version 1 also has `proxy_was_running`, which nothing reads. Version 3 has added `displaced`.
const VERSION: u32 = 3;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    version: u32,
    /// False from a run's first change until its last check, so the next run knows of a kill.
    pub(super) finished: bool,
    pub listen: SocketAddr,
    pub(super) files: Vec<Change>,
    /// Set once the backup is safe, and before the file is changed.
    pub kubeconfig: Option<PathBuf>,
    /// The proxy that had the port before. Set before its manifest is removed.
    pub(super) displaced: Option<Displaced>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Change {
    pub(super) path: PathBuf,
    pub(super) before: Option<String>,
    /// `None` for the program itself.
    pub(super) after: Option<String>,
}

impl Change {
    /// One for each path that does not hold its text already.
    pub(super) fn for_each(wanted: impl IntoIterator<Item = (PathBuf, String)>) -> Vec<Change> {
        let changes = wanted.into_iter().map(|(path, text)| Change {
            before: fs::read_to_string(&path).ok(),
            after: Some(text),
            path,
        });
        changes
            .filter(|change| change.before != change.after)
            .collect()
    }

    /// Whether someone else has written the file since.
    pub(super) fn is_edited_since(&self) -> bool {
        let now = fs::read_to_string(&self.path).ok();
        self.after.is_some() && now.is_some() && now != self.after && now != self.before
    }
}

pub(super) fn kept(name: &str) -> PathBuf {
    Path::new(RECORD_FOLDER).join(name)
}

impl Record {
    /// For a node on which `install` has not run.
    pub fn of_nothing() -> Record {
        Record {
            version: VERSION,
            finished: false,
            listen: LISTEN,
            files: Vec::new(),
            kubeconfig: None,
            displaced: None,
        }
    }

    pub(crate) fn path() -> PathBuf {
        kept(RECORD)
    }

    /// Where `install` has sent the kubelet, if it has run here.
    pub fn installed_listener(host: &Host) -> Option<SocketAddr> {
        fact::mirrored_or(host, fact::INSTALLED, || Some(Record::load().ok()??.listen))
    }

    pub fn load() -> Result<Option<Record>, Problem> {
        let path = kept(RECORD);
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Ok(None);
        }
        Record::parse(&read_exactly(&path)?).map(Some)
    }

    fn parse(text: &str) -> Result<Record, Problem> {
        let by_hand = format!(
            "copy {} over the kubelet's kubeconfig, restart the kubelet, and remove {RECORD_FOLDER}",
            kept(BACKUP).display()
        );
        let what = format!("{} is damaged", kept(RECORD).display());
        let value: serde_json::Value = serde_json::from_str(text).or_problem(&what, &by_hand)?;
        if value["version"].as_u64() > Some(VERSION.into()) {
            return Err(Problem::new(
                "a newer release of kube-lifeline was installed here",
                "run that release's uninstall",
            ));
        }
        let record = serde_json::from_value(value).or_problem(what, by_hand)?;
        Ok(Record {
            version: VERSION,
            ..record
        })
    }

    pub(super) fn save(&self) -> Result<(), Problem> {
        let json = serde_json::to_vec_pretty(self)
            .or_problem("cannot record the install", "use paths that are UTF-8")?;
        write(&kept(RECORD), &json, 0o600)
    }

    /// Call it before the change is made. A file keeps the `before` of its first change.
    pub(super) fn add(&mut self, change: &Change) {
        let mut recorded = self.files.iter_mut();
        match recorded.find(|earlier| earlier.path == change.path) {
            None => self.files.push(change.clone()),
            // One that has been edited since stays so, and `uninstall` keeps it.
            Some(earlier) if earlier.is_edited_since() => {}
            Some(earlier) => earlier.after.clone_from(&change.after),
        }
    }

    pub(super) fn points_at_proxy(&self, kubeconfig: &Kubeconfig) -> bool {
        // An install that was moving it between the usual two may have been cut short.
        let listeners = [self.listen, LISTEN, LISTEN_ELSEWHERE];
        ResolverSettings::of_listeners(&listeners).is_the_proxy(&kubeconfig.server)
    }

    /// The record goes first: without it, what is left is only litter.
    pub(super) fn discard(self) {
        _ = fs::remove_file(kept(RECORD));
        _ = fs::remove_dir_all(RECORD_FOLDER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = include_str!("../../../../tests/fixtures/install-record-v1.json");
    const SECOND: &str = include_str!("../../../../tests/fixtures/install-record-v2.json");
    const THIRD: &str = include_str!("../../../../tests/fixtures/install-record-v3.json");

    #[test]
    fn a_record_of_each_version_opens_whole() {
        let opened = |text| serde_json::to_value(Record::parse(text).unwrap()).unwrap();
        let mut whole: serde_json::Value = serde_json::from_str(THIRD).unwrap();
        assert_eq!(opened(THIRD), whole);
        whole["displaced"].take();
        assert_eq!([opened(FIRST), opened(SECOND)], [whole.clone(), whole]);
    }

    #[test]
    fn a_newer_or_damaged_record_is_refused_with_the_way_out() {
        assert!(
            Record::parse(r#"{"version": 4}"#)
                .unwrap_err()
                .what()
                .contains("newer release")
        );
        assert!(
            Record::parse(&FIRST[..40])
                .unwrap_err()
                .help()
                .contains("kubeconfig.backup")
        );
    }
}
