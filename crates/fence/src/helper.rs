//! Starts the privileged process, and holds the only way to reach it.

use std::ffi::CStr;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::message::{Fault, code};
use crate::privileges::may_fence;

pub(crate) const NAME: &CStr = c"lifeline-fence";
/// It changes with any of this crate's source. It is the last word of a helper's command line.
const REVISION: &str = env!("HELPER_REVISION");

/// A helper ends when it reads the end of its channel, and a stopped one must be woken for that. It
/// has another user, so the proxy may send it no signal but this one, even by dying.
pub(crate) const WAKE: Signal = Signal::CONT;

/// Whether that proxy has a helper of another revision. Only a restart can replace it, since the
/// proxy has given up the right to start one.
pub fn has_outdated_helper(proxy: i32) -> bool {
    let processes = procfs::process::all_processes().into_iter().flatten();
    processes.flatten().any(|process| {
        let is_its_helper = |stat: procfs::process::Stat| {
            stat.ppid == proxy && stat.comm.as_bytes() == NAME.to_bytes()
        };
        let is_outdated = |words: Vec<String>| words.last().is_some_and(|last| last != REVISION);
        process.stat().is_ok_and(is_its_helper) && process.cmdline().is_ok_and(is_outdated)
    })
}

/// Dropping it ends the process, and the table with it.
pub struct Helper {
    /// One of a pair of sockets. It has no name, so no other process can connect.
    channel: UnixStream,
    process: Pid,
}

impl Helper {
    /// Runs this same program as `name subcommand REVISION`, which must call [`crate::serve`].
    pub fn start(name: &str, subcommand: &str) -> Result<Helper, Fault> {
        if !may_fence() {
            return Err(Fault::NoCapability);
        }
        Helper::spawn(name, subcommand).map_err(|error| Fault::NotStarted(code(error)))
    }

    fn spawn(name: &str, subcommand: &str) -> io::Result<Helper> {
        let (channel, theirs) = UnixStream::pair()?;
        let theirs = OwnedFd::from(theirs);
        // The link holds, even if a package has replaced the file.
        let process = Command::new("/proc/self/exe")
            .arg0(name)
            .args([subcommand, REVISION])
            .env_clear()
            .stdin(theirs.try_clone()?)
            .stdout(theirs)
            .spawn()?;
        Ok(Helper {
            channel,
            process: Pid::from_child(&process),
        })
    }

    /// Its process and its channel, which both outlast an `exec` of this process.
    pub fn parts(&self) -> (i32, RawFd) {
        (self.process.as_raw_pid(), self.channel.as_raw_fd())
    }

    pub fn from_parts(pid: i32, channel: OwnedFd) -> Option<Helper> {
        Some(Helper {
            channel: channel.into(),
            process: Pid::from_raw(pid)?,
        })
    }

    /// Each [`crate::Order`] that is written to it gets one [`crate::HelperReply`]. It does not block.
    pub fn channel(&self) -> io::Result<UnixStream> {
        self.channel.set_nonblocking(true)?;
        self.channel.try_clone()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let process = self.process;
        _ = self.channel.shutdown(Shutdown::Both);
        _ = kill_process(process, WAKE);
        // Its exit waits for any transaction of kube-proxy's, and the caller must not.
        let reap = move || waitpid(Some(process), WaitOptions::empty());
        _ = std::thread::Builder::new().spawn(reap);
    }
}
