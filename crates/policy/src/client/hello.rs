//! What can be told from the clear-text start of a client's TLS handshake.

const RECORD_HEADER: usize = 5;
const LARGEST_RECORD: usize = 1 << 14;
const HANDSHAKE_RECORD: u8 = 0x16;
const MAJOR_VERSION: u8 = 3;
const CLIENT_HELLO: u8 = 1;
const ALERT_RECORD: u8 = 0x15;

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
    /// A fatal `internal_error` alert. client-go tries a GET ten more times after a reset, and not
    /// after this.
    pub const REFUSAL: [u8; 7] = [ALERT_RECORD, MAJOR_VERSION, 3, 0, 2, 2, 80];

    pub fn of(bytes: &[u8]) -> Hello {
        match *bytes {
            [] | [HANDSHAKE_RECORD] => Hello::Partial,
            [HANDSHAKE_RECORD, MAJOR_VERSION, ..] if bytes.len() <= RECORD_HEADER => Hello::Partial,
            [
                HANDSHAKE_RECORD,
                MAJOR_VERSION,
                _,
                high,
                low,
                CLIENT_HELLO,
                ..,
            ] => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                let received = bytes.len() - RECORD_HEADER;
                if length > LARGEST_RECORD || received > length {
                    Hello::Other
                } else if received == length {
                    Hello::Whole
                } else {
                    Hello::Partial
                }
            }
            _ => Hello::Other,
        }
    }

    /// Whether a backend whose first byte is `first` has answered with its side of the handshake.
    pub fn is_answered_by(self, first: u8) -> bool {
        self == Hello::Whole && first == HANDSHAKE_RECORD
    }

    /// Whether a backend whose first byte is `first` has answered with an alert.
    pub fn is_refused_by(self, first: u8) -> bool {
        self == Hello::Whole && first == ALERT_RECORD
    }
}
