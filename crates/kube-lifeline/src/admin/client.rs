//! Reads `/status` from a running proxy.

use std::io;
use std::net::SocketAddr;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use lifeline_proxy::task;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::LONGEST_EXCHANGE;
use crate::report::Report;

const LARGEST_REPORT: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FetchError {
    #[error(transparent)]
    Connect(#[from] io::Error),
    #[error(transparent)]
    Request(#[from] hyper::http::Error),
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error("something else is listening there")]
    NotAReport,
    #[error("it accepts, and then says nothing")]
    Silent,
}

pub(crate) async fn fetch(address: SocketAddr) -> Result<Report, FetchError> {
    timeout(LONGEST_EXCHANGE, exchange(address))
        .await
        .unwrap_or(Err(FetchError::Silent))
}

async fn exchange(address: SocketAddr) -> Result<Report, FetchError> {
    let stream = TcpStream::connect(address).await?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let _driver = task::spawn(async move { _ = connection.await });
    let request = Request::get("/status").header(HOST, address.to_string());
    let response = sender
        .send_request(request.body(Empty::<Bytes>::new())?)
        .await?;
    let body = Limited::new(response.into_body(), LARGEST_REPORT)
        .collect()
        .await;
    let body = body.map_err(|_| FetchError::NotAReport)?.to_bytes();
    serde_json::from_slice(&body).map_err(|_| FetchError::NotAReport)
}
