//! Each verdict, and what it does to connections old and new.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use lifeline_testkit::{
    Apiserver, Ca, Client, LONGEST_WAIT, Mode, black_hole, isolated, sleep, wait_until,
};
use rustix::process::Signal;

use crate::lab;

/// Long enough for any verdict that is coming to be acted on.
const TIME_TO_CUT: f64 = 7.0;

/// Gives the home a fault, and expects an idle client to be cut for `reason` and then served
/// elsewhere.
fn is_left(reason: &str, fault: impl Fn(&Apiserver)) {
    let lab = lab(3);
    lab.write("config.yaml", "timings: {drain: 2s}");
    let proxy = lab.run(&[]);
    let client = lab.client();
    let home = client.backend;
    fault(lab.master(home));
    client.wait_for_reset();
    assert_ne!(lab.client().backend, home);
    proxy.wait_for_log(&format!("cut backend={home} reason=\"{reason}\""));
    assert_eq!(
        proxy.metric(&format!("connections_closed_total{{reason=\"{reason}\"}}")),
        1.0
    );
}

#[test]
fn ready_tls_passes_through_to_the_home_and_the_log_is_quiet() {
    let lab = lab(3);
    lab.list(&lab.masters);
    let proxy = lab.run(&[]);
    proxy.wait_for_log(&format!("verdict backend={} ", proxy.home()));
    let mut client = lab.client();
    assert_eq!(client.backend, proxy.home());
    assert!(
        lab.master(client.backend)
            .requests()
            .contains(&"/who certificate".into())
    );
    sleep(3.0);
    assert!(client.is_served());
    assert_eq!(
        proxy.log().lines().count(),
        8,
        "the start, the credentials, and each backend added and ready"
    );
}

#[test]
fn unreachable_is_reset() {
    isolated(|| is_left("unreachable", Apiserver::vanish));
}

#[test]
fn unreachable_is_reset_under_a_client_that_keeps_writing() {
    isolated(|| {
        let lab = lab(2);
        let proxy = lab.run(&[]);
        let home = lab.master(proxy.home());
        let (mut client, _backend) = lab.ends(home);
        home.vanish();
        wait_until("the reset", || client.write_all(b"more").is_err());
        proxy.wait_for_log("reason=\"unreachable\"");
    });
}

#[test]
fn with_no_witness_nothing_is_cut() {
    isolated(|| {
        let lab = lab(3);
        let proxy = lab.run(&[]);
        let mut client = lab.client();
        lab.masters.iter().for_each(Apiserver::vanish);
        proxy.wait_for_verdict(client.backend, "unreachable");
        // Past the kernel's own 10 s of keepalives.
        sleep(13.0);
        lab.master(client.backend).reappear();
        assert!(client.is_served() && proxy.cuts().is_empty());
    });
}

#[test]
fn dead_flows_are_reset_and_their_neighbour_is_not() {
    isolated(|| {
        let lab = lab(1);
        let proxy = lab.run(&[]);
        let mut neighbour = lab.client();
        let mut ends = [lab.ends(&lab.masters[0]), lab.ends(&lab.masters[0])];
        ends.iter().for_each(|(_, backend)| black_hole(backend));
        ends[0].0.write_all(b"anyone?").unwrap();
        for (client, _) in &mut ends {
            assert_eq!(
                client.read(&mut [0]).unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
        }
        assert!(neighbour.is_served());
        wait_until("both are logged", || proxy.cuts().len() == 2);
        for cut in proxy.cuts() {
            assert!(cut.contains("reason=\"dead flow\"") && cut.contains("witness"));
        }
    });
}

#[test]
fn among_hundreds_of_connections_the_kernel_ends_an_idle_dead_flow() {
    isolated(|| {
        let lab = lab(1);
        let proxy = lab.run(&[]);
        let _crowd: Vec<_> = (0..256).map(|_| lab.ends(&lab.masters[0])).collect();
        let (mut client, backend) = lab.ends(&lab.masters[0]);
        black_hole(&backend);
        let end = client.read(&mut [0]).unwrap_err();
        assert_eq!(end.kind(), ErrorKind::ConnectionReset);
        proxy.wait_for_log("TCP keepalives went unanswered");
    });
}

#[test]
fn an_idle_flow_is_kept_alive_for_a_middlebox() {
    let lab = lab(1);
    let _proxy = lab.run(&[]);
    let (_client, backend) = lab.ends(&lab.masters[0]);
    // The kernel's table shows timer 2, the keepalive, and the hundredths of a second until it is
    // due.
    let ends = [backend.peer_addr(), backend.local_addr()]
        .map(|end| format!(":{:04X}", end.unwrap().port()));
    wait_until("a keepalive is due within a second", || {
        std::fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .lines()
            .any(|line| {
                let columns: Vec<_> = line.split_whitespace().collect();
                let due = columns[5]
                    .strip_prefix("02:")
                    .map(|due| u32::from_str_radix(due, 16).unwrap());
                columns[1].ends_with(&ends[0])
                    && columns[2].ends_with(&ends[1])
                    && due.is_some_and(|due| due <= 110)
            })
    });
}

#[test]
fn frozen_is_reset() {
    is_left("frozen", |home| home.set(Mode::Frozen));
}

#[test]
fn tls_that_completes_and_http_that_never_answers_is_frozen() {
    let lab = lab(2);
    lab.masters[0].set(Mode::Mute);
    let proxy = lab.launch(&[]);
    proxy.wait_for_verdict(lab.masters[0].address, "frozen");
    assert_eq!(lab.client().backend, lab.masters[1].address);
}

#[test]
fn not_ready_is_drained() {
    is_left("not ready", |home| home.set(Mode::failing("etcd")));
}

#[test]
fn a_backend_that_refuses_is_drained() {
    is_left("shutting down", |home| {
        home.set(Mode::failing("shutdown"));
        home.stop_listening();
    });
}

#[test]
fn shutting_down_lets_a_20_s_reply_arrive_whole() {
    let lab = lab(2);
    let proxy = lab.run(&[]);
    let mut client = lab.client();
    lab.master(client.backend).set(Mode::failing("shutdown"));
    assert_eq!(client.get("/trickle/190").unwrap().len(), 190);
    client.wait_for_reset();
    proxy.wait_for_log("reason=\"shutting down\"");
}

#[test]
fn retired_is_drained_and_leaves_no_series_behind() {
    let lab = lab(2);
    lab.write("config.yaml", "timings: {retire-after: 1s, drain: 2s}");
    let proxy = lab.run(&[]);
    let client = lab.client();
    let old = client.backend;
    assert!(proxy.metrics().contains(&old.to_string()));
    lab.publish(lab.masters.iter().filter(|master| master.address != old));
    client.wait_for_reset();
    proxy.wait_for_log("reason=\"retired\"");
    proxy.wait_for_log(&format!("backend removed backend={old}"));
    assert!(!proxy.metrics().contains(&old.to_string()));
}

#[test]
fn slow_keeps_its_connections_and_gets_no_new_ones() {
    let lab = lab(2);
    let proxy = lab.run(&[]);
    let mut client = lab.client();
    lab.master(client.backend).set(Mode::DeafToProbes);
    assert_eq!(client.get("/trickle/80").unwrap().len(), 80);
    assert_eq!(
        proxy.backends(|backend| backend["verdict"] == "slow"),
        [client.backend]
    );
    assert_ne!(lab.client().backend, client.backend);
}

#[test]
fn foreign_keeps_its_connections_and_gets_no_new_ones() {
    let lab = lab(2);
    let proxy = lab.run(&[]);
    let mut client = lab.client();
    lab.master(client.backend).move_to(&Ca::default());
    // New credentials make new probe connections.
    lab.write("kubelet.conf", lab.kubeconfig("token: s3cret"));
    proxy.wait_for_verdict(client.backend, "foreign");
    sleep(TIME_TO_CUT);
    assert!(client.is_served());
    assert_ne!(lab.client().backend, client.backend);
    assert!(
        !lab.master(client.backend)
            .requests()
            .concat()
            .contains("s3cret")
    );
}

#[test]
fn when_every_backend_says_401_traffic_flows_and_failover_works() {
    let lab = lab(2);
    lab.masters
        .iter()
        .for_each(|master| master.set(Mode::Says(401, "Unauthorized".into())));
    let proxy = lab.run(&[]);
    assert!(
        proxy.status()["diagnosis"]["findings"][0]["remedy"]
            .as_str()
            .unwrap()
            .contains("--kubeconfig")
    );
    let client = lab.client();
    lab.master(client.backend).set(Mode::Frozen);
    client.wait_for_reset();
    assert!(lab.client().is_served());
}

#[test]
fn an_odd_status_is_never_blamed_on_the_credentials() {
    for (status, remedy) in [
        (302, "login page"),
        (404, "is an apiserver"),
        (429, "rate limit"),
    ] {
        let lab = lab(2);
        let proxy = lab.run(&[]);
        let mut client = lab.client();
        let other = lab
            .masters
            .iter()
            .find(|master| master.address != client.backend)
            .unwrap();
        let only_masters_are_blamed = || {
            let status = proxy.status();
            let findings = status["diagnosis"]["findings"].as_array().unwrap();
            assert!(!findings.is_empty());
            for finding in findings {
                assert!(
                    finding["cause"] == "master"
                        && finding["remedy"].as_str().unwrap().contains(remedy),
                    "{finding}"
                );
            }
        };
        lab.master(client.backend)
            .set(Mode::Says(status, String::new()));
        proxy.wait_for_verdict(client.backend, "odd answer");
        only_masters_are_blamed();
        assert!(client.is_served() && lab.client().backend == other.address);

        other.set(Mode::Says(status, String::new()));
        proxy.wait_for_verdict(client.backend, "unknown");
        only_masters_are_blamed();
        assert_eq!(proxy.metric("probes_total{result=\"denied\"}"), 0.0);
    }
}

#[test]
fn a_master_that_alone_says_401_is_left() {
    is_left("rejects node", |home| {
        home.set(Mode::Says(401, "Unauthorized".into()))
    });
}

#[test]
fn a_master_that_only_refuses_new_connections_keeps_its_old_ones() {
    let lab = lab(2);
    lab.write("config.yaml", "timings: {drain: 1s}");
    let proxy = lab.run(&[]);
    let mut client = lab.client();
    lab.master(client.backend).stop_listening();
    assert_ne!(lab.client().backend, client.backend);
    proxy.wait_for_verdict(client.backend, "not accepting");
    sleep(TIME_TO_CUT);
    assert!(client.is_served());
}

#[test]
fn a_client_that_rejects_a_new_certificate_is_not_sent_back_to_it() {
    let lab = lab(2);
    let proxy = lab.run(&[]);
    let home = proxy.home();
    lab.master(home).move_to(&Ca::default());
    assert!(Client::connect(lab.listen, &lab.tls, LONGEST_WAIT).is_err());
    proxy.wait_for_verdict(home, "foreign");
    assert_ne!(lab.client().backend, home);
}

#[test]
fn when_every_backend_fails_nothing_is_cut_or_refused() {
    let lab = lab(3);
    let proxy = lab.run(&[]);
    let mut client = lab.client();
    lab.masters
        .iter()
        .for_each(|master| master.set(Mode::failing("etcd")));
    proxy.wait_for_usable(0);
    sleep(TIME_TO_CUT);
    assert!(client.is_served() && lab.client().is_served() && proxy.cuts().is_empty());
}

#[test]
fn a_client_is_held_until_a_backend_appears_and_reset_if_none_does() {
    let lab = lab(0);
    let proxy = lab.launch(&["--upstream", &lab.address(1).to_string()]);
    let start = Instant::now();
    assert_eq!(
        Client::connect(lab.listen, &lab.tls, LONGEST_WAIT)
            .err()
            .unwrap()
            .kind(),
        ErrorKind::ConnectionReset
    );
    assert!(start.elapsed() >= Duration::from_secs(8));
    std::thread::scope(|scope| {
        let client = scope.spawn(|| lab.client().backend);
        wait_until("the client is held", || proxy.metric("connections ") == 1.0);
        let master = Apiserver::start(lab.address(1), &lab.ca);
        assert_eq!(client.join().unwrap(), master.address);
    });
}

#[test]
fn a_client_hello_is_replayed_and_nothing_else_is() {
    let lab = lab(2);
    // So that only the slow verdict can cause the replay.
    lab.write("config.yaml", "timings: {frozen-after: 5m}");
    let proxy = lab.run(&[]);
    let home = lab.master(proxy.home());
    let (mut plain, backend) = lab.ends(home);
    home.set(Mode::Frozen);
    assert_ne!(lab.client().backend, home.address);
    drop(backend);
    assert_eq!(plain.read(&mut [0]).unwrap(), 0);
    assert_eq!(proxy.metric("hello_replays_total"), 1.0);
    assert!(
        lab.masters
            .iter()
            .all(|master| master.take_raw(Duration::ZERO).is_none())
    );
}

#[test]
fn observe_only_logs_the_cut_and_does_not_make_it() {
    let lab = lab(2);
    let proxy = lab.run(&["--observe-only"]);
    let mut client = lab.client();
    lab.master(client.backend).set(Mode::failing("etcd"));
    proxy.wait_for_log("would cut");
    assert!(client.is_served());
    assert_eq!(
        proxy.metric("cuts_observed_total{reason=\"not ready\"}"),
        1.0
    );
}

#[test]
fn behind_a_load_balancer_a_failing_probe_cuts_nothing() {
    let lab = lab(2);
    let proxy = lab.run(&["--load-balancer"]);
    let mut client = lab.client();
    lab.master(client.backend).set(Mode::failing("etcd"));
    proxy.wait_for_verdict(client.backend, "not ready");
    sleep(TIME_TO_CUT);
    assert!(client.is_served());
}

#[test]
fn three_hundred_connections_spread_unless_one_backend_is_preferred() {
    let lab = lab(3);
    lab.write("config.yaml", "timings: {drain: 1s}");
    let proxy = lab.run(&[]);
    let _clients: Vec<_> = (0..300)
        .map(|_| TcpStream::connect(lab.listen).unwrap())
        .collect();
    let with = |least, most| {
        proxy.backends(|backend| (least..=most).contains(&backend["connections"].as_u64().unwrap()))
    };
    wait_until("each has a third", || with(90, 110).len() == 3);

    lab.write(
        "config.yaml",
        format!("timings: {{drain: 1s}}\nprefer: {}", lab.address(2).ip()),
    );
    proxy.signal(Signal::HUP);
    wait_until("the others are drained", || {
        with(0, 0) == [lab.address(1), lab.address(3)]
    });
    assert_eq!(lab.client().backend, lab.address(2));
}

#[test]
fn rebalancing_brings_a_connection_back_home() {
    let lab = lab(2);
    let proxy = lab.run(&["--rebalance", "1s"]);
    let client = lab.client();
    let home = lab.master(client.backend);
    home.set(Mode::failing("etcd"));
    client.wait_for_reset();
    let away = lab.client();
    home.set(Mode::Ready);
    away.wait_for_reset();
    proxy.wait_for_log("reason=\"rebalance\"");
    assert_eq!(lab.client().backend, home.address);
}

#[test]
fn once_every_master_has_long_refused_a_client_gets_an_alert_until_one_returns() {
    let lab = lab(2);
    let _proxy = lab.run(&[]);
    lab.masters.iter().for_each(Apiserver::stop_listening);
    wait_until("an alert", || {
        let refused = Client::connect(lab.listen, &lab.tls, LONGEST_WAIT).err();
        refused
            .unwrap()
            .to_string()
            .contains("alert: InternalError")
    });
    let back = Apiserver::start(lab.address(1), &lab.ca);
    assert_eq!(lab.client().backend, back.address);
}
