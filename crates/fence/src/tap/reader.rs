//! An open tap: it reads segments within its budget, and acts on what they show.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::{ReadBudget, Talker};
use super::filter;
use super::watch::{FlowState, Sight, Subjects, Watch};
use crate::client::ClientEnd;
use crate::forger::Forger;
use crate::link::LinkSocket;
use crate::message::{Freed, HelperReport, Signature};
use crate::segment::{LONGEST_HEADERS, Segment};
use crate::survey::Hidden;

/// In one report.
const MOST_FREED: usize = 1024;

pub(super) struct OpenTap {
    socket: Arc<LinkSocket>,
    forger: Arc<Forger>,
    watch: Watch,
    hidden: Arc<[Hidden]>,
    budget: ReadBudget,
    lease_ends: Instant,
    /// These three are since the last report.
    resets: u64,
    freed: BTreeSet<Freed>,
    served: BTreeMap<SocketAddr, Instant>,
}

impl OpenTap {
    pub(super) fn new(socket: Arc<LinkSocket>, forger: Arc<Forger>, own: Signature) -> OpenTap {
        let now = Instant::now();
        OpenTap {
            socket,
            forger,
            watch: Watch::new(own.ttl),
            hidden: Arc::default(),
            budget: ReadBudget::new(now),
            lease_ends: now,
            resets: 0,
            freed: BTreeSet::new(),
            served: BTreeMap::new(),
        }
    }

    pub(super) fn reads(&self, socket: &Arc<LinkSocket>) -> bool {
        Arc::ptr_eq(&self.socket, socket)
    }

    pub(super) fn has_lease(&self) -> bool {
        Instant::now() < self.lease_ends
    }

    pub(super) fn follow(
        &mut self,
        subjects: Subjects,
        draining: &BTreeMap<SocketAddr, Duration>,
        hidden: &Arc<[Hidden]>,
        lease_ends: Instant,
    ) -> io::Result<()> {
        self.lease_ends = lease_ends;
        self.watch.drains.follow(draining, Instant::now());
        if !Arc::ptr_eq(&self.hidden, hidden) {
            self.hidden = hidden.clone();
            self.watch.know(hidden.iter().map(|each| each.client));
        }
        if self.watch.subjects != subjects {
            self.watch.subjects = subjects;
            self.update_filter()?;
        }
        Ok(())
    }

    fn update_filter(&self) -> io::Result<()> {
        let Subjects {
            service, suspects, ..
        } = &self.watch.subjects;
        let to: Vec<_> = service.iter().chain(suspects).copied().collect();
        let program = filter::program(&to, suspects, &self.budget.muted);
        self.socket.replace_filter(&program)
    }

    /// How long until there is a budget again.
    pub(super) fn rest(&self) -> Duration {
        if !self.budget.is_spent() {
            return Duration::ZERO;
        }
        self.budget.ends.saturating_duration_since(Instant::now())
    }

    pub(super) fn nudge(&mut self, client: ClientEnd) {
        self.watch.nudged(client, Instant::now());
        self.forger.nudge(&client);
    }

    /// Says whether it has read all that was waiting.
    pub(super) fn read(&mut self, most: usize) -> bool {
        let now = Instant::now();
        if now >= self.budget.ends {
            let ended = std::mem::replace(&mut self.budget, ReadBudget::new(now));
            if !ended.muted.is_empty() {
                _ = self.update_filter();
            }
        }
        let mut packet = [0; LONGEST_HEADERS];
        for _ in 0..most {
            let Ok(received) = self.socket.receive(&mut packet) else {
                return true;
            };
            let sight = if received.is_leaving {
                Sight::LeavesBy(received.link.interface)
            } else {
                Sight::ArrivesFrom(received.link)
            };
            let segment = Segment::parse(&packet[..received.length]);
            if self.budget.charge(self.source(segment.as_ref(), sight)) {
                // After a failure the source is not muted, and the budget still holds.
                _ = self.update_filter();
            }
            if let Some(segment) = segment {
                self.act_on(&segment, sight);
            }
        }
        false
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        self.watch.drains.next_look()
    }

    /// Resets the flows whose quiet moment has come. While segments wait to be read, none has.
    pub(super) fn drain(&mut self, has_read_all: bool) {
        let is_unseen = |port| !has_read_all || self.budget.misses(port);
        for parting in self.watch.drains.due(is_unseen, Instant::now()) {
            for client in &parting.clients {
                (self.forger).end_flow(client, parting.client_next, parting.server_next);
            }
            if !parting.is_repeat {
                self.resets += 1;
                self.note_freed(parting.server, &parting.clients);
            }
        }
    }

    fn note_freed(&mut self, server: SocketAddr, clients: &[ClientEnd]) {
        if let Some(client) = clients.first().filter(|_| self.freed.len() < MOST_FREED) {
            let client = client.local.ip();
            self.freed.insert(Freed { server, client });
        }
    }

    /// A master's replies share one link, so they go by the client's port too.
    fn source(&self, segment: Option<&Segment>, sight: Sight) -> Option<Talker> {
        let is_reply = |segment: &&Segment| self.watch.subjects.suspects.contains(&segment.source);
        match (segment.filter(is_reply), sight) {
            (Some(reply), _) => Some(Talker::Port(reply.destination.port())),
            (None, Sight::ArrivesFrom(link)) => Some(Talker::Link(link.interface)),
            (None, Sight::LeavesBy(_)) => Some(Talker::Port(segment?.source.port())),
        }
    }

    fn act_on(&mut self, segment: &Segment, sight: Sight) {
        let now = Instant::now();
        match self.watch.see(segment, sight, now) {
            Some(FlowState::Served) => _ = self.served.insert(segment.source, now),
            Some(FlowState::Stuck(clients)) if self.has_lease() => {
                for client in &clients {
                    self.forger.reset(client, segment);
                }
                self.resets += 1;
                if segment.acknowledgement.is_some() {
                    self.note_freed(segment.destination, &clients);
                }
            }
            Some(FlowState::Stuck(_)) | None => {}
        }
    }

    pub(super) fn report(&mut self, report: &mut HelperReport) {
        report.counts.reset += std::mem::take(&mut self.resets);
        report.freed.extend(std::mem::take(&mut self.freed));
        let served = std::mem::take(&mut self.served).into_iter();
        report.served = served.map(|(server, at)| (server, at.elapsed())).collect();
    }
}
