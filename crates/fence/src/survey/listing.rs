//! Lists the sockets that are connected to some addresses, in each pod and within limits.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::Conventions;
use super::links::{Links, NamespaceId};
use super::path::Listed;
use super::socket_table::SocketTables;
use crate::client::ClientEnd;

/// Of namespaces that no link leads to. Only the host can make links, but a pod can make these.
const MOST_UNLINKED: usize = 256;
/// A pod's first processes are its sandbox and its containers' own.
const FIRST_PROCESSES: usize = 8;

/// Lines of `/proc` to read, and sockets to keep.
#[derive(Clone, Copy)]
struct Allowance {
    lines: usize,
    sockets: usize,
}

const FOR_A_NAMESPACE: Allowance = Allowance {
    lines: 1 << 16,
    sockets: 1 << 11,
};
const FOR_ALL_PODS: Allowance = Allowance {
    lines: 1 << 18,
    sockets: 1 << 13,
};

pub(super) struct Pod {
    pub(super) processes: Vec<i32>,
    /// `None` unless a link leads to it.
    pub(super) namespace: Option<NamespaceId>,
    pub(super) sockets: Vec<Listed>,
}

/// Those of the namespaces that a link leads to, or that hold a pod.
pub(super) fn pods(
    namespaces: BTreeMap<u64, Vec<i32>>,
    links: &Links,
    conventions: Conventions,
) -> Vec<Pod> {
    let each = namespaces.into_values().map(|mut processes| {
        processes.truncate(FIRST_PROCESSES);
        Pod {
            namespace: links.namespace_of(processes[0]),
            processes,
            sockets: Vec::new(),
        }
    });
    let (mut pods, unlinked): (Vec<_>, Vec<_>) = each.partition(|pod| pod.namespace.is_some());
    let is_pod = |pod: &Pod| pod.processes.iter().copied().any(conventions.is_in_pod);
    pods.extend(unlinked.into_iter().take(MOST_UNLINKED).filter(is_pod));
    pods
}

/// The pod with the most sockets comes last, so it cannot use up the others' allowance.
pub(super) fn fill(pods: &mut [Pod], remotes: &BTreeSet<SocketAddr>, links: &Links) {
    let with_tables = |pod| {
        let pod: &mut Pod = pod;
        (SocketTables::beside(pod.processes[0]), pod)
    };
    let mut pods: Vec<_> = pods.iter_mut().map(with_tables).collect();
    pods.sort_by_key(|(tables, _)| tables.size());
    let mut left = FOR_ALL_PODS;
    for (tables, pod) in pods {
        pod.sockets = sockets(&tables, remotes, &mut left);
        let Some(namespace) = pod.namespace.filter(|_| !pod.sockets.is_empty()) else {
            continue;
        };
        let ips = pod.sockets.iter().map(|each| each.client.local.ip());
        let Ok(ways) = links.leading_to(namespace, &ips.collect()) else {
            // The pod has gone meanwhile.
            pod.sockets.clear();
            continue;
        };
        for Listed { client, .. } in &mut pod.sockets {
            client.link = ways.get(&client.local.ip()).copied();
        }
    }
}

/// Netfilter sees each flow of the host's as it was dialled, so only those to the Service can hide.
pub(super) fn of_host(service: SocketAddr) -> Vec<Listed> {
    let tables = SocketTables::beside(std::process::id() as i32);
    let mut allowance = FOR_A_NAMESPACE;
    sockets(&tables, &BTreeSet::from([service]), &mut allowance)
}

fn sockets(
    tables: &SocketTables,
    remotes: &BTreeSet<SocketAddr>,
    left: &mut Allowance,
) -> Vec<Listed> {
    let mut sockets = Vec::new();
    let room = left.sockets.min(FOR_A_NAMESPACE.sockets);
    if room == 0 || left.lines == 0 {
        return sockets;
    }
    let lines = tables.visit(left.lines.min(FOR_A_NAMESPACE.lines), |connection| {
        if remotes.contains(&connection.remote) && sockets.len() < room {
            sockets.push(Listed {
                client: ClientEnd {
                    local: connection.local,
                    dialled: connection.remote,
                    link: None,
                },
                is_open: connection.is_open,
                server: None,
                tracked_as: None,
            });
        }
    });
    left.lines = left.lines.saturating_sub(lines);
    left.sockets -= sockets.len();
    sockets
}
