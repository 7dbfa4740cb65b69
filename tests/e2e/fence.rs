//! Turning the fence on and off. What it does to packets is for the cluster suite.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use lifeline_testkit::{Finished, Proxy, http, isolated, wait_until};
use rustix::process::Signal;

use crate::{PROGRAM, lab};

fn helper_of(proxy: &Proxy) -> String {
    let children = format!("/proc/{0}/task/{0}/children", proxy.pid());
    fs::read_to_string(children).unwrap().trim().into()
}

#[test]
fn a_reload_turns_it_off_and_says_that_turning_it_on_takes_a_restart() {
    isolated(|| {
        let lab = lab(2);
        lab.write("config.yaml", "fence: true");
        let proxy = lab.run(&[]);
        wait_until("a fence", || proxy.status()["fence"]["active"] == true);
        assert_ne!(helper_of(&proxy), "");
        let mut client = lab.client();

        lab.write("config.yaml", "fence: false");
        proxy.signal(Signal::HUP);
        wait_until("no helper", || helper_of(&proxy).is_empty());
        assert!(proxy.status()["fence"].is_null());
        assert_eq!(http(lab.admin, "GET /livez/fence").unwrap().0, 200);

        lab.write("config.yaml", "fence: true");
        proxy.signal(Signal::HUP);
        wait_until("word of it", || {
            proxy.status()["fence"]["problem"]
                .to_string()
                .contains("restart")
        });
        assert_eq!(http(lab.admin, "GET /livez/fence").unwrap().0, 503);
        assert!(client.is_served());
    });
}

#[test]
fn a_manifest_asks_for_its_capabilities_only_with_the_fence() {
    let lab = lab(0);
    let manifest = |flags: &[&str]| {
        let mut command = Command::new(&lab.program);
        command.args(["manifest", "--upstream=api.cluster.example"]);
        Finished::of(command.args(flags))
    };
    let for_the_fence = ["NET_ADMIN", "SETUID", "hostPID", "/sys/fs/cgroup"];
    manifest(&["--fence"]).expect(0, &for_the_fence);
    let plain = manifest(&[]).expect(0, &[]);
    assert!(!for_the_fence.iter().any(|each| plain.contains(each)));
}

#[test]
fn an_upgrade_in_place_is_refused_if_it_would_change_the_helper() {
    isolated(|| {
        let mut lab = lab(2);
        let revision = {
            let proxy = lab.run(&["--fence"]);
            wait_until("a fence", || proxy.status()["fence"]["active"] == true);
            let words = fs::read_to_string(format!("/proc/{}/cmdline", helper_of(&proxy)));
            words.unwrap().split('\0').nth(2).unwrap().to_owned()
        };
        lab.program = lab.path("kube-lifeline");
        fs::copy(PROGRAM, &lab.program).unwrap();
        let change = format!("s/{revision}/{}/g", "0".repeat(revision.len()));
        Finished::of(Command::new("sed").args(["-i", &change]).arg(&lab.program)).expect(0, &[]);
        let proxy = lab.run(&["--fence"]);
        wait_until("a fence", || proxy.status()["fence"]["active"] == true);
        let mut client = lab.client();

        fs::remove_file(&lab.program).unwrap();
        symlink(PROGRAM, &lab.program).unwrap();
        let upgrade = ["upgrade", "--admin", &lab.admin.to_string()];
        Finished::of(Command::new(PROGRAM).args(upgrade)).expect(1, &["new helper", "restart"]);
        assert!(client.is_served() && proxy.status()["fence"]["active"] == true);
    });
}

#[test]
fn without_the_clusters_list_it_is_a_note_unless_a_setting_insists() {
    isolated(|| {
        let lab = lab(2);
        for user in ["token: refused", "exec: {command: plugin}"] {
            lab.write("kubelet.conf", lab.kubeconfig(user));
            for (flag, health) in [("--fence=auto", "healthy"), ("--fence", "degraded")] {
                let proxy = lab.run(&[flag]);
                wait_until("word of it", || {
                    let diagnosis = proxy.status()["diagnosis"].take();
                    diagnosis["health"] == health
                        && diagnosis
                            .to_string()
                            .contains("the fence does not protect pods")
                });
            }
        }
    });
}
