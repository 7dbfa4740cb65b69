//! Tells the masters from the load balancers. Only the cluster's own list can show which is which.

use std::net::SocketAddr;

use super::Member;
use crate::settings::Settings;
use crate::source::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    /// The list cannot be read, or the address has not answered. The relay takes it for a master.
    Unknown,
    Master,
    /// Its probes and its clients may meet different apiservers.
    Balancer,
}

pub(super) fn assign(
    members: &mut [Member],
    settings: &Settings,
    works: impl Fn(SocketAddr) -> bool,
) {
    let is_declared = settings.load_balancer == Some(true);
    for member in members.iter_mut() {
        member.was_endpoint |= member.is_endpoint();
        member.was_declared = is_declared && (member.was_declared || member.names().count() > 0);
    }
    // On a master, the kubeconfig may name its own apiserver by way of loopback.
    let own_port = members
        .iter()
        .find(|each| each.is_local())
        .map(|each| each.address.port());
    let is_own =
        |address: SocketAddr| address.ip().is_loopback() && Some(address.port()) == own_port;
    let masters_names = masters_names(members);
    let has_list = members.iter().any(Member::is_endpoint);
    // An address that is unlisted and dead may as well be a master that the list has dropped.
    let serving_names = names_of(members, |member| has_list && works(member.address));

    // One that no source lists has nothing left to tell by, so it stays what it was.
    for member in members.iter_mut().filter(|member| !member.is_unlisted()) {
        let is_in = |names: &[Source]| member.names().any(|name| names.contains(name));
        let seems_balancer = member.kind == BackendKind::Balancer || is_in(&serving_names);
        // Until the upstreams have answered, a saved address may be one of theirs.
        let may_be_declared = member.sources.contains(&Source::Saved) && !member.is_local();
        member.kind = match settings.load_balancer {
            Some(true) if member.is_proven_master() && may_be_declared => BackendKind::Unknown,
            _ if member.is_proven_master() || is_own(member.address) => BackendKind::Master,
            Some(true) => BackendKind::Balancer,
            _ if is_in(&masters_names) => BackendKind::Master,
            None if seems_balancer => BackendKind::Balancer,
            None | Some(false) => BackendKind::Unknown,
        };
    }
}

/// A name that has one master among its addresses is the masters' own. Its others may be of another
/// family, or have died before this run.
pub(super) fn masters_names(members: &[Member]) -> Vec<Source> {
    names_of(members, Member::is_proven_master)
}

/// The upstreams that list one of the chosen members.
fn names_of(members: &[Member], is_chosen: impl Fn(&Member) -> bool) -> Vec<Source> {
    let chosen = members.iter().filter(|member| is_chosen(member));
    chosen.flat_map(Member::names).cloned().collect()
}
