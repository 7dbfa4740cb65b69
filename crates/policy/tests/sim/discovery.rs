//! DNS, saved addresses and the cluster's own list, each misbehaving in turn.

use lifeline_policy::{Answer, Cause, Event, MAX_BACKENDS, Settings, Source, Verdict};

use crate::master::Fault;
use crate::node::Habit::{Once, Watch, Writer};
use crate::world::{NAME, World, address, defaults, ms, secs};

fn booted_with_saved(world: &mut World, saved: &[usize]) {
    let node = world.add_node(defaults());
    world.nodes[node].pool.restore(
        &Vec::from_iter(saved.iter().copied().map(address)),
        world.now,
    );
    world.add_client(node, Watch);
}

#[test]
fn the_old_address_is_kept_until_the_new_one_is_ready() {
    let mut world = World::new(1);
    world.publish(&[0]);
    let mut world = world.with_node(defaults(), &[Watch]);
    world.set(1, Fault::Failing);
    world.publish(&[1]);
    world.run(secs(300));
    assert!(world.slowest_new_connection(secs(1)) < ms(10));
    assert_eq!(
        (world.verdict(0), world.causes()),
        (Some(Verdict::Retired), vec![])
    );
    world.set(1, Fault::None);
    world.within(secs(46), |world| world.known() == [1]);
}

#[test]
fn failed_empty_and_partial_answers_remove_nothing() {
    let mut world = World::settled(1, &[Watch]);
    world.publish(&[]);
    world.run(secs(300));
    world.zone.clear();
    let only_v6 = Answer {
        covers_v4: false,
        ..Answer::whole(vec!["[2001:db8::1]:7000".parse().unwrap()], secs(5))
    };
    for _ in 0..20 {
        world.nodes[0].pool.handle(
            Event::Resolved(Source::Upstream(NAME.into()), Some(only_v6.clone())),
            world.now,
        );
        world.run(secs(5));
    }
    assert!((0..3).all(|master| world.verdict(master) == Some(Verdict::Ready)));
}

#[test]
fn a_hundred_changes_of_every_address_are_followed_and_leave_nothing_behind() {
    let mut world = World::settled(1, &[Watch]);
    let mut old = [0, 1, 2];
    for _ in 0..100 {
        let new = [(); 3].map(|()| world.add_master());
        world.publish(&[]);
        world.run(secs(10));
        old.iter()
            .for_each(|&master| world.set(master, Fault::BlackHole));
        world.publish(&new);
        world.within(secs(8), |world| {
            old.iter().all(|&master| world.all_off(master))
        });
        world.within(secs(60), |world| world.known() == new);
        old = new;
    }
    assert!(format!("{:?}", world.nodes[0].pool).len() < 20_000);
}

#[test]
fn a_long_ttl_is_ignored_when_the_only_backend_dies() {
    let mut world = World::new(1);
    world.ttl = secs(300);
    world.publish(&[0]);
    let mut world = world.with_node(defaults(), &[Writer]);
    world.set(0, Fault::BlackHole);
    world.publish(&[1]);
    world.within(secs(3), |world| world.all_off(0));
}

#[test]
fn lookups_come_once_a_second_at_most_and_once_a_minute_at_least() {
    for (ttl, listed) in [(0, &[0, 1, 2][..]), (3600, &[0, 1, 2]), (3600, &[])] {
        let mut world = World::new(1);
        world.ttl = secs(ttl);
        world.publish(listed);
        let mut world = world.with_node(defaults(), &[]);
        world.set(0, Fault::Killed);
        world.run(secs(300));
        let longest = if listed.is_empty() {
            ms(3100)
        } else {
            ms(60_100)
        };
        assert!(world.lookups.len() > 5);
        assert!(
            world
                .lookups
                .windows(2)
                .all(|pair| (secs(1)..longest).contains(&(pair[1] - pair[0])))
        );
    }
}

#[test]
fn a_rotating_subset_causes_no_cuts() {
    for (seed, subset) in (0..10).zip([1, 2].into_iter().cycle()) {
        let mut world = World::new(seed);
        world.subset = Some(subset);
        let mut world = world.with_node(defaults(), &[Watch, Watch]);
        world.run(secs(3600));
        assert_eq!((world.causes(), world.known()), (vec![], vec![0, 1, 2]));
    }
}

#[test]
fn an_address_stays_while_any_upstream_lists_it() {
    let settings = Settings {
        upstreams: vec![NAME.into(), "other:6443".into(), "broken:6443".into()],
        ..defaults()
    };
    let mut world = World::new(1).with_node(settings, &[Watch]);
    let home = world.home();
    world.zone.insert("other:6443".into(), vec![home]);
    world.publish(&[(home + 1) % 3]);
    world.run(secs(300));
    assert_eq!((world.causes(), world.known().len()), (vec![], 2));
}

#[test]
fn a_new_name_for_the_same_addresses_keeps_every_connection() {
    let mut world = World::settled(1, &[Watch]);
    world.zone.insert("other:6443".into(), vec![0, 1, 2]);
    world.nodes[0].pool.configure(
        Settings {
            upstreams: vec!["other:6443".into()],
            ..defaults()
        },
        world.now,
    );
    world.advance(0);
    world.run(secs(120));
    assert_eq!(world.causes(), []);
    assert_eq!(
        world.nodes[0].pool.backends()[0].sources,
        [Source::Upstream("other:6443".into())]
    );
}

#[test]
fn a_node_that_boots_without_dns_serves_from_saved_addresses_within_1_s() {
    let mut world = World::new(1);
    world.zone.clear();
    world.set(1, Fault::BlackHole);
    booted_with_saved(&mut world, &[0, 1, 2]);
    world.within(secs(1), |world| world.all_off(1));
    world.within(secs(130), |world| world.known() == [0, 2]);
    assert_eq!(world.nodes[0].saves, [[address(0), address(2)]]);
}

#[test]
fn dns_wins_at_once_over_dead_saved_addresses() {
    let mut world = World::new(1);
    world.set_all(Fault::BlackHole);
    let new = world.add_master();
    world.publish(&[new]);
    booted_with_saved(&mut world, &[0, 1, 2]);
    world.within(ms(300), |world| {
        world.known() == [new] && world.loads()[new] == 1
    });
}

#[test]
fn saved_addresses_serve_when_dns_lists_only_the_dead() {
    let mut world = World::new(1);
    world.set(0, Fault::BlackHole);
    world.publish(&[0]);
    booted_with_saved(&mut world, &[1]);
    world.run(secs(600));
    assert_eq!((world.home(), world.causes()), (1, vec![]));
}

#[test]
fn no_way_back_is_forgotten_however_long_the_outage() {
    let mut world = World::new(1);
    let stale = world.add_master();
    world.set_all(Fault::BlackHole);
    world.publish(&[stale]);
    booted_with_saved(&mut world, &[0, 1, 2]);
    world.run(secs(3600));
    assert!(world.nodes[0].saves.is_empty());
    world.set(2, Fault::None);
    world.within(secs(3), |world| world.nodes[0].master_of(0) == Some(2));
}

#[test]
fn a_restart_keeps_the_masters_that_only_the_clusters_own_list_knew() {
    let mut world = World::new(1);
    world.publish(&[0]);
    world.endpoints = vec![0, 1, 2];
    for far in [1, 2] {
        world.masters[far].distance = ms(50);
    }
    let node = world.add_node(Settings {
        discover_endpoints: true,
        ..defaults()
    });
    world.nodes[node]
        .pool
        .restore(&[0, 1, 2].map(address), world.now);
    // The one master in DNS passes a probe, and dies before it is asked for the list.
    world.endpoints.clear();
    world.run(ms(20));
    world.set(0, Fault::BlackHole);
    world.add_client(node, Watch);
    world.within(secs(2), |world| world.all_off(0));
    assert!(world.nodes[0].saves.is_empty());
}

#[test]
fn addresses_are_saved_only_on_change() {
    let mut world = World::settled(1, &[Watch]);
    let saves = world.nodes[0].saves.len();
    world.set(0, Fault::Killed);
    world.run(secs(600));
    assert_eq!(world.nodes[0].saves.len(), saves);
    world.publish(&[1, 2]);
    world.run(secs(60));
    assert_eq!(world.nodes[0].saves[saves..], [[address(1), address(2)]]);
}

#[test]
fn the_clusters_own_list_carries_a_node_through_a_roll_that_dns_misses() {
    let mut world = World::new(1);
    world.endpoints = vec![0, 1, 2];
    let mut world = world.with_node(
        Settings {
            discover_endpoints: true,
            ..defaults()
        },
        &[Writer],
    );
    for old in 0..3 {
        world.set(old, Fault::BlackHole);
        world.within(secs(2), |world| world.all_off(old));
        world.run(secs(20));
        world.endpoints[old] = world.add_master();
        world.run(secs(10));
    }
    world.endpoints.clear();
    world.run(secs(600));
    assert_eq!(world.known(), [0, 1, 2, 3, 4, 5]);
    assert!(
        world
            .causes()
            .iter()
            .all(|&cause| cause == Cause::Unreachable)
    );
}

#[test]
fn a_load_balancer_stands_by_for_the_apiservers_behind_it() {
    let mut world = World::new(1);
    world.publish(&[0]);
    world.endpoints = vec![1, 2];
    let settings = Settings {
        discover_endpoints: true,
        load_balancer: Some(true),
        ..defaults()
    };
    let mut world = world.with_node(settings, &[Writer; 20]);
    assert_eq!(world.loads()[0], 0);
    world.set(1, Fault::BlackHole);
    world.set(2, Fault::BlackHole);
    world.within(secs(3), |world| world.loads()[0] == 20);
}

#[test]
fn backends_past_the_limit_are_left_out() {
    let mut world = World::new(1);
    (3..500).for_each(|_| _ = world.add_master());
    world.publish(&Vec::from_iter(0..500));
    let world = world.with_node(defaults(), &[Once]);
    assert_eq!(world.known().len(), MAX_BACKENDS);
    assert!(world.nodes[0].clients[0].served.is_some());
}
