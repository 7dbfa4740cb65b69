//! The `kube-lifeline` command.

mod admin;
mod cli;
mod config;
mod diagnosis;
mod doctor;
mod error;
mod install;
mod manifest;
mod metrics;
mod port;
mod procfs;
mod run;
mod screen;
mod status;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::{Builder, LocalOptions};

use crate::cli::{Cli, Command};
use crate::error::{Error, OrError};

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(Error::report)
}

fn dispatch(command: Command) -> Result<ExitCode, Error> {
    let runtime =
        Builder::new_current_thread().enable_all().max_blocking_threads(4).build_local(LocalOptions::default());
    let runtime = runtime.or_error("cannot start", "check the limits on open files and memory")?;
    let done = |result: Result<(), Error>| result.map(|()| ExitCode::SUCCESS);
    let result = match command {
        Command::Run(flags) => done(runtime.block_on(run::run(&flags))),
        Command::Status(args) => runtime.block_on(status::show(&args)),
        Command::Doctor(args) => Ok(runtime.block_on(doctor::examine(&args))),
        Command::Install(args) => done(runtime.block_on(install::install(&args))),
        Command::Uninstall(args) => done(install::uninstall(&args)),
        Command::Manifest(args) => done(manifest::print(&args)),
        Command::CheckPort { address } => done(port::check_unclaimed(address, "/".as_ref())),
        Command::Generate { folder } => done(cli::generate(&folder)),
    };
    // A write to a sick disk must not hold up the exit.
    runtime.shutdown_background();
    result
}
