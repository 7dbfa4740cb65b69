//! The CA and the identity that a kubeconfig gives.

use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use hyper::header::HeaderValue;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, InconsistentKeys};
use serde::{Deserialize, Serialize};

use crate::certificate::Certificate;
use crate::kubeconfig::{Kubeconfig, KubeconfigError, Material};
use crate::tls::{self, SERVICE_NAME};
use lifeline_files::Host;
use lifeline_problem::Problem;

#[derive(Clone, Default)]
struct Secrets {
    /// The kubeconfig says to use the others with any server, verified or not.
    insecure: bool,
    ca: Vec<CertificateDer<'static>>,
    certificate: Option<Arc<CertifiedKey>>,
    token: Option<HeaderValue>,
}

pub struct Credentials {
    secrets: Secrets,
    pub(crate) tls: Arc<ClientConfig>,
    pub(crate) server_name: ServerName<'static>,
    /// The name that the kubeconfig's own client looks for.
    pub(crate) verified_name: Option<ServerName<'static>>,
    pub(crate) authorization: Option<HeaderValue>,
    pub status: CredentialsStatus,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CredentialsStatus {
    pub kubeconfig: Option<PathBuf>,
    /// Whether requests check the backend's certificate.
    pub verified: bool,
    pub identity: Identity,
    pub expires: Option<SystemTime>,
    /// The Node that the client certificate is for.
    pub node: Option<String>,
    /// Whether `problem` says only that the kubeconfig's exec plugin is not run.
    pub plugin_skipped: bool,
    pub problem: Option<Problem>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Identity {
    #[default]
    Anonymous,
    Certificate,
    Token,
}

impl Identity {
    pub fn describe(self) -> &'static str {
        match self {
            Identity::Anonymous => "anonymous",
            Identity::Certificate => "client certificate",
            Identity::Token => "token",
        }
    }
}

/// What is wrong with a certificate, a key or a token.
#[derive(Debug, thiserror::Error)]
enum MaterialFault {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("should hold a PEM certificate, and does not")]
    NoCertificate,
    #[error("should hold an unencrypted RSA, ECDSA or Ed25519 key")]
    NoKey,
    #[error("is not the certificate's key")]
    WrongKey,
    #[error("should hold a token on one line")]
    NoToken,
}

/// Whatever takes a kubeconfig reads the files that it names, and so blocks.
impl Credentials {
    /// Unverified and anonymous.
    pub fn none() -> Arc<Credentials> {
        Credentials::assemble(
            Secrets::default(),
            &[SERVICE_NAME],
            CredentialsStatus::default(),
        )
    }

    /// Accepts a certificate for the kubeconfig's name or for [`SERVICE_NAME`].
    pub fn for_probes(kubeconfig: &Kubeconfig) -> Arc<Credentials> {
        Credentials::none().renewed(kubeconfig)
    }

    /// Accepts a certificate for `name` only, as the kubelet would.
    pub fn as_client(kubeconfig: &Kubeconfig, name: &str) -> Arc<Credentials> {
        Credentials::read(kubeconfig, &[name], Secrets::default())
    }

    /// Like [`Credentials::for_probes`], but what cannot be read just now, as in the middle of a
    /// rotation, stays as it is here.
    pub fn renewed(&self, kubeconfig: &Kubeconfig) -> Arc<Credentials> {
        let names = [kubeconfig.verified_name(), SERVICE_NAME];
        Credentials::read(kubeconfig, &names, self.secrets.clone())
    }

    /// The same secrets, for when the kubeconfig itself cannot be read.
    pub fn kept_despite(&self, error: KubeconfigError) -> Arc<Credentials> {
        let status = CredentialsStatus {
            problem: Some(error.into()),
            ..self.status.clone()
        };
        let name = self.verified_name.as_ref().unwrap_or(&self.server_name);
        let names = [&*name.to_str(), SERVICE_NAME];
        Credentials::assemble(self.secrets.clone(), &names, status)
    }

    /// Whether the client certificate in use has expired since it was read.
    pub fn have_lapsed(&self) -> bool {
        let expired = self
            .status
            .expires
            .is_some_and(|at| at <= SystemTime::now());
        expired && self.status.identity == Identity::Certificate
    }

    fn read(kubeconfig: &Kubeconfig, names: &[&str], mut secrets: Secrets) -> Arc<Credentials> {
        let host = &kubeconfig.host;
        let mut problems = Vec::new();
        match kubeconfig
            .ca
            .as_ref()
            .map(|ca| certificates(ca, host))
            .transpose()
        {
            Ok(ca) => secrets.ca = ca.unwrap_or_default(),
            Err(problem) => problems.push(problem),
        }
        match certified_key(kubeconfig) {
            Ok(certificate) => secrets.certificate = certificate,
            Err(problem) => problems.push(problem),
        }
        match kubeconfig
            .token
            .as_ref()
            .map(|token| bearer(token, host))
            .transpose()
        {
            Ok(token) => secrets.token = token,
            Err(problem) => problems.push(problem),
        }
        secrets.insecure = kubeconfig.insecure;
        if secrets.ca.is_empty() && !secrets.insecure {
            let help = "add certificate-authority to have probes verified";
            problems.push(Problem::new("the kubeconfig names no CA", help));
        }
        let anonymous = secrets.certificate.is_none() && secrets.token.is_none();
        let plugin_skipped = kubeconfig.uses_plugin && anonymous && problems.is_empty();
        if plugin_skipped {
            problems.push(Problem::bare(
                "the kubeconfig's exec plugin is not run, so probes are anonymous",
            ));
        }
        let status = CredentialsStatus {
            kubeconfig: Some(kubeconfig.path.clone()),
            problem: problems.into_iter().next(),
            plugin_skipped,
            ..CredentialsStatus::default()
        };
        Credentials::assemble(secrets, names, status)
    }

    fn assemble(
        secrets: Secrets,
        names: &[&str],
        mut status: CredentialsStatus,
    ) -> Arc<Credentials> {
        let leaf = secrets
            .certificate
            .as_ref()
            .and_then(|key| Certificate::parse(key.cert.first()?));
        status.expires = leaf.as_ref().map(|leaf| leaf.expires);
        status.node = leaf.and_then(|leaf| leaf.node);
        status.verified = !secrets.ca.is_empty();
        let expired = status.expires.is_some_and(|at| at <= SystemTime::now());
        if expired {
            let help = "renew it, or let the kubelet bootstrap again";
            status.problem = Some(Problem::new("the client certificate has expired", help));
        }

        let may_sign_in = status.verified || secrets.insecure;
        // No secret goes to a server that is not verified. An expired certificate would get 401,
        // where an anonymous probe might still learn of readiness.
        let certificate = secrets
            .certificate
            .clone()
            .filter(|_| may_sign_in && !expired);
        let authorization = secrets.token.clone().filter(|_| may_sign_in);
        status.identity = match (&certificate, &authorization) {
            (Some(_), _) => Identity::Certificate,
            (None, Some(_)) => Identity::Token,
            (None, None) => Identity::Anonymous,
        };

        let names: Vec<_> = names
            .iter()
            .filter_map(|name| ServerName::try_from(name.to_string()).ok())
            .collect();
        // SNI cannot carry an address.
        let dns_name = names
            .iter()
            .find(|name| matches!(name, ServerName::DnsName(_)));
        let server_name = dns_name
            .or(names.first())
            .cloned()
            .unwrap_or(Ipv4Addr::LOCALHOST.into());
        let verified_name = names.first().cloned();
        let tls = tls::client_config(&secrets.ca, names, certificate);
        Arc::new(Credentials {
            secrets,
            tls,
            server_name,
            verified_name,
            authorization,
            status,
        })
    }
}

impl Material {
    fn text(&self, host: &Host) -> Result<String, Problem> {
        match self {
            Material::Inline(bytes) => Ok(encoding_rs::UTF_8.decode(bytes).0.into_owned()),
            Material::File(path) => host
                .read_text(path)
                .map_err(|error| self.problem(error.into())),
        }
    }

    fn problem(&self, fault: MaterialFault) -> Problem {
        Problem::bare(match self {
            Material::Inline(_) => format!("a value in the kubeconfig {fault}"),
            Material::File(path) => format!("{} {fault}", path.display()),
        })
    }
}

fn certificates(material: &Material, host: &Host) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let pem = material.text(host)?;
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        _ => Err(material.problem(MaterialFault::NoCertificate)),
    }
}

fn certified_key(kubeconfig: &Kubeconfig) -> Result<Option<Arc<CertifiedKey>>, Problem> {
    let (Some(certificate), Some(key)) = (&kubeconfig.certificate, &kubeconfig.key) else {
        return Ok(None);
    };
    let chain = certificates(certificate, &kubeconfig.host)?;
    let der = PrivateKeyDer::from_pem_slice(key.text(&kubeconfig.host)?.as_bytes()).ok();
    let signer = der.and_then(|der| any_supported_type(&der).ok());
    let certified = CertifiedKey::new(
        chain,
        signer.ok_or_else(|| key.problem(MaterialFault::NoKey))?,
    );
    match certified.keys_match() {
        Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
            Err(key.problem(MaterialFault::WrongKey))
        }
        // Any other error only means that rustls cannot tell, as with an X.509 v1 certificate.
        _ => Ok(Some(certified.into())),
    }
}

fn bearer(token: &Material, host: &Host) -> Result<HeaderValue, Problem> {
    let header = format!("Bearer {}", token.text(host)?.trim());
    let mut value =
        HeaderValue::from_str(&header).map_err(|_| token.problem(MaterialFault::NoToken))?;
    value.set_sensitive(true);
    Ok(value)
}
