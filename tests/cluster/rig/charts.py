"""What it takes to run the chart on the test cluster, and to see it free a pod."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .box import Box
from .clients import Watcher
from .cluster import Cluster, Master
from .pki import API_NAME
from .pods import SERVICE, Pod, wait_for_service
from .proxy import read_status
from .shell import DIST, KUBE_BIN, REPOSITORY, run, wait_for

HELM, CHART = os.environ["HELM"], REPOSITORY / "deploy/chart"
ADMIN_PORT = 7447


class Desk:
    """Where the operator sits. The controllers that turn a DaemonSet into running pods are there too."""

    def __init__(self, cluster: Cluster, stack: ExitStack) -> None:
        self.host = host = cluster.network.host("desk")
        for node in cluster.api("/api/v1/nodes")["items"]:
            cluster.api(f"/api/v1/nodes/{node['metadata']['name']}", "DELETE")
        controllers = "--controllers=daemonset,garbagecollector,root-ca-cert-publisher"
        flags = [controllers, "--leader-elect=false", f"--root-ca-file={cluster.pki.ca}"]
        stack.callback(cluster.start_controller_manager(host, f"{API_NAME}:6443", *flags).stop)
        kubeconfig = host.folder / "controller-manager.conf"
        flags = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        stack.callback(host.start("scheduler", KUBE_BIN / "kube-scheduler", *flags).stop)
        path = f"PATH={os.path.dirname(HELM)}:{KUBE_BIN}:{DIST}:{os.environ['PATH']}"
        self.enter = [*host.enter, "env", "-C", REPOSITORY, path, f"KUBECONFIG={kubeconfig}"]
        self.enter += [f"SSL_CERT_FILE={cluster.pki.ca}", f"HELM_CACHE_HOME={host.folder}"]

    def run(self, *command: object) -> str:
        return run(*self.enter, *command, timeout=300)


@contextmanager
def freed_from(cluster: Cluster, box: Box, pod: Pod, victim: Master, admin_port: int = ADMIN_PORT) -> Iterator[float]:
    """Parts the node from that master, and gives the time that a pod's idle watch took to be freed."""
    wait_for_service(cluster, box.host, pod)
    watcher = wait_for("a watch on it", lambda: Watcher(cluster, pod, lambda: SERVICE).settle(victim.ip))

    def has_its_flow() -> bool:
        return any(victim.ip in it["address"] and it["flows"] for it in read_status(box.host, admin_port)["backends"])

    wait_for("its flow", has_its_flow)
    with watcher, cluster.network.parted(box.host, victim.host):
        start = time.monotonic()
        yield wait_for("a free watch", lambda: watcher.cut_at)[0] - start
