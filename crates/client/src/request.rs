//! Requests to one backend, over one kept connection.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::Response;
use lifeline_policy::{ProbeFailure, Protocol, ServingCertificate};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::{Service, ServiceBuilder, ServiceExt};

use crate::certificate::Certificate;
use crate::connection::{ApiRequest, Body, Connecting, Connection, Version};
use crate::credentials::{Credentials, Identity};
use crate::error::RequestError;
use crate::tcp;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Bytes,
}

/// Which connection a request goes over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    /// The kept one. If there is none, a new one is opened and kept.
    KeptOrNew,
    /// The kept one, which must be HTTP/2.
    Kept,
    /// A new one. If the request is answered, it takes the place of the kept one.
    New,
}

/// A response whose body is still to be read, with the connection that it is coming over.
struct PendingReply {
    response: Response<Body>,
    connection: Rc<Connection>,
    via: Via,
}

pub struct ApiClient {
    backend: SocketAddr,
    /// An HTTP/1.1 one is taken out during a request, so that cancelling the request closes it.
    kept: RefCell<Option<Rc<Connection>>>,
    socket: RefCell<Weak<OwnedFd>>,
    /// The kept connection if it is HTTP/1.1, even while it is taken out.
    http1: RefCell<Weak<Connection>>,
    certificate: RefCell<Option<Certificate>>,
    serving_certificate: Cell<Option<ServingCertificate>>,
    /// The credentials that last got a 401.
    rejected: RefCell<std::sync::Weak<Credentials>>,
}

impl ApiClient {
    pub fn new(backend: SocketAddr) -> ApiClient {
        ApiClient {
            backend,
            kept: RefCell::default(),
            socket: RefCell::default(),
            http1: RefCell::default(),
            certificate: RefCell::default(),
            serving_certificate: Cell::default(),
            rejected: RefCell::default(),
        }
    }

    pub fn backend(&self) -> SocketAddr {
        self.backend
    }

    /// The kept connection's socket, from the moment that TCP has connected.
    pub fn socket(&self) -> Option<Rc<OwnedFd>> {
        self.socket.borrow().upgrade()
    }

    /// What the backend showed in the last handshake that completed.
    pub fn certificate(&self) -> Option<Certificate> {
        self.certificate.borrow().clone()
    }

    pub fn serving_certificate(&self) -> Option<ServingCertificate> {
        self.serving_certificate.get()
    }

    /// What the kept connection speaks, while it is open and past its TLS handshake.
    pub fn protocol(&self) -> Option<Protocol> {
        if self.multiplexed().is_ok() {
            return Some(Protocol::Http2);
        }
        // An HTTP/1.1 one is not in `kept` during a request.
        let http1 = self.http1.borrow().upgrade();
        http1.is_some().then_some(Protocol::Http1)
    }

    pub fn disconnect(&self) {
        self.kept.take();
        self.socket.take();
    }

    /// Makes a request within `timeout`, and within the limit on a reply's size. A kept connection
    /// goes on using the credentials that it was opened with.
    pub fn service<'a>(
        &'a self,
        credentials: &'a Arc<Credentials>,
        via: Via,
        timeout: Duration,
    ) -> impl Service<ApiRequest, Response = Reply, Error = RequestError> {
        ServiceBuilder::new()
            .map_err(RequestError::of_layer)
            .timeout(timeout)
            .and_then(|pending| self.finish(pending))
            .service_fn(move |request| self.send(credentials, via, request))
    }

    pub async fn get(
        &self,
        credentials: &Arc<Credentials>,
        request: ApiRequest,
        timeout: Duration,
    ) -> Result<Reply, RequestError> {
        self.service(credentials, Via::KeptOrNew, timeout)
            .oneshot(request)
            .await
    }

    /// A request on the kept connection, if that is HTTP/2. Its body lasts only while that is kept.
    pub(crate) async fn stream(
        &self,
        request: ApiRequest,
    ) -> Option<Result<Response<Body>, RequestError>> {
        Some(self.multiplexed().ok()?.send(request).await)
    }

    /// An HTTP/2 PING on the kept connection, which is given up unless the answer comes.
    pub async fn ping(&self, timeout: Duration) -> Result<(), RequestError> {
        let connection = self.multiplexed()?;
        let result = within(timeout, connection.ping()).await;
        if result.is_err() {
            self.give_up(&connection);
        }
        result
    }

    /// Connects, half-closes, and waits for the other side to close. Its kernel does not do that
    /// alone, so this shows that the process runs and accepts, with only the smallest packets.
    pub async fn send_eof(&self, timeout: Duration) -> Result<(), RequestError> {
        let exchange = async {
            let mut stream = tcp::connect(self.backend)
                .await
                .map_err(RequestError::of_connect)?;
            // A reset or an alert in place of the close is the process's doing too.
            _ = stream.shutdown().await;
            _ = stream.read(&mut [0]).await;
            Ok(())
        };
        within(timeout, exchange).await
    }

    fn multiplexed(&self) -> Result<Rc<Connection>, RequestError> {
        let kept = self.kept.borrow().clone();
        kept.filter(|kept| kept.is_http2() && kept.is_open())
            .ok_or(RequestError::Broken(ProbeFailure::Http))
    }

    fn keep(&self, connection: &Rc<Connection>) {
        self.socket.replace(Rc::downgrade(&connection.socket));
        self.kept.replace(Some(connection.clone()));
        if !connection.is_http2() {
            self.http1.replace(Rc::downgrade(connection));
        }
    }

    fn give_up(&self, connection: &Rc<Connection>) {
        self.kept
            .borrow_mut()
            .take_if(|kept| Rc::ptr_eq(kept, connection));
    }

    async fn send(
        &self,
        credentials: &Arc<Credentials>,
        via: Via,
        request: ApiRequest,
    ) -> Result<PendingReply, RequestError> {
        let send_on = async |connection: Rc<Connection>| {
            let response = connection.send(request.clone()).await?;
            Ok(PendingReply {
                response,
                connection,
                via,
            })
        };
        let kept = match via {
            Via::Kept => return send_on(self.multiplexed()?).await,
            Via::KeptOrNew => self.multiplexed().ok().or_else(|| self.kept.take()),
            Via::New => None,
        };
        if let Some(kept) = kept {
            // The backend may have closed it for no fault of its own, so a failure proves nothing.
            match send_on(kept.clone()).await {
                Ok(pending) => return Ok(pending),
                Err(_) => self.give_up(&kept),
            }
        }
        // Boxed, because a TLS handshake's state is large and seldom needed.
        send_on(Box::pin(self.connect(credentials, via)).await?).await
    }

    async fn connect(
        &self,
        credentials: &Arc<Credentials>,
        via: Via,
    ) -> Result<Rc<Connection>, RequestError> {
        let connecting = Connecting::to(self.backend).await?;
        if via == Via::KeptOrNew {
            self.socket.replace(Rc::downgrade(&connecting.socket));
        }
        // An apiserver closes an HTTP/2 connection after each anonymous request, and each 401.
        let is_rejected = self.rejected.borrow().as_ptr() == Arc::as_ptr(credentials);
        let signs_in = credentials.status.identity != Identity::Anonymous && !is_rejected;
        let version = if signs_in {
            Version::Http2
        } else {
            Version::Http1
        };
        let connection = Rc::new(connecting.shake_hands(credentials, version).await?);
        self.certificate.replace(connection.certificate.clone());
        self.serving_certificate.set(connection.serving_certificate);
        if via == Via::KeptOrNew && connection.is_http2() {
            // PINGs can share it at once, however long the first request takes.
            self.keep(&connection);
        } else if via == Via::KeptOrNew {
            self.http1.replace(Rc::downgrade(&connection));
        }
        Ok(connection)
    }

    async fn finish(&self, pending: PendingReply) -> Result<Reply, RequestError> {
        let PendingReply {
            response,
            connection,
            via,
        } = pending;
        let status = response.status().as_u16();
        let body = response.into_body().read_within_limit().await?;
        let was_taken_out = !connection.is_http2() && self.kept.borrow().is_none();
        if via == Via::New || was_taken_out {
            self.keep(&connection);
        }
        if status != 401 {
            self.rejected.take();
        } else {
            self.rejected
                .replace(Arc::downgrade(&connection.credentials));
            if connection.is_http2() {
                self.give_up(&connection);
            }
        }
        Ok(Reply { status, body })
    }
}

async fn within(
    timeout: Duration,
    work: impl Future<Output = Result<(), RequestError>>,
) -> Result<(), RequestError> {
    tokio::time::timeout(timeout, work)
        .await
        .unwrap_or(Err(RequestError::TimedOut))
}
