//! The HTTP client. It is `kube`'s own but for two things that kubectl's users count on: it gets
//! past a dead master in the server's name, and it takes an X.509 v1 client certificate.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use kube::{Client, Config};
use lifeline_problem::{OrProblem, Problem};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

use super::errors::explain;

/// It is shared out among the name's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn client(mut config: Config) -> Result<Client, Problem> {
    let explained = |error| explain(&error);
    // A proxy does the dialling itself.
    if config.proxy_url.is_some() {
        return Client::try_from(config).map_err(explained);
    }

    let identity = take_identity(&mut config.auth_info).or_problem(
        "cannot use the client certificate and its key",
        "check that both are given, and in PEM",
    )?;
    let mut tls = config.rustls_client_config().map_err(explained)?;
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    let mut https = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = (name.try_into()).or_problem("cannot use tls-server-name", "give a DNS name")?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // A connection that is kept may lead to the master that is being taken down.
    let http = Builder::new(TokioExecutor::new())
        .pool_max_idle_per_host(0)
        .build(https.enable_http1().wrap_connector(tcp));

    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer().map_err(explained)?)
        .layer(config.extra_headers_layer().map_err(explained)?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

fn take_identity(user: &mut AuthInfo) -> Result<Option<CertifiedKey>, BoxError> {
    let key_data = user.client_key_data.take();
    let key = read(
        key_data.as_ref().map(ExposeSecret::expose_secret),
        user.client_key.take(),
    )?;
    let data = user.client_certificate_data.take();
    let Some(chain) = read(data.as_deref(), user.client_certificate.take())? else {
        return Ok(None);
    };
    // The errors of a PEM reader quote its input.
    let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let key = key.and_then(|key| PrivateKeyDer::from_pem_slice(&key).ok());
    Ok(Some(CertifiedKey::new(
        chain.ok_or("there is no certificate")?,
        aws_lc_rs::sign::any_supported_type(&key.ok_or("there is no key")?)?,
    )))
}

fn read(data: Option<&str>, path: Option<String>) -> Result<Option<Vec<u8>>, BoxError> {
    match (
        data.filter(|data| !data.is_empty()),
        path.filter(|path| !path.is_empty()),
    ) {
        (Some(data), _) => Ok(Some(
            BASE64_STANDARD.decode(String::from_iter(data.split_whitespace()))?,
        )),
        (None, Some(path)) => Ok(Some(
            fs::read(&path).map_err(|error| format!("{path}: {error}"))?,
        )),
        (None, None) => Ok(None),
    }
}
