//! Reverses a record: the kubelet first, so that it never dials a proxy that has gone.

use std::fs;
use std::path::{Path, PathBuf};

use lifeline_proxy::api::Kubeconfig;

use super::record::{BACKUP, Change, INSTALLED, Record, kept, read, write};
use super::systemd::{self, KUBELET, SERVICE, SOCKET, systemctl};
use super::{edit, say};
use crate::error::{Error, OrError};

pub(super) struct Undo {
    record: Record,
    /// The kubeconfig's new text, unless it needs none.
    kubeconfig: Option<(PathBuf, String)>,
    keep_running: bool,
}

impl Undo {
    /// A rollback leaves a proxy running that ran before the install. An uninstall does not.
    pub(super) fn prepare(record: Record, rollback: bool) -> Result<Undo, Error> {
        let kubeconfig = match record.kubeconfig.clone().filter(|path| path.exists()) {
            Some(path) => restored(&record, &path)?.map(|text| (path, text)),
            None => None,
        };
        Ok(Undo { keep_running: rollback && record.proxy_was_running, record, kubeconfig })
    }

    pub(super) fn steps(&self) -> Vec<String> {
        let mut steps = Vec::from_iter(self.kubeconfig.as_ref().map(|(path, _)| format!("restore {}", path.display())));
        steps.extend(self.record.kubeconfig.as_ref().map(|_| "restart the kubelet".into()));
        steps
            .push(format!("{} {SOCKET} and {SERVICE}", if self.keep_running { "restart" } else { "stop and disable" }));
        let verb = |change: &Change| if change.before.is_some() { "restore" } else { "remove" };
        steps.extend(self.record.files.iter().map(|change| format!("{} {}", verb(change), change.path.display())));
        steps
    }

    pub(super) fn carry_out(self) -> Result<(), Error> {
        if let Some((path, text)) = &self.kubeconfig {
            write(path, text.as_bytes(), 0o600)?;
        }
        // Also if the file was right already: an undo that was cut short may not have got this far.
        // A kubelet that does not start with its own kubeconfig is not waiting for the proxy.
        if let Some(Err(error)) = self.record.kubeconfig.as_ref().map(|_| systemctl(&["restart", KUBELET])) {
            say(&format!("warning: {}; see `journalctl -u kubelet`", error.what));
        }
        if !self.keep_running {
            systemd::retire_proxy()?;
        }
        self.record.files.iter().try_for_each(put_back)?;
        systemctl(&["daemon-reload"])?;
        if self.keep_running {
            systemd::restart_proxy()?;
        }
        self.record.discard();
        Ok(())
    }
}

/// The backup if nothing else has touched the file. Otherwise the file as it is, less what `install` did to it.
fn restored(record: &Record, path: &Path) -> Result<Option<String>, Error> {
    let (now, backup, installed) = (read(path)?, read(&kept(BACKUP))?, read(&kept(INSTALLED))?);
    if now == installed {
        return Ok(Some(backup));
    }
    let (current, before, ours) =
        (edit::parse(path, &now)?, edit::parse(path, &backup)?, edit::parse(path, &installed)?);
    if now == backup || !record.points_at_proxy(&current) {
        return Ok(None);
    }
    let untouched = current.tls_server_name == ours.tls_server_name;
    let name = |it: &'_ Kubeconfig| it.tls_server_name.clone();
    edit::point(
        path,
        &now,
        &edit::server_text(&backup, &before),
        name(if untouched { &before } else { &current }).as_deref(),
    )
    .map(Some)
}

fn put_back(Change { path, before, after }: &Change) -> Result<(), Error> {
    let now = fs::read_to_string(path).ok();
    if after.is_some() && now.is_some() && now != *after && now != *before {
        say(&format!("Keeping {}, which has been edited since.", path.display()));
        return Ok(());
    }
    if let Some(text) = before {
        return write(path, text.as_bytes(), 0o644);
    }
    if path.exists() {
        fs::remove_file(path)
            .or_error(format!("cannot remove {}", path.display()), "remove it by hand, and try again")?;
    }
    // Only an empty folder goes.
    let ours =
        |folder: &&Path| folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"kube-lifeline"));
    _ = path.parent().filter(ours).map(fs::remove_dir);
    Ok(())
}
