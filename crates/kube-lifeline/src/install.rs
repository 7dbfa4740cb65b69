//! `install` and `uninstall`: their questions and their output. The steps are in `lifeline_node`.

mod config_text;
mod consent;
mod settings;

use std::net::SocketAddr;

use lifeline_node::Kubelet;
use lifeline_node::install::{self as steps, Plan, Record, Undo};
use lifeline_node::port::LISTEN;
use lifeline_problem::Problem;

use self::consent::{agreed, lock_node, say};
use crate::cli::{Consent, InstallArgs};
use crate::config::Flags;
use crate::exit::Error;

/// Its last line is for scripts, and starts with `changed` or `unchanged`. A dry run says which it
/// would be.
pub(crate) async fn install(args: &InstallArgs) -> Result<(), Error> {
    let _lock = lock_node(&args.consent)?;
    let kubelet = Kubelet::inspect();
    let wanted = settings::work_out(args, &kubelet).await?;
    let outcome = outcome(wanted.listen, wanted.route.is_some());
    let is_fenced = wanted.fence;
    let plan = Plan::new(wanted, &kubelet)?;

    let steps = plan.steps();
    if steps.is_empty() {
        if !args.consent.dry_run {
            plan.carry_out().await?;
        }
        say("Already installed.");
        say(&format!("unchanged: {outcome}"));
        return Ok(());
    }
    if !agreed(&args.consent, &steps)? {
        say("changed: nothing yet, but a real run would take these steps");
        return Ok(());
    }
    plan.carry_out().await?;
    say(if is_fenced {
        "The fence frees kube-proxy and pods too, with no change to them."
    } else {
        "kube-proxy and pods still go direct. `kube-lifeline install --fence` protects them too."
    });
    say(&format!("changed: {outcome}"));
    Ok(())
}

fn outcome(listen: SocketAddr, has_joined: bool) -> String {
    if has_joined {
        format!("the kubelet goes through {listen}; see `kube-lifeline status`")
    } else {
        format!("the kubelet will go through {listen}; now run `kubeadm join`")
    }
}

pub(crate) fn uninstall(consent: &Consent) -> Result<(), Error> {
    let _lock = lock_node(consent)?;
    let record = match Record::load()? {
        Some(record) => record,
        None if steps::proxy_is_active() => {
            check_kubelet_is_direct()?;
            Record::of_nothing()
        }
        None => {
            say("Nothing is installed.");
            return Ok(());
        }
    };
    let undo = Undo::prepare(record)?;
    say("If kube-proxy or the CNI goes through the proxy, move it back first.");
    if agreed(consent, &undo.steps())? {
        undo.carry_out(say)?;
        say("Uninstalled.");
    }
    Ok(())
}

/// With no record there is no server to go back to, and stopping the proxy would strand the
/// kubelet.
fn check_kubelet_is_direct() -> Result<(), Error> {
    let config = Flags::default().load()?;
    let resolver = config.resolver([config.listen(), vec![LISTEN]].concat());
    if let Ok(kubeconfig) = config.load_kubeconfig()
        && resolver.is_the_proxy(&kubeconfig.server)
    {
        let path = kubeconfig.path.display();
        let what = format!("{path} points at the proxy, and install did not do that");
        let help = "set its server to the masters' name, restart the kubelet, and try again";
        return Err(Problem::new(what, help).into());
    }
    Ok(())
}
