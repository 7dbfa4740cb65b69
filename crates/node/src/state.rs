//! Whether the proxy could write to its state folder.

use std::io;
use std::path::Path;

use lifeline_problem::Problem;
use rustix::fs::{Access, AtFlags, CWD, accessat, statvfs};
use rustix::io::Errno;

/// It writes nothing. The next save may be months away, and come in the middle of a roll.
pub fn check(folder: &Path) -> Result<(), Problem> {
    let may_write = accessat(CWD, folder, Access::WRITE_OK, AtFlags::empty());
    let fault = match may_write.and_then(|()| statvfs(folder)) {
        // A file system that has no fixed size gives a total of zero.
        Ok(disk) if disk.f_blocks > 0 && disk.f_bavail == 0 => Errno::NOSPC,
        Ok(disk) if disk.f_files > 0 && disk.f_favail == 0 => Errno::NOSPC,
        // The first save makes the folder.
        Ok(_) | Err(Errno::NOENT) => return Ok(()),
        Err(fault) => fault,
    };
    Err(explain(folder, &fault.into()))
}

pub fn explain(path: &Path, error: &io::Error) -> Problem {
    Problem::new(
        format!(
            "cannot save the masters' addresses in {}: {error}",
            path.display()
        ),
        "make room on that disk and make it writable, or a restart may find no master",
    )
}
