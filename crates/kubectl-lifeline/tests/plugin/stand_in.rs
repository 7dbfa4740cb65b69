//! An apiserver with stand-in nodes behind its port-forwards.

use std::convert::Infallible;
use std::io::Write;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response};
use hyper_util::rt::TokioIo;
use lifeline_testkit::{Ca, NAME};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};

pub(crate) const TOKEN: &str = "very-secret-token";
const ANNOTATION: &str = "kube-lifeline/drain";
/// From the apiserver by way of a kubelet to its runtime, and back.
const ROUND_TRIP: Duration = Duration::from_millis(100);

pub(crate) fn master(number: usize) -> String {
    format!("192.0.2.{number}")
}

#[derive(Clone)]
pub(crate) enum Host {
    /// A healthy proxy's report, changed by this.
    Proxy(fn(&mut Value)),
    NoProxy,
    NoPod,
    Hangs,
    /// It hangs too.
    NotReady,
    Says(&'static str),
}

pub(crate) const HEALTHY: Host = Host::Proxy(|_| {});

/// The first nodes are the masters' own.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) hosts: Vec<Host>,
    pub(crate) masters: usize,
    pub(crate) annotation: Option<String>,
    /// Another operator sets this just before the next write.
    pub(crate) rival: Option<String>,
    pub(crate) last_headers: HeaderMap,
    version: u32,
    /// How many port-forwards are open, and the most that ever were.
    open: usize,
    pub(crate) most_open: usize,
}

pub(crate) struct StandIn {
    state: Arc<Mutex<State>>,
    pub(crate) kubeconfig: NamedTempFile,
    _ca: NamedTempFile,
}

pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) output: String,
}

impl Ran {
    /// `phrases` may be wrapped over lines.
    #[track_caller]
    pub(crate) fn expect(self, code: i32, phrases: &[&str]) -> String {
        let text = Vec::from_iter(self.output.split_whitespace()).join(" ");
        let has_all = phrases.iter().all(|phrase| text.contains(phrase));
        assert!(
            self.code == code && has_all,
            "exit {}:\n{}",
            self.code,
            self.output
        );
        assert!(!text.contains(TOKEN), "{text}");
        self.output
    }
}

pub(crate) fn file_with(text: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_ref()).unwrap();
    file
}

impl StandIn {
    /// With a healthy node for each master, and then these workers.
    pub(crate) fn start(masters: usize, workers: &[Host]) -> StandIn {
        let state = Arc::new(Mutex::new(State {
            hosts: [&vec![HEALTHY; masters], workers].concat(),
            masters,
            ..State::default()
        }));
        let (ca, listener) = (
            Ca::default(),
            std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
        );
        let ca_file = file_with(ca.pem());
        let cluster = json!({
            "server": format!("https://{}", listener.local_addr().unwrap()),
            "tls-server-name": NAME,
            "certificate-authority": ca_file.path(),
        });
        let kubeconfig = json!({
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "it", "user": "me"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "me", "user": {"token": TOKEN}}],
        });
        let (tls, shared) = (TlsAcceptor::from(ca.server()), state.clone());
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime.unwrap().block_on(serve(listener, tls, shared));
        });
        StandIn {
            state,
            kubeconfig: file_with(kubeconfig.to_string()),
            _ca: ca_file,
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn run(&self, words: &[&str]) -> Ran {
        self.run_with(words, &[])
    }

    pub(crate) fn run_with(&self, words: &[&str], environment: &[(&str, &str)]) -> Ran {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-lifeline"));
        command.env("KUBECONFIG", self.kubeconfig.path());
        let ended = command
            .envs(environment.iter().copied())
            .args(words)
            .output()
            .unwrap();
        Ran {
            code: ended.status.code().unwrap(),
            output: String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap(),
        }
    }
}

async fn serve(listener: std::net::TcpListener, tls: TlsAcceptor, state: Arc<Mutex<State>>) {
    socket2::SockRef::from(&listener).listen(1024).unwrap();
    listener.set_nonblocking(true).unwrap();
    let listener = TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let (tls, state) = (tls.clone(), state.clone());
        stream.set_nodelay(true).unwrap();
        tokio::spawn(async move {
            let stream = TokioIo::new(tls.accept(stream).await.ok()?);
            let service = service_fn(|request| respond(request, state.clone()));
            let connection = http1::Builder::new().serve_connection(stream, service);
            connection.with_upgrades().await.ok()
        });
    }
}

async fn respond(
    request: Request<Incoming>,
    shared: Arc<Mutex<State>>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    if request.uri().path().ends_with("/portforward") {
        return Ok(upgrade(request, shared));
    }
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let mut state = shared.lock().unwrap();
    state.last_headers = head.headers;
    let query = head.uri.query().unwrap_or_default();
    let (code, answer) = match head.uri.path() {
        "/api/v1/nodes" => (200, state.nodes(query)),
        "/api/v1/pods" => (200, state.pods(query)),
        _ if head.method == Method::PATCH => state.patch(&serde_json::from_slice(&body).unwrap()),
        _ => (200, state.service()),
    };
    Ok(Response::builder()
        .status(code)
        .body(answer.to_string().into())
        .unwrap())
}

fn parameter<'a>(query: &'a str, name: &str) -> Option<&'a str> {
    query
        .split('&')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// Its pages are shorter than was asked for, as an apiserver's may be.
fn page(items: Vec<Value>, query: &str) -> Value {
    let from = parameter(query, "continue").map_or(0, |token| token.parse().unwrap());
    let to = items.len().min(from + 200);
    let next = (to < items.len()).then(|| to.to_string());
    json!({"metadata": {"continue": next}, "items": items[from..to]})
}

impl State {
    fn nodes(&self, query: &str) -> Value {
        let node = |(host, number): (&Host, usize)| {
            let is_ready = if matches!(host, Host::NotReady) {
                "Unknown"
            } else {
                "True"
            };
            let address = if number <= self.masters {
                master(number)
            } else {
                "198.51.100.1".into()
            };
            json!({"metadata": {"name": format!("node-{number}")}, "status": {
                "addresses": [{"type": "InternalIP", "address": address}],
                "conditions": [{"type": "Ready", "status": is_ready}],
            }})
        };
        let mut nodes = Vec::from_iter(self.hosts.iter().zip(1..).map(node));
        if query.contains("control-plane") {
            nodes.truncate(self.masters);
        } else if let Some(name) = parameter(query, "fieldSelector") {
            nodes.retain(|node| node["metadata"]["name"] == name["metadata.name%3D".len()..]);
        }
        page(nodes, query)
    }

    fn pods(&self, query: &str) -> Value {
        let hosts = self.hosts.iter().zip(1..);
        let pods = hosts.map(|(host, number)| {
            let is_on_host = !matches!(host, Host::NoPod);
            json!({
                "metadata": {"name": format!("pod-{number}"), "namespace": "kube-system"},
                "spec": {"nodeName": format!("node-{number}"), "hostNetwork": is_on_host, "containers": []},
            })
        });
        page(pods.collect(), query)
    }

    fn service(&self) -> Value {
        let annotations = self
            .annotation
            .as_ref()
            .map(|value| json!({ANNOTATION: value}));
        json!({"metadata": {"resourceVersion": self.version.to_string(), "annotations": annotations}})
    }

    fn patch(&mut self, patch: &Value) -> (u16, Value) {
        if let Some(rival) = self.rival.take() {
            (self.annotation, self.version) = (Some(rival), self.version + 1);
        }
        let version = patch["metadata"]["resourceVersion"].as_str();
        if version.is_some_and(|version| version != self.version.to_string()) {
            return (409, json!({"status": "Failure", "code": 409}));
        }
        let value = patch["metadata"]["annotations"][ANNOTATION].as_str();
        (self.annotation, self.version) = (value.map(String::from), self.version + 1);
        (200, self.service())
    }

    /// Of a proxy whose clients leave a drained master at once.
    fn report(&self) -> Value {
        let backend = |number| {
            let drains = self.annotation.as_deref().unwrap_or_default();
            let is_drained = drains.split(',').any(|each| each == master(number));
            json!({
                "address": format!("{}:6443", master(number)),
                "verdict": if is_drained { "drained" } else { "ready" },
                "usable": !is_drained, "drained": is_drained, "home": number == 1,
                "connections": if is_drained { 0 } else { 2 }, "flows": if is_drained { 0 } else { 3 },
                "since": 500, "steady_since": 500, "sources": ["endpoints"],
            })
        };
        json!({
            "diagnosis": {"health": "healthy", "findings": []},
            "version": "9.9.9", "now": 1000, "started_at": 0, "observe_only": false,
            "backends": Vec::from_iter((1..=self.masters).map(backend)),
            "drains": {"watching": true, "span_seconds": 0},
            "fence": {"active": true},
        })
    }
}

fn upgrade(request: Request<Incoming>, state: Arc<Mutex<State>>) -> Response<Full<Bytes>> {
    let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
    let pod = request.uri().path().rsplit(['/', '-']).nth(1).unwrap();
    let number: usize = pod.parse().unwrap();
    tokio::spawn(async move {
        let stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let mut socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
        let frames = {
            let mut state = state.lock().unwrap();
            state.open += 1;
            state.most_open = state.most_open.max(state.open);
            answer_of(&state.hosts[number - 1], state.report())
        };
        tokio::time::sleep(ROUND_TRIP).await;
        match frames {
            Some(last) => {
                let port = 7446u16.to_le_bytes();
                _ = socket.next().await;
                for frame in [[&[0], &port[..]].concat(), [&[1], &port[..]].concat(), last] {
                    _ = socket.send(Message::binary(frame)).await;
                }
                state.lock().unwrap().open -= 1;
                _ = socket.close(None).await;
            }
            None => while socket.next().await.is_some_and(|frame| frame.is_ok()) {},
        }
    });
    let response = Response::builder()
        .status(101)
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-protocol", "v4.channel.k8s.io")
        .header("sec-websocket-accept", accept);
    response.body(Full::default()).unwrap()
}

/// A frame starts with its channel: 0 for the stream, and 1 for the runtime's complaint.
fn answer_of(host: &Host, mut report: Value) -> Option<Vec<u8>> {
    let reply = |body: &str| {
        format!(
            "\0HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let frame = match host {
        Host::Proxy(change) => {
            change(&mut report);
            reply(&report.to_string())
        }
        Host::Says(text) => reply(text),
        Host::NoProxy => "\x01dial tcp4 127.0.0.1:7446: connect: connection refused".into(),
        Host::NoPod | Host::Hangs | Host::NotReady => return None,
    };
    Some(frame.into_bytes())
}
