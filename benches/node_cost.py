"""What a node pays in all after `install`: the proxy, the mirror and the fence's helper."""

import time

from report import figure, table
from rig.box import Box
from rig.cluster import Cluster
from rig.pki import API_NAME
from rig.pods import SERVICE, Pod, wait_for_service

# For the first looks at the node's connections, which are not repeated so soon.
SETTLES_IN = 20


def cost(cluster: Cluster, rounds: int) -> str:
    """Beside a real kubelet, kube-proxy and one pod, on a quiet cluster."""
    with Box(cluster) as box:
        box.start_node().start_kube_proxy(f"{API_NAME}:6443")
        wait_for_service(cluster, box.host, Pod(box.host), SERVICE)
        box.install()
        box.wait_until_status_says()
        time.sleep(SETTLES_IN)
        proxy = box.main_pid("kube-lifeline")
        helper = int(box.run("pgrep", "--parent", proxy))
        processes = {"proxy": proxy, "helper": helper, "mirror": box.main_pid("kube-lifeline-mirror")}

        def cpu_seconds(pid: int) -> float:
            # From `stat`, which unlike `schedstat` keeps the time of threads that have ended.
            fields = box.run("cat", f"/proc/{pid}/stat").rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / 100

        def mebibytes(pid: int, kind: str) -> float:
            return int(box.run("grep", f"^{kind}:", f"/proc/{pid}/smaps_rollup").split()[1]) / 1024

        before, seconds = {name: cpu_seconds(pid) for name, pid in processes.items()}, rounds * 12
        time.sleep(seconds)
        rows = {
            "PSS, MiB": [mebibytes(pid, "Pss") for pid in processes.values()],
            "Of that, heap and stack": [mebibytes(pid, "Pss_Anon") for pid in processes.values()],
            "CPU, ms a second": [(cpu_seconds(pid) - before[name]) / seconds * 1000 for name, pid in processes.items()],
        }
    return table(["", *processes, "in all"], [[row, *map(figure, [*each, sum(each)])] for row, each in rows.items()])
