//! How often the trouble of clients may bring a probe of one backend forward.
//!
//! A client's trouble is only a hint, since the client may be the broken one. Without a limit, one
//! such client, or a fleet under overload, would turn the probes into load.

use std::time::Duration;

use crate::time::{Time, ms, secs};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hint {
    /// A client waits for a reply. It writes nothing, so only a probe can find its master gone.
    ReplyLate,
    /// It is still waiting.
    ReplyOverdue,
    /// A client has had a reply, which may have been a 429.
    Replied,
    HelloUnanswered,
    /// A client has failed at some step from its SYN to the end of its handshake.
    ConnectFailed,
}

impl Hint {
    const COUNT: usize = Hint::ConnectFailed as usize + 1;

    /// How many may be acted on at once, and how long each takes to be earned back.
    fn limit(self) -> (u32, Duration) {
        match self {
            // Some frames get no reply, such as the one that cancels a request.
            Hint::ReplyLate => (1, secs(5)),
            Hint::ReplyOverdue => (4, secs(5)),
            // 5,000 nodes then cost etcd 170 reads a second.
            Hint::Replied => (1, secs(30)),
            Hint::HelloUnanswered => (1, ms(250)),
            // A handshake costs an apiserver 9 ms.
            Hint::ConnectFailed => (1, secs(1)),
        }
    }
}

/// For each hint, when all that has been spent will have been earned back.
#[derive(Debug, Default)]
pub(crate) struct Budget([Time; Hint::COUNT]);

impl Budget {
    pub(crate) fn available_at(&self, hint: Hint) -> Time {
        let (at_once, each) = hint.limit();
        self.0[hint as usize].before(each * (at_once - 1))
    }

    /// Says whether there was anything to spend.
    pub(crate) fn spend(&mut self, hint: Hint, now: Time) -> bool {
        if now < self.available_at(hint) {
            return false;
        }
        let (_, each) = hint.limit();
        let earned_back = &mut self.0[hint as usize];
        *earned_back = now.max(*earned_back) + each;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overdue_replies_call_for_four_reads_at_once_and_then_one_in_5_s() {
        let mut budget = Budget::default();
        let tenths = (0..600).map(|tenth| Time(secs(100) + ms(tenth * 100)));
        let granted = tenths.filter(|&now| budget.spend(Hint::ReplyOverdue, now));
        assert_eq!(granted.count(), 4 + 11);
    }
}
