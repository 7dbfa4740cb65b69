//! What can be told from the clear-text start of a client's TLS handshake.

use std::time::Duration;

use crate::time::{Time, secs};

const HEADER: usize = 5;
const LARGEST_RECORD: usize = 1 << 14;

/// What a client's first bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hello {
    /// The start of a ClientHello.
    Partial,
    /// One ClientHello and nothing more: the only thing that is ever replayed.
    Whole,
    Other,
}

impl Hello {
    pub fn of(bytes: &[u8]) -> Hello {
        match *bytes {
            [] | [0x16] | [0x16, 3] | [0x16, 3, _] | [0x16, 3, _, _] | [0x16, 3, _, _, _] => Hello::Partial,
            [0x16, 3, _, high, low, 1, ..] => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                match bytes.len() - HEADER {
                    have if length > LARGEST_RECORD || have > length => Hello::Other,
                    have if have == length => Hello::Whole,
                    _ => Hello::Partial,
                }
            }
            _ => Hello::Other,
        }
    }
}

/// A client that rejects the certificate sends at most a ChangeCipherSpec and an alert; a Finished is longer.
const LONGEST_REJECTION: u64 = 40;
const BURST: u32 = 5;
/// Longer than client-go's longest back-off, so that a client that keeps failing stays one burst.
const CALM: Duration = secs(65);

/// Notices when clients keep hanging up on seeing the apiserver's certificate.
#[derive(Debug, Default)]
pub struct Handshakes {
    abandoned: u32,
    last: Time,
}

impl Handshakes {
    /// A client whose ClientHello was answered closed, having sent `sent_after` bytes more. True once for each burst.
    pub fn client_closed(&mut self, sent_after: u64, now: Time) -> bool {
        if sent_after > LONGEST_REJECTION {
            return false;
        }
        self.abandoned = if now - self.last < CALM { self.abandoned.saturating_add(1) } else { 1 };
        self.last = now;
        self.abandoned == BURST
    }

    pub fn in_burst(&self, now: Time) -> bool {
        self.abandoned >= BURST && now - self.last < CALM
    }
}
