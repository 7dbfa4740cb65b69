//! The config file and the flags: good, bad, and reloaded.

use std::net::TcpStream;

use lifeline_testkit::{Client, LONGEST_WAIT, wait_until};
use rustix::process::Signal;

use crate::{as_people_save_it, lab, repository_file};

#[test]
fn a_config_reads_the_same_however_it_is_written() {
    let lab = lab(1);
    let name = format!("API.Cluster.Example:{}", lab.listen.port());
    let yaml = format!(
        "upstream:\n- {name}\nkubeconfig: ./kubelet.conf\nmax-connections: 77\nobserve-only: true\n"
    );
    let json = format!(
        r#"{{"upstream": "https://{name}", "kubeconfig": "kubelet.conf", "max-connections": 77, "observe-only": true}}"#
    );
    for bytes in as_people_save_it(&yaml).into_iter().chain([json.into()]) {
        lab.write("config.yaml", bytes);
        let status = lab.run(&["!--kubeconfig"]).status();
        assert_eq!(status["upstreams"][0]["name"], name.to_lowercase());
        assert!(
            status["max_connections"] == 77
                && status["observe_only"] == true
                && status["credentials"]["verified"] == true
        );
    }
    let status = lab
        .run(&["--max-connections", "5", "--observe-only=false"])
        .status();
    assert!(
        status["max_connections"] == 5 && status["observe_only"] == false,
        "flags override the file"
    );
}

#[test]
fn the_example_config_is_valid() {
    let lab = lab(1);
    lab.list(&lab.masters);
    lab.write(
        "config.yaml",
        repository_file("systemd/config.example.yaml"),
    );
    let proxy = lab.run(&["--upstream", &lab.address(1).to_string()]);
    assert_eq!(proxy.status()["diagnosis"]["health"], "healthy");
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_remedy() {
    let lab = lab(0);
    let laughs: String = (1..30)
        .map(|n| format!("  - &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1))
        .collect();
    for (text, words) in [
        (
            "observe-only: true\nupsteram: x\n".into(),
            [
                "config.yaml:2: unknown key `upsteram`",
                "`upstream`, `listen`",
            ],
        ),
        (
            "\n\ntimings:\n  drian: 1s\n".into(),
            ["config.yaml:4: unknown key `drian`", "drain"],
        ),
        (
            "# note\nlisten: 6443\n".into(),
            ["config.yaml:2:", "127.0.0.1:6443"],
        ),
        (
            "\nupstream:\n- good\n- http://plain\n".into(),
            ["config.yaml:4:", "https://HOST:PORT"],
        ),
        (
            "\nrebalance: 10\n".into(),
            ["config.yaml:2:", "a number and a unit"],
        ),
        (
            "\ntimings: {probe-interval: 1h}\n".into(),
            ["config.yaml:2:", "from 200ms to 5s"],
        ),
        (
            "admin: off\nadmin: off\n".into(),
            ["config.yaml:2:", "admin"],
        ),
        (
            "timings:\n\tdrain: 1s\n".into(),
            ["config.yaml:2:", "spaces"],
        ),
        (
            "prefer: \"\\e[2J\\n\"\n".into(),
            ["config.yaml:1:", "\\u{1b}[2J"],
        ),
        (
            format!("upstream: {}", "[".repeat(100_000)),
            ["config.yaml:1:", "help: "],
        ),
        (
            format!("upstream:\n  - &a0 x\n{laughs}"),
            ["config.yaml:", "help: "],
        ),
        (
            "#".repeat(2 << 20),
            ["config.yaml", "over the limit of 1 MiB"],
        ),
    ] {
        lab.write("config.yaml", &text);
        for command in ["run", "check-config"] {
            assert_eq!(
                lab.command(command, &[]).expect(2, &words).lines().count(),
                2
            );
        }
    }
}

#[test]
fn a_bad_flag_is_refused_with_the_remedy() {
    let lab = lab(0);
    lab.command("run", &["--upstream", "10.0.0.256"])
        .expect(2, &["--upstream", "neither a DNS name nor an IP address"]);
    lab.command("run", &["--prefer", "master-1"])
        .expect(2, &["--prefer", "or local"]);
    lab.command("run", &["--config", "/nowhere.yaml"])
        .expect(2, &["cannot read /nowhere.yaml", "help: "]);
}

#[test]
fn a_reload_keeps_every_connection_and_a_bad_one_changes_nothing() {
    let lab = lab(2);
    lab.write(
        "config.yaml",
        format!("upstream: {}\nlisten: {}", lab.address(1), lab.listen),
    );
    let proxy = lab.launch(&["!--listen"]);
    let mut client = lab.client();

    // Master 1 has that port, so this one fails half-way.
    for (bad, words) in [
        ("listen: nonsense".into(), "config.yaml:1"),
        (
            format!("listen: [{}, {}]", lab.address(0), lab.address(1)),
            "holds",
        ),
    ] {
        lab.write("config.yaml", bad);
        proxy.signal(Signal::HUP);
        proxy.wait_for_log(words);
        assert_eq!(proxy.metric("config_in_force"), 0.0);
        assert!(lab.client().is_served() && TcpStream::connect(lab.address(0)).is_err());
    }

    lab.write(
        "config.yaml",
        format!(
            "upstream: [{}, {}]\nlisten: {}",
            lab.address(1),
            lab.address(2),
            lab.address(0)
        ),
    );
    proxy.signal(Signal::HUP);
    proxy.wait_for_usable(2);
    assert_eq!(proxy.metric("config_in_force"), 1.0);
    wait_until("the old listener closes", || {
        TcpStream::connect(lab.listen).is_err()
    });
    assert!(client.is_served() && Client::connect(lab.address(0), &lab.tls, LONGEST_WAIT).is_ok());
}
