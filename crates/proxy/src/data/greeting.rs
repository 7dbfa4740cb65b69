//! The start of a connection, until the backend's first byte. Up to then, the policy's
//! [`Greeting`] can still send a ClientHello elsewhere.

use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use lifeline_client::tcp;
use lifeline_policy::{Event, Greeting, GreetingStep, Hello};
use tokio::time::{Instant, sleep, timeout};

use super::clients::ClientState;
use super::dial::{DialFailure, dial};
use super::flow::Flow;
use super::path::DataPath;
use super::relay::{self, Direction, Pump};
use crate::closed::Closed;

/// A client on this node sends its ClientHello at once, if it has one to send.
const WAIT_FOR_HELLO: Duration = Duration::from_secs(1);

pub(super) struct Greeted {
    pub(super) flow: Rc<Flow>,
    pub(super) handshake: ServerHello,
}

pub(super) enum ServerHello {
    /// The backend has answered a ClientHello with its side of the handshake.
    Answered,
    NotSeen,
}

/// `carried` is a flow that the last binary had opened, and had given all of the hello so far.
pub(super) async fn establish(
    path: &DataPath,
    state: &ClientState,
    mut carried: Option<Rc<Flow>>,
) -> Result<Greeted, Closed> {
    let mut greeting = Greeting::default();
    loop {
        let (flow, forwarded) = match carried.take() {
            Some(flow) => (flow, state.with_hello(<[u8]>::len)),
            None => {
                let dialled = match dial(path, greeting.dial(path.clock.now())).await {
                    Ok(dialled) => dialled,
                    Err(DialFailure::TimedOut) => return Err(Closed::NoBackend),
                    Err(DialFailure::AllDown) => return Err(refuse(state).await),
                };
                _ = tcp::make_prompt(&dialled.stream);
                (Flow::open(state.client.clone(), dialled, &path.notices), 0)
            }
        };
        state.flow.replace(Rc::downgrade(&flow));
        let result = tokio::select! {
            biased;
            closed = flow.until_ended() => Err(closed),
            result = greet(path, &flow, &greeting, state, forwarded) => result,
        };
        let closed = match result {
            Ok(handshake) => {
                flow.sent.set(0);
                state.hello.take();
                return Ok(Greeted { flow, handshake });
            }
            Err(closed) => closed,
        };
        tcp::reset_on_close(&flow.backend);
        if matches!(closed, Closed::ClientReset | Closed::OverShare)
            || !greeting.leave(flow.address, state.with_hello(Hello::of))
        {
            return Err(closed);
        }
        path.metrics.replays.inc();
    }
}

/// Answers the ClientHello with an alert, which a client takes as final. A refusal would do the
/// same, but its connection has been accepted already.
async fn refuse(state: &ClientState) -> Closed {
    // Closing with bytes unread would send a reset, which can overtake the alert.
    let whole_hello = async {
        while state.with_hello(Hello::of) == Hello::Partial {
            let more = relay::read_with(&state.client, |chunk| state.add_to_hello(chunk));
            if !more.await.is_ok_and(|count| count > 0) {
                break;
            }
        }
    };
    _ = timeout(WAIT_FOR_HELLO, whole_hello).await;
    if state.with_hello(Hello::of) == Hello::Whole
        && state.client.writable().await.is_ok()
        && state.client.try_write(&Hello::REFUSAL).is_ok()
    {
        return Closed::Refused;
    }
    Closed::NoBackend
}

/// Forwards the client's first bytes and keeps them in its state, until a replay can no longer be
/// wanted.
async fn greet(
    path: &DataPath,
    flow: &Rc<Flow>,
    greeting: &Greeting,
    state: &ClientState,
    mut forwarded: usize,
) -> Result<ServerHello, Closed> {
    let pump = Pump::new(path, flow, Direction::ToBackend);
    let longest_wait = path.snapshot.borrow().routes.overdue(flow.address);
    let mut first = [0];
    let mut overdue = pin!(sleep(longest_wait));
    let mut watching = true;
    let keep = |chunk: &[u8]| state.add_to_hello(chunk);
    pump.flush().await?;
    loop {
        let new = state.with_hello(|hello| hello[forwarded..].to_vec());
        if !new.is_empty() {
            forwarded += new.len();
            pump.count(new.len());
            pump.write_all(new).await?;
            overdue.as_mut().reset(Instant::now() + longest_wait);
        }
        let sent = state.with_hello(Hello::of);
        if sent == Hello::Other {
            return Ok(ServerHello::NotSeen);
        }
        tokio::select! {
            biased;
            peeked = flow.backend.peek(&mut first) => {
                let first = peeked.map(|count| first[..count].first().copied());
                return state.with_hello(|hello| judge_first_byte(path, flow, greeting, hello, first));
            }
            more = relay::read_with(&flow.client, keep) => {
                if more.map_err(|_| Closed::ClientReset)? == 0 {
                    return Ok(ServerHello::NotSeen);
                }
            }
            () = &mut overdue, if watching && sent == Hello::Whole => {
                match greeting.overdue(flow.address, &path.snapshot.borrow().routes) {
                    Some(GreetingStep::Leave) => return Err(Closed::BackendReset),
                    Some(GreetingStep::Wait(span)) => {
                        path.notices.report(Event::HelloUnanswered(flow.address));
                        overdue.as_mut().reset(Instant::now() + span);
                    }
                    None => watching = false,
                }
            }
        }
    }
}

/// `first` is the backend's first byte, or `None` if it has closed.
fn judge_first_byte(
    path: &DataPath,
    flow: &Flow,
    greeting: &Greeting,
    hello: &[u8],
    first: io::Result<Option<u8>>,
) -> Result<ServerHello, Closed> {
    let sent = Hello::of(hello);
    match first {
        Ok(Some(byte)) if sent.is_answered_by(byte) => return Ok(ServerHello::Answered),
        Ok(Some(byte)) if !sent.is_refused_by(byte) => return Ok(ServerHello::NotSeen),
        _ => path.notices.report(Event::HelloRefused(flow.address)),
    }
    match first {
        Err(error) => Err(Closed::by_backend(&error)),
        Ok(_) if greeting.may_replay(sent) => Err(Closed::BackendReset),
        // The client gets the alert or the close as it came.
        Ok(_) => Ok(ServerHello::NotSeen),
    }
}
