//! An operator drains a master.

use lifeline_policy::{Cause, DrainList, Event, FenceOrders, Manner, Probe, Verdict};

use crate::fence;
use crate::master::Fault;
use crate::node::Habit::{Heartbeat, Watch, Writer};
use crate::node::Step;
use crate::world::{FIRST_V6, World, address, master_at, ms, secs};

const SEEDS: u64 = 20;

impl World {
    /// Sets the annotation.
    pub(crate) fn drain(&mut self, masters: &[usize]) {
        self.drained = DrainList(masters.iter().map(|&each| address(each).ip()).collect());
        (0..self.nodes.len()).for_each(|node| self.send_drains(node));
    }

    /// The node hears of it only from a master that is well.
    pub(crate) fn send_drains(&mut self, node: usize) {
        let via = self.nodes[node].watches;
        if via.is_some_and(|via| self.masters[via].fault == Fault::None) {
            self.later(
                ms(2),
                node,
                Step::Event(Event::Drains(self.drained.clone())),
            );
        }
    }

    fn routes_to(&self) -> Option<usize> {
        self.nodes[0].routes.home().map(master_at)
    }

    fn draining(&self) -> Vec<usize> {
        let draining = self.nodes[0].fence.draining.iter();
        draining.map(|each| master_at(each.backend)).collect()
    }
}

#[test]
fn it_is_avoided_at_once_and_its_clients_leave_at_quiet_moments_within_30_s() {
    for seed in 0..SEEDS {
        let mut world = World::settled(seed, &[Writer, Heartbeat, Watch]);
        let home = world.home();
        world.drain(&[home]);
        world.within(ms(10), |world| world.routes_to() != Some(home));
        assert_eq!(world.verdict(home), Some(Verdict::Drained));
        world.within(secs(30), |world| world.all_off(home));
        let cuts = world.cuts.iter().map(|(_, cut)| (cut.cause, cut.manner));
        assert_eq!(Vec::from_iter(cuts), [(Cause::Drained, Manner::Drained); 3]);
        world.run(secs(300));
        assert_eq!((world.cuts.len(), world.announcements.len()), (3, 0));
    }
}

#[test]
fn pods_are_detoured_and_drained_and_never_refused() {
    for seed in 0..SEEDS {
        let mut world = World::fenced(seed, &[]);
        let master = seed as usize % 3;
        world.drain(&[master]);
        world.within(ms(10), |world| world.draining() == [master]);
        let detour = world.detour().unwrap();
        assert_ne!(detour, master);
        assert_eq!(world.nodes[0].fence.suspects, [address(master)]);
        let took = world.within(secs(33), |world| world.draining().is_empty());
        assert!(took > secs(30));
        world.run(secs(600));
        let only_a_detour = FenceOrders {
            detour: Some(address(detour)),
            ..FenceOrders::default()
        };
        assert_eq!(world.nodes[0].fence, only_a_detour);
        assert_eq!(world.ever_rejected(), []);

        world.drain(&[]);
        world.within(ms(10), |world| world.detour().is_none());
        assert_eq!(world.verdict(master), Some(Verdict::Ready));
    }
}

#[test]
fn pods_leave_a_master_that_is_shutting_down_at_quiet_moments_too() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::ShuttingDown);
    world.within(secs(8), |world| world.draining() == [0]);
    world.within(secs(30), |world| world.rejected() == [0]);
}

#[test]
fn an_undrain_stops_the_moves_that_are_still_to_come() {
    let mut world = World::fenced(1, &[Writer]);
    let home = world.home();
    world.drain(&[home]);
    world.run(secs(5));
    world.drain(&[]);
    world.run(secs(60));
    assert_eq!((world.causes(), world.routes_to()), (vec![], Some(home)));
    assert_eq!(world.nodes[0].fence, FenceOrders::default());
}

#[test]
fn it_is_ignored_while_no_other_master_is_good() {
    for seed in 0..SEEDS {
        let mut world = World::fenced(seed, &[Writer, Watch]);
        let home = world.home();
        world.drain(&[0, 1, 2]);
        world.run(secs(60));
        assert_eq!((world.causes(), world.fence_orders.len()), (vec![], 0));

        let others = [(home + 1) % 3, (home + 2) % 3];
        world.drain(&[home]);
        world.within(secs(30), |world| world.all_off(home));
        others
            .iter()
            .for_each(|&it| world.set(it, Fault::BlackHole));
        world.within(secs(6), |world| {
            world.loads()[home] == 2 && world.detour() == Some(home)
        });
        assert_eq!(world.verdict(home), Some(Verdict::Ready));

        world.set(others[0], Fault::None);
        world.within(secs(45), |world| world.loads()[others[0]] == 2);
    }
}

#[test]
fn it_outlasts_the_masters_restart_and_an_upgrade_and_costs_no_further_cut() {
    for (seed, fault) in (0..SEEDS).zip([Fault::BlackHole, Fault::Killed].into_iter().cycle()) {
        let mut world = World::fenced(seed, &[Writer, Watch]);
        let home = world.home();
        world.drain(&[home]);
        world.run(secs(35));
        for (fault, endpoints) in [(fault, 2), (Fault::None, 3)] {
            world.set(home, fault);
            world.endpoints = (1..=endpoints).map(|next| (home + next) % 3).collect();
            for tenth in 0..900 {
                if tenth == 800 {
                    world.upgrade(fence::settings());
                }
                world.run(ms(100));
                assert!(world.routes_to() != Some(home));
                assert!(world.detour().is_some_and(|to| to != home));
            }
        }
        assert_eq!(
            (world.verdict(home), world.cuts.len()),
            (Some(Verdict::Drained), 2)
        );
        assert_eq!(world.rejected(), []);
    }
}

#[test]
fn a_drained_master_that_fails_is_left_as_fast_as_any() {
    let mut world = World::fenced(1, &[Writer]);
    let home = world.home();
    world.drain(&[home]);
    world.run(secs(1));
    world.set(home, Fault::BlackHole);
    let took = world.within(ms(1200), |world| world.all_off(home));
    world.within(ms(4500) - took, |world| world.rejected() == [home]);
}

#[test]
fn the_watch_leaves_a_master_that_fails() {
    let mut world = World::settled(1, &[Watch]);
    let home = world.home();
    world.set(home, Fault::BlackHole);
    let next = world.nodes[0]
        .routes
        .backends()
        .map(master_at)
        .nth(1)
        .unwrap();
    world.drain(&[next]);
    world.within(secs(2), |world| {
        world.verdict(next) == Some(Verdict::Drained)
    });
}

#[test]
fn a_master_that_goes_is_not_missed_if_it_is_drained_before_or_after() {
    for is_drained_before in [true, false] {
        let mut world = World::fenced(1, &[]);
        world.drain(if is_drained_before { &[0] } else { &[] });
        world.set(0, Fault::BlackHole);
        world.endpoints = vec![1, 2];
        world.run(secs(120));
        assert_eq!(world.nodes[0].pool.missing().is_empty(), is_drained_before);
        for drained in [&[0][..], &[]] {
            world.drain(drained);
            world.run(secs(1));
            assert_eq!(world.nodes[0].pool.missing(), []);
        }
    }
}

#[test]
fn one_address_drains_a_master_in_both_families() {
    let mut world = World::new(1);
    while world.add_master() < FIRST_V6 + 1 {}
    world.masters[FIRST_V6].certificate = 0;
    world.masters[FIRST_V6 + 1].certificate = 1;
    world.publish(&[0, 1, FIRST_V6, FIRST_V6 + 1]);
    let mut world = world.with_node(crate::world::defaults(), &[]);
    world.drain(&[0]);
    world.run(secs(1));
    let is_drained = |master| world.verdict(master) == Some(Verdict::Drained);
    let drained = [0, FIRST_V6, 1, FIRST_V6 + 1].map(is_drained);
    assert_eq!(drained, [true, true, false, false]);
}

#[test]
fn it_adds_no_probes() {
    let readyz_in_30_s = |drained: &[usize]| {
        let mut world = World::fenced(1, &[Watch]);
        world.probes_sent = Some(Vec::new());
        world.drain(drained);
        world.run(secs(30));
        world.count_probes(&Probe::Readyz)
    };
    for master in 0..3 {
        assert!(readyz_in_30_s(&[master]) <= readyz_in_30_s(&[]) + 3);
    }
}
