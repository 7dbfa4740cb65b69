//! The Events that tell of moved clients.

use std::collections::BTreeMap;

use lifeline_policy::{Cause, Event, Moved};

use crate::master::Fault;
use crate::node::Habit::{Watch, Writer};
use crate::world::{World, address, defaults, secs};

#[test]
fn one_event_tells_of_all_that_a_failure_moved_from_20_to_125_s_after_it() {
    for seed in 0..20 {
        let mut world = World::fenced(seed, &[Writer, Watch]);
        world.run(secs(600));
        assert_eq!(world.announcements, []);
        let (home, start) = (world.home(), world.now);
        world.set(home, Fault::BlackHole);
        world.run(secs(5));
        world.tell(0, Event::Freed(address(home)));
        world.run(secs(3600));
        let [(at, ref moved)] = world.announcements[..] else {
            panic!("{:?}", world.announcements);
        };
        assert!((secs(20)..secs(125)).contains(&(at - start)));
        let wanted = Moved {
            backend: address(home),
            cause: Cause::Unreachable,
            connections: 2,
            freed: 1,
        };
        assert_eq!(moved[..], [wanted]);
    }
}

#[test]
fn a_pod_that_was_freed_counts_though_its_master_is_back_before_the_fence_reports_it() {
    let mut world = World::fenced(1, &[]);
    world.set(0, Fault::BlackHole);
    world.run(secs(5));
    world.set(0, Fault::None);
    world.run(secs(3));
    world.tell(0, Event::Freed(address(0)));
    world.run(secs(125));
    let wanted = Moved {
        backend: address(0),
        cause: Cause::Unreachable,
        connections: 0,
        freed: 1,
    };
    let told = Vec::from_iter(world.announcements.iter().map(|(_, moved)| &moved[..]));
    assert_eq!(told, [[wanted]]);
}

#[test]
fn masters_that_fail_in_turn_get_one_event_in_five_minutes() {
    let mut world = World::settled(1, &[Writer]);
    for _ in 0..60 {
        let home = world.home();
        world.set(home, Fault::BlackHole);
        world.run(secs(5));
        world.set(home, Fault::None);
        world.run(secs(55));
    }
    let times: Vec<_> = world.announcements.iter().map(|(at, _)| *at).collect();
    assert!(times.len() >= 8, "{times:?}");
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= secs(300)));
}

#[test]
fn a_fleet_writes_nothing_during_an_outage_and_spreads_its_events_out_after_it() {
    let mut world = World::fleet(1, 300, &defaults());
    world.set(0, Fault::BlackHole);
    world.run(secs(10));
    world.set_all(Fault::Failing);
    world.run(secs(150));
    assert_eq!(world.announcements, []);
    world.set_all(Fault::None);
    world.run(secs(150));
    let mut in_ten_seconds = BTreeMap::<u64, usize>::new();
    for (at, _) in &world.announcements {
        *in_ten_seconds.entry(at.0.as_secs() / 10).or_default() += 1;
    }
    let (all, most) = (world.announcements.len(), in_ten_seconds.values().max());
    assert!(all > 80 && most <= Some(&(all / 4)), "{in_ten_seconds:?}");
}
