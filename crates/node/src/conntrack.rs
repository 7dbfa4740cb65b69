//! Whether this node's connection tracking table is full. Its kernel then drops the first packet of
//! each new connection, which looks like a fault of every master.

use std::fs;

use lifeline_problem::Problem;

const FOLDER: &str = "/proc/sys/net/netfilter";
/// Entries expire all the time, so a table that drops packets is often a few short of its limit.
const FULL_FROM_PERCENT: u64 = 99;

/// `None` too if connections are not tracked here.
pub fn full_table() -> Option<Problem> {
    let read = |name| {
        let text = fs::read_to_string(format!("{FOLDER}/{name}")).ok()?;
        text.trim().parse().ok()
    };
    judge(read("nf_conntrack_count")?, read("nf_conntrack_max")?)
}

fn judge(count: u64, limit: u64) -> Option<Problem> {
    // Zero is no limit.
    if limit == 0 || count * 100 < limit * FULL_FROM_PERCENT {
        return None;
    }
    Some(Problem::new(
        format!(
            "this node's conntrack table is full ({count} of {limit}), so it drops new connections"
        ),
        "find what fills it with `conntrack -L`, or raise net.netfilter.nf_conntrack_max",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_full_from_99_percent_of_its_limit_if_it_has_one() {
        let is_full = |(count, limit)| judge(count, limit).is_some();
        let tables = [(989, 1000), (990, 1000), (5000, 0)];
        assert_eq!(tables.map(is_full), [false, true, false]);
    }
}
