//! `mirror`: the process that copies for the proxy the few files that it needs.

use std::path::PathBuf;

use lifeline_node::install::Record;
use lifeline_node::mirror::{BETWEEN_CHECKS, Mirror, Sources};
use lifeline_problem::{OrProblem, Problem};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Flags;

pub(crate) async fn keep(folder: PathBuf, flags: &Flags) -> Result<(), Problem> {
    let listen_for =
        |kind| signal(kind).or_problem("cannot handle signals", "check the limit on open files");
    // As a container's first process, it would otherwise ignore this one.
    let mut terminate = listen_for(SignalKind::terminate())?;
    // From `killall`, these are meant for the proxy.
    let _ignored = [
        listen_for(SignalKind::hangup())?,
        listen_for(SignalKind::user_defined2())?,
    ];

    let mut mirror = Mirror::new(folder, flags.path().into());
    let mut was_failing = false;
    loop {
        let result = mirror
            .refresh(|| sources(flags))
            .and_then(|()| mirror.beat());
        if let Err(error) = &result
            && !was_failing
        {
            eprintln!("cannot write the copies, and trying again: {error}");
        }
        was_failing = result.is_err();
        if tokio::time::timeout(BETWEEN_CHECKS, terminate.recv())
            .await
            .is_ok()
        {
            return Ok(());
        }
    }
}

/// With a broken config, it does not go by the proxy's last good one. The proxy can write that, and
/// so could ask for any file.
fn sources(flags: &Flags) -> Sources {
    let config = flags.load().unwrap_or_else(|_| {
        let mut config = flags.given.clone();
        let installed = || Record::load().ok()??.kubeconfig;
        config.kubeconfig = config.kubeconfig.or_else(installed);
        config
    });
    Sources {
        host: config.host(),
        kubeconfig: config.kubeconfig,
    }
}
