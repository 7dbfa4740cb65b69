//! The network namespaces that `/proc` shows to a process with no privilege.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Far more than a node's pods may have between them.
const MOST_PROCESSES: usize = 1 << 17;

/// The processes of each, by a number that stands for it.
pub fn processes_by_namespace() -> BTreeMap<u64, Vec<i32>> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut namespaces = BTreeMap::<_, Vec<_>>::new();
    for pid in pids.take(MOST_PROCESSES) {
        if let Some(namespace) = namespace_of(pid) {
            namespaces.entry(namespace).or_default().push(pid);
        }
    }
    namespaces
}

/// Only a debugger may read the link `ns/net`. But each namespace has its own inode here.
pub fn namespace_of(pid: impl Display) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{pid}/net/tcp")).ok()?.ino())
}
