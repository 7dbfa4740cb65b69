//! The command line. The man pages and completions are made from it.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// See kube-lifeline on every node, and roll the masters without losing a request
#[derive(Parser)]
#[command(name = "kubectl-lifeline", version)]
pub(crate) struct PluginCli {
    #[command(subcommand)]
    pub(crate) command: Verb,
    #[command(flatten, next_help_heading = "Which nodes to ask, and how")]
    pub(crate) scope: Scope,
    #[command(flatten, next_help_heading = "As for kubectl")]
    pub(crate) connection: KubectlFlags,
}

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Show the masters as the nodes find them, and the nodes that need attention
    #[command(
        after_help = "Exit codes: 0 healthy, 3 degraded, 4 a node has no master, 5 no proxy answers, \
                      1 the cluster cannot be asked."
    )]
    Status {
        #[arg(long, short, value_name = "FORMAT")]
        output: Option<Format>,
    },
    /// Have every node move its clients off a master, and wait until they have left
    #[command(
        after_help = "Exit codes: 0 all have left, 3 drained but some remain, 1 refused or failed."
    )]
    Drain(DrainArgs),
    /// Let the nodes use a master again
    Undrain {
        /// Its node's name, or its IP address
        #[arg(required_unless_present = "all")]
        master: Option<String>,
        /// End every drain
        #[arg(long, conflicts_with = "master")]
        all: bool,
    },
    /// Wait until it is safe to take the next master down
    #[command(after_help = "Exit codes: 0 it is safe, 1 the time is up.")]
    Wait(WaitArgs),
    /// Print the completions of the last word. kubectl_complete-lifeline runs this
    #[command(hide = true)]
    Complete { words: Vec<String> },
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    /// Also a row for every node
    Wide,
    Json,
}

#[derive(Args)]
pub(crate) struct DrainArgs {
    /// Its node's name, or its IP address
    pub(crate) master: String,
    /// How many good masters must be left [default: half of all, rounded up]
    #[arg(long, value_name = "COUNT")]
    pub(crate) min_masters: Option<NonZeroUsize>,
    /// Return once the drain is set
    #[arg(long)]
    pub(crate) no_wait: bool,
}

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// How many masters there must be [default: the number of control-plane nodes, and at least 2]
    #[arg(long, value_name = "COUNT")]
    pub(crate) masters: Option<NonZeroUsize>,
    /// Give up after this long
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub(crate) timeout: Duration,
}

#[derive(Args, Clone)]
pub(crate) struct Scope {
    /// Ask only the nodes with these labels, such as kubernetes.io/os=linux
    #[arg(long, short = 'l', global = true, value_name = "LABELS")]
    pub(crate) selector: Option<String>,
    /// Reach the nodes only through the pods of this namespace
    #[arg(long, short, global = true, value_name = "NAME")]
    pub(crate) namespace: Option<String>,
    /// The admin port of a proxy that `install` has set up. A pod's is read from the pod
    #[arg(long, global = true, value_name = "PORT", default_value_t = 7446)]
    pub(crate) admin_port: u16,
    /// How long one node may take to answer, or 0 for no limit
    #[arg(long, global = true, value_name = "TIME", default_value = "5s", value_parser = duration)]
    pub(crate) request_timeout: Duration,
}

#[derive(Args)]
pub(crate) struct KubectlFlags {
    /// The kubeconfig [default: those in $KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// The apiserver
    #[arg(long, short, global = true, value_name = "URL")]
    pub(crate) server: Option<hyper::Uri>,
    /// The name to verify in the apiserver's certificate
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) tls_server_name: Option<String>,
    /// The cluster's CA
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) certificate_authority: Option<String>,
    /// Do not verify the apiserver's certificate
    #[arg(long, global = true, value_name = "BOOL", num_args = 0..=1, require_equals = true,
          default_missing_value = "true")]
    pub(crate) insecure_skip_tls_verify: Option<bool>,
    /// A certificate to sign in with
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) client_certificate: Option<String>,
    /// That certificate's key
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) client_key: Option<String>,
    /// A bearer token to sign in with
    #[arg(long, global = true)]
    pub(crate) token: Option<String>,
    /// The user to act as
    #[arg(long = "as", global = true, value_name = "USER")]
    pub(crate) as_user: Option<String>,
    /// A group to act as. It can be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    pub(crate) as_group: Vec<String>,
    /// The UID to act as
    #[arg(long, global = true, value_name = "UID")]
    pub(crate) as_uid: Option<String>,
}

/// A bare number is in seconds, as for kubectl.
fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    let seconds = text.parse().map(Duration::from_secs);
    seconds.or_else(|_| humantime::parse_duration(text))
}
