//! What the proxy sees and what it did. These are the fields of `/status`, so each is kept in later releases.
//!
//! Times are seconds since the Unix epoch.

use std::net::SocketAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// To the millisecond.
pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1000.0
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub now: f64,
    pub started_at: f64,
    pub listen: Vec<SocketAddr>,
    pub observe_only: bool,
    pub connections: usize,
    pub max_connections: usize,
    /// Whether clients keep hanging up on seeing the apiserver's certificate.
    pub handshakes_abandoned: bool,
    pub backends: Vec<BackendStatus>,
    pub upstreams: Vec<UpstreamStatus>,
    pub credentials: CredentialsStatus,
    /// Oldest first.
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BackendStatus {
    pub address: SocketAddr,
    pub verdict: String,
    pub evidence: String,
    pub since: f64,
    /// How long the last probe took, unless the backend has gone silent.
    pub probe_seconds: Option<f64>,
    pub connections: usize,
    pub sources: Vec<String>,
    pub usable: bool,
    pub recovering: bool,
    pub home: bool,
}

/// An upstream, or one of the other sources: `endpoints` and `local`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct UpstreamStatus {
    pub name: String,
    /// The last answer that had any.
    pub addresses: Vec<SocketAddr>,
    pub answered_at: Option<f64>,
    pub next_lookup_at: Option<f64>,
    /// What is wrong as of the last lookup.
    pub problem: Option<String>,
    pub last_error: Option<String>,
    pub last_error_at: Option<f64>,
    pub failures: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct CredentialsStatus {
    pub kubeconfig: Option<String>,
    /// Whether probes check the backend's certificate.
    pub verified: bool,
    pub identity: Identity,
    pub expires_at: Option<f64>,
    /// Whether `problem` says only that the kubeconfig's exec plugin is not run.
    pub plugin_skipped: bool,
    pub problem: Option<String>,
}

impl CredentialsStatus {
    pub fn is_expired(&self, now: f64) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Identity {
    #[default]
    Anonymous,
    Certificate,
    Token,
}

impl Identity {
    pub fn describe(self) -> &'static str {
        match self {
            Identity::Anonymous => "anonymous",
            Identity::Certificate => "client certificate",
            Identity::Token => "token",
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Event {
    pub at: f64,
    /// `verdict`, `added`, `removed`, `cut` or `would cut`.
    pub kind: String,
    pub backend: SocketAddr,
    pub detail: String,
    /// For a cut: the verdict or other cause, and the client's process or else its address.
    pub reason: Option<String>,
    pub client: Option<String>,
}
