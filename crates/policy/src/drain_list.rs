//! The masters that an operator has drained, as the annotation on the `kubernetes` Service has them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::settings::MAX_BACKENDS;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DrainList(pub BTreeSet<IpAddr>);

impl DrainList {
    pub const ANNOTATION: &str = "kube-lifeline/drain";

    pub fn has(&self, backend: SocketAddr) -> bool {
        self.0.contains(&backend.ip())
    }

    /// One entry. It may have a port, as `status` shows it, which is of no account.
    pub fn address(text: &str) -> Option<IpAddr> {
        let with_port = || text.parse().ok().as_ref().map(SocketAddr::ip);
        let bare = text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        Some(bare.or_else(with_port)?.to_canonical())
    }
}

#[derive(Debug, PartialEq)]
pub enum DrainListError {
    /// It holds outside text.
    NoAddress(String),
    TooLong,
}

impl fmt::Display for DrainListError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAddress(entry) => write!(f, "\"{entry:.60}\" is not an IP address"),
            Self::TooLong => write!(f, "it has more than {MAX_BACKENDS} entries"),
        }
    }
}

impl FromStr for DrainList {
    type Err = DrainListError;

    fn from_str(text: &str) -> Result<DrainList, DrainListError> {
        let entries = text.split(|letter: char| letter == ',' || letter.is_whitespace());
        let mut addresses = BTreeSet::new();
        for (entry, count) in entries.filter(|entry| !entry.is_empty()).zip(1..) {
            if count > MAX_BACKENDS {
                return Err(DrainListError::TooLong);
            }
            let address = DrainList::address(entry);
            addresses.insert(address.ok_or_else(|| DrainListError::NoAddress(entry.into()))?);
        }
        Ok(DrainList(addresses))
    }
}

impl fmt::Display for DrainList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(IpAddr::to_string)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, DrainListError> {
        text.parse::<DrainList>().map(|list| list.to_string())
    }

    #[test]
    fn a_list_as_people_type_it_reads_like_a_clean_one() {
        for text in [
            "192.0.2.1,2001:db8::1",
            " 2001:DB8:0::1 , 192.0.2.1,\r\n",
            "192.0.2.1:6443 [2001:db8::1]:6443",
            "::ffff:192.0.2.1,,[2001:db8::1],192.0.2.1",
        ] {
            assert_eq!(read(text).unwrap(), "192.0.2.1,2001:db8::1");
        }
        assert_eq!(read(" ").unwrap(), "");
    }

    #[test]
    fn one_bad_entry_or_too_many_spoil_the_whole_list() {
        for entry in ["master-1", "192.0.2.0/24", "192.0.2.256", "192.0.2.2;"] {
            let error = DrainListError::NoAddress(entry.into());
            assert_eq!(read(&format!("192.0.2.1,{entry}")), Err(error));
        }
        assert!(read(&"192.0.2.1,".repeat(MAX_BACKENDS)).is_ok());
        let too_many = "192.0.2.1,".repeat(MAX_BACKENDS + 1);
        assert_eq!(read(&too_many), Err(DrainListError::TooLong));
    }

    #[test]
    fn any_text_that_reads_reads_the_same_when_written_back() {
        let pieces = [",", " ", "1", "0.", "192.0.2.1", "::", "[", "]", ":1", "é"];
        let mut rng = fastrand::Rng::with_seed(1);
        let mut lists = 0;
        for _ in 0..20_000 {
            let piece = |_| pieces[rng.usize(..pieces.len())];
            if let Ok(list) = String::from_iter((0..4).map(piece)).parse::<DrainList>() {
                assert_eq!(list.to_string().parse().as_ref(), Ok(&list));
                lists += list.0.len();
            }
        }
        assert!(lists > 100);
    }
}
