//! Reads one admin listener's `/status`, through a port-forward.

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::Portforwarder;
use tokio::io::DuplexStream;
use tokio::time::timeout;
use tower::BoxError;

use super::Cluster;
use super::errors::{explain, first_cause};
use super::nodes::Listener;

const LARGEST_REPORT: usize = 4 << 20;

/// Why a listener has given no report.
pub(crate) enum NoReport {
    NothingListens,
    /// The reason is outside text, and leaves out what differs from node to node.
    CannotAsk(String),
}

/// Its task would keep the connection to a node that hangs.
struct Tunnel(Portforwarder);

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Cluster {
    pub(crate) async fn read_status(&self, listener: &Listener) -> Result<Bytes, NoReport> {
        let limit = self.node_timeout();
        let late = || format!("no answer in {}", humantime::format_duration(limit));
        let read = timeout(limit, self.forward(listener)).await;
        read.unwrap_or_else(|_| Err(NoReport::CannotAsk(late())))
    }

    async fn forward(&self, listener: &Listener) -> Result<Bytes, NoReport> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &listener.namespace);
        let opened = pods.portforward(&listener.pod, &[listener.port]).await;
        let mut tunnel = Tunnel(opened.map_err(|error| {
            NoReport::CannotAsk(explain(&error).what().replace(&listener.pod, "..."))
        })?);
        let ends = (tunnel.0.take_stream(listener.port)).zip(tunnel.0.take_error(listener.port));
        let Some((stream, complaint)) = ends else {
            return Err(NoReport::CannotAsk(
                "the port-forward lacks the port".into(),
            ));
        };

        let error = match get(stream).await {
            Ok(body) => return Ok(body),
            Err(error) => error,
        };
        // The container runtime says why, apart from the stream. It has no code for a refusal.
        Err(match complaint.await {
            Some(why) if why.to_lowercase().contains("connection refused") => {
                NoReport::NothingListens
            }
            Some(why) => NoReport::CannotAsk(why),
            None => NoReport::CannotAsk(first_cause(&*error)),
        })
    }
}

async fn get(stream: DuplexStream) -> Result<Bytes, BoxError> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // It ends with the tunnel.
    tokio::spawn(connection);
    let request = Request::get("/status").header(HOST, "localhost");
    let response = sender
        .send_request(request.body(Empty::<Bytes>::new())?)
        .await?;
    let body = Limited::new(response.into_body(), LARGEST_REPORT);
    Ok(body.collect().await?.to_bytes())
}
