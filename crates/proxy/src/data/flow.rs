//! A client joined to a backend, and what it tells the control loop.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures_util::task::AtomicWaker;
use lifeline_client::tcp;
use lifeline_node::until_next_try;
use lifeline_policy::{Cause, ConnectionId, Event, Exchanges, Keepalive, Outstanding, SocketState};
use tokio::net::TcpStream;
use tokio::sync::mpsc::UnboundedSender;

use super::snapshot::LinkShare;
use crate::carried::{Bytes, CarriedFlow, Held};
use crate::closed::Closed;
use crate::peer::Peer;
use crate::sys;

/// Reading the kernel's timer is dear, and matters only shortly before a flow is taken for dead.
const STUCK: Duration = Duration::from_secs(4);

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub(crate) enum Notice {
    /// Weak, so that the sockets close with the connection, however busy the control loop is.
    Opened(Weak<Flow>),
    Closed(ConnectionId),
    /// The kernel ended a connection whose keepalives went unanswered.
    TimedOut(Peer, SocketAddr),
    Event(Event),
}

/// The queue is bounded by the connections, each of which has only a few notices outstanding.
#[derive(Clone)]
pub(crate) struct Notices(UnboundedSender<Notice>);

impl From<UnboundedSender<Notice>> for Notices {
    fn from(sender: UnboundedSender<Notice>) -> Notices {
        Notices(sender)
    }
}

impl Notices {
    pub(super) fn send(&self, notice: Notice) {
        // This fails only when the control loop has ended, and the process with it.
        _ = self.0.send(notice);
    }

    pub(super) fn report(&self, event: Event) {
        self.send(Notice::Event(event));
    }
}

/// A backend that has accepted a dial.
pub(super) struct Dialled {
    pub(super) address: SocketAddr,
    pub(super) stream: TcpStream,
    pub(super) link: LinkShare,
}

pub(crate) struct Flow {
    pub(crate) id: ConnectionId,
    pub(crate) address: SocketAddr,
    pub(super) client: Rc<TcpStream>,
    pub(super) backend: TcpStream,
    link: LinkShare,
    notices: Notices,
    /// Whether the policy wants to hear of the next write.
    awaiting_write: Cell<bool>,
    has_keepalive: Cell<bool>,
    /// Whether bytes from the backend are waiting for the client to read them.
    pub(super) backlog: Cell<bool>,
    /// Bytes sent to the backend since its first answer.
    pub(super) sent: Cell<u64>,
    /// Whether the backend has sent anything after those.
    pub(super) answered: Cell<bool>,
    exchanges: Cell<Exchanges>,
    /// Boxed, since an idle connection holds nothing.
    pub(super) to_backend: RefCell<Option<Box<Held>>>,
    pub(super) to_client: RefCell<Option<Box<Held>>>,
    /// Bytes relayed either way since its queues were last found empty.
    pub(super) relayed: Cell<u64>,
    pub(super) has_small_buffers: Cell<bool>,
    ending: Cell<Option<Closed>>,
    on_end: AtomicWaker,
}

/// For the control loop.
impl Flow {
    pub(crate) fn socket(&self) -> Option<SocketState> {
        let socket = sys::read_socket(&self.backend)?;
        let is_stuck =
            socket.outstanding == Outstanding::Unacknowledged && socket.since_ack >= STUCK;
        let ask_timer = || until_next_try(self.backend.local_addr().ok()?, self.address);
        Some(SocketState {
            backlog: self.backlog.get(),
            exchanges: self.exchanges.get(),
            until_next_try: is_stuck.then(ask_timer).flatten(),
            ..socket
        })
    }

    pub(crate) fn peer(&self) -> Peer {
        Peer::of(&self.client)
    }

    pub(crate) fn has_keepalive(&self) -> bool {
        self.has_keepalive.get()
    }

    pub(crate) fn set_keepalive(&self, keepalive: Keepalive) {
        self.has_keepalive.set(true);
        // This fails only on a socket that is dead already.
        _ = tcp::keep_alive(&self.backend, keepalive);
    }

    pub(crate) fn report_next_write(&self) {
        self.awaiting_write.set(true);
    }

    pub(crate) fn cut(&self, cause: Cause) {
        self.end(Closed::Cut(cause));
    }
}

/// For the connection.
impl Flow {
    pub(super) fn open(client: Rc<TcpStream>, dialled: Dialled, notices: &Notices) -> Rc<Flow> {
        dialled.link.count_flow(1);
        let flow = Rc::new(Flow {
            id: ConnectionId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            address: dialled.address,
            client,
            backend: dialled.stream,
            link: dialled.link,
            notices: notices.clone(),
            awaiting_write: Cell::new(false),
            has_keepalive: Cell::new(false),
            backlog: Cell::new(false),
            sent: Cell::new(0),
            answered: Cell::new(false),
            exchanges: Cell::default(),
            to_backend: RefCell::default(),
            to_client: RefCell::default(),
            relayed: Cell::new(0),
            has_small_buffers: Cell::new(false),
            ending: Cell::new(None),
            on_end: AtomicWaker::new(),
        });
        notices.send(Notice::Opened(Rc::downgrade(&flow)));
        flow
    }

    pub(super) fn carry(&self) -> CarriedFlow {
        CarriedFlow {
            address: self.address,
            socket: self.backend.as_raw_fd(),
            to_backend: self.to_backend.borrow().as_deref().cloned(),
            to_client: self.to_client.borrow().as_deref().cloned(),
        }
    }

    /// Those in a pipe are not counted. There are only a few pipes.
    pub(super) fn held_bytes(&self) -> usize {
        let size = |held: &RefCell<Option<Box<Held>>>| match held.borrow().as_deref() {
            Some(Held::Bytes(Bytes(bytes))) => bytes.capacity(),
            _ => 0,
        };
        size(&self.to_backend) + size(&self.to_client)
    }

    pub(super) fn end(&self, why: Closed) {
        self.ending.set(Some(why));
        self.on_end.wake();
    }

    pub(super) fn is_ending(&self) -> bool {
        self.ending.get().is_some()
    }

    pub(super) fn until_ended(&self) -> impl Future<Output = Closed> {
        poll_fn(|cx| {
            self.on_end.register(cx.waker());
            self.ending.get().map_or(Poll::Pending, Poll::Ready)
        })
    }

    pub(super) fn note_sent(&self, bytes: usize) {
        self.sent.update(|sent| sent + bytes as u64);
        self.exchanges.update(|it| it.after_sending(bytes as u32));
        if self.awaiting_write.take() {
            self.notices.report(Event::Wrote(self.id));
        }
    }

    pub(super) fn note_received(&self, bytes: usize) {
        self.exchanges.update(|it| it.after_receiving(bytes as u32));
        self.answered.set(self.sent.get() > 0);
        self.link.note_byte();
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.link.count_flow(-1);
        self.notices.send(Notice::Closed(self.id));
    }
}
