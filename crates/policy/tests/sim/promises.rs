//! Each row of the table of promises, on the defaults, at many phases of the timers.

use std::time::Duration;

use lifeline_policy::{Cause, Manner, Time, Verdict};

use crate::master::Fault;
use crate::node::Habit::{self, Watch, Writer};
use crate::world::{World, ms, secs};

fn at_every_phase(habits: &[Habit], scenario: impl Fn(World)) {
    (0..40).for_each(|seed| scenario(World::settled(seed, habits)));
}

/// A client that is waiting for a reply writes nothing, and so is as idle as a watch.
fn between_requests(world: &mut World, habit: Habit) {
    world.within(secs(1), |world| {
        habit == Watch || world.nodes[0].clients[0].served > Some(Time(world.now.0 - ms(90)))
    });
}

/// The first client must be served by another master within `limit`, and all be cut for one of
/// `causes`. Gives the median time.
fn moves_within(habit: Habit, fault: Fault, limit: Duration, causes: &[Cause]) -> Duration {
    moves_in(World::settled, habit, fault, limit, causes)
}

fn moves_in(
    settled: fn(u64, &[Habit]) -> World,
    habit: Habit,
    fault: Fault,
    limit: Duration,
    causes: &[Cause],
) -> Duration {
    let mut times = Vec::new();
    for seed in 0..40 {
        let mut world = settled(seed, &[habit]);
        between_requests(&mut world, habit);
        let (home, start) = (world.home(), world.now);
        world.set(home, fault);
        times.push(world.within(limit, |world| {
            world.all_off(home) && world.nodes[0].clients[0].served > Some(start + ms(100))
        }));
        world.run(secs(30));
        assert!(
            matches!(world.causes()[..], [cause] if causes.contains(&cause)),
            "{:?}",
            world.causes()
        );
    }
    times.sort();
    println!(
        "{habit:?}, {fault:?}: typically {:?}, and at worst {:?}",
        times[20], times[39]
    );
    times[20]
}

/// Through `trouble` and its aftermath, nothing is cut or rejected, and the writer goes on.
fn cuts_nothing(trouble: impl Fn(&mut World)) {
    let kinds = [World::settled, World::settled_anonymously, World::fenced];
    for (seed, settled) in (0..40).flat_map(|seed| kinds.map(|settled| (seed, settled))) {
        let mut world = settled(seed, &[Writer, Watch]);
        trouble(&mut world);
        world.run(secs(40));
        assert_eq!(
            world.causes(),
            [],
            "seed {seed}, anonymous: {}",
            world.anonymous
        );
        assert_eq!(world.ever_rejected(), [], "seed {seed}");
        assert!(world.now - world.nodes[0].clients[0].served.unwrap_or_default() < secs(1));
    }
}

#[test]
fn a_writer_is_served_again_1200_ms_after_its_master_vanishes() {
    moves_within(Writer, Fault::BlackHole, ms(1200), &[Cause::Unreachable]);
}

#[test]
fn a_writer_whose_master_vanishes_before_it_replies_is_served_as_soon() {
    at_every_phase(&[Writer], |mut world| {
        let home = world.home();
        world.set(home, Fault::Frozen);
        world.run(ms(105));
        world.set(home, Fault::BlackHole);
        world.within(ms(1200), |world| world.all_off(home));
    });
}

#[test]
fn an_idle_watch_is_freed_1500_ms_after_its_master_vanishes() {
    let typical = moves_within(Watch, Fault::BlackHole, ms(1500), &[Cause::Unreachable]);
    assert!(typical <= ms(860));
}

#[test]
fn a_connection_opened_after_a_master_vanishes_takes_500_ms() {
    at_every_phase(&[Watch], |mut world| {
        world.set(world.home(), Fault::BlackHole);
        assert!(world.slowest_new_connection(secs(3)) <= ms(500));
    });
}

#[test]
fn a_frozen_apiserver_is_left_in_3_s() {
    for habit in [Writer, Watch] {
        assert!(moves_within(habit, Fault::Frozen, secs(3), &[Cause::Frozen]) <= ms(2500));
    }
}

#[test]
fn without_credentials_it_takes_2_s_to_leave_a_dead_master_4500_ms_a_frozen_one_and_8_s_one_without_etcd()
 {
    let anonymous = World::settled_anonymously;
    moves_in(
        anonymous,
        Writer,
        Fault::BlackHole,
        ms(1200),
        &[Cause::Unreachable],
    );
    moves_in(
        anonymous,
        Watch,
        Fault::BlackHole,
        secs(2),
        &[Cause::Unreachable],
    );
    for habit in [Writer, Watch] {
        moves_in(anonymous, habit, Fault::Frozen, ms(4500), &[Cause::Frozen]);
        moves_in(
            anonymous,
            habit,
            Fault::NoEtcd,
            secs(8),
            &[Cause::Frozen, Cause::NotReady],
        );
        moves_in(
            anonymous,
            habit,
            Fault::NoEtcdCached,
            secs(8),
            &[Cause::NotReady],
        );
    }
}

#[test]
fn a_connection_opened_to_a_frozen_apiserver_takes_1500_ms() {
    for habits in [&[Watch][..], &[]] {
        at_every_phase(habits, |mut world| {
            let home = crate::world::master_at(world.nodes[0].routes.home().unwrap());
            world.set(home, Fault::Frozen);
            assert!(world.slowest_new_connection(secs(3)) <= ms(1500));
        });
    }
}

#[test]
fn an_apiserver_without_etcd_is_left_in_4500_ms_by_a_writer_and_in_8_s_by_an_idle_watch() {
    assert!(moves_within(Writer, Fault::NoEtcd, ms(3500), &[Cause::NotReady]) <= secs(3));
    // Until `/readyz` stops passing, this looks like a full queue.
    moves_within(Writer, Fault::NoEtcdCached, ms(4500), &[Cause::NotReady]);
    for fault in [Fault::NoEtcd, Fault::NoEtcdCached] {
        assert!(moves_within(Watch, fault, secs(8), &[Cause::NotReady]) <= secs(5));
    }
}

#[test]
fn one_apiserver_that_is_without_etcd_for_2400_ms_loses_no_client() {
    cuts_nothing(|world| {
        world.set(world.home(), Fault::NoEtcd);
        world.run(ms(2400));
        world.set_all(Fault::None);
    });
}

#[test]
fn an_identity_that_may_not_read_still_leaves_an_apiserver_without_etcd() {
    fn forbidden(seed: u64, habits: &[Habit]) -> World {
        let mut world = World::new(seed);
        world
            .masters
            .iter_mut()
            .for_each(|master| master.forbids_reads = true);
        world.with_node(crate::world::defaults(), habits)
    }
    for habit in [Writer, Watch] {
        for fault in [Fault::NoEtcd, Fault::NoEtcdCached] {
            moves_in(
                forbidden,
                habit,
                fault,
                secs(11),
                &[Cause::Frozen, Cause::NotReady],
            );
        }
    }
}

#[test]
fn an_apiserver_that_fails_another_check_is_left_in_8_s() {
    for habit in [Writer, Watch] {
        moves_within(habit, Fault::Failing, secs(8), &[Cause::NotReady]);
    }
}

#[test]
fn with_every_master_but_one_of_eight_gone_at_once_a_writer_is_served_in_1200_ms() {
    for seed in 0..40 {
        let mut world = World::new(seed);
        (3..8).for_each(|_| _ = world.add_master());
        world.publish(&Vec::from_iter(0..8));
        let mut world = world.with_node(crate::world::defaults(), &[Writer]);
        between_requests(&mut world, Writer);
        let last = world.nodes[0]
            .order()
            .last()
            .map(|route| crate::world::master_at(route.backend));
        (0..8)
            .filter(|&master| Some(master) != last)
            .for_each(|master| world.set(master, Fault::BlackHole));
        world.within(ms(1200), |world| world.nodes[0].master_of(0) == last);
    }
}

#[test]
fn a_dead_flow_is_reset_in_7_s_writing_and_5500_ms_idle() {
    for (habit, soonest, limit) in [(Writer, ms(4800), secs(7)), (Watch, secs(4), ms(5500))] {
        at_every_phase(&[habit, Writer], |mut world| {
            let home = world.home();
            between_requests(&mut world, habit);
            world.nodes[0].forget(0);
            let took = world.within(limit, |world| !world.cuts.is_empty());
            assert!(took >= soonest, "{took:?}");
            world.run(secs(30));
            assert_eq!(
                (world.causes(), world.home()),
                (vec![Cause::DeadFlow], home)
            );
        });
    }
}

#[test]
fn an_idle_flow_that_is_silent_for_under_4_s_is_kept() {
    cuts_nothing(|world| {
        for _ in 0..10 {
            world.nodes[0].forget(1);
            world.run(ms(3950));
            world.nodes[0].tcp_of(1).forgotten = false;
            world.run(ms(2130));
        }
    });
}

#[test]
fn an_idle_flow_is_kept_if_its_silence_ends_as_the_stopped_proxy_wakes() {
    at_every_phase(&[Watch], |mut world| {
        world.stopped_until = world.now + secs(7);
        world.set_link_down(true);
        world.run(secs(7));
        world.set_link_down(false);
        world.run(secs(30));
        assert_eq!(world.causes(), []);
    });
}

#[test]
fn among_hundreds_of_connections_an_idle_dead_flow_is_left_to_the_kernel_for_10_s() {
    let mut world = World::settled(1, &[Watch; 300]);
    world.nodes[0].forget(299);
    let took = world.within(secs(12), |world| world.causes() == [Cause::DeadFlow]);
    assert!(took >= secs(9), "{took:?}");
}

/// A lost SYN-ACK leaves the kernel with 3 s between two tries.
#[test]
fn a_flow_that_the_kernel_retries_slowly_is_dead_only_after_four_retries_or_30_s() {
    for (timeout, dead_after) in [(secs(3), secs(12)), (secs(20), secs(30))] {
        at_every_phase(&[Writer], |mut world| {
            between_requests(&mut world, Writer);
            world.nodes[0].tcp_of(0).first_timeout = timeout;
            world.nodes[0].forget(0);
            let took = world.within(dead_after + ms(1500), |world| !world.cuts.is_empty());
            assert!(took >= dead_after - ms(200), "{took:?}");
            assert_eq!(world.causes(), [Cause::DeadFlow]);
        });
    }
}

/// The kernel doubles from the first retry on under BBR, or for a write of many packets.
#[test]
fn where_the_kernel_doubles_its_wait_a_dead_flow_takes_5_s_unless_loss_explains_the_silence() {
    let time_to_cut = |seed, loss, limit| {
        let mut world = World::settled(seed, &[Writer]);
        between_requests(&mut world, Writer);
        world.nodes[0].tcp_of(0).linear_retries = 0;
        world.nodes[0].forget(0);
        world.loss = loss;
        world.within(secs(limit), |world| world.causes() == [Cause::DeadFlow])
    };
    assert!((0..40).all(|seed| time_to_cut(seed, 0.0, 15) <= ms(5300)));
    // The loss is new, and one time in 30 a path that loses a tenth lets all 16 SYNs through.
    let early = (0..40).filter(|&seed| time_to_cut(seed, 0.1, 1200) < ms(12_500));
    assert!(early.count() <= 4);
    assert!((0..40).all(|seed| time_to_cut(seed, 0.01, 60) <= secs(31)));
}

#[test]
fn an_etcd_stall_on_every_master_cuts_nothing() {
    cuts_nothing(|world| {
        let mut order = [0, 1, 2];
        for (fault, lasting) in [(Fault::NoEtcd, secs(9)), (Fault::None, secs(0))] {
            world.rng.shuffle(&mut order);
            for master in order {
                world.set(master, fault);
                world.run(secs(1));
            }
            world.run(lasting);
        }
    });
}

#[test]
fn an_etcd_stall_of_any_length_cuts_nothing_though_the_home_is_the_last_to_recover() {
    for fault in [Fault::NoEtcd, Fault::NoEtcdCached] {
        for seed in 0..480 {
            let settled = [World::settled, World::fenced][seed as usize % 2];
            let mut world = settled(seed, &[Writer, Watch]);
            let home = world.home();
            world.set_all(fault);
            world.run(ms(seed * 13));
            (0..3)
                .filter(|&other| other != home)
                .for_each(|other| world.set(other, Fault::None));
            world.run(ms(200));
            world.set(home, Fault::None);
            world.run(secs(20));
            assert_eq!(world.causes(), [], "seed {seed}");
            assert_eq!(world.ever_rejected(), [], "seed {seed}");
        }
    }
}

#[test]
fn a_link_that_is_down_for_3_s_cuts_nothing_and_fails_nothing() {
    cuts_nothing(|world| {
        world.set_link_down(true);
        let waiting = world.add_client(0, Habit::Once);
        world.run(secs(3));
        world.set_link_down(false);
        world.within(ms(400), |world| {
            world.nodes[0].clients[waiting].served.is_some()
        });
        assert_eq!(world.refused, 0);
    });
}

#[test]
fn a_blip_of_the_link_of_any_length_cuts_nothing() {
    cuts_nothing(|world| {
        for tenths in 1..=30 {
            world.set_link_down(true);
            let length = ms(tenths * 100 + world.rng.u64(..100));
            world.run(length);
            world.set_link_down(false);
            world.run(secs(8));
        }
    });
}

#[test]
fn an_idle_watch_outlives_a_minute_without_a_link() {
    at_every_phase(&[Watch], |mut world| {
        world.set_link_down(true);
        world.run(secs(60));
        world.set_link_down(false);
        world.run(secs(60));
        assert_eq!((world.causes(), world.nodes[0].lenient.len()), (vec![], 0));
    });
}

#[test]
fn ten_percent_loss_cuts_nothing() {
    cuts_nothing(|world| {
        world.loss = 0.1;
        world.slowest_new_connection(secs(5));
        world.run(secs(60));
        world.loss = 0.0;
    });
}

#[test]
fn a_2_s_pause_cuts_nothing() {
    cuts_nothing(|world| {
        world.set(world.home(), Fault::Frozen);
        world.run(secs(2));
        world.set_all(Fault::None);
    });
}

#[test]
fn dns_being_down_cuts_nothing() {
    cuts_nothing(|world| {
        world.zone.clear();
        world.run(secs(600));
        assert_eq!(world.known(), [0, 1, 2]);
    });
}

#[test]
fn a_200_ms_round_trip_cuts_nothing_and_still_fails_over() {
    cuts_nothing(|world| world.round_trip = ms(200));
    at_every_phase(&[Writer], |mut world| {
        world.round_trip = ms(200);
        world.run(secs(20));
        let home = world.home();
        world.set(home, Fault::BlackHole);
        world.within(secs(3), |world| world.all_off(home));
    });
}

#[test]
fn time_in_which_the_proxy_was_stopped_is_no_evidence() {
    cuts_nothing(|world| {
        // The pause is nearly long enough for a verdict when the proxy stops.
        world.set(world.home(), Fault::Frozen);
        world.run(ms(1500));
        world.stopped_until = world.now + secs(10);
        world.run(ms(10_200));
        world.set_all(Fault::None);
    });
}

#[test]
fn a_killed_apiserver_fails_no_new_connection() {
    at_every_phase(&[Watch], |mut world| {
        let home = world.home();
        world.set(home, Fault::Killed);
        assert!(world.slowest_new_connection(secs(1)) < ms(20));
        assert_eq!(world.verdict(home), Some(Verdict::ShuttingDown));
    });
}

#[test]
fn a_master_removed_from_dns_is_drained_in_70_s_and_not_before_30() {
    at_every_phase(&[Writer, Watch], |mut world| {
        let (home, start) = (world.home(), world.now);
        world.publish(&[(home + 1) % 3, (home + 2) % 3]);
        world.within(secs(70), |world| world.all_off(home));
        assert_eq!(
            (world.causes(), world.verdict(home)),
            (vec![Cause::Retired; 2], None)
        );
        assert!(
            world.cuts[0].0 - start >= secs(30)
                && world.cuts[0].1.manner == Manner::Drained
                && world.cuts[1].1.manner == Manner::Drained
        );
    });
}

#[test]
fn with_every_master_gone_a_client_is_held_for_8_s() {
    let mut world = World::settled(1, &[Watch]);
    world.set_all(Fault::BlackHole);
    world.add_client(0, Habit::Once);
    assert_eq!(world.within(secs(9), |world| world.refused == 1), secs(8));
    assert_eq!(world.causes(), []);
}
