//! The kubeconfig, in every form that it comes in and as it changes.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use lifeline_testkit::{Ca, Lab, Mode, NAME, Zone, wait_until};
use serde_json::json;

use crate::{as_people_save_it, lab};

fn wait_for_probe_by(lab: &Lab, who: &str) {
    let before = lab.masters[0].requests().len();
    wait_until(&format!("a probe by {who}"), || {
        lab.masters[0].requests()[before..].contains(&format!("/readyz {who}"))
    });
}

#[test]
fn a_kubeconfig_reads_the_same_however_it_is_written() {
    let lab = lab(1);
    let (certificate, key) = lab.ca.identity(2100);
    let inline = |pem: &str| BASE64_STANDARD.encode(pem.replace('\n', "\r\n"));
    let server = format!("HTTPS://{}:{}/", NAME.to_uppercase(), lab.listen.port());
    let several = json!({
        "current-context": "b",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}, {"name": "b", "context": {"cluster": "b", "user": "b"}}],
        "clusters": [
            {"name": "a", "cluster": {"server": "https://other.example"}},
            {"name": "b", "cluster": {"server": server, "certificate-authority-data": inline(&(Ca::default().pem() + &lab.ca.pem()))}},
        ],
        "users": [
            {"name": "a", "user": {"token": "wrong"}},
            {"name": "b", "user": {"client-certificate-data": inline(&certificate), "client-key-data": inline(&key)}},
        ],
    });
    let usual = fs::read_to_string(lab.path("kubelet.conf")).unwrap();
    let absolute = usual.replace("pki/", &format!("{}/", lab.path("pki").display()));
    let json = [
        format!("{several:#}"),
        format!("{several:#}").replace("  ", "\t"),
        absolute,
    ];
    let mut earlier_probes = 0;
    for bytes in as_people_save_it(&usual)
        .into_iter()
        .chain(json.map(String::into_bytes))
    {
        lab.write("kubelet.conf", &bytes);
        let status = lab.run(&[]).status();
        assert_eq!(
            status["diagnosis"]["health"],
            "healthy",
            "{}",
            String::from_utf8_lossy(&bytes)
        );
        let requests = lab.masters[0].requests();
        assert!(requests.iter().all(|each| each.ends_with(" certificate")));
        let probes = requests
            .iter()
            .filter(|each| *each == "/readyz certificate");
        let probes = probes.count();
        assert!(probes > earlier_probes);
        earlier_probes = probes;
    }
}

#[test]
fn it_listens_with_nothing_and_picks_each_thing_up_as_it_appears() {
    let lab = lab(1);
    let hidden = ["kubelet.conf", "pki/ca.crt", "pki/client.pem"]
        .map(|name| (name, fs::read(lab.path(name)).unwrap()));
    hidden
        .iter()
        .for_each(|(name, _)| fs::remove_file(lab.path(name)).unwrap());
    lab.dns.set(Zone::ServFail);
    let proxy = lab.launch(&[]);
    std::net::TcpStream::connect(lab.listen).unwrap();

    lab.write(hidden[0].0, &hidden[0].1);
    lab.write(hidden[2].0, &hidden[2].1);
    proxy.wait_for_log("DNS fails");
    lab.publish(&lab.masters);
    proxy.wait_for_usable(1);
    assert!(
        proxy.status()["diagnosis"]["summary"]
            .as_str()
            .unwrap()
            .starts_with("probes are unverified")
    );
    assert!(
        lab.masters[0]
            .requests()
            .iter()
            .all(|request| request == "/readyz anonymous")
    );

    lab.write(hidden[1].0, &hidden[1].1);
    wait_until("it is healthy", || {
        proxy.status()["diagnosis"]["health"] == "healthy"
    });
}

#[test]
fn tokens_are_followed_and_never_printed() {
    let lab = lab(1);
    lab.write("kubelet.conf", lab.kubeconfig("tokenFile: token"));
    lab.write("token", "s3cret-one\r\n");
    let proxy = lab.run(&[]);
    let _client = lab.client();
    wait_for_probe_by(&lab, "Bearer s3cret-one");
    lab.write("token", "s3cret-two");
    wait_for_probe_by(&lab, "Bearer s3cret-two");
    // A file that is broken in mid-write leaves the last credentials in use.
    lab.write("kubelet.conf", lab.kubeconfig("token: [s3cret-three"));
    proxy.wait_for_log("kubelet.conf:");
    wait_for_probe_by(&lab, "Bearer s3cret-two");
    let printed = [
        proxy.log(),
        proxy.status().to_string(),
        proxy.metrics(),
        lab.command("doctor", &["--json"]).output,
    ];
    assert!(!printed.concat().contains("s3cret"));
}

#[test]
fn an_exec_plugin_is_not_run_and_the_log_says_so() {
    let lab = lab(1);
    lab.write(
        "kubelet.conf",
        lab.kubeconfig(&format!(
            "exec: {{command: touch, args: [{}]}}",
            lab.path("ran").display()
        )),
    );
    lab.run(&[]).wait_for_log("exec plugin is not run");
    assert!(lab.masters[0].requests()[0] == "/readyz anonymous" && !lab.path("ran").exists());
}

#[test]
fn an_expired_certificate_is_named_and_its_renewal_is_followed() {
    let lab = lab(1);
    let renew = |year| {
        lab.write(
            "pki/client.pem",
            <[_; 2]>::from(lab.ca.identity(year)).concat(),
        )
    };
    renew(2001);
    let proxy = lab.run(&[]);
    proxy.wait_for_log("certificate has expired");
    let _client = lab.client();
    renew(2050);
    wait_for_probe_by(&lab, "certificate");
    assert_eq!(
        proxy.metric("credential_expiry_timestamp_seconds"),
        2_524_608_000.0
    );
}

#[test]
fn probes_go_over_one_kept_connection() {
    let lab = lab(1);
    let _proxy = lab.run(&["--prefer", &lab.address(1).ip().to_string()]);
    lab.masters[0].stop_listening();
    wait_until("three more probes", || lab.masters[0].requests().len() >= 4);
}

#[test]
fn an_oversized_reply_fails_the_probe() {
    let lab = lab(1);
    lab.masters[0].set(Mode::Says(200, "x".repeat(1 << 20)));
    lab.launch(&[]).wait_for_log("the reply is over 64 KiB");
}
