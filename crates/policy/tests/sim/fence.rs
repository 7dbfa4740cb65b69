//! The fence's orders, on a node where no client goes through the relay.
//!
//! The rows that say "nothing is cut" run behind the fence too, in `promises`.

use std::time::Duration;

use lifeline_policy::{Cause, Event, FenceOrders, Settings};

use crate::master::{Fault, Gate, LosesLarge};
use crate::node::Habit;
use crate::world::{FIRST_V6, NAME, World, address, defaults, master_at, ms, secs};

pub(crate) fn settings() -> Settings {
    Settings {
        fence: true,
        discover_endpoints: true,
        ..defaults()
    }
}

impl World {
    /// Like [`World::settled`], with the fence on.
    pub(crate) fn fenced(seed: u64, habits: &[Habit]) -> World {
        World::new(seed).with_fence(habits)
    }

    pub(crate) fn with_fence(mut self, habits: &[Habit]) -> World {
        self.endpoints = vec![0, 1, 2];
        self.with_node(settings(), habits)
    }

    pub(crate) fn rejected(&self) -> Vec<usize> {
        let rejected = self.nodes[0].fence.rejected.iter();
        rejected.map(|each| master_at(each.backend)).collect()
    }

    pub(crate) fn detour(&self) -> Option<usize> {
        self.nodes[0].fence.detour.map(master_at)
    }

    pub(crate) fn ever_rejected(&self) -> Vec<(usize, Cause)> {
        let all = self.fence_orders.iter();
        let mut rejected: Vec<_> = all
            .flat_map(|(_, orders)| &orders.rejected)
            .map(|each| (master_at(each.backend), each.cause))
            .collect();
        rejected.sort();
        rejected.dedup();
        rejected
    }

    fn is_out_of_the_way(&self) -> bool {
        self.nodes[0].fence == FenceOrders::default()
    }
}

/// Whichever master `break_it` breaks is rejected within `limit`, with a detour already in place.
fn rejects_within(limit: Duration, cause: Cause, break_it: impl Fn(&mut World, usize)) {
    for seed in 0..39 {
        let mut world = World::fenced(seed, &[]);
        assert_eq!(world.fence_orders, []);
        let victim = seed as usize % 3;
        break_it(&mut world, victim);
        world.within(limit, |world| world.rejected() == [victim]);
        for _ in 0..300 {
            assert_eq!(world.rejected(), [victim]);
            assert!(world.detour().is_some_and(|to| to != victim));
            world.run(ms(100));
        }
        assert_eq!(world.ever_rejected(), [(victim, cause)]);
    }
}

fn set(fault: Fault) -> impl Fn(&mut World, usize) {
    move |world, master| world.set(master, fault)
}

#[test]
fn any_master_is_rejected_1500_ms_after_it_vanishes() {
    rejects_within(ms(1500), Cause::Unreachable, set(Fault::BlackHole));
}

#[test]
fn a_frozen_apiserver_is_rejected_in_3_s() {
    rejects_within(secs(3), Cause::Frozen, set(Fault::Frozen));
}

#[test]
fn one_that_is_not_ready_is_rejected_in_8_s() {
    for fault in [Fault::NoEtcd, Fault::NoEtcdCached, Fault::Failing] {
        rejects_within(secs(8), Cause::NotReady, set(fault));
    }
}

#[test]
fn the_gray_faults_that_move_relayed_clients_are_rejected_as_soon() {
    rejects_within(secs(15), Cause::RejectsNode, set(Fault::Says(401)));
    rejects_within(secs(12), Cause::MtuBlackhole, |world, master| {
        world.masters[master].loses_large = Some(LosesLarge::Downward);
    });
}

#[test]
fn one_that_shuts_down_gets_a_detour_at_once_and_25_s_to_finish_its_replies() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::ShuttingDown);
    world.within(secs(4), |world| world.detour().is_some());
    let drain = world.within(secs(35), |world| world.rejected() == [0]);
    assert!(drain >= secs(25), "{drain:?}");
}

#[test]
fn one_that_fails_only_new_connections_gets_a_detour_in_15_s_and_is_never_rejected() {
    for gate in [Gate::Refuses, Gate::Prohibits, Gate::AcceptStalls] {
        for seed in 0..10 {
            let mut world = World::fenced(seed, &[]);
            world.set_gate(0, gate);
            world.within(secs(15), |world| world.detour().is_some_and(|to| to != 0));
            world.run(secs(120));
            assert_eq!(world.ever_rejected(), []);
        }
    }
}

#[test]
fn the_detour_ends_once_the_cluster_has_dropped_the_master_and_the_rest_once_dns_has() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::BlackHole);
    world.run(secs(25));
    world.endpoints = vec![1, 2];
    assert!(world.within(secs(45), |world| world.detour().is_none()) >= secs(30));
    assert_eq!(world.rejected(), [0]);
    world.publish(&[1, 2]);
    world.within(secs(45), World::is_out_of_the_way);
    assert_eq!(world.known(), [1, 2]);
}

#[test]
fn a_master_that_recovers_is_let_back_in_10_s() {
    for fault in [Fault::BlackHole, Fault::Frozen, Fault::NoEtcd] {
        let mut world = World::fenced(1, &[]);
        world.set(0, fault);
        world.run(secs(12));
        assert_eq!(world.rejected(), [0]);
        world.set(0, Fault::None);
        world.within(secs(10), World::is_out_of_the_way);
    }
}

#[test]
fn the_detour_follows_when_its_own_master_dies_and_all_is_lifted_with_the_last() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::BlackHole);
    world.run(secs(5));
    let second = world.detour().unwrap();
    world.set(second, Fault::BlackHole);
    world.within(ms(1500), |world| world.rejected().len() == 2);
    assert_eq!(world.detour(), Some(3 - second));
    world.set_all(Fault::BlackHole);
    world.within(ms(1500), World::is_out_of_the_way);
    assert_eq!(world.ever_rejected().len(), 2);
}

#[test]
fn a_rejection_holds_through_the_election_that_follows_the_loss_of_the_leader_of_etcd() {
    for seed in 0..20 {
        let mut world = World::fenced(seed, &[Habit::Writer]);
        world.set_all(Fault::NoEtcd);
        world.set(0, Fault::BlackHole);
        world.within(ms(1500), |world| world.rejected() == [0]);
        for _ in 0..400 {
            world.run(ms(10));
            assert_eq!(world.rejected(), [0]);
        }
    }
}

#[test]
fn the_nodes_own_apiserver_gets_only_a_detour() {
    let mut world = World::new(1);
    world.local = Some(0);
    let mut world = world.with_fence(&[]);
    world.set(0, Fault::Frozen);
    world.run(secs(60));
    assert_eq!(world.ever_rejected(), []);
    assert!(world.detour().is_some_and(|to| to != 0));
}

#[test]
fn a_load_balancer_is_never_rejected_nor_detoured_to_though_no_setting_names_it() {
    for seed in 0..10 {
        let mut world = World::new(seed);
        let balancers = [world.add_master(), world.add_master()];
        world.publish(&balancers);
        let mut world = world.with_fence(&[Habit::Watch]);
        for master in [0, 1, balancers[0]] {
            world.set(master, Fault::BlackHole);
        }
        world.run(secs(20));
        let gone = [0, 1].map(|master| (master, Cause::Unreachable));
        assert_eq!(world.ever_rejected(), gone);
        assert_eq!(world.detour(), Some(2));
    }
}

#[test]
fn a_load_balancer_that_alone_answers_is_no_witness() {
    for seed in 0..20 {
        let mut world = World::new(seed);
        let balancer = world.add_master();
        world.publish(&[balancer]);
        let mut world = world.with_fence(&[]);
        (0..3).for_each(|master| world.set(master, Fault::BlackHole));
        world.run(secs(20));
        assert_eq!(world.ever_rejected(), []);
    }
}

#[test]
fn the_masters_addresses_of_the_other_family_are_rejected_too() {
    let mut world = World::new(1);
    while world.add_master() < FIRST_V6 {}
    world.zone.insert(NAME.into(), vec![0, 1, 2, FIRST_V6]);
    let mut world = world.with_fence(&[]);
    world.set(FIRST_V6, Fault::Frozen);
    world.within(secs(3), |world| world.rejected() == [FIRST_V6]);
    assert_eq!(world.detour(), None);
}

#[test]
fn a_second_freeze_within_a_minute_is_held_to_the_limit_against_cascades() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::Frozen);
    world.run(secs(5));
    world.set(1, Fault::Frozen);
    assert!(world.within(secs(50), |world| world.rejected().len() == 2) >= secs(40));
}

#[test]
fn after_a_lapse_only_a_master_that_is_still_bad_is_rejected_again() {
    for fault in [Fault::BlackHole, Fault::Failing] {
        for (since, again) in [(fault, vec![0]), (Fault::None, vec![])] {
            let mut world = World::fenced(1, &[]);
            world.set(0, fault);
            world.run(secs(12));
            world.set(0, since);
            world.tell(0, Event::FenceLapsed);
            assert_eq!(world.rejected(), []);
            world.fence_orders.clear();
            world.run(secs(4));
            let rejected = world.ever_rejected().into_iter().map(|(master, _)| master);
            assert_eq!(Vec::from_iter(rejected), again);
        }
    }
}

#[test]
fn turning_the_fence_off_lifts_it() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::BlackHole);
    world.run(secs(2));
    assert_eq!(world.nodes[0].fence.rejected[0].backend, address(0));
    world.nodes[0].pool.configure(defaults(), world.now);
    world.advance(0);
    assert!(world.is_out_of_the_way());
}

#[test]
fn no_outage_of_the_link_and_no_slow_link_rejects_a_master() {
    for seed in 0..60 {
        let mut world = World::fenced(seed, &[]);
        world.set_link_down(true);
        world.run(ms(seed * 530));
        world.set_link_down(false);
        world.run(secs(30));
        world.round_trip = ms(seed * 25);
        world.run(secs(60));
        assert_eq!(world.ever_rejected(), [], "seed {seed}");
    }
}
