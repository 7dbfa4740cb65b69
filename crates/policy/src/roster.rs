//! Remembers a master that has died until it is back or replaced. The cluster's own list drops it
//! within half a minute, and the control plane is no less short of it for that.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::Backend;
use crate::drain_list::DrainList;
use crate::time::{Time, secs};

/// A roll may add a master before it removes one. This is how far apart the two can be.
const ONE_REPLACEMENT: Duration = secs(30 * 60);

#[derive(Debug, Default)]
pub(crate) struct Roster {
    /// The masters on the list, and whether each was retired while it still worked.
    listed: BTreeMap<SocketAddr, bool>,
    /// Oldest first.
    vacancies: Vec<Vacancy>,
    /// When each master joined that had no vacancy to fill.
    spares: Vec<Time>,
}

#[derive(Debug)]
struct Vacancy {
    master: SocketAddr,
    since: Time,
    /// Otherwise it was taken out of service first, and nobody misses it.
    has_died: bool,
}

impl Roster {
    pub(crate) fn missing(&self) -> Vec<SocketAddr> {
        let dead = self.vacancies.iter().filter(|vacancy| vacancy.has_died);
        dead.map(|vacancy| vacancy.master).collect()
    }

    pub(crate) fn resume(&mut self, missing: &[SocketAddr], now: Time) {
        self.vacancies.extend(missing.iter().map(|&master| Vacancy {
            master,
            since: now,
            has_died: true,
        }));
    }

    pub(crate) fn observe(&mut self, backends: &[Backend<'_>], drained: &DrainList, now: Time) {
        self.spares.retain(|&at| now - at < ONE_REPLACEMENT);
        self.vacancies
            .retain(|vacancy| vacancy.has_died || now - vacancy.since < ONE_REPLACEMENT);

        let mut former = std::mem::take(&mut self.listed);
        let is_first_list = former.is_empty();
        let mut newcomers = Vec::new();
        for backend in backends.iter().filter(|each| each.member.is_endpoint()) {
            let was_retired = former.remove(&backend.address());
            let is_retired = backend.is_retired() && (backend.works() || was_retired == Some(true));
            self.listed.insert(backend.address(), is_retired);
            if was_retired.is_none() && !is_first_list {
                newcomers.push(backend.address());
            }
        }

        let is_bad = |master| {
            let mut all = backends.iter();
            all.any(|each| each.address() == master && each.assessment.verdict.is_bad())
        };
        for (master, was_retired) in former {
            self.left(Vacancy {
                master,
                since: now,
                has_died: !was_retired && is_bad(master),
            });
        }
        self.joined(newcomers, now);
        // A drain is the operator's word that the master may go, even if it comes afterwards.
        for vacancy in &mut self.vacancies {
            vacancy.has_died &= !drained.has(vacancy.master);
        }
    }

    fn left(&mut self, vacancy: Vacancy) {
        self.vacancies.push(vacancy);
        // A cluster that has grown from one master to three is still short when one of them dies.
        if self.vacancies.len() >= self.spares.len() {
            self.vacancies.drain(..self.spares.len());
            self.spares.clear();
        }
    }

    fn joined(&mut self, mut newcomers: Vec<SocketAddr>, now: Time) {
        let is_back = |vacancy: &mut Vacancy| self.listed.contains_key(&vacancy.master);
        for vacancy in self.vacancies.extract_if(.., is_back) {
            newcomers.retain(|&master| master != vacancy.master);
        }
        let filled = newcomers.len().min(self.vacancies.len());
        self.vacancies.drain(..filled);
        self.spares
            .extend(std::iter::repeat_n(now, newcomers.len() - filled));
    }
}
