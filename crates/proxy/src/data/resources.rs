//! Shares out descriptors and the thread, so that clients can never use up what probes, DNS and
//! failover need.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::sys;

/// Kept from connections: half for probes, DNS and the admin listener, a quarter for racing dials,
/// an eighth for pipes, and an eighth for clients that wait.
const RESERVE: usize = 768;
/// As many as a listener's queue in the kernel holds.
const MOST_WAITING: usize = 4096;
/// Asking the kernel whose a client is takes time. A node's usual handful never needs that.
const MOST_ANONYMOUS: usize = 64;

pub(crate) struct Resources {
    /// How many connections the descriptors allow, at two each.
    capacity: usize,
    limit: Cell<usize>,
    open: Cell<usize>,
    /// How many may wait even when the connections take all the descriptors that they may.
    least_waiting: usize,
    waiting: Cell<usize>,
    next_in_line: Notify,
    /// Whether memory may have been freed since the last tidying.
    untidy: Cell<bool>,
    pub(crate) vacancy: Notify,
    pub(super) racers: Semaphore,
    pipe_permits: Arc<Semaphore>,
    idle_pipes: RefCell<Vec<Pipe>>,
    bulk_turn: Semaphore,
}

pub(super) struct Pipe {
    pub(super) read: OwnedFd,
    pub(super) write: OwnedFd,
    _permit: OwnedSemaphorePermit,
}

impl Resources {
    /// Raises the soft descriptor limit to the hard one.
    pub(crate) fn new() -> Resources {
        let hard = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: hard,
                maximum: hard,
            },
        );
        let descriptors = getrlimit(Resource::Nofile)
            .current
            .map_or(usize::MAX, |limit| limit as usize);
        let reserve = RESERVE.min(descriptors / 2);
        Resources {
            capacity: (descriptors - reserve) / 2,
            limit: Cell::new(0),
            open: Cell::new(0),
            least_waiting: reserve / 8,
            waiting: Cell::new(0),
            next_in_line: Notify::new(),
            untidy: Cell::new(true),
            vacancy: Notify::new(),
            racers: Semaphore::new(reserve / 4),
            pipe_permits: Semaphore::new(reserve / 16).into(),
            idle_pipes: RefCell::default(),
            bulk_turn: Semaphore::new(1),
        }
    }

    pub(crate) fn set_limit(&self, connections: usize) {
        self.limit.set(connections.min(self.capacity));
        self.next_in_line.notify_waiters();
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.get()
    }

    pub(crate) fn open(&self) -> usize {
        self.open.get()
    }

    pub(super) fn is_full(&self) -> bool {
        self.open() >= self.limit()
    }

    /// Whether the limit is near enough for it to matter who holds the connections.
    pub(super) fn is_crowded(&self) -> bool {
        self.open() > MOST_ANONYMOUS.min(self.limit() / 8)
    }

    pub(super) fn has_room_to_wait(&self) -> bool {
        // A client that waits has one descriptor, and a connection two.
        let unused = 2 * (self.capacity - self.limit());
        self.waiting.get() < MOST_WAITING.min(self.least_waiting + unused)
    }

    /// Counts as waiting from this call on, and not only from the first poll.
    pub(super) fn join_line(&self) {
        self.waiting.update(|waiting| waiting + 1);
    }

    pub(super) async fn wait_in_line(&self) {
        while self.is_full() {
            self.next_in_line.notified().await;
        }
        self.waiting.update(|waiting| waiting - 1);
    }

    pub(super) fn enter(&self) {
        self.open.update(|open| open + 1);
    }

    pub(super) fn leave(&self) {
        self.open.update(|open| open - 1);
        self.untidy.set(true);
        if self.waiting.get() > 0 {
            self.next_in_line.notify_one();
        }
        self.vacancy.notify_waiters();
    }

    /// Lets one bulk flow through for each poll of the sockets, so that a small request waits
    /// behind only one.
    pub(super) async fn next_turn(&self) {
        let _only_one = self.bulk_turn.acquire().await;
        tokio::task::yield_now().await;
    }

    pub(super) fn take_pipe(&self, size: usize) -> Option<Pipe> {
        self.idle_pipes.borrow_mut().pop().or_else(|| {
            let permit = self.pipe_permits.clone().try_acquire_owned().ok()?;
            let (read, write) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // A smaller pipe works too.
            _ = fcntl_setpipe_size(&write, size);
            Some(Pipe {
                read,
                write,
                _permit: permit,
            })
        })
    }

    /// The pipe must be empty.
    pub(super) fn return_pipe(&self, pipe: Pipe) {
        self.idle_pipes.borrow_mut().push(pipe);
    }

    /// Gives back to the kernel what connections no longer use.
    pub(crate) fn tidy(&self) {
        self.idle_pipes.take();
        if self.untidy.take() {
            sys::release_memory();
        }
    }
}
