//! What a confined proxy is told of the files that it may not read even in copy.
//!
//! An apiserver's manifest and the install's record can hold secrets, so the mirror has only what
//! follows from them.

use lifeline_files::{Host, file};
use serde::de::DeserializeOwned;

pub(crate) const APISERVER: &str = "apiserver.json";
pub(crate) const INSTALLED: &str = "installed.json";

pub(crate) fn mirrored_or<T: DeserializeOwned>(
    host: &Host,
    name: &str,
    from_originals: impl FnOnce() -> Option<T>,
) -> Option<T> {
    let Some(folder) = &host.mirror else {
        return from_originals();
    };
    serde_json::from_slice(&file::read(&folder.join(name), file::LARGEST).ok()?).ok()
}
