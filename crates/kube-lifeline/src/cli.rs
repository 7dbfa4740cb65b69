//! The command line. The man pages and completions are made from it.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{Address, Config, Flags};

pub(crate) const PROGRAM: &str = "kube-lifeline";
pub(crate) const FENCE_HELPER: &str = "fence-helper";
/// Every later release must have it, or none could take over from this one.
pub(crate) const TRIAL: &str = "can-take-over";

/// A node-local proxy that keeps the kubelet and kube-proxy off dead Kubernetes masters
#[derive(Parser)]
#[command(name = PROGRAM, version)]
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
    /// Check that the proxy would take a config
    #[command(after_help = "Exit codes: 0 valid, 1 a port cannot be had, 2 not valid.")]
    CheckConfig {
        /// Look up no name
        #[arg(long)]
        offline: bool,
        #[command(flatten)]
        flags: Flags,
    },
    /// Protect this node's kubelet and pods, or bring an install up to date
    #[command(after_help = "On success, the last line starts with `changed` or `unchanged`.")]
    Install(InstallArgs),
    /// Have the running proxy become the binary that is now at its path, with every connection kept
    #[command(after_help = "Exit codes: 0 upgraded, 1 refused and nothing changed, 5 not running.")]
    Upgrade(UpgradeArgs),
    /// Reverse what install did
    Uninstall(Consent),
    /// Print a static pod or a DaemonSet
    Manifest(ManifestArgs),
    /// Fail if this host's apiserver claims the address. The socket unit runs this before it binds
    #[command(hide = true)]
    CheckPort { address: SocketAddr },
    /// The fence's privileged part. `run --fence` starts it
    #[command(hide = true, name = FENCE_HELPER)]
    FenceHelper { revision: String },
    /// Keep copies of the files that the proxy needs. Its unit and its pod run this beside it
    #[command(hide = true)]
    Mirror {
        folder: PathBuf,
        #[command(flatten)]
        flags: Flags,
    },
    /// Point a joining kubelet at the proxy. After `install --join`, the kubelet's unit runs this
    #[command(hide = true)]
    BeforeKubelet,
    /// Check a hand-over on standard input, and the config. A running proxy runs this on SIGUSR2
    #[command(hide = true, name = TRIAL)]
    Trial(Flags),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

#[derive(Args)]
pub(crate) struct WhichProxy {
    /// The proxy's admin listener [default: the config's, else 127.0.0.1:7446]
    #[arg(long, value_name = "ADDR")]
    pub(crate) admin: Option<Address>,
    /// The config file to take the admin address from
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct UpgradeArgs {
    #[command(flatten)]
    pub(crate) proxy: WhichProxy,
    /// Upgrade the systemd service and its mirror, and restart one that is too old to hand over
    #[arg(long)]
    pub(crate) service: bool,
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    pub(crate) proxy: WhichProxy,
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
    /// Before `kubeadm join`: protect the kubelet from its first request. Needs --upstream
    #[arg(long, value_name = "ROLE")]
    pub(crate) join: Option<Role>,
    #[command(flatten, next_help_heading = "Settings to write to the config")]
    pub(crate) config: Config,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Role {
    Worker,
    ControlPlane,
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
    pub(crate) config: Config,
}
