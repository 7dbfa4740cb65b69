//! `install` and `uninstall`. Each change is recorded before it is made, so whatever happens can be undone.

mod edit;
mod plan;
mod record;
mod systemd;
mod undo;

use std::io::{IsTerminal, stdin};
use std::net::SocketAddr;
use std::time::Duration;

use lifeline_proxy::api::{Kubeconfig, SERVICE_NAME};
use lifeline_proxy::input::plain;

use self::plan::{Plan, request};
use self::record::Record;
use self::systemd::{KUBELET, SERVICE, SOCKET, is_active, systemctl};
use self::undo::Undo;
use crate::cli::{Consent, InstallArgs};
use crate::config::{Flags, LISTEN};
use crate::error::{Error, OrError};
use crate::screen;

/// Long enough for a kubelet that rejects its kubeconfig to exit.
const KUBELET_SETTLES: Duration = Duration::from_secs(3);

pub(crate) async fn install(args: &InstallArgs) -> Result<(), Error> {
    let _lock = prepare(&args.consent)?;
    if let Some(record) = Record::load()? {
        if record.finished && record.kubelet_is_moved() {
            return confirm_installed(args, &record).await;
        }
        say("An earlier install was cut short, or the kubeconfig has been replaced since. First, this undoes it:");
        let undo = Undo::prepare(record, true)?;
        if !agreed(&args.consent, &undo.steps())? {
            return Ok(());
        }
        undo.carry_out()?;
    }

    let plan = Plan::make(&args.choices).await?;
    if !agreed(&args.consent, &plan.steps())? {
        return Ok(());
    }
    let mut record = plan.record();
    if let Err(error) = carry_out(&plan, &mut record).await {
        let outcome = match Undo::prepare(record, true).and_then(Undo::carry_out) {
            Ok(()) => "all has been put back".into(),
            Err(second) => format!("putting it back failed too ({}), so run `kube-lifeline uninstall`", second.what),
        };
        return Err(Error::new(format!("{}; {outcome}", error.what), error.help));
    }
    say(&format!("The kubelet now goes through {}. See `kube-lifeline status`.", plan.listen));
    screen::print(&kube_proxy_advice(plan.listen));
    Ok(())
}

async fn carry_out(plan: &Plan, record: &mut Record) -> Result<(), Error> {
    record.save()?;
    plan.write_files()?;
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", SOCKET, SERVICE])?;
    systemd::restart_proxy()?;
    request(plan.listen, &plan.kubeconfig, &plan.name).await?;

    record.move_kubelet(&plan.kubeconfig.path, &plan.original, &plan.edited)?;
    systemctl(&["restart", KUBELET])?;
    tokio::time::sleep(KUBELET_SETTLES).await;
    if !is_active(KUBELET) {
        return Err(Error::new("the kubelet did not stay up after its restart", "see `journalctl -u kubelet`"));
    }
    record.finished = true;
    record.save()
}

async fn confirm_installed(args: &InstallArgs, record: &Record) -> Result<(), Error> {
    // The config stands; flags that ask for something else must not be dropped in silence.
    let config = Flags::default().load()?.entries();
    if let Some((key, _)) = args.choices.entries().into_iter().find(|(key, value)| config.get(key) != Some(value)) {
        let help = format!("set `{key}` in {}, and run `systemctl reload kube-lifeline`", crate::config::CONFIG_FILE);
        return Err(Error::new(format!("already installed, with another --{key}"), help));
    }
    if !args.consent.dry_run {
        systemctl(&["enable", "--now", SOCKET, SERVICE])?;
        let kubeconfig = Kubeconfig::load(record.kubeconfig.as_deref()).map_err(Error::from_advice)?;
        request(record.listen, &kubeconfig, kubeconfig.verified_name()).await?;
    }
    say(&format!("Already installed: the kubelet goes through {}.", record.listen));
    Ok(())
}

pub(crate) fn uninstall(consent: &Consent) -> Result<(), Error> {
    let _lock = prepare(consent)?;
    let record = match Record::load()? {
        Some(record) => record,
        None if is_active(SOCKET) || is_active(SERVICE) => {
            check_kubelet_is_direct()?;
            Record::new(LISTEN, Vec::new(), false)
        }
        None => {
            say("Nothing is installed.");
            return Ok(());
        }
    };
    let undo = Undo::prepare(record, false)?;
    say("If kube-proxy or the CNI goes through the proxy, move it back first.");
    if agreed(consent, &undo.steps())? {
        undo.carry_out()?;
        say("Uninstalled.");
    }
    Ok(())
}

/// With no record there is no server to go back to, and stopping the proxy would strand the kubelet.
fn check_kubelet_is_direct() -> Result<(), Error> {
    let choices = Flags::default().load()?;
    let resolver = choices.resolver([choices.listen(), vec![LISTEN]].concat());
    match Kubeconfig::load(choices.kubeconfig.as_deref()) {
        Ok(kubeconfig) if resolver.is_the_proxy(&kubeconfig.server) => Err(Error::new(
            format!("{} points at the proxy, and install did not do that", kubeconfig.path.display()),
            "set its server to the masters' name, restart the kubelet, and try again",
        )),
        _ => Ok(()),
    }
}

fn prepare(consent: &Consent) -> Result<Option<std::fs::File>, Error> {
    if consent.dry_run {
        return Ok(None);
    }
    if !rustix::process::geteuid().is_root() {
        return Err(Error::new("this changes the node, and needs root", "use sudo, or --dry-run"));
    }
    systemd::lock().map(Some)
}

fn agreed(consent: &Consent, steps: &[String]) -> Result<bool, Error> {
    steps.iter().zip(1..).for_each(|(step, number)| say(&format!("  {number}. {step}")));
    if consent.dry_run {
        say("This was a dry run: nothing has changed.");
        return Ok(false);
    }
    if consent.yes {
        return Ok(true);
    }
    if !stdin().is_terminal() {
        return Err(Error::new("there is no terminal to ask on; nothing has changed", "add --yes"));
    }
    screen::print("Go ahead? [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer).or_error("cannot read the answer", "add --yes")?;
    match &*answer.trim().to_ascii_lowercase() {
        "y" | "yes" => Ok(true),
        _ => Err(Error::new("declined; nothing has changed", "answer y to go ahead")),
    }
}

fn say(line: &str) {
    screen::print(&(plain(line) + "\n"));
}

fn kube_proxy_advice(listen: SocketAddr) -> String {
    format!(
        "
kube-proxy still goes direct. Its ConfigMap serves every node, masters too, so move it only when
all of them have a proxy on {listen}:

  kubectl -n kube-system edit configmap kube-proxy       # in kubeconfig.conf, set
      server: https://{listen}
      tls-server-name: {SERVICE_NAME}
  kubectl -n kube-system rollout restart daemonset kube-proxy

warning: kubeadm regenerates that ConfigMap at each `kubeadm upgrade`. Make the edit again then.
"
    )
}
