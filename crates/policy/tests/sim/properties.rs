//! Seeded random fault schedules. The simulated node checks each cut for its fault and its witness,
//! and each refusal for a backend that could have served.

use lifeline_policy::{FenceOrders, Hello, Prefer, Settings};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::master::{Fault, Gate, LosesLarge, Master};
use crate::node::Habit;
use crate::world::{KUBELET_NAME, World, defaults, ms, secs};

#[derive(Clone, Debug)]
enum Change {
    Master(usize, Fault),
    All(Fault),
    Gate(usize, Gate),
    Large(usize, Option<LosesLarge>),
    Link(bool),
    Loss(f64),
    Jitter(u64),
    StopsReading(usize, bool),
    GoAway(usize, f64),
    Dns(Vec<usize>),
    Stop(u64),
    NewClient,
}

fn changes() -> impl Strategy<Value = Change> {
    use Fault::*;
    let fault = select(
        &[
            None,
            None,
            None,
            BlackHole,
            Frozen,
            Killed,
            NoEtcd,
            Failing,
            ProbesHang,
            ShuttingDown,
            NoEtcdCached,
            Says(401),
            Says(429),
            QueueFull,
            Throttles,
            Terminating,
        ][..],
    );
    let gate = select(
        &[
            Gate::Open,
            Gate::Open,
            Gate::Refuses,
            Gate::Prohibits,
            Gate::AcceptStalls,
            Gate::HandshakeStalls,
            Gate::ClosesHandshake,
            Gate::BadCertificate,
            Gate::LacksName(KUBELET_NAME),
        ][..],
    );
    let large = select(
        &[
            Option::None,
            Some(LosesLarge::Upward),
            Some(LosesLarge::Downward),
        ][..],
    );
    prop_oneof![
        2 => (0..3usize, gate).prop_map(|(master, gate)| Change::Gate(master, gate)),
        1 => (0..3usize, large).prop_map(|(master, large)| Change::Large(master, large)),
        6 => (0..3usize, fault.clone()).prop_map(|(master, fault)| Change::Master(master, fault)),
        1 => fault.prop_map(Change::All),
        1 => prop::bool::weighted(0.3).prop_map(Change::Link),
        1 => select(&[0.0, 0.1, 0.2][..]).prop_map(Change::Loss),
        1 => select(&[0, 20, 100][..]).prop_map(Change::Jitter),
        1 => (0..3usize, any::<bool>()).prop_map(|(master, stops)| Change::StopsReading(master, stops)),
        1 => (0..3usize, select(&[0.0, 0.02][..])).prop_map(|(master, chance)| Change::GoAway(master, chance)),
        1 => prop::sample::subsequence(vec![0, 1, 2], 0..=3).prop_map(Change::Dns),
        1 => (0..10_000u64).prop_map(Change::Stop),
        2 => Just(Change::NewClient),
    ]
}

/// A fault, and the time that is promised for it with credentials and without.
const PROMISES: [(Fault, u64, u64); 5] = [
    (Fault::BlackHole, 1500, 2000),
    (Fault::Frozen, 3000, 4500),
    (Fault::NoEtcd, 8000, 8000),
    (Fault::NoEtcdCached, 8000, 8000),
    (Fault::Failing, 8000, 8000),
];

/// The masters that must have no client, once nothing has changed for a while.
fn to_be_left(world: &World, load_balancer: bool) -> Vec<usize> {
    let is_sound = |master: &Master| {
        master.fault == Fault::None && master.gate == Gate::Open && master.loses_large.is_none()
    };
    let known = world.known();
    if !known.iter().any(|&at| is_sound(&world.masters[at])) {
        return Vec::new();
    }
    let must_be_left = |&at: &usize| match world.masters[at].fault {
        Fault::BlackHole => true,
        Fault::Frozen => !load_balancer,
        // It takes a connection to ask it, and a new one may not get in.
        Fault::NoEtcd | Fault::NoEtcdCached | Fault::Failing | Fault::ShuttingDown => {
            !load_balancer && world.masters[at].gate == Gate::Open
        }
        _ => false,
    };
    known.into_iter().filter(must_be_left).collect()
}

fn hello(length: u16) -> Vec<u8> {
    let mut record = [&[0x16, 3, 1][..], &length.to_be_bytes(), &[1]].concat();
    record.resize(5 + usize::from(length), 0);
    record
}

proptest! {
    #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_time: 10_000, ..Config::default() })]

    #[test]
    fn only_a_master_with_a_fault_is_left_and_in_time_no_client_is_refused_needlessly_and_all_recover(
        seed: u64,
        [load_balancer, rebalance, prefer, anonymous, fence]: [bool; 5],
        schedule in prop::collection::vec((changes(), 0..12_000u64), 1..25),
        (last_fault, with_credentials, without) in select(&PROMISES[..]),
    ) {
        let settings = Settings {
            load_balancer: load_balancer.then_some(true),
            fence: if fence { lifeline_policy::Switch::On } else { Default::default() },
            discover_endpoints: fence,
            rebalance: rebalance.then_some(secs(20)),
            prefer: prefer.then_some(Prefer::Local),
            ..defaults()
        };
        let mut world = World::new(seed);
        world.local = Some(0);
        world.endpoints = vec![0, 1, 2];
        world.anonymous = anonymous;
        let mut world = world.with_node(settings, &[Habit::Writer, Habit::Heartbeat, Habit::Watch]);
        for (change, pause) in schedule {
            match change {
                Change::Master(master, fault) => world.set(master, fault),
                Change::All(fault) => world.set_all(fault),
                Change::Gate(master, gate) => world.set_gate(master, gate),
                Change::Large(master, large) => world.masters[master].loses_large = large,
                Change::Link(down) => world.set_link_down(down),
                Change::Loss(loss) => world.loss = loss,
                Change::Jitter(jitter) => world.jitter = ms(jitter),
                Change::StopsReading(master, stops) => world.masters[master].stops_reading = stops,
                Change::GoAway(master, chance) => world.masters[master].goaway_chance = chance,
                Change::Dns(masters) => world.publish(&masters),
                Change::Stop(length) => world.stopped_until = world.stopped_until.max(world.now + ms(length)),
                Change::NewClient => _ = world.add_client(0, Habit::Once),
            }
            world.run(ms(pause));
        }

        // The faults stay, on a sound network, for as long as two held-back evictions take.
        world.set_link_down(false);
        world.publish(&[0, 1, 2]);
        world.loss = 0.0;
        world.run(secs(120));
        for master in to_be_left(&world, load_balancer) {
            prop_assert_eq!(world.loads()[master], 0, "{:#?}", world.nodes[0].pool.backends());
        }

        world.set_all(Fault::None);
        for master in 0..3 {
            world.set_gate(master, Gate::Open);
            world.masters[master].loses_large = None;
            world.masters[master].stops_reading = false;
            world.masters[master].goaway_chance = 0.0;
        }
        world.jitter = ms(0);
        world.run(secs(200));
        let cuts = world.cuts.len();
        world.run(secs(60));
        prop_assert_eq!(world.cuts.len(), cuts);
        prop_assert_eq!(&world.nodes[0].fence, &FenceOrders::default());
        prop_assert!(world.now - world.nodes[0].clients[0].served.unwrap() < secs(1));
        prop_assert!(world.nodes[0].pool.backends().iter().all(|backend| backend.usable && !backend.recovering));

        // Nothing that it has been through has made it slower.
        if !load_balancer {
            let home = world.home();
            world.set(home, last_fault);
            world.within(ms(if anonymous { without } else { with_credentials }), |world| world.loads()[home] == 0);
        }
    }

    #[test]
    fn only_one_whole_client_hello_counts_as_one(length in 1..=16_384u16, cut: prop::sample::Index, other: u8) {
        let record = hello(length);
        prop_assert_eq!(Hello::of(&record), Hello::Whole);
        prop_assert_eq!(Hello::of(&record[..cut.index(record.len())]), Hello::Partial);
        prop_assert_eq!(Hello::of(&[&record[..], &[other]].concat()), Hello::Other);
        prop_assert_eq!(Hello::of(&[&[other], &record[1..]].concat()) == Hello::Whole, other == 0x16);
        prop_assert_eq!(Hello::of(&hello(length + 16_384)[..6]), Hello::Other);
    }
}
