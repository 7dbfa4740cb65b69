//! Brings the fence's drop-in up to date when a package is upgraded. `install` wrote it, so the
//! package does not replace it.

use lifeline_problem::Problem;

use super::disk::write;
use super::record::{Change, Record};
use super::systemd;
use crate::systemctl::systemctl;

/// Says whether it has changed. One that has been edited stays as it is.
pub fn refresh_fence_drop_in() -> Result<bool, Problem> {
    let (path, text) = systemd::fence_drop_in();
    let Some(mut record) = Record::load().ok().flatten() else {
        return Ok(false);
    };
    let mut recorded = record.files.iter();
    let is_ours = recorded.any(|change| change.path == path && !change.is_edited_since());
    let changes = Change::for_each([(path.clone(), text.clone())]);
    let Some(change) = changes.first().filter(|_| is_ours && path.exists()) else {
        return Ok(false);
    };
    record.add(change);
    record.save()?;
    write(&path, text.as_bytes(), 0o644)?;
    systemctl(&["daemon-reload"])?;
    Ok(true)
}
