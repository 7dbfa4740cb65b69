//! The `kube-lifeline` command.

mod admin;
mod check_config;
mod cli;
mod conditions;
mod config;
mod diagnosis;
mod doctor;
mod install;
mod last_good;
mod log;
mod manifest;
mod metrics;
mod mirror;
mod pods_report;
mod readiness;
mod remedy;
mod report;
mod run;
mod status;
mod unix_time;
mod upgrade;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use lifeline_node::port;
use lifeline_problem::OrProblem;
use lifeline_terminal::exit::Error;
use lifeline_terminal::manual;
use tokio::runtime::{Builder, LocalOptions};

use crate::cli::{Cli, Command};
use crate::config::Config;

/// A sick disk can hold one for each thing that reads or writes it, and `/metrics` needs one more.
const BLOCKING_THREADS: usize = 10;

fn main() -> ExitCode {
    start(Cli::parse().command).unwrap_or_else(Error::report)
}

fn start(command: Command) -> Result<ExitCode, Error> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .build_local(LocalOptions::default())
        .or_problem("cannot start", "check the limits on open files and memory")?;
    let result = runtime.block_on(dispatch(command));
    // A write to a sick disk must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn dispatch(command: Command) -> Result<ExitCode, Error> {
    match command {
        Command::Status(args) => return status::show(&args).await,
        Command::Doctor(args) => return Ok(doctor::examine(&args).await),
        Command::Run(flags) => run::run(flags).await?,
        Command::CheckConfig { offline, flags } => check_config::check(&flags, offline).await?,
        Command::Install(args) => install::install(&args).await?,
        Command::Upgrade(args) => upgrade::upgrade(&args).await?,
        Command::Trial(flags) => run::stand_trial(&flags)?,
        Command::Uninstall(consent) => install::uninstall(&consent).await?,
        Command::Manifest(args) => manifest::print(&args)?,
        Command::CheckPort { address } => {
            port::check_unclaimed(address, &Config::default().host())?
        }
        Command::FenceHelper { .. } => run::serve_as_helper()?,
        Command::Mirror { folder, flags } => mirror::keep(folder, &flags).await?,
        Command::BeforeKubelet => lifeline_node::install::before_kubelet().await?,
        Command::Generate { folder } => manual::generate(Cli::command(), &folder)?,
    }
    Ok(ExitCode::SUCCESS)
}
