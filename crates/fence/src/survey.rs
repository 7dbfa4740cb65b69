//! Looks at the pods' sockets, to learn their data path and the flows that conntrack does not list.
//!
//! A network plugin's name says little of that, since its settings choose the path. So this compares
//! each pod's sockets in `/proc` with what conntrack has of them.

mod links;
mod listing;
mod namespaces;
mod path;
mod socket_table;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use self::links::Links;
use self::listing::Pod;
pub use self::namespaces::{namespace_of, processes_by_namespace};
use self::path::{Clue, Listed};
use crate::client::ClientEnd;
use crate::connect::ConnectProgram;
use crate::link::LinkSocket;
use crate::message::{Detour, DetourFault, PodCover, PodPath, code};
use crate::{cgroup, flows};

const MOST_NAMED: usize = 32;

/// How to know a pod, which this crate does not.
#[derive(Clone, Copy)]
pub struct Conventions {
    pub sees_host_processes: fn() -> bool,
    pub is_in_pod: fn(i32) -> bool,
    /// From its processes.
    pub name_of_pod: fn(&[i32]) -> Option<String>,
    /// By the last part of its path.
    pub is_cgroup_of_pods: fn(&str) -> bool,
}

/// A client that conntrack does not list under the address that it dialled.
pub(crate) struct Hidden {
    pub(crate) client: ClientEnd,
    pub(crate) is_open: bool,
    /// Where its flow leads, if that is known.
    pub(crate) server: Option<SocketAddr>,
}

#[derive(Clone, Default)]
pub(crate) struct PodSurvey {
    pub(crate) cover: PodCover,
    pub(crate) hidden: Arc<[Hidden]>,
    /// Where the `connect` program belongs. `None` too where netfilter does the detour.
    pub(crate) cgroup: Option<PathBuf>,
}

/// `known` is the data path that the last survey found. It stands until a pod shows another.
pub(crate) fn take(
    service: SocketAddr,
    masters: &BTreeSet<SocketAddr>,
    known: Option<PodPath>,
    conventions: Conventions,
) -> io::Result<PodSurvey> {
    let links = Links::list()?;
    let mut namespaces = processes_by_namespace();
    let mut remove = |pid| namespaces.remove(&namespace_of(pid)?);
    let on_host = remove("self").unwrap_or_default();
    // It differs from ours only if the proxy was put in a namespace, whose uplink may lead there.
    remove("1");
    let is_blind = !links.is_empty() && !(conventions.sees_host_processes)();

    let mut pods = listing::pods(namespaces, &links, conventions);
    let remotes = masters.iter().copied().chain([service]).collect();
    listing::fill(&mut pods, &remotes, &links);
    let mut of_host = listing::of_host(service);
    let all = pods.iter_mut().flat_map(|pod| &mut pod.sockets);
    let translates = match_with_conntrack(all.chain(&mut of_host), service, masters)?;

    let clue = |pod: &Pod| path::clue(&pod.sockets, service);
    let mut shown: Vec<_> = pods.iter().filter_map(clue).collect();
    shown.extend(translates.then_some(Clue::Shows(PodPath::Netfilter)));
    let path = path::of_node(&shown, || connects_are_translated(service)).or(known);
    let beyond = pods
        .iter()
        .filter(|pod| clue(pod) == Some(Clue::OutOfReach));
    let mut cover = PodCover {
        path,
        is_blind,
        out_of_reach: beyond
            .take(MOST_NAMED)
            .map(|pod| name(pod, conventions))
            .collect(),
        tap_fault: LinkSocket::open().err().map(code),
        detour_fault: None,
    };

    let mut cgroup = None;
    if path != Some(PodPath::Netfilter) {
        let linked = pods.iter().filter(|pod| pod.namespace.is_some());
        let processes = linked.flat_map(|pod| &pod.processes).chain(&on_host);
        cgroup = cgroup::find(conventions.is_cgroup_of_pods, &processes.copied().collect());
        cover.detour_fault = path.and_then(|_| try_detour(service, cgroup.as_ref()).err());
    }

    let in_pods = pods.into_iter().flat_map(|pod| pod.sockets);
    let reachable = in_pods.filter(|socket| socket.client.link.is_some());
    let hidden = reachable
        .chain(of_host)
        .filter(|socket| !socket.is_tracked_as_dialled());
    let hidden = hidden.map(|socket| Hidden {
        client: socket.client,
        is_open: socket.is_open,
        server: socket.server,
    });
    Ok(PodSurvey {
        cover,
        hidden: hidden.collect(),
        cgroup,
    })
}

/// Says whether netfilter has translated the Service for any pod, even one that `/proc` lacks.
///
/// Conntrack is read last, and it keeps a flow for a while after its end. So it misses no socket
/// that it tracks.
fn match_with_conntrack<'a>(
    sockets: impl Iterator<Item = &'a mut Listed>,
    service: SocketAddr,
    masters: &BTreeSet<SocketAddr>,
) -> io::Result<bool> {
    let mut by_address = BTreeMap::<_, Vec<_>>::new();
    for socket in sockets {
        socket.server = Some(socket.client.dialled).filter(|&dialled| dialled != service);
        by_address
            .entry(socket.client.local)
            .or_default()
            .push(socket);
    }
    let own_addresses = links::addresses(None)?;
    let mut translates = false;
    flows::on_ports_of(masters, |flow| {
        let is_pods = !own_addresses.contains_key(&flow.client.ip());
        translates |= is_pods && flow.dialled == service && !flow.has_zone;
        for socket in by_address.get_mut(&flow.client).into_iter().flatten() {
            socket.match_with(&flow);
        }
    })?;
    Ok(translates)
}

/// Sends the Service a SYN, and asks conntrack where that was first headed.
fn connects_are_translated(service: SocketAddr) -> bool {
    let first_destination = || {
        let socket = Socket::new(Domain::for_address(service), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        socket.set_linger(Some(Duration::ZERO))?;
        _ = socket.connect(&service.into());
        match service {
            SocketAddr::V4(_) => socket.original_dst_v4(),
            SocketAddr::V6(_) => socket.original_dst_v6(),
        }
    };
    first_destination().is_ok_and(|first| first.as_socket() != Some(service))
}

fn try_detour(service: SocketAddr, cgroup: Option<&PathBuf>) -> Result<(), DetourFault> {
    let (from, to) = (service, service);
    ConnectProgram::attach(Detour { from, to }, cgroup.ok_or(DetourFault::NoCgroup)?).map(drop)
}

fn name(pod: &Pod, conventions: Conventions) -> String {
    let ip = pod.sockets[0].client.local.ip();
    match (conventions.name_of_pod)(&pod.processes) {
        Some(name) => format!("{name} ({ip})"),
        None => ip.to_string(),
    }
}
