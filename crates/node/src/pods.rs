//! The pods on this node, as far as `/proc` shows them to a process with no privilege.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use crate::owner::Owner;
use crate::proc;

/// The program of a pod's sandbox, which never connects.
const SANDBOX: &str = "pause";
/// Each link here leads into a pod's folder of logs. Only root may list those folders themselves.
const CONTAINER_LOGS: &str = "/var/log/containers";

/// The processes of each network namespace but our own.
fn processes_by_namespace() -> BTreeMap<u64, Vec<i32>> {
    // Only a debugger may read the link `ns/net`. But each namespace has its own inode here.
    let namespace_of = |pid: &str| Some(fs::metadata(format!("/proc/{pid}/net/tcp")).ok()?.ino());
    let own = namespace_of("self");
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if let Ok(pid) = name.parse()
            && let Some(namespace) = namespace_of(&name).filter(|&each| Some(each) != own)
        {
            pods.entry(namespace).or_default().push(pid);
        }
    }
    pods
}

fn first_program(processes: &[i32]) -> Option<Owner> {
    let mut programs = processes.iter().filter_map(|&pid| Owner::of_process(pid));
    programs.find(|program| !program.is(SANDBOX))
}

/// Each of those namespaces that has a program in it, with the first such.
pub(crate) fn by_namespace() -> BTreeMap<u64, Owner> {
    let pods = processes_by_namespace().into_iter();
    pods.filter_map(|(namespace, processes)| Some((namespace, first_program(&processes)?)))
        .collect()
}

/// Each address, after the best name that can be found for its holder: the pod's namespace and
/// name, or else its first program.
pub fn names_at(addresses: &[IpAddr]) -> Vec<String> {
    let mut holders = BTreeMap::new();
    for processes in processes_by_namespace().into_values() {
        let held = addresses_beside(processes[0]);
        let Some(&ip) = addresses.iter().find(|ip| held.contains(ip)) else {
            continue;
        };
        let name = processes.iter().find_map(|&pid| pod_name(pid));
        let name = name.or_else(|| Some(first_program(&processes)?.to_string()));
        holders.extend(name.map(|name| (ip, name)));
    }
    for ip in addresses_beside("self") {
        holders.insert(ip, "this host".to_owned());
    }
    let name = |ip| match holders.get(ip) {
        Some(holder) => format!("{holder} ({ip})"),
        None => ip.to_string(),
    };
    addresses.iter().map(name).collect()
}

/// Those of the process's network namespace.
fn addresses_beside(pid: impl Display) -> Vec<IpAddr> {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default();
    let mut addresses = proc::local_ipv4s(&read("fib_trie"));
    addresses.extend(proc::local_ipv6s(&read("if_inet6")));
    addresses
}

fn pod_name(pid: i32) -> Option<String> {
    let mounts = fs::read(format!("/proc/{pid}/mountinfo")).ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    let uid = proc::pod_uid(&mounts)?;
    fs::read_dir(CONTAINER_LOGS).ok()?.find_map(|link| {
        let log = fs::read_link(link.ok()?.path()).ok()?;
        let mut folders = log.iter();
        folders.find_map(|folder| proc::pod_of_logs(folder.to_str()?, uid))
    })
}
