//! Tries the binary that is now at the proxy's path, and then becomes it.

use std::ffi::OsStr;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use lifeline_files::Stamps;
use lifeline_problem::{OrProblem, Problem};
use lifeline_terminal::exit::Error;
use lifeline_terminal::screen;
use rustix::fs::{MemfdFlags, memfd_create};

use super::handover::{self, Handover};
use crate::cli::TRIAL;
use crate::config::Flags;

/// The last line of a trial that has passed. A program that merely exits with 0 does not say it.
const CONSENT: &str = "can take over";
/// Enough for the mirror to fill.
pub(super) const LONGEST_TRIAL: Duration = Duration::from_secs(8);
const LONGEST_ANSWER: u64 = 4 << 10;
const PUT_ONE_THERE: &str = "put a working kube-lifeline for this machine there";

/// The path that this process was started by. A link stays one, since it may be turned to a new
/// file.
pub(super) fn own_path() -> PathBuf {
    let path = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    let is_descriptor = path.starts_with("/proc") || path.starts_with("/dev");
    let real = std::env::current_exe().ok().filter(|_| is_descriptor);
    real.or(std::path::absolute(path).ok()).unwrap_or_default()
}

/// The new binary's side of [`try_out`].
pub(crate) fn stand_trial(flags: &Flags) -> Result<(), Error> {
    let handover = Handover::read(io::stdin())?;
    if lifeline_fence::has_outdated_helper(parent_id().cast_signed()) {
        let what = "it has a new helper for the fence, which only a restart can start";
        return Err(Problem::new(what, "restart the proxy instead").into());
    }
    lifeline_node::mirror::wait_until_filled(&flags.given.host());
    flags.load()?;
    flags.over_text(&handover.config)?;
    screen::print(&format!("{CONSENT}\n"));
    Ok(())
}

/// Has it read `sample` and the config. Gives the binary as it was then. This blocks.
pub(super) fn try_out(sample: &Handover) -> Result<Stamps, Problem> {
    let mut tried = Stamps::default();
    tried.add(&sample.program);
    let (succeeded, output) = run_trial(sample).or_problem("it does not run", PUT_ONE_THERE)?;
    let line = |start| output.lines().find_map(|line| line.strip_prefix(start));
    match (line("error: "), line("help: ")) {
        _ if succeeded && output.lines().last() == Some(CONSENT) => Ok(tried),
        (Some(what), Some(help)) => Err(Problem::new(what, help)),
        // The command line's parser has refused the trial, or a flag.
        (Some(what), None) => Err(Problem::new(
            format!("it is too old to take over ({what})"),
            "restart the proxy instead",
        )),
        _ => Err(Problem::new(
            "it is broken, or is not kube-lifeline",
            PUT_ONE_THERE,
        )),
    }
}

fn run_trial(sample: &Handover) -> io::Result<(bool, String)> {
    // Unlike a pipe, a file cannot be held open by something that the program leaves behind.
    let mut answer = std::fs::File::from(memfd_create("answer", MemfdFlags::CLOEXEC)?);
    let mut child = Command::new(&sample.program)
        .arg(TRIAL)
        .args(std::env::args_os().skip(2))
        .env_remove(handover::VARIABLE)
        .env_remove("NOTIFY_SOCKET")
        .stdin(sample.write()?)
        .stdout(Stdio::from(answer.try_clone()?))
        .stderr(Stdio::from(answer.try_clone()?))
        .spawn()?;
    let deadline = Instant::now() + LONGEST_TRIAL;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if Instant::now() > deadline {
            child.kill().and_then(|()| child.wait())?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    let mut output = Vec::new();
    answer.rewind()?;
    answer.take(LONGEST_ANSWER).read_to_end(&mut output)?;
    Ok((status.success(), String::from_utf8_lossy(&output).into()))
}

/// Returns only if it has failed, and then nothing has changed.
pub(super) fn become_it(handover: &Handover, tried: &Stamps) -> Problem {
    let file = match handover.write() {
        Ok(file) => file,
        Err(error) => return Problem::new(error, "check the limits on memory and open files"),
    };
    if tried.changed() {
        return Problem::new("it has been replaced again", "ask once more");
    }
    let mut descriptors = handover.proxy.descriptors();
    descriptors.extend(handover.listeners.iter().filter_map(|each| each.socket));
    descriptors.push(file.as_raw_fd());
    let mut arguments = std::env::args_os();
    let mut command = Command::new(&handover.program);
    command
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .env(handover::VARIABLE, file.as_raw_fd().to_string());
    Problem::new(
        lifeline_proxy::exec(&mut command, &descriptors),
        PUT_ONE_THERE,
    )
}
