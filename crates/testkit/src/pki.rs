//! A cluster's CA, and the TLS of its servers and clients.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::NAME;

pub struct Ca(CertifiedIssuer<'static, KeyPair>);

fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

impl Default for Ca {
    fn default() -> Ca {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "kubernetes");
        Ca(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }
}

impl Ca {
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A client certificate and its key, in PEM.
    pub fn identity(&self, last_year: i32) -> (String, String) {
        let mut params = CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        (
            params.signed_by(&key, &self.0).unwrap().pem(),
            key.serialize_pem(),
        )
    }

    fn issue(&self, names: &[&str]) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(
            names
                .iter()
                .map(|name| name.to_string())
                .collect::<Vec<_>>(),
        )
        .unwrap();
        (
            vec![params.signed_by(&key, &self.0).unwrap().into()],
            key.serialize_der().try_into().unwrap(),
        )
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots.into()
    }

    /// Like kubeadm's, its certificate lacks 127.0.0.1.
    pub fn server(&self) -> Arc<ServerConfig> {
        let (chain, key) = self.issue(&[NAME, "kubernetes.default.svc"]);
        let clients = WebPkiClientVerifier::builder_with_provider(self.roots(), provider())
            .allow_unauthenticated();
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config = builder
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(chain, key)
            .unwrap();
        config.send_tls13_tickets = 0;
        config.into()
    }

    pub fn client(&self) -> Arc<ClientConfig> {
        let (chain, key) = self.issue(&[]);
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        builder
            .with_root_certificates(self.roots())
            .with_client_auth_cert(chain, key)
            .unwrap()
            .into()
    }
}
