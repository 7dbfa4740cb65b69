//! Faults that hit only new connections, only large packets, or only this node's identity.

use lifeline_policy::{Cause, Probe, Verdict};

use crate::master::{Fault, Gate, LosesLarge};
use crate::node::Habit::{Once, Rude, Watch, Writer};
use crate::world::{FIRST_V6, KUBELET_NAME, World, address, defaults, ms, secs};

type Trouble = fn(&mut World, usize);

/// Each way of failing new connections, with its verdict and the words for it.
const CLOSED_GATES: [(Trouble, Verdict, &str); 8] = [
    (
        |world, master| world.masters[master].drops_syns = 1.0,
        Verdict::NotAccepting,
        "SYNs",
    ),
    (
        |world, master| world.set_gate(master, Gate::Prohibits),
        Verdict::NotAccepting,
        "SYNs",
    ),
    (
        |world, master| world.set_gate(master, Gate::Refuses),
        Verdict::NotAccepting,
        "refused",
    ),
    (
        |world, master| world.set_gate(master, Gate::AcceptStalls),
        Verdict::NotAccepting,
        "hang",
    ),
    (
        |world, master| world.set_gate(master, Gate::HandshakeStalls),
        Verdict::NotAccepting,
        "hang",
    ),
    (
        |world, master| world.set_gate(master, Gate::ClosesHandshake),
        Verdict::NotAccepting,
        "cut short",
    ),
    (
        |world, master| world.set_gate(master, Gate::BadCertificate),
        Verdict::Foreign,
        "expired",
    ),
    (
        |world, master| world.set_gate(master, Gate::LacksName(KUBELET_NAME)),
        Verdict::Foreign,
        KUBELET_NAME,
    ),
];

#[test]
fn after_3_s_no_new_connection_goes_to_a_master_that_fails_them_and_the_old_ones_stay() {
    for (trouble, verdict, words) in CLOSED_GATES {
        for (seed, habit) in (0..12).zip([Writer, Watch].into_iter().cycle()) {
            let settled = if seed % 3 == 0 {
                World::settled_anonymously
            } else {
                World::settled
            };
            let mut world = settled(seed, &[habit]);
            let (home, start) = (world.home(), world.now);
            trouble(&mut world, home);
            assert!(world.slowest_new_connection(secs(20)) <= secs(3), "{words}");
            world.run(secs(200));
            assert!(
                world.masters[home].last_dialled <= start + secs(3),
                "{words}"
            );
            assert_eq!(
                (world.verdict(home), world.causes(), world.home()),
                (Some(verdict), vec![], home),
                "{words}"
            );
            assert!(
                world.evidence(home).contains(words),
                "{}",
                world.evidence(home)
            );

            world.set_gate(home, Gate::Open);
            world.masters[home].drops_syns = 0.0;
            world.within(secs(21), |world| {
                world.nodes[0].routes.home() == Some(address(home))
            });
        }
    }
}

#[test]
fn with_only_an_idle_watch_the_fault_is_still_found_and_the_watch_stays() {
    // An EOF probe finds the first four. The rest wait for the renewal of the kept connection.
    let limits: [u64; CLOSED_GATES.len()] = [14, 14, 11, 14, 93, 91, 91, 91];
    for ((trouble, verdict, words), limit) in CLOSED_GATES.into_iter().zip(limits) {
        for seed in 0..10 {
            let mut world = World::settled(seed, &[Watch]);
            let home = world.home();
            trouble(&mut world, home);
            world.within(secs(limit), |world| world.verdict(home) == Some(verdict));
            world.run(secs(300));
            assert_eq!(
                (world.verdict(home), world.causes()),
                (Some(verdict), vec![]),
                "{words}"
            );
        }
    }
}

#[test]
fn a_client_that_has_just_failed_is_not_sent_straight_back() {
    let mut world = World::settled(1, &[Watch]);
    world.set_gate(world.home(), Gate::BadCertificate);
    let client = world.add_client(0, Once);
    world.within(ms(20), |world| {
        world.nodes[0].clients[client].served.is_some()
    });
    assert_eq!(world.failed_handshakes, 1);
}

#[test]
fn new_credentials_do_not_cost_the_last_connection_to_a_master_that_accepts_none() {
    let mut world = World::settled(1, &[Watch]);
    let home = world.home();
    world.set_gate(home, Gate::AcceptStalls);
    world.tell(
        0,
        lifeline_policy::Event::CredentialsChanged(Default::default()),
    );
    world.run(secs(120));
    assert_eq!(
        (world.verdict(home), world.causes()),
        (Some(Verdict::NotAccepting), vec![])
    );
}

#[test]
fn a_rude_client_gets_no_master_blamed_and_costs_each_master_a_handshake_a_second_at_most() {
    let mut world = World::settled(1, &[Writer]);
    world.add_client(0, Rude);
    world.probes_sent = Some(Vec::new());
    for _ in 0..600 {
        world.run(ms(100));
        assert!((0..3).all(|master| world.verdict(master) == Some(Verdict::Ready)));
    }
    let handshakes = world.count_probes(&Probe::Handshake);
    assert!(handshakes <= 3 * 60, "{handshakes}");
    assert_eq!(world.causes(), []);
}

#[test]
fn a_certificate_that_lacks_the_kubelets_name_is_foreign_only_if_another_has_it() {
    for (lacking, avoided) in [(1, 1), (2, 2), (3, 0)] {
        let mut world = World::new(1);
        for master in 0..lacking {
            world.set_gate(master, Gate::LacksName(KUBELET_NAME));
        }
        let world = world.with_node(defaults(), &[]);
        let foreign = (0..3).filter(|&master| world.verdict(master) == Some(Verdict::Foreign));
        assert_eq!(foreign.count(), avoided);
    }
}

#[test]
fn clients_are_moved_off_a_path_that_loses_large_packets_in_12_s() {
    for direction in [LosesLarge::Upward, LosesLarge::Downward] {
        for (seed, habit) in (0..40).zip([Writer, Watch].into_iter().cycle()) {
            let mut world = World::settled(seed, &[habit]);
            let home = world.home();
            world.masters[home].loses_large = Some(direction);
            world.within(secs(12), |world| world.all_off(home));
            for _ in 0..60 {
                assert_eq!(world.verdict(home), Some(Verdict::MtuBlackhole));
                world.run(secs(1));
            }
            assert_eq!(world.causes(), [Cause::MtuBlackhole]);
            world.masters[home].loses_large = None;
            world.within(secs(60), |world| {
                world.verdict(home) == Some(Verdict::Ready)
            });
        }
    }
}

#[test]
fn when_every_path_loses_large_packets_nothing_is_cut() {
    for direction in [LosesLarge::Upward, LosesLarge::Downward] {
        let mut world = World::settled(1, &[Writer, Watch]);
        world
            .masters
            .iter_mut()
            .for_each(|master| master.loses_large = Some(direction));
        world.run(secs(120));
        assert_eq!(world.causes(), []);
        assert!((0..3).all(|master| world.verdict(master) == Some(Verdict::MtuBlackhole)));
    }
}

#[test]
fn clients_are_moved_off_a_master_that_alone_refuses_the_node_in_15_s() {
    for (seed, status) in (0..40).zip([401, 403].into_iter().cycle()) {
        let mut world = World::settled(seed, &[Writer, Watch]);
        let home = world.home();
        world.set(home, Fault::Says(status));
        world.within(secs(15), |world| world.all_off(home));
        world.run(secs(60));
        assert_eq!(
            (world.verdict(home), world.causes()),
            (Some(Verdict::RejectsNode), vec![Cause::RejectsNode; 2])
        );
    }
}

#[test]
fn credentials_that_expire_blame_no_master() {
    for seed in 0..40 {
        let mut world = World::settled(seed, &[Writer]);
        world.set_all(Fault::Says(401));
        for _ in 0..300 {
            world.run(ms(100));
            assert!(
                world.nodes[0]
                    .pool
                    .backends()
                    .iter()
                    .all(|backend| backend.usable)
            );
        }
    }
}

#[test]
fn anonymous_access_that_is_off_on_one_master_blames_nobody() {
    let mut world = World::settled_anonymously(1, &[Writer]);
    world.set(world.home(), Fault::Says(401));
    world.run(secs(60));
    assert_eq!(
        (world.verdict(world.home()), world.causes()),
        (Some(Verdict::Unknown), vec![])
    );
}

#[test]
fn an_odd_status_from_one_master_turns_new_connections_away_and_cuts_nothing() {
    for status in [302, 404, 429] {
        let mut world = World::settled(1, &[Writer]);
        let home = world.home();
        world.set(home, Fault::Says(status));
        world.within(secs(6), |world| {
            world.verdict(home) == Some(Verdict::OddAnswer)
        });
        world.run(secs(60));
        assert_ne!(world.nodes[0].routes.home(), Some(address(home)));
        assert_eq!(world.causes(), []);
    }
}

#[test]
fn addresses_of_a_family_that_the_node_lacks_blame_no_master() {
    let mut world = World::new(1);
    (3..FIRST_V6 + 2).for_each(|_| _ = world.add_master());
    for master in [FIRST_V6, FIRST_V6 + 1] {
        world.set_gate(master, Gate::NoRoute);
    }
    world.publish(&[0, 1, FIRST_V6, FIRST_V6 + 1]);
    let mut world = world.with_node(defaults(), &[Writer]);
    assert!(world.slowest_new_connection(secs(30)) < ms(10));
    assert_eq!(
        [FIRST_V6, FIRST_V6 + 1].map(|master| world.verdict(master)),
        [Some(Verdict::Unroutable); 2]
    );
}
