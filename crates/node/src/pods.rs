//! The pods on this node, as far as `/proc` shows them to a process with no privilege.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use lifeline_files::file;
use procfs::process::Process;

use crate::owner::Owner;
use crate::proc;

/// The program of a pod's sandbox, which never connects.
const SANDBOX: &str = "pause";
/// Each link here leads into a pod's folder of logs. Only root may list those folders themselves.
const CONTAINER_LOGS: &str = "/var/log/containers";

/// The processes of each network namespace but our own.
fn processes_by_namespace() -> BTreeMap<u64, Vec<i32>> {
    let own = lifeline_fence::namespace_of("self");
    let mut all = lifeline_fence::processes_by_namespace();
    all.retain(|&namespace, _| Some(namespace) != own);
    all
}

/// Without `hostPID`, the first process is our own pod's. `hidepid` hides the first.
pub(crate) fn are_visible() -> bool {
    Owner::of_process(1).is_some_and(|first| !first.is("kube-lifeline") && !first.is(SANDBOX))
}

/// The kubelet calls it `kubepods`, and with systemd's driver puts its parents' names in front.
pub(crate) fn is_cgroup_of_all(name: &str) -> bool {
    name == "kubepods" || name.ends_with("kubepods.slice")
}

/// Whether it is in a pod of this node's, and not of a cluster that runs inside one, as kind's does.
pub(crate) fn is_in_pod(pid: i32) -> bool {
    let status = Process::new(pid).and_then(|process| process.status());
    let levels = status.ok().and_then(|status| status.nspid);
    levels.is_some_and(|levels| levels.len() <= 2) && uid_of_pod(pid).is_some()
}

/// The pod's namespace and name, or else its first program.
pub(crate) fn name_of(processes: &[i32]) -> Option<String> {
    let name = processes.iter().find_map(|&pid| pod_name(pid));
    name.or_else(|| Some(first_program(processes)?.to_string()))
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

/// Each address, after the best name that can be found for its holder.
pub fn names_at(addresses: &[IpAddr]) -> Vec<String> {
    let mut holders = BTreeMap::new();
    for processes in processes_by_namespace().into_values() {
        let held = addresses_beside(processes[0]);
        let Some(&ip) = addresses.iter().find(|ip| held.contains(ip)) else {
            continue;
        };
        holders.extend(name_of(&processes).map(|name| (ip, name)));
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

fn uid_of_pod(pid: i32) -> Option<String> {
    let path = format!("/proc/{pid}/mountinfo");
    let mounts = file::read_text(Path::new(&path), file::LARGEST).ok()?;
    proc::pod_uid(&mounts).map(String::from)
}

fn pod_name(pid: i32) -> Option<String> {
    let uid = uid_of_pod(pid)?;
    fs::read_dir(CONTAINER_LOGS).ok()?.find_map(|link| {
        let log = fs::read_link(link.ok()?.path()).ok()?;
        let mut folders = log.iter();
        folders.find_map(|folder| proc::pod_of_logs(folder.to_str()?, &uid))
    })
}
