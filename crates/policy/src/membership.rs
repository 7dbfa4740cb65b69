//! Who is listed, and by which source.

mod kinds;
mod listing;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;

pub use self::kinds::BackendKind;
use self::listing::Listing;
pub(crate) use self::listing::Need;
use crate::action::{Action, Agenda, Note};
use crate::routes::rank;
use crate::settings::{MAX_BACKENDS, Prefer, Settings};
use crate::source::{Answer, Source};
use crate::time::Time;

/// What discovery and the settings say of one backend.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) address: SocketAddr,
    rank: u64,
    pub(crate) sources: Vec<Source>,
    /// Since when the relay has had to leave it: no source lists it, or it has left its name.
    pub(crate) retired_at: Option<Time>,
    /// The last upstream that listed it.
    last_name: Option<Source>,
    pub(crate) preferred: bool,
    pub(crate) kind: BackendKind,
    was_endpoint: bool,
    /// Whether an upstream has listed it while `load-balancer` was set.
    was_declared: bool,
}

impl Member {
    pub(crate) fn new(address: SocketAddr, rank: u64, sources: Vec<Source>) -> Member {
        Member {
            address,
            rank,
            sources,
            retired_at: None,
            last_name: None,
            preferred: false,
            kind: BackendKind::Unknown,
            was_endpoint: false,
            was_declared: false,
        }
    }

    /// The upstreams that list it.
    pub(crate) fn names(&self) -> impl Iterator<Item = &Source> {
        self.sources.iter().filter(|source| source.is_upstream())
    }

    pub(crate) fn is_endpoint(&self) -> bool {
        self.sources.contains(&Source::Endpoints)
    }

    pub(crate) fn is_unlisted(&self) -> bool {
        self.sources.is_empty()
    }

    pub(crate) fn is_balancer(&self) -> bool {
        self.kind == BackendKind::Balancer
    }

    fn is_local(&self) -> bool {
        self.sources.contains(&Source::Local)
    }

    /// Masters may advertise their load balancer, which only the operator can know.
    fn is_proven_master(&self) -> bool {
        self.is_local() || (self.was_endpoint && !self.was_declared)
    }

    fn apply(&mut self, settings: &Settings, masters_names: &[Source], now: Time) {
        self.preferred = match settings.prefer {
            Some(Prefer::Address(ip)) => self.address.ip() == ip,
            Some(Prefer::Local) => self.is_local(),
            Some(Prefer::Nearest) | None => false,
        };
        let name = self.names().next().cloned();
        // An operator takes a master out of its name to drain it, and the cluster lists it still.
        let has_left_its_name = name.is_none()
            && !self.is_local()
            && (self.last_name.as_ref()).is_some_and(|last| masters_names.contains(last));
        self.last_name = name.or(self.last_name.take());
        self.retired_at =
            (self.is_unlisted() || has_left_its_name).then(|| self.retired_at.unwrap_or(now));
    }
}

#[derive(Debug)]
pub(crate) struct Membership {
    identity: String,
    listings: Vec<Listing>,
    /// In this node's order of preference.
    members: Vec<Member>,
    /// When the members are next to be worked out from the listings.
    review_due: Option<Time>,
    overflowing: bool,
}

impl Membership {
    /// `identity` fixes this node's ranking of the backends.
    pub(crate) fn new(identity: String) -> Membership {
        Membership {
            identity,
            listings: Vec::new(),
            members: Vec::new(),
            review_due: None,
            overflowing: false,
        }
    }

    pub(crate) fn members(&self) -> &[Member] {
        &self.members
    }

    /// Starts to ask the sources that are new, and withdraws those that are not `wanted`.
    pub(crate) fn adopt(&mut self, mut wanted: Vec<Source>, now: Time) {
        for listing in &mut self.listings {
            if listing.withdrawn || listing.source == Source::Saved {
                continue;
            }
            match wanted.iter().position(|source| *source == listing.source) {
                Some(index) => _ = wanted.remove(index),
                None => listing.withdraw(now),
            }
        }
        for source in wanted {
            self.listings.push(Listing::new(source, Some(now), &[]));
        }
        self.review_due = Some(now);
    }

    /// Lists the addresses of an earlier run, until every source has had its say.
    pub(crate) fn restore(&mut self, addresses: &[SocketAddr], now: Time) {
        self.drop_saved();
        self.listings
            .push(Listing::new(Source::Saved, None, addresses));
        self.review_due = Some(now);
    }

    /// Takes `addresses` for the last answer of `source`. It is asked at once all the same.
    pub(crate) fn resume(&mut self, source: &Source, addresses: &[SocketAddr]) {
        for listing in self
            .listings
            .iter_mut()
            .filter(|each| each.source == *source)
        {
            *listing = Listing::new(source.clone(), listing.due, addresses);
        }
    }

    /// The binary before this one knew the member for a master. `left` is a name that it had left.
    pub(crate) fn resume_master(&mut self, address: SocketAddr, left: Option<Source>, now: Time) {
        for member in (self.members.iter_mut()).filter(|member| member.address == address) {
            member.was_endpoint = true;
            member.last_name = member.last_name.take().or(left.clone());
        }
        self.review_due = Some(now);
    }

    fn drop_saved(&mut self) {
        self.listings
            .retain(|listing| listing.source != Source::Saved);
    }

    pub(crate) fn resolved(
        &mut self,
        source: &Source,
        answer: Option<&Answer>,
        need: Need,
        now: Time,
        rng: &mut Rng,
    ) {
        let mut live = self
            .listings
            .iter_mut()
            .filter(|listing| !listing.withdrawn);
        if let Some(listing) = live.find(|listing| listing.source == *source) {
            listing.resolved(answer, need, now, rng);
        }
        // A master that only the cluster's own list knew must outlast the wait for that list.
        let has_had_its_say = |listing: &Listing| match listing.source {
            Source::Upstream(_) => listing.answered,
            Source::Endpoints => listing.answered || listing.failures > 3,
            Source::Local | Source::Saved => true,
        };
        let can_find_masters = |listing: &Listing| {
            listing.source.is_upstream()
                || (listing.source == Source::Endpoints && listing.answered)
        };
        if self.live().any(can_find_masters) && self.live().all(has_had_its_say) {
            self.drop_saved();
        }
        self.review_due = Some(now);
    }

    fn live(&self) -> impl Iterator<Item = &Listing> {
        self.listings.iter().filter(|listing| !listing.withdrawn)
    }

    pub(crate) fn hurry_lookups(&mut self, now: Time, rng: &mut Rng) {
        for listing in &mut self.listings {
            listing.hurry(now, rng);
        }
    }

    /// When `source` is next asked. `None` while it is being asked.
    pub(crate) fn next_lookup(&self, source: &Source) -> Option<Time> {
        self.live().find(|listing| listing.source == *source)?.due
    }

    /// Starts the lookups that are due. The cluster's own list is read from one that `is_good`, or
    /// else from `service`, once the upstreams have been tried.
    pub(crate) fn send_lookups(
        &mut self,
        is_good: impl Fn(SocketAddr) -> bool,
        service: Option<SocketAddr>,
        now: Time,
        agenda: &mut Agenda,
    ) {
        let is_untried = |listing: &Listing| {
            listing.source.is_upstream() && !listing.answered && listing.failures == 0
        };
        let service = service.filter(|_| !self.live().any(is_untried));
        for listing in &mut self.listings {
            let Some(due) = listing.due else { continue };
            if due > now {
                agenda.wake_by(due);
                continue;
            }
            let mut via = None;
            if listing.source == Source::Endpoints {
                let mut good: Vec<_> = self.members.iter().map(|member| member.address).collect();
                good.retain(|&address| is_good(address));
                if good.is_empty() {
                    good.extend(service);
                }
                // No timer is needed: the event that makes a backend good brings another pass.
                if good.is_empty() {
                    continue;
                }
                // Each failure moves on to the next backend.
                via = Some(good[listing.failures % good.len()]);
            }
            listing.start_lookup(now);
            agenda.push(Action::Lookup {
                source: listing.source.clone(),
                via,
            });
        }
        agenda.wake_by(self.review_due);
    }

    /// Adds what is newly listed, and retires what no longer is. Gives the changes.
    pub(crate) fn review(
        &mut self,
        settings: &Settings,
        is_idle: impl Fn(SocketAddr) -> bool,
        works: impl Fn(SocketAddr) -> bool,
        now: Time,
    ) -> Vec<Note> {
        let mut notes = Vec::new();
        if self.review_due.is_none_or(|due| due > now) {
            return notes;
        }
        let mut listed = self.listed(settings.timings.retire_after, now);
        for member in &mut self.members {
            member.sources = listed.remove(&member.address).unwrap_or_default();
        }

        let mut overflowing = false;
        for (address, sources) in listed {
            if self.members.len() >= MAX_BACKENDS {
                let Some(spare) = self.spare(&is_idle) else {
                    overflowing = true;
                    continue;
                };
                notes.push(self.remove(spare));
            }
            notes.push(Note::Added {
                backend: address,
                source: sources[0].clone(),
            });
            self.members
                .push(Member::new(address, rank(&self.identity, address), sources));
            self.members.sort_by_key(|member| Reverse(member.rank));
        }
        if overflowing && !self.overflowing {
            notes.push(Note::TooManyBackends);
        }
        self.overflowing = overflowing;

        kinds::assign(&mut self.members, settings, works);
        let masters_names = kinds::masters_names(&self.members);
        for member in &mut self.members {
            member.apply(settings, &masters_names, now);
        }
        notes
    }

    /// Each address that counts now, with its sources. It plans a review for the next to expire.
    fn listed(&mut self, grace: Duration, now: Time) -> BTreeMap<SocketAddr, Vec<Source>> {
        self.listings
            .retain(|listing| !listing.withdrawn || listing.members(now, grace).next().is_some());
        self.review_due = None;
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for listing in &self.listings {
            for (address, expires) in listing.members(now, grace) {
                listed
                    .entry(address)
                    .or_default()
                    .push(listing.source.clone());
                self.review_due = self.review_due.into_iter().chain(expires).min();
            }
        }
        listed
    }

    /// An idle member that is retired or only saved, and so can make room for a new one.
    fn spare(&self, is_idle: impl Fn(SocketAddr) -> bool) -> Option<SocketAddr> {
        let is_unlisted =
            |member: &&Member| member.sources.iter().all(|source| *source == Source::Saved);
        let mut unlisted = self
            .members
            .iter()
            .filter(is_unlisted)
            .map(|member| member.address);
        unlisted.find(|&address| is_idle(address))
    }

    pub(crate) fn remove(&mut self, address: SocketAddr) -> Note {
        self.members.retain(|member| member.address != address);
        // Otherwise the next review would add it again.
        for listing in &mut self.listings {
            if listing.source == Source::Saved {
                listing.forget(address);
            }
        }
        Note::Removed { backend: address }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_address;
    use crate::time::secs;

    fn name() -> Source {
        Source::Upstream("api.example:6443".into())
    }

    fn asking_a_name() -> Membership {
        let mut membership = Membership::new("node".into());
        membership.adopt(vec![name()], Time::default());
        membership
    }

    fn answer(membership: &mut Membership, numbers: &[u16], second: u64) -> Vec<Note> {
        let addresses = numbers.iter().copied().map(test_address).collect();
        let answer = Answer::whole(addresses, secs(5));
        let now = Time(secs(second));
        membership.resolved(
            &name(),
            Some(&answer),
            Need::Routine,
            now,
            &mut Rng::with_seed(1),
        );
        membership.review(&Settings::default(), |_| true, |_| true, now)
    }

    fn retired(membership: &Membership) -> Vec<SocketAddr> {
        let retired = membership
            .members()
            .iter()
            .filter(|member| member.retired_at.is_some());
        retired.map(|member| member.address).collect()
    }

    #[test]
    fn an_address_is_retired_after_two_misses_and_30_s() {
        let mut membership = asking_a_name();
        assert_eq!(answer(&mut membership, &[1, 2], 0).len(), 2);
        answer(&mut membership, &[1], 10);
        answer(&mut membership, &[1], 39);
        assert_eq!(retired(&membership), []);
        answer(&mut membership, &[1], 40);
        assert_eq!(retired(&membership), [test_address(2)]);
    }

    #[test]
    fn too_many_backends_are_reported_once() {
        let mut membership = asking_a_name();
        let many: Vec<_> = (0..100).collect();
        assert_eq!(
            answer(&mut membership, &many, 0).last(),
            Some(&Note::TooManyBackends)
        );
        assert_eq!(answer(&mut membership, &many, 5), []);
    }
}
