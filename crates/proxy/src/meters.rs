//! The counters and histograms. Gauges are worked out from the status when they are asked for.

use lifeline_policy::Cause;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts};

use crate::data::Closed;

pub(crate) struct Meters {
    pub(crate) accepted: IntCounter,
    closed: IntCounterVec,
    spared: IntCounterVec,
    pub(crate) dials: IntCounterVec,
    pub(crate) retries: IntCounter,
    pub(crate) replays: IntCounter,
    bytes: IntCounterVec,
    pub(crate) bytes_up: IntCounter,
    pub(crate) bytes_down: IntCounter,
    pub(crate) probes: IntCounterVec,
    pub(crate) probe_time: Histogram,
    pub(crate) time_to_cut: Histogram,
}

const VALID: &str = "the metric's name and labels are fixed, and valid";

fn counter(name: &str, help: &str) -> IntCounter {
    IntCounter::with_opts(Opts::new(name, help).namespace("kube_lifeline")).expect(VALID)
}

/// Every series is there from the start, so that `increase()` sees its first step.
fn counters<'a>(name: &str, help: &str, label: &str, values: impl IntoIterator<Item = &'a str>) -> IntCounterVec {
    let counters = IntCounterVec::new(Opts::new(name, help).namespace("kube_lifeline"), &[label]).expect(VALID);
    values.into_iter().for_each(|value| _ = counters.with_label_values(&[value]));
    counters
}

fn histogram(name: &str, help: &str, buckets: &[f64]) -> Histogram {
    Histogram::with_opts(HistogramOpts::new(name, help).namespace("kube_lifeline").buckets(buckets.to_vec()))
        .expect(VALID)
}

impl Meters {
    pub(crate) fn new() -> Meters {
        let bytes = counters("relayed_bytes_total", "Bytes relayed.", "to", []);
        Meters {
            accepted: counter("connections_accepted_total", "Client connections accepted."),
            closed: counters(
                "connections_closed_total",
                "Client connections closed, by reason.",
                "reason",
                Closed::all().map(Closed::name),
            ),
            spared: counters(
                "cuts_observed_total",
                "Cuts that observe-only mode did not make.",
                "reason",
                Cause::ALL.map(Cause::name),
            ),
            dials: counters(
                "dials_total",
                "Attempts to connect a client to a backend.",
                "result",
                ["connected", "refused", "failed", "abandoned"],
            ),
            retries: counter("dial_retries_total", "Attempts after a client's first."),
            replays: counter("hello_replays_total", "ClientHellos replayed to another backend."),
            bytes_up: bytes.with_label_values(&["backend"]),
            bytes_down: bytes.with_label_values(&["client"]),
            bytes,
            probes: counters("probes_total", "Probes that ended, by result.", "result", ["passed", "denied", "failed"]),
            probe_time: histogram(
                "probe_duration_seconds",
                "Time that answered probes took.",
                &[0.005, 0.025, 0.1, 0.25, 1.0, 2.0, 5.0],
            ),
            time_to_cut: histogram(
                "time_to_cut_seconds",
                "Time from the first suspicion of a fault to each cut for it.",
                &[0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0],
            ),
        }
    }

    pub(crate) fn count_closed(&self, closed: Closed) {
        self.closed.with_label_values(&[closed.name()]).inc();
    }

    pub(crate) fn count_spared(&self, cause: Cause) {
        self.spared.with_label_values(&[cause.name()]).inc();
    }

    pub(crate) fn gather(&self) -> Vec<MetricFamily> {
        let all: [&dyn Collector; 10] = [
            &self.accepted,
            &self.closed,
            &self.spared,
            &self.dials,
            &self.retries,
            &self.replays,
            &self.bytes,
            &self.probes,
            &self.probe_time,
            &self.time_to_cut,
        ];
        all.iter().flat_map(|meter| meter.collect()).collect()
    }
}
