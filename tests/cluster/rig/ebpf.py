"""The imitations of Cilium's and Calico's data paths, whose programs are in data_path.c."""

import ctypes
import functools
import ipaddress
import json
import os
import platform
import socket
import struct
import tempfile
from pathlib import Path

from .data_paths import DataPath
from .network import LIBC, Namespace
from .shell import run

GATEWAY, GATEWAY_V6, GATEWAY_MAC = "169.254.1.1", "fe80::1", "ee:ee:ee:ee:ee:ee"


@functools.cache
def compiled() -> Path:
    program = Path(tempfile.mkdtemp(prefix="kube-lifeline-"), "data_path.o")
    flags = ["-target", "bpf", "-O2", "-g", "-Wall", "-Werror", f"-I/usr/include/{platform.machine()}-linux-gnu"]
    run("clang-14", *flags, "-c", Path(__file__).with_name("data_path.c"), "-o", program, timeout=600)
    return program


def end(ip: str, port: int) -> bytes:
    return ipaddress.IPv6Address(ip if ":" in ip else f"::ffff:{ip}").packed + struct.pack("!H2x", port)


def ipv6_of(pod: Namespace) -> str:
    return f"fd00:244::{pod.ip}"


class Ebpf(DataPath):
    at_connect = False
    redirects = False
    # With none, no program may be attached to a cgroup below, as with Cilium before 1.14.
    attach_flags = ["multi"]

    def set_up(self) -> None:
        # bpftool would mount over the parent of a folder that is itself the mount.
        self.pins = self.host.folder / "bpf/pins"
        run("mount", "--mkdir", "-t", "bpf", "bpf", self.pins.parent)
        self.stack.callback(run, "umount", self.pins.parent)
        run("bpftool", "prog", "loadall", compiled(), self.pins, "pinmaps", self.pins)
        self.uplink = json.loads(self.host.run("ip", "-json", "link", "show", "eth0"))[0]["ifindex"]
        for hook in ("connect4", "connect6") if self.at_connect else ():
            run("bpftool", "cgroup", "attach", self.cgroup, hook, "pinned", self.pins / hook, *self.attach_flags)
        if self.redirects:
            # The program hands out the ports above these.
            self.host.sysctl("net/ipv4/ip_local_port_range", "20000 32767")
            self.attach("eth0", ingress="from_uplink")
        else:
            self.masquerade()

    def attach(self, link: str, **programs: str) -> None:
        lines = [f"qdisc replace dev {link} clsact"]
        lines += [f"filter add dev {link} {way} bpf da pinned {self.pins / name}" for way, name in programs.items()]
        self.host.run("tc", "-batch", "-", stdin="".join(f"{line}\n" for line in lines))

    def make_link(self, pod: Namespace, link: str) -> None:
        self.host.ip_commands(f"link add {link} address {GATEWAY_MAC} type veth peer name eth0 netns {pod.namespace}")
        self.attach(link, ingress="from_pod", egress="to_pod")

    def plug_in(self, pod: Namespace, link: str) -> None:
        self.make_link(pod, link)
        inside = ["link set eth0 up", f"address add {pod.ip} dev eth0", f"address add {ipv6_of(pod)} dev eth0 nodad"]
        for gateway, everywhere in ((GATEWAY, "0.0.0.0/0"), (GATEWAY_V6, "::/0")):
            inside += [f"neighbour add {gateway} lladdr {GATEWAY_MAC} dev eth0"]
            inside += [f"route add {everywhere} via {gateway} dev eth0 onlink"]
        self.host.ip_commands(f"link set {link} up", *(f"route add {ip} dev {link}" for ip in (pod.ip, ipv6_of(pod))))
        pod.ip_commands(*inside)

    def lead_to(self, masters: list[str]) -> None:
        node = self.host.ipv6 if ":" in self.service[0] else self.host.ip
        settings = struct.pack("4I", not self.at_connect, self.redirects, self.uplink, len(masters))
        settings += end(*self.service) + end(node, 0) + b"".join(end(ip, 6443) for ip in masters).ljust(80, b"\0")
        run("bpftool", "map", "update", "pinned", self.pins / "all_settings", "key", *bytes(4), "value", *settings)


class TcBesideKubeProxy(Ebpf):
    """Like Cilium's defaults. kube-proxy serves only the host."""

    kube_proxy_mode = "iptables"


class AtConnect(Ebpf):
    """Like Cilium in place of kube-proxy."""

    at_connect = True


class TcAndRedirects(Ebpf):
    """Like Cilium's host routing with its socket balancer off for pods, or Calico's eBPF with its own off."""

    redirects = True


class AtConnectAndRedirects(Ebpf):
    """Like Cilium's host routing, or Calico's eBPF."""

    at_connect = redirects = True


class Netkit(TcAndRedirects):
    """On real netkit links, which need Linux 6.7. Debian 12's tools can neither make one nor attach to it."""

    def make_link(self, pod: Namespace, link: str) -> None:
        def attribute(kind: int, value: bytes) -> bytes:
            return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)

        def bpf(command: int, arguments: bytes) -> int:
            result: int = LIBC.syscall(321, command, arguments, len(arguments))
            if result < 0:
                raise OSError(ctypes.get_errno(), "bpf")
            return result

        name, link_info, namespace, kind, data, peer_info = 3, 18, 28, 1, 2, 1
        new_link, create_and_acknowledge, get_object, attach, to_peer = 16, 0x605, 7, 8, 55
        with pod.namespace.open() as netns, self.host.socket(socket.SOCK_RAW, socket.AF_NETLINK) as netlink:
            peer = bytes(16) + attribute(name, b"eth0\0") + attribute(namespace, struct.pack("I", netns.fileno()))
            info = attribute(kind, b"netkit") + attribute(data, attribute(peer_info, peer))
            body = bytes(16) + attribute(name, f"{link}\0".encode()) + attribute(link_info, info)
            netlink.send(struct.pack("IHH8x", 16 + len(body), new_link, create_and_acknowledge) + body)
            if error := struct.unpack_from("i", netlink.recv(4096), 16)[0]:
                raise OSError(-error, "a netkit link")

        def attach_program() -> None:
            path = ctypes.create_string_buffer(bytes(self.pins / "from_pod"))
            program = bpf(get_object, struct.pack("Q", ctypes.addressof(path)))
            bpf(attach, struct.pack("3I", socket.if_nametoindex(link), program, to_peer))
            os.close(program)

        self.host.call(attach_program)
