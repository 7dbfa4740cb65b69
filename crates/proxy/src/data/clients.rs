//! Every connection, with all that it holds, and whose it is.
//!
//! No connection keeps a byte across an await anywhere but here or in its flow. So nothing has to
//! be stopped for a hand-over, and nothing has to be started again if that fails.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::AsRawFd;
use std::rc::{Rc, Weak};

use lifeline_client::tcp;
use lifeline_policy::{Shares, Tenant};
use slab::Slab;
use tokio::net::TcpStream;
use tokio::task::AbortHandle;

use super::flow::Flow;
use crate::carried::{Bytes, CarriedConnection};

#[derive(Default)]
pub(crate) struct Clients {
    states: RefCell<Slab<Rc<ClientState>>>,
    /// Each key is a number that counts up, and the client's key.
    shares: RefCell<Shares<(u64, usize)>>,
    attributed: Cell<u64>,
}

pub(super) struct ClientState {
    pub(super) client: Rc<TcpStream>,
    /// What the client has sent, until the greeting is over.
    pub(super) hello: RefCell<Option<Vec<u8>>>,
    pub(super) flow: RefCell<Weak<Flow>>,
    pub(super) task: OnceCell<AbortHandle>,
    /// Only if it came while the proxy was crowded. Boxed, since that is rare.
    pub(super) share: OnceCell<Box<(Tenant, u64)>>,
}

impl Clients {
    /// Gives the key for [`Clients::remove`].
    pub(super) fn add(&self, state: Rc<ClientState>) -> usize {
        self.states.borrow_mut().insert(state)
    }

    pub(super) fn remove(&self, key: usize) {
        let state = self.states.borrow_mut().remove(key);
        if let Some(&(tenant, number)) = state.share.get().map(Box::as_ref) {
            self.shares.borrow_mut().remove(tenant, (number, key));
        }
    }

    pub(super) fn attribute(&self, key: usize, tenant: Tenant) {
        let number = self.attributed.replace(self.attributed.get() + 1);
        self.shares.borrow_mut().add(tenant, (number, key));
        _ = self.states.borrow()[key].share.set((tenant, number).into());
    }

    pub(crate) fn largest_share(&self) -> Option<(Tenant, usize)> {
        self.shares.borrow().largest()
    }

    /// Resets the connection that must make room for one of `newcomer`'s. Says whether any must.
    pub(super) fn displace_for(&self, newcomer: Tenant) -> bool {
        let Some((_, key)) = self.shares.borrow_mut().displace_for(newcomer) else {
            return false;
        };
        let state = &self.states.borrow()[key];
        tcp::reset_on_close(&state.client);
        if let Some(flow) = state.flow.borrow().upgrade() {
            tcp::reset_on_close(&flow.backend);
        }
        state.task.get().inspect(|task| task.abort()).is_some()
    }

    pub(crate) fn carry(&self) -> Vec<CarriedConnection> {
        let carry = |(_, state): (usize, &Rc<ClientState>)| CarriedConnection {
            client: state.client.as_raw_fd(),
            hello: state.hello.borrow().clone().map(Bytes),
            flow: state.flow.borrow().upgrade().map(|flow| flow.carry()),
        };
        self.states.borrow().iter().map(carry).collect()
    }
}

impl ClientState {
    /// Gives the chunk's length.
    pub(super) fn add_to_hello(&self, chunk: &[u8]) -> usize {
        let mut hello = self.hello.borrow_mut();
        hello.get_or_insert_default().extend(chunk);
        chunk.len()
    }

    pub(super) fn with_hello<T>(&self, look: impl FnOnce(&[u8]) -> T) -> T {
        look(self.hello.borrow().as_deref().unwrap_or_default())
    }
}
