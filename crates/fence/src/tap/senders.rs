//! Tells which client has sent a segment that is on its way out.
//!
//! The tap sees a segment on the pod's link, and again after any NAT. NAT leaves the sequence and
//! acknowledgement numbers alone, so that pair joins the two.
//!
//! Asking the network plugin is no way, since each keeps its NAT in maps of its own.

use std::collections::HashMap;

use crate::client::ClientEnd;
use crate::segment::Segment;

/// A segment is seen again within milliseconds, so at least this many are remembered.
const GENERATION: usize = 1024;

type Numbers = (u32, Option<u32>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sender {
    Client(ClientEnd),
    /// A probe or the relay, of any kube-lifeline on the node.
    Own,
    /// A client that has had its reset. A segment can leave by a bond, and then by its member.
    Answered,
}

#[derive(Default)]
pub(super) struct Senders {
    newer: HashMap<Numbers, Sender>,
    older: HashMap<Numbers, Sender>,
}

impl Senders {
    pub(super) fn of(&self, segment: &Segment) -> Option<Sender> {
        let numbers = numbers(segment);
        let found = self.newer.get(&numbers).or(self.older.get(&numbers));
        found.copied()
    }

    /// Only the first sight shows a segment as its sender wrote it. After an answer, the next is a
    /// repeat, since the reset was lost.
    pub(super) fn note(&mut self, segment: &Segment, sender: Sender) {
        if self
            .of(segment)
            .is_none_or(|known| known == Sender::Answered)
        {
            self.set(segment, sender);
        }
    }

    pub(super) fn answered(&mut self, segment: &Segment) {
        self.set(segment, Sender::Answered);
    }

    fn set(&mut self, segment: &Segment, sender: Sender) {
        if self.newer.len() >= GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(numbers(segment), sender);
    }
}

fn numbers(segment: &Segment) -> Numbers {
    (segment.sequence, segment.acknowledgement)
}
