//! What the control loop's own tasks, and the rest of the process, send to it.

use std::net::SocketAddr;

use lifeline_client::drains::{DrainNews, WatchError};
use lifeline_client::names::Lookup;
use lifeline_fence::HelperReport;
use lifeline_policy::{Event, Source};
use tokio::sync::{mpsc, oneshot};

use crate::carried::Carried;
use crate::options::Options;
use crate::status::{HelperState, ServiceStatus, Status};

pub(super) enum Message {
    Event(Event),
    Resolved(Source, Lookup),
    /// A failure comes with the backend that was asked.
    Drains(Result<DrainNews, (SocketAddr, WatchError)>),
    Fence(FenceNews),
    Configure(Box<Options>),
    Report(oneshot::Sender<Status>),
    /// The sender is dropped when that is done.
    CountFlows(oneshot::Sender<()>),
    SurveyPods,
    /// It is called at once, so nothing on this thread moves in between.
    HandOver(Box<dyn FnOnce(Carried)>),
}

pub(super) enum FenceNews {
    Helper(HelperState),
    Report(HelperReport),
    Service(ServiceStatus),
}

#[derive(Clone)]
pub(super) struct Outbox(mpsc::UnboundedSender<Message>);

impl Outbox {
    pub(super) fn new() -> (Outbox, mpsc::UnboundedReceiver<Message>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Outbox(sender), inbox)
    }

    pub(super) fn send(&self, message: Message) {
        // This fails only when the control loop has ended, and the process with it.
        _ = self.0.send(message);
    }
}
