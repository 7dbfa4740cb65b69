//! Reaches a cluster as a Go client would: the kubeconfig, credentials, TLS, names, one request.
//!
//! Reading a file blocks, and says so. Requests and lookups need a
//! [`tokio::runtime::LocalRuntime`].

mod certificate;
mod connection;
mod credentials;
pub mod drains;
mod endpoints;
mod error;
pub mod events;
pub mod forward_proxy;
mod kubeconfig;
pub mod names;
pub mod probes;
mod request;
pub mod service;
pub mod tcp;
mod tls;

pub use certificate::Certificate;
pub use connection::ApiRequest;
pub use credentials::{Credentials, CredentialsStatus, Identity};
pub use endpoints::{EndpointsError, EndpointsReader};
pub use error::RequestError;
pub use kubeconfig::{Kubeconfig, KubeconfigError, KubeconfigFault, USUAL_PATHS};
pub use request::{ApiClient, Reply, Via};
pub use tls::SERVICE_NAME;
