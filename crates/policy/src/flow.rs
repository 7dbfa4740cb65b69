//! What is known and planned for one connection.

use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

use crate::time::{Time, jitter, ms, secs};
use crate::{Outstanding, Socket};

/// client-go re-lists if a watch ends within a second of its start.
const YOUNGEST_DRAINED: Duration = secs(2);
/// A drain this short cannot wait for a long silence.
const HURRIED: Duration = secs(5);
const SHORT_SILENCE: Duration = ms(100);
/// Longer than the gaps in a reply that is being streamed.
const LONG_SILENCE: Duration = secs(2);

#[derive(Debug)]
pub(crate) struct Flow {
    pub(crate) backend: SocketAddr,
    pub(crate) opened: Time,
    pub(crate) watch: Option<Watch>,
    pub(crate) drain: Option<Drain>,
}

impl Flow {
    pub(crate) fn wake(&self) -> Option<Time> {
        self.watch.map(|watch| watch.check).into_iter().chain(self.drain.map(|drain| drain.check)).min()
    }
}

/// Bytes were written, and have not yet been seen acknowledged.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watch {
    pub(crate) since: Time,
    pub(crate) check: Time,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Drain {
    pub(crate) check: Time,
    pub(crate) end: Time,
    silence: Duration,
}

impl Drain {
    /// Starts in the first half of `span`, and is forced near its end. A span of zero is a reset.
    pub(crate) fn over(span: Duration, opened: Time, now: Time, rng: &mut Rng) -> Drain {
        let end = now + jitter(rng, span, 0.85, 1.0);
        let start = (now + jitter(rng, span, 0.0, 0.5)).max(opened + YOUNGEST_DRAINED);
        Drain { check: start.min(end), end, silence: if span < HURRIED { SHORT_SILENCE } else { LONG_SILENCE } }
    }

    /// Starts anywhere in `span`. After that it settles for a short silence, but is never forced.
    pub(crate) fn elective(span: Duration, opened: Time, now: Time, rng: &mut Rng) -> Drain {
        let check = (now + jitter(rng, span, 0.0, 1.0)).max(opened + YOUNGEST_DRAINED).max(now + SHORT_SILENCE);
        Drain { check, end: now + span, silence: LONG_SILENCE }
    }

    /// How much longer the connection must stay silent to count as quiet.
    pub(crate) fn until_quiet(&self, socket: Socket, now: Time) -> Duration {
        let silence = if now < self.end { self.silence } else { SHORT_SILENCE };
        if socket.backlog || socket.outstanding != Outstanding::Nothing {
            silence
        } else if socket.since_sent < socket.since_received {
            // The client spoke last: a request, or just HTTP/2 flow control, which gets no reply.
            (silence * 3).saturating_sub(socket.since_sent).min(silence)
        } else {
            silence.saturating_sub(socket.since_received)
        }
    }
}
