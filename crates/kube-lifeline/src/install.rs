//! `install` and `uninstall`: their questions and their output. The steps are in `lifeline_node`.

mod config_text;
mod consent;
mod settings;

use std::net::SocketAddr;

use lifeline_fence::Fault;
use lifeline_node::install::{self as steps, Plan, Record, Undo, WantedInstall};
use lifeline_node::{Kubelet, fence};
use lifeline_problem::Problem;
use lifeline_terminal::exit::Error;

use self::consent::{agreed, lock_node, say};
use crate::cli::{Consent, InstallArgs};
use crate::config::Flags;

/// Its last line is for scripts, and starts with `changed` or `unchanged`. A dry run says which it
/// would be.
pub(crate) async fn install(args: &InstallArgs) -> Result<(), Error> {
    let _lock = lock_node(&args.consent)?;
    let kubelet = Kubelet::inspect();
    let wanted = settings::work_out(args, &kubelet).await?;
    let outcome = outcome(wanted.listen, wanted.route.is_some());
    let afterword = afterword(&wanted);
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
    afterword.iter().for_each(|line| say(line));
    say(&format!("changed: {outcome}"));
    Ok(())
}

fn afterword(wanted: &WantedInstall) -> Vec<String> {
    let mut lines = vec![match wanted.fence.then(why_fence_cannot_work) {
        None => "kube-proxy and pods still go direct. `kube-lifeline install --fence` protects them too.".into(),
        Some(None) => "The fence is on too, for kube-proxy and pods. `kube-lifeline status` says what they get.".into(),
        Some(Some(why)) => format!("note: the fence cannot work here, so only the kubelet is protected: {why}"),
    }];
    if wanted.displaces.is_some() {
        lines.push(
            "Set Kubespray's loadbalancer_apiserver_type to `none`, or its next run puts the old proxy back.".into(),
        );
    }
    lines
}

fn why_fence_cannot_work() -> Option<Problem> {
    match lifeline_fence::check(fence::OWN_PACKETS, fence::PODS) {
        // A dry run needs no root.
        Ok(()) | Err(Fault::NoCapability) => None,
        Err(fault) => Some(fence::explain(fault)),
    }
}

fn outcome(listen: SocketAddr, has_joined: bool) -> String {
    if has_joined {
        format!("the kubelet goes through {listen}; see `kube-lifeline status`")
    } else {
        format!("the kubelet will go through {listen}; now run `kubeadm join`")
    }
}

pub(crate) async fn uninstall(consent: &Consent) -> Result<(), Error> {
    let _lock = lock_node(consent)?;
    let record = match Record::load()? {
        Some(record) => record,
        None if steps::proxy_is_active() || steps::proxy_is_enabled() => Record::of_nothing(),
        None => {
            say("Nothing is installed.");
            return Ok(());
        }
    };
    // A typo in the config must not keep anyone from leaving.
    let config = Flags::default().load().unwrap_or_default();
    let undo = Undo::prepare(record, config.kubeconfig.as_deref(), &config.listen()).await?;
    say("If you have pointed kube-proxy or the CNI at the proxy, move it back first.");
    if agreed(consent, &undo.steps())? {
        undo.carry_out(say).await?;
        say("Uninstalled.");
    }
    Ok(())
}
