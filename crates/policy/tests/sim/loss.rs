//! Paths that lose packets in both directions, and paths whose round trip varies.

use lifeline_policy::Cause;

use crate::fence;
use crate::master::Fault;
use crate::node::Habit::{Heartbeat, Watch, Writer};
use crate::world::{World, defaults, ms, secs};

/// With and without the fence, credentials, and a kernel that doubles its wait from the first retry.
fn each_kind_of_node(seed: u64) -> World {
    let mut world = World::new(seed);
    world.anonymous = seed % 3 == 2;
    world.endpoints = vec![0, 1, 2];
    if seed % 4 < 2 {
        world.linear_retries = 0;
    }
    let settings = if seed.is_multiple_of(2) {
        fence::settings()
    } else {
        defaults()
    };
    world.with_node(settings, &[Writer, Heartbeat, Watch])
}

/// Each node meets the loss for half an hour.
fn loss_cuts_nothing(loss: f64, nodes: u64) {
    for seed in 0..nodes {
        let mut world = each_kind_of_node(seed);
        world.loss = loss;
        world.run(secs(1800));
        assert_eq!(
            (world.causes(), world.ever_rejected()),
            (vec![], vec![]),
            "seed {seed}"
        );
    }
}

#[test]
fn nothing_is_cut_in_6_node_hours_at_each_rate_of_loss() {
    for loss in [0.01, 0.05, 0.1, 0.2] {
        loss_cuts_nothing(loss, 12);
    }
}

#[test]
#[ignore = "takes minutes"]
fn nothing_is_cut_in_300_node_hours_at_20_percent_loss_or_in_60_at_each_lower_rate() {
    for (loss, nodes) in [(0.01, 120), (0.05, 120), (0.1, 120), (0.2, 600)] {
        loss_cuts_nothing(loss, nodes);
    }
}

/// The proxy has yet to learn that the path is lossy.
#[test]
fn nothing_is_cut_as_20_percent_loss_sets_in() {
    for seed in 0..1000 {
        let mut world = each_kind_of_node(seed);
        world.loss = 0.2;
        world.run(secs(30));
        assert_eq!(
            (world.causes(), world.ever_rejected()),
            (vec![], vec![]),
            "seed {seed}"
        );
    }
}

#[test]
fn at_20_percent_loss_a_master_that_fails_is_still_left() {
    for (fault, limit) in [
        (Fault::BlackHole, 10),
        (Fault::Frozen, 60),
        (Fault::NoEtcd, 90),
    ] {
        let mut times = Vec::new();
        for seed in 0..60 {
            let mut world = each_kind_of_node(seed);
            world.loss = 0.2;
            world.run(secs(60));
            let home = world.home();
            world.set(home, fault);
            times.push(world.within(secs(limit), |world| world.loads()[home] == 0));
            assert!(!world.causes().contains(&Cause::DeadFlow));
        }
        times.sort();
        println!(
            "{fault:?}: typically {:?}, and at worst {:?}",
            times[30], times[59]
        );
    }
}

#[test]
fn a_round_trip_that_varies_cuts_nothing_and_a_dead_master_is_left_in_ten_of_the_longest() {
    for (seed, jitter) in (0..60).zip([20, 100, 300, 600, 1000].into_iter().cycle()) {
        let mut world = each_kind_of_node(seed);
        world.jitter = ms(jitter);
        world.run(secs(600));
        assert_eq!(
            (world.causes(), world.ever_rejected()),
            (vec![], vec![]),
            "seed {seed}"
        );
        let home = world.home();
        world.set(home, Fault::BlackHole);
        world.within(secs(8) + ms(jitter * 10), |world| world.loads()[home] == 0);
    }
}
