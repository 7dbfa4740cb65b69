//! Sends the helper each change, and renews the orders before they run out.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::Duration;

use lifeline_fence::{Helper, HelperReply, LEASE, Order, Targets};
use lifeline_policy::Event;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::control::message::{FenceNews, Message, Outbox};
use crate::status::HelperState;

const RENEWAL: Duration = Duration::from_secs(1);
/// Each report says what a suspect has served, and that must be heard before its verdict.
const RENEWAL_WITH_A_SUSPECT: Duration = Duration::from_millis(250);

/// Returns when the helper has ended.
pub(super) async fn run(helper: Helper, wanted: watch::Receiver<Targets>, outbox: Outbox) {
    _ = converse(&helper, wanted, &outbox).await;
    tell(&outbox, HelperState::Gone);
}

async fn converse(
    helper: &Helper,
    mut wanted: watch::Receiver<Targets>,
    outbox: &Outbox,
) -> io::Result<Infallible> {
    let mut channel = BufReader::new(UnixStream::from_std(helper.channel()?)?);
    loop {
        let targets = wanted.borrow_and_update().clone();
        let rejects = !targets.rejected.is_empty();
        let renewal = if targets.suspects.is_empty() {
            RENEWAL
        } else {
            RENEWAL_WITH_A_SUSPECT
        };
        let sent = Instant::now();
        let reply = exchange(&mut channel, &Order::new(targets), outbox).await?;
        pass_on(reply, outbox);

        // After an upgrade the answers are one behind, since one to the last binary may have been
        // on its way. Otherwise the helper never speaks unasked, and only its end ends the wait.
        loop {
            tokio::select! {
                _ = timeout_at(sent + renewal, wanted.changed()) => break,
                _ = channel.fill_buf() => {}
            }
            pass_on(read_report(&mut channel).await?, outbox);
        }
        // One of the two processes was stopped. What was true before must not be acted on now.
        if rejects && sent.elapsed() > LEASE {
            outbox.send(Message::Event(Event::FenceLapsed));
            _ = wanted.wait_for(|wanted| wanted.rejected.is_empty()).await;
        }
    }
}

async fn exchange(
    channel: &mut BufReader<UnixStream>,
    order: &Order,
    outbox: &Outbox,
) -> io::Result<HelperReply> {
    let line = serde_json::to_string(order)? + "\n";
    channel.write_all(line.as_bytes()).await?;
    let mut answer = pin!(read_report(channel));
    if let Ok(report) = timeout(LEASE, &mut answer).await {
        return report;
    }
    tell(outbox, HelperState::Stalled);
    answer.await
}

async fn read_report(channel: &mut BufReader<UnixStream>) -> io::Result<HelperReply> {
    let mut line = String::new();
    channel.read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

fn pass_on(report: HelperReply, outbox: &Outbox) {
    match report {
        Ok(report) => outbox.send(Message::Fence(FenceNews::Report(report))),
        Err(fault) => tell(outbox, HelperState::Failed(fault)),
    }
}

fn tell(outbox: &Outbox, state: HelperState) {
    outbox.send(Message::Fence(FenceNews::Helper(state)));
}
