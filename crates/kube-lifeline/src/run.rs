//! `run`: starts the proxy, and answers signals and systemd.

mod balancers;
mod blocking;
mod config_in_force;
mod fence;
mod handover;
mod lasting;
mod listeners;
mod port_state;
mod running;
mod successor;
mod survey;

use std::time::Duration;

use lifeline_problem::{OrProblem, Problem};
use lifeline_terminal::exit::Error;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

pub(crate) use self::fence::{USER_VARIABLE, serve_as_helper};
use self::running::Running;
pub(crate) use self::successor::stand_trial;
use crate::config::Flags;

pub(crate) async fn run(flags: Flags) -> Result<(), Error> {
    let listen_for =
        |kind| signal(kind).or_problem("cannot handle signals", "check the limit on open files");
    let hangup = listen_for(SignalKind::hangup())?;
    let upgrade = listen_for(SignalKind::user_defined2())?;
    let mut terminate = listen_for(SignalKind::terminate())?;
    let mut interrupt = listen_for(SignalKind::interrupt())?;
    lifeline_proxy::unblock_signals();

    let (mut running, control, _log) = Running::start(flags).await?;
    notify(NotifyState::Ready);
    let watched = sd_notify::watchdog_enabled().is_some();
    let control = tokio::task::spawn_local(control.run(move || {
        if watched {
            notify(NotifyState::Watchdog);
        }
    }));
    let delay = tokio::select! {
        _ = control => {
            let help = "restart the proxy, and report this with its log";
            return Err(Problem::new("the control loop has crashed", help).into());
        }
        never = running.maintain(hangup, upgrade) => match never {},
        _ = terminate.recv() => running.shutdown_delay(),
        _ = interrupt.recv() => Duration::ZERO,
    };
    notify(NotifyState::Stopping);
    info!("stopping");
    if !delay.is_zero() {
        let allowance = delay + Duration::from_secs(5);
        notify(NotifyState::ExtendTimeoutUsec(
            allowance.as_micros().try_into().unwrap_or(u32::MAX),
        ));
        // A second signal ends it at once.
        tokio::select! {
            () = running.drain(delay) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
    Ok(())
}

/// Without systemd there is no one to tell. With it, a lost message ends in a restart, which is
/// all that could be done.
fn notify(state: NotifyState<'_>) {
    _ = sd_notify::notify(&[state]);
}
