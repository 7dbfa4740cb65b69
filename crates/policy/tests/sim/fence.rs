//! The fence's orders, on a node where no client goes through the relay.
//!
//! The rows that say "nothing is cut" run behind the fence too, in `promises`.

use std::time::Duration;

use lifeline_policy::{Cause, Event, FenceOrders, Probe, Settings, Switch, Verdict};

use crate::master::{Fault, Gate, LosesLarge};
use crate::node::Habit;
use crate::world::{FIRST_V6, KUBELET_NAME, NAME, World, address, defaults, master_at, ms, secs};

pub(crate) fn settings() -> Settings {
    Settings {
        fence: Switch::On,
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
        let took = world.within(limit, |world| world.rejected() == [victim]);
        assert!(took >= ms(3490), "{took:?}");
        let (_, first) = &world.fence_orders[0];
        assert!(first.detour.is_some() && first.rejected.is_empty());
        let changes = world.fence_orders.len();
        world.run(secs(30));
        assert_eq!(world.fence_orders.len(), changes);
        let orders = &world.nodes[0].fence;
        assert_eq!(orders.rejected_behind_service, [address(victim)]);
        assert!(world.detour().is_some_and(|to| to != victim));
        assert_eq!(world.ever_rejected(), [(victim, cause)]);
    }
}

fn set(fault: Fault) -> impl Fn(&mut World, usize) {
    move |world, master| world.set(master, fault)
}

impl World {
    /// The tap sees a pod served every half second, for as long as it is open.
    fn serve_a_pod(&mut self, master: usize, span: Duration) {
        for _ in 0..span.as_millis() / 500 {
            self.run(ms(500));
            if self.nodes[0].fence.suspects.contains(&address(master)) {
                self.served.insert(master, self.now);
            }
        }
    }
}

#[test]
fn a_master_that_serves_a_pod_is_not_rejected_until_3500_ms_after_it_has_stopped() {
    for fault in [Fault::BlackHole, Fault::Frozen] {
        for seed in 0..12 {
            let mut world = World::fenced(seed, &[]);
            world.set(1, fault);
            world.serve_a_pod(1, secs(30));
            assert_eq!(world.ever_rejected(), [], "{fault:?}");
            assert!(world.detour().is_some_and(|to| to != 1));
            let took = world.within(ms(4400), |world| world.rejected() == [1]);
            assert!(took >= ms(3490), "{took:?}");
        }
    }
}

#[test]
fn a_pod_that_is_served_keeps_no_client_of_the_relay_on_a_master_that_this_host_cannot_reach() {
    let mut world = World::fenced(3, &[Habit::Writer]);
    let home = world.home();
    world.set(home, Fault::BlackHole);
    world.serve_a_pod(home, secs(2));
    assert_eq!(world.causes(), [Cause::Unreachable]);
}

#[test]
fn a_master_is_a_suspect_from_before_its_rejection_until_no_flow_can_reach_it() {
    let suspects = |world: &World| world.nodes[0].fence.suspects.clone();
    for fault in [Fault::BlackHole, Fault::Frozen, Fault::NoEtcd] {
        let mut world = World::fenced(5, &[]);
        assert_eq!(suspects(&world), []);
        world.set(1, fault);
        world.within(secs(9), |world| suspects(world) == [address(1)]);
        let head_start = world.within(secs(9), |world| world.rejected() == [1]);
        assert!(head_start >= secs(2), "{fault:?}: {head_start:?}");

        world.run(secs(20));
        assert_eq!(suspects(&world), [address(1)]);
        world.endpoints = vec![0, 2];
        world.within(secs(100), |world| suspects(world).is_empty());
        assert_eq!(world.rejected(), [1]);
    }
}

/// That leaves 0.1 s of the promised 4.5 s for the nudges.
#[test]
fn a_master_that_vanishes_or_freezes_is_rejected_in_4400_ms_and_no_sooner_than_3500() {
    rejects_within(ms(4400), Cause::Unreachable, set(Fault::BlackHole));
    rejects_within(ms(4400), Cause::Frozen, set(Fault::Frozen));
}

#[test]
fn one_that_loses_etcd_is_rejected_in_9_s_and_with_a_writer_on_the_relay_in_6() {
    for fault in [Fault::NoEtcd, Fault::NoEtcdCached] {
        rejects_within(secs(9), Cause::NotReady, set(fault));
        for seed in 0..39 {
            let mut world = World::fenced(seed, &[Habit::Writer]);
            let home = world.home();
            world.set(home, fault);
            world.within(secs(6), |world| world.rejected() == [home]);
        }
    }
}

#[test]
fn an_etcd_that_was_slow_before_it_was_lost_is_rejected_as_soon() {
    for seed in 0..20 {
        let mut world = World::fenced(seed, &[]);
        world.set(0, Fault::SlowEtcd(ms(1000 + seed * 100)));
        world.run(secs(60));
        assert_eq!(world.ever_rejected(), []);
        world.set(0, Fault::NoEtcd);
        world.within(secs(15), |world| world.rejected() == [0]);
    }
}

#[test]
fn one_that_loses_large_packets_is_rejected_in_12_s() {
    rejects_within(secs(12), Cause::MtuBlackhole, |world, master| {
        world.masters[master].loses_large = Some(LosesLarge::Downward);
    });
}

#[test]
fn with_fence_after_at_zero_pods_are_freed_as_soon_as_the_relays_clients() {
    let faults = [
        (Fault::BlackHole, 1500),
        (Fault::Frozen, 3000),
        (Fault::NoEtcd, 8000),
    ];
    for ((fault, limit), seed) in faults.into_iter().cycle().zip(0..30) {
        let mut settings = settings();
        settings.timings.fence_after = Duration::ZERO;
        let mut world = World::new(seed);
        world.endpoints = vec![0, 1, 2];
        let mut world = world.with_node(settings, &[]);
        world.set(0, fault);
        world.within(ms(limit), |world| world.rejected() == [0]);
    }
}

#[test]
fn a_master_that_flaps_cuts_no_pod_and_stays_avoided_until_it_is_steady() {
    for (fault, seed) in [Fault::BlackHole, Fault::Frozen]
        .into_iter()
        .cycle()
        .zip(0..42)
    {
        let silence = ms(2000 + seed / 2 * 50);
        let mut world = World::fenced(seed, &[Habit::Writer]);
        for _ in 0..10 {
            world.set(0, fault);
            world.run(silence);
            world.set(0, Fault::None);
            world.run(secs(6) - silence);
        }
        assert_eq!(world.ever_rejected(), []);
        let mut detours: Vec<_> = world
            .fence_orders
            .iter()
            .map(|each| each.1.detour)
            .collect();
        detours.dedup();
        assert!(matches!(detours[..], [Some(to)] if to != address(0)));
        world.within(secs(85), World::is_out_of_the_way);
    }
}

#[test]
fn a_master_whose_etcd_takes_up_to_3_s_is_avoided_and_keeps_its_pods() {
    for seed in 0..20 {
        let relayed: &[Habit] = [&[][..], &[Habit::Writer]][seed as usize % 2];
        let mut world = World::fenced(seed, relayed);
        let victim = relayed.first().map_or(0, |_| world.home());
        world.set(victim, Fault::SlowEtcd(ms(1200 + seed / 2 * 200)));
        world.within(secs(5), |world| world.detour().is_some());
        world.run(secs(30));
        world.probes_sent = Some(Vec::new());
        world.run(secs(60));
        assert_eq!(world.ever_rejected(), []);
        assert!(world.detour().is_some_and(|to| to != victim));
        // A whole fleet sends them, to an etcd that is slow already.
        let reads = world.count_probes(&Probe::Read) + world.count_probes(&Probe::Reread);
        assert!(reads <= 45, "{reads}");
    }
}

#[test]
fn what_is_true_only_of_this_node_gives_the_fence_no_order() {
    use Fault::{QueueFull, Says, Throttles};
    let faults = [Says(401), Says(403), Says(429), QueueFull, Throttles];
    for seed in 0..12 {
        let mut world = World::fenced(seed, &[Habit::Writer]);
        let home = world.home();
        match faults.get(seed as usize % 6) {
            Some(&fault) => world.set(home, fault),
            None => world.set_gate(home, Gate::LacksName(KUBELET_NAME)),
        }
        world.run(secs(120));
        assert!(world.verdict(home).is_some_and(Verdict::is_trouble));
        world.set(home, Fault::None);
        world.set_gate(home, Gate::Open);
        world.run(secs(120));
        assert_eq!(world.fence_orders, []);
    }
}

#[test]
fn one_that_fails_a_check_other_than_etcds_is_only_avoided() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::Failing);
    world.run(secs(120));
    assert_eq!(world.ever_rejected(), []);
    assert!(world.detour().is_some_and(|to| to != 0));
}

#[test]
fn a_rejection_ends_within_2_s_once_no_other_master_answers() {
    use Fault::{BlackHole, Frozen, Killed, Terminating};
    for (stop, seed) in [Killed, Terminating, Frozen, BlackHole]
        .into_iter()
        .cycle()
        .zip(0..20)
    {
        let mut world = World::fenced(seed, &[]);
        world.set(0, Fault::NoEtcd);
        world.within(secs(9), |world| world.rejected() == [0]);
        world.set(1, stop);
        world.set(2, stop);
        world.within(secs(2), |world| !world.rejected().contains(&0));
        // Its cached reads are all that is left.
        for _ in 0..600 {
            world.run(ms(100));
            assert!(!world.rejected().contains(&0));
        }
        assert_eq!(world.detour(), Some(0));
    }
}

#[test]
fn an_unlisted_master_is_watched_for_as_long_as_it_has_flows() {
    for has_flows in [true, false] {
        let mut world = World::fenced(1, &[]);
        world.flows.insert(0);
        world.publish(&[1, 2]);
        world.endpoints = vec![1, 2];
        world.run(secs(600));
        assert_eq!(world.verdict(0), Some(Verdict::Retired));
        assert_eq!(world.fence_orders, []);
        world.probes_sent = Some(Vec::new());
        world.run(secs(60));
        assert!(world.count_probes(&Probe::Readyz) < 90);
        if has_flows {
            world.set(0, Fault::BlackHole);
            world.within(ms(4400), |world| {
                world.nodes[0].fence.rejected_behind_service == [address(0)]
            });
        } else {
            world.flows.clear();
        }
        world.within(secs(6), |world| world.known() == [1, 2]);
        world.within(ms(10), World::is_out_of_the_way);
    }
}

#[test]
fn pods_that_reach_a_master_before_the_list_names_it_are_freed_whatever_was_counted_before() {
    let mut world = World::new(1);
    world.endpoints = vec![1, 2];
    let mut world = world.with_node(settings(), &[]);
    world.counted_none = Some(world.now);
    world.flows.insert(0);
    world.set(0, Fault::BlackHole);
    world.within(ms(4400), |world| {
        world.nodes[0].fence.rejected_behind_service == [address(0)]
    });
}

#[test]
fn dead_addresses_in_the_name_slow_nothing_down_and_keep_no_detour() {
    let mut world = World::new(1);
    while world.add_master() < 60 {}
    world.publish(&Vec::from_iter(0..=60));
    let mut world = world.with_fence(&[]);
    (3..=60).for_each(|dead| world.set(dead, Fault::BlackHole));
    world.run(secs(30));
    assert_eq!((world.rejected().len(), world.detour()), (58, None));
    world.set(0, Fault::BlackHole);
    world.within(ms(4400), |world| world.rejected().contains(&0));
}

#[test]
fn a_load_balancer_that_the_endpoints_list_is_never_rejected() {
    for is_dns_down in [false, true] {
        let mut world = World::new(1);
        world.publish(&[0, 1]);
        world.endpoints = vec![0, 1];
        let settings = Settings {
            load_balancer: Some(true),
            ..settings()
        };
        let node = world.add_node(settings);
        if is_dns_down {
            world.zone.clear();
            let saved = [address(0), address(1)];
            world.nodes[node].pool.restore(&saved, world.now);
        }
        world.run(secs(30));
        world.set(0, Fault::BlackHole);
        world.run(secs(30));
        assert_eq!(world.verdict(0), Some(Verdict::Unreachable));
        assert_eq!(world.fence_orders, []);
    }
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
    assert_eq!(world.nodes[0].fence.rejected_behind_service, []);
    world.publish(&[1, 2]);
    world.within(secs(45), World::is_out_of_the_way);
    assert_eq!(world.known(), [1, 2]);
}

#[test]
fn a_master_that_recovers_is_let_back_in_2_s_and_avoided_until_it_is_steady() {
    let faults = [Fault::BlackHole, Fault::Frozen, Fault::NoEtcd];
    for (fault, seed) in faults.into_iter().cycle().zip(0..30) {
        let mut world = World::fenced(seed, &[]);
        world.set(0, fault);
        world.run(secs(12) + ms(seed * 310));
        assert_eq!(world.rejected(), [0]);
        world.set(0, Fault::None);
        world.within(secs(2), |world| world.rejected().is_empty());
        assert!(world.within(secs(25), World::is_out_of_the_way) >= secs(10));
    }
}

#[test]
fn the_detour_follows_when_its_own_master_dies_and_all_is_lifted_with_the_last() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::BlackHole);
    world.run(secs(5));
    let second = world.detour().unwrap();
    world.set(second, Fault::BlackHole);
    world.within(ms(1500), |world| world.detour() == Some(3 - second));
    world.within(secs(3), |world| world.rejected().len() == 2);
    world.set_all(Fault::BlackHole);
    world.within(ms(1500), |world| world.nodes[0].fence.are_passive());
    assert_eq!(world.ever_rejected().len(), 2);
}

#[test]
fn a_rejection_holds_through_the_election_that_follows_the_loss_of_the_leader_of_etcd() {
    for seed in 0..20 {
        let mut world = World::fenced(seed, &[Habit::Writer]);
        world.set_all(Fault::NoEtcd);
        world.set(0, Fault::BlackHole);
        world.within(ms(4400), |world| world.rejected() == [0]);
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
fn the_loss_of_the_nodes_own_link_starts_no_detour() {
    for seed in 0..20 {
        let mut world = World::fenced(seed, &[Habit::Watch]);
        world.set_link_down(true);
        for _ in 0..500 {
            world.run(ms(10));
            assert_eq!(world.detour(), None, "seed {seed}");
        }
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
    world.within(ms(4400), |world| world.rejected() == [FIRST_V6]);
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
fn a_pause_that_moved_only_the_relay_does_not_count_towards_that_limit() {
    let mut world = World::fenced(1, &[Habit::Writer]);
    let home = world.home();
    world.set(home, Fault::Frozen);
    world.run(secs(3));
    world.set(home, Fault::None);
    world.run(secs(3));
    assert_eq!(world.causes(), [Cause::Frozen]);
    world.set(home, Fault::Frozen);
    world.within(ms(4400), |world| world.rejected() == [home]);
}

#[test]
fn after_a_lapse_only_a_master_that_is_still_bad_is_rejected_again() {
    for fault in [Fault::BlackHole, Fault::NoEtcd] {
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
    world.run(secs(5));
    assert_eq!(world.nodes[0].fence.rejected[0].backend, address(0));
    world.nodes[0].pool.configure(defaults(), world.now);
    world.advance(0);
    assert!(world.is_out_of_the_way());
}

#[test]
fn a_master_that_is_still_silent_when_the_link_returns_gets_its_time_afresh() {
    for seed in 0..30 {
        let mut world = World::fenced(seed, &[]);
        world.set_link_down(true);
        world.run(secs(10) + ms(seed * 30));
        world.set(0, Fault::BlackHole);
        world.set_link_down(false);
        world.run(ms(2500));
        assert_eq!(world.ever_rejected(), [], "seed {seed}");
        world.within(secs(3), |world| world.rejected() == [0]);
    }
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
