//! The checks of the kubelet's kubeconfig.
//!
//! They test the file on disk, which is what the kubelet will go by after its next restart.

use futures_util::future::join_all;
use lifeline_client::{ApiClient, Credentials, Kubeconfig, RequestError, probes};
use lifeline_node::Kubelet;
use lifeline_problem::Problem;

use super::findings::Findings;
use super::masters::{Exam, REQUEST_TIMEOUT};
use super::setup::Setup;
use crate::remedy::SET_SERVER_NAME;

pub(super) async fn check(setup: &Setup, exams: &[Exam], findings: &mut Findings) {
    let Some(kubeconfig) = &setup.kubeconfig else {
        return;
    };
    let path = kubeconfig.path.display();
    let Some(listener) = setup.kubelet_listener() else {
        let what = format!("{path} points at {}, not at the proxy", kubeconfig.server);
        return match setup.proxy {
            Some(_) if setup.is_fenced() => {
                findings.ok("kubelet", format!("{what}; the fence frees it"))
            }
            Some(_) => findings.warn("kubelet", Problem::new(what, "run `kube-lifeline install`")),
            None => findings.ok(
                "kubelet",
                format!("{what}; `kube-lifeline install` moves it"),
            ),
        };
    };
    check_bootstrap(kubeconfig, findings);
    if let Err(problem) = Kubelet::inspect().check_dials(&kubeconfig.server, Some(kubeconfig)) {
        return findings.fail("kubelet", problem);
    }

    let name = kubeconfig.verified_name();
    let as_kubelet = Credentials::as_client(kubeconfig, name);
    let ask = async |address| {
        ApiClient::new(address)
            .get(&as_kubelet, probes::SIGN_IN, REQUEST_TIMEOUT)
            .await
    };
    let serving: Vec<_> = exams.iter().filter(|exam| exam.is_serving()).collect();
    let answers = join_all(serving.iter().map(|exam| ask(exam.address))).await;
    for (Exam { address, .. }, answer) in serving.iter().zip(answers) {
        if let Err(RequestError::Certificate(_)) = answer {
            let what = format!(
                "the certificate of {address} lacks the name {name}, which {path} asks for; \
                 a kubelet that works now will fail at its next restart"
            );
            return findings.fail("certificate-name", Problem::new(what, SET_SERVER_NAME));
        }
    }

    // In these cases the failure is certain, and another check has named its cause.
    if setup.proxy.is_none() || serving.is_empty() || as_kubelet.status.problem.is_some() {
        return;
    }
    match ask(listener).await.map(|reply| reply.status) {
        Ok(200) => {
            let message = format!(
                "{path} verifies and signs in through the proxy, as it will after a restart"
            );
            findings.ok("kubelet", message);
        }
        Ok(status) => {
            let what = format!("the apiserver answers {status} to the identity in {path}");
            let help = "renew it, or let the kubelet bootstrap again";
            findings.fail("credentials", Problem::new(what, help));
        }
        Err(error) => {
            let what = format!("a request through the proxy fails: {error}");
            findings.fail("kubelet", Problem::new(what, "see `kube-lifeline status`"));
        }
    }
}

/// TLS bootstrap writes the kubelet a new kubeconfig, and leaves `tls-server-name` out of it.
fn check_bootstrap(kubeconfig: &Kubeconfig, findings: &mut Findings) {
    if kubeconfig.is_for_bootstrap()
        && kubeconfig.tls_server_name.is_some()
        && kubeconfig.server.ip().is_some()
    {
        let what = "TLS bootstrap will drop tls-server-name, \
                    and the kubelet will fail at its next restart";
        let port = kubeconfig.server.port();
        let help = format!(
            "add `127.0.0.1 kubernetes` to /etc/hosts, and use `server: https://kubernetes:{port}`"
        );
        findings.fail("certificate-name", Problem::new(what, help));
    }
}
