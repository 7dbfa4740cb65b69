//! What the tap reads: a run of packets, each after one byte for its length and one for its way.
#![no_main]
#![expect(dead_code, reason = "the included files do more than the tap needs")]

#[path = "../../crates/fence/src/client.rs"]
mod client;
#[path = "../../crates/fence/src/tap/drains.rs"]
mod drains;
#[path = "../../crates/fence/src/tap/progress.rs"]
mod progress;
#[path = "../../crates/fence/src/segment.rs"]
mod segment;
#[path = "../../crates/fence/src/tap/senders.rs"]
mod senders;
#[path = "../../crates/fence/src/tap/watch.rs"]
mod watch;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::client::Neighbour;
use crate::segment::Segment;
use crate::watch::{FlowState, Sight, Subjects, Watch};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let service = SocketAddr::from(([10, 96, 0, 1], 443));
    let [dead, slow] = [1, 2].map(|last| SocketAddr::from(([192, 0, 2, last], 6443)));
    let mut watch = Watch::new(99);
    watch.subjects = Subjects {
        service: Some(service),
        suspects: vec![dead, slow],
        rejected: vec![dead],
        dead: vec![dead],
    };
    let span = Duration::from_secs(30);
    watch.drains.follow(&[(slow, span)].into(), Instant::now());
    let mut rest = bytes;
    while let [length, way, more @ ..] = rest {
        let packet;
        (packet, rest) = more.split_at(more.len().min((*length).into()));
        let Some(segment) = Segment::parse(packet) else {
            continue;
        };
        let (interface, mac) = ((way / 2).into(), [2; 6]);
        let sight = match way % 2 {
            0 => Sight::ArrivesFrom(Neighbour { interface, mac }),
            _ => Sight::LeavesBy(interface),
        };
        // No run of packets gets a flow reset that leads anywhere else.
        if let Some(FlowState::Stuck(clients)) = watch.see(&segment, sight, Instant::now()) {
            assert_eq!(segment.destination, dead);
            for client in clients {
                assert!([service, dead].contains(&client.dialled));
                assert!(segment.reset(client.dialled, client.local).is_some());
            }
        }
    }
    for parting in watch.drains.due(|_| false, Instant::now() + span) {
        assert_eq!(parting.server, slow);
    }
});
