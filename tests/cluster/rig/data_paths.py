"""What every network plugin gives a test, and the two whose pods go through netfilter."""

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .cgroups import Inhabited
from .network import Host, Namespace
from .shell import wait_for

POD_RANGE, POD_RANGE_V6 = "10.244.0.0/16", "fd00:244::/64"
MASQUERADE = f"""table inet plugin {{ chain out {{ type nat hook postrouting priority 110;
    ip saddr {POD_RANGE} masquerade; ip6 saddr {POD_RANGE_V6} masquerade; }}; }}"""


class DataPath:
    """A plugin on one node. It ends with `stack`, and its pods live under `cgroup`."""

    # kube-proxy's, or None if the plugin takes its place.
    kube_proxy_mode: str | None = None
    # Whether the Service leads where `lead_to` says, and not where kube-proxy does.
    balances = True

    def __init__(
        self, host: Host, service: tuple[str, int], cgroup: Path, stack: ExitStack, among: Sequence[str] = ()
    ) -> None:
        self.host, self.service, self.cgroup, self.stack, self.among = host, service, cgroup, stack, among
        self._numbers = itertools.count(2)
        host.sysctl("net/ipv4/ip_forward", 1)
        host.sysctl("net/ipv6/conf/all/forwarding", 1)
        self.set_up()

    def set_up(self) -> None:
        raise NotImplementedError

    def plug_in(self, pod: Namespace, link: str) -> None:
        """`link` is a free name for the host's end."""
        raise NotImplementedError

    def lead_to(self, masters: list[str]) -> None:
        """Sets the addresses of the Service's endpoints, for new connections."""
        raise NotImplementedError

    def next_pod(self) -> tuple[str, str, Path]:
        """Its name, its address and its folder."""
        number = next(self._numbers)
        name = f"pod{number}-{self.host.name}"
        return name, f"10.244.{1 + number // 250}.{2 + number % 250}", self.host.folder.with_name(name)

    def add_pod(self, host_network: bool = False) -> Inhabited:
        name, ip, folder = self.next_pod()
        cgroup, existing = self.cgroup / "kubepods" / name, self.host.namespace if host_network else None
        pod = Inhabited(name, self.host.ip if host_network else ip, folder, cgroup, existing, self.among)
        if not host_network:
            self.plug_in(pod, name.split("-")[0])
        return pod

    def masquerade(self) -> None:
        self.host.run("nft", "-f", "-", stdin=MASQUERADE)


class BridgePlugin(DataPath):
    """The real `bridge`, which Flannel, k3s and kube-router use too."""

    kube_proxy_mode: str | None = "iptables"
    balances = False
    masquerades = True

    def set_up(self) -> None:
        pass

    def plug_in(self, pod: Namespace, link: str) -> None:
        addresses = {
            "type": "static",
            "addresses": [{"address": f"{pod.ip}/16", "gateway": "10.244.0.1"}],
            "routes": [{"dst": "0.0.0.0/0"}],
        }
        plugin = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "isGateway": True, "ipam": addresses}
        call = ["CNI_COMMAND=ADD", f"CNI_CONTAINERID={link}", f"CNI_NETNS={pod.namespace}", "CNI_IFNAME=eth0"]
        config = json.dumps(plugin | {"ipMasq": self.masquerades})
        self.host.run("env", *call, "CNI_PATH=/usr/lib/cni", "/usr/lib/cni/bridge", stdin=config)


class Firewalld(BridgePlugin):
    """The real one, with the pods' range trusted and masqueraded, as the plugins' manuals ask."""

    kube_proxy_mode = "nftables"
    masquerades = False

    def set_up(self) -> None:
        folder = self.host.folder / "firewalld"
        (folder / "zones").mkdir(parents=True)
        (folder / "firewalld.conf").write_text("DefaultZone=public\nFirewallBackend=nftables\n")
        (folder / "zones/public.xml").write_text('<zone><interface name="eth0"/><masquerade/></zone>')
        (folder / "zones/trusted.xml").write_text(f'<zone target="ACCEPT"><source address="{POD_RANGE}"/></zone>')
        (folder / "bus.conf").write_text(
            f"<busconfig><listen>unix:path={folder}/bus</listen><policy context='default'>"
            "<allow own='*'/><allow send_destination='*'/><allow receive_sender='*'/></policy></busconfig>"
        )
        bus = self.host.start("dbus", "dbus-daemon", "--nofork", f"--config-file={folder}/bus.conf")
        self.stack.callback(bus.stop)
        wait_for("a bus", (folder / "bus").exists)
        self._on_bus = ["env", f"DBUS_SYSTEM_BUS_ADDRESS=unix:path={folder}/bus"]
        flags = ["--nofork", "--nopid", f"--system-config={folder}", f"--log-file={folder}/log"]
        # It keeps scratch files under /run.
        apart = ["sh", "-ec", 'mount -t tmpfs tmpfs /run; exec "$@"', "sh"]
        self.stack.callback(self.host.start("firewalld", *apart, *self._on_bus, "firewalld", *flags).stop)
        wait_for("firewalld", lambda: self.firewall_cmd("--state"), 60, every=0.5)

    def firewall_cmd(self, *words: str) -> str:
        return self.host.run(*self._on_bus, "firewall-cmd", *words)


class Ipvs(BridgePlugin):
    """Kubespray's default."""

    kube_proxy_mode = "ipvs"
    balances = True

    def lead_to(self, masters: list[str]) -> None:
        """By the weights of the servers that kube-proxy has added so far."""
        service = "{}:{}".format(*self.service)
        for ip in re.findall(rf"-a -t {service} -r (\S+):6443", self.host.run("ipvsadm", "--save", "--numeric")):
            self.host.run("ipvsadm", "-e", "-t", service, "-r", f"{ip}:6443", "-m", "-w", int(ip in masters))
