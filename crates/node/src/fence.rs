//! Whether a fence is at work on this host, and what keeps one from working, in words.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use lifeline_client::tcp;
use lifeline_fence::{Conventions, DetourFault, Fault, PodCover, PodPath, Signature};
use lifeline_problem::Problem;

use crate::pods;

/// Of the proxy in a pod with the fence. It is the next after the helper's.
pub const POD_USER: u32 = 65522;
pub const OWN_PACKETS: Signature = Signature {
    ttl: tcp::OWN_TTL,
    priority: tcp::OWN_PRIORITY,
};
pub const PODS: Conventions = Conventions {
    sees_host_processes: pods::are_visible,
    is_in_pod: pods::is_in_pod,
    name_of_pod: pods::name_of,
    is_cgroup_of_pods: pods::is_cgroup_of_all,
};

/// Shows any other proxy on the node that a fence is at work. It is an abstract socket, which so
/// goes with its process. Nothing is ever read from it.
#[derive(Default)]
pub struct FencingMarker(Option<UnixDatagram>);

impl FencingMarker {
    /// It has no effect while another proxy's exists, so call it again from time to time.
    pub fn set(&mut self, is_fencing: bool) {
        let bind = || UnixDatagram::bind_addr(&FencingMarker::address().ok()?).ok();
        self.0 = is_fencing.then(|| self.0.take().or_else(bind)).flatten();
    }

    pub fn exists() -> bool {
        let reach = || UnixDatagram::unbound()?.connect_addr(&FencingMarker::address()?);
        reach().is_ok()
    }

    fn address() -> io::Result<net::SocketAddr> {
        net::SocketAddr::from_abstract_name("kube-lifeline/fencing")
    }
}

fn because(what: &str, code: i32) -> String {
    format!("{what}: {}", io::Error::from_raw_os_error(code))
}

pub fn explain(fault: Fault) -> Problem {
    let needs = |modules| {
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        format!("it needs netlink, and Linux 5.12 or later with {modules} (this is {release})")
    };
    match fault {
        Fault::NoCapability => Problem::new(
            "the proxy was started without CAP_NET_ADMIN and CAP_NET_RAW",
            "start it as root, run `kube-lifeline install --fence`, or add both to its pod",
        ),
        Fault::NotStarted(code) => Problem::new(
            because("cannot start its helper", code),
            "check that /proc is mounted, and the limit on tasks",
        ),
        Fault::Nftables(code) => Problem::new(
            because("the kernel refuses its nftables table", code),
            needs("nf_tables, nft_ct, nft_chain_nat, nft_nat, nft_masq and nft_reject_inet"),
        ),
        Fault::Conntrack(code) => Problem::new(
            because("the kernel does not list connections", code),
            needs("nf_conntrack_netlink"),
        ),
        Fault::RawSocket(code) => Problem::new(
            because("cannot open a raw socket", code),
            "allow that in the proxy's seccomp, AppArmor or SELinux profile",
        ),
    }
}

/// Why the fence would leave pods on a dead master, though it runs.
pub fn why_not_freed(cover: &PodCover) -> Option<Problem> {
    match (cover.path, cover.tap_fault) {
        (Some(PodPath::Netfilter), _) => None,
        _ if cover.is_blind => Some(Problem::new(
            "it cannot see the pods' processes, and netfilter translates the Service for none",
            "give its pod `hostPID: true`, or mount /proc without `hidepid`",
        )),
        (Some(_), Some(code)) => Some(Problem::new(
            because(
                "their data path needs a packet socket, which it cannot open",
                code,
            ),
            "allow AF_PACKET in the proxy's unit, or in its seccomp, AppArmor or SELinux profile",
        )),
        _ => None,
    }
}

/// Why pods' new connections would still go to a dead master.
pub fn why_not_detoured(cover: &PodCover) -> Option<Problem> {
    let problem = match cover.detour_fault? {
        DetourFault::NoCapability => Problem::new(
            "the proxy was started without CAP_BPF",
            "run `kube-lifeline install --fence`, or add BPF to its pod's capabilities",
        ),
        DetourFault::NoCgroup => Problem::new(
            "it finds no cgroup of version 2 that holds the pods",
            "mount the host's /sys/fs/cgroup in its pod, and keep the kubelet's cgroupsPerQOS on",
        ),
        DetourFault::Forbidden(code) => Problem::new(
            because("it may not use BPF", code),
            "allow the system call bpf in the proxy's seccomp or SELinux profile",
        ),
        DetourFault::Refused(code) => Problem::new(
            because("the kernel refuses its program on the pods' cgroup", code),
            "upgrade the network plugin, if `bpftool cgroup tree` shows it attached without `multi`",
        ),
    };
    Some(problem.about("pods are freed, but their new connections are not detoured"))
}

/// `pods` is the list of their names.
pub fn out_of_reach(pods: &str) -> Problem {
    Problem::new(
        format!("the fence cannot reach {pods}, whose flows cross no link of this host's"),
        "route the Service and the masters over the pod network, or accept it with --allow-bypass",
    )
}

/// What a pod on this node gets, and by what means.
pub fn describe(cover: &PodCover) -> &'static str {
    if why_not_freed(cover).is_some() {
        return "pods are not freed";
    }
    match (cover.path, cover.detour_fault) {
        (None, _) => "no pod has been seen to use the Service yet",
        (Some(PodPath::Netfilter), _) => "pods are freed and detoured, by nftables",
        (Some(PodPath::TranslatesEarlier), None) => {
            "pods are freed by nftables, and detoured at connect"
        }
        (Some(PodPath::TranslatesEarlier), Some(_)) => {
            "pods are freed by nftables, but not detoured"
        }
        (Some(PodPath::BypassesNetfilter), None) => {
            "pods are freed by the tap, and detoured at connect"
        }
        (Some(PodPath::BypassesNetfilter), Some(_)) => {
            "pods are freed by the tap, but not detoured"
        }
    }
}
