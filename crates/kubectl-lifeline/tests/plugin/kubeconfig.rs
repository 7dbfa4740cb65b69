//! kubectl's ways to name a cluster and to sign in.

use std::fs;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::stand_in::{StandIn, TOKEN, file_with};

fn changed(cluster: &StandIn, change: impl FnOnce(&mut Value)) -> NamedTempFile {
    let mut config = serde_json::from_slice(&fs::read(&cluster.kubeconfig).unwrap()).unwrap();
    change(&mut config);
    file_with(config.to_string())
}

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

#[test]
fn files_are_merged_and_flags_go_over_them() {
    let cluster = StandIn::start(3, &[]);
    let header = |name: &str| {
        cluster.state().last_headers[name]
            .to_str()
            .unwrap()
            .to_string()
    };
    let more = file_with(
        "\u{feff}contexts:\r\n- {name: there, context: {cluster: it, user: other}}\r\n\
         users:\r\n- {name: other, user: {token: second}}\r\n",
    );
    let files = format!("/nowhere:{}:{}", path(&cluster.kubeconfig), path(&more));
    // Loopback is exempt, so nothing dials this.
    let environment = [
        ("KUBECONFIG", &*files),
        ("HTTPS_PROXY", "http://127.0.0.1:1"),
    ];
    let cases: [(&[&str], _, _); 5] = [
        (&["--context=there"], "authorization", "Bearer second"),
        (&["--user", "other"], "authorization", "Bearer second"),
        (&["--token=third"], "authorization", "Bearer third"),
        (&["--as=viewer"], "impersonate-user", "viewer"),
        (
            &["--as=viewer", "--as-group=ops"],
            "impersonate-group",
            "ops",
        ),
    ];
    for (flags, name, value) in cases {
        cluster
            .run_with(&[flags, &["status"]].concat(), &environment)
            .expect(0, &[]);
        assert_eq!(header(name), value);
    }
    cluster
        .run(&["status", "--tls-server-name=other"])
        .expect(1, &["certificate"]);
    cluster
        .run(&[
            "status",
            "--tls-server-name=other",
            "--insecure-skip-tls-verify",
        ])
        .expect(0, &[]);
    cluster
        .run(&["status", "-s", "127.0.0.1:1"])
        .expect(1, &["refused", "--server"]);
}

#[test]
fn an_exec_plugin_signs_in_and_what_it_prints_is_never_shown() {
    let cluster = StandIn::start(3, &[]);
    let credential = json!({"status": {"token": TOKEN}});
    for (script, code, words) in [
        (format!("echo '{credential}'"), 0, "healthy"),
        (
            format!("echo '{credential}'; exit 7"),
            1,
            "its exec plugin failed (exit status: 7)",
        ),
        (
            format!("echo {TOKEN}"),
            1,
            "its exec plugin printed no credentials",
        ),
    ] {
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]});
        let file = changed(&cluster, |config| {
            config["users"][0]["user"] = json!({"exec": exec})
        });
        cluster
            .run(&["status", "--kubeconfig", path(&file)])
            .expect(code, &[words]);
    }
}

#[test]
fn a_bad_kubeconfig_is_explained_and_never_quoted() {
    let cluster = StandIn::start(3, &[]);
    let broken = file_with(format!("users:\n- user: {{token: {TOKEN}\n  name: [\n"));
    cluster
        .run(&["status", "--kubeconfig", path(&broken)])
        .expect(1, &[path(&broken), "at line"]);
    cluster
        .run(&["status", "--kubeconfig=/nowhere"])
        .expect(1, &["/nowhere", "--kubeconfig"]);
    cluster
        .run(&["status", "--context=other"])
        .expect(1, &["other", "kubectl config view"]);
    let flags = [
        "status",
        "--client-certificate",
        path(&broken),
        "--client-key",
        path(&broken),
    ];
    cluster.run(&flags).expect(1, &["there is no certificate"]);
}

#[test]
fn kubectl_gets_completions_of_commands_and_flags() {
    let complete = |words: &[&str]| {
        let words = [&["complete", "--"], words].concat();
        StandIn::start(0, &[]).run(&words).expect(0, &[])
    };
    assert_eq!(complete(&["u"]), "undrain\n:4\n");
    assert_eq!(complete(&["drain", "--m"]), "--min-masters\n:4\n");
}
