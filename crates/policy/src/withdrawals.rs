//! Which masters an operator's drain takes out of service, and where this node hears of drains.

use std::net::SocketAddr;
use std::time::Duration;

use crate::action::{Action, Agenda};
use crate::backend::Backend;
use crate::drain_list::DrainList;
use crate::time::{Time, secs};
use crate::witness::is_same_master;

/// A drain moves the home. The new home's cache may not have that drain yet, and would undo it.
const CACHES_AGREE_AFTER: Duration = secs(5);

#[derive(Debug, Default)]
pub(crate) struct Withdrawals {
    list: DrainList,
    changed: Time,
    /// The backend whose kept connection carries the watch.
    via: Option<SocketAddr>,
}

impl Withdrawals {
    pub(crate) fn list(&self) -> &DrainList {
        &self.list
    }

    pub(crate) fn hear(&mut self, list: DrainList, now: Time) {
        if list != self.list {
            (self.list, self.changed) = (list, now);
        }
    }

    /// A drain is a wish, so it holds only while another master is good.
    pub(crate) fn assign(&self, backends: &mut [Backend<'_>], now: Time) {
        if self.list.0.is_empty() {
            return;
        }
        let is_wished = |backend| self.is_wished(backend, backends, now);
        let wished = Vec::from_iter(backends.iter().map(is_wished));
        let mut each = backends.iter().zip(&wished);
        let has_other = each.any(|(backend, is_wished)| !is_wished && backend.can_take_over());
        for (backend, is_wished) in backends.iter_mut().zip(wished) {
            backend.is_drained = is_wished && has_other;
        }
    }

    /// One address drains a master in both families.
    fn is_wished(&self, backend: &Backend<'_>, all: &[Backend<'_>], now: Time) -> bool {
        let own = (backend.address(), backend.seen);
        let each = || all.iter().map(|other| (other.address(), other.seen));
        let mut listed = each().filter(|&(address, _)| self.list.has(address));
        listed.any(|other| {
            let may_be_twin = other.0.is_ipv4() != own.0.is_ipv4() && !backend.member.is_balancer();
            other.0 == own.0 || (may_be_twin && is_same_master(own, other, each(), now))
        })
    }

    /// The watch follows the home, whose trouble is found soonest.
    pub(crate) fn place_watch(
        &mut self,
        backends: &[Backend<'_>],
        home: Option<SocketAddr>,
        now: Time,
        agenda: &mut Agenda,
    ) {
        let settles = self.changed + CACHES_AGREE_AFTER;
        let still_works = |via| backends.iter().any(|it| it.address() == via && it.works());
        if now < settles && self.via.is_some_and(still_works) {
            agenda.wake_by(settles);
        } else if let Some(home) = home.filter(|&home| Some(home) != self.via) {
            self.via = Some(home);
            agenda.push(Action::WatchDrains(home));
        }
    }
}
