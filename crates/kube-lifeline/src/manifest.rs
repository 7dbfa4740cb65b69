//! `manifest`: prints a static pod or a DaemonSet that fits this host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lifeline_policy::Prefer;
use lifeline_proxy::api::{Kubeconfig, KubeconfigError, USUAL_PATHS};
use serde_json::Value;

use crate::cli::ManifestArgs;
use crate::config::{Address, Choices, LISTEN_ELSEWHERE, Preference, Target};
use crate::error::Error;
use crate::{port, screen};

const IMAGE: &str = concat!("localhost/kube-lifeline:", env!("CARGO_PKG_VERSION"));
const HOST_ROOT: &str = "/host";
/// Apart from the systemd unit's, which belongs to another user.
const STATE_DIR: &str = "/var/lib/kube-lifeline-pod";
const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
const RESOLVED: &str = "/run/systemd/resolve";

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

pub(crate) fn print(args: &ManifestArgs) -> Result<(), Error> {
    let mut choices = args.choices.clone();
    let root = choices.host_root().to_owned();
    let (listen, why) = match choices.listen.first() {
        Some(address) => (address.0, "--listen says so".into()),
        None if args.daemonset => {
            (LISTEN_ELSEWHERE, "a DaemonSet runs on masters too, where the apiserver has 6443".into())
        }
        None => port::choose(&root),
    };
    choices.listen.extend(choices.listen.is_empty().then_some(Address(listen)));
    if !args.daemonset {
        choices.listen().into_iter().try_for_each(|address| port::check_unclaimed(address, &root))?;
        choices.prefer.get_or_insert(Preference(Prefer::Local));
    }

    let kubeconfig = Kubeconfig::load(choices.kubeconfig.as_deref());
    if choices.upstream.is_empty() {
        choices.upstream.push(Target(server_of(&kubeconfig, &choices)?));
    }
    let path = Kubeconfig::locate(choices.kubeconfig.as_deref()).unwrap_or_else(|_| USUAL_PATHS[0].into());
    let path = std::path::absolute(&path).unwrap_or(path);
    let mut mounts = mounts(&path, kubeconfig.as_ref().ok(), &root);
    // Left to itself, the proxy also finds the bootstrap kubeconfig, and later the real one.
    choices.kubeconfig = choices.kubeconfig.and(Some(path));
    let state = choices.state_dir.get_or_insert(STATE_DIR.into()).clone();
    mounts.push(Mount { host: state.clone(), pod: state, read_only: false });
    choices.host_root = Some(HOST_ROOT.into());

    let (head, indent) = if args.daemonset { (DAEMON_SET, "      ") } else { (STATIC_POD, "  ") };
    let spec: String =
        pod_spec(&choices, args.image.as_deref(), &mounts).lines().map(|line| format!("{indent}{line}\n")).collect();
    screen::print(&format!("# The proxy listens on {listen}: {why}.\n{head}{spec}"));
    Ok(())
}

fn server_of(
    kubeconfig: &Result<Kubeconfig, KubeconfigError>,
    choices: &Choices,
) -> Result<lifeline_proxy::discovery::Upstream, Error> {
    let help = "name the masters with --upstream";
    match kubeconfig {
        Ok(it) if choices.resolver(choices.listen()).is_the_proxy(&it.server) => {
            Err(Error::new(format!("the server in {} is the proxy itself", it.path.display()), help))
        }
        Ok(it) => Ok(it.server.clone()),
        Err(error) => Err(Error::new(Error::from_advice(error).what, help)),
    }
}

struct Mount {
    host: PathBuf,
    pod: PathBuf,
    read_only: bool,
}

/// Folders, never files: a mounted file stays the old one when another is renamed over it.
fn mounts(path: &Path, kubeconfig: Option<&Kubeconfig>, root: &Path) -> Vec<Mount> {
    let files = kubeconfig.into_iter().flat_map(Kubeconfig::files).chain([path]);
    let with_targets = files.flat_map(|file| [std::path::absolute(file).ok(), file.canonicalize().ok()]).flatten();
    let folders: BTreeSet<_> =
        with_targets.filter_map(|file| file.parent().map(PathBuf::from)).chain([KUBELET_PKI.into()]).collect();
    let outermost =
        folders.iter().filter(|folder| !folders.iter().any(|other| other != *folder && folder.starts_with(other)));

    let resolv_conf = root.join("etc/resolv.conf").canonicalize().ok().filter(|target| target.starts_with("/run"));
    let resolver = resolv_conf.as_deref().and_then(Path::parent).unwrap_or(RESOLVED.as_ref());
    let under_root = ["/etc".as_ref(), resolver].map(|host: &Path| Mount {
        host: host.into(),
        pod: format!("{HOST_ROOT}{}", host.display()).into(),
        read_only: true,
    });
    under_root
        .into_iter()
        .chain(outermost.map(|it| Mount { host: it.clone(), pod: it.clone(), read_only: true }))
        .collect()
}

/// As a JSON string, with what YAML also takes for a line break escaped.
pub(crate) fn quoted(text: &str) -> String {
    let escape = |it: char| {
        if matches!(it, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}') {
            format!("\\u{:04x}", u32::from(it))
        } else {
            it.into()
        }
    };
    Value::from(text).to_string().chars().map(escape).collect()
}

fn pod_spec(choices: &Choices, image: Option<&str>, mounts: &[Mount]) -> String {
    let mut args = String::new();
    for (flag, values) in choices.entries() {
        for value in values.as_array().map_or(std::slice::from_ref(&values), Vec::as_slice) {
            let value = value.as_str().map_or_else(|| value.to_string(), String::from);
            // The kubelet would expand $(NAME).
            args += &format!("  - {}\n", quoted(&format!("--{flag}={}", value.replace('$', "$$"))));
        }
    }
    let liveness = choices.admin().map_or(String::new(), |admin| {
        let host = if admin.ip().is_unspecified() { String::new() } else { format!("host: \"{}\", ", admin.ip()) };
        format!(
            "  livenessProbe:\n    httpGet: {{{host}port: {}, path: /livez}}\n    timeoutSeconds: 5\n",
            admin.port()
        )
    });
    let (mut volume_mounts, mut volumes) = (String::new(), String::new());
    for (index, Mount { host, pod, read_only }) in mounts.iter().enumerate() {
        let [host, pod] = [host, pod].map(|path| quoted(&path.to_string_lossy()));
        volume_mounts += &format!("  - {{name: host-{index}, mountPath: {pod}, readOnly: {read_only}}}\n");
        volumes += &format!("- name: host-{index}\n  hostPath: {{path: {host}, type: DirectoryOrCreate}}\n");
    }
    let (pull, image) = (if image.is_some() { "IfNotPresent" } else { "Never" }, quoted(image.unwrap_or(IMAGE)));
    format!(
        "priorityClassName: system-node-critical
hostNetwork: true
dnsPolicy: Default
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: 5
containers:
- name: kube-lifeline
  image: {image}
  imagePullPolicy: {pull}
  args:
  - run
{args}  resources:
    requests: {{cpu: 10m, memory: 16Mi}}
{liveness}  securityContext:
    # Root owns the kubelet's key. With no capabilities, it reads only what it owns.
    runAsUser: 0
    allowPrivilegeEscalation: false
    capabilities: {{drop: [ALL]}}
    readOnlyRootFilesystem: true
    seccompProfile: {{type: RuntimeDefault}}
  volumeMounts:
{volume_mounts}volumes:
{volumes}"
    )
}
