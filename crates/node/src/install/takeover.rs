//! Moves the kubelet's port from an old proxy's static pod to kube-lifeline, and back.
//!
//! Two listeners cannot have the port at once, so clients that come in between are held.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use lifeline_client::names::Upstream;
use lifeline_fence::Hold;
use lifeline_problem::Problem;
use serde::{Deserialize, Serialize};

use super::disk::{read_exactly, remove, write};
use super::old_proxy::OldProxy;
use super::systemd;
use crate::port::is_listened_on;
use crate::systemctl::{KUBELET, is_active};

/// A kubelet that misses the change finds it within 20 s, and gives a pod 30 s to stop.
const LONGEST_STOP: Duration = Duration::from_secs(60);
/// The kubelet has no proxy meanwhile, and its node must not go NotReady.
const LONGEST_START: Duration = Duration::from_secs(25);
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);
const ONE_REQUEST: Duration = Duration::from_millis(300);
/// The old proxy would cut a connection that it took just before its end. If it is slower to stop
/// than this, that is the lesser harm.
const LONGEST_HOLD: Duration = Duration::from_millis(2500);

/// The old proxy's manifest, as it was.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Displaced {
    pub(super) manifest: PathBuf,
    /// Where the kubelet dialled it.
    listen: SocketAddr,
    text: String,
    mode: u32,
}

impl Displaced {
    pub(super) fn read(old: &OldProxy) -> Result<Displaced, Problem> {
        let manifest = &old.manifest;
        Ok(Displaced {
            manifest: manifest.clone(),
            listen: old.listeners[0],
            text: read_exactly(manifest)?,
            mode: fs::metadata(manifest).map_or(0o644, |file| file.mode() & 0o7777),
        })
    }

    /// As its config lists them now. Empty if that cannot be read.
    pub(super) fn masters(&self) -> Vec<Upstream> {
        let old = OldProxy::described(&self.manifest, &self.text, self.listen.port());
        old.map(|old| old.masters).unwrap_or_default()
    }

    /// Record it first, and enable the units.
    pub(super) async fn give_way(&self) -> Result<(), Problem> {
        let listen = self.listen;
        // Without nftables, clients are refused for that moment.
        let _refusals = Hold::refused(listen.port());
        let mut all = hold_newcomers(listen).await;
        let _fallback = systemd::SocketRetry::start()?;
        remove(&self.manifest)?;
        let start = Instant::now();
        let has_gone = comes_true(LONGEST_STOP, || {
            all.take_if(|_| start.elapsed() > LONGEST_HOLD);
            !is_listened_on(listen) || systemd::socket_is_active()
        });
        if !has_gone.await {
            return Err(Problem::new(
                format!("the old proxy still holds {listen}, though its manifest was removed"),
                "see that the kubelet runs, and that nothing else starts that proxy",
            ));
        }
        systemd::start_proxy()
    }

    /// If the old proxy does not come up, kube-lifeline takes the port again.
    pub(super) async fn bring_back(&self) -> Result<(), Problem> {
        let listen = self.listen;
        let _refusals = Hold::refused(listen.port());
        let all = hold_newcomers(listen).await;
        // Before the stop, so that the kubelet has something to dial even if this process is killed.
        if !self.manifest.exists() {
            write(&self.manifest, self.text.as_bytes(), self.mode)?;
        }
        if systemd::proxy_is_active() {
            systemd::stop_proxy()?;
        }
        drop(all);
        // A kubelet that is stopped starts the pod before it needs it.
        if !is_active(KUBELET) || comes_true(LONGEST_START, || is_listened_on(listen)).await {
            return Ok(());
        }
        remove(&self.manifest)?;
        systemd::start_proxy()?;
        Err(Problem::new(
            format!(
                "the proxy of {} did not come up, so kube-lifeline has {listen} again",
                self.manifest.display()
            ),
            "see `journalctl -u kubelet` for why, such as a missing image or config, and try again",
        ))
    }
}

/// Returns once those that have just come have had time for a request.
async fn hold_newcomers(listen: SocketAddr) -> Option<Hold> {
    let hold = Hold::all(listen.port()).ok()?;
    tokio::time::sleep(ONE_REQUEST).await;
    Some(hold)
}

async fn comes_true(within: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + within;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
    true
}
