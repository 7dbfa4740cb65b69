//! Each row of the table of promises, on the defaults, at many phases of the timers.

use std::time::Duration;

use lifeline_policy::{Cause, Time, Verdict};

use crate::node::Habit::{self, Watch, Writer};
use crate::world::{Fault, World, ms, secs};

fn at_every_phase(habits: &[Habit], scenario: impl Fn(World)) {
    (0..40).for_each(|seed| scenario(World::settled(seed, habits)));
}

/// A client that is waiting for a reply writes nothing, and so is as idle as a watch.
fn between_requests(world: &mut World, habit: Habit) {
    world
        .within(secs(1), |world| habit == Watch || world.nodes[0].clients[0].served > Some(Time(world.now.0 - ms(90))));
}

/// The first client must be served by another master within `limit`, and all be cut for one of `causes`.
fn moves_within(habit: Habit, fault: Fault, limit: Duration, causes: &[Cause]) {
    at_every_phase(&[habit], |mut world| {
        between_requests(&mut world, habit);
        let (home, start) = (world.home(), world.now);
        world.set(home, fault);
        world.within(limit, |world| world.all_off(home) && world.nodes[0].clients[0].served > Some(start + ms(100)));
        world.run(secs(30));
        assert!(matches!(world.causes()[..], [cause] if causes.contains(&cause)), "{:?}", world.causes());
    });
}

/// Through `trouble` and its aftermath, nothing is cut and the writer goes on.
fn cuts_nothing(trouble: impl Fn(&mut World)) {
    at_every_phase(&[Writer, Watch], |mut world| {
        trouble(&mut world);
        world.run(secs(40));
        assert_eq!(world.causes(), []);
        assert!(world.now - world.nodes[0].clients[0].served.unwrap_or_default() < secs(1));
    });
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
fn an_idle_watch_is_freed_2_s_after_its_master_vanishes() {
    moves_within(Watch, Fault::BlackHole, secs(2), &[Cause::Unreachable]);
}

#[test]
fn a_connection_opened_after_a_master_vanishes_takes_500_ms() {
    at_every_phase(&[Watch], |mut world| {
        world.set(world.home(), Fault::BlackHole);
        assert!(world.slowest_new_connection(secs(3)) <= ms(500));
    });
}

#[test]
fn a_frozen_apiserver_is_left_in_4500_ms() {
    moves_within(Writer, Fault::Frozen, ms(4500), &[Cause::Frozen]);
    moves_within(Watch, Fault::Frozen, ms(4500), &[Cause::Frozen]);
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
fn an_apiserver_without_etcd_is_left_in_8_s() {
    moves_within(Writer, Fault::NoEtcd, secs(8), &[Cause::Frozen, Cause::NotReady]);
}

/// The apiserver asks etcd once a second, waits 2 s, and meanwhile gives every other caller the last result.
#[test]
fn an_apiserver_that_hides_its_loss_of_etcd_for_3_s_is_still_left_in_8_s() {
    for habit in [Writer, Watch] {
        moves_within(habit, Fault::Failing, secs(8 - 3), &[Cause::NotReady]);
    }
}

#[test]
fn a_dead_flow_is_reset_in_7_s_writing_and_12_s_idle() {
    for (habit, limit) in [(Writer, secs(7)), (Watch, secs(12))] {
        at_every_phase(&[habit, Writer], |mut world| {
            let home = world.home();
            between_requests(&mut world, habit);
            world.nodes[0].forget(0);
            let took = world.within(limit, |world| !world.cuts.is_empty());
            assert!(took >= ms(4800), "{took:?}");
            world.run(secs(30));
            assert_eq!((world.causes(), world.home()), (vec![Cause::DeadFlow], home));
        });
    }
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
fn a_link_that_is_down_for_3_s_cuts_nothing_and_fails_nothing() {
    cuts_nothing(|world| {
        world.set_link_down(true);
        let waiting = world.add_client(0, Habit::Once);
        world.run(secs(3));
        world.set_link_down(false);
        world.within(ms(400), |world| world.nodes[0].clients[waiting].served.is_some());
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
        assert_eq!((world.causes(), world.nodes[0].patient.len()), (vec![], 0));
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
        assert_eq!((world.causes(), world.verdict(home)), (vec![Cause::Retired; 2], None));
        assert!(world.cuts[0].0 - start >= secs(30) && world.cuts[0].1.quiet && !world.cuts[1].1.quiet);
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
