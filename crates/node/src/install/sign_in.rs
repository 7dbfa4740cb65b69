//! Makes the request that the kubelet would, to prove a way before the kubelet is sent along it.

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
    Anonymous(Option<Problem>),
    Status(SocketAddr, u16),
    Request(SocketAddr, RequestError),
}

impl SignInError {
    fn explain(self, kubeconfig: &Kubeconfig, name: &str) -> Problem {
        let path = kubeconfig.path.display();
        let (to, problem) = match self {
            SignInError::Anonymous(why) => {
                let why =
                    why.unwrap_or_else(|| Problem::bare("it has no client certificate or token"));
                let help = "install needs a CA and a valid certificate or token there; \
                            else edit the kubeconfig by hand";
                return Problem::new(format!("cannot sign in with {path}: {why}"), help);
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
) -> Result<String, Problem> {
    let any_accepts = async |name| {
        let backends = [first].into_iter().chain(others.iter().copied());
        let requests = backends.map(|backend| Box::pin(request(backend, kubeconfig, name)));
        select_ok(requests).await.map(drop)
    };
    // One master's address is not in the others' certificates.
    let own = kubeconfig.verified_name();
    let (mut name, fallback) = match own.parse::<IpAddr>() {
        Ok(_) => (SERVICE_NAME, own),
        Err(_) => (own, SERVICE_NAME),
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
    if credentials.status.identity == Identity::Anonymous {
        return Err(SignInError::Anonymous(credentials.status.problem.clone()));
    }
    match ApiClient::new(to)
        .get(&credentials, probes::SIGN_IN, REQUEST_TIMEOUT)
        .await
    {
        Ok(reply) if reply.status == 200 => Ok(()),
        Ok(reply) => Err(SignInError::Status(to, reply.status)),
        Err(error) => Err(SignInError::Request(to, error)),
    }
}
