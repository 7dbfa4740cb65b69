"""Real Open vSwitch and real OVN, on the userspace data path, wired as Antrea and OVN-Kubernetes wire them."""

import ipaddress

from .data_paths import POD_RANGE, DataPath
from .network import HUB, SUBNET, Namespace
from .shell import run, wait_for

GATEWAY = "10.244.0.1"
# From the top of the hosts' range.
ROUTER_ADDRESSES = map(f"{SUBNET}.{{}}".format, range(254, 240, -1))
SCHEMAS = {"conf": "openvswitch/vswitch", "ovnnb_db": "ovn/ovn-nb", "ovnsb_db": "ovn/ovn-sb"}


def mac_of(ip: str) -> str:
    return "0a:58:" + ipaddress.IPv4Address(ip).packed.hex(":")


class OpenVswitch(DataPath):
    def start_switch(self) -> None:
        self.folder = self.host.folder / "ovs"
        self.folder.mkdir()
        places = [f"{product}_{place}={self.folder}" for product in ("OVS", "OVN") for place in ("RUNDIR", "LOGDIR")]
        self._environment = ["env", *places]
        self.start_database("conf", "db.sock")
        self.start("ovs-vswitchd", "--disable-system", "--pidfile")
        self.add_bridge("br-int")

    def start(self, name: str, *command: object, log: str = "") -> None:
        self.stack.callback(self.host.start(log or name, *self._environment, name, *command).stop)

    def tool(self, *command: object, stdin: str = "") -> str:
        return self.host.run(*self._environment, *command, stdin=stdin)

    def start_database(self, name: str, socket: str) -> None:
        file = self.folder / f"{name}.db"
        run("ovsdb-tool", "create", file, f"/usr/share/{SCHEMAS[name]}.ovsschema")
        self.start("ovsdb-server", file, f"--remote=punix:{self.folder / socket}", log=name)
        wait_for(name, (self.folder / socket).exists)

    def add_bridge(self, name: str) -> None:
        self.tool("ovs-vsctl", "add-br", name, "--", "set", "bridge", name, "datapath_type=netdev")

    def add_port(self, name: str, *settings: str) -> None:
        self.tool("ovs-vsctl", "add-port", "br-int", name, "--", "set", "interface", name, *settings)

    def plug_in(self, pod: Namespace, link: str) -> None:
        peer = f"peer name eth0 address {mac_of(pod.ip)} netns {pod.namespace}"
        self.host.ip_commands(f"link add {link} up type veth {peer}")
        pod.ip_commands("link set eth0 up", f"address add {pod.ip}/16 dev eth0", f"route add default via {GATEWAY}")
        # The userspace switch takes a checksum that was left to the hardware for a wrong one.
        pod.run("ethtool", "--offload", "eth0", "tx", "off")
        self.add_port(link, f"external_ids:iface-id={link}")


class LikeAntrea(OpenVswitch):
    """The switch translates the Service, and the host routes and masquerades what leaves its gateway port."""

    kube_proxy_mode = "nftables"

    def set_up(self) -> None:
        self.start_switch()
        self.add_port("gw0", "type=internal")
        self.host.ip_commands(f"address add {GATEWAY}/16 dev gw0", "link set gw0 up")
        self.masquerade()
        self.tool("ovs-ofctl", "add-group", "br-int", "group_id=1,type=select")
        flows = [
            "priority=10,ip actions=ct(table=1,zone=65520,nat)",
            "priority=0 actions=normal",
            "table=1,priority=20,ct_state=+inv+trk actions=drop",
            "table=1,priority=10,ct_state=+new+trk,tcp,nw_dst={},tp_dst={} actions=group:1".format(*self.service),
            "table=1,priority=5,ct_state=+new+trk,ip actions=ct(commit,table=2,zone=65520)",
            "table=1,priority=0 actions=normal",
            "table=2 actions=normal",
        ]
        self.tool("ovs-ofctl", "add-flows", "br-int", "-", stdin="\n".join(flows))

    def lead_to(self, masters: list[str]) -> None:
        buckets = (f"bucket=actions=ct(commit,table=2,zone=65520,nat(dst={ip}:6443))" for ip in masters)
        self.tool("ovs-ofctl", "mod-group", "br-int", ",".join(["group_id=1,type=select", *buckets]))
        self.tool("ovs-appctl", "revalidator/purge")


class LikeOvnKubernetes(OpenVswitch):
    """The node's logical switch translates the Service, and a gateway router takes the flow out past the host's stack.

    The host reaches the Service by its management port. The router has an uplink and an address of its own.
    """

    def set_up(self) -> None:
        self.start_switch()
        for name in ("ovnnb_db", "ovnsb_db"):
            self.start_database(name, f"{name}.sock")
        outside, uplink, manager = next(ROUTER_ADDRESSES), f"{self.host.port}x", "10.244.0.2"
        run("ip", "link", "add", uplink, "type", "veth", "peer", "name", "eth1", "netns", self.host.namespace)
        run("ip", "link", "set", uplink, "master", "hub", "up")
        run("ethtool", "--offload", uplink, "tx", "off")
        # The host must not answer ARP there for its own address.
        self.host.ip_commands("link set eth1 arp off up")
        self.add_bridge("br-ex")
        self.tool("ovs-vsctl", "add-port", "br-ex", "eth1")
        chassis = {
            "system-id": self.host.name,
            "ovn-remote": f"unix:{self.folder}/ovnsb_db.sock",
            "ovn-encap-type": "geneve",
            "ovn-encap-ip": self.host.ip,
            "ovn-bridge-datapath-type": "netdev",
            "ovn-bridge-mappings": "physnet:br-ex",
        }
        self.tool("ovs-vsctl", "set", "open", ".", *(f"external_ids:{key}={value}" for key, value in chassis.items()))
        self.tool("ovs-vsctl", "set-fail-mode", "br-int", "secure")
        self.start("ovn-northd")

        commands = ["ls-add node", "ls-add join", "ls-add ext", "lr-add cluster", "lr-add gateway"]
        commands += [f"set logical_router gateway options:chassis={self.host.name}"]
        for router, switch, ip in (
            ("cluster", "node", GATEWAY),
            ("cluster", "join", "100.64.0.1"),
            ("gateway", "join", "100.64.0.2"),
            ("gateway", "ext", outside),
        ):
            port = f"{router}-{switch}"
            commands += [f"lrp-add {router} {port} {mac_of(ip)} {ip}/16", f"lsp-add {switch} to-{port}"]
            commands += [f"lsp-set-type to-{port} router", f"lsp-set-addresses to-{port} router"]
            commands += [f"lsp-set-options to-{port} router-port={port}"]
        commands += [
            "lsp-add ext physnet",
            "lsp-set-type physnet localnet",
            "lsp-set-addresses physnet unknown",
            "lsp-set-options physnet network_name=physnet",
            "lr-route-add cluster 0.0.0.0/0 100.64.0.2",
            f"lr-route-add gateway {POD_RANGE} 100.64.0.1",
            f"lr-route-add gateway 0.0.0.0/0 {HUB}",
            f"lr-nat-add gateway snat {outside} {POD_RANGE}",
            "lb-add kubernetes {}:{} {}:6443 tcp".format(*self.service, HUB),
            "ls-lb-add node kubernetes",
        ]
        self.tool("ovn-nbctl", "--wait=sb", *" -- ".join(commands).split())
        # OVN 23.03's can crash if it starts while the southbound database is being filled.
        self.start("ovn-controller")
        self.add_port("mp0", "type=internal", "external_ids:iface-id=mp0", f'mac="{mac_of(manager)}"')
        self.add_logical_port("mp0", manager)
        routes = [f"address add {manager}/16 dev mp0", "link set mp0 up", f"route add {self.service[0]} via {GATEWAY}"]
        self.host.ip_commands(*routes)

    def add_logical_port(self, name: str, ip: str) -> None:
        addresses = f"{mac_of(ip)} {ip}"
        self.tool("ovn-nbctl", "--wait=hv", "lsp-add", "node", name, "--", "lsp-set-addresses", name, addresses)

    def plug_in(self, pod: Namespace, link: str) -> None:
        super().plug_in(pod, link)
        self.add_logical_port(link, pod.ip)

    def lead_to(self, masters: list[str]) -> None:
        backends = ",".join(f"{ip}:6443" for ip in masters)
        service = "{}:{}".format(*self.service)
        self.tool("ovn-nbctl", "--wait=hv", "--may-exist", "lb-add", "kubernetes", service, backends, "tcp")
        self.tool("ovs-appctl", "revalidator/purge")
