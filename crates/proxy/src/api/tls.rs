//! The TLS of our own requests: whom to trust, and under which names.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// In the serving certificate of kubeadm, kops and k3s, where a master's own address need not be.
pub const SERVICE_NAME: &str = "kubernetes.default.svc";

#[derive(Debug)]
struct Verifier {
    /// Empty before the node has a CA. Nothing is verified then, and no credentials are sent.
    ca: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

pub(super) fn client_config(
    ca: &[CertificateDer<'static>],
    names: Vec<ServerName<'static>>,
    identity: Option<Arc<CertifiedKey>>,
) -> Arc<ClientConfig> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is small and needs no CMake")]
    let provider = ring::default_provider();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca.iter().cloned());
    let verifier = Verifier { ca: ca.to_vec(), roots, names, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        // `with_client_auth_cert` would reject the X.509 v1 certificates of hand-made clusters.
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    // Over HTTP/2, the apiserver closes the connection after an anonymous request.
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // All backends share one name, and a resumed session would show no certificate.
    config.resumption = Resumption::disabled();
    config.into()
}

/// Why a certificate was rejected, if that is what `error` is.
pub(super) fn rejection(error: &std::io::Error) -> Option<&'static str> {
    use CertificateError::*;
    let Error::InvalidCertificate(error) = error.get_ref()?.downcast_ref()? else { return None };
    Some(match error {
        Expired | ExpiredContext { .. } => "certificate has expired",
        NotValidYet | NotValidYetContext { .. } => "certificate is not valid yet",
        NotValidForName | NotValidForNameContext { .. } => "certificate lacks the name",
        UnknownIssuer | BadSignature => "certificate from another CA",
        _ => "certificate is unusable",
    })
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.ca.is_empty() {
            let parsed = ParsedCertificate::try_from(leaf)?;
            // Go accepts a self-signed certificate that is itself in the CA file; path building here would not.
            if !self.ca.contains(leaf) {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &self.roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            if !self.names.iter().any(|name| verify_server_name(&parsed, name).is_ok()) {
                return Err(CertificateError::NotValidForName.into());
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
