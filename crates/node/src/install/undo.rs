//! Reverses a record: the kubelet first, so that it never dials a proxy that has gone.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use lifeline_client::Kubeconfig;
use lifeline_files::Host;
use lifeline_problem::Problem;

use super::disk::{is_same_file, remove, write};
use super::record::{Change, Record};
use super::repoint::restored;
use super::stranding::Removal;
use super::systemd::{self, SERVICE, SOCKET};
use super::{edit, join};
use crate::kubelet::Kubelet;
use crate::port::{self, Holder, Program};
use crate::systemctl::{KUBELET, systemctl};

pub struct Undo {
    record: Record,
    /// The kubeconfig's new text, unless it needs none.
    kubeconfig: Option<(PathBuf, String)>,
    restarts_kubelet: bool,
}

impl Undo {
    /// `configured` is the kubeconfig that the config names, and `listeners` are the config's too.
    pub async fn prepare(
        record: Record,
        configured: Option<&Path>,
        listeners: &[SocketAddr],
    ) -> Result<Undo, Problem> {
        let kubeconfig = match record.kubeconfig.clone().filter(|path| path.exists()) {
            Some(path) => restored(&record, &path)?.map(|text| (path, text)),
            None => None,
        };
        let kubelet = Kubelet::inspect();
        let mut abandoned = [listeners, &[record.listen]].concat();
        abandoned.retain(|&address| record.displaced.is_none() && !has_another_owner(address));

        let in_use = kubelet
            .kubeconfig
            .as_deref()
            .or(record.kubeconfig.as_deref());
        if let Ok(before) = Kubeconfig::load(in_use.or(configured), &Host::default()) {
            let restored =
                (kubeconfig.as_ref()).filter(|(path, _)| is_same_file(path, &before.path));
            let restored = restored
                .map(|(path, text)| edit::parse(path, text))
                .transpose()?;
            let removal = Removal {
                record: &record,
                before: &before,
                after: restored.as_ref().unwrap_or(&before),
                abandoned: &abandoned,
            };
            removal.check().await?;
        }
        Ok(Undo {
            // Also if the file is right already: the kubelet reads it only when it starts.
            restarts_kubelet: record.kubeconfig.is_some() || kubelet.is_connected_to(&abandoned),
            record,
            kubeconfig,
        })
    }

    pub fn steps(&self) -> Vec<String> {
        let mut steps = Vec::new();
        if let Some(old) = &self.record.displaced {
            let manifest = old.manifest.display();
            steps.push(format!("restore {manifest}, and give its proxy the port"));
        }
        if let Some((path, _)) = &self.kubeconfig {
            steps.push(format!("restore {}", path.display()));
        }
        if self.restarts_kubelet {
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
    pub async fn carry_out(self, say: impl Fn(&str)) -> Result<(), Problem> {
        if let Some(old) = &self.record.displaced {
            old.bring_back().await?;
        }
        if let Some((path, text)) = &self.kubeconfig {
            write(path, text.as_bytes(), 0o600)?;
        }
        if self.restarts_kubelet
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

/// Such as this host's apiserver, or a proxy that the operator has started again.
fn has_another_owner(address: SocketAddr) -> bool {
    let is_another =
        |holder: Holder| matches!(holder.program(), Program::Apiserver | Program::Other);
    port::check_unclaimed(address, &Host::default()).is_err()
        || Holder::of(address).is_some_and(is_another)
}

fn put_back(Change { path, before, .. }: &Change) -> Result<(), Problem> {
    match before {
        Some(text) => write(path, text.as_bytes(), 0o644),
        None => remove(path),
    }
}
