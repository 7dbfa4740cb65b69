//! The parts of a kubeconfig's current context that the proxy uses.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use crate::names::{BadUpstream, Upstream};
use lifeline_files::Host;
use lifeline_files::yaml::{self, Spanned};
use lifeline_problem::Problem;

/// Where kubeadm and Kubespray, kops, RKE, RKE2 and k3s keep the kubelet's, and last what it
/// bootstraps from.
pub const USUAL_PATHS: [&str; 7] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/ssl/kubecfg-kube-node.yaml",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/etc/kubernetes/bootstrap-kubelet.conf",
    "/var/lib/kubelet/bootstrap-kubeconfig",
];

/// Debian's, Red Hat's, SUSE's and Alpine's.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(Debug)]
pub enum KubeconfigError {
    NotFound,
    /// This process reads copies, and nothing has made any.
    NoMirror,
    Unreadable {
        path: PathBuf,
        source: io::Error,
    },
    Invalid {
        path: PathBuf,
        line: u64,
        fault: KubeconfigFault,
    },
}

#[derive(Debug)]
pub enum KubeconfigFault {
    Malformed,
    NoContext,
    NoServer,
    BadServer(BadUpstream),
    NotBase64,
}

impl From<KubeconfigError> for Problem {
    fn from(error: KubeconfigError) -> Problem {
        match error {
            KubeconfigError::NoMirror => Problem::new(
                "nothing copies the kubeconfig for the proxy",
                "run `systemctl start kube-lifeline-mirror`",
            ),
            KubeconfigError::NotFound => Problem::new(
                "no kubeconfig at the kubelet's usual paths",
                "name one with --kubeconfig",
            ),
            KubeconfigError::Unreadable { path, source } => Problem::new(
                format!("cannot read {}: {source}", path.display()),
                "check the path and who may read it",
            ),
            KubeconfigError::Invalid { path, line, fault } => {
                Problem::from(fault).about(format!("{}:{line}", path.display()))
            }
        }
    }
}

impl From<KubeconfigFault> for Problem {
    fn from(fault: KubeconfigFault) -> Problem {
        let (what, help) = match fault {
            KubeconfigFault::BadServer(bad) => return bad.into(),
            KubeconfigFault::Malformed => (
                "this is not a kubeconfig's YAML or JSON",
                "`kubectl config view` says more",
            ),
            KubeconfigFault::NoContext => (
                "current-context names no context",
                "set it with `kubectl config use-context`",
            ),
            KubeconfigFault::NoServer => (
                "the current context has no cluster with a server",
                "add one with `kubectl config set-cluster`",
            ),
            KubeconfigFault::NotBase64 => (
                "this value is not base64",
                "encode the PEM file with `base64 -w0`",
            ),
        };
        Problem::new(what, help)
    }
}

/// It has no `Debug`, because it can hold a key or a token.
pub struct Kubeconfig {
    pub path: PathBuf,
    /// Where the files that it names are read.
    pub(crate) host: Host,
    pub server: Upstream,
    /// Where the server's value stands in the text, in bytes.
    pub server_span: Range<usize>,
    pub tls_server_name: Option<String>,
    pub tls_server_name_span: Option<Range<usize>>,
    /// Whether it names a forward proxy, which a Go client then uses even for loopback.
    pub has_proxy_url: bool,
    pub(crate) ca: Option<Material>,
    pub(crate) certificate: Option<Material>,
    pub(crate) key: Option<Material>,
    pub(crate) token: Option<Material>,
    pub(crate) uses_plugin: bool,
    /// `insecure-skip-tls-verify`.
    pub insecure: bool,
}

pub(crate) enum Material {
    Inline(Vec<u8>),
    File(PathBuf),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    current_context: Option<Spanned<Option<String>>>,
    contexts: Option<Vec<Named<Context>>>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: Option<String>,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    value: Option<T>,
}

#[derive(Deserialize)]
struct Context {
    cluster: Option<String>,
    user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: Option<Spanned<String>>,
    #[serde(default, deserialize_with = "even_if_null")]
    tls_server_name: Option<Spanned<Option<String>>>,
    insecure_skip_tls_verify: Option<bool>,
    proxy_url: Option<String>,
    certificate_authority: Option<String>,
    certificate_authority_data: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    client_certificate: Option<String>,
    client_certificate_data: Option<Spanned<String>>,
    client_key: Option<String>,
    client_key_data: Option<Spanned<String>>,
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<String>,
    exec: Option<IgnoredAny>,
    auth_provider: Option<IgnoredAny>,
}

/// The entry of that name or, with no name to go by, the only entry.
fn pick<T>(entries: Option<Vec<Named<T>>>, name: Option<&str>) -> Option<T> {
    let mut entries = entries?;
    match name.filter(|name| !name.is_empty()) {
        Some(name) => {
            entries
                .into_iter()
                .find(|entry| entry.name.as_deref() == Some(name))?
                .value
        }
        None if entries.len() == 1 => entries.pop()?.value,
        None => None,
    }
}

/// A key whose value is null is still there to be edited.
fn even_if_null<'de, D: Deserializer<'de>>(
    value: D,
) -> Result<Option<Spanned<Option<String>>>, D::Error> {
    Spanned::deserialize(value).map(Some)
}

fn span<T>(value: &Spanned<T>) -> Range<usize> {
    let span = value.referenced.span();
    let start = span.byte_offset().unwrap_or(0) as usize;
    start..start + span.byte_len().unwrap_or(0) as usize
}

/// With no CA named, Go trusts those of the system.
fn system_roots() -> Option<Material> {
    let mut bundles = SYSTEM_BUNDLES.iter().map(PathBuf::from);
    bundles.find(|path| path.exists()).map(Material::File)
}

fn non_empty(value: Option<String>) -> Option<String> {
    value.filter(|text| !text.is_empty())
}

/// The path of the kubeconfig that is being parsed.
struct Origin<'a>(&'a Path);

impl Origin<'_> {
    fn invalid(&self, line: u64, fault: KubeconfigFault) -> KubeconfigError {
        KubeconfigError::Invalid {
            path: self.0.into(),
            line,
            fault,
        }
    }

    /// A relative name counts from the kubeconfig's own folder.
    fn file(&self, name: Option<String>) -> Option<Material> {
        let folder = self.0.with_file_name("");
        Some(Material::File(folder.join(non_empty(name)?)))
    }

    /// Inline data wins over a file.
    fn material(
        &self,
        data: Option<Spanned<String>>,
        file: Option<String>,
    ) -> Result<Option<Material>, KubeconfigError> {
        let Some(data) = data.filter(|data| !data.value.is_empty()) else {
            return Ok(self.file(file));
        };
        let unwrapped: String = data.value.split_whitespace().collect();
        match BASE64_STANDARD.decode(unwrapped) {
            Ok(bytes) => Ok(Some(Material::Inline(bytes))),
            Err(_) => Err(self.invalid(data.referenced.line(), KubeconfigFault::NotBase64)),
        }
    }
}

impl Kubeconfig {
    /// The given path, or else the first of the usual ones that exists.
    pub fn locate(given: Option<&Path>, host: &Host) -> Result<PathBuf, KubeconfigError> {
        let usual = || {
            USUAL_PATHS
                .iter()
                .map(PathBuf::from)
                .find(|path| host.readable(path).exists())
        };
        given
            .map(PathBuf::from)
            .or_else(usual)
            .ok_or(KubeconfigError::NotFound)
    }

    /// This blocks.
    pub fn load(given: Option<&Path>, host: &Host) -> Result<Kubeconfig, KubeconfigError> {
        let read = |path: PathBuf| match host.read_text(&path) {
            Ok(text) => Ok((path, text)),
            Err(source) => Err(KubeconfigError::Unreadable { path, source }),
        };
        let lacks_mirror = host.mirror.as_ref().is_some_and(|folder| !folder.exists());
        match Kubeconfig::locate(given, host).and_then(read) {
            Ok((path, text)) => Ok(Kubeconfig {
                host: host.clone(),
                ..Kubeconfig::parse(&path, &text)?
            }),
            Err(_) if lacks_mirror => Err(KubeconfigError::NoMirror),
            Err(error) => Err(error),
        }
    }

    pub fn parse(path: &Path, text: &str) -> Result<Kubeconfig, KubeconfigError> {
        let origin = Origin(path);
        // The parser's own message can quote a secret, so only its line is kept.
        let document: Document = yaml::parse_as_kubernetes(text)
            .map_err(|error| origin.invalid(error.line, KubeconfigFault::Malformed))?;

        let (current, line) = match document.current_context {
            Some(current) => (current.value, current.referenced.line()),
            None => (None, 1),
        };
        let context = pick(document.contexts, current.as_deref())
            .ok_or_else(|| origin.invalid(line, KubeconfigFault::NoContext))?;
        let cluster = pick(document.clusters, context.cluster.as_deref()).unwrap_or_default();
        let server = cluster
            .server
            .ok_or_else(|| origin.invalid(line, KubeconfigFault::NoServer))?;
        let upstream = Upstream::from_server(&server.value).map_err(|bad| {
            origin.invalid(server.referenced.line(), KubeconfigFault::BadServer(bad))
        })?;
        // A context with no user is anonymous, even if the file has just one.
        let user = match non_empty(context.user) {
            Some(name) => pick(document.users, Some(&name)).unwrap_or_default(),
            None => User::default(),
        };
        let server_name = cluster
            .tls_server_name
            .as_ref()
            .and_then(|name| Some(name.value.as_ref()?.to_ascii_lowercase()));
        let insecure = cluster.insecure_skip_tls_verify.unwrap_or_default();
        let ca = origin.material(
            cluster.certificate_authority_data,
            cluster.certificate_authority,
        )?;
        let inline_token = non_empty(user.token).map(|token| Material::Inline(token.into()));

        Ok(Kubeconfig {
            path: path.into(),
            host: Host::default(),
            server: upstream,
            server_span: span(&server),
            tls_server_name: non_empty(server_name),
            tls_server_name_span: cluster.tls_server_name.as_ref().map(span),
            has_proxy_url: non_empty(cluster.proxy_url).is_some(),
            ca: ca.or_else(system_roots).filter(|_| !insecure),
            certificate: origin.material(user.client_certificate_data, user.client_certificate)?,
            key: origin.material(user.client_key_data, user.client_key)?,
            token: origin.file(user.token_file).or(inline_token),
            insecure,
            uses_plugin: user.exec.is_some() || user.auth_provider.is_some(),
        })
    }

    /// The name that a client with this file looks for in the apiserver's certificate.
    pub fn verified_name(&self) -> &str {
        self.tls_server_name
            .as_deref()
            .unwrap_or(self.server.host())
    }

    /// Whether the kubelet uses it only to get a certificate, and then writes another.
    pub fn is_for_bootstrap(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"bootstrap-")
    }

    /// The other files that it names.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.ca, &self.certificate, &self.key, &self.token]
            .into_iter()
            .filter_map(|material| match material {
                Some(Material::File(path)) => Some(path.as_path()),
                _ => None,
            })
    }
}
