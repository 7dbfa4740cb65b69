//! Speaking to an apiserver for ourselves: credentials, verified TLS, and the two things that we ask.

mod certificate;
mod client;
mod credentials;
mod endpoints;
mod kubeconfig;
mod probe;
mod tls;

pub use certificate::Certificate;
pub use client::{Client, Failure, Reply};
pub use credentials::Credentials;
pub(crate) use credentials::CredentialsWatch;
pub use endpoints::read_endpoints;
pub use kubeconfig::{Kubeconfig, KubeconfigError, USUAL_PATHS};
pub use probe::judge;
pub use tls::SERVICE_NAME;
