//! The TLS of our own requests: whom to trust, and under which names.

use std::sync::Arc;

use lifeline_policy::CertificateFault;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::certificate;

/// In the serving certificate of kubeadm, kops and k3s, where a master's own address need not be.
pub const SERVICE_NAME: &str = "kubernetes.default.svc";

#[derive(Debug)]
struct Verifier {
    /// Empty before the node has a CA. Nothing is verified then, and no credentials are sent.
    ca: Vec<CertificateDer<'static>>,
    names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

pub(crate) fn client_config(
    ca: &[CertificateDer<'static>],
    names: Vec<ServerName<'static>>,
    identity: Option<Arc<CertifiedKey>>,
) -> Arc<ClientConfig> {
    let provider = aws_lc_rs::default_provider();
    let verifier = Verifier {
        ca: ca.to_vec(),
        names,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("aws-lc supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        // `with_client_auth_cert` would reject the X.509 v1 certificates of hand-made clusters.
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    };
    // All backends share one name, and a resumed session would show no certificate.
    config.resumption = Resumption::disabled();
    config.into()
}

pub(crate) fn has_name(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    ParsedCertificate::try_from(leaf).is_ok_and(|parsed| verify_server_name(&parsed, name).is_ok())
}

/// Why a certificate was rejected, if that is what `error` is.
pub(crate) fn rejection(error: &std::io::Error) -> Option<CertificateFault> {
    use CertificateError::*;
    let Error::InvalidCertificate(error) = error.get_ref()?.downcast_ref()? else {
        return None;
    };
    Some(match error {
        Expired | ExpiredContext { .. } => CertificateFault::Expired,
        NotValidYet | NotValidYetContext { .. } => CertificateFault::NotValidYet,
        NotValidForName | NotValidForNameContext { .. } => CertificateFault::NameMissing,
        UnknownIssuer | BadSignature => CertificateFault::UnknownIssuer,
        _ => CertificateFault::Unusable,
    })
}

impl Verifier {
    /// Accepts what Go does, where that differs from the rules of the web.
    fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        parsed: &ParsedCertificate<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        certificate::check_validity(leaf, now)?;
        // A certificate that is itself in the CA file needs no issuer.
        if self.ca.contains(leaf) {
            return Ok(());
        }
        // Go checks the dates of a CA too.
        let valid: Vec<_> = self
            .ca
            .iter()
            .filter(|ca| certificate::check_validity(ca, now).is_ok())
            .collect();
        if valid.is_empty() {
            return self
                .ca
                .iter()
                .try_for_each(|ca| certificate::check_validity(ca, now));
        }
        // Hand-made serving certificates often say `CA:TRUE`, which path building would reject.
        if valid
            .iter()
            .any(|ca| certificate::is_ca_signed_by(leaf, ca, self.algorithms.all))
        {
            return Ok(());
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(valid.into_iter().cloned());
        verify_server_cert_signed_by_trust_anchor(
            parsed,
            &roots,
            intermediates,
            now,
            self.algorithms.all,
        )
    }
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
            self.verify_chain(leaf, &parsed, intermediates, now)?;
            if !self
                .names
                .iter()
                .any(|name| verify_server_name(&parsed, name).is_ok())
            {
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
