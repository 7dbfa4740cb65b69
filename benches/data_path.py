"""What relaying costs. In each round every contender takes its turn, in a new order."""

import itertools
import json
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import kernel
from contenders import BASELINE, OURS, PEERS, PROXIES, TUNED, running
from report import Samples, run_parts
from rig.clients import PROXY
from rig.network import Host, Namespace, Network
from rig.proxy import read_status
from rig.shell import LIFELINE, REPOSITORY, Daemon, run, wait_for

LOAD = REPOSITORY / "target/debug/examples/load"
THROUGH = "127.0.0.1:6443"
NAME = "api.cluster.example"
# As load.rs sends it.
MESSAGE = bytes([0x16, 3, 0x7F, 0, 59, 1]).ljust(64, b"\0")
UNDISTURBED, UPGRADED = "no upgrade", "an upgrade"
# Few, since all of the machine shares the kernel's memory for TCP.
STALLED_READERS = 4
FAIRNESS = "p99 of a small request beside 4 bulk flows, µs"


@contextmanager
def load_in_background(host: Host, *words: object) -> Iterator[Daemon]:
    (host.folder / f"{words[0]}.log").unlink(missing_ok=True)
    daemon = host.start(str(words[0]), LOAD, *words)
    try:
        if words[0] in ("hold", "stall"):
            wait_for("held connections", lambda: daemon.log.read_text(), 60)
            assert daemon.is_running(), daemon.log.read_text() + (host.folder / "proxy.log").read_text()[-1000:]
        yield daemon
    finally:
        daemon.stop()


def load(host: Namespace, *words: object) -> list[float]:
    return [float(word) for word in run(*host.enter, LOAD, *words).split()]


def pinned(host: Host, proxy: Daemon, after: int) -> tuple[float, float]:
    """The MiB for each client that stops reading `after` that many bytes: in all, and in its own socket."""
    with load_in_background(host, "stall", THROUGH, STALLED_READERS, after):
        time.sleep(3)
        # The backend's own sockets are left out, since they would be on another machine.
        whole = kernel.in_sockets(host, f"not src {host.ip}:6443") + kernel.in_pipes(proxy)
        clients = kernel.in_sockets(host, f"dst {THROUGH}")
    return whole / STALLED_READERS / 2**20, clients / STALLED_READERS / 2**20


def all_ready(node: Host, masters: int) -> bool:
    return sum(it["verdict"] == "ready" and not it["recovering"] for it in read_status(node)["backends"]) == masters


class Race:
    """Client, proxy and backend share a host, so that all traffic is on its loopback interface."""

    def __init__(self, folder: Path) -> None:
        self.network = Network(folder)
        self.hosts = {kind: self.backend() for kind in PROXIES}

    def backend(self) -> Host:
        host = self.network.host("host")
        host.start("serve", LOAD, "serve", f"{host.ip}:6443", host.folder)
        self.network.publish(f"{host.name}.example", [host.ip])
        wait_for("backend", (host.folder / "ca.crt").exists)
        cluster = {"server": f"https://{NAME}", "certificate-authority": "ca.crt"}
        user = {"client-certificate": "client.pem", "client-key": "client.pem"}
        context = {"cluster": "it", "user": "it"}
        parts = {
            f"{kind}s": [{"name": "it", kind: value}]
            for kind, value in {"cluster": cluster, "user": user, "context": context}.items()
        }
        (host.folder / "kubelet.conf").write_text(json.dumps(parts))
        return host

    def proxy(self, kind: str) -> AbstractContextManager[Daemon]:
        host = self.hosts[kind]
        return running(kind, host, f"{host.name}.example", [host.ip], connections=9100)

    def speed(self, rounds: int) -> str:
        samples = Samples()
        with ExitStack() as stack:
            proxies = {kind: stack.enter_context(self.proxy(kind)) for kind in PROXIES}
            time.sleep(2)
            for _ in range(rounds):
                for measure in (bulk, requests, connections, fairness):
                    for kind in random.sample(PROXIES, len(PROXIES)):
                        for row, value in measure(self.hosts[kind], proxies[kind]):
                            samples.add(row, kind, value)
        return compare(samples)

    def memory(self, rounds: int) -> str:
        samples = Samples()
        for kind in PROXIES * -(-rounds // 5):
            for count in (10, 1000, 9000):
                with self.proxy(kind) as proxy:
                    time.sleep(1.5)
                    with load_in_background(self.hosts[kind], "hold", THROUGH, count):
                        time.sleep(1)
                        measure, name = ("Rss", "Resident") if count == 10 else ("Pss", "PSS")
                        samples.add(
                            f"{name} with {count:,} idle connections, MiB", kind, proxy.kibibytes(measure) / 1024
                        )
                        if count == 1000:
                            samples.add("Of that, heap and stack, MiB", kind, proxy.kibibytes("Pss_Anon") / 1024)
                        else:
                            before = proxy.cpu_seconds()
                            time.sleep(5)
                            samples.add(
                                f"CPU with {count:,} idle connections, ms a second",
                                kind,
                                (proxy.cpu_seconds() - before) * 200,
                            )
            for after, when in ((0, "at once"), (100_000_000, "after 100 MB")):
                with self.proxy(kind) as proxy:
                    time.sleep(1.5)
                    whole, clients = pinned(self.hosts[kind], proxy, after)
                    samples.add(f"Kernel memory for a client that stops reading {when}, MiB", kind, whole)
                    samples.add(f"Of that, outside the client's own socket ({when}), MiB", kind, whole - clients)
        return f"{compare(samples)}\nThe static binary is {LIFELINE.stat().st_size / 1e6:.2f} MB.\n"

    def long_link(self, rounds: int) -> str:
        """The backend is on another host, 100 ms away."""
        samples, backend = Samples(), self.backend()
        nodes = {kind: self.network.host("node") for kind in PROXIES}
        with self.network.delayed(backend, 0.1):
            for kind in PROXIES * -(-rounds // 5):
                node = nodes[kind]
                for file in ("ca.crt", "client.pem", "kubelet.conf"):
                    shutil.copy(backend.folder / file, node.folder)
                with running(kind, node, f"{backend.name}.example", [backend.ip]) as proxy:
                    time.sleep(2)
                    received = load(node, "bulk", THROUGH, 1, 5)[0]
                    samples.add("Throughput in the first 5 s, MB/s", kind, received / 5e6)
                    row = "Kernel memory for a client that stops reading at once, MiB"
                    samples.add(row, kind, pinned(node, proxy, 0)[0])
        return compare(samples)

    def loaded(self, rounds: int) -> str:
        """kube-lifeline alone, with all its connections on the master that vanishes."""
        samples, node, masters = Samples(), self.network.host("node"), [self.backend(), self.backend()]
        self.network.publish(NAME, [master.ip for master in masters])
        loads = {
            "3 connections": ("hold", THROUGH, 2),
            "9,000 connections": ("hold", THROUGH, 8999),
            "4 bulk flows": ("bulk", THROUGH, 4, 60),
        }
        for row, words in [*loads.items()] * -(-rounds // 2):
            with running(OURS, node, NAME, [], "--prefer", masters[0].ip):
                # The stand-in may still be ending the last trial's 9,000 connections.
                wait_for("two ready masters", lambda: all_ready(node, len(masters)))
                with load_in_background(node, *words):
                    samples.add(f"A writer is served again beside {row}, s", OURS, self.stall(node, masters[0]))
        return samples.table([OURS])

    def upgrade(self, rounds: int) -> str:
        """kube-lifeline alone. One client asks without a pause, and its longest wait is taken."""
        samples, host = Samples(), self.hosts[OURS]
        for count in (1000, 9000):
            with (
                self.proxy(OURS) as proxy,
                load_in_background(host, "hold", THROUGH, count - 1),
                host.socket() as asker,
            ):
                asker.settimeout(20)
                asker.connect(PROXY)
                for upgrades, column in itertools.product(range(-(-rounds // 2)), (UNDISTURBED, UPGRADED)):
                    if column == UPGRADED:
                        proxy.send(signal.SIGUSR2)
                    longest, end = 0.0, time.monotonic() + 1.5
                    while (asked := time.monotonic()) < end:
                        asker.sendall(MESSAGE)
                        assert asker.recv(len(MESSAGE)) == MESSAGE
                        longest = max(longest, time.monotonic() - asked)
                    status = read_status(host)
                    assert (status["upgrades"]["done"], status["connections"]) == (
                        upgrades + (column == UPGRADED),
                        count,
                    )
                    samples.add(f"A client's longest wait, with {count:,} connections, ms", column, longest * 1000)
        return samples.table([UNDISTURBED, UPGRADED])

    def stall(self, node: Host, master: Host) -> float:
        def keep_asking(until: float) -> None:
            with suppress(ConnectionError):
                while time.monotonic() < until:
                    writer.sendall(MESSAGE)
                    writer.recv(len(MESSAGE))
                    time.sleep(0.05)

        with node.socket() as writer, node.socket() as again:
            for client in (writer, again):
                client.settimeout(20)
            writer.connect(PROXY)
            keep_asking(time.monotonic() + random.uniform(1, 2))
            in_use = [it["address"] for it in read_status(node)["backends"] if it["connections"]]
            assert in_use == [f"{master.ip}:6443"], (node.folder / "proxy.log").read_text()[-2000:]
            with self.network.black_hole(master):
                start = time.monotonic()
                keep_asking(start + 20)
                again.connect(PROXY)
                again.sendall(MESSAGE)
                assert again.recv(len(MESSAGE)) == MESSAGE
                return time.monotonic() - start


Figures = Iterator[tuple[str, float]]


def bulk(host: Host, proxy: Daemon) -> Figures:
    for flows, which in ((1, "1 connection"), (16, "16 connections")):
        own, whole = proxy.cpu_seconds(), kernel.busy_seconds()
        gigabytes = load(host, "bulk", THROUGH, flows, 0.5)[0] / 1e9
        whole, own = kernel.busy_seconds() - whole, proxy.cpu_seconds() - own
        yield f"Throughput on {which}, GB/s", gigabytes / 0.5
        yield f"The whole machine's CPU for a GB on {which}, ms", whole / gigabytes * 1e3
        yield f"The proxy's own CPU for a GB on {which}, ms", own / gigabytes * 1e3


def requests(host: Host, proxy: Daemon) -> Figures:
    _, direct_p50, direct_p99 = load(host, "ping", f"{host.ip}:6443", 0.15, 0)
    before = proxy.cpu_seconds()
    count, p50, p99 = load(host, "ping", THROUGH, 0.25, 0)
    yield "CPU for a small request, µs", (proxy.cpu_seconds() - before) / count * 1e6
    yield "Added latency, p50, µs", p50 - direct_p50
    yield "Added latency, p99, µs", p99 - direct_p99


def connections(host: Host, proxy: Daemon) -> Figures:
    before = proxy.cpu_seconds()
    load(host, "connect", THROUGH, 500)
    # What it puts off for a connection is part of its cost.
    time.sleep(0.15)
    yield "CPU for a new connection, µs", (proxy.cpu_seconds() - before) / 500 * 1e6


def fairness(host: Host, _: Daemon) -> Figures:
    with load_in_background(host, "bulk", THROUGH, 4, 10):
        time.sleep(0.3)
        yield FAIRNESS, load(host, "ping", THROUGH, 1, 0.002)[2]


def compare(samples: Samples) -> str:
    def to_best_peer(row: str) -> str:
        best = max if "Throughput" in row else min
        peer = TUNED if row == FAIRNESS else best(PEERS, key=lambda kind: samples.median(row, kind))
        return f"{statistics.median(each):.2f} of {peer}" if (each := samples.ratios(row, OURS, peer)) else "–"

    def to_baseline(row: str) -> str:
        return samples.quartiles_of_ratios(row, OURS, BASELINE)

    more = {"ratio to baseline": to_baseline} if BASELINE in PROXIES else {}
    return samples.table(PROXIES, ratio=to_best_peer, **more)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kube-lifeline-", ignore_cleanup_errors=True) as scratch:
        race = Race(Path(scratch))
        parts: dict[str, Callable[[int], str]] = {
            "speed": race.speed,
            "memory": race.memory,
            "long-link": race.long_link,
            "loaded": race.loaded,
            "upgrade": race.upgrade,
        }
        run_parts(parts, rounds=30)
