//! The control loop's table of connections, and the keepalives that each is given.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use lifeline_policy::{ConnectionId, Keepalive};

use crate::data::Flow;
use crate::status::CutMode;

#[derive(Default)]
pub(super) struct Flows {
    open: BTreeMap<ConnectionId, Weak<Flow>>,
    /// Those that the policy has cut, and observe-only mode has let live.
    spared: BTreeSet<ConnectionId>,
    /// What the policy last asked for, by backend.
    keepalives: BTreeMap<SocketAddr, Keepalive>,
    mode: CutMode,
}

impl Flows {
    pub(super) fn add(&mut self, flow: &Rc<Flow>) {
        self.open.insert(flow.id, Rc::downgrade(flow));
    }

    pub(super) fn remove(&mut self, id: ConnectionId) {
        self.open.remove(&id);
        self.spared.remove(&id);
    }

    pub(super) fn forget_backend(&mut self, backend: SocketAddr) {
        self.keepalives.remove(&backend);
    }

    pub(super) fn get(&self, id: ConnectionId) -> Option<Rc<Flow>> {
        self.open.get(&id)?.upgrade()
    }

    /// The policy follows a connection's writes from its start. So it needs keepalives only once it
    /// has fallen idle, and a short one never does.
    pub(super) fn has_fallen_idle(&self, id: ConnectionId) {
        let Some(flow) = self.get(id) else { return };
        flow.report_next_write();
        if !flow.has_keepalive() {
            flow.set_keepalive(self.keepalive(flow.address));
        }
    }

    pub(super) fn set_keepalive(&mut self, backend: SocketAddr, keepalive: Keepalive) {
        self.keepalives.insert(backend, keepalive);
        for flow in self.on(backend) {
            flow.set_keepalive(self.keepalive(backend));
        }
    }

    /// Says whether that is a change.
    pub(super) fn set_mode(&mut self, mode: CutMode) -> bool {
        if self.mode == mode {
            return false;
        }
        self.mode = mode;
        for flow in self.all() {
            flow.set_keepalive(self.keepalive(flow.address));
        }
        true
    }

    pub(super) fn spare(&mut self, id: ConnectionId) {
        self.spared.insert(id);
    }

    pub(super) fn take_spared(
        &mut self,
        is_chosen: impl Fn(SocketAddr) -> bool,
    ) -> Vec<(ConnectionId, SocketAddr)> {
        let spared = self.spared.iter().filter_map(|&id| self.get(id));
        let chosen = spared.filter(|flow| is_chosen(flow.address));
        let taken: Vec<_> = chosen.map(|flow| (flow.id, flow.address)).collect();
        for (id, _) in &taken {
            self.spared.remove(id);
        }
        taken
    }

    fn keepalive(&self, backend: SocketAddr) -> Keepalive {
        match self.mode {
            // The kernel must not cut either.
            CutMode::Observe => Keepalive::LENIENT,
            CutMode::Enforce => *self.keepalives.get(&backend).unwrap_or(&Keepalive::STRICT),
        }
    }

    fn all(&self) -> impl Iterator<Item = Rc<Flow>> {
        self.open.values().filter_map(Weak::upgrade)
    }

    fn on(&self, backend: SocketAddr) -> impl Iterator<Item = Rc<Flow>> {
        self.all().filter(move |flow| flow.address == backend)
    }
}
