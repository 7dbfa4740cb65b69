//! How the rest of the process talks to a running proxy.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use crate::task::{self, Task};
use lifeline_client::tcp;
use lifeline_policy::{Event, Keepalive};
use prometheus::proto::MetricFamily;
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::message::{Message, Outbox};
use crate::carried::Carried;
use crate::data::{self, DataPath};
use crate::options::Options;
use crate::status::Status;

/// A client that has gone looks like one that has half-closed, until a keepalive finds its socket
/// gone.
const CLIENT_KEEPALIVE: Keepalive = Keepalive {
    idle: Duration::from_secs(15),
    interval: Duration::from_secs(15),
    count: 8,
};

const LONGEST_COUNT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Handle {
    pub(super) outbox: Outbox,
    pub(super) path: Rc<DataPath>,
}

impl Handle {
    /// Accepts clients until the task is dropped. Those that are connected by then stay.
    pub fn serve(&self, listener: std::net::TcpListener) -> io::Result<Task> {
        listener.set_nonblocking(true)?;
        // Accepted sockets inherit these.
        tcp::keep_alive(&listener, CLIENT_KEEPALIVE)?;
        SockRef::from(&listener).set_tcp_nodelay(true)?;
        let listener = TcpListener::from_std(listener)?;
        Ok(task::spawn(data::accept(self.path.clone(), listener)))
    }

    pub fn configure(&self, options: Options) {
        self.outbox.send(Message::Configure(options.into()));
    }

    /// Has the fence look at the pods anew, if it may. [`Handle::count_flows`] waits for that too.
    pub fn survey_pods(&self) {
        self.outbox.send(Message::SurveyPods);
    }

    /// Brings the next status's counts of flows up to date, unless that takes too long.
    pub async fn count_flows(&self) {
        let (done, counted) = oneshot::channel();
        self.outbox.send(Message::CountFlows(done));
        _ = tokio::time::timeout(LONGEST_COUNT, counted).await;
    }

    /// `None` if the control loop has ended.
    pub async fn status(&self) -> Option<Status> {
        let (reply, status) = oneshot::channel();
        self.outbox.send(Message::Report(reply));
        status.await.ok()
    }

    /// Calls `exec` with all that the proxy holds at one moment. If that returns, the proxy goes
    /// on.
    pub async fn hand_over<T: 'static>(
        &self,
        exec: impl FnOnce(Carried) -> T + 'static,
    ) -> Option<T> {
        let (reply, result) = oneshot::channel();
        let call = move |carried| _ = reply.send(exec(carried));
        self.outbox.send(Message::HandOver(Box::new(call)));
        result.await.ok()
    }

    /// Cuts each connection at a quiet moment within `span`. Returns when none is left.
    pub async fn drain(&self, span: Duration) {
        self.outbox.send(Message::Event(Event::Stopping(span)));
        while self.path.resources.open() > 0 {
            self.path.resources.vacancy.notified().await;
        }
    }

    pub fn counters(&self) -> Vec<MetricFamily> {
        self.path.metrics.gather()
    }
}
