//! Carries out what the policy has decided.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use lifeline_policy::{Action, Cause, Cut, Event, Knock, Note, Outcome, Verdict};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tower::{ServiceBuilder, ServiceExt};

use super::journal::Cuts;
use super::{Backend, Control, Message};
use crate::api::{Client, Failure, judge};
use crate::{Task, sys};

/// Closing thousands of connections takes a while, and the first clients to come back must not wait for it all.
const ACTIONS_IN_A_TURN: usize = 32;

impl Control {
    pub(super) async fn perform(&mut self, actions: Vec<Action>) {
        let mut cuts = Cuts::new(self.options.observe_only);
        for (action, count) in actions.into_iter().zip(1usize..) {
            if count.is_multiple_of(ACTIONS_IN_A_TURN) {
                tokio::task::yield_now().await;
            }
            match action {
                Action::Lookup { source, via } => self.look_up(source, via),
                Action::Probe { backend, fresh, timeout } => self.probe(backend, fresh, timeout),
                Action::Knock { backend, timeout } => self.knock(backend, timeout),
                Action::AwaitWrite(id) => {
                    _ = self.shared.flows.borrow().get(&id).inspect(|flow| flow.awaiting_write.set(true))
                }
                Action::Cut(cut) => self.cut(cut, &mut cuts),
                Action::Patience { backend, patient } => {
                    self.shared.link(backend).patient.set(patient);
                    let flows = self.shared.flows.borrow();
                    flows
                        .values()
                        .filter(|flow| flow.address == backend)
                        .for_each(|flow| flow.set_keepalive(&self.shared));
                }
                Action::Publish(routes) => self.shared.routes.store(routes.into()),
                Action::Save(addresses) => self.save(addresses),
                Action::Note(note) => self.note(&note),
            }
        }
        self.journal.cuts(cuts);
    }

    fn note(&mut self, note: &Note) {
        self.journal.note(note);
        match *note {
            Note::Added { backend, .. } => {
                let client = Client::new(backend).into();
                self.backends.insert(
                    backend,
                    Backend { client, probe: None, probe_time: None, verdict_since: SystemTime::now() },
                );
                self.shared.links.borrow_mut().insert(backend, Rc::default());
            }
            Note::Removed { backend } => {
                self.backends.remove(&backend);
                self.shared.links.borrow_mut().remove(&backend);
            }
            Note::Verdict { backend, verdict, .. } => {
                self.backends.entry(backend).and_modify(|backend| {
                    backend.verdict_since = SystemTime::now();
                    backend.probe_time.take_if(|_| matches!(verdict, Verdict::Unreachable | Verdict::Frozen));
                });
                if matches!(verdict, Verdict::Ready | Verdict::Unknown) {
                    self.watch_spared(Some(backend));
                }
            }
            Note::TooManyBackends => {}
        }
    }

    fn cut(&self, cut: Cut, cuts: &mut Cuts) {
        let Some(flow) = self.shared.flows.borrow().get(&cut.connection).cloned() else { return };
        cuts.add(cut, &flow);
        if self.options.observe_only {
            flow.spared.set(true);
            self.shared.meters.count_spared(cut.cause);
        } else {
            flow.cut(cut.cause);
        }
        if !matches!(cut.cause, Cause::Preferred | Cause::Rebalance) {
            self.shared.meters.time_to_cut.observe(cut.after.as_secs_f64());
        }
    }

    /// Hands the policy back the connections that it believes it has cut, on one backend or on all.
    pub(super) fn watch_spared(&self, backend: Option<SocketAddr>) {
        let flows = self.shared.flows.borrow();
        let chosen = flows.values().filter(|flow| backend.is_none_or(|it| it == flow.address) && flow.spared.take());
        chosen.for_each(|flow| self.shared.tell(Event::Opened(flow.id, flow.address)));
    }

    fn probe(&mut self, address: SocketAddr, fresh: bool, timeout: Duration) {
        let Some(backend) = self.backends.get_mut(&address) else { return };
        if fresh {
            backend.client.disconnect();
        }
        let (client, shared, credentials) = (backend.client.clone(), self.shared.clone(), self.sources.credentials());
        backend.probe = Some(Task::spawn(async move {
            let sent = Instant::now();
            let outcome = judge(client.get(&credentials, "/readyz", timeout).await);
            shared.send(Message::Probed(address, outcome, sent.elapsed()));
        }));
    }

    pub(super) fn probed(&mut self, address: SocketAddr, outcome: Outcome, took: Duration) {
        let result = match outcome {
            Outcome::Ready => "passed",
            Outcome::Denied(_) => "denied",
            _ => "failed",
        };
        self.shared.meters.probes.with_label_values(&[result]).inc();
        let answered = !matches!(outcome, Outcome::Unanswered | Outcome::NotSent | Outcome::Refused);
        if answered {
            self.shared.meters.probe_time.observe(took.as_secs_f64());
        }
        self.backends.entry(address).and_modify(|backend| backend.probe_time = answered.then_some(took));
        self.handle(Event::Probed(address, outcome));
    }

    /// The task ends by itself, within `timeout`.
    fn knock(&self, backend: SocketAddr, timeout: Duration) {
        let shared = self.shared.clone();
        tokio::task::spawn_local(async move {
            let sent = Instant::now();
            let connect = ServiceBuilder::new().timeout(timeout).service_fn(TcpStream::connect);
            let knock = match connect.oneshot(backend).await {
                Ok(stream) => {
                    sys::reset_on_close(&stream);
                    Knock::Accepted { took: sent.elapsed() }
                }
                Err(error) => match error.downcast_ref().map(Failure::of_connect) {
                    Some(Failure::Refused) => Knock::Refused,
                    Some(Failure::Local(_)) => Knock::NotSent,
                    _ => return,
                },
            };
            shared.tell(Event::Knocked(backend, knock));
        });
    }
}
