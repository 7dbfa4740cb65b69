//! `status`, `doctor` and `manifest`. `install` needs systemd, and is in the cluster suite.

use std::process::Command;

use lifeline_files::yaml;
use lifeline_testkit::{Finished, Lab, Mode, Proxy, isolated, wait_until};
use serde_json::Value;

use crate::{PROGRAM, lab, repository_file};

pub(crate) fn status(lab: &Lab, extra: &[&str]) -> Finished {
    Finished::of(
        Command::new(PROGRAM)
            .args(["status", "--admin", &lab.admin.to_string()])
            .args(extra),
    )
}

fn manifest(lab: &Lab, extra: &[&str]) -> Finished {
    lab.command(
        "manifest",
        &[
            &["!--listen", "!--admin", "!--nameserver", "!--config"],
            extra,
        ]
        .concat(),
    )
}

#[test]
fn status_tells_healthy_degraded_down_and_not_running_apart() {
    let lab = lab(2);
    status(&lab, &[]).expect(5, &["is not running", "help: "]);
    let proxy = lab.run(&[]);
    assert!(
        status(&lab, &[])
            .expect(0, &["; home", "next lookup in"])
            .starts_with("healthy: 2 of 2 backends usable\n")
    );

    let client = lab.client();
    let home = client.backend;
    lab.master(home).set(Mode::failing("etcd"));
    client.wait_for_reset();
    proxy.wait_for_log("cut backend");
    let screen = status(&lab, &[]).expect(3, &["cut ", "not ready, drained"]);
    assert!(screen.starts_with(&format!("degraded: master {home} is not ready ([-]etcd)\n")));
    assert!(screen.lines().all(|line| line.chars().count() <= 100) && !screen.contains('\x1b'));

    lab.masters
        .iter()
        .for_each(|master| master.set(Mode::failing("etcd")));
    proxy.wait_for_usable(0);
    let report: Value = serde_json::from_str(&status(&lab, &["--json"]).expect(4, &[])).unwrap();
    assert_eq!(report["diagnosis"]["findings"][0]["cause"], "etcd");
}

#[test]
fn status_works_while_the_config_is_broken() {
    isolated(|| {
        let lab = lab(1);
        let _proxy = Proxy::start(
            Command::new(PROGRAM)
                .arg("run")
                .args(lab.flags(&["!--admin"])),
            "127.0.0.1:7446".parse().unwrap(),
        );
        lab.write("config.yaml", "upsteram: x");
        let output = Finished::of(
            Command::new(PROGRAM)
                .args(["status", "--config"])
                .arg(lab.path("config.yaml")),
        )
        .output;
        assert!(
            output.contains("config.yaml:1: unknown key") && output.contains("BACKEND"),
            "{output}"
        );
    });
}

#[test]
fn status_watch_outlasts_the_proxy() {
    let lab = lab(1);
    let proxy = lab.run(&[]);
    let mut command = Command::new(PROGRAM);
    let watch = Proxy::spawn(
        command.args(["status", "--watch", "--admin", &lab.admin.to_string()]),
        lab.admin,
        None,
    );
    wait_until("two frames", || watch.log().matches("healthy").count() >= 2);
    drop(proxy);
    watch.wait_for_log("is not running");
}

#[test]
fn doctor_works_with_no_proxy_and_gives_each_finding_a_remedy() {
    let mut lab = lab(2);
    lab.command("doctor", &[]).expect(
        0,
        &[
            "is free",
            "probes are authorised",
            "`kube-lifeline install`",
        ],
    );
    lab.masters.pop();
    lab.command("doctor", &[])
        .expect(3, &["warn  master", "connections are refused", "help: "]);
    lab.write("config.yaml", "upsteram: x");
    let report: Value = serde_json::from_str(
        &lab.command("doctor", &["--json"])
            .expect(4, &["config.yaml:1"]),
    )
    .unwrap();
    assert!(
        report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .all(|finding| (finding["level"] == "ok") == finding["remedy"].is_null())
    );
}

#[test]
fn the_static_pod_takes_6443_only_where_the_apiserver_leaves_it_free() {
    let lab = lab(0);
    for (flag, port) in [
        ("--v=2", 7443),
        ("--bind-address=0.0.0.0", 7443),
        ("--bind-address=127.0.0.9", 6443),
        ("--secure-port=443", 6443),
    ] {
        lab.write(
            "etc/kubernetes/manifests/kube-apiserver.yaml",
            format!("spec: {{containers: [{{args: [{flag}]}}]}}"),
        );
        let text = manifest(&lab, &[]).expect(
            0,
            &[&format!(
                "listens on 127.0.0.1:{port}: this host's apiserver"
            )],
        );
        let args =
            yaml::parse::<Value>(&text).unwrap()["spec"]["containers"][0]["args"].to_string();
        assert!(
            args.contains(&format!("--listen=127.0.0.1:{port}")) && args.contains("--prefer=local")
        );
    }
    manifest(&lab, &["--listen", "127.0.0.1:443"]).expect(1, &["claims"]);
}

#[test]
fn outside_text_stays_text_in_a_manifest() {
    let odd = "/x\"\n  privileged: true #$(HOME)\u{2028}";
    let text = manifest(&lab(0), &["--image", odd, "--state-dir", odd]).expect(0, &[]);
    let container = &yaml::parse::<Value>(&text).unwrap()["spec"]["containers"][0];
    assert_eq!(container["image"], odd);
    assert!(
        container["args"]
            .as_array()
            .unwrap()
            .contains(&format!("--state-dir={}", odd.replace('$', "$$")).into())
    );
}

#[test]
fn the_samples_in_deploy_are_what_manifest_prints() {
    for sample in ["deploy/static-pod.yaml", "deploy/daemonset.yaml"] {
        let text = repository_file(sample);
        let (first, rest) = text.split_once('\n').unwrap();
        let words = first.split_once("kube-lifeline ").unwrap().1.split(' ');
        // A kubeconfig that is not there, so that none on this machine has a say.
        let flags = ["--kubeconfig=/etc/kubernetes/none", "--host-root=/none"];
        let printed = Finished::of(Command::new(PROGRAM).args(words).args(flags)).expect(0, &[]);
        let lines = printed.lines().filter(|line| !line.contains(flags[0]));
        assert_eq!(lines.collect::<Vec<_>>(), rest.lines().collect::<Vec<_>>());
    }
}
