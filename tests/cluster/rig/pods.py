"""A node with a real kube-proxy and a pod, but no kubelet, and the clients that dial past the relay."""

import itertools
import json
import signal
import socket
import struct
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

from .box import KUBE_PROXY_FLAGS
from .clients import Watcher, Writer
from .cluster import Cluster, Master
from .data_paths import MASQUERADE, POD_RANGE, POD_RANGE_V6
from .network import Host, Namespace
from .pki import API_NAME
from .proxy import Proxy
from .session import Session
from .shell import KUBE_BIN, OLD_KUBE_BIN, Daemon, attempt, wait_for

SERVICE = ("10.96.0.1", 443)
NETLINK_NETFILTER = 12


class Pod(Namespace):
    """Behind a route, as with Calico, or on a `bridge`, as with Flannel."""

    def __init__(self, node: Host, bridge: bool = False) -> None:
        super().__init__(f"pod-{node.name}", "10.244.0.2", node.folder.with_name(f"pod-{node.name}"))
        gateway = "cni0" if bridge else "pod"
        outside = [f"link add pod up type veth peer name eth0 netns {self.namespace}"]
        outside += ["link add cni0 up type bridge", "link set pod master cni0"] if bridge else []
        outside += [f"address add 10.244.0.1/24 dev {gateway}", f"address add fd00:244::1/64 dev {gateway} nodad"]
        node.ip_commands(*outside)
        self.ip_commands(
            "link set eth0 up",
            f"address add {self.ip}/24 dev eth0",
            "address add fd00:244::2/64 dev eth0 nodad",
            "route add default via 10.244.0.1",
            "route add ::/0 via fd00:244::1",
        )
        node.sysctl("net/ipv4/ip_forward", 1)
        node.sysctl("net/ipv6/conf/all/forwarding", 1)
        self.node = node
        self.masquerade()

    def masquerade(self) -> None:
        self.node.run("nft", "-f", "-", stdin=MASQUERADE)


def visit(cluster: Cluster, client: Namespace, address: tuple[str, int]) -> int:
    """Gives the status of one request, on a new connection."""
    with Session(client, address, cluster.context(), timeout=2) as session:
        return session.request("/version")[0]


def wait_for_service(cluster: Cluster, node: Host, client: Namespace, service: tuple[str, int] = SERVICE) -> None:
    """Until `client` is served, from whichever port it dials next."""
    wait_for(f"the Service for {client.name}", lambda: visit(cluster, client, service) == 200, 60, every=0.3)
    # Conntrack keeps a SYN that came before kube-proxy's rules for two minutes, untranslated. A later connection from
    # that port would be refused, or hang. The command fails if it finds none.
    attempt(*node.enter, "conntrack", "--delete", "--reply-src", service[0])


def ruleset(host: Host, *what: str) -> str:
    return host.run("nft", "list", *(what or ["ruleset"]))


@contextmanager
def with_rules(host: Host, chains: str) -> Iterator[None]:
    table = f"inet rules{uuid.uuid4().hex}"
    host.run("nft", "-f", "-", stdin=f"table {table} {{\n{chains}\n}}")
    try:
        yield
    finally:
        host.run("nft", f"delete table {table}")


def generation(host: Host) -> int:
    """It rises with each commit to nftables."""
    get_generation, request = 10 << 8 | 16, 1
    with host.socket(socket.SOCK_RAW, socket.AF_NETLINK, NETLINK_NETFILTER) as netlink:
        netlink.send(struct.pack("IHHII4x", 20, get_generation, request, 0, 0))
        return int.from_bytes(netlink.recv(4096)[24:28])


class Node(Proxy):
    """Its proxy has the fence on, and may be left unstarted as a control. `mode` is kube-proxy's, or 1.18."""

    kube_proxy: Daemon
    service, server = SERVICE, f"{API_NAME}:6443"

    def __init__(self, cluster: Cluster, *flags: object, mode: str = "nftables", bridge: bool = False) -> None:
        super().__init__(cluster, "--fence", *flags)
        self.mode, self.own_ip = mode, self.host.ip
        self.pod = self.first_pod(bridge)

    def first_pod(self, bridge: bool) -> Namespace:
        return Pod(self.host, bridge)

    def start_kube_proxy(self) -> Self:
        """It dials the masters' name, as kubeadm sets it up."""
        pki, kubeconfig = self.cluster.pki, self.host.folder / "kube-proxy.conf"
        if not kubeconfig.exists():
            kubeconfig.write_text(pki.kubeconfig(pki.identity("/CN=system:kube-proxy"), self.server, API_NAME))
            status = {"addresses": [{"type": "InternalIP", "address": self.own_ip}]}
            self.register({"metadata": {"name": self.host.name}, "status": status})
        self.host.sysctl("net/ipv4/conf/all/route_localnet", 1)
        program, mode = (OLD_KUBE_BIN, "iptables") if self.mode == "1.18" else (KUBE_BIN, self.mode)
        pods = POD_RANGE_V6 if ":" in self.own_ip else POD_RANGE
        flags = f"--proxy-mode={mode} --cluster-cidr={pods} {KUBE_PROXY_FLAGS}".split()
        self.kube_proxy = self.host.start("kube-proxy", program / "kube-proxy", f"--kubeconfig={kubeconfig}", *flags)
        wait_for_service(self.cluster, self.host, self.pod, self.service)
        return self

    def register(self, node: object) -> None:
        self.cluster.api("/api/v1/nodes", "POST", node)

    def visit_service(self) -> int:
        return visit(self.cluster, self.pod, self.service)

    def start(self, usable: int = 3, *prefix: object) -> Self:
        if not hasattr(self, "kube_proxy"):
            self.start_kube_proxy()
        super().start(usable, *prefix)
        wait_for("the Service's address", lambda: self.fence()["service"])
        return self

    def fence(self) -> Any:
        return self.status()["fence"]

    def helper(self) -> int:
        return self.daemon.pids()[1]

    def dead(self) -> list[str]:
        """The addresses that the kernel rejects now."""
        if not self.elements("lease"):
            return []
        return [each["concat"][0] for each in self.elements("dead4")]

    def elements(self, name: str) -> Any:
        listing = json.loads(self.host.run("nft", "-j", "list", "set", "inet", "kube-lifeline", name))
        return listing["nftables"][1]["set"].get("elem", [])

    def service_leading_to(self, master: Master) -> AbstractContextManager[None]:
        """Overrules kube-proxy's choice for the pod's new connections."""
        rule = f"ip daddr {self.service[0]} meta l4proto tcp dnat ip to {master.ip}:6443"
        return with_rules(self.host, f"chain choice {{ type nat hook prerouting priority -105; {rule}; }}")

    def by_service(self) -> tuple[str, int]:
        return self.service

    def endpoints(self) -> list[str]:
        return [master.ip for master in self.cluster.masters]

    def by_name(self) -> Callable[[], tuple[str, int]]:
        """Each of the masters' addresses in turn, as a client tries those of their name."""
        return itertools.cycle([(ip, 6443) for ip in self.endpoints()]).__next__

    @contextmanager
    def clients_on(self, master: Master, *places: str) -> Iterator[dict[str, tuple[Writer, Watcher]]]:
        """A writer and an idle watch in each place: a `pod`, on `hostNetwork`, or a `host process` on the name."""
        ways: dict[str, tuple[Namespace, Callable[[], tuple[str, int]]]] = {
            "pod": (self.pod, self.by_service),
            "hostNetwork": (self.host, self.by_service),
            "host process": (self.host, self.by_name()),
        }
        with ExitStack() as stack:
            yield {
                place: (
                    stack.enter_context(Writer(self.cluster, *ways[place]).settle(master.ip)),
                    stack.enter_context(Watcher(self.cluster, *ways[place]).settle(master.ip)),
                )
                for place in places
            }

    def __exit__(self, failed: object, *_: object) -> None:
        if hasattr(self, "kube_proxy"):
            self.kube_proxy.stop(signal.SIGKILL)
        super().__exit__(failed)
