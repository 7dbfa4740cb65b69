//! The read-only admin listener, and the client that `status` and `doctor` read it with.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, client, server};
use hyper_util::rt::TokioIo;
use lifeline_proxy::status::Status;
use lifeline_proxy::{Handle, Task};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::diagnosis::{Diagnosis, Health};
use crate::{metrics, port};

const MOST_CONNECTIONS: usize = 16;
const LARGEST_HEAD: usize = 8 << 10;
const LARGEST_REPORT: usize = 4 << 20;
const LONGEST_EXCHANGE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
const TEXT: &str = "text/plain; charset=utf-8";

/// The body of `/status`.
#[derive(Deserialize, Serialize)]
pub(crate) struct Report {
    pub(crate) diagnosis: Diagnosis,
    #[serde(flatten)]
    pub(crate) status: Status,
}

/// Never returns and never fails: whatever goes wrong here, the proxy goes on.
pub(crate) async fn serve(address: SocketAddr, handle: Handle) {
    let listener = bind_when_free(address).await;
    let mut connections = VecDeque::<Task>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        // The oldest gives way, so that idle connections cannot lock out a liveness probe.
        if connections.len() == MOST_CONNECTIONS {
            connections.pop_front();
        }
        let handle = handle.clone();
        connections.push_back(Task::spawn(async move {
            let service = hyper::service::service_fn(|request| respond(request, &handle));
            let mut http = server::conn::http1::Builder::new();
            let connection = http
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(LARGEST_HEAD)
                .serve_connection(TokioIo::new(stream), service);
            _ = timeout(LONGEST_EXCHANGE, connection).await;
        }));
        tokio::task::yield_now().await;
    }
}

async fn bind_when_free(address: SocketAddr) -> TcpListener {
    let mut warned = false;
    loop {
        match port::listen(address).and_then(TcpListener::from_std) {
            Ok(listener) => {
                if warned {
                    info!(%address, "the admin listener is up");
                }
                return listener;
            }
            Err(error) if !warned => {
                let problem = port::explain(address, &error).what;
                warn!(
                    problem,
                    "no status or metrics until the admin port is free; the proxy goes on; --admin takes another"
                );
                warned = true;
            }
            Err(_) => {}
        }
        sleep(RETRY).await;
    }
}

async fn respond(request: Request<Incoming>, handle: &Handle) -> Result<Response<Full<Bytes>>, Infallible> {
    let reads = matches!(*request.method(), Method::GET | Method::HEAD);
    // Even /livez asks the control loop, so that it fails if that loop is stuck.
    let (code, kind, body) = match (request.uri().path(), handle.status().await) {
        _ if !reads => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "this listener is read-only\n".into()),
        (_, None) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "stopping\n".into()),
        ("/livez", _) => (StatusCode::OK, TEXT, "ok\n".into()),
        ("/readyz", Some(status)) => match Diagnosis::of(&status) {
            Diagnosis { health: Health::Down, summary, .. } => (StatusCode::SERVICE_UNAVAILABLE, TEXT, summary + "\n"),
            _ => (StatusCode::OK, TEXT, "ok\n".into()),
        },
        ("/status", Some(status)) => {
            let report = Report { diagnosis: Diagnosis::of(&status), status };
            (StatusCode::OK, "application/json", serde_json::to_string(&report).unwrap_or_default())
        }
        ("/metrics", Some(status)) => {
            let counters = handle.counters();
            match tokio::task::spawn_blocking(move || metrics::render(&status, counters)).await {
                Ok(Ok(text)) => (StatusCode::OK, prometheus::TEXT_FORMAT, text),
                _ => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, "cannot render the metrics\n".into()),
            }
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "the routes are /livez, /readyz, /status and /metrics\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response
        .headers_mut()
        .extend([(CONTENT_TYPE, HeaderValue::from_static(kind)), (ALLOW, HeaderValue::from_static("GET, HEAD"))]);
    Ok(response)
}

pub(crate) async fn fetch(address: SocketAddr) -> Result<Report, Box<dyn Error + Send + Sync>> {
    let exchange = async {
        let (mut sender, connection) =
            client::conn::http1::handshake(TokioIo::new(TcpStream::connect(address).await?)).await?;
        let _driver = Task::spawn(async move { _ = connection.await });
        let request = Request::get("/status").header(HOST, address.to_string()).body(Empty::<Bytes>::new())?;
        let body = Limited::new(sender.send_request(request).await?.into_body(), LARGEST_REPORT).collect().await?;
        serde_json::from_slice(&body.to_bytes()).map_err(|_| "something else is listening there".into())
    };
    timeout(LONGEST_EXCHANGE, exchange).await.map_err(|_| "it accepts, and then says nothing")?
}
