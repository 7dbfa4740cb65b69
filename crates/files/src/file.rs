//! Bounded reads and atomic writes.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// The most bytes in a config, a kubeconfig, a certificate, a token or a manifest.
pub const LARGEST: u64 = 1 << 20;

pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Without O_NONBLOCK, a FIFO in the file's place would never finish opening.
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let message = format!("it is over the limit of {} MiB", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte order mark. Stray bytes, as in a Latin-1 comment, become U+FFFD.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let bytes = read(path, limit)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Replaces the file, or what it links to, whole or not at all. It keeps its mode and, unless
/// this process may not give files away, its owner.
pub fn write_atomically(path: &Path, bytes: &[u8], mode_if_new: u32) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let folder = path.with_file_name(".");
    // The draft's name is fixed, so that one left by a killed process does not stay for good.
    let name = format!(
        ".{}.kube-lifeline",
        path.file_name().unwrap_or_default().display()
    );
    _ = fs::remove_file(folder.join(&name));
    let mut draft = tempfile::Builder::new()
        .prefix(&name)
        .rand_bytes(0)
        .tempfile_in(&folder)?;

    let mut mode = mode_if_new;
    if let Ok(old) = fs::metadata(&path) {
        mode = old.mode();
        // Only when it differs, because the proxy's unit forbids the call.
        let new = draft.as_file().metadata()?;
        if (old.uid(), old.gid()) != (new.uid(), new.gid()) {
            match fchown(&draft, Some(old.uid()), Some(old.gid())) {
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
                _ => {}
            }
        }
    }
    draft
        .as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    draft.as_file_mut().write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    File::open(folder)?.sync_all()
}
