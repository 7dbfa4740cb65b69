//! The masters, as the nodes find them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use lifeline_policy::DrainList;
use lifeline_problem::Problem;
use lifeline_terminal::screen::listed;
use serde::Serialize;

use crate::fleet::report::SeenBackend;
use crate::fleet::{AskedNode, Fleet, counted};

/// What a node calls a master that has died and left the cluster's list.
const MISSING: &str = "missing";

#[derive(Serialize)]
pub(crate) struct MasterRow {
    pub(crate) address: SocketAddr,
    pub(crate) node: Option<String>,
    pub(crate) drained: bool,
    /// Of the nodes that know it.
    pub(crate) ready: usize,
    pub(crate) known: usize,
    /// How many nodes give each verdict, of those that cannot use it.
    pub(crate) verdicts: BTreeMap<String, usize>,
    pub(crate) connections: usize,
    pub(crate) flows: usize,
    #[serde(skip)]
    pub(crate) is_endpoint: bool,
}

pub(crate) fn rows(fleet: &Fleet, drains: &DrainList) -> Vec<MasterRow> {
    let mut rows = BTreeMap::new();
    for node in &fleet.nodes {
        for (address, seen) in as_seen_by(node) {
            let row = rows.entry(address).or_insert_with(|| MasterRow {
                address,
                node: fleet.node_at(address.ip()).map(|node| node.name.clone()),
                drained: drains.has(address),
                ready: 0,
                known: 0,
                verdicts: BTreeMap::new(),
                connections: 0,
                flows: 0,
                is_endpoint: false,
            });
            row.add(&seen);
        }
    }
    rows.into_values().collect()
}

/// What each of the node's proxies says of each master. None says anything of one that is missing.
pub(crate) fn as_seen_by(node: &AskedNode) -> BTreeMap<SocketAddr, Vec<&SeenBackend>> {
    let mut masters = BTreeMap::<_, Vec<_>>::new();
    for proxy in node.proxies() {
        for &address in &proxy.missing {
            masters.entry(address).or_default();
        }
        for backend in proxy.backends.iter().filter(|each| each.is_master()) {
            masters.entry(backend.address).or_default().push(backend);
        }
    }
    masters
}

/// `None` if the node can use it.
pub(crate) fn trouble(seen: &[&SeenBackend]) -> Option<String> {
    match seen.iter().find(|backend| !backend.usable) {
        Some(backend) => Some(backend.verdict.to_string()),
        None => seen.is_empty().then(|| MISSING.into()),
    }
}

impl MasterRow {
    fn add(&mut self, seen: &[&SeenBackend]) {
        self.known += 1;
        match trouble(seen) {
            Some(verdict) => *self.verdicts.entry(verdict).or_default() += 1,
            None => self.ready += 1,
        }
        self.connections += seen.iter().map(|it| it.connections as usize).sum::<usize>();
        // Two fences on one node count the same flows.
        self.flows += seen.iter().filter_map(|it| it.flows).max().unwrap_or(0) as usize;
        self.is_endpoint |= seen.iter().any(|backend| backend.is_endpoint());
    }

    pub(crate) fn is_good(&self) -> bool {
        self.ready * 2 > self.known
    }
}

/// One row for each master. The cluster lists them in one family, and a name may have both.
pub(crate) fn distinct(rows: &[MasterRow]) -> impl Iterator<Item = &MasterRow> {
    let guide = rows.iter().find(|row| row.is_endpoint).or(rows.first());
    let is_ipv4 = guide.map(|row| row.address.is_ipv4());
    rows.iter()
        .filter(move |row| Some(row.address.is_ipv4()) == is_ipv4)
}

/// Fails unless enough good masters are left once all of `drains` are out.
///
/// By default that is half of all, so that etcd keeps its quorum where it runs on the masters.
pub(crate) fn check_enough_left(
    fleet: &Fleet,
    drains: &DrainList,
    least: Option<usize>,
) -> Result<(), Problem> {
    let rows = rows(fleet, drains);
    // One that is drained and down has left every list, and counts still.
    let is_known = |&ip: &IpAddr| rows.iter().any(|row| row.address.ip() == ip);
    let gone = BTreeSet::from_iter(drains.0.iter().filter(|ip| !is_known(ip)));
    let all = (distinct(&rows).count() + gone.len()).max(fleet.control_plane.len());
    let least = least.unwrap_or(all.div_ceil(2));

    let is_left = |row: &&MasterRow| !row.drained && row.is_good();
    let left = distinct(&rows).filter(is_left).count();
    if left >= least {
        return Ok(());
    }
    let drained = drains
        .0
        .iter()
        .map(|&ip| format!("{} would be drained", fleet.name_of(ip)));
    let bad = distinct(&rows).filter(|row| !row.drained && !row.is_good());
    let bad = bad.map(|row| {
        let name = fleet.name_of(row.address.ip());
        format!(
            "only {} of {} nodes find {name} ready",
            row.ready, row.known
        )
    });
    Err(Problem::new(
        format!(
            "{} of {all} would be left, and it takes {least}: {}",
            counted(left, "good master"),
            listed(&Vec::from_iter(drained.chain(bad)))
        ),
        "undrain or mend another master first. If fewer will do, give --min-masters",
    ))
}
