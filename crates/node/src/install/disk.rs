//! Reading, writing and removing whole files, with errors for an operator.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use lifeline_files::file;
use lifeline_problem::{OrProblem, Problem};

/// Apart from the state folder, which the proxy can write to.
pub(super) const RECORD_FOLDER: &str = "/var/lib/kube-lifeline-install";

/// Byte for byte, with any byte order mark.
pub fn read_exactly(path: &Path) -> Result<String, Problem> {
    let what = format!("cannot read {}", path.display());
    let bytes =
        file::read(path, 4 * file::LARGEST).or_problem(&what, "check the path, and run as root")?;
    String::from_utf8(bytes).or_problem(what, "save it as UTF-8")
}

pub(super) fn write(path: &Path, bytes: &[u8], mode_if_new: u32) -> Result<(), Problem> {
    // The backups hold keys.
    let folder_mode = if path.starts_with(RECORD_FOLDER) {
        0o700
    } else {
        0o755
    };
    let what = format!("cannot write {}", path.display());
    let help = "check that the disk has room, and is not read-only";
    DirBuilder::new()
        .recursive(true)
        .mode(folder_mode)
        .create(path.with_file_name(""))
        .or_problem(&what, help)?;
    file::write_atomically(path, bytes, mode_if_new).or_problem(what, help)
}

/// With its folder, if that is ours and is then empty.
pub(super) fn remove(path: &Path) -> Result<(), Problem> {
    if path.exists() {
        let what = format!("cannot remove {}", path.display());
        fs::remove_file(path).or_problem(what, "remove it by hand, and try again")?;
    }
    if let Some(folder) = path.parent()
        && folder
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"kube-lifeline"))
    {
        // This fails, as it should, unless the folder is empty.
        _ = fs::remove_dir(folder);
    }
    Ok(())
}

pub(super) fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().ok() == other.canonicalize().ok()
}

/// Some files as they were before one run.
pub(super) struct FileBackups(Vec<(PathBuf, Option<Vec<u8>>)>);

impl FileBackups {
    pub(super) fn of(paths: impl IntoIterator<Item = PathBuf>) -> FileBackups {
        let with_bytes = |path: PathBuf| {
            let bytes = fs::read(&path).ok();
            (path, bytes)
        };
        FileBackups(paths.into_iter().map(with_bytes).collect())
    }

    /// Says whether any had changed.
    pub(super) fn restore(&self) -> Result<bool, Problem> {
        let mut changed = false;
        for (path, before) in &self.0 {
            if fs::read(path).ok() == *before {
                continue;
            }
            changed = true;
            match before {
                Some(bytes) => write(path, bytes, 0o644)?,
                None => remove(path)?,
            }
        }
        Ok(changed)
    }
}
