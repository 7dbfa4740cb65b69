"""What each contender's health checks cost the apiservers."""

import time
from contextlib import ExitStack

from contenders import DIRECT, OURS, TUNED, WITNESS
from race import Race
from report import Samples, figure, table
from rig.clients import Watcher

NODES = 24
SPARSE, FENCED = f"{OURS}, `probe-interval: 5s`", f"{OURS} `--fence`"
# The apiservers' own work comes in cycles of a minute, and kube-lifeline renews a connection every 90 s.
PROBE_SECONDS = {DIRECT: 60, TUNED: 20, WITNESS: 20, OURS: 120, SPARSE: 60, FENCED: 60}


def cost(race: Race, rounds: int) -> str:
    nodes, config = [race.node() for _ in range(NODES)], race.cluster.folder / "sparse.yaml"
    config.write_text("timings: {probe-interval: 5s}")
    flags: dict[str, list[object]] = {SPARSE: ["--config", config], FENCED: ["--fence"]}

    def usage(kind: str) -> float:
        """The milliseconds of CPU that all apiservers use in a second, with one quiet watch from each node."""
        with ExitStack() as stack:
            for node in nodes if kind != DIRECT else []:
                stack.enter_context(race.proxy(OURS if kind in flags else kind, node, *flags.get(kind, [])))
            time.sleep(2)
            for node in nodes:
                stack.enter_context(race.clients(Watcher, {kind: node})[kind])
            time.sleep(3)
            seconds = PROBE_SECONDS[kind]
            before = sum(master.apiserver.cpu_seconds() for master in race.cluster.masters)
            time.sleep(seconds)
            return (sum(master.apiserver.cpu_seconds() for master in race.cluster.masters) - before) / seconds * 1000

    samples, row = Samples(), "apiserver CPU for one node's probes, ms a second"
    for _ in range(-(-rounds // 5)):
        idle = usage(DIRECT)
        for kind in (TUNED, WITNESS, OURS, SPARSE, FENCED):
            samples.add(row, kind, (usage(kind) - idle) / NODES)
    medians = {kind: samples.median(row, kind) for kind in samples.rows[row]}
    rows = [
        [kind, samples.spread(row, kind), *(f"{it / medians[peer]:.2f}" for peer in (TUNED, WITNESS)), figure(it * 5)]
        for kind, it in medians.items()
    ]
    return table(["", row, "ratio to tuned", "ratio to witness", "cores for 5,000 nodes"], rows)
