"""Clients that do not go through the relay, on a node with the fence and on one without."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from data_path import LOAD, load
from report import NEVER, Samples
from rig.clients import Newcomers, Writer
from rig.cluster import Cluster, Master, stopped
from rig.data_paths import BridgePlugin
from rig.ebpf import TcAndRedirects
from rig.plugged import PluggedNode
from rig.pods import Node
from rig.shell import wait_for
from rig.twins import twins

UNFENCED, FENCED = "no fence", "fence"
KINDS = [UNFENCED, FENCED]
PLACES = {"pod": "a pod's", "host process": "a host process's"}
WAIT = 12
CONNECTIONS = 2000


@contextmanager
def two_nodes(cluster: Cluster) -> Iterator[dict[str, Node]]:
    with twins(cluster) as (fenced, unfenced):
        yield {UNFENCED: unfenced, FENCED: fenced}


def trial(
    cluster: Cluster,
    nodes: dict[str, Node],
    samples: Samples,
    row: str,
    fault: Callable[[Master], AbstractContextManager[None]],
    *,
    writer_on_relay: bool = False,
) -> None:
    victim = random.choice(cluster.masters)
    cluster.wait_ready()
    cluster.lead_etcd_elsewhere(victim)
    wait_for("kube-proxy's rules", lambda: all(node.host.has_rule_for(victim.ip) for node in nodes.values()), 60)
    # A fresh proxy, since one that has just evicted a master is slower to evict another.
    nodes[FENCED].daemon.stop()
    nodes[FENCED].start()
    with ExitStack() as stack:
        held = {kind: stack.enter_context(node.clients_on(victim, *PLACES)) for kind, node in nodes.items()}
        if writer_on_relay:
            stack.enter_context(Writer(cluster, nodes[FENCED].host).settle(victim.ip))
        # A random phase against the probes.
        time.sleep(random.uniform(1, 3))
        with fault(victim):
            start = time.monotonic()
            time.sleep(2)
            visitors = {kind: Newcomers(cluster, node.pod, node.by_service) for kind, node in nodes.items()}
            for newcomers in visitors.values():
                stack.enter_context(newcomers)
            time.sleep(2)
            for newcomers in visitors.values():
                newcomers.done.set()
            time.sleep(WAIT - 4)
            for kind in KINDS:
                for place, (writer, watcher) in held[kind].items():
                    served, freed = writer.served_after_cut or NEVER, min(watcher.cut_at, default=NEVER)
                    samples.add(f"{row}: {PLACES[place]} writer is served again", kind, served - start)
                    samples.add(f"{row}: {PLACES[place]} idle watch is freed", kind, freed - start)
                lost = visitors[kind].opened - len(visitors[kind].took)
                samples.add(f"{row}: later connections to the Service not served, of 10", kind, lost)


def failover(cluster: Cluster, rounds: int) -> str:
    samples = Samples()
    with two_nodes(cluster) as nodes:
        for _ in range(rounds):
            trial(cluster, nodes, samples, "Master vanishes", lambda master: cluster.network.black_hole(master.host))
            trial(cluster, nodes, samples, "apiserver frozen", lambda master: stopped(master.apiserver))
            trial(cluster, nodes, samples, "One apiserver loses etcd", Master.without_etcd)
            trial(cluster, nodes, samples, "The same, with a relayed writer", Master.without_etcd, writer_on_relay=True)
    # An apiserver that has lost etcd can find one of its connections dead for this long, and fail the next part.
    time.sleep(20)
    return samples.table(KINDS)


def cost(cluster: Cluster, rounds: int) -> str:
    """What a pod's traffic to another host pays, while all is well."""
    samples, server = Samples(), cluster.network.host("server")
    address = f"{server.ip}:6443"
    with two_nodes(cluster) as nodes, ExitStack() as stack:
        stack.callback(server.start("serve", LOAD, "serve", address, server.folder).stop)
        wait_for("the server", (server.folder / "ca.crt").exists)
        for _ in range(3 * rounds):
            for kind in random.sample(KINDS, len(KINDS)):
                pod = nodes[kind].pod
                samples.add("A pod's throughput, GB/s", kind, load(pod, "bulk", address, 1, 0.5)[0] / 0.5e9)
                start = time.monotonic()
                load(pod, "connect", address, CONNECTIONS)
                samples.add("A pod's new connections a second", kind, CONNECTIONS / (time.monotonic() - start))
                # Or the table would fill with closed connections.
                nodes[kind].host.run("conntrack", "--delete", "--dst", server.ip)
    return samples.table(KINDS, ratio=lambda row: samples.quartiles_of_ratios(row, FENCED, UNFENCED))


def cost_of_the_tap(cluster: Cluster, rounds: int) -> str:
    """What a pod's bulk transfer to another host pays, while its node has lost a master."""
    samples, server = Samples(), cluster.network.host("server")
    address = f"{server.ip}:6443"
    with ExitStack() as stack:
        stack.callback(server.start("serve", LOAD, "serve", address, server.folder).stop)
        wait_for("the server", (server.folder / "ca.crt").exists)
        for row, path in (("Through netfilter, GB/s", BridgePlugin), ("By eBPF redirects, GB/s", TcAndRedirects)):
            with PluggedNode(cluster, path) as fenced, PluggedNode(cluster, path) as unfenced:
                pods = {FENCED: fenced.start().pod, UNFENCED: unfenced.start_kube_proxy().pod}
                with cluster.network.parted(fenced.host, cluster.masters[0].host):
                    wait_for("a rejection", fenced.dead)
                    for _ in range(3 * rounds):
                        for kind in random.sample(KINDS, len(KINDS)):
                            samples.add(row, kind, load(pods[kind], "bulk", address, 1, 0.5)[0] / 0.5e9)
                    assert fenced.has_tap()
    return samples.table(KINDS, ratio=lambda row: samples.quartiles_of_ratios(row, FENCED, UNFENCED))
