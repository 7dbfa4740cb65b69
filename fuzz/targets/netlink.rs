//! The kernel's replies about sockets, links, conntrack and nftables. Each parser gets the same bytes.
#![no_main]
#![expect(
    dead_code,
    unreachable_pub,
    reason = "the included files also ask the kernel"
)]

#[path = "../../crates/fence/src/attribute.rs"]
mod attribute;
#[path = "../../crates/fence/src/client.rs"]
mod client;
#[path = "../../crates/fence/src/counters.rs"]
mod counters;
#[path = "../../crates/fence/src/elements.rs"]
mod elements;
#[path = "../../crates/fence/src/flows.rs"]
mod flows;
#[path = "../../crates/fence/src/survey/links.rs"]
mod links;
#[path = "../../crates/node/src/sock_diag.rs"]
mod sock_diag;
#[path = "../../crates/fence/src/sockopt.rs"]
mod sockopt;

use netlink_bindings::conntrack::ConntrackAttrs;
use netlink_bindings::nftables::{RuleAttrs, SetelemListAttrs};
use netlink_bindings::rt_addr::OpGetaddrDump;
use netlink_bindings::rt_link::OpGetlinkDump;

/// Of netlink's header and `inet_diag_msg`.
const SHORTEST_SOCKET: usize = 16 + 72;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut sockets = 0;
    sock_diag::visit_sockets(bytes, |socket| {
        _ = sock_diag::cgroup(socket);
        sockets += 1;
        assert!(sockets * SHORTEST_SOCKET <= bytes.len());
    });
    if let Some(flow) = flows::parse(&ConntrackAttrs::new(bytes)) {
        // A nudge is built from the two.
        assert_eq!(flow.client.is_ipv4(), flow.dialled.is_ipv4());
    }
    for key in elements::keys(&SetelemListAttrs::new(bytes)) {
        if let Some((client, server)) = elements::client_and_server(&key) {
            assert_eq!(client.is_ipv4(), server.is_ipv4());
        }
    }
    _ = counters::packets(&RuleAttrs::new(bytes));

    _ = links::visit_replies::<OpGetlinkDump<'_>>(bytes, |(_, link)| _ = links::far_end(&link));
    _ = links::visit_replies::<OpGetaddrDump<'_>>(bytes, |(_, entry)| _ = links::ip_of(&entry));
    _ = links::visit_replies::<links::GetNamespaceId>(bytes, |_| {});
});
