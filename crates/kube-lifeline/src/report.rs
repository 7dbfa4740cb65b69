//! The JSON of `/status`. Each field is kept in later releases.
//!
//! Times are seconds since the Unix epoch. Verdicts and the like are text, since `status` may be
//! reading another release's report.

mod drains;
mod fence;

use std::net::SocketAddr;

use lifeline_client::names::Upstream;
use lifeline_client::{CredentialsStatus, Identity};
use lifeline_policy::{BackendKind, Source};
use lifeline_problem::Problem;
use lifeline_proxy::status::{BackendStatus, Entry, EntryKind, SourceStatus, Status};
use serde::{Deserialize, Serialize};

use self::drains::DrainsReport;
use self::fence::FenceReport;
use crate::conditions::{Conditions, Coverage, Unprotected, Upgrades};
use crate::diagnosis::Diagnosis;
use crate::unix_time::unix_seconds;

#[derive(Deserialize, Serialize)]
pub(crate) struct Report {
    pub(crate) diagnosis: Diagnosis,
    #[serde(flatten)]
    pub(crate) proxy: ProxyReport,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ProxyReport {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) now: f64,
    pub(crate) started_at: f64,
    pub(crate) listen: Vec<SocketAddr>,
    pub(crate) observe_only: bool,
    pub(crate) connections: usize,
    pub(crate) max_connections: usize,
    pub(crate) queued_bytes: usize,
    pub(crate) handshakes_abandoned: bool,
    pub(crate) backends: Vec<BackendReport>,
    pub(crate) missing: Vec<SocketAddr>,
    pub(crate) drains: DrainsReport,
    pub(crate) behind_balancer: Vec<Unprotected>,
    pub(crate) upstreams: Vec<SourceReport>,
    pub(crate) credentials: CredentialsReport,
    /// `None` while it is off.
    pub(crate) fence: Option<FenceReport>,
    /// `None` unless `install` has set this proxy up.
    pub(crate) coverage: Option<Coverage>,
    pub(crate) upgrades: Upgrades,
    pub(crate) events: Vec<EventReport>,
}

impl Report {
    pub(crate) fn of(status: &Status, conditions: &Conditions) -> Report {
        let proxy = ProxyReport {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            now: unix_seconds(status.now),
            started_at: unix_seconds(status.started),
            listen: status.listen.clone(),
            observe_only: status.observe_only,
            connections: status.connections,
            max_connections: status.max_connections,
            queued_bytes: status.queued_bytes,
            handshakes_abandoned: status.handshakes_abandoned,
            backends: status.backends.iter().map(BackendReport::of).collect(),
            missing: status.missing.clone(),
            drains: DrainsReport::of(status),
            behind_balancer: conditions.behind_balancer.clone(),
            upstreams: status.sources.iter().map(SourceReport::of).collect(),
            credentials: CredentialsReport::of(&status.credentials),
            fence: status.fence.as_ref().map(FenceReport::of),
            coverage: conditions.coverage.clone(),
            upgrades: conditions.upgrades.clone(),
            events: status.journal.iter().map(EventReport::of).collect(),
        };
        Report {
            diagnosis: Diagnosis::of(status, conditions),
            proxy,
        }
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct BackendReport {
    pub(crate) address: SocketAddr,
    pub(crate) verdict: String,
    pub(crate) evidence: String,
    pub(crate) since: f64,
    pub(crate) steady_since: Option<f64>,
    pub(crate) probe_seconds: Option<f64>,
    pub(crate) round_trip_seconds: Option<f64>,
    pub(crate) connections: usize,
    /// The node's other connections to it. `None` unless a fence has counted them.
    pub(crate) flows: Option<usize>,
    pub(crate) sources: Vec<String>,
    pub(crate) usable: bool,
    pub(crate) recovering: bool,
    pub(crate) home: bool,
    #[serde(default)]
    pub(crate) load_balancer: bool,
    /// Whether a drain holds for it, whatever its verdict.
    #[serde(default)]
    pub(crate) drained: bool,
}

impl BackendReport {
    fn of(backend: &BackendStatus) -> BackendReport {
        let view = &backend.view;
        BackendReport {
            address: view.address,
            verdict: view.verdict.to_string(),
            evidence: view.evidence.to_string(),
            since: unix_seconds(backend.since),
            steady_since: backend.steady_since.map(unix_seconds),
            probe_seconds: backend.probe_time.map(|took| took.as_secs_f64()),
            round_trip_seconds: view.round_trip.map(|time| time.as_secs_f64()),
            connections: backend.connections,
            flows: backend.flows,
            sources: view.sources.iter().map(Source::to_string).collect(),
            usable: view.usable,
            recovering: view.recovering,
            home: backend.home,
            load_balancer: view.kind == BackendKind::Balancer,
            drained: view.is_drained,
        }
    }
}

/// An upstream, or one of the other sources: `endpoints` and `local`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SourceReport {
    pub(crate) name: String,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) answered_at: Option<f64>,
    pub(crate) next_lookup_at: Option<f64>,
    pub(crate) problem: Option<Problem>,
    pub(crate) last_error: Option<Problem>,
    pub(crate) last_error_at: Option<f64>,
    pub(crate) failures: u64,
}

impl SourceReport {
    /// The upstream that a source's name stands for. Only an upstream's name has a port.
    pub(crate) fn upstream(name: &str) -> Option<Upstream> {
        name.parse().ok().filter(|_| name.contains(':'))
    }

    fn of(source: &SourceStatus) -> SourceReport {
        let history = source.history.clone();
        let (last_error_at, last_error) = history.last_problem.unzip();
        SourceReport {
            name: source.source.to_string(),
            addresses: history.addresses,
            answered_at: history.answered.map(unix_seconds),
            next_lookup_at: source.next_lookup.map(unix_seconds),
            problem: history.problem,
            last_error,
            last_error_at: last_error_at.map(unix_seconds),
            failures: history.failures,
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct CredentialsReport {
    pub(crate) kubeconfig: Option<String>,
    pub(crate) verified: bool,
    pub(crate) identity: Identity,
    pub(crate) expires_at: Option<f64>,
    pub(crate) plugin_skipped: bool,
    pub(crate) problem: Option<Problem>,
}

impl CredentialsReport {
    fn of(credentials: &CredentialsStatus) -> CredentialsReport {
        CredentialsReport {
            kubeconfig: credentials
                .kubeconfig
                .as_ref()
                .map(|path| path.display().to_string()),
            verified: credentials.verified,
            identity: credentials.identity,
            expires_at: credentials.expires.map(unix_seconds),
            plugin_skipped: credentials.plugin_skipped,
            problem: credentials.problem.clone(),
        }
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct EventReport {
    pub(crate) at: f64,
    pub(crate) kind: String,
    pub(crate) backend: SocketAddr,
    pub(crate) detail: String,
    /// Only a cut has these two.
    pub(crate) reason: Option<String>,
    pub(crate) client: Option<String>,
}

impl EventReport {
    fn of(entry: &Entry) -> EventReport {
        let (reason, client) = match &entry.kind {
            EntryKind::Cut { cause, client, .. } => {
                (Some(cause.name().into()), Some(client.clone()))
            }
            _ => (None, None),
        };
        EventReport {
            at: unix_seconds(entry.at),
            kind: entry.kind.name().into(),
            backend: entry.backend,
            detail: entry.detail.clone(),
            reason,
            client,
        }
    }
}
