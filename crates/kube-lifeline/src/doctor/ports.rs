//! The check of the proxy's ports.

use std::net::SocketAddr;

use lifeline_node::LocalApiserver;
use lifeline_node::port::{self, Holder, Program};
use lifeline_problem::Problem;

use super::findings::Findings;
use super::setup::Setup;

pub(super) fn check(setup: &Setup, findings: &mut Findings) {
    if let Some(problem) =
        LocalApiserver::find(&setup.config.host()).and_then(|found| found.unclear_manifest())
    {
        findings.warn("port", problem);
    }
    for &address in &setup.resolver.listeners {
        if let Err(claim) = port::check_unclaimed(address, &setup.config.host()) {
            findings.fail("port", claim);
        } else if setup.proxy.is_some() {
            findings.ok("port", format!("the proxy is running on {address}"));
        } else if let Some(holder) = Holder::of(address) {
            report_holder(address, &holder, findings);
        } else if setup.kubelet_listener().is_some() {
            let what = format!("the kubelet dials {address}, where nothing listens");
            let help = "run `systemctl start kube-lifeline`, or `kube-lifeline uninstall`";
            findings.fail("port", Problem::new(what, help));
        } else {
            findings.ok("port", format!("{address} is free"));
        }
    }
}

fn report_holder(address: SocketAddr, holder: &Holder, findings: &mut Findings) {
    match holder.program() {
        Program::Proxy => {
            let message =
                format!("the proxy holds {address}, and its admin listener does not answer");
            findings.ok("port", message);
        }
        Program::Systemd => {
            let what = format!("systemd holds {address}, and the proxy is not running");
            findings.warn(
                "port",
                Problem::new(what, "see `journalctl -u kube-lifeline`"),
            );
        }
        Program::Apiserver | Program::Other | Program::Unknown => {
            findings.fail("port", holder.complaint(address))
        }
    }
}
