//! `wait`.

use serde_json::{Value, json};

use crate::stand_in::{HEALTHY, Host, StandIn};

fn assert_waits(cluster: &StandIn, flags: &[&str], what: &str) {
    let words = [&["wait", "--timeout=4s", "--request-timeout=2s"], flags].concat();
    let phrases = [
        &format!("waiting: {what}")[..],
        "error: it is not safe to take a master down, after 4s",
    ];
    cluster.run(&words).expect(1, &phrases);
}

fn restarted(report: &mut Value, seconds_ago: u32) {
    report["backends"][1]["steady_since"] = (1000 - seconds_ago).into();
}

fn just_started(report: &mut Value) {
    report["started_at"] = 990.into();
    (0..3).for_each(|master| report["backends"][master]["steady_since"] = 991.into());
}

#[test]
fn it_returns_once_the_last_node_has_found_every_master_steady_for_long_enough() {
    let cluster = StandIn::start(3, &[Host::Proxy(|report| restarted(report, 64))]);
    assert_waits(
        &cluster,
        &[],
        "node-2 (192.0.2.2) has been steady for 64s of 65s",
    );
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| cluster.run(&["wait"]));
        std::thread::sleep(std::time::Duration::from_secs(1));
        cluster.state().hosts[3] = Host::Proxy(|report| restarted(report, 65));
        waiting.join().unwrap().expect(0, &["the next can go down"]);
    });
}

#[test]
fn it_says_which_master_or_node_it_is_waiting_for() {
    let cases = [
        (
            Host::Proxy(|report| {
                report["backends"][0]["usable"] = false.into();
                report["backends"][0]["verdict"] = "not ready".into();
            }),
            "node-1 (192.0.2.1) is not ready on node-4",
        ),
        (
            Host::Proxy(|report| report["missing"] = json!(["192.0.2.9:6443"])),
            "192.0.2.9 is missing on node-4",
        ),
        (
            Host::Proxy(|report| _ = report["backends"].as_array_mut().unwrap().pop()),
            "node-3 (192.0.2.3) is not known yet on node-4",
        ),
        (Host::Hangs, "node-4 cannot be asked: no answer in 2s"),
    ];
    std::thread::scope(|scope| {
        for (host, what) in cases {
            scope.spawn(move || assert_waits(&StandIn::start(3, &[host]), &[], what));
        }
    });
}

#[test]
fn it_waits_for_a_drain_to_end_and_for_a_master_that_no_node_remembers() {
    let cluster = StandIn::start(3, &[]);
    cluster.state().annotation = Some("192.0.2.1".into());
    assert_waits(
        &cluster,
        &["--masters=4"],
        "node-1 (192.0.2.1) is still drained",
    );
    cluster.state().annotation = None;
    let knows_two = Host::Proxy(|report| _ = report["backends"].as_array_mut().unwrap().pop());
    cluster.state().hosts.fill(knows_two);
    assert_waits(
        &cluster,
        &[],
        "the nodes know 2 masters, and there must be 3",
    );
    cluster.run(&["wait", "--masters=2"]).expect(0, &[]);
}

#[test]
fn a_new_node_or_a_dead_one_holds_nothing_up_but_some_node_must_have_watched() {
    let cluster = StandIn::start(
        3,
        &[
            Host::Proxy(just_started),
            Host::NotReady,
            Host::NoProxy,
            HEALTHY,
        ],
    );
    let phrases = ["node-5 (not Ready)", "node-6 (no proxy)"];
    cluster
        .run(&["wait", "--request-timeout=2s"])
        .expect(0, &phrases);
    cluster.state().hosts.fill(Host::Proxy(just_started));
    assert_waits(&cluster, &[], "node-1 (192.0.2.1) has been steady for 9s");
}
