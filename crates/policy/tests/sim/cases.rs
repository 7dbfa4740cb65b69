//! The finer rules of the verdicts, and faults that operators of such proxies have met.

use lifeline_policy::{Cause, ConnectionId, Event, Manner, Probe, Settings, Timings, Verdict};

use crate::master::{Fault, Gate};
use crate::node::Habit::{Heartbeat, Watch, Writer};
use crate::world::{World, address, defaults, master_at, ms, secs};

fn only_master(seed: u64) -> World {
    let mut world = World::new(seed);
    world.publish(&[0]);
    world.with_node(defaults(), &[Writer, Watch])
}

#[test]
fn a_black_hole_that_stays_in_dns_is_never_chosen() {
    let mut world = World::settled(1, &[Watch]);
    world.set(world.home(), Fault::BlackHole);
    world.run(secs(2));
    assert!(world.slowest_new_connection(secs(120)) < ms(10));
}

#[test]
fn an_only_address_that_drops_one_dial_in_three_is_dialled_again() {
    for seed in 0..10 {
        let mut world = only_master(seed);
        world.masters[0].drops_syns = 1.0 / 3.0;
        assert!(world.slowest_new_connection(secs(20)) < secs(3));
        assert_eq!(world.causes(), []);
    }
}

#[test]
fn a_full_accept_queue_is_not_a_dead_master() {
    let mut world = World::settled(1, &[Writer]);
    let home = world.home();
    world.masters[home].drops_syns = 1.0;
    assert!(world.slowest_new_connection(secs(10)) < ms(500));
    assert_eq!(world.causes(), []);
}

#[test]
fn a_connection_that_is_silent_for_a_day_stays_open() {
    let mut world = World::settled(1, &[Watch]);
    world.run(secs(24 * 3600));
    assert_eq!((world.causes(), world.loads().iter().sum()), (vec![], 1));
}

#[test]
fn a_newcomer_that_flaps_gets_no_traffic_until_it_is_steady() {
    let chosen = |world: &World| world.nodes[0].routes.home() == Some(address(1));
    let mut world = (0..100)
        .map(|seed| World::settled(seed, &[]))
        .find(chosen)
        .unwrap();
    world.publish(&[0]);
    world.run(secs(60));
    world.set(1, Fault::Failing);
    world.publish(&[0, 1]);
    for (fault, lasting) in [
        (Fault::Failing, 30),
        (Fault::None, 10),
        (Fault::Failing, 6),
        (Fault::None, 20),
    ] {
        world.set(1, fault);
        for _ in 0..lasting * 10 {
            world.run(ms(100));
            assert!(!chosen(&world));
        }
    }
    world.within(secs(11), chosen);
}

#[test]
fn with_every_backend_saying_401_failover_still_works() {
    for (fault, limit) in [(Fault::BlackHole, ms(1200)), (Fault::Frozen, ms(4500))] {
        let mut world = World::new(1);
        world.set_all(Fault::Says(401));
        let mut world = world.with_node(defaults(), &[Writer]);
        let home = world.home();
        assert_eq!(world.verdict(home), Some(Verdict::Unknown));
        world.set(home, fault);
        world.within(limit, |world| world.all_off(home));
    }
}

#[test]
fn a_401_is_no_witness_against_a_backend_that_is_not_ready() {
    let mut world = World::settled(1, &[Writer]);
    world.set_all(Fault::Says(401));
    world.set(world.home(), Fault::Failing);
    world.run(secs(60));
    assert_eq!(
        (world.verdict(world.home()), world.causes()),
        (Some(Verdict::NotReady), vec![])
    );
}

#[test]
fn probes_that_time_out_while_data_flows_cut_nothing() {
    for mut world in [only_master(1), World::settled(1, &[Writer])] {
        let home = world.home();
        world.set(home, Fault::ProbesHang);
        assert!(world.slowest_new_connection(secs(30)) < ms(10));
        assert_eq!(
            (world.verdict(home), world.causes()),
            (Some(Verdict::Slow), vec![])
        );
    }
}

#[test]
fn all_failing_for_8_s_and_recovering_a_second_apart_cuts_nothing() {
    for seed in 0..40 {
        let mut world = World::settled(seed, &[Writer, Watch]);
        let home = world.home();
        world.set_all(Fault::Failing);
        world.run(secs(8));
        for step in 1..=3 {
            world.set((home + step) % 3, Fault::None);
            world.run(secs(1));
        }
        world.run(secs(30));
        assert_eq!(world.causes(), []);
    }
}

#[test]
fn one_quick_failure_changes_no_verdict() {
    let mut world = World::settled(1, &[Watch]);
    let home = world.home();
    world.probes_sent = Some(Vec::new());
    world.set(home, Fault::Failing);
    world.within(ms(3500), |world| world.count_probes(&Probe::Readyz) > 0);
    world.run(ms(100));
    world.set(home, Fault::None);
    for _ in 0..50 {
        assert_eq!(world.nodes[0].routes.home(), Some(address(home)));
        world.run(ms(100));
    }
}

#[test]
fn a_shutdown_drains_the_quiet_first_and_the_busy_between_two_requests() {
    for seed in 0..20 {
        let mut world = World::settled(seed, &[Writer, Heartbeat]);
        let (home, start) = (world.home(), world.now);
        world.set(home, Fault::ShuttingDown);
        world.within(secs(37), |world| world.all_off(home));
        let [(_, first), (last_at, last)] = world.cuts[..] else {
            panic!("{:?}", world.cuts)
        };
        assert!(
            first.manner == Manner::Drained
                && first.cause == Cause::ShuttingDown
                && last.manner == Manner::Drained
                && last_at - start > ms(7500)
        );
    }
}

#[test]
fn recovery_cancels_a_drain() {
    let mut world = World::settled(1, &[Writer]);
    world.set(world.home(), Fault::ShuttingDown);
    world.run(secs(20));
    world.set_all(Fault::None);
    world.run(secs(60));
    assert_eq!(world.causes(), []);
}

#[test]
fn a_dead_flow_is_reset_during_a_drain_too() {
    let mut world = World::settled(1, &[Writer]);
    world.set(world.home(), Fault::ShuttingDown);
    world.run(secs(5));
    world.nodes[0].forget(0);
    world.within(secs(7), |world| world.causes() == [Cause::DeadFlow]);
}

#[test]
fn a_probe_on_a_dead_flow_is_sent_again_on_a_new_connection() {
    let mut world = World::settled(1, &[Watch]);
    world.nodes[0].forget_probes();
    world.run(secs(3));
    assert_eq!(world.verdict(world.home()), Some(Verdict::Ready));
    world.run(secs(30));
    assert_eq!(world.causes(), []);
}

#[test]
fn a_foreign_backend_keeps_its_connections_and_gets_no_new_ones() {
    let mut world = World::settled(1, &[Writer]);
    let home = world.home();
    world.set_gate(home, Gate::BadCertificate);
    world.run(secs(90));
    assert_eq!(
        (world.verdict(home), world.causes()),
        (Some(Verdict::Foreign), vec![])
    );
    assert_ne!(world.nodes[0].routes.home(), Some(address(home)));
}

#[test]
fn with_nothing_usable_new_connections_fail_open_in_order() {
    let mut world = World::new(1);
    let faults = [
        Fault::ShuttingDown,
        Fault::Failing,
        Fault::None,
        Fault::Frozen,
        Fault::BlackHole,
    ];
    (3..faults.len()).for_each(|_| _ = world.add_master());
    world.publish(&[0, 1, 2, 3, 4]);
    faults
        .into_iter()
        .enumerate()
        .for_each(|(master, fault)| world.set(master, fault));
    world.set_gate(2, Gate::BadCertificate);
    let world = world.with_node(defaults(), &[]);
    let order: Vec<_> = world.nodes[0]
        .routes
        .order(|_| 0)
        .iter()
        .map(|route| master_at(route.backend))
        .collect();
    assert_eq!(order, [0, 1, 2, 3, 4]);
}

#[test]
fn a_second_eviction_within_a_minute_needs_15_s_and_drains() {
    let mut world = World::settled(1, &[Writer]);
    let first = world.home();
    world.set(first, Fault::Frozen);
    world.within(ms(4500), |world| world.all_off(first));
    world.run(secs(5));
    let second = world.home();
    world.set(second, Fault::Frozen);
    let took = world.within(secs(46), |world| world.all_off(second));
    assert!(
        took >= secs(15) && world.cuts[1].1.manner == Manner::Drained,
        "{took:?}"
    );
}

#[test]
fn behind_a_load_balancer_only_the_network_is_evidence() {
    let settings = Settings {
        load_balancer: Some(true),
        ..defaults()
    };
    for fault in [
        Fault::Frozen,
        Fault::Failing,
        Fault::ShuttingDown,
        Fault::BlackHole,
    ] {
        let mut world = World::new(1).with_node(settings.clone(), &[Writer]);
        world.set(world.home(), fault);
        world.run(secs(60));
        assert_eq!(
            world.causes(),
            Vec::from_iter((fault == Fault::BlackHole).then_some(Cause::Unreachable))
        );
    }
}

#[test]
fn a_longer_unreachable_setting_rides_out_a_longer_silence() {
    let timings = Timings {
        unreachable_after: secs(3),
        ..Timings::default()
    };
    let mut world = World::new(1).with_node(
        Settings {
            timings,
            ..defaults()
        },
        &[Writer],
    );
    let home = world.home();
    world.set(home, Fault::BlackHole);
    let took = world.within(ms(3400), |world| world.all_off(home));
    assert!(took > ms(2700), "{took:?}");
}

#[test]
fn without_pings_a_busy_backend_is_probed_every_second_and_an_idle_one_every_fifteen() {
    let mut world = World::settled_anonymously(1, &[Watch]);
    world.probes_sent = Some(Vec::new());
    world.run(secs(900));
    let count = world.count_probes(&Probe::Readyz);
    assert!((960..1010).contains(&count), "{count}");
}

/// Tuned HAProxy costs them 13 ms a second.
#[test]
fn pings_do_most_of_the_asking_and_all_probes_cost_the_apiservers_under_1500_us_a_second() {
    let mut world = World::settled(1, &[Watch]);
    world.probes_sent = Some(Vec::new());
    let cpu = |world: &World| {
        world
            .masters
            .iter()
            .map(|master| master.cpu)
            .sum::<std::time::Duration>()
    };
    let before = cpu(&world);
    world.run(secs(900));
    let counts = [Probe::Ping, Probe::Readyz, Probe::Read].map(|kind| world.count_probes(&kind));
    assert!(matches!(counts, [1900..2150, 380..440, 0]), "{counts:?}");
    let cost = (cpu(&world) - before) / 900;
    assert!(cost.as_micros() < 1500, "{cost:?}");
}

#[test]
fn a_connection_whose_backend_was_removed_during_its_dial_gets_keepalives() {
    let mut world = World::settled(1, &[Watch]);
    let client = &mut world.nodes[0].clients[0];
    client.awaiting_write = false;
    let id = ConnectionId(client.socket.unwrap());
    world.tell(0, Event::Opened(id, address(99)));
    world.run(ms(200));
    assert!(world.nodes[0].clients[0].awaiting_write);
}

/// How many of each kind the first node sends in 100 s.
fn probes_in_100_s<const N: usize>(world: &mut World, kinds: [Probe; N]) -> [usize; N] {
    world.probes_sent = Some(Vec::new());
    world.run(secs(100));
    kinds.map(|kind| world.count_probes(&kind))
}

#[test]
fn a_busy_clients_replies_take_the_place_of_pings_and_syns() {
    let kinds = [Probe::Ping, Probe::RoutineSyn];
    let idle = probes_in_100_s(&mut World::settled(1, &[Watch]), kinds);
    assert!(matches!(idle, [200..240, 190..220]), "{idle:?}");
    // Those that are left go with `/readyz` and the reads.
    let busy = probes_in_100_s(&mut World::settled(1, &[Watch, Writer]), kinds);
    assert!(matches!(busy, [..50, 0]), "{busy:?}");
}

#[test]
fn a_master_whose_only_clients_are_pods_gets_a_ping_every_850_ms_and_no_routine_syn() {
    let counts = probes_in_100_s(&mut World::fenced(1, &[]), [Probe::Ping, Probe::RoutineSyn]);
    assert!(matches!(counts, [350..390, 0]), "{counts:?}");
}

#[test]
fn routine_syns_stop_for_ten_minutes_once_one_is_lost() {
    let mut world = World::settled(1, &[Watch]);
    let home = world.home();
    world.masters[home].drops_syns = 1.0;
    world.run(ms(600));
    world.masters[home].drops_syns = 0.0;
    let sends_any = [(); 7].map(|()| probes_in_100_s(&mut world, [Probe::RoutineSyn])[0] > 1);
    assert_eq!(sends_any, [false, false, false, false, false, false, true]);
    assert_eq!(world.causes(), []);
}

#[test]
fn the_probe_interval_is_the_longest_that_a_backend_with_connections_goes_unasked() {
    let timings = Timings {
        probe_interval: Some(secs(5)),
        ..Timings::default()
    };
    let mut world = World::new(1).with_node(
        Settings {
            timings,
            ..defaults()
        },
        &[Watch],
    );
    world.publish(&[world.home()]);
    world.run(secs(60));
    world.probes_sent = Some(Vec::new());
    world.run(secs(100));
    let pings = world.count_probes(&Probe::Ping);
    assert!((20..=23).contains(&pings), "{pings}");
}
