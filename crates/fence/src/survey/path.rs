//! Compares a pod's sockets with what conntrack has of them, which shows its data path.

use std::net::SocketAddr;

use crate::client::Client;
use crate::flows::TrackedFlow;
use crate::message::DataPath;

/// A socket that is connected to the Service or to a master.
pub(super) struct Listed {
    pub(super) client: Client,
    pub(super) is_open: bool,
    /// Where it leads, if that is known.
    pub(super) server: Option<SocketAddr>,
    /// Its destination when it reached netfilter, if it does.
    pub(super) tracked_as: Option<SocketAddr>,
}

impl Listed {
    /// `flow` has this socket's local address.
    pub(super) fn match_with(&mut self, flow: &TrackedFlow) {
        // Two sockets can share a local address, if they dial different ones.
        if self.server.is_some_and(|server| server != flow.server) {
            return;
        }
        self.server = Some(flow.server);
        // Open vSwitch keeps its flows in zones, and their packets meet no rule of netfilter's.
        if !flow.has_zone {
            self.tracked_as = Some(flow.dialled);
        }
    }

    /// Whether conntrack knows all that a nudge needs.
    pub(super) fn is_tracked_as_dialled(&self) -> bool {
        self.tracked_as == Some(self.client.dialled)
    }
}

/// What one pod's sockets show, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    Shows(DataPath),
    /// Netfilter sees a flow to a master. The pod may have dialled that master, or a program may
    /// have changed its `connect`.
    TrackedToMaster,
    Untracked,
    OutOfReach,
}

/// The best counts. A sidecar takes its pod's flows before they leave, and makes its own.
pub(super) fn evidence(sockets: &[Listed], service: SocketAddr) -> Option<Evidence> {
    let of_socket = |socket: &Listed| match socket.tracked_as {
        Some(address) if address == service => Evidence::Shows(DataPath::Netfilter),
        Some(_) if socket.client.dialled == service => Evidence::Shows(DataPath::TranslatesEarlier),
        Some(_) => Evidence::TrackedToMaster,
        None if socket.client.link.is_some() => Evidence::Untracked,
        None => Evidence::OutOfReach,
    };
    let open = sockets.iter().filter(|socket| socket.is_open);
    open.map(of_socket).min()
}

/// The worst that any pod shows. `connects_are_translated` is asked only if that decides it.
pub(super) fn of_node(
    pods: &[Evidence],
    connects_are_translated: impl FnOnce() -> bool,
) -> Option<DataPath> {
    let shown = pods.iter().filter_map(|evidence| match evidence {
        Evidence::Shows(path) => Some(*path),
        Evidence::Untracked => Some(DataPath::BypassesNetfilter),
        Evidence::TrackedToMaster | Evidence::OutOfReach => None,
    });
    shown.max().or_else(|| {
        let is_translated = pods.contains(&Evidence::TrackedToMaster) && connects_are_translated();
        is_translated.then_some(DataPath::TranslatesEarlier)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Neighbour;
    use crate::flows::Phase;

    const SERVICE: &str = "10.96.0.1:443";
    const MASTER: &str = "10.0.0.11:6443";

    /// Each of conntrack's entries is what it saw dialled, and whether it is in a zone.
    fn socket(dialled: &str, entries: &[(&str, bool)]) -> Listed {
        let (interface, mac) = (7, [2; 6]);
        let client = Client {
            local: "10.244.0.2:40000".parse().unwrap(),
            dialled: dialled.parse().unwrap(),
            link: Some(Neighbour { interface, mac }),
        };
        let mut socket = Listed {
            client,
            is_open: true,
            server: None,
            tracked_as: None,
        };
        for &(dialled, has_zone) in entries {
            socket.match_with(&TrackedFlow {
                client: client.local,
                dialled: dialled.parse().unwrap(),
                server: MASTER.parse().unwrap(),
                phase: Phase::Open,
                has_zone,
            });
        }
        socket
    }

    fn path(pods: &[&[Listed]], connects_are_translated: bool) -> Option<DataPath> {
        let of_pod = |sockets: &&[Listed]| evidence(sockets, SERVICE.parse().unwrap());
        let pods: Vec<_> = pods.iter().filter_map(of_pod).collect();
        of_node(&pods, || connects_are_translated)
    }

    #[test]
    fn each_data_path_is_told_from_the_others() {
        use DataPath::{BypassesNetfilter, Netfilter, TranslatesEarlier};
        #[rustfmt::skip]
        let cases = [
            ("kube-proxy",         socket(SERVICE, &[(SERVICE, false)]),                 false, Some(Netfilter)),
            ("tc",                 socket(SERVICE, &[(MASTER, false)]),                  false, Some(TranslatesEarlier)),
            ("a switch, a router", socket(SERVICE, &[(MASTER, false), (SERVICE, true)]), false, Some(TranslatesEarlier)),
            ("a switch alone",     socket(SERVICE, &[(SERVICE, true)]),                  false, Some(BypassesNetfilter)),
            ("at connect",         socket(MASTER, &[(MASTER, false)]),                   true,  Some(TranslatesEarlier)),
            ("redirects",          socket(MASTER, &[]),                                  true,  Some(BypassesNetfilter)),
            ("by name",            socket(MASTER, &[(MASTER, false)]),                   false, None),
        ];
        for (name, socket, connects_are_translated, expected) in cases {
            assert_eq!(
                path(&[&[socket]], connects_are_translated),
                expected,
                "{name}"
            );
        }
    }

    #[test]
    fn a_flow_to_a_sidecar_shows_no_bypass_but_another_pods_does() {
        let meshed = [socket(SERVICE, &[]), socket(SERVICE, &[(SERVICE, false)])];
        assert_eq!(path(&[&meshed], false), Some(DataPath::Netfilter));
        let worst = path(&[&meshed, &[socket(SERVICE, &[])]], false);
        assert_eq!(worst, Some(DataPath::BypassesNetfilter));
    }
}
