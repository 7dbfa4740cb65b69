//! The report, laid out for a person.

use std::time::{Duration, UNIX_EPOCH};

use anstyle::AnsiColor;
use lifeline_client::names::Upstream;
use lifeline_policy::Verdict;
use lifeline_proxy::status::EntryKind;
use lifeline_terminal::screen::{self, Screen, brief, spaced};

use crate::diagnosis::{Diagnosis, Health};
use crate::report::{BackendReport, EventReport, ProxyReport, Report, SourceReport};

const EVENTS_SHOWN: usize = 12;
const NO_HEAD: &str = "          ";

pub(super) fn lay_out(Report { diagnosis, proxy }: &Report) -> String {
    let mut screen = Screen::default();
    diagnosis_rows(&mut screen, diagnosis);

    let widths = proxy
        .backends
        .iter()
        .map(|backend| backend.address.to_string().len());
    let width = widths.fold("BACKEND".len(), usize::max);
    let flows = if proxy.fence.is_some() { "  FLOWS" } else { "" };
    screen.line("");
    screen.line(&format!(
        "  {:width$}  VERDICT        SINCE   PROBE  CONNS{flows}  SOURCE     WHY",
        "BACKEND"
    ));
    for backend in &proxy.backends {
        backend_row(&mut screen, backend, width, proxy);
    }

    screen.line("");
    for source in &proxy.upstreams {
        source_rows(&mut screen, source, proxy.now);
    }
    probes_row(&mut screen, proxy);
    kubelet_row(&mut screen, proxy);
    fence_rows(&mut screen, proxy);
    proxy_row(&mut screen, proxy);

    if !proxy.events.is_empty() {
        screen.line("");
        screen.line("EVENTS (UTC)");
    }
    let older = proxy.events.len().saturating_sub(EVENTS_SHOWN);
    for event in &proxy.events[older..] {
        event_row(&mut screen, event);
    }
    screen.into_text()
}

fn diagnosis_rows(screen: &mut Screen, diagnosis: &Diagnosis) {
    let (word, colour) = match diagnosis.health {
        Health::Healthy => ("healthy", AnsiColor::Green),
        Health::Degraded => ("degraded", AnsiColor::Yellow),
        Health::Down => ("down", AnsiColor::Red),
    };
    let headline = format!("{word}: {}", diagnosis.summary);
    screen.highlight(word, colour, |screen| screen.line(&headline));
    for (index, finding) in diagnosis.findings.iter().enumerate() {
        // The headline is the first finding, cut to one line.
        if index > 0 {
            screen.row("  also: ", &finding.message);
        } else if headline.len() > screen::WIDTH {
            screen.row("  in full: ", &finding.message);
        }
        screen.row("  help: ", &finding.remedy);
    }
    for note in &diagnosis.notes {
        screen.row("  note: ", note);
    }
}

fn backend_row(screen: &mut Screen, backend: &BackendReport, width: usize, proxy: &ProxyReport) {
    let BackendReport {
        verdict,
        connections,
        evidence,
        ..
    } = backend;
    let home = if backend.home { '*' } else { ' ' };
    let address = backend.address.to_string();
    let since = brief(proxy.now - backend.since);
    let probe = match backend.probe_seconds {
        None => "-".into(),
        Some(seconds @ ..1.0) => format!("{:.0}ms", seconds * 1000.0),
        Some(seconds) => format!("{seconds:.1}s"),
    };
    let flows = match (&proxy.fence, backend.flows) {
        (None, _) => String::new(),
        (Some(_), None) => format!("  {:>5}", "-"),
        (Some(_), Some(flows)) => format!("  {flows:>5}"),
    };
    let source = match &backend.sources[..] {
        [] => "-".into(),
        [only] => kind_of_source(only).into(),
        [first, ..] => format!("{}+", kind_of_source(first)),
    };
    let head = format!(
        "{home} {address:width$}  {verdict:13}  {since:>5}  {probe:>6}  {connections:>5}{flows}  {source:10} "
    );
    let mut why = evidence.clone();
    if backend.load_balancer {
        why += "; load balancer";
    }
    if backend.home {
        why += "; home";
    } else if backend.recovering {
        why += "; not steady yet";
    }
    let colour = match Verdict::from_name(verdict) {
        Some(Verdict::Ready) => AnsiColor::Green,
        Some(
            Verdict::Unknown
            | Verdict::Slow
            | Verdict::Retired
            | Verdict::Drained
            | Verdict::ShuttingDown
            | Verdict::Unroutable,
        ) => AnsiColor::Yellow,
        _ => AnsiColor::Red,
    };
    screen.highlight(verdict, colour, |screen| screen.row(&head, &why));
}

/// An upstream's own name is too long for the column.
fn kind_of_source(name: &str) -> &str {
    match SourceReport::upstream(name).as_ref().map(Upstream::ip) {
        Some(Some(_)) => "address",
        Some(None) => "name",
        None => name,
    }
}

fn source_rows(screen: &mut Screen, source: &SourceReport, now: f64) {
    let answer = match source.answered_at {
        Some(at) => format!("answered {} ago", brief(now - at)),
        None => "no answer yet".into(),
    };
    let next = match source.next_lookup_at {
        Some(at) => format!("next lookup in {}", brief(at - now)),
        None => "asking now".into(),
    };
    screen.row("upstream  ", &format!("{}: {answer}, {next}", source.name));
    if !source.addresses.is_empty() {
        screen.row(
            NO_HEAD,
            &spaced(source.addresses.iter().map(|address| address.ip())),
        );
    }
    if let Some((problem, at)) = source.last_error.as_ref().zip(source.last_error_at) {
        let ago = brief(now - at);
        screen.row(
            NO_HEAD,
            &format!("last error, {ago} ago: {}", problem.what()),
        );
    }
}

fn probes_row(screen: &mut Screen, proxy: &ProxyReport) {
    let credentials = &proxy.credentials;
    let verified = if credentials.verified {
        "verified"
    } else {
        "unverified"
    };
    let mut text = format!("{verified}, {}", credentials.identity.describe());
    if let Some(at) = credentials.expires_at.filter(|&at| at > proxy.now) {
        text += &format!(", expires in {}", brief(at - proxy.now));
    }
    if credentials.plugin_skipped {
        text += ", exec plugin not run";
    }
    if let Some(path) = &credentials.kubeconfig {
        text += &format!(", from {path}");
    }
    screen.row("probes    ", &text);
}

fn kubelet_row(screen: &mut Screen, proxy: &ProxyReport) {
    if let Some(coverage) = &proxy.coverage {
        let text = match coverage.kubelet_problem {
            None => "goes through the proxy",
            Some(_) => "does not go through the proxy",
        };
        screen.row("kubelet   ", text);
    }
}

fn fence_rows(screen: &mut Screen, proxy: &ProxyReport) {
    let head = "fence     ";
    let Some(fence) = &proxy.fence else {
        let text = match &proxy.coverage {
            Some(coverage) if coverage.fenced => "off here, and on in another proxy on this node",
            _ => "off, so this proxy frees only the clients that dial it",
        };
        return screen.row(head, text);
    };
    if fence.standing_by {
        return screen.row(
            head,
            "stands by, since another proxy's is at work on this node",
        );
    }
    if fence.forgone {
        return screen.row(head, "cannot work on this node");
    }
    if !fence.active {
        return screen.row(head, "not working");
    }
    let service = match fence.service {
        Some(address) => format!("the Service {address}"),
        None => "no Service".into(),
    };
    let (reset, detoured) = (fence.flows_reset, fence.flows_detoured);
    let text =
        format!("on, for the masters and {service}; {reset} flows reset, {detoured} detoured");
    screen.row(head, &text);
    if let Some(pods) = &fence.pods {
        let unless = if proxy.observe_only {
            "without observe-only: "
        } else {
            ""
        };
        screen.row(NO_HEAD, &format!("{unless}{}", pods.summary));
    }
    let is = if proxy.observe_only { "would be" } else { "is" };
    for fenced in &fence.fenced {
        let (backend, since) = (fenced.backend, brief(proxy.now - fenced.since));
        let text = format!(
            "{backend} {is} fenced, since {since} ago: {}",
            fenced.reason
        );
        screen.row(NO_HEAD, &text);
    }
    if let Some(detour) = &fence.detour {
        let (backend, since) = (detour.backend, brief(proxy.now - detour.since));
        let text = format!("the Service {is} detoured to {backend}, since {since} ago");
        screen.row(NO_HEAD, &text);
    }
}

fn proxy_row(screen: &mut Screen, proxy: &ProxyReport) {
    let ProxyReport {
        version,
        connections,
        max_connections,
        ..
    } = proxy;
    let listen = spaced(&proxy.listen);
    let up = brief(proxy.now - proxy.started_at);
    let mut text =
        format!("{version} on {listen}, up {up}, {connections} of {max_connections} connections");
    if let Some(at) = proxy.upgrades.at {
        text += &format!(", upgraded {} ago", brief(proxy.now - at));
    }
    if proxy.observe_only {
        text += ", observing only: nothing is cut";
    }
    screen.row("proxy     ", &text);
}

fn event_row(screen: &mut Screen, event: &EventReport) {
    let EventReport {
        kind,
        backend,
        detail,
        ..
    } = event;
    // humantime panics past the year 9999, and the report comes from outside.
    let seconds = (event.at as u64).min(u32::MAX.into());
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds));
    let month_to_second = time.to_string()[5..19].replace('T', " ");
    let what = match (&event.client, &event.reason) {
        (Some(client), Some(reason)) => format!("{kind} {client}: {reason}, {detail}"),
        _ if kind == EntryKind::Verdict.name() => detail.clone(),
        _ => format!("{kind}: {detail}"),
    };
    screen.row(&format!("{month_to_second}  {backend}  "), &what);
}
