//! `status`: fetches the running proxy's report, and shows it.

mod layout;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use lifeline_node::conntrack;
use lifeline_problem::{OrProblem, Problem};
use lifeline_terminal::exit::{Code, Error};
use lifeline_terminal::screen;

use self::layout::lay_out;
use crate::admin;
use crate::cli::{StatusArgs, WhichProxy};
use crate::config::Flags;
use crate::diagnosis::Health;
use crate::last_good::LastGood;
use crate::report::Report;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(crate) async fn show(args: &StatusArgs) -> Result<ExitCode, Error> {
    let address = admin_address(&args.proxy)?;
    if args.watch {
        watch(address, args).await;
        return Ok(ExitCode::SUCCESS);
    }
    let report = fetch(address).await.map_err(|problem| Error {
        problem,
        code: Code::NotRunning,
    })?;
    if args.json {
        screen::print(&(serde_json::to_string_pretty(&report).unwrap_or_default() + "\n"));
    } else {
        screen::print(&lay_out(&report));
    }
    Ok(match report.diagnosis.health {
        Health::Healthy => ExitCode::SUCCESS,
        Health::Degraded => Code::Degraded.into(),
        Health::Down => Code::Down.into(),
    })
}

pub(crate) fn admin_address(args: &WhichProxy) -> Result<SocketAddr, Problem> {
    if let Some(address) = args.admin {
        return Ok(address.0);
    }
    let flags = Flags {
        config: args.config.clone(),
        ..Flags::default()
    };
    // A proxy goes on running when its config is broken, and that is just when its status is
    // wanted.
    let config = flags.load().unwrap_or_else(|error| {
        eprintln!(
            "warning: {}; going by the last config that worked, or the defaults",
            error.problem.what()
        );
        let text = LastGood::of_the_usual_service().text.unwrap_or_default();
        flags.over_text(&text).unwrap_or_default()
    });
    let help = "set `admin` there, and reload the proxy";
    config
        .admin()
        .ok_or_else(|| Problem::new("the config turns the admin listener off", help))
}

/// Returns when no one is reading any more.
async fn watch(address: SocketAddr, args: &StatusArgs) {
    let between = if std::io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        "\n"
    };
    loop {
        let frame = match fetch(address).await {
            Ok(report) if args.json => serde_json::to_string(&report).unwrap_or_default() + "\n",
            Ok(report) => format!("{between}{}", lay_out(&report)),
            Err(problem) if args.json => {
                format!("{}\n", serde_json::json!({ "error": problem.what() }))
            }
            Err(problem) => format!("{between}{}\n", problem.what()),
        };
        if !screen::print(&frame) {
            return;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub(crate) async fn fetch(address: SocketAddr) -> Result<Report, Problem> {
    let what = format!("kube-lifeline is not running, or not on {address}");
    let help = "see `systemctl status kube-lifeline` or `kube-lifeline doctor`; \
                if it runs, give its --admin address";
    let report = admin::fetch(address).await.or_problem(what, help);
    // A full table drops this very connection too.
    report.map_err(|problem| match conntrack::full_table() {
        Some(full) => full.about("cannot reach kube-lifeline"),
        None => problem,
    })
}
