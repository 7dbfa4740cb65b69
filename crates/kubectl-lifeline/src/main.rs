//! `kubectl lifeline`: asks every node's proxy, and drains a master for all of them at once.
//!
//! It runs on operators' laptops, so it uses nothing that only Linux has.

mod cli;
mod cluster;
mod complete;
mod drain;
mod fleet;
mod leavers;
mod masters;
mod progress;
mod status;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use lifeline_problem::{OrProblem, Problem};
use lifeline_terminal::exit::Error;
use lifeline_terminal::manual;

use crate::cli::{PluginCli, Verb};
use crate::cluster::Cluster;

fn main() -> ExitCode {
    start(&PluginCli::parse()).unwrap_or_else(|problem| Error::from(problem).report())
}

fn start(cli: &PluginCli) -> Result<ExitCode, Problem> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .or_problem("cannot start", "check the limits on open files and memory")?;
    let result = runtime.block_on(dispatch(cli));
    // A lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn dispatch(cli: &PluginCli) -> Result<ExitCode, Problem> {
    let cluster = || Cluster::connect(&cli.connection, &cli.scope);
    match &cli.command {
        Verb::Status { output } => return status::show(&cluster().await?, *output).await,
        Verb::Drain(args) => return drain::drain(&cluster().await?, args).await,
        Verb::Undrain { master, .. } => {
            drain::undrain(&cluster().await?, master.as_deref()).await?
        }
        Verb::Wait(args) => wait::wait(&cluster().await?, args).await?,
        Verb::Complete { words } => complete::print(PluginCli::command(), words),
        Verb::Generate { folder } => manual::generate(PluginCli::command(), folder)?,
    }
    Ok(ExitCode::SUCCESS)
}
