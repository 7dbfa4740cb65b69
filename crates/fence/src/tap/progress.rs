//! Tells whether a master is serving a flow.
//!
//! One that the node's packets no longer reach still sends a burst, and then repeats it. So bytes
//! count only if they are new, and answer the client or go on for longer than a burst.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::segment::Segment;

const MOST_FLOWS: usize = 1024;
/// The answer to an HTTP/2 PING fits in this, and shows no request served.
const SMALL: u32 = 64;
/// Longer than TCP goes on with no acknowledgement.
const BURST: Duration = Duration::from_millis(500);
/// After a pause this long, bytes may be the start of such a burst.
const PAUSE: Duration = Duration::from_secs(3);

/// The interface is the one that the client's segments leave by. No pod can send on that.
#[derive(PartialEq, Eq, Hash)]
struct Flow {
    interface: i32,
    client: SocketAddr,
    server: SocketAddr,
}

struct Position {
    /// The sequence numbers up to which each side's bytes are old.
    client: u32,
    server: u32,
    /// When new bytes first came after the last pause, and when they last came.
    run: Option<(Instant, Instant)>,
}

#[derive(Default)]
pub(super) struct Progress(HashMap<Flow, Position>);

impl Progress {
    pub(super) fn leaves(&mut self, segment: &Segment, interface: i32) {
        let Some(acknowledgement) = segment.acknowledgement else {
            return;
        };
        if self.0.len() >= MOST_FLOWS {
            self.0.clear();
        }
        let flow = Flow {
            interface,
            client: segment.source,
            server: segment.destination,
        };
        self.0.entry(flow).or_insert(Position {
            // A keepalive is one byte behind.
            client: segment.sequence.wrapping_add(1),
            server: acknowledgement,
            run: None,
        });
    }

    /// Whether this segment from a master serves a client.
    pub(super) fn arrives(&mut self, segment: &Segment, interface: i32, now: Instant) -> bool {
        let flow = Flow {
            interface,
            client: segment.destination,
            server: segment.source,
        };
        let (Some(position), Some(heard)) = (self.0.get_mut(&flow), segment.acknowledgement) else {
            return false;
        };
        let end = segment.end();
        if segment.payload_length <= SMALL || !is_after(end, position.server) {
            return false;
        }
        let answers = is_after(heard, position.client);
        let run = position.run.filter(|&(_, last)| now - last < PAUSE);
        let began = run.map_or(now, |(first, _)| first);
        *position = Position {
            client: heard,
            server: end,
            run: Some((began, now)),
        };
        answers || now - began >= BURST
    }
}

fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}
