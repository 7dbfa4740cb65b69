//! The document that one binary leaves for the next, in a file that lives only in memory.
//!
//! It is a stored format: every later release must take over from this one.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::PathBuf;

use lifeline_problem::{OrProblem, Problem};
use lifeline_proxy::Carried;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::conditions::Upgrades;

/// It holds the number of the file's descriptor.
pub(super) const VARIABLE: &str = "KUBE_LIFELINE_HANDOVER";
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub(super) struct Handover {
    version: u32,
    /// Where to look for the next binary.
    pub(super) program: PathBuf,
    /// The text in force. The new binary starts on it, so that no error can end the process.
    pub(super) config: String,
    pub(super) listeners: Vec<CarriedListener>,
    pub(super) upgrades: Upgrades,
    pub(super) proxy: Carried,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct CarriedListener {
    pub(super) address: SocketAddr,
    /// `None` while it is given up.
    pub(super) socket: Option<RawFd>,
    pub(super) origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Origin {
    Systemd,
    Config,
    /// It stands in for one that is claimed.
    Spare,
}

impl Handover {
    /// With no socket in it yet.
    pub(super) fn new(program: PathBuf, config: String, upgrades: Upgrades) -> Handover {
        Handover {
            version: VERSION,
            program,
            config,
            listeners: Vec::new(),
            upgrades,
            proxy: Carried::default(),
        }
    }

    /// `None` unless this process is taking over.
    pub(super) fn inherit() -> Result<Option<Handover>, Problem> {
        let Some(descriptor) = std::env::var(VARIABLE)
            .ok()
            .and_then(|text| text.parse().ok())
        else {
            return Ok(None);
        };
        let file = lifeline_proxy::inherit(descriptor)
            .or_problem("cannot take over", format!("do not set {VARIABLE}"))?;
        Handover::read(File::from(file)).map(Some)
    }

    pub(super) fn read(from: impl Read) -> Result<Handover, Problem> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let (what, help) = ("cannot read the hand-over", "restart the proxy instead");
        let text = io::read_to_string(from).or_problem(what, help)?;
        let whole = serde_json::from_str::<Handover>(&text);
        let version = match &whole {
            Ok(handover) => handover.version,
            Err(_) => {
                serde_json::from_str::<Head>(&text)
                    .or_problem(what, help)?
                    .version
            }
        };
        if version > VERSION {
            let what = format!("it is too old for a hand-over of version {version}");
            return Err(Problem::new(what, help));
        }
        whole.or_problem(what, help)
    }

    /// The file is ready to be read.
    pub(super) fn write(&self) -> io::Result<File> {
        let mut file = File::from(memfd_create("handover", MemfdFlags::CLOEXEC)?);
        let mut writer = BufWriter::new(&file);
        serde_json::to_writer(&mut writer, self)?;
        writer.flush()?;
        drop(writer);
        file.rewind()?;
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const FIRST: &str = include_str!("../../../../tests/fixtures/handover-v1.json");

    #[test]
    fn a_version_1_hand_over_opens_whole() {
        let handover = Handover::read(FIRST.as_bytes()).unwrap();
        assert_eq!(
            handover.proxy.descriptors(),
            [20, 21, 30, 22, 23, 24, 12, 5]
        );
        let again: Value = serde_json::from_reader(handover.write().unwrap()).unwrap();
        assert_eq!(again, serde_json::from_str::<Value>(FIRST).unwrap());
    }

    #[test]
    fn a_later_version_is_refused_as_such() {
        for text in [
            &FIRST.replace("\"version\": 1", "\"version\": 2"),
            r#"{"version": 2}"#,
        ] {
            let refusal = Handover::read(text.as_bytes()).err().unwrap();
            assert!(refusal.what().contains("too old"));
        }
    }
}
