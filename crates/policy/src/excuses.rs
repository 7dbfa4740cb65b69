//! Finds the backends that fail through no fault of a master's. An excuse changes what is reported,
//! and never a route.

use std::net::SocketAddr;

use crate::backend::{Backend, Excuse};
use crate::membership::BackendKind;

/// `missing` are the masters that have died, and that nothing has replaced.
pub(crate) fn assign(backends: &mut [Backend<'_>], missing: &[SocketAddr]) {
    let any = |is_so: fn(&Backend<'_>) -> bool| backends.iter().any(is_so);
    let goes_another_way =
        any(is_another_way) && !any(|each| each.member.is_endpoint() && each.works());
    let that_way_works = any(|each| is_another_way(each) && each.works());

    let is_stale =
        |each: &Backend<'_>| is_stale_address(each) && !missing.contains(&each.address());
    let is_new =
        |each: &&Backend<'_>| each.member.is_endpoint() && each.member.names().count() == 0;
    let stale = backends.iter().filter(|each| is_stale(each));
    let has_successors = stale.count() <= backends.iter().filter(is_new).count();

    for backend in backends.iter_mut().filter(|each| each.has_fault()) {
        let never_answered = backend.seen.readyz.last_pass.is_none();
        let is_out_of_reach = backend.member.is_endpoint()
            && goes_another_way
            && (never_answered || (backend.is_cut_off() && that_way_works));
        if is_out_of_reach {
            backend.excuse = Some(Excuse::OutOfReach);
        } else if has_successors && is_stale(backend) {
            backend.excuse = Some(Excuse::Replaced);
        }
    }
}

fn is_another_way(backend: &Backend<'_>) -> bool {
    backend.member.kind != BackendKind::Master && backend.member.names().count() > 0
}

/// A dead address in a name is still a fault, since the name's other clients dial it.
fn is_stale_address(backend: &Backend<'_>) -> bool {
    let member = backend.member;
    backend.has_fault()
        && !member.is_balancer()
        && !member.is_unlisted()
        && member.sources.iter().all(|source| source.is_address())
}
