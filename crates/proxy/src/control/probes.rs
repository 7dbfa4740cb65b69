//! Sends the probes that the policy asks for.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::task::{self, Task};
use lifeline_client::probes::{self, HANDSHAKE, READYZ, UNCACHED_READ};
use lifeline_client::{ApiClient, Credentials, RequestError, Via, tcp};
use lifeline_policy::{
    Event, Outcome, Probe, Protocol, ServingCertificate, SocketState, SynOutcome,
};
use rustix::net::SendFlags;
use tokio::time::Instant;
use tower::{ServiceBuilder, ServiceExt};

use super::message::{Message, Outbox};
use crate::metrics::Metrics;
use crate::sys;

/// The start of a TLS record of 16 KiB. Sent again, it is more of that record, which never ends.
const ENDLESS_RECORD: [u8; 5] = [0x17, 3, 3, 0x40, 0];

pub(super) struct Probes {
    backends: BTreeMap<SocketAddr, Prober>,
    /// The kept connections of the binary before this one.
    inherited: BTreeMap<SocketAddr, OwnedFd>,
    outbox: Outbox,
    metrics: Rc<Metrics>,
}

struct Prober {
    client: Rc<ApiClient>,
    /// The latest of each kind.
    in_flight: BTreeMap<Probe, Task>,
    /// How long the last `/readyz` took.
    last_time: Rc<Cell<Option<Duration>>>,
}

impl Probes {
    pub(super) fn new(outbox: Outbox, metrics: Rc<Metrics>) -> Probes {
        Probes {
            backends: BTreeMap::new(),
            inherited: BTreeMap::new(),
            outbox,
            metrics,
        }
    }

    pub(super) fn add(&mut self, backend: SocketAddr) {
        let client = ApiClient::new(backend).into();
        self.backends.insert(
            backend,
            Prober {
                client,
                in_flight: BTreeMap::new(),
                last_time: Rc::default(),
            },
        );
    }

    pub(super) fn remove(&mut self, backend: SocketAddr) {
        self.backends.remove(&backend);
        self.inherited.remove(&backend);
    }

    /// Of the connection that the next binary is to inherit.
    pub(super) fn descriptor(&self, backend: SocketAddr) -> Option<RawFd> {
        let inherited = self.inherited.get(&backend).map(OwnedFd::as_raw_fd);
        inherited.or_else(|| Some(self.backends.get(&backend)?.client.socket()?.as_raw_fd()))
    }

    pub(super) fn resume(&mut self, backend: SocketAddr, descriptor: Option<RawFd>) {
        let socket = descriptor.and_then(|descriptor| sys::inherit(descriptor).ok());
        self.inherited
            .extend(socket.map(|socket| (backend, socket)));
    }

    pub(super) fn inherited_socket(&self, backend: SocketAddr) -> Option<SocketState> {
        sys::read_socket(self.inherited.get(&backend)?)
    }

    /// Closes each inherited connection that has a successor.
    pub(super) fn tidy(&mut self) {
        let is_replaced = |prober: &Prober| prober.last_time.get().is_some();
        self.inherited
            .retain(|backend, _| !self.backends.get(backend).is_some_and(is_replaced));
    }

    pub(super) fn backends(&self) -> Vec<SocketAddr> {
        self.backends.keys().copied().collect()
    }

    pub(super) fn client(&self, backend: SocketAddr) -> Option<Rc<ApiClient>> {
        Some(self.backends.get(&backend)?.client.clone())
    }

    /// The probes' own, if other requests can share its connection.
    pub(super) fn shared_client(&self, backend: SocketAddr) -> Option<Rc<ApiClient>> {
        self.client(backend)
            .filter(|client| client.protocol() == Some(Protocol::Http2))
    }

    pub(super) fn socket(&self, backend: SocketAddr) -> Option<SocketState> {
        sys::read_socket(&self.backends.get(&backend)?.client.socket()?)
    }

    pub(super) fn protocol(&self, backend: SocketAddr) -> Option<Protocol> {
        self.backends.get(&backend)?.client.protocol()
    }

    pub(super) fn certificate(&self, backend: SocketAddr) -> Option<ServingCertificate> {
        self.backends.get(&backend)?.client.serving_certificate()
    }

    pub(super) fn last_time(&self, backend: SocketAddr) -> Option<Duration> {
        self.backends.get(&backend)?.last_time.get()
    }

    pub(super) fn forget_time(&self, backend: SocketAddr) {
        if let Some(prober) = self.backends.get(&backend) {
            prober.last_time.take();
        }
    }

    pub(super) fn disconnect(&mut self, backend: SocketAddr) {
        if let Some(prober) = self.backends.get_mut(&backend) {
            prober.client.disconnect();
            for on_it in [Probe::Ping, Probe::Readyz, Probe::Read, Probe::Reread] {
                prober.in_flight.remove(&on_it);
            }
        }
    }

    pub(super) fn probe(
        &mut self,
        backend: SocketAddr,
        probe: Probe,
        credentials: Arc<Credentials>,
        timeout: Duration,
    ) {
        let Some(prober) = self.backends.get_mut(&backend) else {
            return;
        };
        self.metrics.count_probe_sent(probe);
        let question = Question {
            client: prober.client.clone(),
            credentials,
            timeout,
            metrics: self.metrics.clone(),
            last_time: prober.last_time.clone(),
        };
        let outbox = self.outbox.clone();
        let ask = async move {
            let outcome = question.ask(probe).await;
            outbox.send(Message::Event(Event::Probed(backend, probe, outcome)));
        };
        if probe.cancels_its_kind() {
            prober.in_flight.insert(probe, task::spawn(ask));
        } else {
            // It ends by itself, within its timeout.
            tokio::task::spawn_local(ask);
        }
    }

    /// The task ends by itself, within `timeout`.
    pub(super) fn syn_probe(&mut self, backend: SocketAddr, timeout: Duration) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.inherited.retain(|&to, socket| {
            to != backend || rustix::net::send(socket, &ENDLESS_RECORD, flags).is_ok()
        });
        let outbox = self.outbox.clone();
        tokio::task::spawn_local(async move {
            if let Ok(Some(outcome)) = tokio::time::timeout(timeout, send_syn(backend)).await {
                outbox.send(Message::Event(Event::SynProbed(backend, outcome)));
            }
        });
    }
}

/// What one probe needs.
struct Question {
    client: Rc<ApiClient>,
    credentials: Arc<Credentials>,
    timeout: Duration,
    metrics: Rc<Metrics>,
    last_time: Rc<Cell<Option<Duration>>>,
}

impl Question {
    async fn ask(&self, probe: Probe) -> Outcome {
        let Question {
            client,
            credentials,
            timeout,
            ..
        } = self;
        let passed = |result: Result<(), RequestError>| {
            result.map_or_else(Outcome::from, |()| Outcome::Ready)
        };
        let request =
            |via, request| Box::pin(client.service(credentials, via, *timeout).oneshot(request));
        // The requests are boxed, so that a PING's task is small.
        match probe {
            Probe::Readyz => Box::pin(self.readyz()).await,
            Probe::Ping => match client.ping(*timeout).await {
                Err(RequestError::Broken(_)) => Outcome::NotSent,
                result => passed(result),
            },
            Probe::Read | Probe::Reread => match request(Via::Kept, UNCACHED_READ).await {
                Err(RequestError::Broken(_)) => Outcome::NotSent,
                result => probes::judge(result),
            },
            // Any status shows that the connection works.
            Probe::Handshake => passed(request(Via::New, HANDSHAKE).await.map(drop)),
            Probe::Eof => passed(client.send_eof(*timeout).await),
            Probe::RoutineSyn => {
                match tokio::time::timeout(*timeout, send_syn(client.backend())).await {
                    Ok(Some(SynOutcome::Accepted { .. })) => Outcome::Ready,
                    Ok(Some(SynOutcome::Refused)) => Outcome::Refused,
                    Ok(Some(SynOutcome::NotSent)) => Outcome::NotSent,
                    Ok(None) | Err(_) => Outcome::Unanswered,
                }
            }
        }
    }

    async fn readyz(&self) -> Outcome {
        let sent = Instant::now();
        let measure = |result| {
            let outcome = probes::judge(result);
            let answered = !matches!(
                outcome,
                Outcome::Unanswered | Outcome::NotSent | Outcome::Refused
            );
            let took = answered.then(|| sent.elapsed());
            self.metrics.count_readyz(&outcome, took);
            self.last_time.set(took);
            Ok::<_, RequestError>(outcome)
        };
        let service = ServiceBuilder::new()
            .map_result(measure)
            .service(
                self.client
                    .service(&self.credentials, Via::KeptOrNew, self.timeout),
            );
        service.oneshot(READYZ).await.unwrap_or_else(Outcome::from)
    }
}

/// `None` if no route leads there, which counts as silence.
async fn send_syn(backend: SocketAddr) -> Option<SynOutcome> {
    let sent = Instant::now();
    match tcp::half_open(backend)
        .await
        .map_err(RequestError::of_connect)
    {
        Ok(stream) => {
            // The kernel times the SYN that was answered. By the clock, one that was lost first
            // would make a local network look a second long.
            let timed = sys::read_socket(&stream).map(|socket| socket.round_trip);
            let took = timed
                .filter(|time| !time.is_zero())
                .unwrap_or_else(|| sent.elapsed());
            Some(SynOutcome::Accepted { took })
        }
        Err(RequestError::Refused) => Some(SynOutcome::Refused),
        Err(RequestError::Local(_)) => Some(SynOutcome::NotSent),
        Err(_) => None,
    }
}
