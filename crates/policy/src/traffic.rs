//! What the sizes and times of a connection's bytes tell of its requests, which TLS hides.

use std::time::Duration;

use crate::time::{Time, ms};

/// An empty HTTP/2 frame under each of TLS's ciphers. A watch that has run its time ends with one.
const END_OF_STREAM: [u32; 3] = [30, 31, 38];
/// One or two WINDOW_UPDATE frames under each of those ciphers.
const FLOW_CONTROL: [u16; 6] = [34, 35, 42, 47, 48, 55];
/// This many replies show a client that will ask again.
const STEADY_AFTER: u8 = 3;
/// HTTP/2's flow control and its PINGs fit in this, and no write does.
const SMALL: u16 = 64;
/// Flow control follows the reply that calls for it as closely as this.
const PROMPTLY: Duration = ms(20);

/// A client's requests and their replies, as far as sizes show them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exchanges {
    /// The bytes that it has sent since its last reply.
    unanswered: u16,
    /// How many of its requests have had a reply, of those that are not small. Both counts wrap around.
    answered: u8,
    streams_ended: u8,
}

impl Exchanges {
    pub fn after_sending(self, bytes: u32) -> Exchanges {
        let bytes = bytes.try_into().unwrap_or(u16::MAX);
        Exchanges {
            unanswered: self.unanswered.saturating_add(bytes),
            ..self
        }
    }

    /// Whether all that it has sent since its last reply is HTTP/2's flow control, which gets none.
    pub(crate) fn has_sent_only_flow_control(self) -> bool {
        FLOW_CONTROL.contains(&self.unanswered)
    }

    pub fn after_receiving(mut self, bytes: u32) -> Exchanges {
        let is_asked = self.unanswered > SMALL;
        // A server's flow control answers no request.
        if !is_asked || bytes > SMALL.into() {
            self.unanswered = 0;
            self.answered = self.answered.wrapping_add(is_asked.into());
        }
        if END_OF_STREAM.contains(&bytes) {
            self.streams_ended = self.streams_ended.wrapping_add(1);
        }
        self
    }
}

/// What has lately crossed a connection, from the client's side.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// Whether bytes may be on their way, in either direction.
    pub is_moving: bool,
    pub exchanges: Exchanges,
    pub since_sent: Duration,
    pub since_received: Duration,
}

impl Traffic {
    pub(crate) fn silence(&self) -> Duration {
        self.since_sent.min(self.since_received)
    }

    /// A repeated GET is as small as flow control, but does not come on the heels of a reply.
    pub(crate) fn awaits_reply(&self) -> bool {
        match self.exchanges.unanswered {
            0 => false,
            1..=SMALL => self.since_received > self.since_sent + PROMPTLY,
            _ => true,
        }
    }
}

/// What a drain's looks have shown. An event has the time of the look that found it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sightings {
    /// `None` until the first look.
    last: Option<Exchanges>,
    replies: u8,
    latest_reply: Time,
    latest_end_of_stream: Time,
}

impl Sightings {
    pub(crate) fn note(&mut self, seen: Exchanges, now: Time) {
        let last = self.last.replace(seen).unwrap_or(seen);
        let replies = seen.answered.wrapping_sub(last.answered);
        if replies > 0 {
            (self.replies, self.latest_reply) = (self.replies.saturating_add(replies), now);
        }
        if seen.streams_ended != last.streams_ended {
            self.latest_end_of_stream = now;
        }
    }

    /// Tells a client that keeps asking from one that is being streamed a long reply.
    pub(crate) fn has_asked_again_within(&self, span: Duration, now: Time) -> bool {
        self.replies >= STEADY_AFTER && now - self.latest_reply < span
    }

    /// A client opens a watch anew as soon as it has ended.
    pub(crate) fn has_renewed_a_watch_within(&self, span: Duration, now: Time) -> bool {
        now - self.latest_end_of_stream < span
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::secs;

    #[test]
    fn flow_control_after_a_reply_and_an_answered_ping_are_no_requests() {
        let small = Exchanges::default().after_sending(39);
        let awaits = |exchanges, since_received| {
            let traffic = Traffic {
                is_moving: false,
                exchanges,
                since_sent: ms(40),
                since_received,
            };
            traffic.awaits_reply()
        };
        assert!(!awaits(small, ms(41)));
        assert!(awaits(small, secs(30)));
        assert!(!awaits(small.after_receiving(39), ms(39)));
    }
}
