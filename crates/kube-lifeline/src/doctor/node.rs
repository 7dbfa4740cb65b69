//! The checks of this node: the port, the kubelet's kubeconfig, and clients that go past the proxy.

use futures_util::future::join_all;
use lifeline_proxy::api::{Client, Credentials, Failure, Kubeconfig, Reply};

use super::backends::{Exam, REQUEST_TIMEOUT};
use super::{Findings, Level, Node};
use crate::diagnosis::SET_SERVER_NAME;
use crate::error::Error;
use crate::port::{self, Holder};
use crate::procfs;

impl Node {
    fn kubelet_is_behind_proxy(&self) -> bool {
        self.kubeconfig.as_ref().is_some_and(|kubeconfig| self.resolver.is_the_proxy(&kubeconfig.server))
    }

    pub(super) fn check_ports(&self, findings: &mut Findings) {
        for &address in &self.resolver.listeners {
            match (port::check_unclaimed(address, self.choices.host_root()), Holder::of(address)) {
                (Err(claimed), _) => findings.add(Level::Fail, "port", claimed),
                _ if self.proxy.is_some() => findings.ok("port", format!("the proxy is running on {address}")),
                (_, Some(holder)) if holder.is("kube-lifeline") => {
                    findings.ok("port", format!("the proxy holds {address}, and its admin listener does not answer"))
                }
                (_, Some(holder)) if holder.is("systemd") => {
                    let what = format!("systemd holds {address}, and the proxy is not running");
                    findings.add(Level::Warn, "port", Error::new(what, "see `journalctl -u kube-lifeline`"));
                }
                (_, Some(holder)) => findings.add(Level::Fail, "port", holder.complaint(address)),
                (_, None) if self.kubelet_is_behind_proxy() => {
                    let what = format!("the kubelet dials {address}, where nothing listens");
                    findings.add(
                        Level::Fail,
                        "port",
                        Error::new(what, "run `systemctl start kube-lifeline`, or `kube-lifeline uninstall`"),
                    );
                }
                (_, None) => findings.ok("port", format!("{address} is free")),
            }
        }
    }

    /// It tests the file on disk, which is what the kubelet will go by after its next restart.
    pub(super) async fn check_kubelet(&self, exams: &[Exam], findings: &mut Findings) {
        let Some(kubeconfig) = &self.kubeconfig else { return };
        let (path, server, name) = (kubeconfig.path.display(), &kubeconfig.server, kubeconfig.verified_name());
        if !self.kubelet_is_behind_proxy() {
            let what = format!("{path} points at {server}, not at the proxy");
            return match self.proxy {
                Some(_) => findings.add(Level::Warn, "kubelet", Error::new(what, "run `kube-lifeline install`")),
                None => findings.ok("kubelet", format!("{what}; `kube-lifeline install` moves it")),
            };
        }
        check_bootstrap(kubeconfig, findings);

        let as_kubelet = Credentials::as_client(kubeconfig, name);
        let ask = async |address| (address, Client::new(address).get(&as_kubelet, "/api", REQUEST_TIMEOUT).await);
        let answers = join_all(exams.iter().filter(|exam| exam.is_serving()).map(|exam| ask(exam.address))).await;
        if let Some((address, _)) = answers.iter().find(|(_, answer)| matches!(answer, Err(Failure::Certificate(_)))) {
            let what = format!(
                "the certificate of {address} lacks the name {name}, which {path} asks for; a kubelet that works now will fail at its next restart"
            );
            return findings.add(Level::Fail, "certificate-name", Error::new(what, SET_SERVER_NAME));
        }
        // Otherwise the failure is certain, and its cause has been named above.
        let worth_trying = self.proxy.is_some() && !answers.is_empty() && as_kubelet.status.problem.is_none();
        let mut listeners = self.resolver.without_dns(server).into_iter().flatten().filter(|_| worth_trying);
        let Some(listener) = listeners.find(|&it| lifeline_proxy::discovery::is_own(it, &self.resolver.listeners))
        else {
            return;
        };
        match ask(listener).await.1 {
            Ok(Reply { status: 200, .. }) => findings
                .ok("kubelet", format!("{path} verifies and signs in through the proxy, as it will after a restart")),
            Ok(Reply { status, .. }) => {
                let what = format!("the apiserver answers {status} to the identity in {path}");
                findings.add(
                    Level::Fail,
                    "credentials",
                    Error::new(what, "renew it, or let the kubelet bootstrap again"),
                );
            }
            Err(failure) => {
                let what = format!("a request through the proxy fails: {failure}");
                findings.add(Level::Fail, "kubelet", Error::new(what, "see `kube-lifeline status`"));
            }
        }
    }

    pub(super) fn check_bypass(&self, exams: &[Exam], findings: &mut Findings) {
        if self.proxy.is_none() {
            return;
        }
        let mut direct = procfs::tcp_sockets();
        direct.retain(|socket| exams.iter().any(|exam| exam.address == socket.remote));
        let before = findings.0.len();
        for process in procfs::processes() {
            let help = match &*process.name {
                "kubelet" => "run `kube-lifeline install`, or restart the kubelet if its kubeconfig has been changed",
                "kube-proxy" => "point the server in the kube-proxy ConfigMap at the proxy, and restart its pod",
                _ => continue,
            };
            if let Some(socket) = direct.iter().find(|socket| process.holds(socket)) {
                findings.add(
                    Level::Warn,
                    "bypass",
                    Error::new(format!("{process} connects past the proxy, to {}", socket.remote), help),
                );
            }
        }
        if findings.0.len() == before {
            let sure = rustix::process::geteuid().is_root();
            findings.ok(
                "bypass",
                if sure {
                    "neither the kubelet nor kube-proxy connects past the proxy"
                } else {
                    "only root can see who connects past the proxy"
                },
            );
        }
    }
}

/// TLS bootstrap writes the kubelet a new kubeconfig, and leaves `tls-server-name` out of it.
fn check_bootstrap(kubeconfig: &Kubeconfig, findings: &mut Findings) {
    let bootstraps = kubeconfig.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"bootstrap-"));
    if bootstraps && kubeconfig.tls_server_name.is_some() && kubeconfig.server.ip().is_some() {
        let what = "TLS bootstrap will drop tls-server-name, and the kubelet will fail at its next restart";
        let help = format!(
            "add `127.0.0.1 kubernetes` to /etc/hosts, and use `server: https://kubernetes:{}`",
            kubeconfig.server.port()
        );
        findings.add(Level::Fail, "certificate-name", Error::new(what, help));
    }
}
