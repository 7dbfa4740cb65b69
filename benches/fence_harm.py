"""What pods live through in ordinary trouble, on a node with the fence and on one without."""

import signal
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext

from contenders import BASELINE, BASELINE_PROGRAM
from fence import FENCED, UNFENCED
from race import together
from report import table
from rig.cluster import Cluster, Master, stopped
from rig.fairness import full_level, level_of_its_own
from rig.gray import identity_refused_by
from rig.pods import Node
from rig.shell import wait_for
from rig.slow_etcd import DelayingRelay, relayed_etcd
from rig.twins import Tally, pods_on

KINDS = [UNFENCED, BASELINE, FENCED] if BASELINE_PROGRAM else [UNFENCED, FENCED]
# Long enough for a late cut to show.
AFTERWARDS = 6


class Troubles:
    """Each method is one trouble for `victim`, from its start to its end."""

    etcd: DelayingRelay

    def __init__(self, cluster: Cluster, nodes: list[Node]) -> None:
        self.cluster, self.nodes = cluster, nodes

    def silence(self, victim: Master, *spells: float) -> None:
        for seconds in spells:
            self.cluster.network.silence(victim.host, [node.host for node in self.nodes], seconds)
            time.sleep(6 - seconds)

    def pause(self, victim: Master, *spells: float) -> None:
        for seconds in spells:
            with stopped(victim.apiserver):
                time.sleep(seconds)
            time.sleep(6 - seconds)

    def loss(self, _: Master) -> None:
        with together(*(self.cluster.network.lossy(node.host, 20) for node in self.nodes)):
            time.sleep(30)

    def slow_etcd(self, delay: float) -> None:
        self.etcd.delay = delay
        time.sleep(20)
        self.etcd.delay = 0

    def full_queue(self, victim: Master) -> None:
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(level_of_its_own(node, "Queue"))
                time.sleep(1)
                stack.enter_context(full_level(node, victim))
            time.sleep(40)

    def rotation(self, _: Master) -> None:
        for node in self.nodes:
            node.rotate_to(self.cluster.pki.node_identity(node.host.name))
        for master in self.cluster.masters:
            master.issue_certificate(master.pki)
        time.sleep(5)

    def rotation_that_one_master_misses(self, victim: Master) -> None:
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(identity_refused_by(victim, node))
            time.sleep(15)

    def restart(self, victim: Master, away: float) -> None:
        victim.apiserver.send(signal.SIGTERM)
        victim.apiserver.process.wait(100)
        time.sleep(away)
        victim.start_apiserver()
        victim.wait_ready()
        time.sleep(10)

    def replacement(self, victim: Master) -> None:
        cluster = self.cluster
        member = victim.etcd_ids()[0]
        cluster.masters.remove(victim)
        with cluster.network.black_hole(victim.host):
            victim.stop()
            cluster.remove_member(member)
            cluster.add_master()
            cluster.publish()
            time.sleep(20)

    def rows(self) -> dict[str, Callable[[Master], None]]:
        return {
            "A master is silent for 1, 2 and 3 s": lambda victim: self.silence(victim, 1, 2, 3),
            "It is silent for 3 s in every 6, five times": lambda victim: self.silence(victim, *[3] * 5),
            "An apiserver pauses for 1, 2 and 3 s": lambda victim: self.pause(victim, 1, 2, 3),
            "It pauses for 3 s in every 6, five times": lambda victim: self.pause(victim, *[3] * 5),
            "20% loss each way for 30 s": self.loss,
            "One etcd takes 1 s, for 20 s": lambda _: self.slow_etcd(1),
            "One etcd takes 3 s, for 20 s": lambda _: self.slow_etcd(3),
            "The node's queue on a master is full for 40 s": self.full_queue,
            "The kubelet's and the masters' certificates rotate": self.rotation,
            "One master refuses the kubelet's new certificate": self.rotation_that_one_master_misses,
            "An apiserver is restarted, and is away for 20 s": lambda victim: self.restart(victim, 20),
            "A master is terminated and replaced": self.replacement,
        }


def harm(cluster: Cluster, rounds: int) -> str:
    tallies = defaultdict[tuple[str, str], Tally](Tally)
    with ExitStack() as everything, ThreadPoolExecutor() as pool:
        nodes = {kind: everything.enter_context(Node(cluster)) for kind in KINDS}
        if BASELINE_PROGRAM:
            nodes[BASELINE].program = BASELINE_PROGRAM
        list(pool.map(Node.start_kube_proxy, nodes.values()))
        proxied = [node for kind, node in nodes.items() if kind != UNFENCED]
        troubles = Troubles(cluster, list(nodes.values()))

        def trial(row: str, trouble: Callable[[Master], None]) -> None:
            victim = cluster.masters[-1]
            cluster.wait_ready()
            cluster.lead_etcd_elsewhere(victim)
            wait_for("kube-proxy's rules", lambda: all(it.host.has_rule_for(victim.ip) for it in nodes.values()), 90)
            relay: AbstractContextManager[DelayingRelay | None] = (
                relayed_etcd(victim) if "etcd" in row else nullcontext()
            )
            with ExitStack() as stack:
                if etcd := stack.enter_context(relay):
                    troubles.etcd = etcd
                # Fresh proxies, so that no trouble meets a detour that the last has left.
                for node in proxied:
                    stack.callback(node.start().daemon.stop)
                found = {kind: stack.enter_context(pods_on(node, victim)) for kind, node in nodes.items()}
                trouble(victim)
                time.sleep(AFTERWARDS)
            for kind, tally in found.items():
                tallies[row, kind] += tally
            print(row, found, flush=True)

        for _ in range(-(-rounds // 4)):
            for row, trouble in troubles.rows().items():
                trial(row, trouble)

    def cell(it: Tally) -> str:
        return f"{it.cut} of {it.streams} cut; {it.failed} of {it.opened} fail; {it.longest_wait:.1f} s"

    return table(["", *KINDS], [[row, *(cell(tallies[row, kind]) for kind in KINDS)] for row in troubles.rows()])
