//! `upgrade`: asks the running proxy to become the binary that is now at its path, and waits.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use lifeline_fence::has_outdated_helper;
use lifeline_node::install::{
    has_outdated_unit, refresh_fence_drop_in, restart_mirror, restart_service, service_pid,
};
use lifeline_problem::{OrProblem, Problem};
use lifeline_terminal::exit::{Code, Error};
use lifeline_terminal::screen;
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};

use crate::cli::{PROGRAM, UpgradeArgs};
use crate::conditions::Upgrades;
use crate::{admin, status};

/// Longer than the proxy gives the new binary for its trial.
const LONGEST_WAIT: Duration = Duration::from_secs(15);
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

pub(crate) async fn upgrade(args: &UpgradeArgs) -> Result<(), Error> {
    let address = status::admin_address(&args.proxy);
    if !args.service {
        let address = address?;
        let report = status::fetch(address).await.map_err(|problem| Error {
            problem,
            code: Code::NotRunning,
        })?;
        return Ok(ask(report.proxy.pid as i32, Some(address)).await?);
    }
    let has_new_drop_in = refresh_fence_drop_in()?;
    let Some(pid) = service_pid() else {
        screen::print("The service is not running.\n");
        return Ok(());
    };
    let why = if !can_hand_over(pid) {
        "The running proxy could not hand over"
    } else if has_new_drop_in || has_outdated_unit(pid) {
        "The proxy's unit has changed"
    } else if has_outdated_helper(pid) {
        "The proxy has a new helper for the fence"
    } else {
        ask(pid, address.ok()).await?;
        return Ok(restart_mirror()?);
    };
    restart_service()?;
    screen::print(&format!("{why}, so it has been restarted.\n"));
    Ok(())
}

/// 0.1.0 would die of the signal, as might any process that an impostor on the admin port names.
fn can_hand_over(pid: i32) -> bool {
    let status = Process::new(pid).and_then(|process| process.status());
    let bit = 1 << (Signal::USR2.as_raw() - 1);
    status.is_ok_and(|status| status.name.starts_with(PROGRAM) && status.sigcgt & bit != 0)
}

async fn ask(pid: i32, admin: Option<SocketAddr>) -> Result<(), Problem> {
    let Some(process) = Pid::from_raw(pid).filter(|_| can_hand_over(pid)) else {
        return Err(Problem::new(
            format!("process {pid} cannot hand over: it is too old, or it runs in a container"),
            "restart it instead",
        ));
    };
    let look = async || {
        let report = admin::fetch(admin?).await.ok()?.proxy;
        (report.pid as i32 == pid).then_some((report.upgrades, report.version))
    };
    let before = look().await.map(|(upgrades, _)| upgrades);
    let image = || Process::new(pid).and_then(|process| process.auxv()).ok();
    let old_image = image();
    kill_process(process, Signal::USR2).or_problem("cannot signal the proxy", "use sudo")?;

    let deadline = Instant::now() + LONGEST_WAIT;
    while Instant::now() < deadline && Path::new(&format!("/proc/{pid}")).exists() {
        tokio::time::sleep(BETWEEN_LOOKS).await;
        let version = match (&before, look().await) {
            (Some(before), Some((Upgrades { done, .. }, version))) if done > before.done => version,
            (Some(before), Some((now, _))) if now.refused > before.refused => {
                return Err(now
                    .problem
                    .unwrap_or(Problem::bare("the upgrade is refused")));
            }
            // With no admin listener, only the addresses of a new program show the `exec`.
            (None, _) if image() != old_image && can_hand_over(pid) => "the new binary".into(),
            _ => continue,
        };
        let version = lifeline_problem::plain(&version);
        screen::print(&format!(
            "Upgraded to {version}, with every connection kept.\n"
        ));
        return Ok(());
    }
    Err(Problem::new(
        "the proxy has not upgraded",
        "its log says why",
    ))
}
