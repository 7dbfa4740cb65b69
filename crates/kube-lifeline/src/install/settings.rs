//! Completes the settings from what is on this node, and proves them against the cluster.

use std::net::SocketAddr;
use std::path::Path;

use lifeline_client::names::{Upstream, is_here};
use lifeline_client::{ApiClient, Credentials, EndpointsReader, Kubeconfig};
use lifeline_fence::Fault;
use lifeline_node::install::{self as steps, KubeletRoute, WantedInstall};
use lifeline_node::port::{self, LISTEN_ELSEWHERE, UsualPort};
use lifeline_node::{Kubelet, LocalApiserver, fence};
use lifeline_policy::Prefer;
use lifeline_problem::Problem;

use super::config_text::with_settings;
use super::consent::say;
use crate::cli::{InstallArgs, Role};
use crate::config::{Address, CONFIG_FILE, Config, Preference, Target};
use crate::exit::Error;

const HEADER: &str =
    "# Written by `kube-lifeline install`. After a change: systemctl reload kube-lifeline\n";

/// The flags over the config, with what neither says filled in. It changes nothing.
pub(super) async fn work_out(
    args: &InstallArgs,
    kubelet: &Kubelet,
) -> Result<WantedInstall, Error> {
    let (old_text, configured) = read_config()?;
    let mut config = args.config.clone().over(configured.clone());
    // The unit does not run in this folder.
    for setting in [&mut config.kubeconfig, &mut config.state_dir] {
        *setting = setting
            .take()
            .map(|path| std::path::absolute(&path).unwrap_or(path));
    }
    let kubeconfig = find_kubeconfig(&mut config, kubelet, args.join)?;
    let listen = choose_listener(&mut config, args)?;
    if config.upstream.is_empty() {
        let upstream = server_of(kubeconfig.as_ref(), &config)?;
        config.upstream.push(Target(upstream));
    }
    let is_master =
        args.join == Some(Role::ControlPlane) || LocalApiserver::find(&config.host()).is_some();
    if is_master {
        config.prefer.get_or_insert(Preference(Prefer::Local));
    }

    let route = prove(&mut config, listen, kubeconfig, kubelet).await;
    let route = route.map_err(|problem| problem.and("nothing has changed"))?;
    if config.fence() {
        warn_unless_fence_works();
    }
    let log_format = |config: &Config| config.log_format.unwrap_or_default();
    Ok(WantedInstall {
        listen,
        listeners: config.listen(),
        fence: config.fence(),
        config: (
            CONFIG_FILE.into(),
            with_settings(&old_text, &configured, &config)?,
        ),
        needs_restart: config.fence() != configured.fence()
            || log_format(&config) != log_format(&configured),
        at_join: args.join.is_some(),
        route,
    })
}

fn read_config() -> Result<(String, Config), Error> {
    let file = Path::new(CONFIG_FILE);
    let text = match file.try_exists() {
        Ok(false) => HEADER.into(),
        _ => steps::read_exactly(file)?,
    };
    let config = Config::parse(file, &text)?;
    Ok((text, config))
}

/// The one that the kubelet's own command line names. `None` on a node that has yet to join.
fn find_kubeconfig(
    config: &mut Config,
    kubelet: &Kubelet,
    join: Option<Role>,
) -> Result<Option<Kubeconfig>, Problem> {
    let located = Kubeconfig::locate(config.kubeconfig.as_deref(), &config.host()).ok();
    let real = |path: &Path| path.canonicalize().ok();
    if let Some(in_use) = kubelet.kubeconfig.as_ref().filter(|path| path.exists())
        && located.as_deref().and_then(real) != real(in_use)
    {
        if let Some(given) = &config.kubeconfig {
            return Err(Problem::new(
                format!(
                    "the kubelet runs with {}, not {}",
                    in_use.display(),
                    given.display()
                ),
                "give that one with --kubeconfig",
            ));
        }
        config.kubeconfig = Some(in_use.clone());
    }
    match (config.load_kubeconfig(), join) {
        (Ok(kubeconfig), None) => Ok(Some(kubeconfig)),
        (Ok(kubeconfig), Some(_)) => Ok(Some(kubeconfig).filter(|found| !found.is_for_bootstrap())),
        (Err(_), Some(_)) if located.as_ref().is_none_or(|path| !path.exists()) => Ok(None),
        (Err(error), _) if located.is_none() => Err(Problem::from(error).with_help(
            "name one with --kubeconfig, or on a node that has yet to join, add --join",
        )),
        (Err(error), _) => Err(error.into()),
    }
}

fn choose_listener(config: &mut Config, args: &InstallArgs) -> Result<SocketAddr, Problem> {
    let host = config.host();
    let is_to_be_master = args.join == Some(Role::ControlPlane);
    if args.config.listen.is_empty() {
        // On a worker that has been made a master. kubeadm wants the port free even before that.
        let is_lost = |address: SocketAddr| {
            port::check_unclaimed(address, &host).is_err()
                || (is_to_be_master && address.port() == port::LISTEN.port())
        };
        config.listen.retain(|address| !is_lost(address.0));
    }
    if config.listen.is_empty() {
        let usual = UsualPort::survey(&host);
        let (address, why) = if is_to_be_master {
            (LISTEN_ELSEWHERE, "this host is to have an apiserver".into())
        } else {
            (usual.address_for_proxy(), usual.to_string())
        };
        say(&format!("The proxy will listen on {address}: {why}."));
        config.listen.push(Address(address));
    }
    steps::check_listeners(&config.listen(), &host)
}

fn server_of(kubeconfig: Option<&Kubeconfig>, config: &Config) -> Result<Upstream, Problem> {
    let help = "name the masters with --upstream";
    let Some(Kubeconfig { path, server, .. }) = kubeconfig else {
        return Err(Problem::new("this node has yet to join", help));
    };
    if config.resolver(config.listen()).is_the_proxy(server) {
        let what = format!("{} already points at {server}", path.display());
        return Err(Problem::new(what, help));
    }
    Ok(server.clone())
}

/// Checks each leg of the kubelet's way: that it will dial the proxy, and that the masters take it.
async fn prove(
    config: &mut Config,
    listen: SocketAddr,
    kubeconfig: Option<Kubeconfig>,
    kubelet: &Kubelet,
) -> Result<Option<KubeletRoute>, Problem> {
    let Some(kubeconfig) = kubeconfig else {
        kubelet.check_dials(&steps::join_server(listen)?, None)?;
        return resolve(config).await.map(|_| None);
    };
    let server = &kubeconfig.server;
    let dials_proxy = config.resolver(vec![listen]).is_the_proxy(server);
    let by_address = listen.to_string().parse()?;
    let is_name_usable = dials_proxy && !kubelet.uses_forward_proxy_for(server);
    kubelet.check_dials(
        if is_name_usable { server } else { &by_address },
        Some(&kubeconfig),
    )?;

    let (first, mut others) = resolve(config).await?;
    if config.discovers_endpoints() {
        // The upstream may be this host's own apiserver, or one master that has since gone.
        others.extend(dials_proxy.then_some(listen));
    }
    let name = steps::working_name(first, &others, &kubeconfig).await;
    let name = name.map_err(|problem| {
        if !kubelet.uses_forward_proxy_for(server) {
            return problem;
        }
        problem
            .about("the kubelet goes through HTTPS_PROXY, and kube-lifeline must go direct")
            .with_help("open a direct way to the masters, or leave this node as it is")
    })?;
    others.retain(|&address| address != listen);
    if config.discover_endpoints.is_none() && !config.fence() {
        widen_discovery(config, first, &others, &kubeconfig).await;
    }

    let mut masters = [vec![first], others].concat();
    masters.extend(lifeline_node::find_local(&config.host(), &masters));
    Ok(Some(KubeletRoute {
        is_taken: is_name_usable && kubeconfig.verified_name() == name,
        kubeconfig,
        name,
        masters,
    }))
}

/// The first of the upstreams' addresses, and the others.
async fn resolve(config: &Config) -> Result<(SocketAddr, Vec<SocketAddr>), Problem> {
    let upstreams = config.upstreams();
    let resolver = config.resolver(config.listen()).read(&upstreams);
    let mut backends = Vec::new();
    let mut why_none = Problem::new("no upstream has an address", "check --upstream");
    for upstream in &upstreams {
        let lookup = resolver.lookup(upstream).await;
        if let Some(answer) = lookup.answer {
            backends.extend(answer.addresses);
        }
        if let Some(problem) = lookup.problem {
            why_none = problem.about(upstream);
        }
    }
    let (&first, others) = backends.split_first().ok_or(why_none)?;
    Ok((first, others.to_vec()))
}

/// A master's kubeconfig names that master alone, and only the cluster can tell of the others.
async fn widen_discovery(
    config: &mut Config,
    first: SocketAddr,
    others: &[SocketAddr],
    kubeconfig: &Kubeconfig,
) {
    if !others.is_empty() {
        return;
    }
    let credentials = Credentials::for_probes(kubeconfig);
    let listed = EndpointsReader::default()
        .read(&ApiClient::new(first), &credentials)
        .await;
    // Any other single address is a load balancer, and the masters behind it may be out of reach.
    if is_here(first) || listed.is_ok_and(|listed| listed.contains(&first)) {
        say(&format!(
            "{first} is one master, so the proxy will ask the cluster for the others."
        ));
        config.discover_endpoints = Some(true);
    } else {
        say("There is only one address, so nowhere to fail over to. \
             Consider --upstream or --discover-endpoints.");
    }
}

/// It is no reason to stop, since the relay works without it.
fn warn_unless_fence_works() {
    match lifeline_fence::check(
        lifeline_node::fence::OWN_PACKETS,
        lifeline_node::fence::PODS,
    ) {
        // A dry run needs no root.
        Ok(()) | Err(Fault::NoCapability) => {}
        Err(fault) => say(&format!(
            "warning: the fence will not work: {}",
            fence::explain(fault)
        )),
    }
}
