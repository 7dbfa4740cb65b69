//! Reverses a record: the kubelet first, so that it never dials a proxy that has gone.

use std::path::PathBuf;

use lifeline_problem::Problem;

use super::disk::{remove, write};
use super::join;
use super::record::{Change, Record};
use super::repoint::restored;
use super::systemd::{self, SERVICE, SOCKET};
use crate::systemctl::{KUBELET, systemctl};

pub struct Undo {
    record: Record,
    /// The kubeconfig's new text, unless it needs none.
    kubeconfig: Option<(PathBuf, String)>,
}

impl Undo {
    pub fn prepare(record: Record) -> Result<Undo, Problem> {
        let kubeconfig = match record.kubeconfig.clone().filter(|path| path.exists()) {
            Some(path) => restored(&record, &path)?.map(|text| (path, text)),
            None => None,
        };
        Ok(Undo { record, kubeconfig })
    }

    pub fn steps(&self) -> Vec<String> {
        let mut steps = Vec::new();
        if let Some((path, _)) = &self.kubeconfig {
            steps.push(format!("restore {}", path.display()));
        }
        if self.record.kubeconfig.is_some() {
            steps.push("restart the kubelet".into());
        }
        steps.push(format!("stop and disable {SOCKET} and {SERVICE}"));
        for change in &self.record.files {
            let verb = if change.before.is_some() {
                "restore"
            } else {
                "remove"
            };
            steps.push(format!("{verb} {}", change.path.display()));
        }
        steps
    }

    /// `say` gets any warning on the way.
    pub fn carry_out(self, say: impl Fn(&str)) -> Result<(), Problem> {
        if let Some((path, text)) = &self.kubeconfig {
            write(path, text.as_bytes(), 0o600)?;
        }
        // Also if the file was right already: an undo that was cut short may not have got this far.
        if self.record.kubeconfig.is_some()
            && let Err(problem) = systemctl(&["restart", KUBELET])
        {
            // A kubelet that does not start with its own kubeconfig is not waiting for the proxy.
            say(&format!(
                "warning: {}; see `journalctl -u kubelet`",
                problem.what()
            ));
        }
        join::remove_name()?;
        systemd::retire_proxy()?;
        for change in &self.record.files {
            if change.is_edited_since() {
                say(&format!(
                    "Keeping {}, which has been edited since.",
                    change.path.display()
                ));
            } else {
                put_back(change)?;
            }
        }
        systemctl(&["daemon-reload"])?;
        self.record.discard();
        Ok(())
    }
}

fn put_back(Change { path, before, .. }: &Change) -> Result<(), Problem> {
    match before {
        Some(text) => write(path, text.as_bytes(), 0o644),
        None => remove(path),
    }
}
