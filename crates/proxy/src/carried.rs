//! What a proxy hands to the binary that takes over from it.
//!
//! It is a stored format, which every later release must read. So a field may be added but never
//! changed, and verdicts and causes are their names. A descriptor is its number.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use lifeline_fence::{Counts, Fault};
use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
pub struct Carried {
    pub(crate) started: Option<SystemTime>,
    pub(crate) connections: Vec<CarriedConnection>,
    pub(crate) backends: Vec<CarriedBackend>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) missing: Vec<SocketAddr>,
    /// Each master that an operator has drained, and since when.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) drained: BTreeMap<IpAddr, SystemTime>,
    pub(crate) fence: Option<CarriedFence>,
    /// By the series's name and labels.
    pub(crate) counters: BTreeMap<String, f64>,
    /// By the source's name.
    pub(crate) lookup_failures: BTreeMap<String, u64>,
    pub(crate) events: Vec<CarriedEvent>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CarriedConnection {
    pub(crate) client: RawFd,
    /// All that the client has sent, for as long as it may be replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) hello: Option<Bytes>,
    /// `None` while it is being dialled.
    pub(crate) flow: Option<CarriedFlow>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CarriedFlow {
    pub(crate) address: SocketAddr,
    pub(crate) socket: RawFd,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) to_backend: Option<Held>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) to_client: Option<Held>,
}

/// Bytes that have been read from one side, and that the other has yet to take.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Held {
    Bytes(Bytes),
    /// All that can be read from it.
    Pipe(RawFd),
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

#[derive(Deserialize, Serialize)]
pub(crate) struct CarriedBackend {
    pub(crate) address: SocketAddr,
    pub(crate) sources: Vec<String>,
    pub(crate) verdict: String,
    pub(crate) since: Option<SystemTime>,
    pub(crate) usable: bool,
    pub(crate) recovering: bool,
    pub(crate) round_trip: Option<Duration>,
    pub(crate) lenient: bool,
    /// The kept connection.
    pub(crate) probe_socket: Option<RawFd>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CarriedFence {
    /// `None` if it has gone.
    pub(crate) helper: Option<Result<CarriedHelper, Fault>>,
    pub(crate) service: Option<SocketAddr>,
    pub(crate) rejected: Vec<CarriedRejection>,
    pub(crate) detour: Option<(SocketAddr, SystemTime)>,
    pub(crate) counts: Counts,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct CarriedHelper {
    pub(crate) pid: i32,
    pub(crate) channel: RawFd,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CarriedRejection {
    pub(crate) backend: SocketAddr,
    pub(crate) cause: String,
    pub(crate) witness: SocketAddr,
    pub(crate) since: SystemTime,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CarriedEvent {
    pub(crate) at: SystemTime,
    pub(crate) backend: SocketAddr,
    pub(crate) kind: String,
    pub(crate) detail: String,
    /// Of a cut: its cause, and the client.
    pub(crate) cut: Option<(String, String)>,
}

impl Carried {
    /// Those that must stay open through the `exec`.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let mut all = Vec::new();
        for connection in &self.connections {
            all.push(connection.client);
            if let Some(flow) = &connection.flow {
                all.push(flow.socket);
                for held in [&flow.to_backend, &flow.to_client] {
                    if let Some(Held::Pipe(pipe)) = held {
                        all.push(*pipe);
                    }
                }
            }
        }
        all.extend(self.backends.iter().filter_map(|each| each.probe_socket));
        let helper = self.fence.as_ref().and_then(|fence| fence.helper?.ok());
        all.extend(helper.map(|helper| helper.channel));
        all
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> String {
        BASE64_STANDARD.encode(bytes.0)
    }
}

impl TryFrom<String> for Bytes {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Bytes, Self::Error> {
        BASE64_STANDARD.decode(text).map(Bytes)
    }
}
