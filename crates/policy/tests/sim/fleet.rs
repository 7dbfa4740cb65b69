//! A fleet against masters that slow down with their load. `--nocapture` shows the peaks.

use std::time::Duration;

use lifeline_policy::{Cause, Cut, Manner};

use crate::master::Fault;
use crate::node::Habit;
use crate::world::{World, defaults, master_at, ms, secs};

/// A master has 16 cores for 5,000 nodes. With a quarter of each, a case is as hard and quicker.
#[derive(Clone, Copy)]
struct Size {
    nodes: usize,
    cores: u32,
}

const FULL: Size = Size {
    nodes: 5000,
    cores: 16,
};
const QUARTER: Size = Size {
    nodes: 1250,
    cores: 4,
};

fn fleet(seed: u64, size: Size) -> World {
    let mut world = World::fleet(seed, size.nodes, &defaults());
    for master in &mut world.masters {
        master.cores = size.cores;
    }
    world
}

/// All clients are served, none was refused, and the fleet has gone quiet.
fn assert_settled(scenario: &str, mut world: World) {
    let peak = world
        .handshakes_each_second
        .values()
        .max()
        .copied()
        .unwrap_or(0);
    println!(
        "{scenario}: {} cuts, and a peak of {peak} new connections a second",
        world.cuts.len()
    );
    let cuts = world.cuts.len();
    world.handshakes_each_second.clear();
    world.run(secs(10));
    assert_eq!(
        (
            world.cuts.len(),
            world.refused,
            world.handshakes_each_second.len()
        ),
        (cuts, 0, 0)
    );
    assert_eq!(world.loads().iter().sum::<usize>(), world.nodes.len() * 3);
}

#[test]
fn losing_one_master_of_three_moves_only_its_own_connections() {
    lose_one(QUARTER);
}

#[test]
fn a_full_roll_cuts_only_from_masters_that_are_gone() {
    roll(QUARTER);
}

#[test]
fn withdrawing_a_master_from_an_overloaded_cluster_starts_no_chain_of_evictions() {
    lose_one_under_overload(QUARTER);
}

#[test]
fn a_drain_moves_every_client_in_time_and_leaves_the_other_masters_no_queue() {
    drain_one(QUARTER);
}

#[test]
#[ignore = "takes a minute"]
fn a_drain_is_paced_for_5000_nodes() {
    drain_one(FULL);
}

#[test]
#[ignore = "takes minutes"]
fn the_same_holds_for_5000_nodes() {
    lose_one(FULL);
    roll(FULL);
    lose_one_under_overload(FULL);
}

fn lose_one(size: Size) {
    let mut world = fleet(1, size);
    let lost = world.loads()[0];
    world.set(0, Fault::BlackHole);
    world.run(secs(20));
    assert_eq!(world.cuts.len(), lost);
    assert!(
        world
            .cuts
            .iter()
            .all(|(_, cut)| master_at(cut.backend) == 0)
    );
    assert_settled("one master lost", world);
}

fn roll(size: Size) {
    let mut world = fleet(2, size);
    (0..3).for_each(|old| world.replace(old));
    assert!(
        world
            .cuts
            .iter()
            .all(|(_, cut)| cut.cause == Cause::Unreachable && master_at(cut.backend) < 3)
    );
    assert_settled("full roll", world);
}

/// Beside the same master vanishing, where all of its clients move at once.
fn drain_one(size: Size) {
    let [drained, lost] = [true, false].map(|is_planned| {
        let mut world = fleet(4, size);
        // One node in ten has a client that is never quiet.
        for node in (0..size.nodes).step_by(10) {
            world.add_client(node, Habit::Writer);
        }
        world.run(secs(5));
        world.handshakes_each_second.clear();
        let clients = world.loads()[0];
        match is_planned {
            true => world.drain(&[0]),
            false => world.set(0, Fault::BlackHole),
        }
        let mut longest_queue = Duration::ZERO;
        for _ in 0..301 {
            world.run(ms(100));
            let queues = world.masters[1..]
                .iter()
                .map(|it| it.busy_until - world.now);
            longest_queue = queues.fold(longest_queue, Duration::max);
        }
        assert_eq!((world.loads()[0], world.cuts.len()), (0, clients));
        let is_quiet = |(_, cut): &(_, Cut)| cut.manner == Manner::Drained;
        assert!(!is_planned || world.cuts.iter().all(is_quiet));
        let peak = world
            .handshakes_each_second
            .into_values()
            .fold(0, usize::max);
        println!(
            "planned: {is_planned}; {clients} connections moved, at most {peak} a second; \
             the longest queue was {longest_queue:?}"
        );
        (peak, longest_queue)
    });
    assert!(drained.0 * 5 < lost.0 && drained.1 < ms(50));
}

fn lose_one_under_overload(size: Size) {
    let mut world = fleet(3, size);
    let lost = world.loads()[0];
    // Steady probes alone now nearly fill the two that are left, and the handshakes queue for
    // seconds.
    world
        .masters
        .iter_mut()
        .for_each(|master| master.cores /= 4);
    world.set(0, Fault::BlackHole);
    world.run(secs(90));
    let backlog = world.masters[1].busy_until - world.now;
    let from_the_living = world
        .cuts
        .iter()
        .filter(|(_, cut)| master_at(cut.backend) != 0)
        .count();
    println!("overload: {backlog:?} of queue after 90 s; {lost} connections lost their master");
    assert_eq!(from_the_living, 0);
    assert!(backlog < secs(2));
    assert_settled("overload", world);
}
