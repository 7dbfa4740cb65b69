//! Points the kubelet's kubeconfig at the proxy, and back.

use std::path::{Path, PathBuf};

use lifeline_problem::Problem;

use super::disk::{read_exactly, write};
use super::edit;
use super::record::{BACKUP, INSTALLED, Record, kept};

pub(super) struct Repoint {
    pub(super) path: PathBuf,
    current: String,
    /// What `uninstall` is to bring back.
    backup: String,
    edited: String,
}

impl Repoint {
    pub(super) fn prepare(
        record: &Record,
        path: &Path,
        server: &str,
        name: Option<&str>,
    ) -> Result<Repoint, Problem> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let current = read_exactly(&path)?;
        let backup = match &record.kubeconfig {
            Some(recorded) if *recorded == path => restored(record, &path)?,
            _ => None,
        };
        Ok(Repoint {
            edited: edit::point(&path, &current, server, name)?,
            backup: backup.unwrap_or_else(|| current.clone()),
            current,
            path,
        })
    }

    /// `in_use` is the file that the kubelet will go by: this one, or one that it makes from this.
    pub(super) fn carry_out(&self, record: &mut Record, in_use: &Path) -> Result<(), Problem> {
        if read_exactly(&self.path)? != self.current {
            return Err(Problem::new(
                format!("{} changed during the install", self.path.display()),
                "run install again",
            ));
        }
        write(&kept(BACKUP), self.backup.as_bytes(), 0o600)?;
        write(&kept(INSTALLED), self.edited.as_bytes(), 0o600)?;
        record.kubeconfig = Some(in_use.into());
        record.save()?;
        write(&self.path, self.edited.as_bytes(), 0o600)
    }
}

/// The backup if nothing else has touched the file. Otherwise the file as it is, less what
/// `install` did to it. `None` if it no longer points at the proxy.
pub(super) fn restored(record: &Record, path: &Path) -> Result<Option<String>, Problem> {
    let current_text = read_exactly(path)?;
    let backup_text = read_exactly(&kept(BACKUP))?;
    let installed_text = read_exactly(&kept(INSTALLED))?;
    if current_text == installed_text {
        return Ok(Some(backup_text));
    }
    let current = edit::parse(path, &current_text)?;
    let backup = edit::parse(path, &backup_text)?;
    let installed = edit::parse(path, &installed_text)?;
    if current_text == backup_text || !record.points_at_proxy(&current) {
        return Ok(None);
    }
    // A name that someone has set since is theirs, and stays.
    let name = if current.tls_server_name == installed.tls_server_name {
        &backup.tls_server_name
    } else {
        &current.tls_server_name
    };
    let server = edit::server_text(&backup_text, &backup);
    edit::point(path, &current_text, &server, name.as_deref()).map(Some)
}
