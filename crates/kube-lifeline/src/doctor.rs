//! `doctor`: checks a node from first principles, with or without a running proxy, and changes
//! nothing.

mod balancer;
mod coverage;
mod fence;
mod findings;
mod kubelet;
mod masters;
mod ports;
mod setup;

use std::process::ExitCode;

use lifeline_node::conntrack;
use lifeline_terminal::exit::Code;
use lifeline_terminal::screen;

use self::findings::{Findings, Level};
use self::setup::Setup;
use crate::cli::DoctorArgs;

pub(crate) async fn examine(args: &DoctorArgs) -> ExitCode {
    let mut findings = Findings::default();
    let setup = Setup::gather(&args.flags, &mut findings).await;
    ports::check(&setup, &mut findings);
    let mut lookups = Findings::default();
    let resolved = setup.resolve(&mut lookups).await;
    let exams = masters::examine(&setup, &resolved).await;
    if let Some(full) = conntrack::full_table() {
        // It makes DNS and every master look bad.
        findings.fail("conntrack", full);
    } else {
        // With no network, DNS fails too. That is not a second fault.
        if !masters::cut_off(&exams) {
            findings.append(lookups);
        }
        masters::report(&exams, &mut findings);
    }
    masters::report_missing(&setup, &mut findings);
    balancer::check(&setup, &resolved, &exams, &mut findings).await;
    kubelet::check(&setup, &exams, &mut findings).await;
    fence::check(&setup, &exams, &mut findings).await;
    coverage::check(&setup, &exams, &mut findings);

    let worst = findings.worst();
    if args.json {
        let report = serde_json::json!({
            "version": env!("CARGO_PKG_VERSION"),
            "level": worst,
            "findings": findings,
            "status": setup.proxy,
        });
        screen::print(&format!("{report:#}\n"));
    } else {
        screen::print(&findings.lay_out());
    }
    match worst {
        Level::Ok => ExitCode::SUCCESS,
        Level::Warn => Code::Degraded.into(),
        Level::Fail => Code::Down.into(),
    }
}
