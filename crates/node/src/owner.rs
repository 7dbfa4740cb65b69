//! Tells which process holds a socket, by the socket's cgroup. Unlike a search of each process's
//! descriptors, that needs no privilege.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;

use lifeline_fence::cgroups;
use lifeline_problem::plain;

use crate::proc;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    /// A program's, or a systemd service's.
    pub name: String,
    pub pid: Option<i32>,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "{}[{pid}]", self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl Owner {
    /// A process that is alone in the cgroup, or else the service that the cgroup belongs to.
    pub fn of_cgroup(id: u64) -> Option<Owner> {
        // A cgroup's id is its folder's inode number.
        let folder = cgroups().find(|folder| folder.metadata().is_ok_and(|it| it.ino() == id))?;
        let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
        if let Some(pid) = proc::only_member(&members) {
            return Owner::of_process(pid);
        }
        let unit = folder.file_name()?.to_str()?;
        unit.ends_with(".service").then(|| Owner {
            name: plain(unit),
            pid: None,
        })
    }

    pub(crate) fn of_process(pid: i32) -> Option<Owner> {
        let command = fs::read(format!("/proc/{pid}/comm")).ok()?;
        Some(Owner {
            name: proc::program_name(&command),
            pid: Some(pid),
        })
    }

    /// Whether it is this program, or the service of that name.
    pub fn is(&self, program: &str) -> bool {
        self.name.strip_suffix(".service").unwrap_or(&self.name) == program
    }
}
