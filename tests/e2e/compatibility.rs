//! Everything that a release has offered. A later one may add to these lists, and must take nothing
//! from them.

use std::collections::BTreeSet;
use std::process::Command;

use lifeline_testkit::{Finished, Mode, http, isolated};
use serde_json::Value;

use crate::docs::with_every_part;
use crate::{PROGRAM, lab};

/// Each is a flag of the commands with settings, and a key of the config. The value is a valid one.
const SETTINGS: [(&str, &str); 18] = [
    ("upstream", "api.cluster.example"),
    ("listen", "127.0.0.1:6443"),
    ("kubeconfig", "/etc/kubernetes/kubelet.conf"),
    ("admin", "off"),
    ("state-dir", "/var/lib/kube-lifeline"),
    ("prefer", "local"),
    ("discover-endpoints", "true"),
    ("load-balancer", "true"),
    ("rebalance", "10m"),
    ("observe-only", "true"),
    ("log-format", "json"),
    ("max-connections", "100"),
    ("nameserver", "127.0.0.53"),
    ("host-root", "/host"),
    ("fence", "false"),
    ("allow-bypass", "true"),
    ("shutdown-delay", "10s"),
    ("events", "false"),
];

/// With the least and the most that each takes.
const TIMINGS: [(&str, &str, &str); 6] = [
    ("probe-interval", "200ms", "5s"),
    ("unreachable-after", "500ms", "5s"),
    ("frozen-after", "2s", "5m"),
    ("fence-after", "0s", "5m"),
    ("retire-after", "1s", "1d"),
    ("drain", "1s", "1h"),
];

const COMMANDS_WITH_SETTINGS: [&str; 5] = ["run", "check-config", "doctor", "install", "manifest"];

/// Each command with the flags that are its own.
const COMMANDS: [(&str, &str); 13] = [
    ("run", "--config=FILE"),
    (
        "status",
        "--admin=127.0.0.1:7446 --config=FILE --json --watch",
    ),
    ("doctor", "--config=FILE --json"),
    ("install", "--dry-run --yes --join=control-plane"),
    ("uninstall", "--dry-run -y"),
    ("manifest", "--daemonset --image=NAME"),
    ("check-port", "127.0.0.1:6443"),
    ("generate", "FOLDER"),
    ("install", "--join=worker"),
    ("check-config", "--config=FILE --offline"),
    ("upgrade", "--admin=127.0.0.1:7446 --config=FILE --service"),
    // Installed units, and a running proxy of an earlier release, call these.
    ("mirror", "FOLDER --config=FILE"),
    ("can-take-over", "--config=FILE"),
];

const STATUS_FIELDS: &str = "
    version pid now started_at listen observe_only connections max_connections handshakes_abandoned
    diagnosis.health diagnosis.summary diagnosis.findings.cause diagnosis.findings.message diagnosis.findings.remedy
    backends.address backends.verdict backends.evidence backends.since backends.probe_seconds backends.connections
    backends.sources backends.usable backends.recovering backends.home
    upstreams.name upstreams.addresses upstreams.answered_at upstreams.next_lookup_at upstreams.problem
    upstreams.last_error upstreams.last_error_at upstreams.failures
    credentials.kubeconfig credentials.verified credentials.identity credentials.expires_at
    credentials.plugin_skipped credentials.problem
    events.at events.kind events.backend events.detail events.reason events.client
    queued_bytes diagnosis.notes backends.round_trip_seconds fence coverage
    upgrades.done upgrades.refused upgrades.at upgrades.problem
    missing behind_balancer backends.load_balancer
    backends.drained backends.steady_since drains.watching drains.problem drains.span_seconds drains.masters";

/// With the fence, and after `install`.
const FURTHER_STATUS_FIELDS: &str = "
    backends.flows fence.standing_by fence.active fence.problem fence.service fence.flows_reset fence.flows_detoured fence.detour fence.fenced fence.pods
    fence.forgone
    coverage.kubelet_problem coverage.fenced coverage.bypass_allowed coverage.service coverage.unprotected";

const DOCTOR_FIELDS: &str =
    "version level status findings.check findings.level findings.message findings.remedy";

const VERDICTS: &str = "ready,unknown,slow,unreachable,frozen,not ready,shutting down,retired,foreign,\
    not accepting,mtu blackhole,rejects node,odd answer,unroutable,queue full,drained";
const CUT_REASONS: &str = "unreachable,frozen,not ready,shutting down,retired,dead flow,drained,preferred,rebalance,\
    mtu blackhole,rejects node,stopping";

/// The name, the type, and a label with its values.
type Metric = (&'static str, &'static str, &'static str, &'static str);

const METRICS: [Metric; 36] = [
    (
        "kube_lifeline_backend_verdict",
        "gauge",
        "verdict",
        VERDICTS,
    ),
    ("kube_lifeline_backend_verdict", "gauge", "backend", ""),
    ("kube_lifeline_backend_connections", "gauge", "backend", ""),
    ("kube_lifeline_backend_home", "gauge", "backend", ""),
    ("kube_lifeline_backends_usable", "gauge", "", ""),
    ("kube_lifeline_connections", "gauge", "", ""),
    ("kube_lifeline_connections_limit", "gauge", "", ""),
    (
        "kube_lifeline_connections_accepted_total",
        "counter",
        "",
        "",
    ),
    (
        "kube_lifeline_connections_closed_total",
        "counter",
        "reason",
        CUT_REASONS,
    ),
    (
        "kube_lifeline_connections_closed_total",
        "counter",
        "reason",
        "finished,client reset,backend reset,no backend,over share",
    ),
    (
        "kube_lifeline_cuts_observed_total",
        "counter",
        "reason",
        CUT_REASONS,
    ),
    ("kube_lifeline_time_to_cut_seconds", "histogram", "", ""),
    (
        "kube_lifeline_dials_total",
        "counter",
        "result",
        "connected,refused,failed,abandoned",
    ),
    ("kube_lifeline_dial_retries_total", "counter", "", ""),
    ("kube_lifeline_hello_replays_total", "counter", "", ""),
    ("kube_lifeline_handshakes_abandoned", "gauge", "", ""),
    (
        "kube_lifeline_relayed_bytes_total",
        "counter",
        "to",
        "backend,client",
    ),
    (
        "kube_lifeline_probes_total",
        "counter",
        "result",
        "passed,denied,failed",
    ),
    ("kube_lifeline_probe_duration_seconds", "histogram", "", ""),
    ("kube_lifeline_probes_verified", "gauge", "", ""),
    (
        "kube_lifeline_credential_expiry_timestamp_seconds",
        "gauge",
        "",
        "",
    ),
    (
        "kube_lifeline_upstream_answer_age_seconds",
        "gauge",
        "upstream",
        "api.cluster.example:26443,endpoints,local",
    ),
    (
        "kube_lifeline_upstream_lookup_failures_total",
        "counter",
        "upstream",
        "",
    ),
    ("kube_lifeline_observe_only", "gauge", "", ""),
    ("kube_lifeline_log_lines_dropped_total", "counter", "", ""),
    ("kube_lifeline_build_info", "gauge", "version", ""),
    ("process_cpu_seconds_total", "counter", "", ""),
    ("process_resident_memory_bytes", "gauge", "", ""),
    ("process_open_fds", "gauge", "", ""),
    ("process_max_fds", "gauge", "", ""),
    ("process_start_time_seconds", "gauge", "", ""),
    (
        "kube_lifeline_backend_round_trip_seconds",
        "gauge",
        "backend",
        "",
    ),
    ("kube_lifeline_queued_bytes", "gauge", "", ""),
    (
        "kube_lifeline_probes_sent_total",
        "counter",
        "kind",
        "ping,readyz,read,handshake,eof,syn",
    ),
    ("kube_lifeline_config_in_force", "gauge", "", ""),
    (
        "kube_lifeline_upgrades_total",
        "counter",
        "result",
        "done,refused",
    ),
];

/// With the fence, and after `install`.
const FURTHER_METRICS: [Metric; 12] = [
    ("kube_lifeline_fence_working", "gauge", "", ""),
    ("kube_lifeline_fence_standing_by", "gauge", "", ""),
    ("kube_lifeline_fence_detour_working", "gauge", "", ""),
    ("kube_lifeline_fence_pods_out_of_reach", "gauge", "", ""),
    ("kube_lifeline_backend_flows", "gauge", "backend", ""),
    ("kube_lifeline_backend_fenced", "gauge", "backend", ""),
    ("kube_lifeline_fence_flows_reset_total", "counter", "", ""),
    (
        "kube_lifeline_fence_flows_detoured_total",
        "counter",
        "",
        "",
    ),
    ("kube_lifeline_kubelet_protected", "gauge", "", ""),
    ("kube_lifeline_bypass_allowed", "gauge", "", ""),
    ("kube_lifeline_state_writable", "gauge", "", ""),
    ("kube_lifeline_mirror_working", "gauge", "", ""),
];

/// The arguments before `--help` are still parsed, so this tries a command line without carrying it
/// out.
fn parse_only(words: &[&str]) -> Finished {
    Finished::of(Command::new(PROGRAM).args(words).arg("--help"))
}

/// Every field as a dotted path, with the items of a list under the list's own name.
fn fields(value: &Value, prefix: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for item in value.as_array().into_iter().flatten() {
        found.extend(fields(item, prefix));
    }
    for (name, inner) in value.as_object().into_iter().flatten() {
        found.insert(format!("{prefix}{name}"));
        found.extend(fields(inner, &format!("{prefix}{name}.")));
    }
    found
}

#[track_caller]
fn assert_has_fields(json: &str, wanted: &str) {
    let found = fields(&serde_json::from_str(json).unwrap(), "");
    for field in wanted.split_whitespace() {
        assert!(found.contains(field), "{field} is gone");
    }
}

#[test]
fn every_command_and_flag_is_still_taken() {
    for (command, flags) in COMMANDS {
        let words: Vec<_> = [command].into_iter().chain(flags.split(' ')).collect();
        parse_only(&words).expect(0, &["Usage"]);
        parse_only(&[command, "--no-such-flag"]).expect(2, &["--no-such-flag"]);
    }
    for command in COMMANDS_WITH_SETTINGS {
        for (name, value) in SETTINGS {
            parse_only(&[command, &format!("--{name}={value}")]).expect(0, &["Usage"]);
        }
        parse_only(&[
            command,
            "--discover-endpoints",
            "--load-balancer",
            "--observe-only",
            "--fence",
            "--allow-bypass",
            "--prefer=nearest",
        ])
        .expect(0, &["Usage"]);
    }
    parse_only(&["before-kubelet"]).expect(0, &["Usage"]);
    Finished::of(Command::new(PROGRAM).arg("--version")).expect(0, &["kube-lifeline "]);
}

#[test]
fn every_config_key_is_still_taken() {
    let lab = lab(1);
    let settings: String = SETTINGS
        .map(|(key, value)| format!("{key}: {value}\n"))
        .concat();
    let least = TIMINGS.map(|(key, least, _)| format!("  {key}: {least}\n"));
    let most = TIMINGS.map(|(key, _, most)| format!("  {key}: {most}\n"));
    for timings in [least, most] {
        lab.write(
            "config.yaml",
            format!("{settings}timings:\n{}", timings.concat()),
        );
        // The flags win over every address and path in the file, so this stays inside the lab.
        let report = lab.command("doctor", &["--upstream", &lab.address(1).to_string()]);
        assert!(
            report.output.contains("the settings are valid"),
            "{report:?}"
        );
    }
}

#[test]
fn every_exit_code_keeps_its_meaning() {
    let lab = lab(2);
    let status = || crate::commands::status(&lab, &[]).code;
    let doctor = || lab.command("doctor", &[]).code;
    assert_eq!((status(), doctor()), (5, 0));
    assert_eq!(
        lab.command("run", &["--listen", &lab.address(1).to_string()])
            .code,
        1
    );
    assert_eq!(lab.command("run", &["--config", "/nowhere.yaml"]).code, 2);

    let proxy = lab.run(&[]);
    assert_eq!(status(), 0);
    // An idle backend is probed too rarely to wait for, so each gets a client.
    let mut clients = Vec::new();
    for (usable, code) in [(1, 3), (0, 4)] {
        let client = lab.client();
        lab.master(client.backend).set(Mode::failing("etcd"));
        clients.push(client);
        proxy.wait_for_usable(usable);
        assert_eq!((status(), doctor()), (code, code));
    }
}

#[test]
fn every_route_and_json_field_is_still_there() {
    let lab = lab(1);
    // With no credentials there is a finding to look at.
    lab.write("kubelet.conf", lab.kubeconfig("tokenFile: missing"));
    let _proxy = lab.run(&[]);
    for route in ["/livez", "/readyz", "/metrics", "/status"] {
        assert_eq!(http(lab.admin, &format!("GET {route}")).unwrap().0, 200);
    }
    assert_has_fields(&http(lab.admin, "GET /status").unwrap().1, STATUS_FIELDS);
    assert_has_fields(
        &crate::commands::status(&lab, &["--json"]).output,
        STATUS_FIELDS,
    );
    assert_has_fields(&lab.command("doctor", &["--json"]).output, DOCTOR_FIELDS);
}

#[test]
fn every_metric_and_label_value_is_still_there() {
    let lab = lab(1);
    let metrics = lab
        .run(&["--discover-endpoints", "--prefer", "local"])
        .metrics();
    assert_has_metrics(&metrics, &METRICS);
}

#[test]
fn every_field_and_metric_of_the_fence_and_of_install_is_still_there() {
    isolated(|| {
        let lab = lab(1);
        let proxy = with_every_part(&lab);
        assert_has_fields(&proxy.status().to_string(), FURTHER_STATUS_FIELDS);
        assert_has_metrics(&proxy.metrics(), &FURTHER_METRICS);
    });
}

#[track_caller]
fn assert_has_metrics(metrics: &str, wanted: &[Metric]) {
    for (name, kind, label, values) in wanted {
        assert!(
            metrics.contains(&format!("# TYPE {name} {kind}\n")),
            "{name} is gone"
        );
        if label.is_empty() {
            continue;
        }
        for value in values.split(',') {
            let closing_quote = if value.is_empty() { "" } else { "\"" };
            let pair = format!("{label}=\"{value}{closing_quote}");
            let has_pair =
                |line: &str| line.starts_with(&format!("{name}{{")) && line.contains(&pair);
            assert!(metrics.lines().any(has_pair), "{name} has lost {pair}");
        }
    }
}
