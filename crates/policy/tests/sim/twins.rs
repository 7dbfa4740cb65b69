//! Never worse than no proxy: each seeded schedule of faults runs twice, with the proxy and without.

use std::time::Duration;

use fastrand::Rng;

use crate::master::{Fault, Gate};
use crate::node::Habit;
use crate::pods::{Kind, LONG_LIVED, Pods, Tally};
use crate::world::{KUBELET_NAME, World, ms, secs};

#[derive(Clone, Copy, Debug)]
enum Step {
    Set(usize, Fault),
    SetAll(Fault),
    LacksKubeletName(usize, bool),
    LinkDown(bool),
    Loss(f64),
    /// A new master at a new address, in the place of this one in DNS.
    Replace(usize),
    Wait(Duration),
}

/// What each pod lived through, in the same order on both nodes.
struct Twins {
    fenced: Vec<(Kind, Tally)>,
    control: Vec<(Kind, Tally)>,
}

impl Twins {
    fn after(schedule: &[Step], seed: u64) -> Twins {
        let relayed: &[Habit] = [&[][..], &[Habit::Writer, Habit::Watch]][seed as usize % 2];
        let mut control = World::new(seed);
        control.endpoints = vec![0, 1, 2];
        Twins {
            fenced: play(World::fenced(seed, relayed), schedule),
            control: play(control, schedule),
        }
    }

    /// Over the pods of one kind: with the proxy, and without.
    fn both<T>(&self, kind: Kind, fold: impl Fn(Vec<Tally>) -> T) -> (T, T) {
        let of_kind = |pods: &[(Kind, Tally)]| {
            let chosen = pods.iter().filter(|(each, _)| *each == kind);
            fold(chosen.map(|(_, tally)| *tally).collect())
        };
        (of_kind(&self.fenced), of_kind(&self.control))
    }

    fn longest_wait(&self, kind: Kind) -> (Duration, Duration) {
        self.both(kind, |all| {
            let waits = all.iter().map(|tally| tally.longest_wait);
            waits.max().unwrap_or_default()
        })
    }

    fn count(&self, kind: Kind, each: impl Fn(&Tally) -> u32) -> (u32, u32) {
        self.both(kind, |all| all.iter().map(&each).sum())
    }
}

fn play(mut world: World, schedule: &[Step]) -> Vec<(Kind, Tally)> {
    let mut pods = Pods::start(&world);
    pods.run(&mut world, secs(1));
    for &step in schedule {
        match step {
            Step::Set(master, fault) => world.set(master, fault),
            Step::SetAll(fault) => world.set_all(fault),
            Step::LacksKubeletName(master, true) => {
                world.set_gate(master, Gate::LacksName(KUBELET_NAME));
            }
            Step::LacksKubeletName(master, false) => world.set_gate(master, Gate::Open),
            Step::LinkDown(is_down) => world.set_link_down(is_down),
            Step::Loss(loss) => world.loss = loss,
            Step::Replace(old) => {
                let new = world.add_master();
                for listed in world.zone.values_mut() {
                    listed.retain(|&master| master != old);
                    listed.push(new);
                }
            }
            Step::Wait(span) => pods.run(&mut world, span),
        }
    }
    pods.run(&mut world, secs(10));
    pods.all.iter().map(|pod| (pod.kind, pod.tally)).collect()
}

fn wait(rng: &mut Rng, least: u64, most: u64) -> Step {
    Step::Wait(ms(rng.u64(least..=most)))
}

/// One trouble that passes within 3 s, or that is the node's alone.
fn harmless_trouble(rng: &mut Rng) -> Vec<Step> {
    let master = rng.usize(..3);
    // The longest is the likeliest to be mistaken.
    let brief = if rng.bool() {
        Step::Wait(secs(3))
    } else {
        wait(rng, 200, 3000)
    };
    let long = wait(rng, 5000, 40_000);
    let on_one = |fault, wait| {
        vec![
            Step::Set(master, fault),
            wait,
            Step::Set(master, Fault::None),
        ]
    };
    match rng.u8(..12) {
        0..3 => on_one(Fault::BlackHole, brief),
        3..5 => on_one(Fault::Frozen, brief),
        5 => on_one([Fault::NoEtcd, Fault::NoEtcdCached][rng.usize(..2)], brief),
        6 => on_one(Fault::SlowEtcd(ms(rng.u64(2..=6) * 500)), long),
        7 => vec![
            Step::SetAll(Fault::NoEtcd),
            brief,
            Step::SetAll(Fault::None),
        ],
        8 => vec![
            Step::LinkDown(true),
            wait(rng, 200, 20_000),
            Step::LinkDown(false),
        ],
        9 => vec![Step::Loss([0.0, 0.1, 0.2][rng.usize(..3)])],
        10 => {
            let name = |is_lacking| Step::LacksKubeletName(master, is_lacking);
            vec![name(true), long, name(false)]
        }
        _ => {
            let faults = [
                Fault::Says(401),
                Fault::Says(403),
                Fault::QueueFull,
                Fault::Throttles,
            ];
            on_one(faults[rng.usize(..4)], long)
        }
    }
}

fn no_pod_fares_worse(seeds: impl Iterator<Item = u64>) {
    let (mut waited, mut waited_without) = (Duration::ZERO, Duration::ZERO);
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let mut schedule = Vec::new();
        for _ in 0..4 {
            let trouble = harmless_trouble(&mut rng);
            for _ in 0..rng.u8(1..=3) {
                schedule.extend(&trouble);
                schedule.push(wait(&mut rng, 1000, 6000));
            }
        }
        let twins = Twins::after(&schedule, seed);
        for (fenced, control) in twins.fenced.iter().zip(&twins.control) {
            assert_eq!(fenced.1.broken_by_fence, 0, "seed {seed}: {schedule:?}");
            if fenced.0 != Kind::Visitor {
                assert_eq!(fenced, control, "seed {seed}: {schedule:?}");
            }
        }
        let (failed, failed_without) = twins.count(Kind::Visitor, |tally| tally.broken);
        assert!(failed <= failed_without, "seed {seed}: {schedule:?}");
        let sum = |all: Vec<Tally>| all.iter().map(|tally| tally.longest_wait).sum::<Duration>();
        let (with, without) = twins.both(Kind::Visitor, sum);
        waited += with;
        waited_without += without;
    }
    // Any one new connection may have better luck with kube-proxy's choice than with the detour.
    println!("new connections waited {waited:.0?} in all, and {waited_without:.0?} with no proxy");
    assert!(waited < waited_without);
}

#[test]
fn where_trouble_passes_within_3_s_or_is_the_nodes_alone_no_pod_fares_worse() {
    // A slow etcd soon after a 401, and three brief faults that follow a lost answer.
    let rare = [1215, 1278, 1663, 1732];
    // SYNs that wait out the loss of the node's link, and then meet a master's brief silences.
    let waiting_syns = [1310, 1541, 2259];
    no_pod_fares_worse((0..120).chain(rare).chain(waiting_syns));
}

/// One fault that stays for a minute, or a restart.
fn lasting_trouble(rng: &mut Rng) -> Vec<Step> {
    use Fault::{BlackHole, Failing, Frozen, Killed, NoEtcd, NoEtcdCached, ShuttingDown};
    let master = rng.usize(..3);
    let mut steps = match rng.usize(..7) {
        which @ 0..5 => {
            let fault = [BlackHole, Frozen, NoEtcd, NoEtcdCached, Killed][which];
            vec![Step::Set(master, fault), wait(rng, 50_000, 70_000)]
        }
        _ => vec![
            Step::Set(master, [ShuttingDown, Fault::Terminating][rng.usize(..2)]),
            wait(rng, 100, 15_000),
            Step::Set(master, Killed),
            wait(rng, 1000, 80_000),
            // As it starts.
            Step::Set(master, Failing),
            wait(rng, 100, 4000),
        ],
    };
    steps.push(Step::Set(master, Fault::None));
    steps
}

fn no_pod_is_stuck_for_longer(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let mut schedule = Vec::new();
        for _ in 0..2 {
            schedule.extend(lasting_trouble(&mut rng));
            schedule.push(wait(&mut rng, 1000, 40_000));
        }
        let twins = Twins::after(&schedule, seed);
        // A pod that has moved meets other faults than its twin, so the worst of each kind counts.
        for kind in LONG_LIVED {
            let (with, without) = twins.longest_wait(kind);
            // Whether a redial meets a master that refuses is luck, and costs a leader 2 s.
            let luck = if without < secs(10) { secs(2) } else { secs(0) };
            assert!(
                with <= without + luck,
                "seed {seed}: {kind:?}, {with:?} against {without:?}: {schedule:?}"
            );
        }
        let (lost, lost_without) = twins.count(Kind::Leader, |tally| tally.has_lost_lease.into());
        assert!(
            lost <= lost_without || lost_without > 0,
            "seed {seed}: {schedule:?}"
        );
        let (failed, failed_without) = twins.count(Kind::Visitor, |tally| tally.broken);
        assert!(
            failed <= failed_without,
            "seed {seed}: {failed} {failed_without} {schedule:?}"
        );
    }
}

#[test]
fn where_trouble_stays_no_pod_is_stuck_for_longer() {
    no_pod_is_stuck_for_longer(0..80);
}

#[test]
#[ignore = "takes minutes"]
fn both_hold_for_thousands_of_schedules() {
    no_pod_fares_worse(1000..3000);
    no_pod_is_stuck_for_longer(1000..2000);
}

#[test]
fn a_leader_keeps_the_lease_that_it_loses_with_no_proxy() {
    for (fault, seed) in [Fault::BlackHole, Fault::Frozen]
        .into_iter()
        .cycle()
        .zip(0..20)
    {
        let phase = Step::Wait(ms(seed * 100));
        let schedule = [
            phase,
            Step::Set(seed as usize % 3, fault),
            Step::Wait(secs(20)),
        ];
        let twins = Twins::after(&schedule, seed);
        let lost = twins.count(Kind::Leader, |tally| tally.has_lost_lease.into());
        assert_eq!(lost, (0, 1));
        for kind in [Kind::Watch, Kind::Writer, Kind::Exec, Kind::Visitor] {
            assert!(twins.longest_wait(kind).0 <= ms(4500), "{kind:?}");
        }
    }
}

#[test]
fn no_new_connection_fails_in_a_planned_roll_however_quick_or_slow() {
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let mut schedule = Vec::new();
        for master in 0..3 {
            schedule.extend([
                Step::Set(master, Fault::Terminating),
                wait(&mut rng, 1000, 3000),
                Step::Set(master, Fault::Killed),
                wait(&mut rng, 1000, 90_000),
            ]);
            schedule.push(if rng.bool() {
                Step::Set(master, Fault::None)
            } else {
                Step::Replace(master)
            });
            schedule.push(wait(&mut rng, 500, 20_000));
        }
        let twins = Twins::after(&schedule, seed);
        let failed = twins.count(Kind::Visitor, |tally| tally.broken);
        assert_eq!(failed, (0, 0), "seed {seed}: {schedule:?}");
    }
}
