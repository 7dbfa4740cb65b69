//! Seeded random fault schedules. The simulated node checks each cut for its witness, and each refusal for a backend
//! that could have served.

use lifeline_policy::{Handshakes, Hello, Prefer, Settings, Time};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::node::Habit;
use crate::world::{Fault, World, defaults, ms, secs};

#[derive(Clone, Debug)]
enum Change {
    Master(usize, Fault),
    All(Fault),
    Link(bool),
    Loss(f64),
    Dns(Vec<usize>),
    Stop(u64),
    NewClient,
}

fn changes() -> impl Strategy<Value = Change> {
    use Fault::*;
    let fault = select(
        &[None, None, None, BlackHole, Frozen, Killed, NoEtcd, Failing, ProbesHang, ShuttingDown, Denying, Foreign][..],
    );
    prop_oneof![
        6 => (0..3usize, fault.clone()).prop_map(|(master, fault)| Change::Master(master, fault)),
        1 => fault.prop_map(Change::All),
        1 => prop::bool::weighted(0.3).prop_map(Change::Link),
        1 => select(&[0.0, 0.1][..]).prop_map(Change::Loss),
        1 => prop::sample::subsequence(vec![0, 1, 2], 0..=3).prop_map(Change::Dns),
        1 => (0..10_000u64).prop_map(Change::Stop),
        2 => Just(Change::NewClient),
    ]
}

fn hello(length: u16) -> Vec<u8> {
    let mut record = [&[0x16, 3, 1][..], &length.to_be_bytes(), &[1]].concat();
    record.resize(5 + usize::from(length), 0);
    record
}

proptest! {
    #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_cut_lacks_a_witness_no_client_is_refused_needlessly_and_all_recover(
        seed: u64,
        [load_balancer, rebalance, prefer]: [bool; 3],
        schedule in prop::collection::vec((changes(), 0..12_000u64), 1..25),
    ) {
        let settings = Settings {
            load_balancer,
            rebalance: rebalance.then_some(secs(20)),
            prefer: prefer.then_some(Prefer::Local),
            ..defaults()
        };
        let mut world = World::new(seed);
        world.local = Some(0);
        let mut world = world.with_node(settings, &[Habit::Writer, Habit::Heartbeat, Habit::Watch]);
        for (change, pause) in schedule {
            match change {
                Change::Master(master, fault) => world.set(master, fault),
                Change::All(fault) => world.set_all(fault),
                Change::Link(down) => world.set_link_down(down),
                Change::Loss(loss) => world.loss = loss,
                Change::Dns(masters) => world.publish(&masters),
                Change::Stop(length) => world.stopped_until = world.stopped_until.max(world.now + ms(length)),
                Change::NewClient => _ = world.add_client(0, Habit::Once),
            }
            world.run(ms(pause));
        }

        world.set_all(Fault::None);
        world.set_link_down(false);
        world.publish(&[0, 1, 2]);
        world.loss = 0.0;
        world.run(secs(200));
        let cuts = world.cuts.len();
        world.run(secs(60));
        prop_assert_eq!(world.cuts.len(), cuts);
        prop_assert!(world.now - world.nodes[0].clients[0].served.unwrap() < secs(1));
        prop_assert!(world.nodes[0].pool.backends().iter().all(|backend| backend.usable && !backend.recovering));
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

#[test]
fn a_burst_of_abandoned_handshakes_is_reported_once() {
    let mut handshakes = Handshakes::default();
    let mut reports =
        |sent, from: u64| (from..from + 100).filter(|&at| handshakes.client_closed(sent, Time(secs(at)))).count();
    assert_eq!([reports(600, 100), reports(30, 200), reports(30, 300), reports(30, 1000)], [0, 1, 0, 1]);
}
