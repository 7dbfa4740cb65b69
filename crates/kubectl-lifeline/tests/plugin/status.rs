//! `status`.

use std::time::Instant;

use serde_json::{Value, json};

use crate::stand_in::{HEALTHY, Host, StandIn};

const DEGRADED: Host = Host::Proxy(|report| {
    let finding = json!({"message": "master 192.0.2.2:6443 is frozen", "remedy": "look at it"});
    report["diagnosis"] = json!({"health": "degraded", "findings": [finding]});
    report["backends"][1]["verdict"] = "frozen".into();
    report["backends"][1]["usable"] = false.into();
});

#[test]
fn a_healthy_fleet_has_a_row_for_each_master_and_nothing_else() {
    let output = StandIn::start(3, &[HEALTHY])
        .run(&["status"])
        .expect(0, &[]);
    let expected = "\
healthy: 4 of 4 nodes are healthy, and 3 of 3 masters are ready

MASTER          NODE    READY  CONNS  FLOWS  OTHERWISE
192.0.2.1:6443  node-1  4/4    8      12
192.0.2.2:6443  node-2  4/4    8      12
192.0.2.3:6443  node-3  4/4    8      12
";
    assert_eq!(output, expected);
}

#[test]
fn each_node_that_needs_attention_is_named_with_its_reason_and_none_is_taken_on_trust() {
    let observes = Host::Proxy(|report| report["observe_only"] = true.into());
    let others = [
        DEGRADED,
        DEGRADED,
        Host::NoProxy,
        Host::NoPod,
        Host::Hangs,
        Host::Says("{}"),
        observes,
    ];
    let cluster = StandIn::start(3, &others);
    let phrases = [
        "degraded: 3 of 10 nodes are healthy",
        "192.0.2.2:6443 node-2 4/6 12 18 2 frozen",
        "degraded: node-4 and node-5 why: master 192.0.2.2:6443 is frozen help: look at it",
        "unprotected: node-6 why: no proxy runs there",
        "unknown: node-7 why: it runs no pod on the host's network",
        "unknown: node-8 why: no answer in 3s",
        "unknown: node-9 why: what is on its admin port gives no report",
        "unprotected: node-10 why: its proxy only observes",
        "node-1 healthy 9.9.9 on 6 192.0.2.1:6443",
        "node-8 unknown - - - -",
    ];
    cluster
        .run(&["status", "-o", "wide", "--request-timeout=3"])
        .expect(3, &phrases);
}

#[test]
fn a_node_with_no_master_is_4_and_a_fleet_with_no_proxy_is_5() {
    let down = Host::Proxy(|report| report["diagnosis"]["health"] = "down".into());
    let cluster = StandIn::start(3, &[down]);
    cluster.run(&["status"]).expect(4, &["down: 3 of 4 nodes"]);
    cluster.state().hosts.fill(Host::NoProxy);
    cluster
        .run(&["status"])
        .expect(5, &["unknown: no proxy has answered"]);
}

#[test]
fn the_json_has_the_fields_that_the_manual_names() {
    fn check(value: &Value, page: &str) {
        for (name, inner) in value.as_object().into_iter().flatten() {
            assert!(page.contains(&format!("`{name}`")), "{name}");
            inner
                .as_array()
                .into_iter()
                .flatten()
                .for_each(|item| check(item, page));
        }
    }
    let cluster = StandIn::start(3, &[DEGRADED]);
    cluster.state().annotation = Some("192.0.2.3".into());
    let output = cluster.run(&["status", "-o", "json"]).expect(3, &[]);
    let status: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(status["drained"], json!(["192.0.2.3"]));
    assert_eq!(status["masters"][2]["verdicts"], json!({"drained": 4}));
    assert_eq!(status["nodes"][3]["state"], "degraded");
    check(&status, include_str!("../../../../docs/plugin.md"));
}

#[test]
fn text_from_a_node_stays_text_and_its_numbers_break_nothing() {
    let rude = Host::Proxy(|report| {
        let text = "a\x1b[2J\u{9b}1m\u{202e}\nhealthy: b";
        let finding = json!({"message": text, "remedy": text});
        report["diagnosis"] = json!({"health": "degraded", "findings": [finding]});
        (report["version"], report["drains"]["problem"]) = (text.into(), text.into());
        report["drains"]["watching"] = false.into();
        report["backends"][0]["verdict"] = text.into();
        report["backends"][0]["usable"] = false.into();
        report["backends"][1]["connections"] = u32::MAX.into();
        report["backends"][1]["steady_since"] = f64::MAX.into();
        report["now"] = f64::MIN.into();
    });
    let cluster = StandIn::start(3, &[rude.clone(), rude]);
    let commands: [(&[&str], _); 4] = [
        (&["status", "-o", "wide"], 3),
        (&["status", "-o", "json"], 3),
        (&["wait", "--timeout=4s"], 1),
        (&["drain", "node-3"], 3),
    ];
    for (words, code) in commands {
        let output = cluster.run(words).expect(code, &["[2J"]);
        assert!(!output.contains(['\x1b', '\u{9b}', '\u{202e}']) && !output.contains("\nhealthy"));
    }
}

/// `--nocapture` shows the time.
#[test]
fn five_hundred_nodes_are_read_side_by_side_and_those_that_hang_hold_up_no_other() {
    let mut workers = vec![HEALTHY; 497];
    workers
        .iter_mut()
        .step_by(100)
        .for_each(|host| *host = Host::Hangs);
    for (workers, code, healthy) in [(vec![HEALTHY; 497], 0, 500), (workers, 3, 495)] {
        let (cluster, began) = (StandIn::start(3, &workers), Instant::now());
        let summary = format!("{healthy} of 500 nodes are healthy");
        cluster.run(&["status"]).expect(code, &[&summary]);
        println!("{summary}, in {:.1?}", began.elapsed());
        assert!((10..=100).contains(&cluster.state().most_open));
    }
}
