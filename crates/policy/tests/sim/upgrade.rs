//! A new pool takes over from an old one, and a proxy drains before its exit.

use lifeline_policy::{
    Cause, ConnectionId, Event, Manner, Pool, ProbeCredentials, Settings, Verdict,
};

use crate::fence;
use crate::master::Fault;
use crate::node::Habit;
use crate::wire::User;
use crate::world::{KUBELET_NAME, World, address, defaults, ms, secs};

const SEEDS: u64 = 30;

impl World {
    pub(crate) fn upgrade(&mut self, settings: Settings) {
        let (identity, now) = (format!("node-{}-0", self.seed), self.now);
        let node = &mut self.nodes[0];
        let (known, missing, orders) = (node.pool.known(), node.pool.missing(), node.fence.clone());
        node.pool = Pool::new(identity, self.rng.u64(..), settings, now);
        let credentials = ProbeCredentials {
            anonymous: false,
            kubelet_name: Some(KUBELET_NAME.into()),
        };
        node.pool
            .handle(Event::CredentialsChanged(credentials), now);
        node.pool.handle(Event::Drains(self.drained.clone()), now);
        node.pool.resume(&known, &missing, orders, now);
        node.sockets.retain(|_, tcp| tcp.user != User::SynProbe);
        for (&id, tcp) in &node.sockets {
            if tcp.connected && matches!(tcp.user, User::Client(_)) {
                let opened = Event::Opened(ConnectionId(id), address(tcp.master));
                node.pool.handle(opened, now);
            }
        }
        for master in Vec::from_iter(node.probers.keys().copied()) {
            self.inherit_kept(0, master);
        }
        self.advance(0);
    }
}

#[test]
fn a_hundred_upgrades_cut_nothing_and_move_no_home() {
    let mut world = World::settled(1, &[Habit::Writer, Habit::Watch]);
    let home = world.nodes[0].routes.home();
    for round in 0..100 {
        world.upgrade(defaults());
        assert_eq!(world.nodes[0].routes.home(), home);
        world.run(ms(round * 7 % 300));
    }
    assert_eq!(world.cuts, []);
}

#[test]
fn a_master_that_vanishes_around_an_upgrade_is_left_as_fast_as_ever() {
    for (habit, limit) in [(Habit::Writer, ms(1200)), (Habit::Watch, ms(1500))] {
        for seed in 0..SEEDS {
            let mut world = World::settled(seed, &[habit]);
            let home = world.home();
            // From just before the upgrade to just after the first probe.
            if seed % 2 == 0 {
                world.set(home, Fault::BlackHole);
            }
            world.upgrade(defaults());
            world.run(ms(seed % 2 * seed));
            world.set(home, Fault::BlackHole);
            world.within(limit, |world| world.all_off(home));
        }
    }
}

#[test]
fn a_master_that_freezes_at_an_upgrade_is_left_in_the_time_that_holds_without_pings() {
    for seed in 0..SEEDS {
        let mut world = World::settled(seed, &[Habit::Watch]);
        let home = world.home();
        world.set(home, Fault::Frozen);
        world.upgrade(defaults());
        world.within(ms(4500), |world| world.all_off(home));
    }
}

#[test]
fn a_bad_master_stays_bad_and_fenced_without_a_gap_until_it_recovers() {
    for fault in [Fault::BlackHole, Fault::Frozen, Fault::NoEtcd] {
        for seed in 0..SEEDS {
            let mut world = World::fenced(seed, &[]);
            let victim = seed as usize % 3;
            world.set(victim, fault);
            world.run(secs(10));
            world.upgrade(fence::settings());
            for _ in 0..1000 {
                assert_eq!(world.rejected(), [victim], "{fault:?}");
                assert!(world.detour().is_some_and(|to| to != victim));
                assert!(world.verdict(victim).is_some_and(Verdict::is_bad));
                world.run(ms(10));
            }
            world.set(victim, Fault::None);
            world.within(secs(30), |world| world.rejected().is_empty());
        }
    }
}

#[test]
fn an_upgrade_while_the_nodes_link_is_down_costs_no_idle_connection() {
    for seed in 0..SEEDS {
        let mut world = World::settled(seed, &[Habit::Watch]);
        let socket = world.nodes[0].clients[0].socket;
        world.set_link_down(true);
        world.run(secs(15));
        world.upgrade(defaults());
        world.run(secs(15));
        world.set_link_down(false);
        world.run(secs(30));
        assert_eq!(world.nodes[0].clients[0].socket, socket);
        assert!(world.nodes[0].lenient.is_empty());
    }
}

#[test]
fn before_an_exit_a_quiet_connection_is_drained_and_a_busy_one_between_two_requests() {
    for seed in 0..SEEDS {
        let mut world = World::settled(seed, &[Habit::Watch, Habit::Writer]);
        let start = world.now;
        let [quiet, busy] = [0, 1].map(|client| world.nodes[0].clients[client].socket);
        world.tell(0, Event::Stopping(secs(20)));
        world.run(secs(20));
        let cut_of = |id| {
            world
                .cuts
                .iter()
                .find(|(_, cut)| Some(cut.connection.0) == id)
        };
        let (drained_at, drained) = cut_of(quiet).unwrap();
        assert_eq!(
            (drained.cause, drained.manner),
            (Cause::Stopping, Manner::Drained)
        );
        assert!(*drained_at - start <= secs(10));
        let (busy_at, busy) = cut_of(busy).unwrap();
        assert!(*busy_at - start >= secs(5) && busy.manner == Manner::Drained);
    }
}
