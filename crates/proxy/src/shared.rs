//! What the control loop and the connections both see. No borrow of it is ever held across an await.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use arc_swap::ArcSwap;
use lifeline_policy::{ConnectionId, Event, Handshakes, Routes, Time};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use crate::control::Message;
use crate::data::{Budget, Flow};
use crate::meters::Meters;

pub(crate) struct Shared {
    pub(crate) origin: Instant,
    pub(crate) routes: ArcSwap<Routes>,
    /// Bounded by the connections, each of which has only a few messages outstanding.
    pub(crate) control: UnboundedSender<Message>,
    pub(crate) links: RefCell<BTreeMap<SocketAddr, Rc<Link>>>,
    pub(crate) flows: RefCell<BTreeMap<ConnectionId, Rc<Flow>>>,
    pub(crate) last_id: Cell<u64>,
    pub(crate) observe_only: Cell<bool>,
    pub(crate) handshakes: RefCell<Handshakes>,
    pub(crate) budget: Budget,
    pub(crate) meters: Meters,
}

/// What all connections to one backend have in common. Each connection and each dial holds one reference.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) last_byte: Cell<Option<Instant>>,
    pub(crate) patient: Cell<bool>,
}

impl Shared {
    pub(crate) fn new(control: UnboundedSender<Message>) -> Shared {
        Shared {
            origin: Instant::now(),
            routes: ArcSwap::default(),
            control,
            links: RefCell::default(),
            flows: RefCell::default(),
            last_id: Cell::new(0),
            observe_only: Cell::new(false),
            handshakes: RefCell::default(),
            budget: Budget::new(),
            meters: Meters::new(),
        }
    }

    pub(crate) fn now(&self) -> Time {
        Time(self.origin.elapsed())
    }

    /// A send fails only when the control loop has ended, and the process with it.
    pub(crate) fn send(&self, message: Message) {
        _ = self.control.send(message);
    }

    pub(crate) fn tell(&self, event: Event) {
        self.send(Message::Event(event));
    }

    pub(crate) fn link(&self, backend: SocketAddr) -> Rc<Link> {
        self.links.borrow().get(&backend).cloned().unwrap_or_default()
    }

    /// Connections and dials, counted as they start, so that a burst spills before the policy has heard of it.
    pub(crate) fn load(&self, backend: SocketAddr) -> usize {
        self.links.borrow().get(&backend).map_or(0, |link| Rc::strong_count(link) - 1)
    }
}
