"""All three masters are replaced under real kubelets, kube-proxies and controller managers."""

import itertools
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from rig.box import Box
from rig.pki import API_NAME
from rig.pods import Node
from rig.proxy import home_of
from rig.shell import wait_for

STALE_NAME = f"stale.{API_NAME}"
LEASES = "/apis/coordination.k8s.io/v1/namespaces"
DNS_LAG = 8
# An apiserver cannot resume a watch from before its own start. A watcher gets past that with a bookmark, once a minute.
BOOKMARKS = 65


class Observer(threading.Thread):
    """Notes when each Lease update arrives, and each node that is seen not Ready."""

    def __init__(self, cluster, boxes):
        super().__init__(daemon=True)
        self.cluster, self.done = cluster, threading.Event()
        self.arrivals = {box.name: {} for box in boxes}
        self.not_ready = set()
        self.start()

    def run(self):
        def cached(path):
            items = self.cluster.api(f"{path}?resourceVersion=0", timeout=1)["items"]
            return [(item["metadata"]["name"], item) for item in items if item["metadata"]["name"] in self.arrivals]

        while not self.done.wait(0.25):
            with suppress(OSError, RuntimeError):
                for name, lease in cached(f"{LEASES}/kube-node-lease/leases"):
                    self.arrivals[name].setdefault(lease["spec"]["renewTime"], time.monotonic())
                for name, node in cached("/api/v1/nodes"):
                    if not any(it["type"] == "Ready" and it["status"] == "True" for it in node["status"]["conditions"]):
                        self.not_ready.add(name)

    def longest_gap(self, box):
        return max(b - a for a, b in itertools.pairwise([*self.arrivals[box.name].values(), time.monotonic()]))


def relists(box):
    """How often a watcher has listed, and how often an apiserver told one that its version was too old to resume."""
    if isinstance(box, Node):
        logs = [box.kube_proxy.log, *box.pod.folder.glob("controller-manager.log")]
        journal = "".join(log.read_text() for log in logs)
    else:
        journal = box.journal("kubelet") + box.journal("kube-proxy")
    return len(re.findall("Listing and watching", journal)), len(re.findall("too old resource version", journal))


def time_to_rules(cluster, boxes, pool):
    """Makes a Service, and gives for each box the future time that its kube-proxy takes to have a rule for it."""

    def make():
        service = {"metadata": {"generateName": "after-fault-"}, "spec": {"ports": [{"port": 80}]}}
        return cluster.api("/api/v1/namespaces/default/services", "POST", service, timeout=3)["spec"]["clusterIP"]

    ip, made = wait_for("new Service", make), time.monotonic()

    def seen(box):
        with suppress(TimeoutError):
            wait_for("rule", lambda: box.host.has_rule_for(ip), 30, every=0.5)
        return time.monotonic() - made

    return {box: pool.submit(seen, box) for box in boxes}


def start_nodes(cluster, stack, pool):
    """One behind the proxy; one behind it with kube-proxy 1.18 and DNS that is never updated; and the control."""
    cluster.network.publish(STALE_NAME, [master.ip for master in cluster.masters])
    proxied, stale, direct = boxes = [stack.enter_context(Box(cluster)) for _ in range(3)]

    def start(box):
        box.start_node()
        if box is not direct:
            box.install(*(["--upstream", STALE_NAME, "--fence=false"] if box is stale else []))
        box.start_kube_proxy(f"{API_NAME}:6443" if box is direct else "127.0.0.1:6443", API_NAME, old=box is stale)
        box.wait_for_lease()

    list(pool.map(start, boxes))
    return proxied, stale, direct


def start_fenced_nodes(cluster, stack, pool):
    """Their kube-proxies dial the masters' name: 1.34, 1.18, and a control with no fence."""
    current, old, control = nodes = [
        stack.enter_context(Node(cluster, mode=mode)) for mode in ("nftables", "1.18", "nftables")
    ]
    list(pool.map(lambda node: node.start_kube_proxy() if node is control else node.start(), nodes))
    return current, old, control


def elect_in_pod(cluster, stack, node):
    """A real leader that holds its lease through the Service. It exits when it loses that."""
    flags = [f"--leader-elect-resource-name={node.host.name}", "--controllers=podgc", "--vmodule=reflector=4"]
    leader = cluster.start_controller_manager(node.pod, "{}:{}".format(*node.service), *flags)
    stack.callback(leader.stop)
    return leader


def is_leading(manager):
    return "successfully acquired" in manager.log.read_text()


@pytest.mark.parametrize(
    ("ending", "flags", "pause"),
    [
        pytest.param("black hole", {}, 5, id="hurried"),
        pytest.param("black hole", {}, BOOKMARKS, id="paced", marks=pytest.mark.by_hand),
        pytest.param("SIGTERM", {}, BOOKMARKS, id="SIGTERM", marks=pytest.mark.by_hand),
        pytest.param("SIGTERM", {"shutdown_delay_duration": "15s"}, BOOKMARKS, id="delayed", marks=pytest.mark.by_hand),
    ],
)
def test_a_roll_of_all_masters(request, cluster, figure, ending, flags, pause):
    roll = f"{request.node.callspec.id} roll"
    for master in cluster.masters if flags else []:
        master.apiserver.stop()
        master.start_apiserver(**flags)
    cluster.wait_ready()
    with ExitStack() as stack, ThreadPoolExecutor(18) as pool:
        proxied, stale, direct = boxes = start_nodes(cluster, stack, pool)
        manager = cluster.start_controller_manager(proxied.host, "127.0.0.1:6443")
        stack.callback(manager.stop)
        fenced, fenced_old, unfenced = nodes = start_fenced_nodes(cluster, stack, pool)
        in_pod, in_unfenced_pod = (elect_in_pod(cluster, stack, node) for node in (fenced, unfenced))
        wait_for("leaders", lambda: all(map(is_leading, (manager, in_pod, in_unfenced_pod))), 90)
        observer = Observer(cluster, boxes)
        stack.callback(observer.done.set)
        time.sleep(5)
        before = {box: relists(box) for box in (proxied, stale, fenced, fenced_old)}

        rules, remaining = [], list(cluster.masters)
        for turn in range(3):
            # The proxied node's home goes first, and as etcd's leader.
            home = home_of(cluster, proxied.host)
            old = home if home in remaining else remaining[0]
            remaining.remove(old)
            (cluster.lead_etcd_elsewhere if turn else cluster.lead_etcd_from)(old)
            member = old.etcd_ids()[0]
            cluster.masters.remove(old)
            if ending == "black hole":
                stack.enter_context(cluster.network.black_hole(old.host))
                old.stop()
                rules.append(time_to_rules(cluster, [*boxes, *nodes], pool))
            else:
                old.apiserver.send(signal.SIGTERM)
                rules.append(time_to_rules(cluster, [*boxes, *nodes], pool))
                old.apiserver.process.wait(100)
                old.stop()
            cluster.remove_member(member)
            cluster.add_master(**flags)
            time.sleep(DNS_LAG)
            cluster.publish()
            time.sleep(pause if turn < 2 else 5)
        direct.wait_for_lease(70)

        for box, label in ((proxied, "proxied node"), (stale, "stale DNS, kube-proxy 1.18")):
            figure(f"{roll}, {label}: longest Lease gap", observer.longest_gap(box), 15, limit=20)
            figure(f"{roll}, {label}: slowest Service rule", max(it[box].result() for it in rules), 10, limit=15)
        for node, label in ((fenced, "fenced node"), (fenced_old, "fenced node, kube-proxy 1.18")):
            figure(f"{roll}, {label}: slowest Service rule", max(it[node].result() for it in rules), 10, limit=15)
        assert in_pod.is_running(), "the leader behind the fence lost its lease"
        assert observer.not_ready <= {direct.name}
        leader = cluster.api(f"{LEASES}/kube-system/leases/kube-controller-manager")["spec"]
        assert manager.is_running() and leader["holderIdentity"].startswith(proxied.name)
        if ending == "black hole":
            gap, rule = observer.longest_gap(direct), max(it[direct].result() for it in rules)
            figure.note(
                f"{roll}, control with no proxy: longest Lease gap {gap:.1f} s, slowest Service rule {rule:.1f} s or more"
            )
            assert gap > 15 and rule > 15, "the control did not stall, so this run proves nothing"
            rule = max(it[unfenced].result() for it in rules)
            figure.note(
                f"{roll}, control with no fence: slowest Service rule {rule:.1f} s or more, and the leader lost"
            )
            assert rule > 15 and not in_unfenced_pod.is_running(), "the control did not stall"
        for box, (listed, expired) in before.items():
            now_listed, now_expired = relists(box)
            figure.note(
                f"{roll}, {box.host.name}: {now_listed - listed} re-lists, {now_expired - expired} of them on a 410"
            )
            assert listed and now_listed - listed <= (now_expired - expired if pause < BOOKMARKS else 0)
