//! One client's connection, from accept to close.

use std::io;
use std::rc::Rc;

use lifeline_policy::Cause;
use tokio::net::TcpStream;
use tracing::warn;

use super::greeting::{Greeted, establish};
use super::relay::relay;
use crate::control::Message;
use crate::shared::Shared;
use crate::sys;

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closed {
    /// Both sides finished in order.
    Finished,
    ClientReset,
    BackendReset,
    /// No dial succeeded while the client was held.
    NoBackend,
    /// The kernel gave up on the backend side, as it does after unanswered keepalives.
    TimedOut,
    Cut(Cause),
}

impl Closed {
    pub(crate) fn all() -> impl Iterator<Item = Closed> {
        [Self::Finished, Self::ClientReset, Self::BackendReset, Self::NoBackend]
            .into_iter()
            .chain(Cause::ALL.map(Self::Cut))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::ClientReset => "client reset",
            Self::BackendReset => "backend reset",
            Self::NoBackend => "no backend",
            Self::TimedOut => Cause::DeadFlow.name(),
            Self::Cut(cause) => cause.name(),
        }
    }

    pub(super) fn by_backend(error: &io::Error) -> Closed {
        // On a timeout, Linux reports the last ICMP error instead, if there was one.
        match error.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => {
                Closed::TimedOut
            }
            _ => Closed::BackendReset,
        }
    }
}

/// Holds one place in the budget.
pub(super) struct Connection {
    shared: Rc<Shared>,
    client: Rc<TcpStream>,
}

impl Connection {
    /// The task ends with the connection. A reload that closes the listener leaves it running.
    pub(super) fn spawn(shared: Rc<Shared>, client: TcpStream) {
        shared.budget.enter();
        let connection = Connection { shared, client: client.into() };
        tokio::task::spawn_local(async move {
            let closed = connection.serve().await.err().unwrap_or(Closed::Finished);
            if closed != Closed::Finished {
                sys::reset_on_close(&connection.client);
            }
            connection.shared.meters.count_closed(closed);
        });
    }

    async fn serve(&self) -> Result<(), Closed> {
        // Boxed, so that its timers and buffers take no room in a connection that then idles for days.
        let Greeted { lease, handshaking } = Box::pin(establish(&self.shared, &self.client)).await?;
        let result = tokio::select! {
            biased; // A cut often comes with an I/O error; report the cut.
            cause = lease.until_cut() => Err(Closed::Cut(cause)),
            result = relay(&lease) => result,
        };
        if result.is_err() {
            sys::reset_on_close(&lease.backend);
        }
        match result {
            Err(Closed::TimedOut) => {
                self.shared.send(Message::TimedOut(crate::control::Peer::of(&lease), lease.address))
            }
            Ok(()) | Err(Closed::ClientReset | Closed::BackendReset) if handshaking => {
                self.note_handshake(lease.sent.get())
            }
            _ => {}
        }
        result
    }

    fn note_handshake(&self, sent_after_hello: u64) {
        if self.shared.handshakes.borrow_mut().client_closed(sent_after_hello, self.shared.now()) {
            warn!(
                "clients keep closing in mid-handshake: the apiserver's certificate probably lacks the name that they \
                 dial; set tls-server-name in their kubeconfig, or run `kube-lifeline doctor`"
            );
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.budget.leave();
    }
}
