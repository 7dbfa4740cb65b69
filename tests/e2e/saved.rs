//! Saved addresses are a hint, and never a hindrance.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use lifeline_testkit::{Apiserver, Lab, NAME, Zone, isolated, sleep, wait_until};

use crate::{lab, repository_file};

const FILE: &str = "state/addresses.json";

fn lab_with_state(masters: u8) -> Lab {
    let lab = lab(masters);
    lab.write("config.yaml", "state-dir: state");
    lab
}

fn wait_until_saved(lab: &Lab, host: u8) {
    let address = lab.address(host).to_string();
    wait_until("it is saved", || {
        fs::read_to_string(lab.path(FILE)).is_ok_and(|text| text.contains(&address))
    });
}

#[test]
fn a_boot_without_dns_serves_and_rewrites_nothing() {
    let lab = lab_with_state(1);
    let first = lab.run(&[]);
    wait_until_saved(&lab, 1);
    let written = fs::metadata(lab.path(FILE)).unwrap().ino();
    drop(first);
    lab.dns.set(Zone::Silent);
    let second = lab.launch(&[]);
    assert_eq!(lab.client().backend, lab.address(1));
    sleep(2.0);
    assert_eq!(fs::metadata(lab.path(FILE)).unwrap().ino(), written);
    drop(second);
    assert_eq!(
        lab.launch(&["--upstream", "another.example"])
            .backends(|_| true),
        []
    );
}

#[test]
fn a_restart_finds_the_masters_though_the_kubeconfig_now_names_the_proxy() {
    let lab = lab_with_state(1);
    let first = lab.run(&[]);
    wait_until_saved(&lab, 1);
    drop(first);
    let kubeconfig = fs::read_to_string(lab.path("kubelet.conf")).unwrap();
    lab.write(
        "kubelet.conf",
        kubeconfig.replace(NAME, &lab.listen.ip().to_string()),
    );
    lab.dns.set(Zone::Silent);
    let _second = lab.launch(&[]);
    assert_eq!(lab.client().backend, lab.address(1));
}

#[test]
fn a_save_that_fails_is_tried_again() {
    let lab = lab_with_state(1);
    lab.write("state", "a file, where the folder should be");
    let proxy = lab.run(&[]);
    proxy.wait_for_log("cannot save addresses");
    fs::remove_file(lab.path("state")).unwrap();
    wait_until_saved(&lab, 1);
}

#[test]
fn a_version_1_file_opens_whole() {
    isolated(|| {
        let lab = lab_with_state(0);
        lab.dns.set(Zone::Silent);
        lab.write(FILE, repository_file("tests/fixtures/addresses-v1.json"));
        let _masters = ["127.0.1.1:6443", "[::1]:6443"]
            .map(|at| Apiserver::start(at.parse().unwrap(), &lab.ca));
        assert_eq!(
            lab.launch(&["--upstream", "api.cluster.example"])
                .backends(|backend| backend["sources"][0] == "saved")
                .len(),
            2
        );
    });
}

#[test]
fn dns_wins_over_a_file_that_is_dead_corrupt_or_from_the_future() {
    let lab = lab_with_state(1);
    let dead = format!(
        r#"{{"version": 1, "upstreams": ["api.cluster.example:26443"], "addresses": ["{}"]}}"#,
        lab.address(7)
    );
    for (text, warnings) in [
        (&*dead, 0),
        (&dead[..30], 1),
        (&dead.replacen('1', "2", 1), 1),
    ] {
        lab.write(FILE, text);
        let proxy = lab.launch(&[]);
        assert_eq!(lab.client().backend, lab.address(1));
        wait_until_saved(&lab, 1);
        assert_eq!(
            proxy.log().matches("ignoring the saved addresses").count(),
            warnings
        );
    }
}

#[test]
fn a_read_only_folder_or_a_full_disk_gets_one_warning_and_is_a_finding_until_it_is_mended() {
    isolated(|| {
        for options in ["ro", "size=4k"] {
            let lab = lab_with_state(2);
            let folder = lab.path("state");
            fs::create_dir(&folder).unwrap();
            assert!(
                Command::new("mount")
                    .args(["-t", "tmpfs", "-o", options, "none"])
                    .arg(&folder)
                    .status()
                    .unwrap()
                    .success()
            );
            _ = fs::write(folder.join("ballast"), [0; 8192]);
            lab.publish(&lab.masters[..1]);
            lab.list(&lab.masters[..1]);
            let proxy = lab.launch(&[]);
            proxy.wait_for_log("cannot save addresses");
            lab.publish(&lab.masters);
            proxy.wait_for_usable(2);
            assert!(lab.client().is_served());
            assert_eq!(proxy.log().matches("WARN").count(), 1);
            let cause = || proxy.status()["diagnosis"]["findings"][0]["cause"].clone();
            wait_until("a finding", || cause() == "state");
            assert_eq!(proxy.metric("state_writable"), 0.0);
            assert!(
                Command::new("umount")
                    .arg(&folder)
                    .status()
                    .unwrap()
                    .success()
            );
            wait_until("no finding", || cause().is_null());
        }
    });
}
