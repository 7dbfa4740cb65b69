//! `doctor`: checks a node from first principles, with or without a running proxy, and changes nothing.

mod backends;
mod node;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::rc::Rc;

use lifeline_proxy::api::{Credentials, Kubeconfig};
use lifeline_proxy::discovery::{Resolver, Upstream};
use lifeline_proxy::status::Status;
use serde::Serialize;

use crate::cli::DoctorArgs;
use crate::config::Choices;
use crate::error::Error;
use crate::screen::{self, Colour, Screen};
use crate::status::{DEGRADED, DOWN};
use crate::{admin, port};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Finding { check, level: Level::Ok, message: message.into(), remedy: None });
    }

    fn add(&mut self, level: Level, check: &'static str, Error { what, help, .. }: Error) {
        self.0.push(Finding { check, level, message: what, remedy: Some(help) });
    }
}

/// What every check starts from.
struct Node {
    choices: Choices,
    /// The proxy's own view, if it is running.
    proxy: Option<Status>,
    resolver: Resolver,
    kubeconfig: Option<Kubeconfig>,
    credentials: Rc<Credentials>,
}

pub(crate) async fn examine(args: &DoctorArgs) -> ExitCode {
    let mut findings = Findings::default();
    let node = Node::gather(args, &mut findings).await;
    node.check_ports(&mut findings);
    let mut lookups = Findings::default();
    let resolved = node.resolve(&mut lookups).await;
    let exams = node.examine_backends(&resolved).await;
    // With no network, DNS fails too. That is not a second fault.
    if !backends::cut_off(&exams) {
        findings.0.append(&mut lookups.0);
    }
    node.report_backends(&exams, &mut findings);
    node.check_for_load_balancer(&resolved, &exams, &mut findings).await;
    node.check_kubelet(&exams, &mut findings).await;
    node.check_bypass(&exams, &mut findings);

    let worst = findings.0.iter().map(|finding| finding.level).max().unwrap_or(Level::Ok);
    screen::print(&if args.json {
        let report = serde_json::json!({
            "version": env!("CARGO_PKG_VERSION"), "level": worst, "findings": findings.0, "status": node.proxy,
        });
        format!("{report:#}\n")
    } else {
        lay_out(&findings)
    });
    match worst {
        Level::Ok => ExitCode::SUCCESS,
        Level::Warn => DEGRADED.into(),
        Level::Fail => DOWN.into(),
    }
}

impl Node {
    async fn gather(args: &DoctorArgs, findings: &mut Findings) -> Node {
        let choices = match args.flags.load() {
            Ok(choices) => {
                findings.ok("config", "the settings are valid");
                choices
            }
            Err(error) => {
                findings.add(Level::Fail, "config", error);
                args.flags.choices.clone()
            }
        };
        let proxy = match choices.admin() {
            Some(address) => admin::fetch(address).await.ok().map(|report| report.status),
            None => None,
        };
        let mut listeners = proxy.as_ref().map_or_else(|| choices.listen(), |proxy| proxy.listen.clone());
        listeners.extend(listeners.is_empty().then(|| port::choose(choices.host_root()).0));

        let kubeconfig = Kubeconfig::load(choices.kubeconfig.as_deref());
        let kubeconfig =
            kubeconfig.map_err(|error| findings.add(Level::Fail, "credentials", Error::from_advice(error))).ok();
        let credentials = kubeconfig.as_ref().map_or_else(Credentials::none, Credentials::for_probes);
        match (&credentials.status.problem, &credentials.status.kubeconfig) {
            (Some(problem), _) => {
                let level = if credentials.status.plugin_skipped { Level::Warn } else { Level::Fail };
                findings.add(level, "credentials", Error::from_advice(problem));
            }
            (None, Some(path)) => {
                findings.ok("credentials", format!("{path}: a CA; {}", credentials.status.identity.describe()))
            }
            (None, None) => {}
        }
        Node { resolver: choices.resolver(listeners), choices, proxy, kubeconfig, credentials }
    }

    /// The flags', else the running proxy's, else the kubeconfig's.
    fn upstreams(&self) -> Vec<Upstream> {
        let configured = self.choices.upstream.iter().map(|target| target.0.clone()).collect();
        let running = self.proxy.iter().flat_map(|proxy| &proxy.upstreams).filter(|source| source.name.contains(':'));
        let running = running.filter_map(|source| source.name.parse().ok()).collect();
        let inherited = self.kubeconfig.iter().map(|kubeconfig| kubeconfig.server.clone()).collect();
        [configured, running, inherited].into_iter().find(|list: &Vec<_>| !list.is_empty()).unwrap_or_default()
    }

    async fn resolve(&self, findings: &mut Findings) -> Vec<SocketAddr> {
        let upstreams = self.upstreams();
        if upstreams.is_empty() {
            findings.add(
                Level::Fail,
                "discovery",
                Error::new("there is no upstream", "give --upstream or --kubeconfig"),
            );
        }
        let mut all = Vec::new();
        for upstream in upstreams {
            let lookup = self.resolver.lookup(&upstream).await;
            let addresses = lookup.answer.map(|answer| answer.addresses).unwrap_or_default();
            let listed = addresses.iter().map(|address| address.ip().to_string()).collect::<Vec<_>>().join(" ");
            match lookup.problem {
                Some(problem) => {
                    let level = if addresses.is_empty() { Level::Fail } else { Level::Warn };
                    findings.add(level, "discovery", Error::from_advice(format!("{upstream}: {problem}")));
                }
                None => findings.ok("discovery", format!("{upstream} is {listed}")),
            }
            all.extend(addresses);
        }
        all
    }
}

fn lay_out(findings: &Findings) -> String {
    let mut screen = Screen::new();
    for Finding { check, level, message, remedy } in &findings.0 {
        let (word, colour) = match level {
            Level::Ok => ("ok", Colour::Green),
            Level::Warn => ("warn", Colour::Yellow),
            Level::Fail => ("FAIL", Colour::Red),
        };
        screen.highlight(word, colour, |screen| screen.row(&format!("{word:5} {check:16} "), message));
        if let Some(remedy) = remedy {
            screen.row(&format!("{:23}help: ", ""), remedy);
        }
    }
    screen.into_text()
}
