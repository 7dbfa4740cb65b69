"""Hosts on a bridge, a nameserver, and the faults of a network."""

import ctypes
import fcntl
import itertools
import os
import select
import signal
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

from .shell import Daemon, attempt, run

T = TypeVar("T")

SUBNET = "10.77.0"
SUBNET_V6 = "fd00:77:"
HUB = f"{SUBNET}.1"
CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TAP_NO_PI = 0x400454CA, 0x1002
LIBC = ctypes.CDLL(None, use_errno=True)


class Namespace:
    """A network namespace, with a name and resolver files of its own."""

    def __init__(self, name: str, ip: str, folder: Path, existing: Path | None = None) -> None:
        self.name, self.ip, self.folder = name, ip, folder
        folder.mkdir()
        (folder / "resolv.conf").write_text(f"nameserver {HUB}\n")
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.ip} {name}\n")
        self.namespace = folder / "netns"
        self.namespace.touch()
        if existing:
            run("mount", "--no-canonicalize", "--bind", existing, self.namespace)
        else:
            run("unshare", f"--net={self.namespace}", "true")
        self.ip_commands("link set lo up")
        # A thread that lives in the namespace, to make sockets there.
        self._thread = ThreadPoolExecutor(1, initializer=self._join)

    @property
    def enter(self) -> list[str]:
        """The prefix that runs a command here, with this host's name and resolver files."""
        script = 'for f in hosts resolv.conf; do mount --bind "$0/$f" /etc/$f; done; hostname "${0##*/}"; exec "$@"'
        private = ["unshare", "--mount", "--uts", "sh", "-ec", script, str(self.folder)]
        return ["nsenter", f"--net={self.namespace}", *private]

    def _join(self) -> None:
        with self.namespace.open() as namespace:
            if LIBC.setns(namespace.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "setns")

    def call(self, function: Callable[[], T]) -> T:
        """In the namespace."""
        return self._thread.submit(function).result()

    def socket(self, kind: int = socket.SOCK_STREAM, family: int = socket.AF_INET, protocol: int = 0) -> socket.socket:
        return self.call(lambda: socket.socket(family, kind, protocol))

    def run(self, *command: object, stdin: str = "") -> str:
        return run(*self.enter, *command, stdin=stdin)

    def ip_commands(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", stdin="".join(f"{line}\n" for line in lines))

    def sysctl(self, name: str, value: object) -> None:
        self.call(lambda: Path("/proc/sys", name).write_text(str(value)))

    def start(self, name: str, *command: object) -> Daemon:
        return Daemon(self.folder / f"{name}.log", *self.enter, *command)


class Host(Namespace):
    """One that is on the bridge."""

    def __init__(self, name: str, number: int, folder: Path) -> None:
        super().__init__(name, f"{SUBNET}.{number}", folder)
        self.port, self.ipv6 = f"host{number}", f"{SUBNET_V6}:{number}"
        run("ip", "link", "add", self.port, "type", "veth", "peer", "name", "eth0", "netns", self.namespace)
        run("ip", "link", "set", self.port, "master", "hub", "up")
        self.ip_commands(f"address add {self.ip}/24 dev eth0", "link set eth0 up", f"route add default via {HUB}")

    def add_ipv6(self) -> str:
        self.ip_commands(f"address add {self.ipv6}/64 dev eth0 nodad", f"route add ::/0 via {SUBNET_V6}:1")
        return self.ipv6

    def has_rule_for(self, ip: str) -> bool:
        listings = (attempt(*self.enter, *words.split()) for words in ("nft list ruleset", "iptables-save"))
        return any(ip in listing.stdout for listing in listings)


class Network:
    def __init__(self, folder: Path) -> None:
        if [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))]:
            raise RuntimeError("this must run in a network namespace of its own: use tests/cluster/run")
        self.folder = folder
        self._numbers, self._tables = itertools.count(10), itertools.count()
        self._zone: dict[str, list[str]] = {}
        self._zone_lock = threading.Lock()
        run(
            "ip",
            "-batch",
            "-",
            stdin=f"link set lo up\nlink add hub address 02:00:00:00:00:01 type bridge\naddress add {HUB}/24 dev hub\nlink set hub up\n",
        )
        self._zone_file = folder / "zone"
        self._zone_file.touch()
        self.dns = Daemon(
            folder / "dnsmasq.log",
            *f"dnsmasq --no-daemon --conf-file= --no-resolv --no-hosts --local=/example/ --local-ttl=5 --listen-address={HUB}".split(),
            "--bind-interfaces",
            f"--addn-hosts={self._zone_file}",
        )

    @classmethod
    def behind(cls, link: str, number: int, folder: Path) -> "Network":
        """In a guest: a bridge that `link` joins to the real one. Its hosts are numbered from after `number`."""
        network = cls.__new__(cls)
        network.folder, network._numbers, network._tables = folder, itertools.count(number + 1), itertools.count()
        lines = ["link set lo up", "link add hub up type bridge", f"link set {link} master hub up"]
        run("ip", "-batch", "-", stdin="\n".join([*lines, f"address add {SUBNET}.{number}/24 dev hub\n"]))
        return network

    def host(self, name: str) -> Host:
        number = next(self._numbers)
        return Host(f"{name}-{number}", number, self.folder / f"{name}-{number}")

    def spare_address(self) -> str:
        return f"{SUBNET}.{next(self._numbers)}"

    def publish(self, name: str, addresses: list[str]) -> None:
        with self._zone_lock:
            self._zone[name] = addresses
            self._zone_file.write_text("".join(f"{ip} {name}\n" for name, ips in self._zone.items() for ip in ips))
            self.dns.send(signal.SIGHUP)

    @contextmanager
    def dropping(
        self,
        *matches: str,
        inside: Host | None = None,
        hook: str = "prerouting",
        action: str = "drop",
        priority: int = 0,
    ) -> Iterator[None]:
        """Drops packets on the bridge, where no sender can tell, or else inside one host."""
        table = f"{'inet' if inside else 'bridge'} fault{next(self._tables)}"
        nft = [*(inside.enter if inside else []), "nft", "-f", "-"]
        rules = "".join(f"{match} {action}\n" for match in matches)
        run(
            *nft,
            stdin=f"table {table} {{\nchain faults {{\ntype filter hook {hook} priority {priority};\n{rules}}}\n}}\n",
        )
        try:
            yield
        finally:
            run(*nft, stdin=f"delete table {table}\n")

    def black_hole(self, host: Host) -> AbstractContextManager[None]:
        return self.lossy(host, 100)

    def lossy(self, host: Host, percent: int) -> AbstractContextManager[None]:
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        return self.dropping(f"iifname {host.port} {chance}", f"oifname {host.port} {chance}", hook="forward")

    def parted(self, one: Host, *others: Host) -> AbstractContextManager[None]:
        """`one` and the others are black holes to each other, and to no one else."""
        ips = f"{{ {', '.join(other.ip for other in others)} }}"
        return self.dropping(f"ip saddr {one.ip} ip daddr {ips}", f"ip saddr {ips} ip daddr {one.ip}")

    def silence(self, master: Host, nodes: list[Host], seconds: float) -> None:
        """Parts the master from the nodes for just that long. The kernel ends it, so a busy machine cannot prolong it."""
        table, ips = f"bridge fault{next(self._tables)}", f"{{ {', '.join(node.ip for node in nodes)} }}"
        ruleset = f"""table {table} {{
            set silent {{ type ipv4_addr; flags timeout; }}
            chain faults {{ type filter hook prerouting priority 0;
                ip saddr @silent ip daddr {ips} drop; ip saddr {ips} ip daddr @silent drop; }}
            }}
            add element {table} silent {{ {master.ip} timeout {round(seconds * 1000)}ms }}"""
        run("nft", "-f", "-", stdin=ruleset)
        time.sleep(seconds)
        run("nft", f"delete table {table}")

    def dead_flows(self, host: Host, ports: Iterable[str]) -> AbstractContextManager[None]:
        """The connections from those ports of `host` lose all their packets, both ways."""
        listed = f"{{ {', '.join(ports)} }}"
        return self.dropping(f"ip saddr {host.ip} tcp sport {listed}", f"ip daddr {host.ip} tcp dport {listed}")

    def no_dns(self, host: Host) -> AbstractContextManager[None]:
        return self.dropping(f"ip saddr {host.ip} th dport 53")

    @contextmanager
    def link_down(self, host: Host, at_host: bool = False) -> Iterator[None]:
        """Pulls the cable or, `at_host`, takes the interface down with its routes."""
        link = [*host.enter, "ip", "link", "set", "eth0"] if at_host else ["ip", "link", "set", host.port]
        run(*link, "down")
        try:
            yield
        finally:
            run(*link, "up")

    @contextmanager
    def delayed(self, host: Host, round_trip: float) -> Iterator[None]:
        """Passes the host's frames through two taps and a queue, since not every kernel has netem."""
        near, far, bridge = (f"{host.port}{suffix}" for suffix in "abc")
        taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
        for tap, name in zip(taps, (near, far), strict=True):
            fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP_NO_PI))
        moves = [(near, bridge), (far, "hub"), (host.port, bridge)]
        joins = "".join(f"link set {port} master {master} up\n" for port, master in moves)
        run("ip", "-batch", "-", stdin=f"link add {bridge} up type bridge\n{joins}")
        done = threading.Event()

        def carry() -> None:
            queue: deque[tuple[float, int, bytes]] = deque()
            while not done.is_set():
                for tap in select.select(taps, [], [], 0.002)[0]:
                    queue.append((time.monotonic() + round_trip / 2, sum(taps) - tap, os.read(tap, 65536)))
                while queue and queue[0][0] <= time.monotonic():
                    os.write(*queue.popleft()[1:])

        carrier = threading.Thread(target=carry, daemon=True)
        carrier.start()
        try:
            yield
        finally:
            done.set()
            carrier.join()
            run("ip", "-batch", "-", stdin=f"link set {host.port} master hub\nlink delete {bridge}\n")
            for tap in taps:
                os.close(tap)
