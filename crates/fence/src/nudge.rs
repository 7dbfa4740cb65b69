//! Finds the idle clients of masters that are rejected or being drained, and makes them speak.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use crate::client::ClientEnd;
use crate::flows::{self, Phase};
use crate::forger::Forger;
use crate::link;
use crate::survey::Hidden;
use crate::tap::Tap;

pub(crate) fn clients_of(
    servers: &BTreeSet<SocketAddr>,
    hidden: &[Hidden],
    forger: &Forger,
    tap: &Tap,
) -> io::Result<()> {
    let may_be_stuck =
        |each: &&Hidden| each.is_open && each.server.is_none_or(|server| servers.contains(&server));
    tap.nudge(hidden.iter().filter(may_be_stuck).map(|each| each.client));

    // Conntrack may have these too, but not under the address that they dialled.
    let done: BTreeSet<_> = hidden.iter().map(|each| each.client.local).collect();
    let neighbours = link::neighbours().unwrap_or_default();
    flows::leading_to(servers, |flow| {
        if flow.phase == Phase::Open && !done.contains(&flow.client) {
            forger.nudge(&ClientEnd {
                local: flow.client,
                dialled: flow.dialled,
                link: neighbours.get(&flow.client.ip()).copied(),
            });
        }
    })
}
