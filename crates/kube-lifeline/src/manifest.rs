//! `manifest`: prints a static pod or a DaemonSet that fits this host.

mod mounts;
mod pod;

use std::net::SocketAddr;

use lifeline_client::names::Upstream;
use lifeline_client::{Kubeconfig, USUAL_PATHS};
use lifeline_node::port::{self, LISTEN_ELSEWHERE, UsualPort};
use lifeline_policy::Prefer;
use lifeline_problem::Problem;
use lifeline_terminal::screen;

use self::mounts::{HOST_ROOT, Mount};
use crate::cli::ManifestArgs;
use crate::config::{Address, Config, Preference, Target};

/// Apart from the systemd unit's, which belongs to another user.
const STATE_DIR: &str = "/var/lib/kube-lifeline-pod";

pub(crate) fn print(args: &ManifestArgs) -> Result<(), Problem> {
    let mut config = args.config.clone();
    let host = config.host();
    let (listen, why) = choose_listener(args);
    if config.listen.is_empty() {
        config.listen.push(Address(listen));
    }
    // A DaemonSet is for every node, so nothing about this one decides for it.
    if !args.daemonset {
        for address in config.listen() {
            port::check_unclaimed(address, &host)?;
        }
        config.prefer.get_or_insert(Preference(Prefer::Local));
    }

    let kubeconfig = config.load_kubeconfig().map_err(Problem::from);
    if config.upstream.is_empty() {
        let server = server_of(&kubeconfig, &config);
        let server =
            server.map_err(|problem| problem.with_help("name the masters with --upstream"))?;
        // That server may be a load balancer, or one master alone.
        config.discover_endpoints.get_or_insert(true);
        config.upstream.push(Target(server));
    }
    let path = Kubeconfig::locate(config.kubeconfig.as_deref(), &config.host());
    let path = path.unwrap_or_else(|_| USUAL_PATHS[0].into());
    let path = std::path::absolute(&path).unwrap_or(path);
    let mounts = mounts::to_read(&path, kubeconfig.as_ref().ok(), &host.root);
    // Left to itself, the proxy also finds the bootstrap kubeconfig, and later the real one.
    if config.kubeconfig.is_some() {
        config.kubeconfig = Some(path);
    }
    let state = Mount::writable(config.state_dir.get_or_insert(STATE_DIR.into()));
    config.host_root = Some(HOST_ROOT.into());

    let spec = pod::spec(&config, args.image.as_deref(), state, &mounts);
    let manifest = if args.daemonset {
        pod::daemon_set(&spec)
    } else {
        pod::static_pod(&spec)
    };
    screen::print(&format!(
        "# The proxy listens on {listen}: {why}.\n{manifest}"
    ));
    Ok(())
}

/// The first address to listen on, and the reason for it.
fn choose_listener(args: &ManifestArgs) -> (SocketAddr, String) {
    if let Some(address) = args.config.listen.first() {
        return (address.0, "--listen says so".into());
    }
    if args.daemonset {
        let why = "a DaemonSet runs on masters too, where the apiserver has 6443";
        return (LISTEN_ELSEWHERE, why.into());
    }
    let usual = UsualPort::survey(&args.config.host());
    (usual.address_for_proxy(), usual.to_string())
}

fn server_of(
    kubeconfig: &Result<Kubeconfig, Problem>,
    config: &Config,
) -> Result<Upstream, Problem> {
    let kubeconfig = kubeconfig.as_ref().map_err(Problem::clone)?;
    if config
        .resolver(config.listen())
        .is_the_proxy(&kubeconfig.server)
    {
        let path = kubeconfig.path.display();
        return Err(Problem::bare(format!(
            "the server in {path} is the proxy itself"
        )));
    }
    Ok(kubeconfig.server.clone())
}
