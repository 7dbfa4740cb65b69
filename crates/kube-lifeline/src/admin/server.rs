//! Serves `/livez`, `/readyz`, their forms for the fence, `/status` and `/metrics`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use lifeline_node::port;
use lifeline_proxy::Handle;
use lifeline_proxy::status::HelperState;
use lifeline_proxy::task::{self, Task};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::LONGEST_EXCHANGE;
use crate::conditions::SharedConditions;
use crate::diagnosis::{Diagnosis, Health};
use crate::report::Report;
use crate::{metrics, readiness};

const MOST_CONNECTIONS: usize = 16;
const LARGEST_HEAD: usize = 8 << 10;
const RETRY: Duration = Duration::from_secs(1);

/// Never returns and never fails: whatever goes wrong here, the proxy goes on.
pub(crate) async fn serve(address: SocketAddr, handle: Handle, conditions: SharedConditions) {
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
        connections.push_back(task::spawn(serve_one(
            stream,
            handle.clone(),
            conditions.clone(),
        )));
        tokio::task::yield_now().await;
    }
}

async fn bind_when_free(address: SocketAddr) -> TcpListener {
    let bind = || port::listen(address).and_then(TcpListener::from_std);
    let error = match bind() {
        Ok(listener) => return listener,
        Err(error) => error,
    };
    if let Ok(problem) = spawn_blocking(move || port::explain(address, &error)).await {
        warn!(
            problem = problem.what(),
            "no status or metrics until the admin port is free; the proxy goes on; \
             --admin takes another"
        );
    }
    loop {
        sleep(RETRY).await;
        if let Ok(listener) = bind() {
            info!(%address, "the admin listener is up");
            return listener;
        }
    }
}

async fn serve_one(stream: TcpStream, handle: Handle, conditions: SharedConditions) {
    let service = service_fn(async |request| {
        Ok::<_, Infallible>(respond(request, &handle, &conditions).await)
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false)
        .half_close(true)
        .max_buf_size(LARGEST_HEAD);
    _ = timeout(
        LONGEST_EXCHANGE,
        http.serve_connection(TokioIo::new(stream), service),
    )
    .await;
}

async fn respond(
    request: Request<Incoming>,
    handle: &Handle,
    conditions: &SharedConditions,
) -> Response<Full<Bytes>> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return text(StatusCode::METHOD_NOT_ALLOWED, "this listener is read-only");
    }
    // A scrape comes too often for that.
    if request.uri().path() == "/status" {
        handle.survey_pods();
    }
    if matches!(request.uri().path(), "/status" | "/metrics") {
        handle.count_flows().await;
    }
    // Even /livez asks the control loop, so that it fails if that loop is stuck.
    let Some(status) = handle.status().await else {
        return text(StatusCode::SERVICE_UNAVAILABLE, "stopping");
    };
    let conditions = conditions.borrow().clone();
    match request.uri().path() {
        "/livez" => text(StatusCode::OK, "ok"),
        // It fails only for what a restart can mend.
        "/livez/fence" => match status.fence.map(|fence| fence.helper) {
            Some(HelperState::Gone | HelperState::Stalled) => text(
                StatusCode::SERVICE_UNAVAILABLE,
                "the fence's helper does not answer",
            ),
            _ => text(StatusCode::OK, "ok"),
        },
        "/readyz" => {
            let diagnosis = Diagnosis::of(&status, &conditions);
            match diagnosis.health {
                Health::Down => text(StatusCode::SERVICE_UNAVAILABLE, &diagnosis.summary),
                Health::Healthy | Health::Degraded => text(StatusCode::OK, "ok"),
            }
        }
        "/readyz/fence" => match readiness::why_not_fencing(&status, &conditions) {
            Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, &why),
            None => text(StatusCode::OK, "ok"),
        },
        "/status" => {
            let json = serde_json::to_string(&Report::of(&status, &conditions)).unwrap_or_default();
            response(StatusCode::OK, "application/json", json)
        }
        "/metrics" => {
            let counters = handle.counters();
            match spawn_blocking(move || metrics::render(&status, &conditions, counters)).await {
                Ok(Ok(page)) => response(StatusCode::OK, prometheus::TEXT_FORMAT, page),
                _ => text(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "cannot render the metrics",
                ),
            }
        }
        _ => text(
            StatusCode::NOT_FOUND,
            "the routes are /livez, /livez/fence, /readyz, /readyz/fence, /status and /metrics",
        ),
    }
}

fn text(code: StatusCode, line: &str) -> Response<Full<Bytes>> {
    response(code, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn response(code: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
