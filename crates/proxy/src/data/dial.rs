//! Runs the attempts that the policy's [`Dial`] asks for, and keeps the first that connects.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use lifeline_client::names::is_own;
use lifeline_client::{RequestError, tcp};
use lifeline_policy::{Dial, DialStep, Event};
use tokio::time::{sleep_until, timeout};

use super::flow::Dialled;
use super::path::DataPath;
use super::snapshot::LinkShare;
use crate::metrics::DialResult;

const MOST_RACERS: usize = 7;

pub(super) enum DialFailure {
    /// The client has been held for long enough.
    TimedOut,
    AllDown,
}

pub(super) async fn dial(path: &DataPath, mut plan: Dial) -> Result<Dialled, DialFailure> {
    let mut attempts = VecDeque::new();
    // The connection owns one descriptor for its backend. Each further attempt borrows one, or
    // takes an earlier attempt's.
    let mut borrowed = Vec::new();
    let mut is_retry = false;
    let dialled = loop {
        let order = path.snapshot.borrow().order();
        match plan.step(path.clock.now(), &order) {
            DialStep::Attempt(address) => {
                if attempts.len() > borrowed.len() {
                    match path.resources.racers.try_acquire() {
                        Ok(permit) if borrowed.len() < MOST_RACERS => borrowed.push(permit),
                        _ => {
                            // The oldest stay, since on a slow link they are the first to connect.
                            attempts.remove(attempts.len() / 2);
                            path.metrics.count_dial(DialResult::Abandoned);
                        }
                    }
                }
                if is_retry {
                    path.metrics.retries.inc();
                }
                is_retry = true;
                let link = path.snapshot.borrow().join(address);
                attempts.push_back(Box::pin(attempt(path, address, link)));
            }
            DialStep::Wait(until) => tokio::select! {
                biased;
                result = poll_fn(|cx| first_done(&mut attempts, cx)) => match result {
                    Ok(dialled) => break Ok(dialled),
                    Err(address) => plan.failed(address),
                },
                () = sleep_until(path.clock.instant(until)) => {}
            },
            DialStep::Refuse => break Err(DialFailure::AllDown),
            DialStep::GiveUp => break Err(DialFailure::TimedOut),
        }
    };
    for _ in attempts {
        path.metrics.count_dial(DialResult::Abandoned);
    }
    dialled
}

/// Oldest first, so that of two that connect together the better ranked wins.
fn first_done<F: Future>(
    attempts: &mut VecDeque<Pin<Box<F>>>,
    cx: &mut Context<'_>,
) -> Poll<F::Output> {
    for index in 0..attempts.len() {
        if let Poll::Ready(result) = attempts[index].as_mut().poll(cx) {
            attempts.remove(index);
            return Poll::Ready(result);
        }
    }
    Poll::Pending
}

async fn attempt(
    path: &DataPath,
    address: SocketAddr,
    link: LinkShare,
) -> Result<Dialled, SocketAddr> {
    // A virtual address can move onto this host after its lookup, and then lead to our own
    // listener.
    if is_own(address, &path.snapshot.borrow().listeners) {
        return Err(address);
    }
    let overdue = path.snapshot.borrow().routes.overdue(address);
    let mut connect = pin!(tcp::connect(address));
    let result = match timeout(overdue, &mut connect).await {
        Ok(result) => result,
        Err(_) => {
            path.notices.report(Event::DialUnanswered(address));
            connect.await
        }
    };
    match result.map_err(RequestError::of_connect) {
        Ok(stream) => {
            path.metrics.count_dial(DialResult::Connected);
            return Ok(Dialled {
                address,
                stream,
                link,
            });
        }
        Err(RequestError::Refused) => {
            path.metrics.count_dial(DialResult::Refused);
            path.notices.report(Event::DialRefused(address));
        }
        Err(RequestError::NoRoute) => {
            path.metrics.count_dial(DialResult::Failed);
            path.notices.report(Event::DialUnanswered(address));
        }
        // This node is short of something, which says nothing about the backend.
        Err(_) => path.metrics.count_dial(DialResult::Failed),
    }
    Err(address)
}
