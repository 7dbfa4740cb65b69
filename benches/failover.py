"""How soon clients leave a master that has failed, and what is cut when none has. Also the list of all parts."""

import itertools
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import aftermath
import fence
import fence_harm
import gray
import node_cost
import probe_profile
import probes
from contenders import OURS, WITNESS
from race import CONTENDERS, Fault, Race, together, visit_for
from report import FOLDER, NEVER, Samples, chart, run_parts, table
from rig.clients import Newcomers, Watcher, Writer
from rig.cluster import Master, stopped
from rig.shell import run


def flows(master: Master) -> set[str]:
    """The nodes' ends of the connections to it, as nftables writes an address and a port."""
    peers = run(*master.host.enter, "ss", "-Htn", "state", "established", "sport", "=", "6443").split()[3::4]
    ends = [peer.removeprefix("[::ffff:").replace("]", "").rsplit(":", 1) for peer in peers]
    return {f"{ip} . {port}" for ip, port in ends if ip.startswith("10.")}


def trial(
    race: Race, samples: Samples, row: str, fault: Callable[[Master, str], Fault], wait: float, *, visit: bool
) -> None:
    with ExitStack() as stack:
        victim = race.start(stack, race.lanes if visit else race.lanes[:2])
        before = flows(victim)
        writers = race.settled(stack, Writer, race.lanes[0], victim)
        watchers = race.settled(stack, Watcher, race.lanes[1], victim)
        visitors = race.clients(Newcomers, race.lanes[2]) if visit else {}
        trouble = fault(victim, ", ".join(flows(victim) - before))
        # A random phase against every contender's checks.
        time.sleep(random.uniform(1, 3))
        with trouble:
            start = time.monotonic()
            visit_for(stack, visitors, 2)
            time.sleep(wait - 2)
            for kind in CONTENDERS:
                served, freed = writers[kind].served_after_cut or NEVER, min(watchers[kind].cut_at, default=NEVER)
                if served == NEVER and writers[kind].served_at > start + wait / 2:
                    # It is not stuck, and has no time to report.
                    print(f"{row}: the fault has missed the writer behind {kind}, so that sample is left out")
                else:
                    samples.add(f"{row}: a writer is served again", kind, served - start)
                samples.add(f"{row}: an idle watch is freed", kind, freed - start)
            for kind, it in visitors.items():
                samples.add(f"{row}: the slowest new connection served", kind, max(it.took, default=NEVER))
                samples.add(f"{row}: new connections not served, of 10", kind, it.opened - len(it.took))


def failover(race: Race, rounds: int) -> str:
    def dead_flows(_: Master, ends: str) -> Fault:
        return race.network.dropping(f"ip saddr . tcp sport {{ {ends} }}", f"ip daddr . tcp dport {{ {ends} }}")

    samples = Samples()
    for _ in range(rounds):
        trial(race, samples, "Master vanishes", lambda master, _: race.network.black_hole(master.host), 8, visit=True)
        trial(race, samples, "apiserver frozen", lambda master, _: stopped(master.apiserver), 8, visit=True)
        trial(race, samples, "One apiserver loses etcd", lambda master, _: master.without_etcd(), 10, visit=False)
        trial(race, samples, "One flow dies", dead_flows, 14, visit=False)
    charted = [row for row in samples.rows if "new connection" not in row and ("writer" in row or "vanishes" in row)]
    (FOLDER / "failover.svg").write_text(chart(samples, charted, CONTENDERS, 14))

    def ratio(row: str) -> str:
        theirs = samples.median(row, WITNESS)
        return "–" if theirs in (0, NEVER) else f"{samples.median(row, OURS) / theirs:.2f}"

    return samples.table(CONTENDERS, ratio=ratio)


def harm(race: Race, rounds: int) -> str:
    lane, network = race.lanes[0], race.network
    faults: dict[str, tuple[Callable[[Master], Fault], float]] = {
        "etcd stalls for 12 s on all": (lambda _: stopped(*(it.etcd for it in race.cluster.masters)), 12),
        "The node's link is down for 3 s": (lambda _: together(*map(network.link_down, lane.values())), 3),
        "10% loss for 30 s": (lambda _: together(*(network.lossy(it, 10) for it in lane.values())), 30),
        "One apiserver pauses for 2 s": (lambda master: stopped(master.apiserver), 2),
        "One master is silent for 0.5 s": (lambda master: network.black_hole(master.host), 0.5),
        "DNS is down for 15 s": (lambda _: together(*map(network.no_dns, lane.values())), 15),
    }
    cuts, failed, opened = (defaultdict[tuple[str, str], int](int) for _ in range(3))
    rounds = -(-rounds // 4)
    for _, (row, (fault, seconds)) in itertools.product(range(rounds), faults.items()):
        with ExitStack() as stack:
            victim = race.start(stack, [lane])
            held = [
                *race.settled(stack, Writer, lane, victim).items(),
                *race.settled(stack, Watcher, lane, victim).items(),
            ]
            visitors = race.clients(Newcomers, lane)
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kube-lifeline-", ignore_cleanup_errors=True) as scratch:
        race = Race(Path(scratch))
        parts: dict[str, Callable[[int], str]] = {
            "failover": partial(failover, race),
            "harm": partial(harm, race),
            "gray": partial(gray.faults, race),
            "slow-links": partial(aftermath.slow_links, race),
            "upgrades": partial(aftermath.upgrades, race),
            "probes": partial(probes.cost, race),
            "probe-profile": partial(probe_profile.profile, race.cluster),
            "node-cost": partial(node_cost.cost, race.cluster),
            "fence": partial(fence.failover, race.cluster),
            "fence-harm": partial(fence_harm.harm, race.cluster),
            "fence-cost": partial(fence.cost, race.cluster),
            "tap-cost": partial(fence.cost_of_the_tap, race.cluster),
        }
        run_parts(parts, rounds=10)
