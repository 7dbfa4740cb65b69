//! A client joined to a backend, as the control loop sees it.

use std::cell::Cell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::task::{Poll, Waker};

use lifeline_policy::{Cause, ConnectionId, Event, KEEPALIVE, PATIENT_KEEPALIVE, Socket};
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::dial::Dialled;
use crate::shared::{Link, Shared};
use crate::sys;

pub(crate) struct Flow {
    pub(crate) id: ConnectionId,
    pub(crate) address: SocketAddr,
    pub(crate) client: Rc<TcpStream>,
    pub(super) backend: TcpStream,
    link: Rc<Link>,
    /// Whether the policy wants to hear of the next write.
    pub(crate) awaiting_write: Cell<bool>,
    /// Whether the policy has cut it, and observe-only mode has let it live.
    pub(crate) spared: Cell<bool>,
    pub(super) backlog: Cell<bool>,
    pub(super) sent: Cell<u64>,
    cut: Cell<Option<Cause>>,
    waker: Cell<Option<Waker>>,
}

impl Flow {
    pub(crate) fn socket(&self) -> Option<Socket> {
        sys::read_socket(&self.backend).map(|socket| Socket { backlog: self.backlog.get(), ..socket })
    }

    /// In observe-only mode the kernel must not cut either. A failure means that the socket is dead already.
    pub(crate) fn set_keepalive(&self, shared: &Shared) {
        let patient = self.link.patient.get() || shared.observe_only.get();
        _ = sys::keep_alive(&self.backend, if patient { PATIENT_KEEPALIVE } else { KEEPALIVE });
    }

    pub(crate) fn cut(&self, cause: Cause) {
        self.cut.set(Some(cause));
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    pub(super) fn until_cut(&self) -> impl Future<Output = Cause> {
        poll_fn(|cx| {
            self.waker
                .set(self.waker.take().filter(|it| it.will_wake(cx.waker())).or_else(|| Some(cx.waker().clone())));
            self.cut.get().map_or(Poll::Pending, Poll::Ready)
        })
    }
}

/// Keeps a flow known to the control loop for as long as it lives.
pub(super) struct Lease {
    flow: Rc<Flow>,
    pub(super) shared: Rc<Shared>,
}

impl Lease {
    pub(super) fn new(shared: Rc<Shared>, client: Rc<TcpStream>, Dialled { address, stream, link }: Dialled) -> Lease {
        shared.last_id.update(|id| id + 1);
        let flow = Rc::new(Flow {
            id: ConnectionId(shared.last_id.get()),
            address,
            client,
            backend: stream,
            link,
            awaiting_write: Cell::new(false),
            spared: Cell::new(false),
            backlog: Cell::new(false),
            sent: Cell::new(0),
            cut: Cell::new(None),
            waker: Cell::new(None),
        });
        _ = sys::make_prompt(&flow.backend);
        flow.set_keepalive(&shared);
        shared.flows.borrow_mut().insert(flow.id, flow.clone());
        shared.tell(Event::Opened(flow.id, address));
        Lease { flow, shared }
    }

    pub(super) fn note_sent(&self, bytes: usize) {
        self.sent.update(|sent| sent + bytes as u64);
        self.shared.meters.bytes_up.inc_by(bytes as u64);
        if self.awaiting_write.take() {
            self.shared.tell(Event::Wrote(self.id));
        }
    }

    pub(super) fn note_received(&self, bytes: usize) {
        self.shared.meters.bytes_down.inc_by(bytes as u64);
        self.link.last_byte.set(Some(Instant::now()));
    }
}

impl Deref for Lease {
    type Target = Flow;

    fn deref(&self) -> &Flow {
        &self.flow
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shared.flows.borrow_mut().remove(&self.id);
        self.shared.tell(Event::Closed(self.id));
    }
}
