//! The CA and the identity that a kubeconfig gives, followed through rotation.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use hyper::header::HeaderValue;
use rustls::ClientConfig;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;

use super::kubeconfig::Material;
use super::{Certificate, Kubeconfig, SERVICE_NAME, USUAL_PATHS, tls};
use crate::discovery::Upstream;
use crate::input::file::{self, Stamps};
use crate::input::plain;
use crate::status::{CredentialsStatus, Identity, unix_seconds};

#[derive(Clone, Default)]
struct Secrets {
    ca: Vec<CertificateDer<'static>>,
    certificate: Option<Arc<CertifiedKey>>,
    token: Option<HeaderValue>,
}

pub struct Credentials {
    secrets: Secrets,
    pub(super) tls: Arc<ClientConfig>,
    pub(super) server_name: ServerName<'static>,
    pub(super) authorization: Option<HeaderValue>,
    pub status: CredentialsStatus,
}

impl Credentials {
    /// Unverified and anonymous.
    pub fn none() -> Rc<Credentials> {
        Credentials::assemble(Secrets::default(), &[SERVICE_NAME], CredentialsStatus::default()).into()
    }

    /// Accepts a certificate for the kubeconfig's name or for [`SERVICE_NAME`].
    pub fn for_probes(kubeconfig: &Kubeconfig) -> Rc<Credentials> {
        Credentials::read(kubeconfig, &[kubeconfig.verified_name(), SERVICE_NAME], Secrets::default()).into()
    }

    /// Accepts a certificate for `name` only, as the kubelet would.
    pub fn as_client(kubeconfig: &Kubeconfig, name: &str) -> Rc<Credentials> {
        Credentials::read(kubeconfig, &[name], Secrets::default()).into()
    }

    /// What cannot be read just now, as in the middle of a rotation, is taken from `secrets`.
    fn read(kubeconfig: &Kubeconfig, names: &[&str], mut secrets: Secrets) -> Credentials {
        let problems = [
            kubeconfig.ca.as_ref().map(certificates).transpose().map(|ca| secrets.ca = ca.unwrap_or_default()),
            certified_key(kubeconfig).map(|certificate| secrets.certificate = certificate),
            kubeconfig.token.as_ref().map(bearer).transpose().map(|token| secrets.token = token),
        ];
        let unreadable = problems.into_iter().find_map(Result::err);
        let anonymous = secrets.certificate.is_none() && secrets.token.is_none();
        let plugin_skipped = kubeconfig.uses_plugin && anonymous && unreadable.is_none() && !secrets.ca.is_empty();
        let problem = unreadable.or_else(|| {
            if secrets.ca.is_empty() {
                Some("the kubeconfig names no CA; add certificate-authority to have probes verified".into())
            } else if plugin_skipped {
                Some("the kubeconfig's exec plugin is not run, so probes are anonymous".into())
            } else {
                None
            }
        });
        let path = Some(plain(&kubeconfig.path.to_string_lossy()));
        Credentials::assemble(
            secrets,
            names,
            CredentialsStatus { kubeconfig: path, problem, plugin_skipped, ..Default::default() },
        )
    }

    fn assemble(secrets: Secrets, names: &[&str], mut status: CredentialsStatus) -> Credentials {
        let leaf = secrets.certificate.as_ref().and_then(|key| Certificate::parse(key.cert.first()?));
        status.expires_at = leaf.as_ref().map(|leaf| unix_seconds(leaf.expires));
        status.verified = !secrets.ca.is_empty();
        // An expired certificate gets 401 where an anonymous probe might still learn of readiness.
        let expired = leaf.is_some_and(|leaf| leaf.expires <= SystemTime::now());
        if expired {
            status.problem =
                Some("the client certificate has expired; renew it, or let the kubelet bootstrap again".into());
        }
        let certificate = secrets.certificate.clone().filter(|_| status.verified && !expired);
        let authorization = secrets.token.clone().filter(|_| status.verified);
        status.identity = match (&certificate, &authorization) {
            (Some(_), _) => Identity::Certificate,
            (None, Some(_)) => Identity::Token,
            (None, None) => Identity::Anonymous,
        };

        let names: Vec<_> = names.iter().filter_map(|name| ServerName::try_from(name.to_string()).ok()).collect();
        let for_sni = names.iter().find(|name| matches!(name, ServerName::DnsName(_))).or(names.first()).cloned();
        let server_name = for_sni.unwrap_or(ServerName::from(std::net::Ipv4Addr::LOCALHOST));
        Credentials {
            tls: tls::client_config(&secrets.ca, names, certificate),
            secrets,
            server_name,
            authorization,
            status,
        }
    }
}

impl Material {
    fn text(&self) -> Result<String, String> {
        match self {
            Material::Inline(bytes) => Ok(file::decode(bytes)),
            Material::File(path) => {
                file::read_text(path, file::LARGEST).map_err(|error| self.problem(&format!("cannot be read: {error}")))
            }
        }
    }

    fn problem(&self, what: &str) -> String {
        match self {
            Material::Inline(_) => format!("a value in the kubeconfig {what}"),
            Material::File(path) => plain(&format!("{} {what}", path.display())),
        }
    }
}

fn certificates(material: &Material) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(material.text()?.as_bytes()).collect();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| material.problem("should hold a PEM certificate, and does not"))
}

fn certified_key(kubeconfig: &Kubeconfig) -> Result<Option<Arc<CertifiedKey>>, String> {
    let (Some(certificate), Some(key)) = (&kubeconfig.certificate, &kubeconfig.key) else { return Ok(None) };
    let chain = certificates(certificate)?;
    let signer =
        PrivateKeyDer::from_pem_slice(key.text()?.as_bytes()).ok().and_then(|der| any_supported_type(&der).ok());
    let signer = signer.ok_or_else(|| key.problem("should hold an unencrypted RSA, P-256, P-384 or Ed25519 key"))?;
    let certified = CertifiedKey::new(chain, signer);
    match certified.keys_match() {
        Err(rustls::Error::InconsistentKeys(rustls::InconsistentKeys::KeyMismatch)) => {
            Err(key.problem("is not the certificate's key"))
        }
        _ => Ok(Some(certified.into())),
    }
}

fn bearer(token: &Material) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::from_str(&format!("Bearer {}", token.text()?.trim()))
        .map_err(|_| token.problem("should hold a token on one line"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// The credentials of the moment.
pub(crate) struct CredentialsWatch {
    given: Option<PathBuf>,
    stamps: Stamps,
    pub(crate) current: Rc<Credentials>,
    pub(crate) server: Option<Upstream>,
}

impl CredentialsWatch {
    pub(crate) fn new() -> CredentialsWatch {
        CredentialsWatch { given: None, stamps: Stamps::default(), current: Credentials::none(), server: None }
    }

    /// Reads them again if anything has changed, and says whether it did.
    pub(crate) fn refresh(&mut self, given: Option<&Path>) -> bool {
        let status = &self.current.status;
        let just_expired =
            status.identity == Identity::Certificate && status.is_expired(unix_seconds(SystemTime::now()));
        let first = self.stamps == Stamps::default();
        if !(first || just_expired || self.given.as_deref() != given || self.stamps.changed()) {
            return false;
        }
        (self.given, self.stamps) = (given.map(PathBuf::from), Stamps::default());
        for path in given.map_or_else(|| USUAL_PATHS.map(Path::new).to_vec(), |path| vec![path]) {
            self.stamps.add(path);
            if path.exists() {
                break;
            }
        }
        let secrets = self.current.secrets.clone();
        self.current = Rc::new(match Kubeconfig::load(given) {
            Ok(kubeconfig) => {
                kubeconfig.files().for_each(|path| self.stamps.add(path));
                self.server = Some(kubeconfig.server.clone());
                Credentials::read(&kubeconfig, &[kubeconfig.verified_name(), SERVICE_NAME], secrets)
            }
            Err(error) => {
                let status = CredentialsStatus { problem: Some(plain(&error.to_string())), ..status.clone() };
                Credentials::assemble(secrets, &[&self.current.server_name.to_str(), SERVICE_NAME], status)
            }
        });
        true
    }
}
