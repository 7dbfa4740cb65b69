//! Puts `kube`'s errors into words. Some of their own quote a kubeconfig or a token, and are not used.

use std::error::Error;

use kube::client::AuthError;
use kube::config::KubeconfigError;
use lifeline_problem::Problem;

pub(super) const TRY_KUBECTL: &str =
    "see whether `kubectl get nodes` works with the same flags; --server names another master";
const CHECK_THE_KUBECONFIG: &str = "check it with `kubectl config view`, or give --kubeconfig";

pub(super) fn explain(error: &kube::Error) -> Problem {
    match error {
        kube::Error::Api(status) if status.code == 401 => Problem::new(
            "the apiserver does not take these credentials",
            "sign in again",
        ),
        kube::Error::Api(status) if status.code == 403 => Problem::new(
            &status.message,
            "it takes the rights to list nodes and pods, to get and create pods/portforward, and to \
             get and patch services/kubernetes",
        ),
        kube::Error::Api(status) => Problem::new(&status.message, TRY_KUBECTL),
        kube::Error::Auth(error) => of_sign_in(error),
        kube::Error::ProxyProtocolUnsupported { .. } => Problem::new(
            "the proxy's URL has an unknown scheme",
            "use http, https or socks5",
        ),
        other => Problem::new(first_cause(other), TRY_KUBECTL),
    }
}

fn of_sign_in(error: &AuthError) -> Problem {
    let why = match error {
        AuthError::AuthExecRun { out, .. } => format!("its exec plugin failed ({})", out.status),
        AuthError::AuthExecParse(_) => "its exec plugin printed no credentials".into(),
        AuthError::AuthExec(_) => "its auth provider cannot be used".into(),
        other => other.to_string(),
    };
    Problem::new(why, "see whether kubectl can sign in")
        .about("the kubeconfig's user cannot sign in")
}

pub(super) fn of_kubeconfig(error: &KubeconfigError) -> Problem {
    let what = match error {
        KubeconfigError::Parse(error) => match error.location() {
            Some(place) => format!("it is not a valid kubeconfig, at line {}", place.line()),
            None => "it is not a valid kubeconfig".into(),
        },
        other => other.to_string(),
    };
    Problem::new(what, CHECK_THE_KUBECONFIG)
}

/// The outer ones only name the layers that it has passed.
pub(super) fn first_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.last().unwrap_or(error).to_string()
}
