//! The table in the kernel. It belongs to this process's netlink socket, and goes when that closes.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;

use netlink_bindings::nftables::Request;
use netlink_socket2::NetlinkSocket;

use crate::batch::{Batch, Ending, inet};
use crate::message::{Counts, Detour, Freed, Signature, Targets};
use crate::rules::{self, FAMILIES, LEASE_SET, RESET_CHAIN};
use crate::{counters, elements};

/// A fence that has been stopped keeps its table. So each takes the first name that is free.
const NAMES: [&CStr; 4] = [
    c"kube-lifeline",
    c"kube-lifeline-2",
    c"kube-lifeline-3",
    c"kube-lifeline-4",
];

pub(crate) struct Table {
    socket: NetlinkSocket,
    /// Its place in [`NAMES`].
    number: usize,
    contents: Contents,
    /// The kernel's counters and its list of the freed, as last read.
    totals: Counts,
    freed: BTreeSet<Freed>,
}

/// What the sets hold that only a commit can change.
#[derive(Default, PartialEq)]
struct Contents {
    rejected: BTreeSet<SocketAddr>,
    dead: BTreeSet<SocketAddr>,
    detour: Option<Detour>,
}

impl Contents {
    fn of(targets: &Targets) -> Contents {
        let dead = targets.dead.iter().copied();
        Contents {
            rejected: dead.clone().chain(targets.rejected.clone()).collect(),
            dead: dead.collect(),
            detour: targets.detour,
        }
    }
}

/// The numbers of the tables whose lease is running, be they this process's or another's.
pub(crate) fn leased(socket: &mut NetlinkSocket) -> io::Result<Vec<usize>> {
    let mut numbers = Vec::new();
    for (number, name) in NAMES.into_iter().enumerate() {
        match keys_in(socket, name, LEASE_SET) {
            Ok(keys) if !keys.is_empty() => numbers.push(number),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(numbers)
}

fn keys_in(socket: &mut NetlinkSocket, table: &CStr, set: &CStr) -> io::Result<Vec<Vec<u8>>> {
    let mut request = Request::new().op_getsetelem_dump(&inet());
    request.encode().push_table(table).push_set(set);
    let mut replies = socket.request(&request)?;
    let mut keys = Vec::new();
    while let Some((_, listing)) = replies.recv().transpose()? {
        keys.extend(elements::keys(&listing));
    }
    Ok(keys)
}

impl Table {
    pub(crate) fn create(own: Signature, ending: Ending) -> io::Result<Table> {
        let mut result = Err(io::ErrorKind::AlreadyExists.into());
        for number in 0..NAMES.len() {
            let mut table = Table {
                socket: NetlinkSocket::new(),
                number,
                contents: Contents::default(),
                totals: Counts::default(),
                freed: BTreeSet::new(),
            };
            result = table.define(own, ending).map(|()| table);
            // The kernel says EPERM of a table that another process owns.
            let is_taken = |error: &io::Error| {
                matches!(error.raw_os_error(), Some(libc::EEXIST | libc::EPERM))
            };
            if !result.as_ref().is_err_and(is_taken) {
                break;
            }
        }
        result
    }

    fn define(&mut self, own: Signature, ending: Ending) -> io::Result<()> {
        let chains = rules::chains(own, self.lease_port());
        let mut batch = Batch::begin(&mut self.socket, NAMES[self.number]);
        batch.add_table();
        for set in rules::sets() {
            batch.add_set(&set);
        }
        for chain in &chains {
            batch.add_chain(chain);
        }
        batch.send(ending)
    }

    pub(crate) fn number(&self) -> usize {
        self.number
    }

    /// Each table has its own, so that no helper renews another's lease.
    pub(crate) fn lease_port(&self) -> u16 {
        self.number as u16
    }

    /// Whether its rules match nothing, and so count nothing.
    pub(crate) fn is_empty(&self) -> bool {
        self.contents == Contents::default()
    }

    /// Replaces what the sets hold, in one transaction.
    pub(crate) fn fill(&mut self, targets: &Targets) -> io::Result<()> {
        let contents = Contents::of(targets);
        // Each commit makes a running `iptables-save` start again. With a large ruleset and a commit
        // each second it never ends, and kube-proxy waits for it.
        if contents == self.contents {
            return Ok(());
        }
        let mut batch = Batch::begin(&mut self.socket, NAMES[self.number]);
        for family in &FAMILIES {
            for (set, addresses) in [
                (family.rejected, &contents.rejected),
                (family.dead, &contents.dead),
            ] {
                batch.flush(set);
                for &address in addresses.iter().filter(|&&address| family.has(address)) {
                    batch.add_element(set, address, None);
                }
            }
            batch.flush(family.detoured);
            batch.flush(family.detour);
            if let Some(Detour { from, to }) = contents.detour
                && family.has(from)
                && family.has(to)
            {
                batch.add_element(family.detoured, from, None);
                batch.add_element(family.detour, from, Some(to));
            }
        }
        batch.send(Ending::Commit)?;
        self.contents = contents;
        Ok(())
    }

    /// Since the last call. A reset ends its flow, and NAT sees one packet of each, so the kernel's
    /// packets are flows.
    pub(crate) fn counts(&mut self) -> io::Result<Counts> {
        let mut request = Request::new().op_getrule_dump(&inet());
        request.encode().push_table(NAMES[self.number]);
        let mut replies = self.socket.request(&request)?;
        let mut totals = Counts::default();
        while let Some((_, rule)) = replies.recv().transpose()? {
            let total = if rule.get_chain().is_ok_and(|chain| chain == RESET_CHAIN) {
                &mut totals.reset
            } else {
                &mut totals.detoured
            };
            *total = total.saturating_add(counters::packets(&rule)?);
        }
        let before = std::mem::replace(&mut self.totals, totals);
        Ok(Counts {
            reset: totals.reset.saturating_sub(before.reset),
            detoured: totals.detoured.saturating_sub(before.detoured),
        })
    }

    /// Since the last call.
    pub(crate) fn freed(&mut self) -> io::Result<Vec<Freed>> {
        let mut freed = BTreeSet::new();
        for family in &FAMILIES {
            for key in keys_in(&mut self.socket, NAMES[self.number], family.freed)? {
                let ends = elements::client_and_server(&key);
                freed.extend(ends.map(|(client, server)| Freed { server, client }));
            }
        }
        let before = std::mem::replace(&mut self.freed, freed);
        Ok(self.freed.difference(&before).copied().collect())
    }

    /// The clients of the Service whose SYNs have lately been held back from a dead master.
    pub(crate) fn misled(&mut self) -> io::Result<BTreeSet<SocketAddr>> {
        let mut clients = BTreeSet::new();
        for family in &FAMILIES {
            let keys = keys_in(&mut self.socket, NAMES[self.number], family.misled)?;
            clients.extend(keys.iter().filter_map(|key| elements::address(key)));
        }
        Ok(clients)
    }
}
