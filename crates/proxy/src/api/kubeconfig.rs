//! The parts of a kubeconfig's current context that the proxy uses.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::discovery::Upstream;
use crate::input::yaml::{self, Spanned};
use crate::input::{file, plain};

/// Where kubeadm and Kubespray, kops, RKE, RKE2 and k3s keep the kubelet's, and last what it bootstraps from.
pub const USUAL_PATHS: [&str; 7] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/ssl/kubecfg-kube-node.yaml",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/etc/kubernetes/bootstrap-kubelet.conf",
    "/var/lib/kubelet/bootstrap-kubeconfig",
];

#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("no kubeconfig at the kubelet's usual paths; name one with --kubeconfig")]
    NotFound,
    #[error("cannot read {}: {source}; check the path and who may read it", .path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}:{line}: {problem}", .path.display())]
    Invalid { path: PathBuf, line: u64, problem: String },
}

/// It has no `Debug`, because it can hold a key or a token.
pub struct Kubeconfig {
    pub path: PathBuf,
    pub server: Upstream,
    /// Where the server's value stands in the text, in bytes.
    pub server_span: Range<usize>,
    pub tls_server_name: Option<String>,
    pub tls_server_name_span: Option<Range<usize>>,
    pub(super) ca: Option<Material>,
    pub(super) certificate: Option<Material>,
    pub(super) key: Option<Material>,
    pub(super) token: Option<Material>,
    pub(super) uses_plugin: bool,
}

pub(super) enum Material {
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

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: Option<Spanned<String>>,
    tls_server_name: Option<Spanned<String>>,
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
        Some(name) => entries.into_iter().find(|entry| entry.name.as_deref() == Some(name))?.value,
        None if entries.len() == 1 => entries.pop()?.value,
        None => None,
    }
}

fn span(value: &Spanned<String>) -> Range<usize> {
    let span = value.referenced.span();
    let start = span.byte_offset().unwrap_or(0) as usize;
    start..start + span.byte_len().unwrap_or(0) as usize
}

impl Kubeconfig {
    /// The given path, or else the first of the usual ones that exists.
    pub fn locate(given: Option<&Path>) -> Result<PathBuf, KubeconfigError> {
        let usual = || USUAL_PATHS.iter().map(PathBuf::from).find(|path| path.exists());
        given.map(PathBuf::from).or_else(usual).ok_or(KubeconfigError::NotFound)
    }

    pub fn load(given: Option<&Path>) -> Result<Kubeconfig, KubeconfigError> {
        let path = Kubeconfig::locate(given)?;
        match file::read_text(&path, file::LARGEST) {
            Ok(text) => Kubeconfig::parse(&path, &text),
            Err(source) => Err(KubeconfigError::Unreadable { path, source }),
        }
    }

    pub fn parse(path: &Path, text: &str) -> Result<Kubeconfig, KubeconfigError> {
        let invalid =
            |line, problem: &str| KubeconfigError::Invalid { path: path.into(), line, problem: plain(problem) };
        // The parser's own message can quote a secret.
        let document: Document = yaml::parse(text).map_err(|error| {
            invalid(error.line, "this is not a kubeconfig's YAML or JSON; `kubectl config view` says more")
        })?;

        let line = document.current_context.as_ref().map_or(1, |it| it.referenced.line());
        let current = document.current_context.and_then(|it| it.value);
        let context = pick(document.contexts, current.as_deref()).ok_or_else(|| {
            invalid(line, "current-context names no context; set it with `kubectl config use-context`")
        })?;
        let cluster = pick(document.clusters, context.cluster.as_deref());
        let Some(Cluster { server: Some(server), tls_server_name, certificate_authority, certificate_authority_data }) =
            cluster
        else {
            return Err(invalid(
                line,
                "the current context has no cluster with a server; add one with `kubectl config set-cluster`",
            ));
        };
        let user = context.user.filter(|name| !name.is_empty());
        let user = user.and_then(|name| pick(document.users, Some(&name))).unwrap_or_default();

        let on_disk = |name: Option<String>| {
            name.filter(|name| !name.is_empty()).map(|name| Material::File(path.with_file_name("").join(name)))
        };
        let material = |data: Option<Spanned<String>>, name| match data.filter(|data| !data.value.is_empty()) {
            Some(data) => BASE64_STANDARD
                .decode(data.value.split_whitespace().collect::<String>())
                .map(|bytes| Some(Material::Inline(bytes)))
                .map_err(|_| {
                    invalid(data.referenced.line(), "this value is not base64; encode the PEM file with `base64 -w0`")
                }),
            None => Ok(on_disk(name)),
        };
        let inline_token = user.token.filter(|token| !token.is_empty()).map(|token| Material::Inline(token.into()));
        Ok(Kubeconfig {
            path: path.into(),
            server: Upstream::from_server(&server.value)
                .map_err(|error| invalid(server.referenced.line(), &error.to_string()))?,
            server_span: span(&server),
            tls_server_name_span: tls_server_name.as_ref().map(span),
            tls_server_name: tls_server_name
                .map(|name| name.value.to_ascii_lowercase())
                .filter(|name| !name.is_empty()),
            ca: material(certificate_authority_data, certificate_authority)?,
            certificate: material(user.client_certificate_data, user.client_certificate)?,
            key: material(user.client_key_data, user.client_key)?,
            token: on_disk(user.token_file).or(inline_token),
            uses_plugin: user.exec.is_some() || user.auth_provider.is_some(),
        })
    }

    /// The name that a client with this file looks for in the apiserver's certificate.
    pub fn verified_name(&self) -> &str {
        self.tls_server_name.as_deref().unwrap_or(self.server.host())
    }

    /// The other files that it names.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.ca, &self.certificate, &self.key, &self.token].into_iter().filter_map(|material| match material {
            Some(Material::File(path)) => Some(path.as_path()),
            _ => None,
        })
    }
}
