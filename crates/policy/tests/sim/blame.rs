//! Trouble that resembles a fault of another kind, or of another party.

use lifeline_policy::{Cause, FenceOrders, Probe, Verdict};

use crate::fence;
use crate::master::{Fault, Gate};
use crate::node::Habit::{Heartbeat, Once, Rude, Watch, Writer};
use crate::world::{FIRST_V6, KUBELET_NAME, World, address, defaults, ms, secs};

#[test]
fn a_full_queue_drains_the_relay_slowly_spares_pods_and_is_not_blamed_on_etcd() {
    for seed in 0..20 {
        let mut world = World::fenced(seed, &[Writer, Watch]);
        let home = world.home();
        world.set(home, Fault::QueueFull);
        world.within(secs(5), |world| world.evidence(home).contains("queue"));
        assert_ne!(world.nodes[0].routes.home(), Some(address(home)));
        world.within(secs(31), |world| world.all_off(home));
        for _ in 0..120 {
            assert!(world.evidence(home).contains("queue"), "seed {seed}");
            world.run(secs(1));
        }
        assert_eq!(
            Vec::from_iter(world.causes().iter().map(|cause| cause.name())),
            ["queue full"; 2]
        );
        assert_eq!(world.fence_orders, []);

        world.set(home, Fault::None);
        world.within(secs(15), |world| {
            world.verdict(home) == Some(Verdict::Ready)
        });
    }
}

#[test]
fn the_time_that_reads_wait_in_a_queue_does_not_count_against_etcd() {
    for (seed, queue) in (0..40).zip([Fault::QueueFull, Fault::Throttles].into_iter().cycle()) {
        for (without_etcd, rejected) in [(secs(3), 0), (secs(9), 1)] {
            let mut world = World::fenced(seed, &[Writer]);
            let home = world.home();
            world.set(home, queue);
            world.run(secs(20) + ms(seed * 70));
            world.set(home, Fault::NoEtcd);
            world.run(without_etcd);
            assert_eq!(world.ever_rejected().len(), rejected, "seed {seed}");
        }
    }
}

/// The cuts of any one second are too few to judge by: their peak is mostly chance.
#[test]
fn a_fleet_leaves_a_full_queue_over_many_seconds() {
    for seed in 1..4 {
        let mut world = World::fleet(seed, 600, &defaults());
        let clients = world.loads()[0];
        world.set(0, Fault::QueueFull);
        world.run(secs(50));
        assert_eq!((world.loads()[0], world.cuts.len()), (0, clients));
        let half = clients / 2;
        for cuts in world.cuts.windows(half) {
            assert!(cuts[half - 1].0 - cuts[0].0 > secs(6), "seed {seed}");
        }
    }
}

#[test]
fn a_queue_that_is_full_everywhere_or_for_3_s_cuts_nothing() {
    for seed in 0..20 {
        for fault in [Fault::QueueFull, Fault::Throttles] {
            let mut world = World::fenced(seed, &[Writer, Watch]);
            world.set(world.home(), fault);
            world.run(secs(3));
            world.set_all(Fault::None);
            world.run(secs(60));
            world.set_all(fault);
            world.run(secs(120));
            assert!(world.evidence(world.home()).contains("queue"));
            assert_eq!((world.causes(), &world.fence_orders[..]), (vec![], &[][..]));
        }
    }
}

#[test]
fn a_master_that_gives_each_request_429_is_not_ready_for_long() {
    for seed in 0..20 {
        let mut world = World::settled(seed, &[Heartbeat]);
        let home = world.home();
        world.set(home, Fault::Throttles);
        world.within(secs(36), |world| world.evidence(home).contains("queue"));
        world.within(secs(31), |world| world.all_off(home));
    }
}

#[test]
fn etcd_is_blamed_when_it_is_lost_behind_a_full_queue() {
    for fault in [Fault::NoEtcd, Fault::NoEtcdCached] {
        let mut world = World::fenced(1, &[Writer]);
        let home = world.home();
        world.set(home, Fault::QueueFull);
        world.run(secs(10));
        world.set(home, fault);
        world.within(secs(8), |world| world.rejected() == [home]);
    }
}

#[test]
fn an_upgrade_cuts_nothing_from_a_master_that_fails_only_new_connections() {
    for gate in [
        Gate::Refuses,
        Gate::Prohibits,
        Gate::ClosesHandshake,
        Gate::HandshakeStalls,
    ] {
        for seed in 0..10 {
            let mut world = World::fenced(seed, &[Watch]);
            let home = world.home();
            world.set_gate(home, gate);
            world.run(secs(seed * 2));
            world.upgrade(fence::settings());
            world.run(secs(120));
            assert_eq!(
                (world.causes(), world.ever_rejected()),
                (vec![], vec![]),
                "{gate:?}"
            );
            assert_eq!(world.verdict(home), Some(Verdict::NotAccepting), "{gate:?}");
        }
    }
}

#[test]
fn a_proxy_that_starts_while_a_master_refuses_new_connections_leaves_its_pods_alone() {
    let mut world = World::new(1);
    world.set_gate(0, Gate::Refuses);
    let mut world = world.with_fence(&[]);
    world.run(secs(120));
    assert_eq!(world.ever_rejected(), []);
    assert!(world.detour().is_some_and(|to| to != 0));
}

#[test]
fn goaway_is_a_shutdown_only_if_new_connections_are_refused_from_then_on() {
    for seed in 0..10 {
        let mut world = World::fenced(seed, &[Writer, Watch]);
        let home = world.home();
        world.masters[home].goaway_chance = 0.2;
        world.run(secs(300));
        assert_eq!((world.causes(), &world.fence_orders[..]), (vec![], &[][..]));

        world.set(home, Fault::Terminating);
        world.within(secs(37), |world| world.all_off(home));
        assert_eq!(world.causes(), [Cause::ShuttingDown; 2]);
    }
}

#[test]
fn goaway_from_a_master_that_has_long_refused_new_connections_is_no_shutdown() {
    let mut world = World::settled(1, &[Watch]);
    let home = world.home();
    world.set_gate(home, Gate::Refuses);
    world.run(secs(20));
    world.masters[home].goaway_chance = 1.0;
    world.run(secs(120));
    assert_eq!(
        (world.verdict(home), world.causes()),
        (Some(Verdict::NotAccepting), vec![])
    );
}

#[test]
fn a_closed_window_is_no_fault_and_hides_none() {
    for seed in 0..10 {
        let mut world = World::settled(seed, &[Writer]);
        let home = world.home();
        world.masters[home].stops_reading = true;
        world.run(secs(120));
        assert!(world.nodes[0].tcp_of(0).window_closed);
        assert_eq!(world.causes(), []);
        world.set(home, Fault::BlackHole);
        world.within(ms(1500), |world| world.all_off(home));
    }
}

#[test]
fn after_one_read_has_got_403_a_master_without_etcd_is_left_as_soon_as_ever() {
    for seed in 0..20 {
        let mut world = World::settled(seed, &[Writer]);
        let home = world.home();
        world.probes_sent = Some(Vec::new());
        // A pause of etcd calls for a read, which meets an apiserver that has just started.
        world.masters[home].forbids_reads = true;
        world.set(home, Fault::NoEtcdCached);
        world.within(secs(1), |world| world.count_probes(&Probe::Read) > 0);
        world.run(ms(10));
        world.masters[home].forbids_reads = false;
        world.set(home, Fault::None);
        world.run(secs(5));

        world.set(home, Fault::NoEtcd);
        world.within(ms(3500), |world| world.all_off(home));
        assert_eq!(world.causes(), [Cause::NotReady]);
    }
}

#[test]
fn a_client_that_rejects_a_certificate_and_goes_away_leaves_no_finding() {
    let mut world = World::settled(1, &[Watch]);
    let home = world.home();
    world.set_gate(home, Gate::LacksName("other.example"));
    let client = world.add_client(0, Rude);
    world.nodes[0].clients[client].name = "other.example";
    world.run(secs(5));
    world.nodes[0].clients[client].habit = Once;
    world.nodes[0].clients[client].name = KUBELET_NAME;
    world.run(secs(30));
    assert_eq!(world.verdict(home), Some(Verdict::Ready));
}

#[test]
fn once_every_master_has_refused_for_10_s_a_client_fails_at_once_until_one_returns() {
    for seed in 0..10 {
        let mut world = World::settled(seed, &[Writer]);
        world.set_all(Fault::Killed);
        world.run(secs(2));
        let held = world.add_client(0, Once);
        world.run(secs(7));
        assert_eq!(world.nodes[0].clients[held].failed, None);

        world.run(secs(2));
        let client = world.add_client(0, Once);
        world.within(ms(10), |world| {
            world.nodes[0].clients[client].failed.is_some()
        });

        world.set(seed as usize % 3, Fault::None);
        let client = world.add_client(0, Once);
        world.within(ms(20), |world| {
            world.nodes[0].clients[client].served.is_some()
        });
    }
}

#[test]
fn on_a_slow_link_that_takes_as_long_as_the_refusals_do() {
    for round_trip in (20..=1500).step_by(10) {
        let mut world = World::new(1);
        world.round_trip = ms(round_trip);
        let mut world = world.with_node(defaults(), &[Writer]);
        world.set_all(Fault::Killed);
        world.run(secs(20));
        let client = world.add_client(0, Once);
        world.within(ms(round_trip * 2 + 100), |world| {
            world.nodes[0].clients[client].failed.is_some()
        });
    }
}

/// Master 0 has the address `second` too. A fault that hits the master is set on both.
fn with_a_second_address(seed: u64, second: usize, listed: &[usize]) -> World {
    let mut world = World::new(seed);
    while world.add_master() < second {}
    world.masters[second].certificate = 0;
    world.publish(listed);
    world.endpoints = listed.to_vec();
    world.with_node(fence::settings(), &[])
}

#[test]
fn a_master_is_not_its_own_witness() {
    for fault in [Fault::BlackHole, Fault::Frozen, Fault::NoEtcd] {
        let mut world = with_a_second_address(1, FIRST_V6, &[0, FIRST_V6]);
        world.set(0, fault);
        world.run(secs(60));
        assert_eq!(world.ever_rejected(), [], "{fault:?}");
    }
}

#[test]
fn the_second_address_of_a_master_does_not_meet_the_limit_on_evictions() {
    for (seed, second) in (0..10).zip([3, FIRST_V6].into_iter().cycle()) {
        let mut world = with_a_second_address(seed, second, &[0, 1, 2, second]);
        world.set(0, Fault::Frozen);
        world.set(second, Fault::Frozen);
        world.within(ms(4400), |world| world.rejected().len() == 2);
        world.set_all(Fault::None);
        world.within(secs(25), |world| {
            world.nodes[0].fence == FenceOrders::default()
        });
    }
}

#[test]
fn masters_that_all_have_one_certificate_are_still_witnesses_against_each_other() {
    let mut world = World::new(1);
    for master in &mut world.masters {
        master.certificate = 0;
    }
    let mut world = world.with_node(defaults(), &[Writer]);
    let home = world.home();
    world.set(home, Fault::Frozen);
    world.within(secs(3), |world| world.all_off(home));
}
