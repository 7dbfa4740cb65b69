//! Who on this node is connected to some addresses, found with no privilege.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::fence::POD_USER;
use crate::owner::Owner;
use crate::{pods, sock_diag, sockets};

pub const KUBELET: &str = "kubelet";
/// Pods that have been found are looked at again each time, whatever that costs.
const MOST_PODS_FOLLOWED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoundClient {
    /// `None` where the kernel does not tell.
    pub owner: Option<Owner>,
    pub remote: SocketAddr,
}

impl FoundClient {
    pub fn is(&self, program: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.is(program))
    }
}

#[derive(Default)]
pub struct ClientFinder {
    /// By cgroup. Finding one takes a search.
    owners: BTreeMap<u64, Option<Owner>>,
    /// The network namespaces in which the last search found a client, and the last that it read.
    pods_found: BTreeSet<u64>,
    last_pod: u64,
}

impl ClientFinder {
    /// Those in the host's network namespace, but for kube-lifeline itself.
    pub fn on_host(&mut self, servers: &BTreeSet<SocketAddr>) -> BTreeSet<FoundClient> {
        let user = rustix::process::geteuid();
        // Root's sockets can be anyone's.
        let own_sockets = user.is_root().then(sockets::own_inodes);
        let mut sockets = BTreeSet::new();
        for port in BTreeSet::from_iter(servers.iter().map(SocketAddr::port)) {
            sock_diag::connected_to(port, |socket| {
                let is_own = match &own_sockets {
                    Some(inodes) => inodes.contains(&socket.inode.into()),
                    None => socket.uid == user.as_raw(),
                };
                if servers.contains(&socket.remote) && !is_own && socket.uid != POD_USER {
                    sockets.insert((socket.cgroup, socket.remote));
                }
            });
        }

        self.learn_owners(sockets.iter().filter_map(|(cgroup, _)| *cgroup));
        let clients = sockets.into_iter().map(|(cgroup, remote)| FoundClient {
            owner: cgroup.and_then(|cgroup| self.owners[&cgroup].clone()),
            remote,
        });
        clients.filter(|each| !each.is("kube-lifeline")).collect()
    }

    /// The connections that the kubelet and kube-proxy have opened, each with its own port.
    ///
    /// It reads every socket of the host's.
    pub fn of_agents(&mut self) -> BTreeSet<(u16, SocketAddr)> {
        let mut sockets = Vec::new();
        sock_diag::outgoing(|socket| {
            let ends = (socket.local_port, socket.remote);
            sockets.extend(socket.cgroup.map(|cgroup| (cgroup, ends)));
        });
        self.learn_owners(sockets.iter().map(|(cgroup, _)| *cgroup));
        let is_agent = |owner: &Owner| owner.is(KUBELET) || owner.is("kube-proxy");
        sockets.retain(|(cgroup, _)| self.owners[cgroup].as_ref().is_some_and(is_agent));
        sockets.into_iter().map(|(_, ends)| ends).collect()
    }

    /// Afterwards it knows the owners of just these.
    fn learn_owners(&mut self, cgroups: impl Iterator<Item = u64>) {
        let mut known = std::mem::take(&mut self.owners);
        known.retain(|_, owner| owner.as_ref().is_none_or(is_still_there));
        for cgroup in cgroups {
            let find = || {
                known
                    .remove(&cgroup)
                    .unwrap_or_else(|| Owner::of_cgroup(cgroup))
            };
            self.owners.entry(cgroup).or_insert_with(find);
        }
    }

    /// Those in other network namespaces, each under the name of its pod's first program.
    ///
    /// Reading one namespace walks the kernel's whole table of sockets. So the search stops after
    /// `budget`, and the next goes on from there.
    pub fn in_pods(
        &mut self,
        servers: &BTreeSet<SocketAddr>,
        budget: Duration,
    ) -> BTreeSet<FoundClient> {
        let pods = pods::by_namespace();
        let followed = std::mem::take(&mut self.pods_found);
        let mut clients = BTreeSet::new();
        let mut search = |namespace: u64| {
            let Some(owner) = pods.get(&namespace) else {
                return;
            };
            let sockets = sockets::tcp_sockets_beside(owner.pid.unwrap_or_default());
            for socket in sockets.iter().filter(|each| servers.contains(&each.remote)) {
                let (owner, remote) = (Some(owner.clone()), socket.remote);
                clients.insert(FoundClient { owner, remote });
                self.pods_found.insert(namespace);
            }
        };
        let followed: Vec<_> = followed.into_iter().take(MOST_PODS_FOLLOWED).collect();
        followed.iter().copied().for_each(&mut search);

        let start = Instant::now();
        let in_turn = pods
            .range(self.last_pod + 1..)
            .chain(pods.range(..=self.last_pod));
        for (&namespace, _) in in_turn.filter(|(namespace, _)| !followed.contains(namespace)) {
            search(namespace);
            self.last_pod = namespace;
            if start.elapsed() > budget {
                break;
            }
        }
        clients
    }
}

fn is_still_there(owner: &Owner) -> bool {
    owner
        .pid
        .is_none_or(|pid| Owner::of_process(pid).as_ref() == Some(owner))
}
