//! `drain` and `undrain`.

use serde_json::{Value, json};

use crate::stand_in::{HEALTHY, Host, StandIn};

fn annotation(cluster: &StandIn) -> Option<String> {
    cluster.state().annotation.clone()
}

#[test]
fn by_name_or_address_and_each_can_be_repeated() {
    let cluster = StandIn::start(3, &[HEALTHY]);
    for name in ["node-2", "node/node-2", "192.0.2.2", "192.0.2.2:6443"] {
        let phrases = [
            "node-2 (192.0.2.2) is drained",
            "4 nodes still to finish, with 8 connections and 9 flows",
            "all clients have left",
        ];
        cluster.run(&["drain", name]).expect(0, &phrases);
        cluster
            .run(&["drain", name])
            .expect(0, &["is drained already"]);
        assert_eq!(annotation(&cluster).unwrap(), "192.0.2.2");
        cluster
            .run(&["undrain", name])
            .expect(0, &["is no longer drained"]);
        cluster
            .run(&["undrain", name])
            .expect(0, &["was not drained"]);
        assert_eq!(annotation(&cluster), None);
    }
}

#[test]
fn what_is_no_master_is_refused_and_the_masters_are_named() {
    let cluster = StandIn::start(3, &[HEALTHY]);
    for name in ["node-4", "192.0.2.9"] {
        cluster
            .run(&["drain", name])
            .expect(1, &["as a master", "are node-1 (192.0.2.1), node-2"]);
    }
    cluster
        .run(&["drain", "nod-1"])
        .expect(1, &["neither a node nor an IP address"]);
    cluster.state().hosts.fill(Host::NoPod);
    cluster
        .run(&["drain", "node-1"])
        .expect(1, &["no proxy has answered"]);
    assert_eq!(annotation(&cluster), None);
}

fn lose_the_third(report: &mut Value) {
    report["backends"].as_array_mut().unwrap().pop();
}

#[test]
fn it_is_refused_if_too_few_good_masters_would_be_left() {
    let refusal = "is not drained: 1 good master of 3 would be left, and it takes 2";
    let is_frozen = |report: &mut Value| report["backends"][2]["usable"] = false.into();
    let cases: [(fn(&mut Value), _, _); 4] = [
        (
            |_| {},
            Some("192.0.2.3"),
            "node-3 (192.0.2.3) would be drained",
        ),
        (
            lose_the_third,
            Some("192.0.2.3"),
            "node-3 (192.0.2.3) would be drained",
        ),
        (lose_the_third, None, "--min-masters"),
        (
            is_frozen,
            None,
            "only 0 of 3 nodes find node-3 (192.0.2.3) ready",
        ),
    ];
    for (change, drained, why) in cases {
        let cluster = StandIn::start(3, &[]);
        cluster.state().hosts.fill(Host::Proxy(change));
        cluster.state().annotation = drained.map(String::from);
        cluster.run(&["drain", "node-1"]).expect(1, &[refusal, why]);
        assert_eq!(annotation(&cluster).as_deref(), drained);
        cluster
            .run(&["drain", "node-1", "--min-masters=1", "--no-wait"])
            .expect(0, &[]);
    }
    StandIn::start(2, &[])
        .run(&["drain", "node-1", "--no-wait"])
        .expect(0, &[]);
    StandIn::start(1, &[])
        .run(&["drain", "node-1"])
        .expect(1, &["0 good masters of 1"]);
}

#[test]
fn a_master_that_has_died_can_be_drained_by_its_address() {
    let cluster = StandIn::start(2, &[]);
    let misses_one = Host::Proxy(|report| report["missing"] = json!(["192.0.2.9:6443"]));
    cluster.state().hosts.fill(misses_one);
    cluster
        .run(&["drain", "192.0.2.9"])
        .expect(0, &["all clients have left"]);
    assert_eq!(annotation(&cluster).unwrap(), "192.0.2.9");
}

#[test]
fn another_operators_drain_is_never_lost_and_counts_against_this_one() {
    let cluster = StandIn::start(5, &[]);
    cluster.state().rival = Some("192.0.2.2".into());
    cluster
        .run(&["drain", "node-1", "--no-wait"])
        .expect(0, &[]);
    assert_eq!(annotation(&cluster).unwrap(), "192.0.2.1,192.0.2.2");
    cluster.state().rival = Some("192.0.2.1,192.0.2.3".into());
    cluster.run(&["undrain", "node-1"]).expect(0, &[]);
    assert_eq!(annotation(&cluster).unwrap(), "192.0.2.3");

    let cluster = StandIn::start(3, &[]);
    cluster.state().rival = Some("192.0.2.2".into());
    cluster
        .run(&["drain", "node-1"])
        .expect(1, &["node-2 (192.0.2.2) would be drained"]);
    assert_eq!(annotation(&cluster).unwrap(), "192.0.2.2");
}

#[test]
fn a_value_that_cannot_be_read_is_overwritten_only_on_request() {
    let cluster = StandIn::start(3, &[]);
    cluster.state().annotation = Some("node-2".into());
    for command in ["drain", "undrain"] {
        cluster
            .run(&[command, "node-1"])
            .expect(1, &["\"node-2\" is not an IP address", "--all"]);
    }
    assert_eq!(annotation(&cluster).unwrap(), "node-2");
    cluster.run(&["undrain", "--all"]).expect(0, &[]);
    assert_eq!(annotation(&cluster), None);
}

#[test]
fn the_nodes_whose_clients_may_remain_are_named() {
    let cluster = StandIn::start(
        3,
        &[
            Host::NoProxy,
            Host::NoPod,
            Host::Proxy(|report| report["fence"] = Value::Null),
            Host::Proxy(|report| report["drains"] = json!({})),
            Host::Proxy(|report| report["backends"][0]["drained"] = false.into()),
            Host::Proxy(|report| report["backends"][0]["flows"] = 1.into()),
            Host::Proxy(|report| {
                report["behind_balancer"] = json!([{"address": "192.0.2.100:443"}])
            }),
            // Its flows cannot be counted, and its time is up.
            Host::Proxy(|report| report["backends"][0]["flows"] = Value::Null),
        ],
    );
    cluster.state().hosts[0] = Host::NoProxy;
    let phrases = [
        "node-4: no proxy runs there",
        "node-5: it cannot be asked",
        "node-6: it has no working fence",
        "node-7: its proxy, 9.9.9, does not watch for drains",
        "node-8: its proxy ignores the drain",
        "node-9: a client there keeps dialling that master",
        "node-10: it has clients behind the load balancer 192.0.2.100:443",
    ];
    let output = cluster.run(&["drain", "node-1"]).expect(3, &phrases);
    assert!(
        !output.contains("node-11") && !output.contains("node-1 and"),
        "{output}"
    );
}
