"""Where the probes' cost comes from: the price of each kind, and how many of each a node sends."""

import random
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack

from report import Samples, figure, table
from rig.clients import Watcher
from rig.cluster import Cluster, Master
from rig.http2 import FROM_ETCD, Http2, NodeClient
from rig.network import Host
from rig.proxy import Proxy
from rig.session import Session

# As the metric probes_sent_total names them.
KINDS = ["ping", "readyz", "read", "handshake", "eof", "syn"]
NOTHING, PRICE = "nothing", "ms each"
QUIET, BUSY, FENCED = "quiet", "busy", "quiet, with the fence"
PROBES_IN_A_SAMPLE, BETWEEN_PROBES = 40, 0.05
# The proxy renews a connection this often.
COUNTED_FOR = 90


def imitations(cluster: Cluster, node: Host, master: Master) -> dict[str, Callable[[], object]]:
    """Something to call for each kind of probe."""
    address, tls = (master.ip, 6443), cluster.context(signed_in=False)
    tls.load_cert_chain(cluster.pki.node_identity(node.name))
    tls.set_alpn_protocols(["h2"])
    kept = Http2(Session(node, address, tls))

    def handshake() -> None:
        with Session(node, address, tls) as session:
            new = Http2(session)
            new.finish(new.start("/readyz?exclude=etcd&exclude=etcd-readiness"))

    def eof() -> None:
        with node.socket() as client:
            client.connect(address)
            client.shutdown(socket.SHUT_WR)
            client.recv(1)

    def syn() -> None:
        with node.socket() as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.connect(address)

    return {
        NOTHING: lambda: None,
        "ping": kept.ping,
        "readyz": lambda: kept.finish(kept.start("/readyz?verbose")),
        "read": lambda: kept.finish(kept.start(FROM_ETCD)),
        "handshake": handshake,
        "eof": eof,
        "syn": syn,
    }


def prices(cluster: Cluster, rounds: int) -> dict[str, float]:
    """The milliseconds of an apiserver's CPU, beyond what it uses when it is left alone."""
    samples, node = Samples(), cluster.network.host("node")
    senders = [imitations(cluster, node, master) for master in cluster.masters]
    for _ in range(rounds):
        for kind in random.sample([NOTHING, *KINDS], len(KINDS) + 1):
            before, start = [master.apiserver.cpu_seconds() for master in cluster.masters], time.monotonic()
            turns = senders * PROBES_IN_A_SAMPLE
            for turn, sender in enumerate(turns, 1):
                sender[kind]()
                time.sleep(max(0, start + turn * BETWEEN_PROBES / len(senders) - time.monotonic()))
            for master, used in zip(cluster.masters, before, strict=True):
                samples.add(PRICE, kind, (master.apiserver.cpu_seconds() - used) / PROBES_IN_A_SAMPLE * 1000)
    return {kind: samples.median(PRICE, kind) - samples.median(PRICE, NOTHING) for kind in KINDS}


def rates(cluster: Cluster) -> dict[str, dict[str, float]]:
    """How many of each kind a node sends in a second. A busy client has a watch, and makes ten requests a second."""
    with ExitStack() as stack:
        flags = {QUIET: [], BUSY: [], FENCED: ["--fence"]}
        nodes = {name: stack.enter_context(Proxy(cluster, *each)).start() for name, each in flags.items()}
        for name in (QUIET, FENCED):
            stack.enter_context(Watcher(cluster, nodes[name].host))
        stack.enter_context(NodeClient(cluster, nodes[BUSY].host, every=0.1).signed_in_with(nodes[BUSY].identity))
        time.sleep(3)

        def sent(node: Proxy, kind: str) -> float:
            return node.metric(f'probes_sent_total{{kind="{kind}"}}')

        before = {(name, kind): sent(node, kind) for name, node in nodes.items() for kind in KINDS}
        time.sleep(COUNTED_FOR)
        result = {
            name: {kind: (sent(node, kind) - before[name, kind]) / COUNTED_FOR for kind in KINDS}
            for name, node in nodes.items()
        }
    for each in result.values():
        # One PING goes out with each request, and wakes the apiserver no further.
        each["ping"] = max(0, each["ping"] - each["readyz"] - each["read"])
    return result


def profile(cluster: Cluster, rounds: int) -> str:
    price, rate = prices(cluster, -(-rounds // 2)), rates(cluster)
    rows = [[kind, f"{price[kind]:.2f}", *(f"{each[kind]:.2f}" for each in rate.values())] for kind in KINDS]
    totals = [figure(sum(each[kind] * price[kind] for kind in KINDS)) for each in rate.values()]
    head = ["", PRICE, *(f"a second, {name}" for name in rate)]
    return table(head, [*rows, ["ms a second, at those prices", "", *totals]])
