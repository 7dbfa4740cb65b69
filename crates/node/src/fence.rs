//! Whether a fence is at work on this host, and what keeps one from working, in words.

use std::io;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::time::Duration;

use lifeline_client::tcp;
use lifeline_fence::{Fault, Signature};
use lifeline_problem::Problem;
use socket2::SockRef;
use tokio::net::TcpStream;

pub const OWN_PACKETS: Signature = Signature {
    ttl: tcp::OWN_TTL,
    priority: tcp::OWN_PRIORITY,
};
/// Enough for a satellite link, and one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// These plugins take a pod's packets off the usual path, though not always the host's. Each is
/// known by an interface that it makes.
const BYPASSING_PLUGINS: [(&str, &str); 3] = [
    ("bpfin.cali", "Calico's eBPF data plane"),
    ("ovn-k8s-mp0", "OVN-Kubernetes"),
    ("antrea-gw0", "Antrea"),
];
const USE_THE_RELAY: &str =
    "have the network plugin leave Services to kube-proxy, or point its own agent at this proxy";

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

pub fn explain(fault: Fault) -> Problem {
    let because = |what, code| format!("{what}: {}", io::Error::from_raw_os_error(code));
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

/// How this node's connections reach a Service.
#[derive(Debug, PartialEq)]
pub enum ServicePath {
    Netfilter,
    Bypass(Problem),
    /// No connection could be made, as before kube-proxy has started.
    Unknown,
}

/// Connects to the Service, and asks conntrack what it knows of that connection.
pub async fn service_path(service: SocketAddr) -> ServicePath {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, tcp::connect(service)).await;
    let stream = connected.ok().and_then(Result::ok);
    let bypass = |what| ServicePath::Bypass(Problem::new(what, USE_THE_RELAY));
    if let Some(plugin) = bypassing_plugin() {
        return bypass(format!("{plugin} takes pods' traffic past netfilter"));
    }
    match stream {
        None => ServicePath::Unknown,
        Some(stream) if dialled(&stream, service) == Some(service) => ServicePath::Netfilter,
        Some(_) => bypass(format!(
            "connections to {service} bypass netfilter, as with Cilium in place of kube-proxy"
        )),
    }
}

/// The destination that conntrack first saw. A load balancer in eBPF has changed it by then.
fn dialled(stream: &TcpStream, service: SocketAddr) -> Option<SocketAddr> {
    let socket = SockRef::from(stream);
    let original = if service.is_ipv4() {
        socket.original_dst_v4()
    } else {
        socket.original_dst_v6()
    };
    original.ok()?.as_socket()
}

fn bypassing_plugin() -> Option<&'static str> {
    // Any socket serves to ask about the interfaces of its network namespace.
    let socket = UnixDatagram::unbound().ok()?;
    let exists = |name| rustix::net::netdevice::name_to_index(&socket, name).is_ok();
    let mut plugins = BYPASSING_PLUGINS.into_iter();
    plugins.find_map(|(interface, plugin)| exists(interface).then_some(plugin))
}
