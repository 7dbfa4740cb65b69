//! Notices that a file has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::host::Host;

/// Some files as they were at one moment. It follows links, so a rename behind one is a change.
#[derive(Debug, Default)]
pub struct Stamps {
    host: Host,
    files: Vec<(PathBuf, Option<Stamp>)>,
}

#[derive(Debug, PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Stamps {
    /// They follow the copies in the host's mirror, which may come and go.
    pub fn on(host: &Host) -> Stamps {
        Stamps {
            host: host.clone(),
            files: Vec::new(),
        }
    }

    /// Call it before reading the file, so that no change falls in between.
    pub fn add(&mut self, path: &Path) {
        let stamp = Stamp::of(&self.host.readable(path));
        self.files.push((path.into(), stamp));
    }

    pub fn changed(&self) -> bool {
        let mut files = self.files.iter();
        files.any(|(path, old)| Stamp::of(&self.host.readable(path)) != *old)
    }
}

impl Stamp {
    fn of(path: &Path) -> Option<Stamp> {
        let file = fs::metadata(path).ok()?;
        Some(Stamp {
            inode: file.ino(),
            size: file.size(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}
