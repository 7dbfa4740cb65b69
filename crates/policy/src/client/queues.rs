//! Who must give up connections, when those that are not being read hold too much memory.

use std::collections::BTreeMap;
use std::time::Duration;

use super::shares::Tenant;

/// The most that all connections together may keep queued. It is room for forty that have
/// stalled, and less than Linux allows for all of TCP on a machine of 2 GiB.
pub const MOST_QUEUED: usize = 128 << 20;
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// A connection that is being read counts for this many times less. On a long link, the kernel gives
/// it megabytes.
const DISCOUNT_IF_MOVING: usize = 4;
/// This much of root's is not counted against it. So no crowd of users outweighs the kubelet.
const KEPT_FOR_ROOT: isize = 8 << 20;

/// What one connection counts for, against [`MOST_QUEUED`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queue<Key> {
    pub connection: Key,
    pub tenant: Tenant,
    pub bytes: usize,
}

/// `idle` is the time since the connection last relayed anything.
pub fn counted_bytes(queued: usize, idle: Duration) -> usize {
    if idle < STALLED_AFTER {
        queued / DISCOUNT_IF_MOVING
    } else {
        queued
    }
}

/// Those to reset, so that the rest fit. Each is the longest of whoever then holds the most.
pub fn queues_to_shed<Key>(mut queues: Vec<Queue<Key>>) -> Vec<Queue<Key>> {
    let mut total: usize = queues.iter().map(|queue| queue.bytes).sum();
    queues.sort_by_key(|queue| queue.bytes);
    let mut holdings = BTreeMap::<Tenant, Holding<Key>>::new();
    for queue in queues {
        let empty = || Holding::of(queue.tenant);
        let holding = holdings.entry(queue.tenant).or_insert_with(empty);
        holding.weight += queue.bytes as isize;
        holding.shortest_first.push(queue);
    }

    let mut shed = Vec::new();
    while total > MOST_QUEUED
        && let Some(heaviest) = holdings
            .values_mut()
            .filter(|holding| !holding.shortest_first.is_empty())
            .max_by_key(|holding| holding.weight)
        && let Some(longest) = heaviest.shortest_first.pop()
    {
        heaviest.weight -= longest.bytes as isize;
        total -= longest.bytes;
        shed.push(longest);
    }
    shed
}

struct Holding<Key> {
    weight: isize,
    shortest_first: Vec<Queue<Key>>,
}

impl<Key> Holding<Key> {
    fn of(tenant: Tenant) -> Holding<Key> {
        let is_root = matches!(tenant, Tenant::Root { .. });
        Holding {
            weight: if is_root { -KEPT_FOR_ROOT } else { 0 },
            shortest_first: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBELET: Tenant = Tenant::Root { cgroup: Some(1) };

    /// Each is a tenant and a number of MiB.
    fn shed(queues: impl IntoIterator<Item = (Tenant, usize)>) -> Vec<(Tenant, usize)> {
        let queues = queues.into_iter().map(|(tenant, size)| Queue {
            connection: (),
            tenant,
            bytes: size << 20,
        });
        let shed = queues_to_shed(queues.collect()).into_iter();
        shed.map(|queue| (queue.tenant, queue.bytes >> 20))
            .collect()
    }

    #[test]
    fn whoever_holds_the_most_loses_its_longest_and_no_more_than_it_must() {
        let (hog, other) = (Tenant::User(1), Tenant::User(2));
        assert_eq!(shed([(hog, 1); 128]), []);
        let queues = [(hog, 2), (other, 10)].into_iter().chain([(hog, 1); 119]);
        assert_eq!(shed(queues), [(hog, 2), (hog, 1)]);
    }

    #[test]
    fn a_connection_counts_in_full_only_after_a_second_without_progress() {
        let counted = |idle| counted_bytes(4000, Duration::from_millis(idle));
        assert_eq!([999, 1000].map(counted), [1000, 4000]);
    }

    #[test]
    fn a_crowd_of_users_does_not_get_the_kubelet_cut() {
        let crowd = (1..=200).map(|user| (Tenant::User(user), 1));
        let shed = shed(crowd.chain([(KUBELET, 8)]));
        assert_eq!(shed.len(), 80);
        assert!(!shed.contains(&(KUBELET, 8)));
    }
}
