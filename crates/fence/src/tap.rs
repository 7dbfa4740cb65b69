//! Resets the flows that pass netfilter by or are being drained, and sees which flows a suspect serves.
//!
//! It is one filtered packet socket on all of the host's links, open only while there is a suspect.

mod budget;
mod drains;
mod filter;
mod progress;
mod reader;
mod senders;
mod watch;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::reader::OpenTap;
use self::watch::Subjects;
use crate::client::ClientEnd;
use crate::forger::Forger;
use crate::link::LinkSocket;
use crate::message::{HelperReport, LEASE, Signature, Targets};
use crate::survey::Hidden;

/// Each takes two instructions of the filter.
const MOST_SUSPECTS: usize = 64;
/// How many segments are read in one turn at the lock, and how many at most can be waiting.
const TURN: usize = 64;
const WHOLE_QUEUE: usize = 4096;
/// Its thread sees within this time that the tap has closed or its lease has ended.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Tap {
    /// `None` while it is closed.
    reader: Arc<Mutex<Option<OpenTap>>>,
    forger: Arc<Forger>,
    own: Signature,
}

impl Tap {
    pub(crate) fn new(forger: Arc<Forger>, own: Signature) -> Tap {
        Tap {
            reader: Arc::default(),
            forger,
            own,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<OpenTap>> {
        self.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens it, renews its lease, or closes it.
    pub(crate) fn follow(&self, targets: &Targets, hidden: &Arc<[Hidden]>) -> io::Result<()> {
        let mut slot = self.lock();
        if targets.suspects.is_empty() {
            *slot = None;
            return Ok(());
        }
        let reader = match &mut *slot {
            Some(reader) => reader,
            none => none.insert(self.open()?),
        };
        let mut suspects = targets.suspects.clone();
        suspects.sort_by_key(|suspect| !targets.dead.contains(suspect));
        suspects.truncate(MOST_SUSPECTS);
        let subjects = Subjects {
            service: targets.service,
            suspects,
            rejected: targets.rejected.clone(),
            dead: targets.dead.clone(),
        };
        reader.follow(subjects, &targets.draining, hidden, Instant::now() + LEASE)
    }

    fn open(&self) -> io::Result<OpenTap> {
        let socket = Arc::new(LinkSocket::listen(&filter::program(&[], &[], &[]))?);
        let (tap, for_thread) = (self.clone(), socket.clone());
        std::thread::Builder::new().spawn(move || tap.keep_reading(&for_thread))?;
        Ok(OpenTap::new(socket, self.forger.clone(), self.own))
    }

    fn keep_reading(&self, socket: &Arc<LinkSocket>) {
        let mut sleep = LONGEST_SLEEP;
        loop {
            let mut readable = [PollFd::new(socket, PollFlags::IN)];
            _ = poll(&mut readable, Timespec::try_from(sleep).ok().as_ref());
            let mut slot = self.lock();
            let Some(reader) = slot.as_mut().filter(|reader| reader.reads(socket)) else {
                return;
            };
            if !reader.has_lease() {
                *slot = None;
                return;
            }
            let has_read_all = reader.read(TURN);
            reader.drain(has_read_all);
            let until = |look: Instant| look.saturating_duration_since(Instant::now());
            sleep = (reader.next_look().map_or(LONGEST_SLEEP, until)).min(LONGEST_SLEEP);
            let rest = reader.rest();
            drop(slot);
            if rest > Duration::ZERO {
                std::thread::sleep(rest);
            }
        }
    }

    /// Each answer is read before the next nudge, whatever is left of the budget.
    pub(crate) fn nudge(&self, clients: impl Iterator<Item = ClientEnd>) {
        let mut waiting = WHOLE_QUEUE;
        for client in clients {
            match &mut *self.lock() {
                Some(reader) => {
                    reader.read(std::mem::take(&mut waiting));
                    reader.nudge(client);
                    reader.read(TURN);
                }
                // Netfilter may still see the answer.
                None => self.forger.nudge(&client),
            }
        }
    }

    /// Adds what has happened since the last call.
    pub(crate) fn report(&self, report: &mut HelperReport) {
        if let Some(reader) = &mut *self.lock() {
            reader.report(report);
        }
    }
}
