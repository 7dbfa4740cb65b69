//! Takes in clients while there are descriptors for both of their sides. The rest wait in the kernel's queue.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::connection::Connection;
use crate::shared::Shared;

const AFTER_AN_ERROR: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);
/// A flood of new clients must not hold up those that are connected.
const ACCEPTS_IN_A_TURN: u64 = 16;

pub(crate) async fn accept(shared: Rc<Shared>, listener: TcpListener) {
    let budget = &shared.budget;
    let mut silent_until = Instant::now();
    let mut may_warn = || {
        let due = Instant::now() >= silent_until;
        if due {
            silent_until = Instant::now() + BETWEEN_WARNINGS;
        }
        due
    };
    loop {
        match poll_fn(|cx| if budget.is_full() { Poll::Ready(None) } else { listener.poll_accept(cx).map(Some) }).await
        {
            Some(Ok((client, _))) => {
                Connection::spawn(shared.clone(), client);
                shared.meters.accepted.inc();
                if shared.meters.accepted.get().is_multiple_of(ACCEPTS_IN_A_TURN) {
                    tokio::task::yield_now().await;
                }
            }
            Some(Err(error)) if error.kind() == ErrorKind::ConnectionAborted => {}
            Some(Err(error)) => {
                if may_warn() {
                    warn!(%error, "cannot accept, so new clients wait; check the limits on open files");
                }
                sleep(AFTER_AN_ERROR).await;
            }
            None => {
                if may_warn() {
                    warn!(
                        limit = budget.limit(),
                        "at the connection limit, so new clients wait; raise max-connections and the limit on open files"
                    );
                }
                budget.vacancy.notified().await;
            }
        }
    }
}
