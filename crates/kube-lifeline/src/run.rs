//! `run`: starts the proxy, and answers signals and systemd.

mod listeners;
mod log;

use std::net::SocketAddr;
use std::time::Duration;

use lifeline_proxy::{Control, Handle, Task};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use self::listeners::Listeners;
use self::log::Log;
pub(crate) use self::log::dropped_lines;
use crate::admin;
use crate::config::{Choices, Flags};
use crate::error::{Error, OrError};

/// How soon the proxy gives way when this host is made a master.
const CLAIM_CHECK: Duration = Duration::from_secs(5);

pub(crate) async fn run(flags: &Flags) -> Result<(), Error> {
    let listen_for = |kind| signal(kind).or_error("cannot handle signals", "check the limit on open files");
    let mut hangup = listen_for(SignalKind::hangup())?;
    let mut terminate = listen_for(SignalKind::terminate())?;
    let mut interrupt = listen_for(SignalKind::interrupt())?;

    let choices = flags.load()?;
    let mut listeners = Listeners::inherit()?;
    let addresses = listeners.bind(&choices)?;
    let _log = Log::start(choices.log_format.unwrap_or_default());
    info!(version = env!("CARGO_PKG_VERSION"), listen = ?addresses, "listening");
    let (control, handle) = Control::new(choices.options(addresses));
    listeners.serve(&handle)?;
    let mut running = Running { admin: start_admin(&choices, &handle), choices, handle, listeners };
    notify(NotifyState::Ready);

    let watched = sd_notify::watchdog_enabled().is_some();
    let mut control = tokio::task::spawn_local(control.run(move || _ = watched.then(|| notify(NotifyState::Watchdog))));
    let mut claim_check = tokio::time::interval(CLAIM_CHECK);
    loop {
        tokio::select! {
            _ = &mut control => return Err(Error::new("the control loop has crashed", "restart the proxy, and report this with its log")),
            _ = claim_check.tick() => running.listeners.check_unclaimed(&running.choices)?,
            _ = hangup.recv() => match running.reload(flags) {
                Ok(()) => info!("reloaded the config"),
                Err(Error { what, help, .. }) => error!(problem = what, help, "the config is not reloaded, and nothing has changed"),
            },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    notify(NotifyState::Stopping);
    info!("stopping");
    Ok(())
}

struct Running {
    choices: Choices,
    handle: Handle,
    listeners: Listeners,
    admin: Option<(SocketAddr, Task)>,
}

impl Running {
    fn reload(&mut self, flags: &Flags) -> Result<(), Error> {
        let choices = flags.load()?;
        self.handle.configure(choices.options(self.listeners.bind(&choices)?));
        self.listeners.serve(&self.handle)?;
        if choices.admin() != self.admin.as_ref().map(|(address, _)| *address) {
            self.admin = start_admin(&choices, &self.handle);
        }
        if choices.log_format.unwrap_or_default() != self.choices.log_format.unwrap_or_default() {
            warn!("log-format changes at the next start");
        }
        self.choices = choices;
        Ok(())
    }
}

fn start_admin(choices: &Choices, handle: &Handle) -> Option<(SocketAddr, Task)> {
    choices.admin().map(|address| (address, Task::spawn(admin::serve(address, handle.clone()))))
}

/// Without systemd there is no one to tell. With it, a lost message ends in a restart, which is all that could be done.
fn notify(state: NotifyState<'_>) {
    _ = sd_notify::notify(&[state]);
}
