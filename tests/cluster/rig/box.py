"""A machine that is made a node of the test cluster by hand, with kubeadm's file layout."""

import json
import uuid
from pathlib import Path
from typing import Self

from .cluster import Cluster
from .machine import KUBELET, Machine
from .network import Host
from .shell import KUBE_BIN, OLD_KUBE_BIN

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
IDENTITY = Path("/var/lib/kubelet/pki/kubelet-client-current.pem")
# It leaves alone the settings that are the whole machine's, and logs each re-list.
KUBE_PROXY_FLAGS = (
    "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 "
    "--oom-score-adj=0 --vmodule=reflector=4"
)


class Box(Machine):
    def __init__(self, cluster: Cluster, host: Host | None = None) -> None:
        self.cluster = cluster
        super().__init__(host or cluster.network.host("node"), cluster.pki.folder, cluster.api)

    def give_identity(self, days: int = 365) -> None:
        """A root-only certificate behind a link, as the kubelet leaves it after each rotation."""
        dated = IDENTITY.with_name(f"kubelet-client-{uuid.uuid4().hex}.pem")
        self.write(dated, self.cluster.pki.node_identity(self.name, days).read_text())
        self.run("ln", "-sfn", dated, IDENTITY)
        self.run("chmod", "700", IDENTITY.parent)

    def join(self, server: str = "", name: str = "") -> None:
        self.give_identity()
        pki = self.cluster.pki
        self.write(KUBECONFIG, pki.kubeconfig(IDENTITY, server, name) if server else pki.kubeconfig(IDENTITY))

    def start_kubelet(self, *flags: str, **settings: object) -> None:
        self.write("/etc/kubernetes/ca.crt", self.cluster.pki.ca.read_text())
        self.write("/var/lib/kubelet/config.yaml", json.dumps(KUBELET | settings))
        self.run("mkdir", "-p", KUBELET["staticPodPath"])
        words = [
            "--config=/var/lib/kubelet/config.yaml",
            f"--kubeconfig={KUBECONFIG}",
            f"--node-ip={self.host.ip}",
            "--vmodule=reflector=4",
            *flags,
        ]
        self.service("kubelet", f"{KUBE_BIN}/kubelet {' '.join(words)}")

    def start_kube_proxy(self, server: str, name: str = "", old: bool = False) -> None:
        pki = self.cluster.pki
        self.write(
            "/etc/kubernetes/kube-proxy.conf", pki.kubeconfig(pki.identity("/CN=system:kube-proxy"), server, name)
        )
        self.host.sysctl("net/ipv4/conf/all/route_localnet", 1)
        program = (
            f"{OLD_KUBE_BIN}/kube-proxy --proxy-mode=iptables"
            if old
            else f"{KUBE_BIN}/kube-proxy --proxy-mode=nftables"
        )
        self.service("kube-proxy", f"{program} {KUBE_PROXY_FLAGS} --kubeconfig=/etc/kubernetes/kube-proxy.conf")

    def start_node(self, server: str = "", name: str = "") -> Self:
        self.join(server, name)
        self.start_runtime()
        self.start_kubelet()
        self.wait_ready()
        return self
