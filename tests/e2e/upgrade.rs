//! SIGUSR2, `upgrade` and `shutdown-delay`.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::scope;
use std::time::Duration;

use fastrand::Rng;
use lifeline_testkit::{Finished, Lab, Mode, Proxy, http, isolated, sleep, wait_until};
use rustix::process::Signal;

use crate::{PROGRAM, lab};

const BLOCK: usize = 4096;
/// A stalled stream waits through all the upgrades.
const LONGEST_STALL: Option<Duration> = Some(Duration::from_secs(300));

/// The proxy runs by way of a link, which a test can turn to another program.
fn linked_lab(masters: u8) -> Lab {
    let mut lab = lab(masters);
    lab.program = lab.path("kube-lifeline");
    symlink(PROGRAM, &lab.program).unwrap();
    lab
}

fn upgrade(lab: &Lab) -> Finished {
    wait_until("the proxy answers", || {
        http(lab.admin, "GET /livez").is_ok()
    });
    Finished::of(Command::new(PROGRAM).args(["upgrade", "--admin", &lab.admin.to_string()]))
}

/// The stream that `seed` stands for. Every block differs, so none can be lost or moved unseen.
fn stream_of(seed: u64) -> impl Iterator<Item = Vec<u8>> {
    let mut filler = vec![0; BLOCK];
    Rng::with_seed(seed).fill(&mut filler);
    (0u64..).map(move |number| [&number.to_le_bytes(), &filler[8..]].concat())
}

/// Gives the number of blocks, after a half-close.
fn send_until(done: &AtomicBool, mut to: &TcpStream, seed: u64, blocks_at_once: usize) -> usize {
    to.set_write_timeout(LONGEST_STALL).unwrap();
    let mut blocks = stream_of(seed);
    let mut sent = 0;
    while !done.load(Ordering::Relaxed) {
        let batch: Vec<_> = blocks.by_ref().take(blocks_at_once).collect();
        to.write_all(&batch.concat()).unwrap();
        sent += blocks_at_once;
        sleep(0.005);
    }
    to.shutdown(Shutdown::Write).unwrap();
    sent
}

/// Reads to the end, with `pause` before each 256 blocks. Gives the number of blocks.
fn check_all(from: &TcpStream, seed: u64, pause: impl Fn()) -> usize {
    from.set_read_timeout(LONGEST_STALL).unwrap();
    for (number, wanted) in stream_of(seed).enumerate() {
        if number % 256 == 0 {
            pause();
        }
        let mut block = Vec::with_capacity(BLOCK);
        if from.take(BLOCK as u64).read_to_end(&mut block).unwrap() == 0 {
            return number;
        }
        if block != wanted {
            // Or the sender would wait for this reader.
            _ = std::io::copy(&mut &*from, &mut std::io::sink());
            panic!("block {number} of stream {seed} is wrong");
        }
    }
    unreachable!()
}

#[test]
fn a_hundred_upgrades_lose_no_byte_and_no_client_and_leak_nothing() {
    let lab = linked_lab(1);
    let proxy = lab.run(&[]);
    let ends: Vec<_> = (0..6).map(|_| lab.ends(&lab.masters[0])).collect();
    let (done, mut watch) = (&AtomicBool::new(false), lab.client());
    let is_done = || done.load(Ordering::Relaxed);
    let stall = || {
        (0..5000)
            .take_while(|_| !is_done())
            .for_each(|_| sleep(0.05))
    };
    let mut sizes = Vec::new();
    scope(|scope| {
        let mut streams = Vec::new();
        for (number, (client, backend)) in ends.iter().enumerate() {
            for (way, (from, to)) in [(client, &**backend), (backend, client)]
                .into_iter()
                .enumerate()
            {
                // The last two are half-closed from the start, each one way.
                if number == 4 + way {
                    from.shutdown(Shutdown::Write).unwrap();
                    continue;
                }
                let seed = (2 * number + way) as u64;
                // Large writes go through a pipe, and small ones through the buffer.
                let blocks_at_once = [64, 64, 64, 1, 1, 1][number];
                let pause = move || match number {
                    1 => sleep(0.2),
                    2 | 3 => stall(),
                    _ => {}
                };
                streams.push((
                    scope.spawn(move || send_until(done, from, seed, blocks_at_once)),
                    scope.spawn(move || check_all(to, seed, pause)),
                ));
            }
        }
        // One after another, so that many upgrades meet a dial or a handshake.
        let visitors = scope.spawn(|| {
            let visits = (0..1_000_000).take_while(|_| !is_done());
            visits.map(|_| assert!(lab.client().is_served())).count()
        });

        let upgrades = scope.spawn(|| {
            for round in 0..100 {
                upgrade(&lab).expect(0, &["every connection kept"]);
                if round % 40 == 19 {
                    sleep(2.5);
                    let memory = proxy.metric("process_resident_memory_bytes");
                    sizes.push((proxy.descriptors(), memory));
                }
            }
        });
        let upgrades = upgrades.join();
        done.store(true, Ordering::Relaxed);
        assert!(upgrades.is_ok() && visitors.join().unwrap() > 100);
        for (sender, receiver) in streams {
            assert_eq!(sender.join().unwrap(), receiver.join().unwrap());
        }
    });
    assert!(watch.is_served() && proxy.cuts().is_empty());
    assert_eq!(proxy.metric("upgrades_total{result=\"done\"}"), 100.0);
    // Pipes come and go. One descriptor that each upgrade leaked would make 80.
    let (first, last) = (sizes[0], sizes[2]);
    assert!(last.0 < first.0 + 20 && last.1 < first.1 * 1.3, "{sizes:?}");
}

#[test]
fn a_hello_that_a_frozen_master_has_not_answered_is_still_replayed() {
    let lab = linked_lab(2);
    let proxy = lab.run(&[]);
    let home = proxy.home();
    lab.master(home).set(Mode::Frozen);
    scope(|scope| {
        let client = scope.spawn(|| lab.client());
        wait_until("the dial", || proxy.metric("connections") == 1.0);
        upgrade(&lab).expect(0, &[]);
        assert_ne!(client.join().unwrap().backend, home);
    });
}

#[test]
fn a_master_that_dies_during_the_upgrade_is_left_and_the_record_of_that_carries_over() {
    isolated(|| {
        let lab = linked_lab(3);
        let proxy = lab.run(&[]);
        let client = lab.client();
        let home = client.backend;
        proxy.signal(Signal::USR2);
        lab.master(home).vanish();
        client.wait_for_reset();
        proxy.wait_for_log("took over");
        wait_until("the cut is recorded", || {
            proxy.status()["events"].to_string().contains("\"cut\"")
        });

        let series = [
            "connections_accepted_total",
            "connections_closed_total{reason=\"unreachable\"}",
            "time_to_cut_seconds_count",
            "time_to_cut_seconds_sum",
            "time_to_cut_seconds_bucket{le=\"64\"}",
            "process_start_time_seconds",
        ];
        let record = |proxy: &Proxy| {
            (
                series.map(|name| proxy.metric(name)),
                proxy.status()["events"].clone(),
            )
        };
        let before = record(&proxy);
        upgrade(&lab).expect(0, &[]);
        assert_eq!(record(&proxy), before);
        assert_eq!(
            proxy.backends(|backend| backend["verdict"] == "unreachable"),
            [home]
        );
    });
}

#[test]
fn the_trial_is_given_the_connections_and_the_backends_that_there_are() {
    let lab = linked_lab(2);
    let _proxy = lab.run(&[]);
    let _client = lab.client();
    let given = lab.path("given.json");
    fs::remove_file(&lab.program).unwrap();
    fs::write(&lab.program, format!("#!/bin/sh\ncat >{given:?}")).unwrap();
    fs::set_permissions(&lab.program, fs::Permissions::from_mode(0o755)).unwrap();
    upgrade(&lab).expect(1, &["is not kube-lifeline"]);
    let given: serde_json::Value = serde_json::from_slice(&fs::read(given).unwrap()).unwrap();
    let count = |list: &str| given["proxy"][list].as_array().unwrap().len();
    assert_eq!(["connections", "backends"].map(count), [1, 2]);
}

#[test]
fn a_binary_that_cannot_take_over_changes_nothing_and_all_are_told_why() {
    let lab = linked_lab(1);
    let proxy = lab.run(&[]);
    let mut client = lab.client();
    let mut head = vec![0; 1 << 16];
    fs::File::open(PROGRAM)
        .unwrap()
        .read_exact(&mut head)
        .unwrap();
    let mut foreign = head.clone();
    // The ELF header's machine: a VAX.
    foreign[18..20].copy_from_slice(&[75, 0]);
    let too_old = "#!/bin/sh\necho \"error: unrecognized subcommand '$1'\" >&2; exit 2";
    let mut refuses = |words: &str| {
        upgrade(&lab).expect(1, &["not upgraded", words, "help: "]);
        proxy.wait_for_log(words);
        let diagnosis = &proxy.status()["diagnosis"];
        assert!(diagnosis["summary"].as_str().unwrap().contains(words));
        assert!(client.is_served());
    };

    fs::remove_file(&lab.program).unwrap();
    refuses("No such file");
    for (content, words) in [
        (head, "is broken"),
        (foreign, "Exec format error"),
        ("#!/bin/sh\nexit 0".into(), "is not kube-lifeline"),
        (too_old.into(), "too old"),
        ("#!/bin/sh\nexec sleep 60".into(), "timed out"),
    ] {
        lab.write("kube-lifeline", content);
        fs::set_permissions(&lab.program, fs::Permissions::from_mode(0o755)).unwrap();
        refuses(words);
    }
    fs::remove_file(&lab.program).unwrap();
    symlink(PROGRAM, &lab.program).unwrap();
    lab.write("config.yaml", "upsteram: x");
    refuses("config.yaml:1: unknown key");

    lab.write("config.yaml", "max-connections: 77");
    upgrade(&lab).expect(0, &[]);
    wait_until("the new config", || proxy.status()["max_connections"] == 77);
    assert!(client.is_served() && proxy.status()["diagnosis"]["health"] == "healthy");
}

#[test]
fn with_a_shutdown_delay_it_frees_its_ports_at_once_and_exits_when_its_clients_are_drained() {
    let lab = lab(1);
    let mut proxy = lab.run(&["--shutdown-delay", "20s"]);
    let mut client = lab.client();
    proxy.signal(Signal::TERM);
    for address in [lab.listen, lab.admin] {
        wait_until("a free port", || TcpListener::bind(address).is_ok());
    }
    for _ in 0..20 {
        assert!(client.is_served());
        sleep(0.1);
    }
    client.wait_for_reset();
    assert!(proxy.wait_for_exit().success());
}
