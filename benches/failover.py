"""Each fault of the promises, on real apiservers. All contenders meet the same fault at the same moment."""

import itertools
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from contenders import DIRECT, OURS, PROXIES, TUNED, running
from report import FOLDER, NEVER, Samples, chart, figure, run_parts, table
from rig.clients import PROXY, Client, Newcomers, Watcher, Writer
from rig.cluster import Cluster, Master, stopped
from rig.network import Host
from rig.pki import API_NAME
from rig.proxy import home_of
from rig.shell import run

C = TypeVar("C", bound=Client)
Lane = dict[str, Host]
Fault = AbstractContextManager[object]

CONTENDERS = [DIRECT, *PROXIES]
NODES = 24
SPARSE = f"{OURS}, `probe-interval: 5s`"


@contextmanager
def together(*faults: Fault) -> Iterator[None]:
    with ExitStack() as stack, ThreadPoolExecutor(len(faults)) as pool:
        list(pool.map(stack.enter_context, faults))
        yield


def visit_for(stack: ExitStack, visitors: dict[str, Newcomers], seconds: float) -> None:
    """The last visits may go on until `stack` closes."""
    for newcomers in visitors.values():
        stack.enter_context(newcomers)
    time.sleep(seconds)
    for newcomers in visitors.values():
        newcomers.done.set()


class Race:
    def __init__(self, folder: Path) -> None:
        # HAProxy's checks are anonymous.
        self.cluster = Cluster(folder, anonymous_auth="true")
        self.network = self.cluster.network
        # Each kind of client has proxies of its own, so that none is helped by what another finds out.
        self.lanes = [{kind: self.node() for kind in CONTENDERS} for _ in range(3)]

    def node(self) -> Host:
        host, pki = self.network.host("node"), self.cluster.pki
        (host.folder / "kubelet.conf").write_text(pki.kubeconfig(pki.node_identity(host.name)))
        return host

    def proxy(self, kind: str, host: Host, *flags: object) -> Fault:
        return running(kind, host, API_NAME, [master.ip for master in self.cluster.masters], *flags)

    def start(self, stack: ExitStack, lanes: list[Lane]) -> Master:
        """Starts fresh proxies, and gives the master that is to fail: kube-lifeline's home."""
        self.cluster.wait_ready()
        for lane, kind in itertools.product(lanes, PROXIES):
            stack.enter_context(self.proxy(kind, lane[kind]))
        time.sleep(2)
        victim = home_of(self.cluster, lanes[0][OURS])
        self.cluster.lead_etcd_elsewhere(victim)
        return victim

    def clients(self, kind: type[C], lane: Lane) -> dict[str, C]:
        masters = itertools.cycle([(master.ip, 6443) for master in self.cluster.masters])
        return {
            name: kind(self.cluster, host, masters.__next__ if name == DIRECT else lambda: PROXY)
            for name, host in lane.items()
        }

    def settled(self, stack: ExitStack, kind: type[C], lane: Lane, on: Master) -> dict[str, C]:
        clients = self.clients(kind, lane)
        for client in clients.values():
            stack.enter_context(client.settle(on.ip))
        return clients

    def flows(self, master: Master) -> set[str]:
        """The nodes' ends of the connections to it, as nftables writes an address and a port."""
        peers = run(*master.host.enter, "ss", "-Htn", "state", "established", "sport", "=", "6443").split()[3::4]
        ends = [peer.removeprefix("[::ffff:").replace("]", "").rsplit(":", 1) for peer in peers]
        return {f"{ip} . {port}" for ip, port in ends if ip.startswith("10.")}

    def trial(
        self, samples: Samples, row: str, fault: Callable[[Master, str], Fault], wait: float, visit: bool
    ) -> None:
        with ExitStack() as stack:
            victim = self.start(stack, self.lanes if visit else self.lanes[:2])
            before = self.flows(victim)
            writers = self.settled(stack, Writer, self.lanes[0], victim)
            watchers = self.settled(stack, Watcher, self.lanes[1], victim)
            visitors = self.clients(Newcomers, self.lanes[2]) if visit else {}
            trouble = fault(victim, ", ".join(self.flows(victim) - before))
            # A random phase against every contender's checks.
            time.sleep(random.uniform(1, 3))
            with trouble:
                start = time.monotonic()
                visit_for(stack, visitors, 2)
                time.sleep(wait - 2)
                for kind in CONTENDERS:
                    served, freed = writers[kind].served_after_cut or NEVER, min(watchers[kind].cut_at, default=NEVER)
                    samples.add(f"{row}: a writer is served again", kind, served - start)
                    samples.add(f"{row}: an idle watch is freed", kind, freed - start)
                for kind, it in visitors.items():
                    samples.add(f"{row}: the slowest new connection served", kind, max(it.took, default=NEVER))
                    samples.add(f"{row}: new connections not served, of 10", kind, it.opened - len(it.took))

    def failover(self, rounds: int) -> str:
        def dead_flows(_: Master, ends: str) -> Fault:
            return self.network.dropping(f"ip saddr . tcp sport {{ {ends} }}", f"ip daddr . tcp dport {{ {ends} }}")

        samples = Samples()
        for _ in range(rounds):
            self.trial(samples, "Master vanishes", lambda it, _: self.network.black_hole(it.host), 8, True)
            self.trial(samples, "apiserver frozen", lambda it, _: stopped(it.apiserver), 8, True)
            self.trial(samples, "One apiserver loses etcd", lambda it, _: it.without_etcd(), 10, False)
            self.trial(samples, "One flow dies", dead_flows, 14, False)
        charted = [
            row for row in samples.rows if "new connection" not in row and ("writer" in row or "vanishes" in row)
        ]
        (FOLDER / "failover.svg").write_text(chart(samples, charted, CONTENDERS, 14))

        def ratio(row: str) -> str:
            theirs = samples.median(row, TUNED)
            return "–" if theirs in (0, NEVER) else f"{samples.median(row, OURS) / theirs:.2f}"

        return samples.table(CONTENDERS, ratio=ratio)

    def harm(self, rounds: int) -> str:
        lane, network = self.lanes[0], self.network
        faults: dict[str, tuple[Callable[[Master], Fault], float]] = {
            "etcd stalls for 12 s on all": (lambda _: stopped(*(it.etcd for it in self.cluster.masters)), 12),
            "The node's link is down for 3 s": (lambda _: together(*map(network.link_down, lane.values())), 3),
            "10% loss for 30 s": (lambda _: together(*(network.lossy(it, 10) for it in lane.values())), 30),
            "One apiserver pauses for 2 s": (lambda it: stopped(it.apiserver), 2),
            "DNS is down for 15 s": (lambda _: together(*map(network.no_dns, lane.values())), 15),
        }
        cuts, failed, opened = (defaultdict[tuple[str, str], int](int) for _ in range(3))
        rounds = -(-rounds // 4)
        for _, (row, (fault, seconds)) in itertools.product(range(rounds), faults.items()):
            with ExitStack() as stack:
                victim = self.start(stack, [lane])
                held = [
                    *self.settled(stack, Writer, lane, victim).items(),
                    *self.settled(stack, Watcher, lane, victim).items(),
                ]
                visitors = self.clients(Newcomers, lane)
                with ExitStack() as visits, fault(victim):
                    visit_for(visits, visitors, seconds)
                time.sleep(4)
                for kind, client in held:
                    cuts[row, kind] += bool(client.cut_at)
                for kind, newcomers in visitors.items():
                    failed[row, kind] += len(newcomers.failures)
                    opened[row, kind] += newcomers.opened

        def cell(at: tuple[str, str]) -> str:
            return f"{cuts[at]} of {2 * rounds} cut; {failed[at]} of {opened[at]} fail"

        return table(["", *CONTENDERS], [[row, *(cell((row, kind)) for kind in CONTENDERS)] for row in faults])

    def probes(self, rounds: int) -> str:
        nodes, config = [self.node() for _ in range(NODES)], self.cluster.folder / "sparse.yaml"
        config.write_text("timings: {probe-interval: 5s}")

        def cost(kind: str) -> float:
            """The milliseconds of CPU that all apiservers use in a second, with one quiet watch from each node."""
            with ExitStack() as stack:
                for node in nodes if kind != DIRECT else []:
                    stack.enter_context(
                        self.proxy(OURS, node, "--config", config) if kind == SPARSE else self.proxy(kind, node)
                    )
                time.sleep(2)
                for node in nodes:
                    stack.enter_context(self.clients(Watcher, {kind: node})[kind])
                time.sleep(3)
                before = sum(master.apiserver.cpu_seconds() for master in self.cluster.masters)
                time.sleep(20)
                return (sum(master.apiserver.cpu_seconds() for master in self.cluster.masters) - before) / 20 * 1000

        samples, row = Samples(), "apiserver CPU for one node's probes, ms a second"
        for _ in range(-(-rounds // 4)):
            idle = cost(DIRECT)
            for kind in (TUNED, OURS, SPARSE):
                samples.add(row, kind, (cost(kind) - idle) / NODES)
        medians = {kind: samples.median(row, kind) for kind in samples.rows[row]}
        rows = [
            [kind, samples.spread(row, kind), f"{it / medians[TUNED]:.2f}", figure(it * 5)]
            for kind, it in medians.items()
        ]
        return table(["", row, "ratio", "cores for 5,000 nodes"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kube-lifeline-", ignore_cleanup_errors=True) as scratch:
        race = Race(Path(scratch))
        run_parts({"failover": race.failover, "harm": race.harm, "probes": race.probes}, rounds=10)
