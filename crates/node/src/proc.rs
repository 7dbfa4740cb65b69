//! Makes sense of what `/proc` and the cgroup files say. Any user can choose a process's name and
//! its command line.

use std::net::{IpAddr, Ipv6Addr};

use lifeline_problem::plain;

/// From the bytes of `/proc/PID/comm`.
pub(crate) fn program_name(comm: &[u8]) -> String {
    plain(String::from_utf8_lossy(comm).trim())
}

/// From the text of `cgroup.procs`, if that lists one process and no other.
pub(crate) fn only_member(members: &str) -> Option<i32> {
    let [pid] = members.lines().collect::<Vec<_>>()[..] else {
        return None;
    };
    // A process in another PID namespace is listed as 0.
    pid.parse().ok().filter(|&pid| pid > 0)
}

/// As in `--flag=value` or `--flag value`. The last one counts, as it does in Go.
pub(crate) fn flag_value<'a>(arguments: &'a [String], flag: &str) -> Option<&'a str> {
    let mut words = arguments.iter().map(String::as_str);
    let mut last = None;
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some((name, value)) if name == flag => last = Some(value),
            None if word == flag => last = words.next(),
            _ => {}
        }
    }
    last
}

/// From the text of `/proc/PID/net/fib_trie`, which has each address's routes on the lines after it.
pub(crate) fn local_ipv4s(trie: &str) -> Vec<IpAddr> {
    let (mut addresses, mut last) = (Vec::new(), None);
    for line in trie.lines().map(str::trim) {
        if let Some(address) = line.strip_prefix("|-- ") {
            last = address.parse::<IpAddr>().ok();
        } else if line == "/32 host LOCAL" {
            addresses.extend(last);
        }
    }
    addresses
}

/// From the text of `/proc/PID/net/if_inet6`.
pub(crate) fn local_ipv6s(listing: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let bits = u128::from_str_radix(line.split_whitespace().next()?, 16).ok()?;
        Some(IpAddr::from(Ipv6Addr::from(bits)))
    };
    listing.lines().filter_map(address).collect()
}

/// From the text of `/proc/PID/mountinfo`. The kubelet mounts `pods/UID/etc-hosts` in each container.
pub(crate) fn pod_uid(mounts: &str) -> Option<&str> {
    let (folder, _) = mounts.split_once("/etc-hosts /etc/hosts ")?;
    folder.rsplit('/').next()
}

/// `NAMESPACE/NAME`, if `folder` is `NAMESPACE_NAME_UID`.
pub(crate) fn pod_of_logs(folder: &str, uid: &str) -> Option<String> {
    let (namespace, name) = folder
        .strip_suffix(uid)?
        .strip_suffix('_')?
        .split_once('_')?;
    Some(plain(&format!("{namespace}/{name}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_namespaces_own_addresses_are_local() {
        let trie = "Local:\n  +-- 10.244.0.0/24 2 0 2\n     |-- 10.244.0.0\n        /24 link UNICAST\n     \
                    |-- 10.244.0.2\n        /32 host LOCAL\n     |-- 10.244.0.255\n        /32 link BROADCAST\n";
        assert_eq!(local_ipv4s(trie), [IpAddr::from([10, 244, 0, 2])]);
        let listing = "fd000244000000000000000000000002 02 40 00 82     eth0\n";
        assert_eq!(
            local_ipv6s(listing),
            ["fd00:244::2".parse::<IpAddr>().unwrap()]
        );
    }

    #[test]
    fn a_pod_is_named_by_the_folder_of_logs_that_has_its_uid() {
        let mounts =
            "61 50 8:1 /var/lib/kubelet/pods/0a-1b/etc-hosts /etc/hosts rw - ext4 /dev/sda1 rw\n";
        let uid = pod_uid(mounts).unwrap();
        assert_eq!(pod_of_logs("shop_web-0_0a-1b", uid).unwrap(), "shop/web-0");
        assert_eq!(pod_of_logs("shop_web-1_f0a-1b", uid), None);
    }

    #[test]
    fn a_flags_value_may_have_an_equals_sign_and_another_flags_value_is_no_flag() {
        let arguments = ["--k=first", "--k", "/a=b", "--label=--k", "x"].map(String::from);
        assert_eq!(flag_value(&arguments, "--k"), Some("/a=b"));
    }
}
