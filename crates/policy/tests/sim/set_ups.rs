//! What stands between a node and its masters, as the proxy works it out with no setting.

use lifeline_policy::{BackendKind, Cause, FenceOrders, Settings, Switch, Verdict};

use crate::master::{Fault, Gate};
use crate::node::Habit::{self, Watch, Writer};
use crate::world::{SERVICE, World, address, defaults, ms, secs};

/// As `install` leaves them.
fn installed() -> Settings {
    Settings {
        fence: Switch::Auto,
        discover_endpoints: true,
        ..defaults()
    }
}

impl World {
    /// Three masters that the cluster lists. The name has those of `named`.
    fn listing(seed: u64, named: &[usize]) -> World {
        let mut world = World::new(seed);
        world.endpoints = vec![0, 1, 2];
        world.publish(named);
        world
    }

    /// Number 3 is a load balancer, which the name leads to.
    fn behind_a_balancer(seed: u64) -> World {
        let mut world = World::listing(seed, &[3]);
        world.add_master();
        world
    }

    fn with_install(self, habits: &[Habit]) -> World {
        self.with_node(installed(), habits)
    }

    /// The upstreams are these addresses, as those of an nginx were.
    fn address_list(&mut self, masters: &[usize]) -> Settings {
        let upstreams = masters.iter().map(|&each| address(each).to_string());
        self.zone.extend(
            upstreams
                .clone()
                .zip(masters.iter().map(|&each| vec![each])),
        );
        Settings {
            upstreams: upstreams.collect(),
            ..installed()
        }
    }

    fn kind(&self, master: usize) -> Option<BackendKind> {
        let mut backends = self.nodes[0].pool.backends().into_iter();
        Some(backends.find(|each| each.address == address(master))?.kind)
    }

    /// Those that `status` would report.
    fn blamed(&self) -> Vec<usize> {
        let missing = self.nodes[0].pool.missing();
        let is_bad = |verdict: Verdict| verdict.is_bad();
        let is_blamed = |&master: &usize| {
            missing.contains(&address(master)) || self.verdict(master).is_some_and(is_bad)
        };
        (0..self.masters.len()).filter(is_blamed).collect()
    }

    /// It stops answering, and its lease runs out.
    fn power_off(&mut self, master: usize) {
        self.set(master, Fault::BlackHole);
        self.run(secs(25));
        self.endpoints.retain(|&other| other != master);
        self.run(secs(120));
    }

    fn join(&mut self) -> usize {
        let new = self.add_master();
        self.endpoints.push(new);
        self.run(secs(40));
        new
    }
}

#[test]
fn behind_a_balancer_clients_go_to_the_masters_and_leave_one_that_freezes_in_3_s() {
    for seed in 0..20 {
        let mut world = World::behind_a_balancer(seed).with_install(&[Writer, Watch]);
        assert_eq!(world.kind(3), Some(BackendKind::Balancer));
        let home = world.home();
        assert_eq!(world.kind(home), Some(BackendKind::Master));
        world.set(home, Fault::Frozen);
        world.within(secs(3), |world| world.all_off(home));
        assert_eq!(world.loads()[3], 0);
    }
}

#[test]
fn masters_that_only_the_balancer_reaches_get_no_blame_and_its_clients_once_they_can_be_reached() {
    for refuses in [false, true] {
        let mut world = World::behind_a_balancer(1);
        let wall = |world: &mut World, is_up: bool| {
            for master in 0..3 {
                match (is_up, refuses) {
                    (true, true) => world.set_gate(master, Gate::Refuses),
                    (true, false) => world.set(master, Fault::BlackHole),
                    (false, _) => {
                        world.set_gate(master, Gate::Open);
                        world.set(master, Fault::None);
                    }
                }
            }
        };
        wall(&mut world, true);
        let mut world = world.with_install(&[Watch]);
        for _ in 0..300 {
            world.run(secs(1));
            assert_eq!((world.home(), world.blamed()), (3, vec![]));
        }
        assert_eq!(world.verdict(0), Some(Verdict::Unroutable));
        assert_eq!(world.nodes[0].fence, FenceOrders::default());

        wall(&mut world, false);
        world.within(secs(70), |world| world.all_off(3));
        assert_eq!(world.causes(), [Cause::Preferred]);
    }
}

#[test]
fn a_firewall_that_closes_later_sends_clients_back_to_the_balancer_and_blames_no_master() {
    let mut world = World::behind_a_balancer(1).with_install(&[Writer]);
    (0..3).for_each(|master| world.set(master, Fault::BlackHole));
    world.within(secs(4), |world| world.loads()[3] == 1);
    world.within(secs(15), |world| world.blamed().is_empty());
}

#[test]
fn a_name_that_comes_to_lead_to_a_balancer_is_seen_to() {
    let mut world = World::listing(1, &[0, 1, 2]).with_install(&[Watch]);
    let balancer = world.add_master();
    world.publish(&[balancer]);
    world.run(secs(180));
    assert_eq!(world.kind(balancer), Some(BackendKind::Balancer));
    let home = world.home();
    assert_eq!(world.kind(home), Some(BackendKind::Master));
    world.set(home, Fault::Frozen);
    world.within(secs(3), |world| world.all_off(home));
}

#[test]
fn a_single_master_is_no_balancer_even_while_the_cluster_does_not_list_it() {
    let mut world = World::listing(1, &[0]).with_install(&[Watch]);
    world.power_off(0);
    world.set(0, Fault::None);
    world.run(secs(60));
    assert_eq!(world.kind(0), Some(BackendKind::Master));
}

#[test]
fn a_fence_that_nobody_asked_for_rejects_only_what_the_cluster_lists() {
    for (fence, rejected) in [(Switch::Auto, vec![]), (Switch::On, vec![0])] {
        let settings = Settings {
            fence,
            ..installed()
        };
        let mut world = World::new(1).with_node(settings, &[]);
        world.set(0, Fault::BlackHole);
        world.run(secs(30));
        assert_eq!(world.rejected(), rejected);
    }
}

#[test]
fn a_master_that_leaves_its_name_is_drained_in_70_s_keeps_its_pods_and_may_then_go() {
    for seed in 0..20 {
        let mut world = World::listing(seed, &[0, 1, 2]).with_install(&[Writer, Watch]);
        let home = world.home();
        world.publish(&Vec::from_iter((0..3).filter(|&other| other != home)));
        world.within(secs(70), |world| world.all_off(home));
        world.upgrade(installed());
        world.run(secs(300));
        assert_eq!(world.verdict(home), Some(Verdict::Retired));
        assert!(world.all_off(home) && world.fence_orders.is_empty());

        world.set(home, Fault::BlackHole);
        world.within(ms(4400), |world| world.rejected() == [home]);
        world.power_off(home);
        assert_eq!(world.blamed(), []);
    }
}

#[test]
fn a_dead_master_is_missed_until_it_is_back_or_replaced_whatever_dns_lists() {
    for (named, is_replaced) in [(&[1, 2][..], true), (&[1, 2], false), (&[0, 1, 2], true)] {
        let mut world = World::listing(1, named).with_install(&[Watch]);
        world.set(0, Fault::BlackHole);
        world.within(secs(2), |world| world.blamed() == [0]);
        // As DNS with health checks would.
        world.publish(&[1, 2]);
        world.endpoints = vec![1, 2];
        for second in 0..7200 {
            world.run(secs(1));
            assert_eq!(world.blamed(), [0], "after {second} s");
        }
        world.upgrade(installed());
        world.run(secs(60));
        assert_eq!(world.blamed(), [0]);
        if is_replaced {
            world.join();
        } else {
            world.set(0, Fault::None);
            world.endpoints.push(0);
            world.run(secs(40));
        }
        assert_eq!(world.blamed(), []);
    }
}

#[test]
fn a_roll_that_adds_each_master_first_leaves_none_missing_and_no_credit() {
    let mut world = World::behind_a_balancer(1).with_install(&[Watch]);
    for old in 0..3 {
        world.join();
        world.power_off(old);
        assert_eq!(world.blamed(), []);
    }
    world.power_off(4);
    assert_eq!(world.blamed(), [4]);
}

#[test]
fn a_cluster_that_has_just_grown_misses_a_master_all_the_same() {
    let mut world = World::listing(1, &[0]);
    world.endpoints = vec![0];
    let mut world = world.with_install(&[Watch]);
    let second = world.join();
    world.join();
    world.power_off(second);
    world.run(secs(3600));
    assert_eq!(world.blamed(), [second]);
}

#[test]
fn a_list_of_addresses_learns_of_a_new_master_and_lets_the_old_one_go_also_after_a_restart() {
    let mut world = World::listing(1, &[]);
    let settings = world.address_list(&[0, 1, 2]);
    let mut world = world.with_node(settings.clone(), &[Watch]);
    let restart = |world: &mut World| {
        let mut fresh = World::listing(1, &[]);
        fresh.add_master();
        fresh.set(0, Fault::BlackHole);
        (fresh.zone, fresh.endpoints) = (world.zone.clone(), world.endpoints.clone());
        fresh.with_node(settings.clone(), &[Watch]).blamed()
    };
    world.power_off(0);
    assert_eq!((world.blamed(), restart(&mut world)), (vec![0], vec![0]));
    let new = world.join();
    assert_eq!(world.verdict(new), Some(Verdict::Ready));
    assert_eq!((world.blamed(), restart(&mut world)), (vec![], vec![]));
    world.power_off(1);
    assert_eq!(world.blamed(), [1]);
}

#[test]
fn a_pod_with_no_upstream_asks_the_service_once_and_again_only_when_it_has_lost_every_master() {
    let mut world = World::listing(1, &[]);
    world.set(0, Fault::BlackHole);
    let settings = Settings {
        upstreams: Vec::new(),
        service: Some(SERVICE),
        ..installed()
    };
    let mut world = world.with_node(settings, &[Watch]);
    world.set_all(Fault::Failing);
    world.run(secs(300));
    assert_eq!((world.known(), world.asked_the_service), (vec![0, 1, 2], 1));

    world.set_all(Fault::BlackHole);
    let new = world.add_master();
    world.endpoints = vec![new];
    world.within(secs(20), |world| world.loads()[new] == 1);
}
