//! Splits the process in two: a helper that may change the firewall, and a proxy that may not.

use lifeline_fence::{Fault, Helper, Privileges};
use lifeline_node::fence::OWN_PACKETS;
use lifeline_problem::{OrProblem, Problem};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::{FENCE_HELPER, PROGRAM};
use crate::config::Config;

/// Starts the helper if the config wants a fence. Call it before any other thread exists.
pub(super) fn split_off(config: &Config) -> Result<Option<Result<Helper, Fault>>, Problem> {
    if !config.fence() {
        // Nothing has been promised, so a sandbox that forbids this must not stop the proxy.
        _ = Privileges::WithoutFence.keep_only();
        return Ok(None);
    }
    let helper = Helper::start(PROGRAM, FENCE_HELPER);
    Privileges::BesideHelper.keep_only().or_problem(
        "cannot give up the fence's capabilities",
        "allow the system call capset, or turn the fence off",
    )?;
    Ok(Some(helper))
}

/// The helper's whole life.
pub(crate) fn serve_as_helper() -> Result<(), Problem> {
    // From `killall`, these are meant for the proxy, and must not end the fence.
    let _ignored = [SignalKind::hangup(), SignalKind::user_defined2()].map(signal);
    lifeline_fence::serve(OWN_PACKETS).or_problem(
        "the fence's helper has failed",
        "restart the proxy, and report this with its log",
    )
}
