//! Makes the request that the kubelet would, to prove a way before the kubelet is sent along it.
//!
//! A kubelet may sign in by means that we lack, such as an exec plugin. TLS passes through the proxy,
//! so an answer from a server that the kubeconfig trusts is then proof enough.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::select_ok;
use lifeline_client::{
    ApiClient, Credentials, Identity, Kubeconfig, RequestError, SERVICE_NAME, probes,
};
use lifeline_policy::CertificateFault;
use lifeline_problem::Problem;

/// Longer than the proxy holds a client.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

enum SignInError {
    Unverified(Problem),
    Status(SocketAddr, u16),
    Request(SocketAddr, RequestError),
}

impl SignInError {
    fn explain(self, kubeconfig: &Kubeconfig, name: &str) -> Problem {
        let path = kubeconfig.path.display();
        let (to, problem) = match self {
            SignInError::Unverified(why) => {
                let what = format!("cannot verify the masters with {path}: {}", why.what());
                return Problem::new(what, "mend its certificate-authority");
            }
            SignInError::Status(to, status) => {
                let help = format!("check the identity in {path}");
                (
                    to,
                    Problem::new(format!("the apiserver answers {status}"), help),
                )
            }
            SignInError::Request(to, RequestError::Certificate(fault)) => {
                let help = format!("check the CA in {path}, and that the upstream is this cluster");
                (to, Problem::new(format!("{fault} (as {name})"), help))
            }
            SignInError::Request(to, error) => (
                to,
                Problem::new(error, "`kube-lifeline doctor` checks each master"),
            ),
        };
        problem.about(format!("the request to {to} failed"))
    }
}

/// Signs in at `to` with the kubeconfig's identity, and verifies the certificate under `name`.
pub(super) async fn sign_in(
    to: SocketAddr,
    kubeconfig: &Kubeconfig,
    name: &str,
) -> Result<(), Problem> {
    request(to, kubeconfig, name)
        .await
        .map_err(|error| error.explain(kubeconfig, name))
}

/// The first certificate name under which `first` or one of the `others` accepts the kubelet.
pub async fn working_name(
    first: SocketAddr,
    others: &[SocketAddr],
    kubeconfig: &Kubeconfig,
    dials_proxy: bool,
) -> Result<String, Problem> {
    let any_accepts = async |name| {
        let backends = [first].into_iter().chain(others.iter().copied());
        let requests = backends.map(|backend| Box::pin(request(backend, kubeconfig, name)));
        select_ok(requests).await.map(drop)
    };
    // One master's address is not in the others' certificates. That of a proxy is in all of them.
    let own = kubeconfig.verified_name();
    let (mut name, fallback) = match own.parse::<IpAddr>() {
        Ok(_) if !dials_proxy => (SERVICE_NAME, own),
        _ => (own, SERVICE_NAME),
    };
    let mut result = any_accepts(name).await;
    if let Err(SignInError::Request(_, RequestError::Certificate(CertificateFault::NameMissing))) =
        result
    {
        name = fallback;
        result = any_accepts(name).await;
    }
    result.map_err(|error| error.explain(kubeconfig, name))?;
    Ok(name.into())
}

async fn request(to: SocketAddr, kubeconfig: &Kubeconfig, name: &str) -> Result<(), SignInError> {
    let credentials = Credentials::as_client(kubeconfig, name);
    let status = &credentials.status;
    if let Some(why) = status
        .problem
        .clone()
        .filter(|_| !status.verified && !kubeconfig.insecure)
    {
        return Err(SignInError::Unverified(why));
    }
    let is_anonymous = status.identity == Identity::Anonymous;
    match ApiClient::new(to)
        .get(&credentials, probes::SIGN_IN, REQUEST_TIMEOUT)
        .await
    {
        Ok(reply) if reply.status == 200 => Ok(()),
        Ok(reply) if is_anonymous && matches!(reply.status, 401 | 403) => Ok(()),
        Ok(reply) => Err(SignInError::Status(to, reply.status)),
        Err(error) => Err(SignInError::Request(to, error)),
    }
}
