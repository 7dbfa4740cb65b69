//! The start of a connection, until the backend's first byte. Up to then, a ClientHello can still go elsewhere.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use lifeline_policy::{Event, Hello, PATIENCE};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::Closed;
use super::dial::dial;
use super::flow::Lease;
use super::relay;
use crate::shared::Shared;
use crate::sys;

const LOOK_AGAIN: Duration = Duration::from_millis(25);
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

pub(super) struct Greeted {
    pub(super) lease: Lease,
    /// Whether the backend has answered a ClientHello with its side of the handshake.
    pub(super) handshaking: bool,
}

pub(super) async fn establish(shared: &Rc<Shared>, client: &Rc<TcpStream>) -> Result<Greeted, Closed> {
    let mut hello = Vec::new();
    let mut left = None;
    loop {
        let lease = Lease::new(shared.clone(), client.clone(), dial(shared, left).await.ok_or(Closed::NoBackend)?);
        let may_replay = left.is_none();
        let closed = tokio::select! {
            biased;
            cause = lease.until_cut() => Closed::Cut(cause),
            result = greet(&lease, &mut hello, may_replay) => match result {
                Ok(handshaking) => {
                    lease.sent.set(0);
                    return Ok(Greeted { lease, handshaking });
                }
                Err(closed) => closed,
            },
        };
        sys::reset_on_close(&lease.backend);
        if !may_replay || closed == Closed::ClientReset || Hello::of(&hello) == Hello::Other {
            return Err(closed);
        }
        shared.meters.replays.inc();
        left = Some(lease.address);
    }
}

/// Forwards the client's first bytes and keeps them in `hello`, until a replay can no longer be wanted.
async fn greet(lease: &Lease, hello: &mut Vec<u8>, may_replay: bool) -> Result<bool, Closed> {
    let mut forwarded = 0;
    let mut first = [0];
    let mut overdue = pin!(sleep(PATIENCE));
    loop {
        if forwarded < hello.len() {
            lease.note_sent(hello.len() - forwarded);
            relay::Pump::upward(lease).write_all(&hello[forwarded..]).await?;
            forwarded = hello.len();
            overdue.as_mut().reset(Instant::now() + PATIENCE);
        }
        let kind = Hello::of(hello);
        if kind == Hello::Other {
            return Ok(false);
        }
        tokio::select! {
            biased;
            peeked = lease.backend.peek(&mut first) => return match peeked {
                Ok(0) if may_replay => Err(Closed::BackendReset),
                Ok(_) => Ok(kind == Hello::Whole && first == [TLS_HANDSHAKE_RECORD]),
                Err(error) => Err(Closed::by_backend(&error)),
            },
            more = relay::read_into(&lease.client, hello) => {
                if more.map_err(|_| Closed::ClientReset)? == 0 {
                    return Ok(false);
                }
            }
            () = &mut overdue, if kind == Hello::Whole && may_replay => {
                if lease.shared.routes.load().should_leave(lease.address) {
                    return Err(Closed::BackendReset);
                }
                lease.shared.tell(Event::HelloUnanswered(lease.address));
                overdue.as_mut().reset(Instant::now() + LOOK_AGAIN);
            }
        }
    }
}
