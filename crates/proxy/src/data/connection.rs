//! One client's connection, from accept to close.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use lifeline_client::tcp;
use lifeline_policy::{Event, HandshakeEnd};
use tokio::net::TcpStream;

use super::clients::ClientState;
use super::flow::{Flow, Notice};
use super::greeting::{Greeted, ServerHello, establish};
use super::path::DataPath;
use super::relay::relay;
use crate::closed::Closed;
use crate::peer;

pub(super) struct ClientConnection {
    path: Rc<DataPath>,
    state: Rc<ClientState>,
    /// In the list of clients.
    key: usize,
    /// Under the limit on connections. Until then it waits.
    has_place: bool,
}

impl ClientConnection {
    /// The task ends with the connection. A reload that closes the listener leaves it running.
    pub(super) fn spawn(path: Rc<DataPath>, client: TcpStream) {
        path.metrics.accepted.inc();
        let mut connection = ClientConnection::new(path, client.into(), Some(Vec::new()));
        connection.take_place();
        connection.start(None);
    }

    pub(super) fn spawn_waiting(path: Rc<DataPath>, client: TcpStream) {
        path.metrics.accepted.inc();
        path.resources.join_line();
        ClientConnection::new(path, client.into(), Some(Vec::new())).start(None);
    }

    /// `hello` is `None` for one whose greeting is over.
    pub(super) fn resume(
        path: Rc<DataPath>,
        client: Rc<TcpStream>,
        hello: Option<Vec<u8>>,
        flow: Option<Rc<Flow>>,
    ) {
        let mut connection = ClientConnection::new(path, client, hello);
        // After an upgrade, those that were waiting go on waiting.
        if flow.is_none() && connection.path.resources.is_full() {
            connection.path.resources.join_line();
        } else {
            connection.take_place();
        }
        connection.start(flow);
    }

    fn new(path: Rc<DataPath>, client: Rc<TcpStream>, hello: Option<Vec<u8>>) -> ClientConnection {
        let state = Rc::new(ClientState {
            client,
            hello: hello.into(),
            flow: RefCell::default(),
            task: OnceCell::new(),
            share: OnceCell::new(),
        });
        let key = path.clients.add(state.clone());
        ClientConnection {
            path,
            state,
            key,
            has_place: false,
        }
    }

    fn take_place(&mut self) {
        self.has_place = true;
        self.path.resources.enter();
        if self.path.resources.is_crowded()
            && let Some(tenant) = peer::tenant_of(&self.state.client)
        {
            self.path.clients.attribute(self.key, tenant);
        }
    }

    fn start(mut self, flow: Option<Rc<Flow>>) {
        let state = self.state.clone();
        state
            .flow
            .replace(flow.as_ref().map(Rc::downgrade).unwrap_or_default());
        let task = tokio::task::spawn_local(async move {
            if !self.has_place {
                Box::pin(self.path.resources.wait_in_line()).await;
                self.take_place();
            }
            let closed = self.serve(flow).await.err().unwrap_or(Closed::Finished);
            if !matches!(closed, Closed::Finished | Closed::Refused) {
                tcp::reset_on_close(&self.state.client);
            }
            self.path.metrics.count_closed(closed);
        });
        _ = state.task.set(task.abort_handle());
    }

    async fn serve(&self, carried: Option<Rc<Flow>>) -> Result<(), Closed> {
        let is_greeted = self.state.hello.borrow().is_none();
        let Greeted { flow, handshake } = match carried {
            Some(flow) if is_greeted => Greeted {
                flow,
                handshake: ServerHello::NotSeen,
            },
            // Boxed, so that its timers and buffers take no room in a connection that then idles
            // for days.
            carried => Box::pin(establish(&self.path, &self.state, carried)).await?,
        };
        let result = tokio::select! {
            // A cut often comes with an I/O error, and the cut is the one to report.
            biased;
            closed = flow.until_ended() => Err(closed),
            result = relay(&self.path, &flow) => result,
        };
        if result.is_err() {
            tcp::reset_on_close(&flow.backend);
        }
        let notices = &self.path.notices;
        match (result, handshake) {
            (Err(Closed::TimedOut), _) => notices.send(Notice::TimedOut(flow.peer(), flow.address)),
            (Ok(()) | Err(Closed::ClientReset | Closed::BackendReset), ServerHello::Answered) => {
                let (bytes_sent, answered) = (flow.sent.get(), flow.answered.get());
                if HandshakeEnd::is_failure(bytes_sent, answered) {
                    notices.report(Event::HandshakeFailed(HandshakeEnd {
                        backend: flow.address,
                        bytes_sent,
                    }));
                }
            }
            _ => {}
        }
        result
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        self.path.clients.remove(self.key);
        if self.has_place {
            self.path.resources.leave();
        }
    }
}
