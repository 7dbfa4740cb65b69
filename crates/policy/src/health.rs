//! What the probes of one backend add up to.

use std::net::SocketAddr;
use std::time::Duration;

use crate::time::{Time, ms, secs};
use crate::{Gauges, KEEPALIVE, Outcome, Outstanding, Socket, Verdict};

/// An apiserver without etcd takes 4 s to say so.
const PROBE_TIMEOUT: Duration = secs(6);
const LATE: Duration = secs(1);
/// A failure that took this long waited for a check to time out, so it is no hiccup.
const SLOW_FAILURE: Duration = secs(2);
/// An etcd stall reaches the apiservers seconds apart, and leaves them so.
const CLEAN_RECORD: Duration = secs(15);
const PROBATION: Duration = secs(10);
const MOST_DOUBLINGS: u32 = 3;
const FLAPS_FORGOTTEN: Duration = secs(300);
const RECHECK: Duration = ms(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Unprobed,
    Ready,
    Denied(u16),
    Slow,
    Frozen,
    Unreachable,
    NotReady(String),
    ShuttingDown,
    Refusing,
    Foreign(String),
}

impl State {
    pub(crate) fn is_good(&self) -> bool {
        matches!(self, State::Ready | State::Denied(_))
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match self {
            State::Ready => Verdict::Ready,
            State::Unprobed | State::Denied(_) => Verdict::Unknown,
            State::Slow => Verdict::Slow,
            State::Frozen => Verdict::Frozen,
            State::Unreachable => Verdict::Unreachable,
            State::NotReady(_) => Verdict::NotReady,
            State::ShuttingDown | State::Refusing => Verdict::ShuttingDown,
            State::Foreign(_) => Verdict::Foreign,
        }
    }

    pub(crate) fn evidence(&self) -> String {
        match self {
            State::Unprobed => "waiting for a probe".into(),
            State::Ready => "/readyz passes".into(),
            State::Denied(status) => format!("/readyz answers {status}"),
            State::Slow => "a probe is over 1 s late".into(),
            State::Frozen => "TCP is up, no byte comes".into(),
            State::Unreachable => "no ACK, no answer to SYNs".into(),
            State::ShuttingDown => "[-]shutdown".into(),
            State::Refusing => "connections are refused".into(),
            State::NotReady(why) | State::Foreign(why) => why.clone(),
        }
    }
}

#[derive(Debug)]
struct Probe {
    sent: Time,
    /// When to look at its socket. `None` once it is written off, and the next probe may replace it.
    check: Option<Time>,
}

#[derive(Debug)]
pub(crate) struct Health {
    pub(crate) state: State,
    probe: Option<Probe>,
    pub(crate) last_sent: Option<Time>,
    /// Whether evidence is needed now, whatever the schedule.
    pub(crate) urgent: bool,
    /// When the first late or failed probe of the present trouble was sent.
    pub(crate) trouble_since: Option<Time>,
    /// The last moment at which a probe was seen late or failed.
    pub(crate) last_trouble: Option<Time>,
    /// When the oldest probe that still has no answer was sent.
    silent_since: Option<Time>,
    /// When the last probe that passed on time was sent.
    passed: Option<Time>,
    /// Until when a backend that came back must stay good.
    pub(crate) probation: Option<Time>,
    flaps: u32,
    /// Probes in a row that timed out or passed late.
    overdue: u32,
    pub(crate) ever_good: bool,
}

impl Health {
    pub(crate) fn new() -> Health {
        Health {
            state: State::Unprobed,
            probe: None,
            last_sent: None,
            urgent: true,
            trouble_since: None,
            last_trouble: None,
            silent_since: None,
            passed: None,
            probation: None,
            flaps: 0,
            overdue: 0,
            ever_good: false,
        }
    }

    /// When the probe in flight next needs a look. No other is sent until this is `None`.
    pub(crate) fn next_check(&self) -> Option<Time> {
        self.probe.as_ref()?.check
    }

    pub(crate) fn start_probe(&mut self, now: Time, first_check: Duration) {
        self.probe = Some(Probe { sent: now, check: Some(now + first_check) });
        self.last_sent = Some(now);
        self.silent_since.get_or_insert(now);
        self.urgent = false;
    }

    pub(crate) fn probed(&mut self, outcome: Outcome, now: Time) {
        let Some(Probe { sent, .. }) = self.probe.take() else { return };
        if outcome != Outcome::Unanswered {
            self.silent_since = None;
        }
        let overdue = match outcome {
            Outcome::Ready | Outcome::Denied(_) => now - sent > LATE,
            _ => outcome == Outcome::Unanswered,
        };
        self.overdue = if overdue { self.overdue.saturating_add(1) } else { 0 };
        let state = match outcome {
            Outcome::NotSent => return,
            Outcome::Ready if !overdue => return self.pass(State::Ready, sent, now),
            Outcome::Denied(status) if !overdue => return self.pass(State::Denied(status), sent, now),
            Outcome::Ready | Outcome::Denied(_) => State::Slow,
            Outcome::Unanswered => self.state.clone(),
            Outcome::Failed(_) if self.is_untroubled() && now - sent < SLOW_FAILURE => self.state.clone(),
            Outcome::Failed(why) => State::NotReady(why),
            Outcome::ShuttingDown => State::ShuttingDown,
            Outcome::Refused => State::Refusing,
            Outcome::Foreign(why) => State::Foreign(why),
        };
        self.trouble(state, sent, now);
    }

    /// Grows while probes are overdue. Each timeout costs the backend a new TLS handshake, and a fleet's worth of those
    /// every 6 s would keep an overloaded apiserver overloaded.
    pub(crate) fn timeout(&self) -> Duration {
        PROBE_TIMEOUT * (1 << self.overdue.min(MOST_DOUBLINGS))
    }

    /// Until when a backend that is slow time after time is left in peace.
    pub(crate) fn rests_until(&self) -> Option<Time> {
        let rest = LATE * self.overdue.saturating_sub(1).min(5);
        self.last_trouble.filter(|_| self.state == State::Slow).map(|answered| answered + rest)
    }

    pub(crate) fn is_untroubled(&self) -> bool {
        self.state.is_good() && self.trouble_since.is_none()
    }

    fn pass(&mut self, state: State, sent: Time, now: Time) {
        if !self.state.is_good() && self.trouble_since.is_some() {
            self.probation = Some(now + PROBATION * (1 << self.flaps.min(MOST_DOUBLINGS)));
            self.flaps = self.flaps.saturating_add(1);
        }
        self.probation = self.probation.filter(|&end| sent < end);
        if self.last_trouble.is_some_and(|last| now - last > FLAPS_FORGOTTEN) {
            self.flaps = 0;
        }
        (self.state, self.passed, self.trouble_since, self.ever_good) = (state, Some(sent), None, true);
    }

    pub(crate) fn trouble(&mut self, state: State, since: Time, now: Time) {
        self.state = state;
        self.trouble_since.get_or_insert(since);
        self.last_trouble = Some(now);
    }

    /// A new connection was refused. The kept probe connection may well go on answering, so only a fresh one can
    /// undo this.
    pub(crate) fn refused(&mut self, now: Time) {
        if self.state != State::Refusing {
            (self.silent_since, self.urgent) = (None, true);
            self.probe.iter_mut().for_each(|probe| probe.check = None);
            self.trouble(State::Refusing, now, now);
        }
    }

    /// The backend's kernel has answered something.
    pub(crate) fn heard(&mut self) {
        if self.state == State::Unreachable {
            (self.state, self.silent_since) = (State::Unprobed, None);
            self.urgent = self.next_check().is_none();
        }
    }

    /// Looks at a probe that has not returned. Gives the start of the silence if the backend's kernel is in doubt.
    pub(crate) fn check(
        &mut self,
        backend: SocketAddr,
        frozen_after: Duration,
        now: Time,
        gauges: &impl Gauges,
    ) -> Option<Time> {
        let sent = self.probe.as_ref().filter(|probe| probe.check.is_some_and(|at| now >= at))?.sent;
        let socket = gauges.probe(backend).filter(|socket| socket.outstanding == Outstanding::Nothing);
        if socket.is_some_and(|socket| socket.since_ack <= RECHECK) {
            self.heard();
        }
        let late = now - sent >= LATE;
        let turns_slow = late && (self.state.is_good() || self.state == State::Unprobed);
        if late {
            self.trouble(if turns_slow { State::Slow } else { self.state.clone() }, sent, now);
        }
        let check = match socket {
            _ if !late => Some(sent + LATE),
            Some(socket) => Some(self.judge_silence(sent, socket, gauges.since_byte(backend), frozen_after, now)),
            None => {
                // The probe never arrived, perhaps because its own connection is the dead flow.
                (self.silent_since, self.urgent) = (None, self.state != State::Unreachable);
                None
            }
        };
        self.probe = Some(Probe { sent, check });
        // A probe that waits long is kept company by TCP keepalives, and those too may go unanswered.
        let kernel_silent =
            socket.is_none_or(|socket| socket.since_ack > KEEPALIVE.idle + KEEPALIVE.interval + RECHECK);
        (kernel_silent || turns_slow).then_some(sent)
    }

    /// Decides between slow and frozen, and gives the time to look again.
    fn judge_silence(&mut self, sent: Time, probe: Socket, byte: Option<Duration>, after: Duration, now: Time) -> Time {
        let asked = *self.silent_since.get_or_insert(sent);
        let silent_since = byte.map_or(asked, |ago| asked.max(now.before(ago)));
        // One that says it is not ready is known to take seconds over saying so.
        let after = if matches!(self.state, State::NotReady(_)) { after.max(PROBE_TIMEOUT - LATE) } else { after };
        // The probe's own TLS handshake delays the verdict but does not lift it: HTTP may be what hangs.
        let frozen_at = silent_since.max(now.before(probe.since_received)) + after;
        match self.state {
            State::Frozen if now - silent_since < after => self.state = State::Slow,
            State::Frozen | State::Unreachable => {}
            _ if now >= frozen_at => self.state = State::Frozen,
            _ => return frozen_at.min(now + RECHECK),
        }
        now + RECHECK
    }

    /// Whether it has a clean record and has passed a probe that was sent at `mark` or later.
    pub(crate) fn vouches(&self, mark: Time, now: Time) -> bool {
        self.is_untroubled()
            && self.passed.is_some_and(|sent| sent >= mark)
            && self.last_trouble.is_none_or(|last| now - last >= CLEAN_RECORD)
    }
}
