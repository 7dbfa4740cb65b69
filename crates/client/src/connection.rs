//! One connection to an apiserver: TCP, TLS, and then HTTP/2 or HTTP/1.1.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use lifeline_policy::{Keepalive, ProbeFailure, ServingCertificate};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use crate::certificate::Certificate;
use crate::credentials::Credentials;
use crate::error::RequestError;
use crate::{tcp, tls};

/// The most bytes in a reply's head, and in its body.
const LARGEST_REPLY: usize = 64 << 10;
const USER_AGENT: &str = concat!("kube-lifeline/", env!("CARGO_PKG_VERSION"));
/// More than fits in one Ethernet frame. HPACK's code for an X is a whole byte long.
static PADDING: [u8; 1600] = [b'X'; 1600];

/// The task that reads and writes a connection. It ends with its owner.
type Driver = AbortOnDropHandle<()>;

#[derive(Clone, Debug)]
pub struct ApiRequest {
    pub(crate) path: &'static str,
    /// Whether it must fill a whole packet.
    pub(crate) padded: bool,
    /// What to post. Without it, the request is a GET.
    pub(crate) json: Option<Bytes>,
}

impl ApiRequest {
    pub const fn get(path: &'static str) -> ApiRequest {
        ApiRequest {
            path,
            padded: false,
            json: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Http1,
    /// If the backend speaks it.
    Http2,
}

/// TCP has connected.
pub(crate) struct Connecting {
    backend: SocketAddr,
    stream: TcpStream,
    /// TLS takes the stream, and the kernel must still be asked about it.
    pub(crate) socket: Rc<OwnedFd>,
}

pub(crate) struct Connection {
    backend: SocketAddr,
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) socket: Rc<OwnedFd>,
    pub(crate) certificate: Option<Certificate>,
    pub(crate) serving_certificate: Option<ServingCertificate>,
    sender: Sender,
    driver: Driver,
}

/// What is in a cell is taken out while it is in use.
enum Sender {
    Http1(Cell<Option<http1::SendRequest<Full<Bytes>>>>),
    Http2(h2::client::SendRequest<Bytes>, Cell<Option<h2::PingPong>>),
}

pub(crate) enum Body {
    Http1(Incoming),
    Http2(h2::RecvStream),
}

impl Connecting {
    pub(crate) async fn to(backend: SocketAddr) -> Result<Connecting, RequestError> {
        let stream = tcp::connect(backend)
            .await
            .map_err(RequestError::of_connect)?;
        tcp::make_prompt(&stream).map_err(RequestError::Local)?;
        tcp::keep_alive(&stream, Keepalive::STRICT).map_err(RequestError::Local)?;
        let socket = stream
            .as_fd()
            .try_clone_to_owned()
            .map_err(RequestError::Local)?;
        Ok(Connecting {
            backend,
            stream,
            socket: socket.into(),
        })
    }

    pub(crate) async fn shake_hands(
        self,
        credentials: &Arc<Credentials>,
        version: Version,
    ) -> Result<Connection, RequestError> {
        let mut offered = vec![b"http/1.1".to_vec()];
        if version == Version::Http2 {
            offered.insert(0, b"h2".to_vec());
        }
        let connector = TlsConnector::from(credentials.tls.clone());
        let handshake = connector
            .with_alpn(offered)
            .connect(credentials.server_name.clone(), self.stream);
        let stream = handshake.await.map_err(RequestError::of_handshake)?;
        let (_, session) = stream.get_ref();
        let leaf = session.peer_certificates().and_then(<[_]>::first);
        let certificate = leaf.and_then(|der| Certificate::parse(der));
        let serving_certificate = leaf.map(|der| ServingCertificate {
            hash: BuildHasherDefault::<DefaultHasher>::new().hash_one(&der[..]),
            has_kubelet_name: (credentials.verified_name.as_ref())
                .is_none_or(|name| !credentials.status.verified || tls::has_name(der, name)),
        });
        let (sender, driver) = match session.alpn_protocol() {
            Some(b"h2") => start_http2(stream).await?,
            _ => start_http1(stream).await?,
        };
        Ok(Connection {
            backend: self.backend,
            credentials: credentials.clone(),
            socket: self.socket,
            certificate,
            serving_certificate,
            sender,
            driver,
        })
    }
}

async fn start_http1(stream: TlsStream<TcpStream>) -> Result<(Sender, Driver), RequestError> {
    let (sender, driver) = http1::Builder::new()
        .max_buf_size(LARGEST_REPLY)
        .handshake(TokioIo::new(stream))
        .await?;
    Ok((
        Sender::Http1(Some(sender).into()),
        Driver::new(spawn_local(async move { _ = driver.await })),
    ))
}

/// With h2 itself, since hyper sends no PING on demand.
async fn start_http2(stream: TlsStream<TcpStream>) -> Result<(Sender, Driver), RequestError> {
    let mut builder = h2::client::Builder::new();
    builder
        .enable_push(false)
        .max_header_list_size(LARGEST_REPLY as u32);
    let (sender, mut driver) = builder.handshake(stream).await?;
    let pings = driver.ping_pong().into();
    Ok((
        Sender::Http2(sender, pings),
        Driver::new(spawn_local(async move { _ = driver.await })),
    ))
}

fn broken() -> RequestError {
    RequestError::Broken(ProbeFailure::Http)
}

impl Connection {
    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    /// Whether it takes requests. After a GOAWAY it does not, though a watch keeps it from closing.
    pub(crate) fn is_open(&self) -> bool {
        let is_going_away = match &self.sender {
            Sender::Http1(_) => false,
            Sender::Http2(sender, _) => {
                matches!(sender.clone().ready().now_or_never(), Some(Err(_)))
            }
        };
        !self.driver.is_finished() && !is_going_away
    }

    pub(crate) async fn ping(&self) -> Result<(), RequestError> {
        let Sender::Http2(_, idle) = &self.sender else {
            return Err(broken());
        };
        let mut pings = idle.take().ok_or_else(broken)?;
        pings.ping(h2::Ping::opaque()).await?;
        idle.set(Some(pings));
        Ok(())
    }

    pub(crate) async fn send(&self, request: ApiRequest) -> Result<Response<Body>, RequestError> {
        let head = self
            .head(&request)
            .map_err(|error| RequestError::Local(io::Error::other(error)))?;
        match &self.sender {
            Sender::Http1(idle) => {
                let mut sender = idle.take().ok_or_else(broken)?;
                sender.ready().await?;
                let body = Full::new(request.json.unwrap_or_default());
                let response = sender.send_request(head.map(|()| body)).await?;
                idle.set(Some(sender));
                Ok(response.map(Body::Http1))
            }
            Sender::Http2(sender, _) => {
                let mut sender = sender.clone().ready().await?;
                let (response, mut body) = sender.send_request(head, request.json.is_none())?;
                if let Some(json) = request.json {
                    let end_of_stream = true;
                    body.send_data(json, end_of_stream)?;
                }
                Ok(response.await?.map(Body::Http2))
            }
        }
    }

    fn head(&self, request: &ApiRequest) -> hyper::http::Result<Request<()>> {
        let path = request.path;
        let mut head = match self.sender {
            Sender::Http1(_) => Request::get(path).header(header::HOST, self.backend.to_string()),
            Sender::Http2(..) => Request::get(format!("https://{}{path}", self.backend)),
        };
        head = head.header(header::USER_AGENT, USER_AGENT);
        if let Some(authorization) = &self.credentials.authorization {
            head = head.header(header::AUTHORIZATION, authorization);
        }
        if request.json.is_some() {
            head = head
                .method(Method::POST)
                .header(header::CONTENT_TYPE, "application/json");
        }
        if request.padded {
            let mut padding = HeaderValue::from_maybe_shared(Bytes::from_static(&PADDING))?;
            // Or HPACK would send it once, and from then on only its index.
            padding.set_sensitive(true);
            head = head.header("x-padding", padding);
        }
        head.body(())
    }
}

impl Body {
    pub(crate) async fn read_within_limit(mut self) -> Result<Bytes, RequestError> {
        let mut whole = BytesMut::new();
        while let Some(chunk) = self.next_chunk().await? {
            if whole.len() + chunk.len() > LARGEST_REPLY {
                return Err(RequestError::Broken(ProbeFailure::ReplyTooLarge));
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.freeze())
    }

    pub(crate) async fn next_chunk(&mut self) -> Result<Option<Bytes>, RequestError> {
        match self {
            Body::Http1(body) => {
                let frame = body.frame().await.transpose()?;
                Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
            }
            Body::Http2(stream) => {
                let chunk = stream.data().await.transpose()?;
                stream
                    .flow_control()
                    .release_capacity(chunk.as_ref().map_or(0, Bytes::len))?;
                Ok(chunk)
            }
        }
    }
}
