//! Bytes, half-closes, backpressure and resets.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread::scope;
use std::time::Duration;

use fastrand::Rng;
use lifeline_testkit::{Apiserver, Client, LONGEST_WAIT, Zone, isolated, sleep, wait_until};
use socket2::SockRef;

use crate::lab;

fn payload(seed: u64) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let bits = [0, 4, 10, 16, 18, 22, 23][seed as usize % 7];
    let mut bytes = vec![0; rng.usize(..1 << bits)];
    rng.fill(&mut bytes);
    bytes
}

/// A size from one byte to megabytes, now and then after a pause.
fn next_size(rng: &mut Rng) -> usize {
    sleep(if rng.u8(..10) == 0 {
        rng.f64() / 50.0
    } else {
        0.0
    });
    let bits = rng.u32(..21);
    rng.usize(1..=1 << bits)
}

fn send(mut to: &TcpStream, seed: u64) {
    let (bytes, mut rng) = (payload(seed), Rng::with_seed(seed));
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        to.write_all(
            rest.split_off(..next_size(&mut rng).min(rest.len()))
                .unwrap(),
        )
        .unwrap();
    }
    to.shutdown(Shutdown::Write).unwrap();
}

fn receive(from: &TcpStream, seed: u64) {
    let (mut bytes, mut rng) = (Vec::new(), Rng::with_seed(!seed));
    while from
        .take(next_size(&mut rng) as u64)
        .read_to_end(&mut bytes)
        .unwrap()
        > 0
    {}
    assert!(
        bytes == payload(seed),
        "seed {seed}: {} bytes arrived, of {}",
        bytes.len(),
        payload(seed).len()
    );
}

/// Writes until every buffer on the way is full, and gives the number of bytes.
fn fill(mut stream: &TcpStream) -> u64 {
    stream
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    (0..10_000)
        .map_while(|_| stream.write(&[7; 1 << 16]).ok())
        .sum::<usize>() as u64
}

#[test]
fn bytes_arrive_intact_under_random_sizes_pauses_and_half_closes() {
    let lab = lab(1);
    let proxy = lab.run(&[]);
    scope(|scope| {
        for number in 0..49 {
            let (client, backend) = lab.ends(&lab.masters[0]);
            let (up, down) = (number, 1000 + number / 7);
            // On every third, the backend speaks only after the client's half-close.
            let duplex = move |stream: &TcpStream, sends, receives| {
                std::thread::scope(|both| {
                    both.spawn(|| send(stream, sends));
                    receive(stream, receives);
                });
            };
            scope.spawn(move || duplex(&client, up, down));
            scope.spawn(move || match number % 3 {
                0 => {
                    receive(&backend, up);
                    sleep(0.3);
                    send(&backend, down);
                }
                _ => duplex(&backend, down, up),
            });
        }
    });
    wait_until("all have finished", || {
        proxy.metric("connections_closed_total{reason=\"finished\"}") == 49.0
    });
}

#[test]
fn small_writes_to_a_peer_that_has_stopped_reading_arrive_intact() {
    let lab = lab(1);
    let _proxy = lab.run(&[]);
    let (mut client, backend) = lab.ends(&lab.masters[0]);
    let mut bytes = vec![0; 64 << 20];
    Rng::with_seed(1).fill(&mut bytes);
    // Paced, so that the flow never counts as bulk, and its last write is one that the backend
    // takes only in part.
    client
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    let mut sent = 0;
    while let Ok(count @ 1..) = client.write(&bytes[sent..bytes.len().min(sent + 5000)]) {
        sent += count;
        sleep(0.001);
    }
    drop(client);
    let mut received = Vec::new();
    (&*backend).read_to_end(&mut received).unwrap();
    assert!(
        sent < bytes.len() && received == bytes[..sent],
        "{} of {sent}",
        received.len()
    );
}

#[test]
fn a_peer_on_either_side_may_stop_reading_or_say_nothing_for_a_minute() {
    let lab = lab(1);
    let proxy = lab.run(&[]);
    let [up, down, silent] = [(); 3].map(|()| lab.ends(&lab.masters[0]));
    let sent = [fill(&up.0), fill(&down.1), 1, 1];
    sleep(60.0);
    assert!(proxy.metric("process_resident_memory_bytes") < 64e6 && sent[0] < 100 << 20);
    [&silent.0, &*silent.1]
        .into_iter()
        .for_each(|mut end| end.write_all(&[7]).unwrap());
    for (reader, sent) in [&*up.1, &down.0, &silent.0, &*silent.1]
        .into_iter()
        .zip(sent)
    {
        assert_eq!(
            std::io::copy(&mut reader.take(sent), &mut std::io::sink()).unwrap(),
            sent
        );
    }
    assert!(proxy.cuts().is_empty());
}

#[test]
fn a_peer_on_either_side_that_stops_reading_pins_little_even_after_a_fast_start() {
    let lab = lab(1);
    let proxy = lab.run(&[]);
    let (client, backend) = lab.ends(&lab.masters[0]);
    let mut pinned = 0.0;
    for (mut writer, reader) in [(&*backend, &client), (&client, &*backend)] {
        // This makes the kernel grow the buffers, if it may.
        let fast = vec![7; 64 << 20];
        scope(|scope| {
            scope.spawn(|| std::io::copy(&mut reader.take(64 << 20), &mut std::io::sink()));
            writer.write_all(&fast).unwrap();
        });
        fill(writer);
        sleep(2.5);
        let before = std::mem::replace(&mut pinned, proxy.metric("queued_bytes"));
        assert!((1e5..4.4e6).contains(&(pinned - before)), "{pinned}");
    }
}

#[test]
fn a_clients_reset_is_noticed_while_blocked_on_a_write() {
    let lab = lab(1);
    let proxy = lab.run(&[]);
    let (client, _backend) = lab.ends(&lab.masters[0]);
    fill(&client);
    SockRef::from(&client)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(client);
    wait_until("it is closed", || {
        proxy.metric("connections_closed_total{reason=\"client reset\"}") == 1.0
    });
}

#[test]
fn a_backends_reset_reaches_the_client_as_a_reset() {
    let lab = lab(1);
    let _proxy = lab.run(&[]);
    let (mut client, backend) = lab.ends(&lab.masters[0]);
    SockRef::from(&backend)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(backend);
    assert_eq!(
        client.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn a_client_that_closes_leaks_nothing_though_its_backend_never_does() {
    let lab = lab(1);
    let proxy = lab.run(&[]);
    let before = proxy.descriptors();
    let (clients, _backends): (Vec<_>, Vec<_>) = (0..20).map(|_| lab.ends(&lab.masters[0])).unzip();
    drop(clients);
    // The kernel keeps a closed socket for a minute, and until then it looks half-closed.
    sleep(60.0);
    wait_until("the descriptors are back", || proxy.descriptors() <= before);
}

#[test]
fn ipv6_works_on_both_sides() {
    isolated(|| {
        let lab = lab(1);
        let address = format!("[::1]:{}", lab.listen.port()).parse().unwrap();
        let _master = Apiserver::start(address, &lab.ca);
        lab.dns
            .set(Zone::Addresses(vec![address.ip(), lab.address(1).ip()], 1));
        let proxy = lab.launch(&[
            "--listen",
            "[::1]:6443",
            "--listen",
            "127.0.0.1:6443",
            "--prefer",
            "::1",
        ]);
        proxy.wait_for_usable(2);
        for listener in ["[::1]:6443", "127.0.0.1:6443"] {
            assert_eq!(
                Client::connect(listener.parse().unwrap(), &lab.tls, LONGEST_WAIT)
                    .unwrap()
                    .backend,
                address
            );
        }
    });
}
