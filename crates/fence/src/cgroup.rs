//! Searches the node's cgroups.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

/// Version 2 is at the first, or at the second on a host that has version 1 too.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
/// Services and the cgroup of all pods are near the top, and a pod's process is a few levels below.
const MOST_VISITED: usize = 2048;

/// Those below the root, the nearest first. There are none without version 2.
pub fn cgroups() -> impl Iterator<Item = PathBuf> {
    let mut mounts = MOUNTS.map(Path::new).into_iter();
    let root = mounts.find(|mount| mount.join("cgroup.controllers").exists());
    root.into_iter().flat_map(top_down).skip(1)
}

/// One that `is_named_right`, and has one of `processes`. A name alone could be that of the cgroup
/// of another node, whose kernel this one shares.
pub(crate) fn find(is_named_right: fn(&str) -> bool, processes: &BTreeSet<i32>) -> Option<PathBuf> {
    let has_one = |cgroup: PathBuf| {
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        let mut members = members.lines().filter_map(|pid| pid.parse().ok());
        members.any(|pid| processes.contains(&pid))
    };
    cgroups().find(|cgroup| {
        let name = cgroup.file_name().and_then(|name| name.to_str());
        name.is_some_and(is_named_right) && top_down(cgroup).any(has_one)
    })
}

fn top_down(top: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut queue = VecDeque::from([top.to_owned()]);
    let mut room = MOST_VISITED;
    std::iter::from_fn(move || {
        let cgroup = queue.pop_front()?;
        let entries = fs::read_dir(&cgroup).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        for folder in folders.take(room) {
            queue.push_back(folder.path());
            room -= 1;
        }
        Some(cgroup)
    })
}
