//! Decides what each segment on the tap calls for. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::drains::Drains;
use super::progress::Progress;
use super::senders::{Sender, Senders};
use crate::client::{ClientEnd, Neighbour};
use crate::segment::Segment;

/// How many clients of each kind are offered a reset whose owner is not known.
const MOST_OFFERS: usize = 8;
/// A pod's kernel answers a nudge at once, unless the node is very busy.
const NUDGE_IS_ANSWERED: Duration = Duration::from_millis(100);

#[derive(Clone, Default, PartialEq)]
pub(super) struct Subjects {
    pub(super) service: Option<SocketAddr>,
    pub(super) suspects: Vec<SocketAddr>,
    /// As in [`crate::Targets`].
    pub(super) rejected: Vec<SocketAddr>,
    pub(super) dead: Vec<SocketAddr>,
}

#[derive(Clone, Copy)]
pub(super) enum Sight {
    ArrivesFrom(Neighbour),
    LeavesBy(i32),
}

#[derive(Debug, PartialEq)]
pub(super) enum FlowState {
    /// One of these has sent the segment, most likely the first. Only that one takes the reset.
    Stuck(Vec<ClientEnd>),
    /// The segment's sender serves a client.
    Served,
}

pub(super) struct Watch {
    pub(super) subjects: Subjects,
    pub(super) drains: Drains,
    own_ttl: u8,
    senders: Senders,
    progress: Progress,
    /// netkit shows nothing on a pod's link. These two then tell who may have sent a segment.
    by_port: BTreeMap<u16, Vec<ClientEnd>>,
    nudged: VecDeque<(Instant, ClientEnd)>,
}

impl Watch {
    pub(super) fn new(own_ttl: u8) -> Watch {
        Watch {
            subjects: Subjects::default(),
            drains: Drains::new(Instant::now()),
            own_ttl,
            senders: Senders::default(),
            progress: Progress::default(),
            by_port: BTreeMap::new(),
            nudged: VecDeque::new(),
        }
    }

    pub(super) fn know(&mut self, clients: impl Iterator<Item = ClientEnd>) {
        self.by_port.clear();
        for client in clients {
            let with_port = self.by_port.entry(client.local.port());
            let with_port = with_port.or_insert_with(|| Vec::with_capacity(1));
            if with_port.len() < MOST_OFFERS {
                with_port.push(client);
            }
        }
    }

    pub(super) fn nudged(&mut self, client: ClientEnd, now: Instant) {
        self.nudged.push_front((now, client));
        self.nudged.truncate(MOST_OFFERS);
    }

    pub(super) fn see(
        &mut self,
        segment: &Segment,
        sight: Sight,
        now: Instant,
    ) -> Option<FlowState> {
        let as_written = |link| Sender::Client(as_written(segment, link));
        match sight {
            Sight::ArrivesFrom(link) if self.subjects.suspects.contains(&segment.source) => {
                self.drains.arrives(segment, now);
                let serves = self.progress.arrives(segment, link.interface, now);
                return serves.then_some(FlowState::Served);
            }
            Sight::ArrivesFrom(link) => self.senders.note(segment, as_written(Some(link))),
            Sight::LeavesBy(_) if self.is_own(segment) => self.senders.note(segment, Sender::Own),
            // The host's own client, whose segment a switch on the host has yet to translate.
            Sight::LeavesBy(_) if Some(segment.destination) == self.subjects.service => {
                self.senders.note(segment, as_written(None));
            }
            Sight::LeavesBy(interface) => return self.leaves(segment, interface, now),
        }
        None
    }

    fn is_own(&self, segment: &Segment) -> bool {
        segment.ttl == self.own_ttl && self.senders.of(segment).is_none()
    }

    /// What netfilter has rejected never gets this far, so no flow is reset twice.
    fn leaves(&mut self, segment: &Segment, interface: i32, now: Instant) -> Option<FlowState> {
        let (subjects, server) = (&self.subjects, segment.destination);
        let mut clients = match self.senders.of(segment) {
            _ if !subjects.suspects.contains(&server) => return None,
            Some(Sender::Own | Sender::Answered) => return None,
            _ if !subjects.rejected.contains(&server) => {
                self.progress.leaves(segment, interface);
                if self.drains.has(server) {
                    let clients = self.possible_senders(segment, now);
                    self.drains.leaves(segment, clients, now);
                }
                return None;
            }
            Some(Sender::Client(client)) => vec![client],
            None => self.likely_senders(segment, now),
        };
        let resets_service = subjects.dead.contains(&server);
        clients.retain(|client| {
            client.dialled == server || (resets_service && Some(client.dialled) == subjects.service)
        });
        if clients.is_empty() {
            return None;
        }
        if self.senders.of(segment).is_some() {
            self.senders.answered(segment);
        }
        Some(FlowState::Stuck(clients))
    }

    /// Netfilter translates the host's own flows before the tap sees them. It also translates back
    /// a reset that is addressed to what the tap has seen.
    fn possible_senders(&self, segment: &Segment, now: Instant) -> Vec<ClientEnd> {
        if let Some(Sender::Client(client)) = self.senders.of(segment) {
            return vec![client];
        }
        let mut clients = self.likely_senders(segment, now);
        clients.push(as_written(segment, None));
        clients
    }

    /// NAT keeps a client's port where it can. Where it has not, the segment may answer a nudge.
    fn likely_senders(&self, segment: &Segment, now: Instant) -> Vec<ClientEnd> {
        let port = segment.source.port();
        let mut clients = self.by_port.get(&port).cloned().unwrap_or_default();
        let is_bare_ack = segment.payload_length == 0 && segment.acknowledgement.is_some();
        for &(at, client) in &self.nudged {
            if is_bare_ack && now - at < NUDGE_IS_ANSWERED && !clients.contains(&client) {
                clients.push(client);
            }
        }
        clients
    }
}

fn as_written(segment: &Segment, link: Option<Neighbour>) -> ClientEnd {
    ClientEnd {
        local: segment.source,
        dialled: segment.destination,
        link,
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use super::*;

    const fn end(last: u8, port: u16) -> SocketAddr {
        SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, last)), port)
    }

    const SERVICE: SocketAddr = end(1, 443);
    const SUSPECT: SocketAddr = end(11, 6443);
    const HEALTHY: SocketAddr = end(12, 6443);
    const POD: SocketAddr = end(200, 40_000);
    const MASQUERADED: SocketAddr = end(100, 50_000);
    const OWN_TTL: u8 = 99;
    const UPLINK: i32 = 2;
    const OUT: Sight = Sight::LeavesBy(UPLINK);

    const fn link(interface: i32) -> Neighbour {
        let mac = [2; 6];
        Neighbour { interface, mac }
    }

    const CLIENT: ClientEnd = ClientEnd {
        local: POD,
        dialled: SERVICE,
        link: Some(link(7)),
    };

    fn watch(rejected: &[SocketAddr], dead: &[SocketAddr]) -> Watch {
        let mut watch = Watch::new(OWN_TTL);
        watch.subjects = Subjects {
            service: Some(SERVICE),
            suspects: vec![SUSPECT],
            rejected: rejected.into(),
            dead: dead.into(),
        };
        watch
    }

    fn segment(source: SocketAddr, destination: SocketAddr) -> Segment {
        Segment {
            source,
            destination,
            ttl: 64,
            sequence: 1000,
            acknowledgement: Some(u32::MAX - 50),
            payload_length: 0,
            is_last: false,
        }
    }

    /// The pod's segment crosses its link and a bridge, and leaves for `server`.
    fn send(watch: &mut Watch, dialled: SocketAddr, server: SocketAddr) -> Option<FlowState> {
        let now = Instant::now();
        for interface in [7, 8] {
            let sight = Sight::ArrivesFrom(link(interface));
            assert_eq!(watch.see(&segment(POD, dialled), sight, now), None);
        }
        watch.see(&segment(MASQUERADED, server), OUT, now)
    }

    #[test]
    fn only_a_flow_that_leaves_for_a_rejected_master_is_reset_and_on_its_own_link() {
        let stuck = |dialled| Some(FlowState::Stuck(vec![ClientEnd { dialled, ..CLIENT }]));
        let both = [SUSPECT];
        #[rustfmt::skip]
    let cases = [
        (watch(&both, &both), SERVICE, SUSPECT, stuck(SERVICE)),
        (watch(&both, &both), SERVICE, HEALTHY, None),
        (watch(&both, &[]),   SUSPECT, SUSPECT, stuck(SUSPECT)),
        (watch(&both, &[]),   SERVICE, SUSPECT, None),
        (watch(&[], &[]),     SUSPECT, SUSPECT, None),
    ];
        for (mut watch, dialled, server, expected) in cases {
            assert_eq!(send(&mut watch, dialled, server), expected);
        }
    }

    #[test]
    fn a_segment_is_answered_once_however_often_it_leaves_and_again_if_it_is_repeated() {
        let mut watch = watch(&[SUSPECT], &[SUSPECT]);
        assert!(send(&mut watch, SERVICE, SUSPECT).is_some());
        let again = watch.see(&segment(MASQUERADED, SUSPECT), OUT, Instant::now());
        assert_eq!(again, None);
        assert!(send(&mut watch, SERVICE, SUSPECT).is_some());
    }

    #[test]
    fn the_hosts_own_client_behind_a_switch_is_reset_by_route() {
        let (mut watch, now) = (watch(&[SUSPECT], &[SUSPECT]), Instant::now());
        watch.see(&segment(POD, SERVICE), Sight::LeavesBy(9), now);
        let routed = ClientEnd {
            link: None,
            ..CLIENT
        };
        let found = watch.see(&segment(MASQUERADED, SUSPECT), OUT, now);
        assert_eq!(found, Some(FlowState::Stuck(vec![routed])));
    }

    #[test]
    fn where_a_link_shows_nothing_the_port_or_a_nudge_tells_the_client_but_a_probe_has_none() {
        let (mut watch, now) = (watch(&[SUSPECT], &[SUSPECT]), Instant::now());
        let stuck = Some(FlowState::Stuck(vec![CLIENT]));
        let (same_port, new_port) = (
            segment(end(100, 40_000), SUSPECT),
            segment(MASQUERADED, SUSPECT),
        );
        watch.know([CLIENT].into_iter());
        assert_eq!(watch.see(&same_port, OUT, now), stuck);
        assert_eq!(watch.see(&new_port, OUT, now), None);
        watch.nudged(CLIENT, now);
        assert_eq!(watch.see(&new_port, OUT, now), stuck);
        assert_eq!(watch.see(&new_port, OUT, now + NUDGE_IS_ANSWERED), None);

        let ttl = OWN_TTL;
        assert_eq!(watch.see(&Segment { ttl, ..same_port }, OUT, now), None);
    }

    /// Each reply is when it comes in milliseconds, where it starts, its length, and how many of the
    /// client's bytes it acknowledges.
    fn served(ttl: u8, interface: i32, replies: &[(u64, u32, u32, u32)]) -> Vec<bool> {
        let (mut watch, start) = (watch(&[], &[]), Instant::now());
        let first = segment(MASQUERADED, SUSPECT);
        watch.see(&Segment { ttl, ..first }, OUT, start);
        let each = replies.iter().map(|&(at, offset, payload_length, heard)| {
            let reply = Segment {
                sequence: first.acknowledgement.unwrap().wrapping_add(offset),
                acknowledgement: Some(first.sequence + heard),
                payload_length,
                ..segment(SUSPECT, MASQUERADED)
            };
            let (sight, now) = (
                Sight::ArrivesFrom(link(interface)),
                start + Duration::from_millis(at),
            );
            watch.see(&reply, sight, now) == Some(FlowState::Served)
        });
        each.collect()
    }

    #[test]
    fn an_answer_or_a_stream_is_service() {
        assert_eq!(served(64, UPLINK, &[(5, 0, 900, 200)]), [true]);
        let events = [(0, 0, 900, 0), (600, 900, 900, 0), (2600, 1800, 900, 0)];
        assert_eq!(served(64, UPLINK, &events), [false, true, true]);
    }

    #[test]
    fn a_burst_its_repeats_a_ping_a_probes_answer_and_a_pods_forgery_are_not() {
        let unheard = [
            (0, 0, 900, 0),
            (9, 900, 900, 0),
            (700, 0, 900, 0),
            (4000, 1800, 900, 0),
        ];
        assert_eq!(served(64, UPLINK, &unheard), [false; 4]);
        assert_eq!(served(64, UPLINK, &[(5, 0, 39, 39)]), [false]);
        let answer = [(5, 0, 900, 200)];
        assert_eq!(served(OWN_TTL, UPLINK, &answer), [false]);
        assert_eq!(served(64, 7, &answer), [false]);
    }
}
