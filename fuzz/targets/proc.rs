//! The files of `/proc` and of a cgroup. Each parser gets the same bytes.
#![no_main]

#[path = "../../crates/node/src/proc.rs"]
mod proc;
#[path = "../../crates/fence/src/survey/socket_table.rs"]
#[expect(dead_code, reason = "it also reads the files")]
mod socket_table;

use procfs::net::TcpNetEntries;
use procfs::process::Stat;
use procfs::{FromRead, FromReadSI};

const FLAG: &str = "--kubeconfig";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(!proc::program_name(bytes).contains(char::is_control));

    let text = String::from_utf8_lossy(bytes);
    assert!(proc::only_member(&text).is_none_or(|pid| pid > 0));

    _ = (proc::local_ipv4s(&text), proc::local_ipv6s(&text));
    let pod = proc::pod_of_logs(&text, proc::pod_uid(&text).unwrap_or_default());
    assert!(pod.is_none_or(|name| !name.contains(char::is_control)));

    // Both ways to give a flag its value mean the same.
    let arguments: Vec<_> = text.split('\0').map(String::from).collect();
    _ = proc::flag_value(&arguments, FLAG);
    let value = &*arguments[0];
    let joined = [format!("{FLAG}={value}")];
    assert_eq!(proc::flag_value(&joined, FLAG), Some(value));
    let apart = [FLAG.into(), value.into()];
    assert_eq!(proc::flag_value(&apart, FLAG), Some(value));

    // Of a process's `stat`, a user can choose the name alone.
    let name = &bytes[..bytes.len().min(15)];
    let stat = [b"7 (", name, b") S", &b" 1".repeat(49), b"\n"].concat();
    assert_eq!(
        Stat::from_read(&stat[..]).map(|stat| stat.pid).ok(),
        Some(7)
    );

    _ = socket_table::sockets_in_use(&text);
    for connection in text.lines().filter_map(socket_table::parse) {
        assert_eq!(
            connection.remote.ip(),
            connection.remote.ip().to_canonical()
        );
    }
    _ = TcpNetEntries::from_read(bytes, procfs::current_system_info());
});
