//! Finds the master that shows a fault to be neither this node's nor everyone's.
//!
//! A cut needs a witness that has passed a probe well into the suspect's trouble, and a suspect
//! that has failed again since.

use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::Backend;
use crate::observations::Observations;
use crate::rules::{READ_WITNESS_AFTER, WITNESS_AFTER, WitnessRule};
use crate::time::{Deadlines, Time, ms, secs};
use crate::verdict::Verdict;

/// An unanswered PING is not etcd's doing, so its witness need not wait out a stale etcd check.
const WITNESS_AFTER_PING: Duration = ms(1500);
/// Both sides are probed every second, so a result older than this is from before they were.
const FRESH: Duration = secs(2);
/// How long a read shows that a witness's queue has room.
pub(crate) const ROOM_LASTS: Duration = secs(30);
/// How long the suspect gets over a new read, once a witness has served one. Its first read may be
/// stuck behind an election that is over.
const LAST_READ_TAKES: Duration = ms(250);
/// Twice the longest gap between two probes of a backend that works.
const CERTIFICATE_IN_USE: Duration = secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Witness {
    None,
    /// The suspect has yet to fail again. That lets a drain go on, and starts none.
    Unconfirmed(SocketAddr),
    Confirmed(SocketAddr),
}

pub(crate) fn find_witness(
    rule: WitnessRule,
    suspect: &Backend<'_>,
    all: &[Backend<'_>],
    now: Time,
    deadlines: &mut Deadlines,
) -> Witness {
    let mut found = Witness::None;
    for other in witnesses(rule, suspect, all, now) {
        if has_failed_again(rule, suspect, other, now, deadlines) {
            return Witness::Confirmed(other.address());
        }
        if found == Witness::None {
            found = Witness::Unconfirmed(other.address());
        }
    }
    found
}

/// The other masters that have done what `rule` asks.
pub(crate) fn witnesses<'a, 'b>(
    rule: WitnessRule,
    suspect: &'a Backend<'b>,
    all: &'a [Backend<'b>],
    now: Time,
) -> impl Iterator<Item = &'a Backend<'b>> {
    let each = |backend: &'a Backend<'b>| (backend.address(), backend.seen);
    all.iter().filter(move |&other| {
        has_passed(rule, suspect, other, now)
            && !is_same_master(each(suspect), each(other), all.iter().map(each), now)
    })
}

/// From when a pass of `/readyz` counts against the suspect.
pub(crate) fn readyz_counts_from(suspect: &Backend<'_>, now: Time) -> Time {
    let wait = if suspect.seen.is_ping_overdue(now) {
        WITNESS_AFTER_PING
    } else {
        WITNESS_AFTER
    };
    suspect.assessment.since + wait
}

/// From when a read that another master serves counts against the suspect.
pub(crate) fn read_counts_from(suspect: &Backend<'_>) -> Option<Time> {
    Some(suspect.seen.reads.hang?.began() + READ_WITNESS_AFTER)
}

fn has_passed(rule: WitnessRule, suspect: &Backend<'_>, other: &Backend<'_>, now: Time) -> bool {
    let fresh = FRESH + other.seen.round_trip.exchange();
    let answered_since = |mark: Time| {
        other.is_trusted(now) && other.seen.readyz.last_pass >= Some(mark.max(now.before(fresh)))
    };
    let answers = || answered_since(readyz_counts_from(suspect, now));
    let is_ready = || answers() && other.assessment.verdict == Verdict::Ready;
    let served_within = |span| {
        let read = other.seen.reads.last_served.zip(read_counts_from(suspect));
        read.is_some_and(|(read, mark)| read.sent >= mark && now - read.answered < span)
    };
    match rule {
        // The burst has sent the last SYNs itself, so its witness holds only as it ends.
        WitnessRule::AcceptsSyns => suspect.seen.kernel.outage.is_some_and(|outage| {
            outage.confirmed == now && outage.witness == Some(other.address())
        }),
        WitnessRule::Answers => answers(),
        WitnessRule::IsReady => is_ready(),
        WitnessRule::ServesReads => {
            other.is_trusted(now) && served_within(fresh + suspect.seen.round_trip.exchange())
        }
        WitnessRule::HasRoom => is_ready() && served_within(ROOM_LASTS),
        WitnessRule::CanTakeOver => other.can_take_over(),
        WitnessRule::IsListed => {
            !other.is_retired() && suspect.member.retired_at.is_some_and(answered_since)
        }
    }
}

/// The suspect may be recovering from a stall that it shared with the witness.
fn has_failed_again(
    rule: WitnessRule,
    suspect: &Backend<'_>,
    witness: &Backend<'_>,
    now: Time,
    deadlines: &mut Deadlines,
) -> bool {
    let exchange = suspect.seen.round_trip.exchange();
    match rule {
        WitnessRule::AcceptsSyns | WitnessRule::IsListed | WitnessRule::CanTakeOver => true,
        WitnessRule::Answers | WitnessRule::IsReady | WitnessRule::HasRoom => {
            let fresh_from = now.before(FRESH + exchange);
            suspect.assessment.last_seen >= readyz_counts_from(suspect, now).max(fresh_from)
        }
        WitnessRule::ServesReads => {
            let served = witness.seen.reads.last_served.map(|read| read.answered);
            let asked = suspect.seen.reads.last_sent;
            asked >= served
                && asked.is_some_and(|sent| deadlines.has_come(sent + LAST_READ_TAKES + exchange))
        }
    }
}

/// Whether two addresses lead to one apiserver, as its serving certificate shows.
///
/// Some clusters give every master the same certificate. So two addresses of one family count as
/// one master only while some other backend shows that certificates differ here.
pub(crate) fn is_same_master<'a>(
    (address, seen): (SocketAddr, &Observations),
    (other_address, other_seen): (SocketAddr, &Observations),
    mut all: impl Iterator<Item = (SocketAddr, &'a Observations)>,
    now: Time,
) -> bool {
    let hash = |seen: &Observations| Some(seen.certificate?.hash);
    if address == other_address {
        return true;
    }
    if hash(seen).is_none() || hash(seen) != hash(other_seen) {
        return false;
    }
    let shows_another = |(_, third): (SocketAddr, &Observations)| {
        let is_in_use = third.readyz.last_pass >= Some(now.before(CERTIFICATE_IN_USE));
        is_in_use && hash(third).is_some() && hash(third) != hash(seen)
    };
    address.is_ipv4() != other_address.is_ipv4() || all.any(shows_another)
}
