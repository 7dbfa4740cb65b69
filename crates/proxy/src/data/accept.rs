//! Takes in every client at once, even at the limit. In the kernel's queue, the kubelet would wait
//! behind whoever has filled it.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use lifeline_client::tcp;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::connection::ClientConnection;
use super::path::DataPath;
use crate::closed::Closed;
use crate::peer;

const AFTER_AN_ERROR: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);
/// A flood of new clients must not hold up those that are connected.
const ACCEPTS_IN_A_TURN: u64 = 16;

pub(crate) async fn accept(path: Rc<DataPath>, listener: TcpListener) {
    let mut silent_until = Instant::now();
    let mut may_warn = || {
        let due = Instant::now() >= silent_until;
        if due {
            silent_until = Instant::now() + BETWEEN_WARNINGS;
        }
        due
    };
    loop {
        match listener.accept().await {
            Ok((client, _)) if path.resources.is_full() => {
                if may_warn() {
                    warn!(
                        limit = path.resources.limit(),
                        "at the connection limit, so whoever holds the most waits or gives way; \
                         see `kube-lifeline status`"
                    );
                }
                admit_at_the_limit(&path, client);
                // A displaced connection gives its descriptors back only when its task has run.
                tokio::task::yield_now().await;
            }
            Ok((client, _)) => {
                ClientConnection::spawn(path.clone(), client);
                if path
                    .metrics
                    .accepted
                    .get()
                    .is_multiple_of(ACCEPTS_IN_A_TURN)
                {
                    tokio::task::yield_now().await;
                }
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if may_warn() {
                    warn!(%error, "cannot accept, so new clients wait; check the limits on open files");
                }
                sleep(AFTER_AN_ERROR).await;
            }
        }
    }
}

fn admit_at_the_limit(path: &Rc<DataPath>, client: TcpStream) {
    if peer::tenant_of(&client).is_some_and(|tenant| path.clients.displace_for(tenant)) {
        path.metrics.count_closed(Closed::OverShare);
        ClientConnection::spawn(path.clone(), client);
    } else if path.resources.has_room_to_wait() {
        ClientConnection::spawn_waiting(path.clone(), client);
    } else {
        tcp::reset_on_close(&client);
        path.metrics.accepted.inc();
        path.metrics.count_closed(Closed::OverShare);
    }
}
