//! The YAML of the pod.

use std::net::SocketAddr;

use lifeline_files::MIRROR_VARIABLE;
use lifeline_node::fence::POD_USER;
use serde_json::Value;

use super::mounts::Mount;
use crate::config::Config;
use crate::run::USER_VARIABLE;

const IMAGE: &str = concat!("localhost/kube-lifeline:", env!("CARGO_PKG_VERSION"));

const FENCE_CAPABILITIES: &str = "{drop: [ALL], add: [NET_ADMIN, NET_RAW, BPF, SETUID, SETGID]}";

/// What the fence adds to a pod, for each place in it.
#[derive(Default)]
struct FenceParts {
    pod: &'static str,
    variable: String,
    mounts: &'static str,
    volumes: &'static str,
}

impl FenceParts {
    fn new() -> FenceParts {
        FenceParts {
            pod: "# The fence finds idle pods' sockets in /proc.\nhostPID: true\n",
            variable: format!("  - {{name: {USER_VARIABLE}, value: \"{POD_USER}\"}}\n"),
            mounts: "  - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
  - {name: pod-names, mountPath: /var/log/containers, readOnly: true}
",
            volumes: "- name: cgroups
  hostPath: {path: /sys/fs/cgroup}
# It holds only links, whose targets are not mounted.
- name: pod-names
  hostPath: {path: /var/log/containers, type: DirectoryOrCreate}
",
        }
    }
}

const STATIC_POD: &str = "apiVersion: v1
kind: Pod
metadata:
  name: kube-lifeline
  namespace: kube-system
  labels: {app.kubernetes.io/name: kube-lifeline}
spec:
  # A static pod's class name is not resolved to a number before the kubelet needs one.
  priority: 2000001000
";

const DAEMON_SET: &str = "apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-lifeline
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kube-lifeline-daemonset}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kube-lifeline-daemonset}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
      - operator: Exists
";

pub(super) fn static_pod(spec: &str) -> String {
    format!("{STATIC_POD}{}", textwrap::indent(spec, "  "))
}

pub(super) fn daemon_set(spec: &str) -> String {
    format!("{DAEMON_SET}{}", textwrap::indent(spec, "      "))
}

/// As a JSON string, with what YAML also takes for a line break escaped.
fn quoted(text: &str) -> String {
    let escape = |character| match character {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    Value::from(text).to_string().chars().map(escape).collect()
}

/// One list item for each flag.
fn arguments(config: &Config) -> String {
    let mut lines = String::new();
    for (flag, value) in config.entries() {
        let values = match value {
            Value::Array(values) => values,
            value => vec![value],
        };
        for value in values {
            let text = match value {
                Value::String(text) => text,
                other => other.to_string(),
            };
            // The kubelet would expand $(NAME).
            let argument = format!("--{flag}={}", text.replace('$', "$$"));
            lines += &format!("  - {}\n", quoted(&argument));
        }
    }
    lines
}

fn liveness_probe(admin: SocketAddr) -> String {
    let host = if admin.ip().is_unspecified() {
        String::new()
    } else {
        format!("host: \"{}\", ", admin.ip())
    };
    let port = admin.port();
    format!(
        "  livenessProbe:
    httpGet: {{{host}port: {port}, path: /livez}}
    timeoutSeconds: 5
"
    )
}

/// The list items of a container's `volumeMounts`, and of the pod's `volumes`.
fn volumes(name: &str, mounts: &[Mount]) -> (String, String) {
    let mut volume_mounts = String::new();
    let mut volumes = String::new();
    for (index, mount) in mounts.iter().enumerate() {
        let host = quoted(&mount.host.to_string_lossy());
        let pod = quoted(&mount.pod.to_string_lossy());
        let read_only = mount.read_only;
        volume_mounts +=
            &format!("  - {{name: {name}-{index}, mountPath: {pod}, readOnly: {read_only}}}\n");
        volumes += &format!(
            "- name: {name}-{index}\n  hostPath: {{path: {host}, type: DirectoryOrCreate}}\n"
        );
    }
    (volume_mounts, volumes)
}

fn security_context(remark: &str, capabilities: &str) -> String {
    format!(
        "  securityContext:
    # {remark}.
    runAsUser: 0
    allowPrivilegeEscalation: false
    capabilities: {capabilities}
    readOnlyRootFilesystem: true
    seccompProfile: {{type: RuntimeDefault}}
"
    )
}

/// The proxy gets `state`, and only the mirror gets `originals`.
pub(super) fn spec(
    config: &Config,
    image: Option<&str>,
    state: Mount,
    originals: &[Mount],
) -> String {
    let args = arguments(config);
    let mut sources = Config::default();
    sources.kubeconfig.clone_from(&config.kubeconfig);
    sources.host_root.clone_from(&config.host_root);
    let mirror_args = arguments(&sources);
    let grace = config.shutdown_delay().as_secs() + 5;
    let variable = MIRROR_VARIABLE;
    let liveness = config.admin().map(liveness_probe).unwrap_or_default();
    let (state_mount, state_volume) = volumes("state", &[state]);
    let (host_mounts, host_volumes) = volumes("host", originals);
    // The default image comes from an archive, and is in no registry.
    let pull = if image.is_some() {
        "IfNotPresent"
    } else {
        "Never"
    };
    let no_capability = "{drop: [ALL]}";
    let security = if config.fence() {
        let remark =
            "Each process becomes a user of its own, and only the helper keeps the first three";
        security_context(remark, FENCE_CAPABILITIES)
    } else {
        security_context("Root owns the copies and the state folder", no_capability)
    };
    let mirror_security = security_context("Root owns the kubelet's key", no_capability);
    let FenceParts {
        pod: host_pid,
        variable: user,
        mounts: fence_mounts,
        volumes: fence_volumes,
    } = config.fence().then(FenceParts::new).unwrap_or_default();
    let image = quoted(image.unwrap_or(IMAGE));
    format!(
        "priorityClassName: system-node-critical
hostNetwork: true
{host_pid}dnsPolicy: Default
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {grace}
containers:
- name: kube-lifeline
  image: {image}
  imagePullPolicy: {pull}
  args:
  - run
{args}  env:
  - {{name: {variable}, value: /mirror}}
{user}  resources:
    requests: {{cpu: 10m, memory: 16Mi}}
{liveness}{security}  volumeMounts:
  - {{name: mirror, mountPath: /mirror, readOnly: true}}
{state_mount}{fence_mounts}# It copies the few files that the proxy needs, so that the proxy cannot read those beside them.
- name: mirror
  image: {image}
  imagePullPolicy: {pull}
  args:
  - mirror
  - /mirror
{mirror_args}  resources:
    requests: {{cpu: 1m, memory: 4Mi}}
{mirror_security}  volumeMounts:
  - {{name: mirror, mountPath: /mirror}}
{host_mounts}volumes:
- name: mirror
  emptyDir: {{medium: Memory}}
{state_volume}{fence_volumes}{host_volumes}"
    )
}
