//! What `status` says of the things that stand between a node and its masters, and the chart's pod.

use std::process::Command;

use lifeline_testkit::{Lab, Mode, NAME, Proxy, http, isolated, wait_until};
use serde_json::Value;

use crate::{PROGRAM, lab};

fn findings(proxy: &Proxy) -> Vec<Value> {
    serde_json::from_value(proxy.status()["diagnosis"]["findings"].take()).unwrap()
}

/// As the chart starts it. The last of the stand-ins plays the Service.
fn as_a_pod(lab: &Lab) -> Proxy {
    let kubeconfig = lab.kubeconfig("token: secret");
    lab.write(
        "kubelet.conf",
        kubeconfig.replace(NAME, "kubernetes.default.svc"),
    );
    let service = lab.masters.last().unwrap().address;
    let mut command = Command::new(PROGRAM);
    command
        .env("KUBERNETES_SERVICE_HOST", service.ip().to_string())
        .env("KUBERNETES_SERVICE_PORT", service.port().to_string());
    Proxy::start(command.arg("run").args(lab.flags(&["--fence"])), lab.admin)
}

fn wait_for_readiness(lab: &Lab, code: u16, words: &str) {
    wait_until(words, || {
        http(lab.admin, "GET /readyz/fence").is_ok_and(|it| it.0 == code && it.1.contains(words))
    });
}

#[test]
fn a_pod_asks_the_service_once_and_is_ready_only_with_a_second_master() {
    isolated(|| {
        for (masters, code, words) in [(1, 503, "one endpoint"), (2, 200, "ok")] {
            let lab = lab(3);
            lab.list(&lab.masters[..masters]);
            let proxy = as_a_pod(&lab);
            wait_for_readiness(&lab, code, words);
            assert_eq!(
                proxy.status()["backends"].as_array().unwrap().len(),
                masters
            );
            let asked = lab.masters[2].requests();
            assert_eq!(
                asked
                    .iter()
                    .filter(|each| each.contains("/endpoints/"))
                    .count(),
                1
            );
        }
    });
}

#[test]
fn a_pod_that_cannot_reach_the_service_says_so() {
    isolated(|| {
        let lab = lab(1);
        lab.masters[0].stop_listening();
        let proxy = as_a_pod(&lab);
        wait_for_readiness(&lab, 503, "cannot ask the kubernetes Service");
        assert!(
            findings(&proxy)[0]["remedy"]
                .to_string()
                .contains("kube-proxy")
        );
    });
}

#[test]
fn a_dead_master_that_no_name_lists_is_a_finding_until_another_takes_its_place() {
    let lab = lab(4);
    lab.publish(&lab.masters[1..3]);
    lab.list(&lab.masters[..3]);
    lab.write("config.yaml", "timings: {retire-after: 1s}");
    let proxy = lab.launch(&[]);
    proxy.wait_for_usable(3);
    let dead = lab.masters[0].address;
    lab.masters[0].stop_listening();
    lab.masters[0].set(Mode::failing("shutdown"));
    wait_until("a finding", || !findings(&proxy).is_empty());
    lab.list(&lab.masters[1..3]);
    proxy.wait_for_log(&format!("backend removed backend={dead}"));

    let said = findings(&proxy)[0].to_string();
    assert!(said.contains(&format!("master {dead} has failed")) && !said.contains("DNS"));
    assert_eq!(
        proxy.metric(&format!("master_missing{{backend=\"{dead}\"}}")),
        1.0
    );
    lab.list(&lab.masters[1..]);
    wait_until("health", || findings(&proxy).is_empty());
}

#[test]
fn the_remedy_for_a_master_that_is_gone_names_the_place_that_lists_it() {
    let lab = lab(2);
    lab.masters[0].set(Mode::failing("shutdown"));
    let [gone, other] = [0, 1].map(|number| lab.masters[number].address.to_string());
    let by_address = ["--upstream", &gone, "--upstream", &other];
    for (flags, place) in [(&by_address[..], "`upstream`"), (&[], NAME)] {
        let proxy = lab.launch(flags);
        proxy.wait_for_usable(1);
        wait_until("a remedy", || {
            let remedies = findings(&proxy)
                .into_iter()
                .map(|it| it["remedy"].to_string());
            Vec::from_iter(remedies)
                .concat()
                .contains(&format!("out of {place}"))
        });
    }
}

#[test]
fn with_no_flag_a_balancer_is_named_and_stands_by() {
    let lab = lab(3);
    lab.publish(&lab.masters[..1]);
    lab.list(&lab.masters[1..]);
    let proxy = lab.run(&[]);
    let balancer = proxy.status()["backends"][0].take();
    assert!(balancer["load_balancer"] == true && balancer["home"] == false);
    lab.masters[0].set(Mode::failing("etcd"));
    wait_until("a finding", || {
        findings(&proxy)
            .first()
            .is_some_and(|it| it["cause"] == "load-balancer")
    });
}
