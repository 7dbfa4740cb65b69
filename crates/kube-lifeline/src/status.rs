//! `status`: fetches the running proxy's report, and lays it out for a person.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use lifeline_proxy::discovery::Upstream;
use lifeline_proxy::status::{BackendStatus, Event, Status, UpstreamStatus};

use crate::admin::{self, Report};
use crate::cli::StatusArgs;
use crate::config::{Choices, Flags};
use crate::diagnosis::Health;
use crate::error::{Error, OrError};
use crate::screen::{self, Colour, Screen, brief};

pub(crate) const DEGRADED: u8 = 3;
pub(crate) const DOWN: u8 = 4;
const NOT_RUNNING: u8 = 5;
const EVENTS_SHOWN: usize = 12;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(crate) async fn show(args: &StatusArgs) -> Result<ExitCode, Error> {
    let address = match &args.admin {
        Some(address) => address.0,
        None => {
            // A proxy goes on running when its config is broken, and that is just when its status is wanted.
            let choices = Flags { config: args.config.clone(), ..Flags::default() }.load().unwrap_or_else(|error| {
                eprintln!("warning: {}; trying the default admin address", error.what);
                Choices::default()
            });
            choices.admin().ok_or_else(|| {
                Error::new("the config turns the admin listener off", "set `admin` there, and reload the proxy")
            })?
        }
    };
    if !args.watch {
        let report = fetch(address).await?;
        screen::print(&if args.json {
            serde_json::to_string_pretty(&report).unwrap_or_default() + "\n"
        } else {
            lay_out(&report)
        });
        return Ok(match report.diagnosis.health {
            Health::Healthy => ExitCode::SUCCESS,
            Health::Degraded => DEGRADED.into(),
            Health::Down => DOWN.into(),
        });
    }
    let between = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
    loop {
        let frame = match (fetch(address).await, args.json) {
            (Ok(report), true) => serde_json::to_string(&report).unwrap_or_default() + "\n",
            (Ok(report), false) => format!("{between}{}", lay_out(&report)),
            (Err(error), true) => format!("{}\n", serde_json::json!({ "error": error.what })),
            (Err(error), false) => format!("{between}{}\n", error.what),
        };
        if !screen::print(&frame) {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn fetch(address: SocketAddr) -> Result<Report, Error> {
    let help = "see `systemctl status kube-lifeline` or `kube-lifeline doctor`; if it runs, give its --admin address";
    let report =
        admin::fetch(address).await.or_error(format!("kube-lifeline is not running, or not on {address}"), help);
    report.map_err(|error| error.with_code(NOT_RUNNING))
}

fn lay_out(Report { diagnosis, status }: &Report) -> String {
    let mut screen = Screen::new();
    let (word, colour) = match diagnosis.health {
        Health::Healthy => ("healthy", Colour::Green),
        Health::Degraded => ("degraded", Colour::Yellow),
        Health::Down => ("down", Colour::Red),
    };
    let headline = format!("{word}: {}", diagnosis.summary);
    screen.highlight(word, colour, |screen| screen.line(&headline));
    for (index, finding) in diagnosis.findings.iter().enumerate() {
        if index > 0 || headline.len() > screen::WIDTH {
            screen.row(if index > 0 { "  also: " } else { "  in full: " }, &finding.message);
        }
        screen.row("  help: ", &finding.remedy);
    }

    let width = status.backends.iter().map(|backend| backend.address.to_string().len()).fold(7, usize::max);
    screen.line("");
    screen.line(&format!("  {:width$}  VERDICT        SINCE   PROBE  CONNS  SOURCE     WHY", "BACKEND"));
    status.backends.iter().for_each(|backend| backend_row(&mut screen, backend, width, status.now));
    screen.line("");
    status.upstreams.iter().for_each(|upstream| upstream_rows(&mut screen, upstream, status.now));
    own_rows(&mut screen, status);
    if !status.events.is_empty() {
        screen.line("");
        screen.line("EVENTS (UTC)");
    }
    status.events[status.events.len().saturating_sub(EVENTS_SHOWN)..]
        .iter()
        .for_each(|event| event_row(&mut screen, event));
    screen.into_text()
}

fn backend_row(screen: &mut Screen, backend: &BackendStatus, width: usize, now: f64) {
    let BackendStatus { address, verdict, connections, .. } = backend;
    let source = match backend.sources.first().map(String::as_str) {
        Some(source @ ("endpoints" | "local" | "saved")) => source,
        Some(upstream) if upstream.parse::<Upstream>().is_ok_and(|it| it.ip().is_some()) => "address",
        Some(_) => "name",
        None => "-",
    };
    let source = if backend.sources.len() > 1 { format!("{source}+") } else { source.into() };
    let probe = backend
        .probe_seconds
        .map_or("-".into(), |it| if it < 1.0 { format!("{:.0}ms", it * 1000.0) } else { format!("{it:.1}s") });
    let (home, since) = (if backend.home { '*' } else { ' ' }, brief(now - backend.since));
    let head = format!(
        "{home} {:width$}  {verdict:13}  {since:>5}  {probe:>6}  {connections:>5}  {source:10} ",
        address.to_string()
    );
    let note = if backend.home {
        "; home"
    } else if backend.recovering {
        "; not steady yet"
    } else {
        ""
    };
    let colour = match &**verdict {
        "ready" => Colour::Green,
        "unknown" | "slow" | "retired" | "shutting down" => Colour::Yellow,
        _ => Colour::Red,
    };
    screen.highlight(verdict, colour, |screen| screen.row(&head, &format!("{}{note}", backend.evidence)));
}

fn upstream_rows(screen: &mut Screen, upstream: &UpstreamStatus, now: f64) {
    let answer = upstream.answered_at.map_or("no answer yet".into(), |at| format!("answered {} ago", brief(now - at)));
    let next = upstream.next_lookup_at.map_or("asking now".into(), |at| format!("next lookup in {}", brief(at - now)));
    screen.row("upstream  ", &format!("{}: {answer}, {next}", upstream.name));
    if !upstream.addresses.is_empty() {
        screen
            .row("          ", &upstream.addresses.iter().map(|it| it.ip().to_string()).collect::<Vec<_>>().join(" "));
    }
    if let Some((error, at)) = upstream.last_error.as_ref().zip(upstream.last_error_at) {
        screen.row("          ", &format!("last error, {} ago: {}", brief(now - at), Error::from_advice(error).what));
    }
}

fn own_rows(screen: &mut Screen, status: &Status) {
    let credentials = &status.credentials;
    let mut probes = vec![
        if credentials.verified { "verified" } else { "unverified" }.to_string(),
        credentials.identity.describe().into(),
    ];
    probes.extend(
        credentials.expires_at.filter(|&at| at > status.now).map(|at| format!("expires in {}", brief(at - status.now))),
    );
    probes.extend(credentials.plugin_skipped.then(|| "exec plugin not run".into()));
    probes.extend(credentials.kubeconfig.as_ref().map(|path| format!("from {path}")));
    screen.row("probes    ", &probes.join(", "));

    let listen = status.listen.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(" ");
    let mode = if status.observe_only { ", observing only: nothing is cut" } else { "" };
    let Status { version, connections, max_connections, .. } = status;
    let up = brief(status.now - status.started_at);
    screen.row(
        "proxy     ",
        &format!("{version} on {listen}, up {up}, {connections} of {max_connections} connections{mode}"),
    );
}

fn event_row(screen: &mut Screen, Event { at, kind, backend, detail, reason, client }: &Event) {
    let time = UNIX_EPOCH + Duration::from_secs((*at as u64).min(u32::MAX.into()));
    let time = humantime::format_rfc3339_seconds(time).to_string().replace('T', " ");
    let what = match (client, reason) {
        (Some(client), Some(reason)) => format!("{kind} {client}: {reason}, {detail}"),
        _ if kind == "verdict" => detail.clone(),
        _ => format!("{kind}: {detail}"),
    };
    screen.row(&format!("{}  {backend}  ", &time[5..19]), &what);
}
