//! How the rest of the process talks to a running proxy.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use lifeline_policy::Keepalive;
use prometheus::proto::MetricFamily;
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::{Message, Options};
use crate::shared::Shared;
use crate::status::Status;
use crate::{Task, data, sys};

/// A client that has gone looks like one that has half-closed, until a keepalive finds its socket gone.
const CLIENT_KEEPALIVE: Keepalive =
    Keepalive { idle: Duration::from_secs(15), interval: Duration::from_secs(15), count: 8 };

#[derive(Clone)]
pub struct Handle {
    pub(super) shared: Rc<Shared>,
}

impl Handle {
    /// Accepts clients until the task is dropped. Those that are connected by then stay.
    pub fn serve(&self, listener: std::net::TcpListener) -> io::Result<Task> {
        listener.set_nonblocking(true)?;
        // Accepted sockets inherit these.
        sys::keep_alive(&listener, CLIENT_KEEPALIVE)?;
        SockRef::from(&listener).set_tcp_nodelay(true)?;
        Ok(Task::spawn(data::accept(self.shared.clone(), TcpListener::from_std(listener)?)))
    }

    pub fn configure(&self, options: Options) {
        self.shared.send(Message::Configure(options.into()));
    }

    /// `None` if the control loop has ended.
    pub async fn status(&self) -> Option<Status> {
        let (reply, status) = oneshot::channel();
        self.shared.send(Message::Report(reply));
        status.await.ok()
    }

    pub fn counters(&self) -> Vec<MetricFamily> {
        self.shared.meters.gather()
    }
}
