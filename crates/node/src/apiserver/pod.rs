//! Reads from a static pod's manifest where its apiserver will listen.

use std::net::{IpAddr, Ipv6Addr};

use lifeline_files::yaml;
use serde::{Deserialize, Serialize};

const PROGRAM: &str = "kube-apiserver";
const BIND_ADDRESS: &str = "--bind-address";
const SECURE_PORT: &str = "--secure-port";
const DEFAULT_PORT: u16 = 6443;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Claim {
    /// `None` for the node's own address, which the kubelet fills in.
    pub(crate) ip: Option<IpAddr>,
    pub(crate) port: u16,
    pub(crate) advertises: Option<IpAddr>,
}

#[derive(Debug, PartialEq)]
pub(super) enum ManifestKind {
    Claims(Claim),
    /// It may be meant as an apiserver's, but has a typo or a value that only the pod will know.
    Unclear,
    Other,
}

#[derive(Default, Deserialize)]
struct Pod {
    spec: Spec,
}

#[derive(Default, Deserialize)]
struct Spec {
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: Option<String>,
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Variable {
    name: String,
    value: Option<String>,
    value_from: Option<serde_json::Value>,
}

enum Value<'a> {
    Absent,
    Text(&'a str),
    NodeAddress,
}

/// `stem` is the file's name up to its first dot.
pub(super) fn read(stem: &str, text: &str) -> ManifestKind {
    let is_named_so = stem.ends_with("apiserver");
    if !is_named_so && !text.contains(PROGRAM) {
        return ManifestKind::Other;
    }
    let pod: Pod = yaml::parse_as_kubernetes(text).unwrap_or_default();
    let containers = &pod.spec.containers;
    let by_file_name = containers.first().filter(|_| is_named_so);
    let runs_it = containers.iter().find(|each| each.runs_apiserver());
    match runs_it.or(by_file_name).map(Container::claim) {
        Some(Some(claim)) => ManifestKind::Claims(claim),
        None if !is_named_so => ManifestKind::Other,
        _ => ManifestKind::Unclear,
    }
}

impl Container {
    /// The whole command line may be inside one `sh -c` script.
    fn words(&self) -> Vec<&str> {
        let arguments = self.command.iter().chain(&self.args).flatten();
        let words = arguments.flat_map(|argument| argument.split([' ', '\n', '=', '"', '\'']));
        words.filter(|word| !word.is_empty()).collect()
    }

    fn runs_apiserver(&self) -> bool {
        let is_program = |word: &&str| word.rsplit('/').next() == Some(PROGRAM);
        self.name.as_deref() == Some(PROGRAM) || self.words().iter().any(is_program)
    }

    fn claim(&self) -> Option<Claim> {
        let words = self.words();
        // With either typo the apiserver does not start, though it would seem to take the defaults.
        if words.is_empty() || words.iter().any(|word| is_misspelt(word)) {
            return None;
        }
        let ip = match self.flag(BIND_ADDRESS)? {
            Value::Absent => Some(Ipv6Addr::UNSPECIFIED.into()),
            Value::Text(text) => Some(text.parse().ok()?),
            Value::NodeAddress => None,
        };
        let port = match self.flag(SECURE_PORT)? {
            Value::Absent => DEFAULT_PORT,
            Value::Text(text) => text.parse().ok()?,
            Value::NodeAddress => return None,
        };
        let advertises = match self.flag("--advertise-address") {
            Some(Value::Text(text)) => text.parse().ok(),
            _ => None,
        };
        Some(Claim {
            ip,
            port,
            advertises,
        })
    }

    /// The last value that the command line gives `flag`. `None` if it cannot be known here.
    fn flag(&self, flag: &str) -> Option<Value<'_>> {
        let words = self.words();
        // The apiserver takes an underscore for a hyphen.
        let mut pairs = words.windows(2);
        let Some(pair) = pairs.rfind(|pair| pair[0].replace('_', "-") == flag) else {
            return Some(Value::Absent);
        };
        // The kubelet expands $(NAME), and a shell the other forms.
        let Some(reference) = pair[1].strip_prefix('$') else {
            return Some(Value::Text(pair[1]));
        };
        let name = reference.trim_matches(['(', ')', '{', '}']);
        let variable = self.env.iter().flatten().rfind(|each| each.name == name)?;
        if let Some(value) = &variable.value {
            return Some(Value::Text(value));
        }
        let field = variable.value_from.as_ref()?["fieldRef"]["fieldPath"].as_str()?;
        matches!(field, "status.hostIP" | "status.podIP").then_some(Value::NodeAddress)
    }
}

fn is_misspelt(word: &str) -> bool {
    let word = word.replace('_', "-");
    let is_near = |flag: &&str| (1..=2).contains(&strsim::levenshtein(&word, flag));
    // Two letters from --secure-port, and a real flag of old apiservers.
    word != "--insecure-port" && [BIND_ADDRESS, SECURE_PORT].iter().any(is_near)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(ip: &str, port: u16) -> ManifestKind {
        ManifestKind::Claims(Claim {
            ip: ip.parse().ok(),
            port,
            advertises: None,
        })
    }

    #[test]
    fn a_claim_is_read_as_the_kubelet_and_the_apiserver_would_read_it() {
        let env = "env: [{name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}, \
                   {name: PORT, value: '443'}, {name: SECRET, valueFrom: {secretKeyRef: {}}}]";
        for (flags, reading) in [
            ("--insecure-port=0", claims("::", 6443)),
            ("--secure-port=1 --secure_port 443", claims("::", 443)),
            ("--bind-address=10.0.0.1", claims("10.0.0.1", 6443)),
            ("--bind-address=$(HOST_IP)", claims("the node's", 6443)),
            ("--secure-port=${PORT}", claims("::", 443)),
            ("--bind-address=$(SECRET)", ManifestKind::Unclear),
            ("--bind-address=$(UNSET)", ManifestKind::Unclear),
            ("--bind-address=10.0.0", ManifestKind::Unclear),
            ("--bind-adress=10.0.0.1", ManifestKind::Unclear),
            ("-secure-port=443", ManifestKind::Unclear),
        ] {
            let command = format!("command: [sh, -c, 'exec /bin/kube-apiserver {flags}']");
            let pod = format!("spec: {{containers: [{{name: log}}, {{{command}, {env}}}]}}");
            assert_eq!(read("control-plane", &pod), reading, "{flags}");
        }
    }

    #[test]
    fn only_a_file_that_is_named_for_the_apiserver_can_count_as_its_broken_manifest() {
        let health = "spec: {containers: [{command: [/kube-apiserver-healthcheck]}]}";
        assert_eq!(
            read("kube-apiserver-healthcheck", health),
            ManifestKind::Other
        );
        for broken in [
            "",
            "spec: [kube-apiserver",
            "spec: {containers: [{comand: []}]}",
        ] {
            assert_eq!(read("bootstrap-apiserver", broken), ManifestKind::Unclear);
            assert_eq!(read("etcd", broken), ManifestKind::Other);
        }
    }
}
