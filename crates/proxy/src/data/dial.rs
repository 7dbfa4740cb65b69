//! Runs the attempts that the policy's [`Dial`] asks for, and keeps the first that connects.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use lifeline_policy::{Dial, DialStep, Event, PATIENCE};
use tokio::net::TcpStream;
use tokio::time::{sleep_until, timeout};

use crate::api::Failure;
use crate::shared::{Link, Shared};

const MOST_RACERS: usize = 7;

pub(super) struct Dialled {
    pub(super) address: SocketAddr,
    pub(super) stream: TcpStream,
    pub(super) link: Rc<Link>,
}

/// `avoid` is tried only when it is the one backend. `None` means that the client has been held for long enough.
pub(super) async fn dial(shared: &Shared, avoid: Option<SocketAddr>) -> Option<Dialled> {
    let mut plan = Dial::new(shared.now());
    let mut attempts = VecDeque::new();
    // The connection owns one descriptor for its backend. Each further attempt borrows one, or takes the oldest's.
    let mut borrowed = Vec::new();
    let mut is_retry = false;
    let abandon = |count: usize| shared.meters.dials.with_label_values(&["abandoned"]).inc_by(count as u64);
    let dialled = loop {
        let mut order = shared.routes.load().order(|backend| shared.load(backend));
        if order.len() > 1 {
            order.retain(|route| Some(route.backend) != avoid);
        }
        match plan.step(shared.now(), &order) {
            DialStep::Attempt(address) => {
                if attempts.len() > borrowed.len() {
                    match shared.budget.racers.try_acquire() {
                        Ok(permit) if borrowed.len() < MOST_RACERS => borrowed.push(permit),
                        _ => abandon(attempts.drain(..1).count()),
                    }
                }
                shared.meters.retries.inc_by(std::mem::replace(&mut is_retry, true).into());
                attempts.push_back(Box::pin(attempt(shared, address, shared.link(address))));
            }
            DialStep::Wait(until) => tokio::select! {
                biased;
                result = poll_fn(|cx| first_done(&mut attempts, cx)) => match result {
                    Ok(dialled) => break Some(dialled),
                    Err(address) => plan.failed(address),
                },
                () = sleep_until(shared.origin + until.0) => {}
            },
            DialStep::GiveUp => break None,
        }
    };
    abandon(attempts.len());
    dialled
}

fn first_done<F: Future>(attempts: &mut VecDeque<Pin<Box<F>>>, cx: &mut Context<'_>) -> Poll<F::Output> {
    for index in 0..attempts.len() {
        if let Poll::Ready(result) = attempts[index].as_mut().poll(cx) {
            attempts.remove(index);
            return Poll::Ready(result);
        }
    }
    Poll::Pending
}

async fn attempt(shared: &Shared, address: SocketAddr, link: Rc<Link>) -> Result<Dialled, SocketAddr> {
    let mut connect = pin!(TcpStream::connect(address));
    let result = match timeout(PATIENCE, &mut connect).await {
        Ok(result) => result,
        Err(_) => {
            shared.tell(Event::DialUnanswered(address));
            connect.await
        }
    };
    let (name, event) = match result.as_ref().map_err(Failure::of_connect) {
        Ok(_) => ("connected", None),
        Err(Failure::Refused) => ("refused", Some(Event::DialRefused(address))),
        Err(Failure::NoRoute) => ("failed", Some(Event::DialUnanswered(address))),
        Err(_) => ("failed", None),
    };
    shared.meters.dials.with_label_values(&[name]).inc();
    event.into_iter().for_each(|event| shared.tell(event));
    result.map(|stream| Dialled { address, stream, link }).map_err(|_| address)
}
