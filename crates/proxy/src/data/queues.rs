//! Bounds the memory that waits for peers who do not read. Nearly all of it is the kernel's.
//!
//! A connection that has relayed little costs nothing here. The others get smaller socket buffers,
//! and are on a list that is added up now and then.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use lifeline_policy::{MOST_QUEUED, Queue, Tenant, counted_bytes, queues_to_shed};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tracing::warn;

use super::flow::Flow;
use crate::closed::Closed;
use crate::{peer, sys};

/// A connection that has relayed less since it was last empty is not on the list.
const NEGLIGIBLE: u64 = 16 << 10;
/// At the relay's top speed, a second would be too long to wait for the next sum.
const RELAYED_BETWEEN_SUMS: usize = MOST_QUEUED / 16;
/// Bytes in flight are not counted in this, so a long link is not slowed. With the receive buffer
/// and a pipe, a stalled reader pins about 3 MiB. Smaller queues cost a tenth more CPU for each byte.
const MOST_UNSENT: u32 = 512 << 10;
/// The kernel lowers it to `net.core.rmem_max`, and then doubles it for its own bookkeeping.
const RECEIVE_BUFFER: usize = 1 << 20;
/// Up to this round trip, even the usual `rmem_max` is enough for 200 MB/s. A longer link keeps the
/// kernel's own tuning.
const NEAR: Duration = Duration::from_millis(1);
const REPORTED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Queues {
    listed: RefCell<Vec<Listed>>,
    relayed: Cell<usize>,
    total: Cell<usize>,
    last_shed: Cell<Option<(Instant, Tenant)>>,
}

struct Listed {
    flow: Weak<Flow>,
    bytes: usize,
    /// The flow's count of bytes at the last review, and when a review last found it changed.
    relayed: u64,
    moved: Instant,
    /// It is looked up only once there is too much.
    tenant: Option<Tenant>,
}

impl Queues {
    pub(super) fn note_relayed(&self, flow: &Rc<Flow>, bytes: usize) {
        let before = flow.relayed.get();
        let after = before + bytes as u64;
        flow.relayed.set(after);
        if before < NEGLIGIBLE && after >= NEGLIGIBLE {
            self.list(flow);
        }
        if after >= NEGLIGIBLE && !flow.has_small_buffers.replace(true) {
            limit_buffers(&flow.client);
            limit_buffers(&flow.backend);
        }
        self.relayed.update(|relayed| relayed + bytes);
        if self.relayed.get() > RELAYED_BETWEEN_SUMS {
            self.review();
        }
    }

    pub(super) fn list(&self, flow: &Rc<Flow>) {
        flow.relayed.update(|relayed| relayed.max(NEGLIGIBLE));
        self.listed.borrow_mut().push(Listed {
            flow: Rc::downgrade(flow),
            bytes: 0,
            relayed: 0,
            moved: Instant::now(),
            tenant: None,
        });
    }

    /// As of the last review.
    pub(crate) fn total(&self) -> usize {
        self.total.get()
    }

    /// Who has lately lost connections for holding too much.
    pub(crate) fn over_share(&self) -> Option<Tenant> {
        let (at, tenant) = self.last_shed.get()?;
        (at.elapsed() < REPORTED_FOR).then_some(tenant)
    }

    pub(crate) fn review(&self) {
        let mut listed = self.listed.borrow_mut();
        listed.retain_mut(Listed::measure);
        self.relayed.set(0);
        self.total.set(listed.iter().map(|each| each.bytes).sum());
        if listed.iter().map(Listed::counted).sum::<usize>() <= MOST_QUEUED {
            return;
        }
        let shed = queues_to_shed(listed.iter_mut().filter_map(Listed::queue).collect());
        for queue in &shed {
            queue.connection.end(Closed::OverShare);
        }
        if let Some(&Queue { tenant, .. }) = shed.first() {
            if self.over_share().is_none() {
                warn!(
                    client = %tenant,
                    "too much is left unread, so whoever holds the most loses connections; \
                     see `kube-lifeline status`"
                );
            }
            self.last_shed.set(Some((Instant::now(), tenant)));
        }
    }
}

impl Listed {
    /// Says whether it stays on the list.
    fn measure(&mut self) -> bool {
        let Some(flow) = self.flow.upgrade().filter(|flow| !flow.is_ending()) else {
            return false;
        };
        let in_kernel = sys::queued_memory(&flow.client) + sys::queued_memory(&flow.backend);
        self.bytes = in_kernel + flow.held_bytes();
        let relayed = flow.relayed.get();
        if std::mem::replace(&mut self.relayed, relayed) != relayed {
            self.moved = Instant::now();
        }
        if self.bytes == 0 {
            flow.relayed.set(0);
        }
        self.bytes > 0
    }

    fn counted(&self) -> usize {
        counted_bytes(self.bytes, self.moved.elapsed())
    }

    /// `None` for one whose client has reset it already.
    fn queue(&mut self) -> Option<Queue<Rc<Flow>>> {
        let flow = self.flow.upgrade()?;
        self.tenant = self.tenant.or_else(|| peer::tenant_of(&flow.client));
        Some(Queue {
            connection: flow,
            tenant: self.tenant?,
            bytes: self.counted(),
        })
    }
}

/// Each call fails only on a socket that is dead already.
fn limit_buffers(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    _ = socket.set_tcp_notsent_lowat(MOST_UNSENT);
    if sys::read_socket(stream).is_some_and(|state| state.shortest_round_trip <= NEAR) {
        _ = socket.set_recv_buffer_size(RECEIVE_BUFFER);
    }
}
