//! One kept HTTP/1.1 connection to one backend.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::client::conn::http1;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use lifeline_policy::{KEEPALIVE, Socket};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tower::{ServiceBuilder, ServiceExt};

use super::{Certificate, Credentials, tls};
use crate::input::plain;
use crate::{Task, sys};

/// The most bytes in a reply's head, and in its body.
const LARGEST_REPLY: usize = 64 << 10;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Bytes,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("the connection is refused")]
    Refused,
    #[error("no route leads there")]
    NoRoute,
    #[error("no answer in time")]
    TimedOut,
    #[error("this node cannot open a socket: {0}")]
    Local(String),
    #[error("{0}")]
    Certificate(&'static str),
    #[error("{0}")]
    Broken(String),
}

impl Failure {
    /// What a failed TCP connect says about the backend.
    pub(crate) fn of_connect(error: &io::Error) -> Failure {
        match error.raw_os_error() {
            Some(libc::ECONNREFUSED | libc::ECONNRESET) => Failure::Refused,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => Failure::Local(error.to_string()),
            _ => Failure::NoRoute,
        }
    }

    fn broken(stage: &str, error: impl std::fmt::Display) -> Failure {
        Failure::Broken(plain(&format!("{stage}: {error}")))
    }
}

struct Kept {
    sender: http1::SendRequest<Empty<Bytes>>,
    credentials: Rc<Credentials>,
    _socket: Rc<OwnedFd>,
    _driver: Task,
}

pub struct Client {
    backend: SocketAddr,
    /// Taken out during a request, so that cancelling the request closes the connection.
    kept: Cell<Option<Kept>>,
    socket: RefCell<Weak<OwnedFd>>,
    certificate: RefCell<Option<Certificate>>,
}

impl Client {
    pub fn new(backend: SocketAddr) -> Client {
        Client { backend, kept: Cell::new(None), socket: RefCell::default(), certificate: RefCell::default() }
    }

    pub(crate) fn backend(&self) -> SocketAddr {
        self.backend
    }

    /// The kernel's view of the connection, if there is one.
    pub(crate) fn socket(&self) -> Option<Socket> {
        sys::read_socket(&self.socket.borrow().upgrade()?)
    }

    /// What the backend showed in the last handshake that completed.
    pub fn certificate(&self) -> Option<Certificate> {
        self.certificate.borrow().clone()
    }

    pub(crate) fn disconnect(&self) {
        self.kept.take();
    }

    pub async fn get(&self, credentials: &Rc<Credentials>, path: &str, timeout: Duration) -> Result<Reply, Failure> {
        let service = ServiceBuilder::new().timeout(timeout).service_fn(|path| self.request(credentials, path));
        service.oneshot(path).await.map_err(|error| error.downcast().map_or(Failure::TimedOut, |failure| *failure))
    }

    async fn request(&self, credentials: &Rc<Credentials>, path: &str) -> Result<Reply, Failure> {
        // The backend may have closed a kept connection for no fault of its own, so a failure there proves nothing.
        if let Some(kept) = self.kept.take().filter(|kept| Rc::ptr_eq(&kept.credentials, credentials))
            && let Ok(reply) = self.exchange(kept, path).await
        {
            return Ok(reply);
        }
        self.exchange(Box::pin(self.connect(credentials)).await?, path).await
    }

    async fn connect(&self, credentials: &Rc<Credentials>) -> Result<Kept, Failure> {
        let local = |error: io::Error| Failure::Local(error.to_string());
        let tcp = TcpStream::connect(self.backend).await.map_err(|error| Failure::of_connect(&error))?;
        sys::make_prompt(&tcp).and_then(|()| sys::keep_alive(&tcp, KEEPALIVE)).map_err(local)?;
        let socket = Rc::new(tcp.as_fd().try_clone_to_owned().map_err(local)?);
        self.socket.replace(Rc::downgrade(&socket));

        let stream = TlsConnector::from(credentials.tls.clone()).connect(credentials.server_name.clone(), tcp).await;
        let stream = stream.map_err(|error| match tls::rejection(&error) {
            Some(why) => Failure::Certificate(why),
            None if error.kind() == io::ErrorKind::TimedOut => Failure::TimedOut,
            None => Failure::broken("TLS", error),
        })?;
        self.certificate
            .replace(stream.get_ref().1.peer_certificates().and_then(|chain| Certificate::parse(chain.first()?)));

        let handshake = http1::Builder::new().max_buf_size(LARGEST_REPLY).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(|error| Failure::broken("HTTP", error))?;
        let driver = Task::spawn(async move { _ = connection.await });
        Ok(Kept { sender, credentials: credentials.clone(), _socket: socket, _driver: driver })
    }

    async fn exchange(&self, mut kept: Kept, path: &str) -> Result<Reply, Failure> {
        let mut request = Request::get(path)
            .header(header::HOST, self.backend.to_string())
            .header(header::USER_AGENT, concat!("kube-lifeline/", env!("CARGO_PKG_VERSION")));
        if let Some(authorization) = &kept.credentials.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = request.body(Empty::new()).map_err(|error| Failure::Local(error.to_string()))?;
        kept.sender.ready().await.map_err(|error| Failure::broken("HTTP", error))?;
        let response = kept.sender.send_request(request).await.map_err(|error| Failure::broken("HTTP", error))?;
        let status = response.status().as_u16();
        let body = Limited::new(response.into_body(), LARGEST_REPLY).collect().await.map_err(|error| {
            if error.is::<LengthLimitError>() {
                Failure::Broken("the reply is over 64 KiB".into())
            } else {
                Failure::broken("HTTP", error)
            }
        })?;
        self.kept.set(Some(kept));
        Ok(Reply { status, body: body.to_bytes() })
    }
}
