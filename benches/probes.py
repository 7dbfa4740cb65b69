"""What each contender's health checks cost the apiservers.

The apiservers' own work is several times the probes', and the machine's speed drifts. So every contender's proxies
stay up, and take short turns: all but one contender's are stopped, and in one turn all are.
"""

import random
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from contenders import BASELINE, DIRECT, OURS, PROXIES, TUNED, WITNESS
from race import Race
from report import Samples, figure, table
from rig.clients import Watcher
from rig.shell import Daemon

NODES = 24
SETTLES_IN, TURN = 1, 4
USAGE = "ms a second"


@contextmanager
def resumed(proxies: list[Daemon]) -> Iterator[None]:
    for proxy in proxies:
        proxy.send(signal.SIGCONT)
    try:
        yield
    finally:
        for proxy in proxies:
            proxy.send(signal.SIGSTOP)


def start_fleet(race: Race, stack: ExitStack, kind: str, *flags: str) -> list[Daemon]:
    """Leaves the proxies stopped. Those whose checks depend on their clients have one quiet watch each."""
    nodes = [race.node() for _ in range(NODES)]
    proxies = [stack.enter_context(race.proxy(kind, node, *flags)) for node in nodes]
    for proxy in proxies:
        stack.callback(proxy.send, signal.SIGCONT)
    with resumed(proxies):
        time.sleep(2)
        for node in nodes if kind in (OURS, BASELINE) else []:
            stack.enter_context(Watcher(race.cluster, node))
        time.sleep(3)
    return proxies


def cost(race: Race, rounds: int) -> str:
    def used() -> float:
        return sum(master.apiserver.cpu_seconds() for master in race.cluster.masters)

    samples = Samples()
    with ExitStack() as stack:
        fleets = {DIRECT: [], **{kind: start_fleet(race, stack, kind) for kind in (TUNED, WITNESS)}}
        for kind in [each for each in PROXIES if each in (BASELINE, OURS)]:
            fleets[kind] = start_fleet(race, stack, kind)
            fleets[f"{kind} `--fence`"] = start_fleet(race, stack, kind, "--fence")
        for _ in range(rounds * 2):
            for name in random.sample(list(fleets), len(fleets)):
                with resumed(fleets[name]):
                    time.sleep(SETTLES_IN)
                    before = used()
                    time.sleep(TURN)
                    samples.add(USAGE, name, (used() - before) / TURN * 1000 / NODES)

    idle = samples.rows[USAGE].pop(DIRECT)
    extra = {name: [a - b for a, b in zip(each, idle, strict=True)] for name, each in samples.rows[USAGE].items()}
    means = {name: statistics.mean(each) for name, each in extra.items()}

    def row(name: str) -> list[str]:
        error = statistics.stdev(extra[name]) / len(idle) ** 0.5
        mean = means[name]
        return [name, f"{figure(mean)} ±{error:.2f}", f"{mean / means[TUNED]:.2f}", figure(mean * 5)]

    return table(
        ["", f"apiserver CPU for one node, {USAGE}", "ratio to tuned", "cores for 5,000 nodes"], map(row, means)
    )
