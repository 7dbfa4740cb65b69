"""The fence fails open, holds no more privilege than it must, and says when it cannot work."""

import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from rig.box import Box
from rig.cgroups import frozen, joining, scratch_cgroup
from rig.clients import PROXY, Watcher
from rig.pods import Node, ruleset
from rig.proxy import Proxy, read_status
from rig.sandboxed import BPF, NET_ADMIN, NET_RAW, capabilities
from rig.session import Session
from rig.shell import LIFELINE, wait_for

DAC_READ_SEARCH, NET_BIND_SERVICE = 1 << 2, 1 << 10


def capabilities_of(pid):
    return capabilities("".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")))


@contextmanager
def fencing(cluster, node):
    """Only this node loses a master, so kube-proxy keeps it as an endpoint."""
    victim = cluster.masters[0]
    with cluster.network.parted(node.host, victim.host):
        wait_for("the fence", lambda: node.dead() == [victim.ip])
        yield victim


def has_table(node):
    return "kube-lifeline" in ruleset(node.host, "tables")


def relay_serves(cluster, host):
    with Session(host, PROXY, cluster.context()) as session:
        return session.request("/version")[0] == 200


def only_the_helper_may_touch_the_network_and_both_outlive_a_reload(cluster):
    with Node(cluster) as node:
        node.start()
        assert capabilities_of(node.daemon.process.pid) == DAC_READ_SEARCH | NET_BIND_SERVICE
        assert capabilities_of(node.helper()) == NET_ADMIN | NET_RAW | BPF
        assert node.host.run("ss", "-Hlx", "state", "listening") == ""
        for pid in node.daemon.pids():
            os.kill(pid, signal.SIGHUP)
        with fencing(cluster, node):
            assert node.fence()["active"]
            (node.host.folder / "ruleset.log").write_text(ruleset(node.host, "table", "inet", "kube-lifeline"))
        wait_for("a healthy node", lambda: node.command("status")[0] == 0)
        code, output = node.command("doctor", *node.flags)
        assert code == 0 and "pods are freed and detoured, by nftables" in output, output


def no_rule_outlives_sigkill(cluster):
    with Node(cluster) as node:
        # Whoever adopts the helper is in the proxy's session or, as under systemd, in another.
        for prefix in ([], ["setsid"]):
            node.start(3, *prefix)
            with fencing(cluster, node):
                # A stopped helper cannot notice that its channel has closed.
                os.kill(node.helper(), signal.SIGSTOP)
                node.daemon.stop(signal.SIGKILL)
                wait_for("no table", lambda: not has_table(node), 5)

        node.start()
        with fencing(cluster, node):
            os.kill(node.helper(), signal.SIGKILL)
            wait_for("no table", lambda: not has_table(node), 5)
        wait_for("word of it", lambda: "its helper is not running" in node.command("status")[1], 5)
        assert node.fence()["fenced"] == [] and relay_serves(cluster, node.host)
        with Session(node.host, ("127.0.0.1", 7446), None) as admin:
            assert admin.request("/livez/fence")[0] == 503


def no_rule_outlives_sigkill_though_the_helper_is_only_about_to_stop(cluster):
    """On a busy node SIGSTOP waits until the helper next runs. The freezer makes it wait every time."""
    with scratch_cgroup() as cgroup, Node(cluster) as node:
        # As under systemd, whoever adopts the helper is in another session.
        node.start(3, *joining(cgroup), "setsid")
        with fencing(cluster, node):
            with frozen(cgroup):
                os.kill(node.helper(), signal.SIGSTOP)
                node.daemon.stop(signal.SIGKILL)
            wait_for("no table", lambda: not has_table(node), 5)


def nothing_matches_3_s_after_sigstop_and_a_master_that_has_recovered_meanwhile_keeps_its_clients(cluster, figure):
    with Node(cluster) as node:
        node.start()
        for name, pid in (("proxy", node.daemon.process.pid), ("helper", node.helper())):
            with fencing(cluster, node) as victim:
                assert "timeout 2s500ms" in ruleset(node.host, "set", "inet", "kube-lifeline", "lease")
                os.kill(pid, signal.SIGSTOP)
                start = time.monotonic()
                wait_for("an end of the lease", lambda: not node.dead(), 10, every=0.02)
                figure(f"fence, SIGSTOP of the {name}: nothing matches", time.monotonic() - start, 3)
            time.sleep(1)
            with Watcher(cluster, node.pod, node.by_service).settle(victim.ip) as watcher:
                os.kill(pid, signal.SIGCONT)
                time.sleep(4)
                assert watcher.cut_at == [] and node.fence()["active"]
            node.wait_usable()


def a_flush_and_a_restart_of_kube_proxy_break_nothing(cluster):
    for mode in ("nftables", "iptables"):
        with Node(cluster, mode=mode) as node:
            node.start()
            with fencing(cluster, node) as victim:
                node.host.run("nft", "flush", "ruleset")
                assert ruleset(node.host, "tables") == "table inet kube-lifeline\n" and node.dead() == [victim.ip]
                node.pod.masquerade()
                node.kube_proxy.stop()
                node.start_kube_proxy()
                assert [node.visit_service() for _ in range(12)] == [200] * 12
            wait_for("an empty fence", lambda node=node: not node.fence()["detour"])
            wait_for("kube-proxy's own rules at work", lambda node=node: node.visit_service() == 200)


def a_master_that_fails_only_new_connections_gets_a_detour_and_keeps_its_clients(cluster, figure):
    with Node(cluster) as node:
        node.start()
        victim = cluster.masters[0]
        syns = f"ip saddr {node.host.ip} ip daddr {victim.ip} tcp flags syn"
        with node.clients_on(victim, "pod") as held, cluster.network.dropping(syns):
            start = time.monotonic()
            wait_for("a detour", lambda: node.fence()["detour"], 40)
            figure("fence, a master drops SYNs: detour", time.monotonic() - start, 15)
            assert [node.visit_service() for _ in range(12)] == [200] * 12
        assert [client.cut_at for client in held["pod"]] == [[], []] and node.cuts() == []


def assert_explained(cluster, proxy, *words):
    def output(*command):
        code, text = proxy.command(*command)
        return code != 0 and all(word in " ".join(text.split()) for word in words)

    wait_for(f"{words} in status", lambda: output("status"))
    assert output("doctor", *proxy.flags) and relay_serves(cluster, proxy.host)
    assert proxy.status()["diagnosis"]["health"] == "degraded"


def without_the_capabilities_the_relay_serves_and_says_why(cluster):
    with Proxy(cluster, "--fence") as proxy:
        limited = ["setpriv", "--bounding-set=-net_admin,-net_raw", LIFELINE]
        proxy.daemon = proxy.host.start("kube-lifeline", *limited, "run", *proxy.flags)
        assert_explained(cluster, proxy, "CAP_NET_ADMIN and CAP_NET_RAW", "start it as root")


def on_a_kernel_without_nftables_the_relay_serves_and_says_why(cluster):
    with Box(cluster) as box:
        box.start_node().install("--fence")
        # To the helper, this sandbox is a kernel that has no netlink interface to netfilter.
        sandbox = "[Service]\nRestrictAddressFamilies=\nRestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX\n"
        box.write("/etc/systemd/system/kube-lifeline.service.d/old.conf", sandbox, 0o644)
        box.run("systemctl", "daemon-reload")
        box.run("systemctl", "restart", "kube-lifeline")
        wait_for("a fault", lambda: read_status(box.host)["fence"]["problem"])
        assert relay_serves(cluster, box.host)
        assert "Linux 5.12 or later" in " ".join(box.attempt("kube-lifeline", "status").stdout.split())
        findings = json.loads(box.attempt("kube-lifeline", "doctor", "--json").stdout)["findings"]
        (finding,) = [each for each in findings if each["check"] == "fence"]
        assert finding["level"] == "fail" and "nf_tables" in finding["remedy"]


SIDE_BY_SIDE = [
    only_the_helper_may_touch_the_network_and_both_outlive_a_reload,
    no_rule_outlives_sigkill,
    no_rule_outlives_sigkill_though_the_helper_is_only_about_to_stop,
    nothing_matches_3_s_after_sigstop_and_a_master_that_has_recovered_meanwhile_keeps_its_clients,
    a_flush_and_a_restart_of_kube_proxy_break_nothing,
    a_master_that_fails_only_new_connections_gets_a_detour_and_keeps_its_clients,
    without_the_capabilities_the_relay_serves_and_says_why,
    on_a_kernel_without_nftables_the_relay_serves_and_says_why,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()
