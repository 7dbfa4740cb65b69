//! Follows each flow of a master that is being drained, and says when to reset it. It does no I/O.
//!
//! nftables cannot do this. A rule resets a flow only when the client speaks, which is when it asks.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lifeline_policy::{Drain, Exchanges, Time, Traffic};

use crate::client::ClientEnd;
use crate::segment::Segment;

const MOST_FLOWS: usize = 8192;
const MOST_CLIENTS: usize = 16;
/// No master has this much in flight, so a segment that is further ahead is a pod's forgery.
const LARGEST_WINDOW: u32 = 8 << 20;

/// The client's address after any NAT, and the master's.
type Ends = (SocketAddr, SocketAddr);

/// A flow whose moment has come.
#[derive(Debug, PartialEq)]
pub(super) struct Parting {
    pub(super) server: SocketAddr,
    /// One of these is its client, most likely the first. Only that one takes the reset.
    pub(super) clients: Vec<ClientEnd>,
    /// The next sequence number of each side.
    pub(super) client_next: u32,
    pub(super) server_next: u32,
    /// Whether it has outlived an earlier reset.
    pub(super) is_repeat: bool,
}

struct Followed {
    clients: Vec<ClientEnd>,
    client_next: u32,
    server_next: u32,
    exchanges: Exchanges,
    last_sent: Time,
    last_received: Time,
    drain: Drain,
    has_had_a_reset: bool,
    /// It has had a reset, and has sent nothing since.
    is_gone: bool,
    /// It ends by itself.
    is_closing: bool,
}

#[derive(Clone, Copy)]
struct Period {
    span: Duration,
    end: Time,
}

pub(super) struct Drains {
    origin: Instant,
    rng: Rng,
    periods: BTreeMap<SocketAddr, Period>,
    flows: BTreeMap<Ends, Followed>,
    /// Those of which only the SYN has been seen.
    newcomers: BTreeSet<Ends>,
    next_look: Option<Time>,
}

impl Drains {
    pub(super) fn new(now: Instant) -> Drains {
        Drains {
            origin: now,
            rng: Rng::with_seed(RandomState::new().hash_one(now)),
            periods: BTreeMap::new(),
            flows: BTreeMap::new(),
            newcomers: BTreeSet::new(),
            next_look: None,
        }
    }

    fn time(&self, now: Instant) -> Time {
        Time(now - self.origin)
    }

    /// A master's span counts from the first call that names it.
    pub(super) fn follow(&mut self, draining: &BTreeMap<SocketAddr, Duration>, now: Instant) {
        let now = self.time(now);
        self.periods
            .retain(|server, _| draining.contains_key(server));
        self.flows
            .retain(|(_, server), _| draining.contains_key(server));
        for (&server, &span) in draining {
            let end = now + span;
            self.periods.entry(server).or_insert(Period { span, end });
        }
    }

    pub(super) fn has(&self, server: SocketAddr) -> bool {
        self.periods.contains_key(&server)
    }

    /// `clients` may have sent this segment to a master.
    pub(super) fn leaves(&mut self, segment: &Segment, clients: Vec<ClientEnd>, now: Instant) {
        let (ends, now) = ((segment.source, segment.destination), self.time(now));
        let Some(heard) = segment.acknowledgement else {
            return self.opens(ends);
        };
        let Some(flow) = self.find_or_add(ends, segment.sequence, heard, now) else {
            return;
        };
        for client in clients {
            if flow.clients.len() < MOST_CLIENTS && !flow.clients.contains(&client) {
                flow.clients.push(client);
            }
        }
        let sent = advance(&mut flow.client_next, segment.end());
        if sent > 0 {
            (flow.exchanges, flow.last_sent) = (flow.exchanges.after_sending(sent), now);
        }
        // The tap may have missed what this acknowledges.
        flow.receive_up_to(heard, now);
        flow.is_gone = false;
        flow.is_closing |= segment.is_last;
        let next_look = flow.drain.next_look();
        self.look_by(next_look);
    }

    fn opens(&mut self, ends: Ends) {
        self.flows.remove(&ends);
        if self.newcomers.len() < MOST_FLOWS {
            self.newcomers.insert(ends);
        }
    }

    fn find_or_add(
        &mut self,
        ends: Ends,
        client_next: u32,
        server_next: u32,
        now: Time,
    ) -> Option<&mut Followed> {
        let period = self.periods.get(&ends.1)?;
        let has_room = self.flows.len() < MOST_FLOWS;
        let place = match self.flows.entry(ends) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(place) => has_room.then_some(place)?,
        };
        // A client that dials the masters' name is not detoured, and may come straight back.
        let left = period.end - now;
        let drain = if self.newcomers.remove(&ends) || left < period.span / 2 {
            Drain::again(now)
        } else {
            Drain::within(left, now, now, &mut self.rng)
        };
        Some(place.insert(Followed {
            clients: Vec::new(),
            client_next,
            server_next,
            exchanges: Exchanges::default(),
            last_sent: now,
            last_received: now,
            drain,
            has_had_a_reset: false,
            is_gone: false,
            is_closing: false,
        }))
    }

    /// This segment is from a master.
    pub(super) fn arrives(&mut self, segment: &Segment, now: Instant) {
        let now = self.time(now);
        if let Some(flow) = self.flows.get_mut(&(segment.destination, segment.source))
            && segment.end().wrapping_sub(flow.server_next) <= LARGEST_WINDOW
        {
            flow.receive_up_to(segment.end(), now);
            flow.is_closing |= segment.is_last;
        }
    }

    fn look_by(&mut self, time: Time) {
        self.next_look = Some(self.next_look.map_or(time, |next| next.min(time)));
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        Some(self.origin + self.next_look?.0)
    }

    /// `is_unseen` tells by a client's port whether the tap is missing its segments.
    pub(super) fn due(&mut self, is_unseen: impl Fn(u16) -> bool, now: Instant) -> Vec<Parting> {
        let (mut partings, now) = (Vec::new(), self.time(now));
        if self.next_look.is_none_or(|next| next > now) {
            return partings;
        }
        for (&(client, server), flow) in &mut self.flows {
            if !flow.is_open() || flow.drain.next_look() > now {
                continue;
            }
            let traffic = Traffic {
                is_moving: is_unseen(client.port()),
                exchanges: flow.exchanges,
                since_sent: now - flow.last_sent,
                since_received: now - flow.last_received,
            };
            if flow.drain.look(traffic, now).is_some() {
                flow.is_gone = true;
                partings.push(Parting {
                    server,
                    clients: flow.clients.clone(),
                    client_next: flow.client_next,
                    server_next: flow.server_next,
                    is_repeat: std::mem::replace(&mut flow.has_had_a_reset, true),
                });
            }
        }
        let open = self.flows.values().filter(|flow| flow.is_open());
        self.next_look = open.map(|flow| flow.drain.next_look()).min();
        partings
    }
}

impl Followed {
    fn is_open(&self) -> bool {
        !self.is_gone && !self.is_closing
    }

    fn receive_up_to(&mut self, end: u32, now: Time) {
        let received = advance(&mut self.server_next, end);
        if received > 0 {
            self.exchanges = self.exchanges.after_receiving(received);
            self.last_received = now;
        }
    }
}

/// Gives the number of new bytes. A repeat has none.
fn advance(next: &mut u32, end: u32) -> u32 {
    let new = end.wrapping_sub(*next).cast_signed().max(0).cast_unsigned();
    *next = next.wrapping_add(new);
    new
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use super::*;

    const POD: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 200)), 40_000);
    const MASTER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 11)), 6443);
    const CLIENT: ClientEnd = ClientEnd {
        local: POD,
        dialled: MASTER,
        link: None,
    };

    /// One flow to a master that is drained over 30 s.
    struct Scene {
        drains: Drains,
        now: Instant,
        sent: u32,
        received: u32,
        is_muted: bool,
    }

    impl Scene {
        fn new() -> Scene {
            let now = Instant::now();
            let mut drains = Drains::new(now);
            drains.follow(&[(MASTER, Duration::from_secs(30))].into(), now);
            Scene {
                drains,
                now,
                sent: u32::MAX - 1000,
                received: u32::MAX - 5000,
                is_muted: false,
            }
        }

        fn segment(&self, payload_length: u32) -> Segment {
            Segment {
                source: POD,
                destination: MASTER,
                ttl: 64,
                sequence: self.sent,
                acknowledgement: Some(self.received),
                payload_length,
                is_last: false,
            }
        }

        fn send(&mut self, length: u32) {
            self.drains
                .leaves(&self.segment(length), vec![CLIENT], self.now);
            self.sent = self.sent.wrapping_add(length);
        }

        fn reply(&mut self, ahead: u32, length: u32) {
            let segment = Segment {
                source: MASTER,
                destination: POD,
                sequence: self.received.wrapping_add(ahead),
                ..self.segment(length)
            };
            self.drains.arrives(&segment, self.now);
        }

        /// Stops at a parting, and gives the milliseconds until then.
        fn wait(&mut self, milliseconds: u64) -> Option<(u64, Parting)> {
            (1..=milliseconds).find_map(|passed| {
                self.now += Duration::from_millis(1);
                Some((passed, self.drains.due(|_| self.is_muted, self.now).pop()?))
            })
        }
    }

    #[test]
    fn a_writer_is_reset_in_the_lull_after_a_reply_with_the_numbers_of_that_moment() {
        let mut scene = Scene::new();
        let (after, parting) = (0..240)
            .find_map(|_| {
                scene.send(500);
                assert_eq!(scene.wait(50), None);
                scene.reply(LARGEST_WINDOW, 900);
                scene.reply(0, 900);
                scene.received = scene.received.wrapping_add(900);
                scene.wait(75)
            })
            .unwrap();
        assert!((40..60).contains(&after), "{after}");
        let numbers = (parting.client_next, parting.server_next);
        assert_eq!(numbers, (scene.sent, scene.received));
        assert_eq!((parting.clients, parting.is_repeat), (vec![CLIENT], false));
    }

    #[test]
    fn a_flow_gets_one_reset_and_another_only_if_it_lives_on() {
        let mut scene = Scene::new();
        scene.send(0);
        assert!((2000..=15_001).contains(&scene.wait(30_000).unwrap().0));
        assert_eq!(scene.wait(30_000), None);
        scene.send(0);
        assert!(scene.wait(1).unwrap().1.is_repeat);
    }

    #[test]
    fn a_flow_that_the_tap_cannot_see_is_not_taken_for_quiet() {
        let mut scene = Scene::new();
        scene.send(0);
        scene.is_muted = true;
        assert!(scene.wait(30_001).unwrap().0 >= 25_500);
    }

    #[test]
    fn a_client_that_comes_back_is_moved_again_in_3_s_but_never_by_force() {
        for (request, expected) in [(0, Some(3000)), (500, None)] {
            let mut scene = Scene::new();
            let syn = Segment {
                acknowledgement: None,
                ..scene.segment(0)
            };
            scene.drains.leaves(&syn, vec![CLIENT], scene.now);
            let parting = (0..10).find_map(|_| {
                scene.send(request);
                scene.wait(4000)
            });
            assert_eq!(parting.map(|(after, _)| after), expected);
        }
    }

    #[test]
    fn a_flow_that_closes_or_is_no_longer_drained_is_left_alone() {
        let mut closes = Scene::new();
        let fin = Segment {
            is_last: true,
            ..closes.segment(0)
        };
        closes.drains.leaves(&fin, vec![CLIENT], closes.now);
        let mut undrained = Scene::new();
        undrained.send(0);
        undrained.drains.follow(&BTreeMap::new(), undrained.now);
        for mut scene in [closes, undrained] {
            assert_eq!(scene.wait(40_000), None);
        }
    }
}
