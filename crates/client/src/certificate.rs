//! The facts about a certificate that an operator asks for, and those that Go checks and rustls
//! does not.

use std::net::IpAddr;
use std::time::SystemTime;

use rustls::pki_types::{SignatureVerificationAlgorithm, UnixTime};
use rustls::{CertificateError, Error};
use x509_cert::der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, NameConstraints, SubjectAltName};

use lifeline_problem::plain;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub names: Vec<String>,
    pub expires: SystemTime,
    /// The Node whose identity it is.
    pub(crate) node: Option<String>,
}

impl Certificate {
    pub(crate) fn parse(der: &[u8]) -> Option<Certificate> {
        let body = x509_cert::Certificate::from_der(der).ok()?.tbs_certificate;
        let names = match body.get::<SubjectAltName>() {
            Ok(Some((_critical, SubjectAltName(names)))) => {
                names.iter().filter_map(as_text).collect()
            }
            _ => Vec::new(),
        };
        let subject = body.subject.to_string();
        let mut parts = subject.split([',', '+']);
        let node = parts.find_map(|part| part.strip_prefix("CN=system:node:"));
        Some(Certificate {
            node: node.map(plain),
            names,
            expires: body.validity.not_after.to_system_time(),
        })
    }
}

fn as_text(name: &GeneralName) -> Option<String> {
    match name {
        GeneralName::DnsName(name) => Some(plain(name.as_str())),
        GeneralName::IpAddress(octets) => {
            let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
            let v6 = <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from);
            Some(v4.or(v6).ok()?.to_string())
        }
        _ => None,
    }
}

/// One that cannot be parsed here is left for rustls to judge.
pub(crate) fn check_validity(der: &[u8], now: UnixTime) -> Result<(), Error> {
    let Ok(certificate) = x509_cert::Certificate::from_der(der) else {
        return Ok(());
    };
    let validity = certificate.tbs_certificate.validity;
    if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired.into())
    } else if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet.into())
    } else {
        Ok(())
    }
}

/// Whether `leaf` says `CA:TRUE`, may serve, and was signed by `issuer` itself.
pub(crate) fn is_ca_signed_by(
    leaf: &[u8],
    issuer: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
) -> bool {
    let verify = || {
        let leaf = x509_cert::Certificate::from_der(leaf).ok()?;
        let issuer = x509_cert::Certificate::from_der(issuer)
            .ok()?
            .tbs_certificate;
        let body = &leaf.tbs_certificate;
        let (_, constraints) = body.get::<BasicConstraints>().ok()??;
        let usage = body.get::<ExtendedKeyUsage>().ok()?;
        let may_serve = usage.is_none_or(|(_, usage)| usage.0.contains(&ID_KP_SERVER_AUTH));
        // Only path building can apply an issuer's limits on names.
        let is_unlimited = issuer.get::<NameConstraints>().ok()?.is_none();
        if !(constraints.ca && may_serve && is_unlimited && body.issuer == issuer.subject) {
            return None;
        }
        let key = &issuer.subject_public_key_info;
        let key_algorithm = value_of(&key.algorithm)?;
        let signature_algorithm = value_of(&leaf.signature_algorithm)?;
        let algorithm = algorithms.iter().find(|algorithm| {
            *algorithm.public_key_alg_id() == key_algorithm
                && *algorithm.signature_alg_id() == signature_algorithm
        })?;
        let signed = body.to_der().ok()?;
        algorithm
            .verify_signature(
                key.subject_public_key.raw_bytes(),
                &signed,
                leaf.signature.raw_bytes(),
            )
            .ok()
    };
    verify().is_some()
}

/// Its DER, without the tag and the length.
fn value_of(item: &impl EncodeValue) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    item.encode_value(&mut bytes).ok()?;
    Some(bytes)
}
