//! Bounded reads, atomic writes, and noticing that a file has changed.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

/// The most bytes in a config, a kubeconfig, a certificate, a token or a manifest.
pub const LARGEST: u64 = 1 << 20;

pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Without O_NONBLOCK, a FIFO in the file's place would stop the whole proxy.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("it is over the limit of {} MiB", limit >> 20),
        ));
    }
    Ok(bytes)
}

pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    read(path, limit).map(|bytes| decode(&bytes))
}

/// UTF-8, or UTF-16 with a byte order mark. Stray bytes, as in a Latin-1 comment, become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// Replaces the file, or what it links to, whole or not at all. An existing file keeps its mode and owner.
pub fn write_atomically(path: &Path, bytes: &[u8], mode_if_new: u32) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let draft = path.with_file_name(format!(".{}.kube-lifeline", path.file_name().unwrap_or_default().display()));
    _ = fs::remove_file(&draft);
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        let old = fs::metadata(&path).ok();
        let new = file.metadata()?;
        if let Some(old) = old.as_ref().filter(|old| (old.uid(), old.gid()) != (new.uid(), new.gid())) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
        }
        file.set_permissions(Permissions::from_mode(old.map_or(mode_if_new, |old| old.mode())))?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))
}

/// `path` on a host whose files are mounted at `root`, where an absolute link must stay under `root`.
pub fn under(root: &Path, path: &str) -> PathBuf {
    let joined = root.join(path.trim_start_matches('/'));
    match fs::read_link(&joined).as_deref().map(|target| target.strip_prefix("/")) {
        Ok(Ok(target)) => root.join(target),
        _ => joined,
    }
}

/// Some files as they were at one moment. It follows links, so a rename behind one counts as a change.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Stamps(Vec<(PathBuf, Option<[i64; 4]>)>);

impl Stamps {
    /// Call it before reading the file, so that no change falls in between.
    pub(crate) fn add(&mut self, path: &Path) {
        self.0.push((path.into(), stamp(path)));
    }

    pub(crate) fn changed(&self) -> bool {
        self.0.iter().any(|(path, old)| stamp(path) != *old)
    }
}

fn stamp(path: &Path) -> Option<[i64; 4]> {
    fs::metadata(path).ok().map(|it| [it.ino().cast_signed(), it.size().cast_signed(), it.ctime(), it.ctime_nsec()])
}
