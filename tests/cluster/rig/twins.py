"""Nodes that differ only in their fence, with the same pods, to meet the same trouble."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .clients import Newcomers, Watcher, Writer
from .cluster import Cluster, Master
from .pki import API_NAME
from .pods import Node
from .shell import KUBE_BIN, Daemon, wait_for


@contextmanager
def twins(cluster: Cluster, *flags: object, mode: str = "nftables") -> Iterator[tuple[Node, Node]]:
    """One with the fence, and a control with no proxy. Each has a real kube-proxy."""
    with Node(cluster, *flags, mode=mode) as fenced, Node(cluster, mode=mode) as control:
        with ThreadPoolExecutor() as pool:
            for started in (pool.submit(fenced.start), pool.submit(control.start_kube_proxy)):
                started.result()
        yield fenced, control


@dataclass
class Tally:
    """What a node's pods have lived through."""

    streams: int = 0
    cut: int = 0
    opened: int = 0
    failed: int = 0
    longest_wait: float = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.streams + other.streams,
            self.cut + other.cut,
            self.opened + other.opened,
            self.failed + other.failed,
            max(self.longest_wait, other.longest_wait),
        )


@contextmanager
def pods_on(node: Node, victim: Master, every: float = 0.2) -> Iterator[Tally]:
    """A writer on the victim, an idle stream on each master, and new connections. The tally is filled at the end."""
    cluster, where, tally = node.cluster, (node.pod, node.by_service), Tally()
    with ExitStack() as stack:
        writer = stack.enter_context(Writer(cluster, *where).settle(victim.ip))
        watchers = [stack.enter_context(Watcher(cluster, *where).settle(each.ip)) for each in cluster.masters]
        visitors = stack.enter_context(Newcomers(cluster, *where, every=every))
        wait_for("a first answer", lambda: writer.served_at)
        yield tally
        tally.longest_wait = max(writer.longest_wait, time.monotonic() - writer.served_at)
        tally.streams = 1 + len(watchers)
        tally.cut = sum(bool(client.cut_at) for client in (writer, *watchers))
    tally.opened, tally.failed = visitors.opened, visitors.opened - len(visitors.took)


@contextmanager
def leader_on(node: Node, master: Master) -> Iterator[Daemon]:
    """A real kube-scheduler in the pod, which holds a lease through the Service."""
    pki, name = node.cluster.pki, f"scheduler-{node.host.name}-{time.monotonic_ns()}"
    kubeconfig = node.pod.folder / "scheduler.conf"
    kubeconfig.write_text(pki.kubeconfig(pki.admin, "{}:{}".format(*node.service), API_NAME))
    flags = [f"--kubeconfig={kubeconfig}", "--secure-port=0", f"--leader-elect-resource-name={name}"]
    with ExitStack() as stack:
        with node.service_leading_to(master):
            scheduler = node.pod.start(name, KUBE_BIN / "kube-scheduler", *flags)
            stack.callback(scheduler.stop)
            wait_for("a leader", lambda: "successfully acquired" in scheduler.log.read_text(), 60)
        yield scheduler


def still_leads(scheduler: Daemon) -> bool:
    """One that has lost its lease runs on for a while, as it tries to give that up."""
    return scheduler.is_running() and "failed to renew lease" not in scheduler.log.read_text()
