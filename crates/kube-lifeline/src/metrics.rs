//! `/metrics`. Gauges are made anew from the status at each scrape, so a backend that is gone
//! leaves no series.

use lifeline_policy::Verdict;
use lifeline_proxy::status::{HelperState, Status};
use procfs::WithCurrentSystemInfo;
use procfs::process::Process;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::conditions::{Conditions, Upgrades};
use crate::log;
use crate::pods_report::PodsReport;
use crate::unix_time::unix_seconds;

const NO_LABELS: &[&str] = &[];

/// This reads `/proc`, so it blocks.
pub(crate) fn render(
    status: &Status,
    conditions: &Conditions,
    mut families: Vec<MetricFamily>,
) -> Result<String> {
    let ours = Page(Registry::new_custom(Some("kube_lifeline".into()), None)?);
    add_backends(&ours, status)?;
    add_sources(&ours, status)?;
    add_fence(&ours, status, conditions)?;
    add_proxy(&ours, status)?;
    add_conditions(&ours, conditions)?;
    let process = Page(Registry::new_custom(Some("process".into()), None)?);
    add_process(&process, status)?;

    families.extend(ours.0.gather());
    families.extend(process.0.gather());
    families.sort_by(|one, other| one.name().cmp(other.name()));
    TextEncoder::new().encode_to_string(&families)
}

fn add_backends(page: &Page, status: &Status) -> Result<()> {
    let help = "1 for the backend's verdict, 0 for the others.";
    let verdicts = page.gauges("backend_verdict", help, &["backend", "verdict"])?;
    let connections = page.gauges(
        "backend_connections",
        "Connections on the backend.",
        &["backend"],
    )?;
    let homes = page.gauges("backend_home", "1 for this node's home.", &["backend"])?;
    let help = "The smoothed round trip to the backend, once it is known.";
    let round_trips = page.gauges("backend_round_trip_seconds", help, &["backend"])?;
    for backend in &status.backends {
        let address = &*backend.view.address.to_string();
        for verdict in Verdict::ALL {
            let holds = verdict == backend.view.verdict;
            verdicts
                .with_label_values(&[address, verdict.name()])
                .set(holds.into());
        }
        connections
            .with_label_values(&[address])
            .set(backend.connections as f64);
        homes.with_label_values(&[address]).set(backend.home.into());
        if let Some(time) = backend.view.round_trip {
            round_trips
                .with_label_values(&[address])
                .set(time.as_secs_f64());
        }
    }
    let help = "1 for a master that has died, and that nothing has replaced.";
    let missing = page.gauges("master_missing", help, &["backend"])?;
    for master in &status.missing {
        missing.with_label_values(&[master.to_string()]).set(1.0);
    }
    let usable = status.backends.iter().filter(|backend| backend.view.usable);
    let help = "Backends that new connections go to by choice.";
    page.gauge("backends_usable", help, usable.count() as f64)
}

fn add_sources(page: &Page, status: &Status) -> Result<()> {
    let help = "Time since the last answer with an address, or since the start.";
    let ages = page.gauges("upstream_answer_age_seconds", help, &["upstream"])?;
    let help = "Lookups that gave no usable address.";
    let failures = page.counters("upstream_lookup_failures_total", help, &["upstream"])?;
    for source in status.sources.iter().filter(|each| !each.is_forgone()) {
        let labels = [source.source.to_string()];
        let answered = source.history.answered.unwrap_or(status.started);
        ages.with_label_values(&labels)
            .set(unix_seconds(status.now) - unix_seconds(answered));
        failures
            .with_label_values(&labels)
            .inc_by(source.history.failures as f64);
    }
    Ok(())
}

fn add_fence(page: &Page, status: &Status, conditions: &Conditions) -> Result<()> {
    let Some(fence) = status.fence.as_ref().filter(|fence| !fence.is_forgone()) else {
        return Ok(());
    };
    let help = "1 unless something keeps the fence from protecting pods.";
    page.gauge("fence_working", help, fence.problem().is_none())?;
    let help = "1 while another proxy's fence is at work on the node.";
    let stands_by = fence.helper == HelperState::StandingBy;
    page.gauge("fence_standing_by", help, stands_by)?;
    let pods = PodsReport::of(fence).unwrap_or_default();
    let help = "1 unless pods' new connections are known to miss the detour.";
    page.gauge("fence_detour_working", help, pods.detoured != Some(false))?;
    let help = "Pods whose flows the fence cannot reach, unless the settings accept that.";
    let unaccepted = pods.out_of_reach.len() * usize::from(!conditions.allows_bypass);
    page.gauge("fence_pods_out_of_reach", help, unaccepted as f64)?;
    let help = "The node's open flows to the backend that go past the relay.";
    let flows = page.gauges("backend_flows", help, &["backend"])?;
    let help = "1 while flows to the backend are reset.";
    let fenced = page.gauges("backend_fenced", help, &["backend"])?;
    for backend in &status.backends {
        let address = backend.view.address;
        let is_fenced = fence.rejected.iter().any(|each| each.backend == address);
        fenced
            .with_label_values(&[address.to_string()])
            .set(is_fenced.into());
        if let Some(count) = backend.flows {
            flows
                .with_label_values(&[address.to_string()])
                .set(count as f64);
        }
    }
    let help = "Flows that the fence has reset, or refused at their SYN.";
    page.counter("fence_flows_reset_total", help, fence.counts.reset as f64)?;
    let help = "New flows to the Service that the fence has sent to a good backend.";
    page.counter(
        "fence_flows_detoured_total",
        help,
        fence.counts.detoured as f64,
    )
}

fn add_conditions(page: &Page, conditions: &Conditions) -> Result<()> {
    let help = "1 unless the config on disk has been refused.";
    page.gauge("config_in_force", help, conditions.config.is_none())?;
    let upgrades = page.counters(
        "upgrades_total",
        "Upgrades in place, by result.",
        &["result"],
    )?;
    let Upgrades { done, refused, .. } = conditions.upgrades;
    for (result, count) in [("done", done), ("refused", refused)] {
        upgrades.with_label_values(&[result]).inc_by(count as f64);
    }
    let help = "1 unless the masters' addresses cannot be saved.";
    page.gauge("state_writable", help, conditions.state.is_none())?;
    let help = "1 unless the copies of the kubelet's files are no longer kept up to date.";
    page.gauge("mirror_working", help, conditions.mirror.is_none())?;

    let coverage = conditions.coverage.as_ref();
    if let Some(coverage) = coverage {
        let help = "1 while the kubelet goes through the proxy, and will after its next start.";
        let is_protected = coverage.kubelet_problem.is_none() && conditions.port.is_none();
        page.gauge("kubelet_protected", help, is_protected)?;
    }
    let help = "1 for each program that reaches a master past both the relay and the fence.";
    let clients = page.gauges("client_unprotected", help, &["client"])?;
    let unfenced = coverage.iter().flat_map(|coverage| &coverage.unprotected);
    for each in unfenced.chain(&conditions.behind_balancer) {
        clients.with_label_values(&[&each.client]).set(1.0);
    }
    let help = "1 if the settings accept unprotected clients.";
    page.gauge("bypass_allowed", help, conditions.accepts_unprotected())
}

fn add_proxy(page: &Page, status: &Status) -> Result<()> {
    let help = "Clients that are connected or held.";
    page.gauge("connections", help, status.connections as f64)?;
    let help = "The most clients at once.";
    page.gauge("connections_limit", help, status.max_connections as f64)?;
    let help = "Memory that waits for peers to read it, mostly the kernel's.";
    page.gauge("queued_bytes", help, status.queued_bytes as f64)?;
    let help = "1 while clients keep closing in mid-handshake.";
    page.gauge("handshakes_abandoned", help, status.handshakes_abandoned)?;
    let help = "1 if cuts are only logged.";
    page.gauge("observe_only", help, status.observe_only)?;
    let help = "1 if probes verify the backend's certificate.";
    page.gauge("probes_verified", help, status.credentials.verified)?;
    if let Some(expires) = status.credentials.expires {
        let help = "When the client certificate expires.";
        page.gauge(
            "credential_expiry_timestamp_seconds",
            help,
            unix_seconds(expires),
        )?;
    }
    let help = "Log lines lost because their reader stalled.";
    page.counter("log_lines_dropped_total", help, log::dropped_lines() as f64)?;
    let versions = page.gauges("build_info", "The running version.", &["version"])?;
    versions
        .with_label_values(&[env!("CARGO_PKG_VERSION")])
        .set(1.0);
    Ok(())
}

/// The prometheus crate's own collector counts CPU time in whole seconds, which hides an idle
/// proxy's.
fn add_process(page: &Page, status: &Status) -> Result<()> {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let cpu = cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9;
    page.counter("cpu_seconds_total", "User and system CPU time.", cpu)?;
    page.gauge(
        "start_time_seconds",
        "When the process started.",
        unix_seconds(status.started),
    )?;
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        page.gauge("max_fds", "The limit on file descriptors.", limit as f64)?;
    }
    let Ok(own) = Process::myself() else {
        return Ok(());
    };
    if let Ok(stat) = own.stat() {
        page.gauge(
            "resident_memory_bytes",
            "Resident memory.",
            stat.rss_bytes().get() as f64,
        )?;
    }
    if let Ok(count) = own.fd_count() {
        page.gauge("open_fds", "Open file descriptors.", count as f64)?;
    }
    Ok(())
}

/// The metrics of one scrape that share a prefix.
struct Page(Registry);

impl Page {
    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let family = GaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(family.clone()))?;
        Ok(family)
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        let family = CounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(family.clone()))?;
        Ok(family)
    }

    fn gauge(&self, name: &str, help: &str, value: impl Into<f64>) -> Result<()> {
        let family = self.gauges(name, help, NO_LABELS)?;
        family.with_label_values(NO_LABELS).set(value.into());
        Ok(())
    }

    fn counter(&self, name: &str, help: &str, value: f64) -> Result<()> {
        let family = self.counters(name, help, NO_LABELS)?;
        family.with_label_values(NO_LABELS).inc_by(value);
        Ok(())
    }
}
