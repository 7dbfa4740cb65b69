//! The command line, and the man pages and completions that are made from it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::config::{Address, Flags};
use crate::error::{Error, OrError};

/// A node-local proxy that keeps the kubelet and kube-proxy off dead Kubernetes masters
#[derive(Parser)]
#[command(name = "kube-lifeline", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the proxy
    Run(Flags),
    /// Show what the proxy sees and what it did
    #[command(after_help = "Exit codes: 0 healthy, 3 degraded, 4 down, 5 not running.")]
    Status(StatusArgs),
    /// Check this node, and name the remedy for each finding
    #[command(after_help = "Exit codes: 0 all is well, 3 warnings, 4 failures.")]
    Doctor(DoctorArgs),
    /// Put this node's kubelet behind the proxy
    Install(InstallArgs),
    /// Reverse what install did
    Uninstall(Consent),
    /// Print a static pod or a DaemonSet
    Manifest(ManifestArgs),
    /// Fail if this host's apiserver claims the address. The socket unit runs this before it binds
    #[command(hide = true)]
    CheckPort { address: SocketAddr },
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    /// The proxy's admin listener [default: the config's, else 127.0.0.1:7446]
    #[arg(long, value_name = "ADDR")]
    pub(crate) admin: Option<Address>,
    /// The config file to take the admin address from
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Print again every second
    #[arg(long)]
    pub(crate) watch: bool,
}

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// Print a report that holds no key or token
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) flags: Flags,
}

#[derive(Args)]
pub(crate) struct Consent {
    /// Print the steps, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub(crate) yes: bool,
}

#[derive(Args)]
pub(crate) struct InstallArgs {
    #[command(flatten)]
    pub(crate) consent: Consent,
    #[command(flatten, next_help_heading = "Settings to write to the config")]
    pub(crate) choices: crate::config::Choices,
}

#[derive(Args)]
pub(crate) struct ManifestArgs {
    /// Print a DaemonSet, for kube-proxy and the CNI, in place of a static pod
    #[arg(long)]
    pub(crate) daemonset: bool,
    /// The image [default: the name in the OCI archive, which is never pulled]
    #[arg(long, value_name = "NAME")]
    pub(crate) image: Option<String>,
    #[command(flatten, next_help_heading = "Settings for the pod")]
    pub(crate) choices: crate::config::Choices,
}

pub(crate) fn generate(folder: &Path) -> Result<(), Error> {
    let write = || {
        std::fs::create_dir_all(folder)?;
        clap_mangen::generate_to(Cli::command(), folder)?;
        let completions =
            |shell| clap_complete::generate_to(shell, &mut Cli::command(), "kube-lifeline", folder).map(drop);
        [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(completions)
    };
    write().or_error(format!("cannot write to {}", folder.display()), "name a folder that you may write to")
}
