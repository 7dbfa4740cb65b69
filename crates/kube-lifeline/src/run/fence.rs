//! Splits the process in two: a helper that may change the firewall, and a proxy that may not.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use lifeline_fence::{Fault, Helper, Privileges};
use lifeline_node::fence::{OWN_PACKETS, PODS};
use lifeline_problem::{OrProblem, Problem};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::{FENCE_HELPER, PROGRAM};
use crate::config::Config;

/// A pod with the fence sets it to a number. That pod shares the host's processes, and root could
/// signal any of them.
pub(crate) const USER_VARIABLE: &str = "KUBE_LIFELINE_USER";
const WRITABLE_BY_GROUP: u32 = 0o020;

/// Starts the helper if the config wants a fence. Call it before any other thread exists.
pub(super) fn split_off(config: &Config) -> Result<Option<Result<Helper, Fault>>, Problem> {
    if !config.fence() {
        // Nothing has been promised, so a sandbox that forbids this must not stop the proxy.
        _ = Privileges::WithoutFence.keep_only();
        return Ok(None);
    }
    let helper = Helper::start(PROGRAM, FENCE_HELPER);
    leave_root(config)?;
    Privileges::BesideHelper.keep_only().or_problem(
        "cannot give up the fence's capabilities",
        "allow the system call capset, or turn the fence off",
    )?;
    Ok(Some(helper))
}

/// It stays in root's group, by which it reaches its state folder and the mirror's copies.
fn leave_root(config: &Config) -> Result<(), Problem> {
    let Ok(user) = std::env::var(USER_VARIABLE) else {
        return Ok(());
    };
    let what = format!("cannot become the user that {USER_VARIABLE} names");
    let user = user.parse().or_problem(&what, "set it to a number")?;
    if let Some(folder) = &config.state_dir
        && let Ok(found) = fs::metadata(folder)
    {
        let mode = found.permissions().mode() | WRITABLE_BY_GROUP;
        // If it fails, so will a save, which says so.
        _ = fs::set_permissions(folder, fs::Permissions::from_mode(mode));
    }
    lifeline_fence::become_user(user).or_problem(what, "add SETUID to the pod's capabilities")
}

/// The helper's whole life.
pub(crate) fn serve_as_helper() -> Result<(), Problem> {
    // From `killall`, these are meant for the proxy, and must not end the fence.
    let _ignored = [SignalKind::hangup(), SignalKind::user_defined2()].map(signal);
    lifeline_fence::serve(OWN_PACKETS, PODS).or_problem(
        "the fence's helper has failed",
        "restart the proxy, and report this with its log",
    )
}
