//! The facts about a certificate that an operator asks for.

use std::net::IpAddr;
use std::time::SystemTime;

use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::input::plain;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub names: Vec<String>,
    pub expires: SystemTime,
}

impl Certificate {
    pub(super) fn parse(der: &[u8]) -> Option<Certificate> {
        let body = x509_cert::Certificate::from_der(der).ok()?.tbs_certificate;
        let alternatives = body.get::<SubjectAltName>().ok().flatten().map(|(_, names)| names.0).unwrap_or_default();
        let text = |name: &GeneralName| match name {
            GeneralName::DnsName(name) => Some(plain(name.as_str())),
            GeneralName::IpAddress(octets) => {
                let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
                v4.or(<[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from)).ok().map(|ip| ip.to_string())
            }
            _ => None,
        };
        Some(Certificate {
            names: alternatives.iter().filter_map(text).collect(),
            expires: body.validity.not_after.to_system_time(),
        })
    }
}
