//! `/metrics`. Gauges are made anew from the status at each scrape, so a backend that is gone leaves no series.

use std::fs;

use lifeline_policy::Verdict;
use lifeline_proxy::status::Status;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, Result, TextEncoder};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::run::dropped_lines;

struct Families(Vec<MetricFamily>);

impl Families {
    /// A name that ends in `_total` makes a counter.
    fn add<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        series: impl IntoIterator<Item = ([String; N], f64)>,
    ) -> Result<()> {
        let options = Opts::new(name, help).namespace(if name.starts_with("process_") { "" } else { "kube_lifeline" });
        self.0.extend(if name.ends_with("_total") {
            let family = CounterVec::new(options, &labels)?;
            series.into_iter().for_each(|(labels, value)| family.with_label_values(&labels).inc_by(value));
            family.collect()
        } else {
            let family = GaugeVec::new(options, &labels)?;
            series.into_iter().for_each(|(labels, value)| family.with_label_values(&labels).set(value));
            family.collect()
        });
        Ok(())
    }

    fn one(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) -> Result<()> {
        self.add(name, help, [], value.into().map(|value| ([], value)))
    }
}

/// This reads `/proc`, so it blocks.
pub(crate) fn render(status: &Status, counters: Vec<MetricFamily>) -> Result<String> {
    let mut all = Families(counters);
    let (backends, upstreams) = (|| status.backends.iter(), || status.upstreams.iter());

    let verdicts = backends().flat_map(|it| {
        Verdict::ALL
            .map(|verdict| ([it.address.to_string(), verdict.name().into()], f64::from(it.verdict == verdict.name())))
    });
    all.add("backend_verdict", "1 for the backend's verdict, 0 for the others.", ["backend", "verdict"], verdicts)?;
    let connections = backends().map(|it| ([it.address.to_string()], it.connections as f64));
    all.add("backend_connections", "Connections on the backend.", ["backend"], connections)?;
    let homes = backends().map(|it| ([it.address.to_string()], f64::from(it.home)));
    all.add("backend_home", "1 for this node's home.", ["backend"], homes)?;
    all.one(
        "backends_usable",
        "Backends that new connections go to by choice.",
        backends().filter(|it| it.usable).count() as f64,
    )?;
    all.one("connections", "Clients that are connected or held.", status.connections as f64)?;
    all.one("connections_limit", "The most clients at once.", status.max_connections as f64)?;
    all.one(
        "handshakes_abandoned",
        "1 while clients keep closing in mid-handshake.",
        f64::from(status.handshakes_abandoned),
    )?;
    all.one("observe_only", "1 if cuts are only logged.", f64::from(status.observe_only))?;

    let ages = upstreams().map(|it| ([it.name.clone()], status.now - it.answered_at.unwrap_or(status.started_at)));
    all.add(
        "upstream_answer_age_seconds",
        "Time since the last answer with an address, or since the start.",
        ["upstream"],
        ages,
    )?;
    let failures = upstreams().map(|it| ([it.name.clone()], it.failures as f64));
    all.add("upstream_lookup_failures_total", "Lookups that gave no usable address.", ["upstream"], failures)?;
    all.one(
        "credential_expiry_timestamp_seconds",
        "When the client certificate expires.",
        status.credentials.expires_at,
    )?;
    all.one(
        "probes_verified",
        "1 if probes verify the backend's certificate.",
        f64::from(status.credentials.verified),
    )?;
    all.one("log_lines_dropped_total", "Log lines lost because their reader stalled.", dropped_lines() as f64)?;
    all.add("build_info", "The running version.", ["version"], [([status.version.clone()], 1.0)])?;

    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let pages =
        fs::read_to_string("/proc/self/statm").ok().and_then(|text| text.split(' ').nth(1)?.parse::<f64>().ok());
    all.one("process_cpu_seconds_total", "User and system CPU time.", cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9)?;
    all.one(
        "process_resident_memory_bytes",
        "Resident memory.",
        pages.map(|pages| pages * rustix::param::page_size() as f64),
    )?;
    all.one(
        "process_open_fds",
        "Open file descriptors.",
        fs::read_dir("/proc/self/fd").ok().map(|fds| fds.count() as f64),
    )?;
    all.one(
        "process_max_fds",
        "The limit on file descriptors.",
        getrlimit(Resource::Nofile).current.map(|limit| limit as f64),
    )?;
    all.one("process_start_time_seconds", "When the process started.", status.started_at)?;

    all.0.retain(|family| !family.get_metric().is_empty());
    all.0.sort_by(|a, b| a.name().cmp(b.name()));
    TextEncoder::new().encode_to_string(&all.0)
}
