//! Completes the settings from what is on this node, and proves them against the cluster.

use std::net::SocketAddr;
use std::path::Path;

use futures_util::future::select_ok;
use lifeline_client::names::Upstream;
use lifeline_client::{ApiClient, Credentials, EndpointsReader, Kubeconfig};
use lifeline_node::install::{self as steps, KubeletRoute, OldProxy, Record, WantedInstall};
use lifeline_node::port::{self, LISTEN_ELSEWHERE, UsualPort};
use lifeline_node::{Kubelet, LocalApiserver};
use lifeline_policy::{Prefer, Switch};
use lifeline_problem::Problem;
use lifeline_terminal::exit::Error;

use super::config_text::with_settings;
use super::consent::say;
use crate::cli::{InstallArgs, Role};
use crate::config::{Address, CONFIG_FILE, Choice, Config, Preference, Target};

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
    let old_proxy = adopt_old_proxy(&mut config, kubeconfig.as_ref())?;
    let listen = choose_listener(&mut config, args, old_proxy.as_ref())?;
    if config.upstream.is_empty() {
        let upstream = server_of(kubeconfig.as_ref(), &config)?;
        config.upstream.push(Target(upstream));
    }
    let is_master =
        args.join == Some(Role::ControlPlane) || LocalApiserver::find(&config.host()).is_some();
    if is_master {
        config.prefer.get_or_insert(Preference(Prefer::Local));
    }
    let is_new = !is_set_up()?;
    if is_new && config.discover_endpoints != Some(false) {
        config.fence.get_or_insert(Choice(Switch::Auto));
    }

    let route = prove(&config, listen, kubeconfig, kubelet).await;
    let route = route.map_err(|problem| problem.and("nothing has changed"))?;
    // Only that list shows a load balancer for what it is, and the masters that come later. The fence
    // reads it anyway.
    if (is_new || configured.fence()) && !config.fence() && config.discover_endpoints.is_none() {
        let is_readable = match &route {
            Some(route) => can_read_endpoints(route).await,
            None => true,
        };
        config.discover_endpoints = is_readable.then_some(true);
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
        displaces: old_proxy,
        route,
    })
}

/// By an earlier `install` that got as far as the config, or by hand.
fn is_set_up() -> Result<bool, Problem> {
    let was_installed = Record::load()?.is_some() && Path::new(CONFIG_FILE).exists();
    Ok(was_installed || steps::proxy_is_active())
}

/// Takes what no setting says from the proxy that the kubelet dials. Gives it if it must give way.
fn adopt_old_proxy(
    config: &mut Config,
    kubeconfig: Option<&Kubeconfig>,
) -> Result<Option<OldProxy>, Problem> {
    let found = kubeconfig.map(|found| OldProxy::find(&found.server, &config.host()));
    let Some(old) = found.transpose()?.flatten() else {
        return Ok(None);
    };
    if config.upstream.is_empty() {
        config.upstream = old.masters.iter().cloned().map(Target).collect();
        // They are masters even if the cluster lists them under other addresses, as behind NAT.
        config.load_balancer.get_or_insert(false);
    }
    if config.listen.is_empty() {
        config.listen = old.listeners.iter().copied().map(Address).collect();
    }
    let wants_its_port = config.listen().iter().any(|it| old.listeners.contains(it));
    Ok(wants_its_port.then_some(old))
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

fn choose_listener(
    config: &mut Config,
    args: &InstallArgs,
    old: Option<&OldProxy>,
) -> Result<SocketAddr, Problem> {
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
    steps::check_listeners(&config.listen(), old, &host)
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
    config: &Config,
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
    let name = steps::working_name(first, &others, &kubeconfig, dials_proxy).await;
    let name = name.map_err(|problem| {
        if !kubelet.uses_forward_proxy_for(server) {
            return problem;
        }
        problem
            .about("the kubelet goes through HTTPS_PROXY, and kube-lifeline must go direct")
            .with_help("open a direct way to the masters, or leave this node as it is")
    })?;
    others.retain(|&address| address != listen);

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

/// Whether one of `masters` shows this node the cluster's own list.
async fn can_read_endpoints(route: &KubeletRoute) -> bool {
    let credentials = Credentials::for_probes(&route.kubeconfig);
    let read = async |master| {
        EndpointsReader::default()
            .read(&ApiClient::new(master), &credentials)
            .await
    };
    select_ok(route.masters.iter().map(|&master| Box::pin(read(master))))
        .await
        .is_ok()
}
