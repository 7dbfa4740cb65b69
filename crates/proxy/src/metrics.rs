//! The counters and histograms. Gauges are worked out from the status when they are asked for.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use lifeline_policy::{Cause, Outcome, Probe};
use prometheus::core::Collector;
use prometheus::proto::{MetricFamily, MetricType};
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry};

use crate::closed::Closed;

const VALID: &str = "the metric's name and labels are fixed, valid and unique";

pub(crate) struct Metrics {
    registry: Registry,
    /// What the binaries before this one had counted. A histogram cannot be set, so it is added.
    carried: RefCell<BTreeMap<String, f64>>,
    pub(crate) accepted: IntCounter,
    closed: IntCounterVec,
    spared: IntCounterVec,
    dials: IntCounterVec,
    pub(crate) retries: IntCounter,
    pub(crate) replays: IntCounter,
    pub(crate) bytes_to_backend: IntCounter,
    pub(crate) bytes_to_client: IntCounter,
    probes_sent: IntCounterVec,
    probes: IntCounterVec,
    probe_time: Histogram,
    pub(crate) time_to_cut: Histogram,
}

#[derive(Clone, Copy)]
pub(crate) enum DialResult {
    Connected,
    Refused,
    Failed,
    /// Another attempt won the race, or took this one's descriptor.
    Abandoned,
}

impl DialResult {
    const ALL: [DialResult; 4] = [
        Self::Connected,
        Self::Refused,
        Self::Failed,
        Self::Abandoned,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Refused => "refused",
            Self::Failed => "failed",
            Self::Abandoned => "abandoned",
        }
    }
}

impl Metrics {
    pub(crate) fn new() -> Metrics {
        let add = Builder(Registry::new_custom(Some("kube_lifeline".into()), None).expect(VALID));
        let bytes = add.counters("relayed_bytes_total", "Bytes relayed.", "to", []);
        Metrics {
            accepted: add.counter("connections_accepted_total", "Client connections accepted."),
            closed: add.counters(
                "connections_closed_total",
                "Client connections closed, by reason.",
                "reason",
                Closed::all().map(Closed::name),
            ),
            spared: add.counters(
                "cuts_observed_total",
                "Cuts that observe-only mode did not make.",
                "reason",
                Cause::ALL.map(Cause::name),
            ),
            dials: add.counters(
                "dials_total",
                "Attempts to connect a client to a backend.",
                "result",
                DialResult::ALL.map(DialResult::name),
            ),
            retries: add.counter("dial_retries_total", "Attempts after a client's first."),
            replays: add.counter(
                "hello_replays_total",
                "ClientHellos replayed to another backend.",
            ),
            bytes_to_backend: bytes.with_label_values(&["backend"]),
            bytes_to_client: bytes.with_label_values(&["client"]),
            probes_sent: add.counters(
                "probes_sent_total",
                "Probes sent, by kind.",
                "kind",
                ["ping", "readyz", "read", "handshake", "eof", "syn"],
            ),
            probes: add.counters(
                "probes_total",
                "Probes of /readyz that ended, by result.",
                "result",
                ["passed", "denied", "failed"],
            ),
            probe_time: add.histogram(
                "probe_duration_seconds",
                "Time that answered probes of /readyz took.",
                &[0.005, 0.025, 0.1, 0.25, 1.0, 2.0, 5.0],
            ),
            time_to_cut: add.histogram(
                "time_to_cut_seconds",
                "Time from the first suspicion of a fault to each cut for it.",
                &[0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0],
            ),
            registry: add.0,
            carried: RefCell::default(),
        }
    }

    pub(crate) fn count_closed(&self, closed: Closed) {
        self.closed.with_label_values(&[closed.name()]).inc();
    }

    pub(crate) fn count_spared(&self, cause: Cause) {
        self.spared.with_label_values(&[cause.name()]).inc();
    }

    pub(crate) fn count_dial(&self, result: DialResult) {
        self.dials.with_label_values(&[result.name()]).inc();
    }

    pub(crate) fn count_probe_sent(&self, probe: Probe) {
        let kind = match probe {
            Probe::Ping => "ping",
            Probe::Readyz => "readyz",
            Probe::Read | Probe::Reread => "read",
            Probe::Handshake => "handshake",
            Probe::Eof => "eof",
            Probe::RoutineSyn => "syn",
        };
        self.probes_sent.with_label_values(&[kind]).inc();
    }

    /// `took` is `None` for a probe that got no answer.
    pub(crate) fn count_readyz(&self, outcome: &Outcome, took: Option<Duration>) {
        let result = match outcome {
            Outcome::Ready => "passed",
            Outcome::Denied(401 | 403) => "denied",
            _ => "failed",
        };
        self.probes.with_label_values(&[result]).inc();
        if let Some(took) = took {
            self.probe_time.observe(took.as_secs_f64());
        }
    }

    pub(crate) fn gather(&self) -> Vec<MetricFamily> {
        let mut families = self.registry.gather();
        let carried = self.carried.borrow();
        map_values(&mut families, |series, value| {
            value + carried.get(&series).unwrap_or(&0.0)
        });
        families
    }

    pub(crate) fn carry(&self) -> BTreeMap<String, f64> {
        let mut values = BTreeMap::new();
        map_values(&mut self.gather(), |series, value| {
            *values.entry(series).or_insert(value)
        });
        values
    }

    pub(crate) fn resume(&self, carried: BTreeMap<String, f64>) {
        self.carried.replace(carried);
    }
}

/// Replaces each number by what `map` makes of it and of its series's name.
fn map_values(families: &mut [MetricFamily], mut map: impl FnMut(String, f64) -> f64) {
    for family in families {
        let (name, kind) = (family.name().to_owned(), family.get_field_type());
        for metric in family.mut_metric() {
            let labels = metric.get_label().iter();
            let labels = labels.map(|label| format!(" {}={}", label.name(), label.value()));
            let series = name.clone() + &labels.collect::<String>();
            if kind == MetricType::COUNTER {
                let mut counter = metric.get_counter().clone();
                counter.set_value(map(series, counter.get_value()));
                metric.set_counter(counter);
                continue;
            }
            let mut histogram = metric.get_histogram().clone();
            let mut part = |part: &str, value: f64| map(format!("{series} {part}"), value);
            histogram.set_sample_sum(part("sum", histogram.get_sample_sum()));
            histogram.set_sample_count(part("count", histogram.get_sample_count() as f64) as u64);
            let mut buckets = histogram.get_bucket().to_vec();
            for bucket in &mut buckets {
                let bound = format!("le={}", bucket.upper_bound());
                bucket.set_cumulative_count(part(&bound, bucket.cumulative_count() as f64) as u64);
            }
            histogram.set_bucket(buckets);
            metric.set_histogram(histogram);
        }
    }
}

/// Makes metrics, and registers each.
struct Builder(Registry);

impl Builder {
    fn register<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect(VALID);
        self.0.register(Box::new(metric.clone())).expect(VALID);
        metric
    }

    fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.register(IntCounter::new(name, help))
    }

    fn counters<'a>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = &'a str>,
    ) -> IntCounterVec {
        let counters = self.register(IntCounterVec::new(Opts::new(name, help), &[label]));
        // Every series is there from the start, so that `increase()` sees its first step.
        for value in values {
            counters.with_label_values(&[value]);
        }
        counters
    }

    fn histogram(&self, name: &str, help: &str, buckets: &[f64]) -> Histogram {
        self.register(Histogram::with_opts(
            HistogramOpts::new(name, help).buckets(buckets.to_vec()),
        ))
    }
}
