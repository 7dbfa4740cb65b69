//! Compares a pod's sockets with what conntrack has of them, which shows its data path.

use std::net::SocketAddr;

use crate::client::ClientEnd;
use crate::flows::TrackedFlow;
use crate::message::PodPath;

/// A socket that is connected to the Service or to a master.
pub(super) struct Listed {
    pub(super) client: ClientEnd,
    pub(super) is_open: bool,
    /// Where it leads, if that is known.
    pub(super) server: Option<SocketAddr>,
    /// Its destination when it reached netfilter, if it does.
    pub(super) tracked_as: Option<SocketAddr>,
}

impl Listed {
    /// `flow` has this socket's local address.
    pub(super) fn match_with(&mut self, flow: &TrackedFlow) {
        // Two sockets can share a local address, if they dial different ones. So a flow with both of
        // this one's ends counts over any other, whichever conntrack lists first.
        let has_both_ends = flow.dialled == self.client.dialled && !flow.has_zone;
        let is_ruled_out =
            self.is_tracked_as_dialled() || self.server.is_some_and(|server| server != flow.server);
        if is_ruled_out && !has_both_ends {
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
pub(super) enum Clue {
    Shows(PodPath),
    /// Netfilter sees a flow to a master. The pod may have dialled that master, or a program may
    /// have changed its `connect`.
    TrackedToMaster,
    Untracked,
    OutOfReach,
}

/// The best counts. A sidecar takes its pod's flows before they leave, and makes its own.
pub(super) fn clue(sockets: &[Listed], service: SocketAddr) -> Option<Clue> {
    let of_socket = |socket: &Listed| match socket.tracked_as {
        Some(address) if address == service => Clue::Shows(PodPath::Netfilter),
        Some(_) if socket.client.dialled == service => Clue::Shows(PodPath::TranslatesEarlier),
        Some(_) => Clue::TrackedToMaster,
        None if socket.client.link.is_some() => Clue::Untracked,
        None => Clue::OutOfReach,
    };
    let open = sockets.iter().filter(|socket| socket.is_open);
    open.map(of_socket).min()
}

/// The worst that any pod shows. `connects_are_translated` is asked only if that decides it.
pub(super) fn of_node(
    pods: &[Clue],
    connects_are_translated: impl FnOnce() -> bool,
) -> Option<PodPath> {
    let shown = pods.iter().filter_map(|clue| match clue {
        Clue::Shows(path) => Some(*path),
        Clue::Untracked => Some(PodPath::BypassesNetfilter),
        Clue::TrackedToMaster | Clue::OutOfReach => None,
    });
    let shown = shown.max();
    let is_open_question =
        shown < Some(PodPath::TranslatesEarlier) && pods.contains(&Clue::TrackedToMaster);
    if is_open_question && connects_are_translated() {
        return Some(PodPath::TranslatesEarlier);
    }
    shown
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
        let client = ClientEnd {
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

    fn path(pods: &[&[Listed]], connects_are_translated: bool) -> Option<PodPath> {
        let of_pod = |sockets: &&[Listed]| clue(sockets, SERVICE.parse().unwrap());
        let pods: Vec<_> = pods.iter().filter_map(of_pod).collect();
        of_node(&pods, || connects_are_translated)
    }

    #[test]
    fn each_data_path_is_told_from_the_others() {
        use PodPath::{BypassesNetfilter, Netfilter, TranslatesEarlier};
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
    fn a_flow_from_the_same_port_to_another_address_does_not_hide_a_sockets_own() {
        for other in ["10.0.0.99:6443", MASTER] {
            for is_own_first in [true, false] {
                let mut socket = socket(SERVICE, &[]);
                let mut flows = [(other, other), (SERVICE, MASTER)];
                flows.rotate_left(is_own_first.into());
                for (dialled, server) in flows {
                    socket.match_with(&TrackedFlow {
                        client: socket.client.local,
                        dialled: dialled.parse().unwrap(),
                        server: server.parse().unwrap(),
                        phase: Phase::Open,
                        has_zone: false,
                    });
                }
                assert!(socket.is_tracked_as_dialled(), "{flows:?}");
                assert_eq!(socket.server, MASTER.parse().ok());
            }
        }
    }

    #[test]
    fn one_pod_that_kube_proxy_serves_hides_no_translation_at_connect() {
        let by_kube_proxy = [socket(SERVICE, &[(SERVICE, false)])];
        let to_master = [socket(MASTER, &[(MASTER, false)])];
        let paths = [false, true].map(|answer| path(&[&by_kube_proxy, &to_master], answer));
        assert_eq!(
            paths,
            [PodPath::Netfilter, PodPath::TranslatesEarlier].map(Some)
        );
    }

    #[test]
    fn a_flow_to_a_sidecar_shows_no_bypass_but_another_pods_does() {
        let meshed = [socket(SERVICE, &[]), socket(SERVICE, &[(SERVICE, false)])];
        assert_eq!(path(&[&meshed], false), Some(PodPath::Netfilter));
        let worst = path(&[&meshed, &[socket(SERVICE, &[])]], false);
        assert_eq!(worst, Some(PodPath::BypassesNetfilter));
    }
}
