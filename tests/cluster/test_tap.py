"""The tap and the `connect` program keep out of the way, fail open, spare a flow that is served, and stay cheap."""

import os
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from rig.clients import Watcher, Writer
from rig.crowd import crowd_on
from rig.data_paths import BridgePlugin
from rig.ebpf import AtConnectAndRedirects, TcAndRedirects
from rig.plugged import BY_NFTABLES, BY_TAP_AND_CONNECT, PluggedNode
from rig.session import Session
from rig.shell import wait_for

# Bare ACKs to the Service as fast as it can, from 500 ports. A pod may have CAP_NET_RAW.
FLOOD = """
import itertools, socket, struct, time
raw, end = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP), time.monotonic() + 30
for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
    raw.sendto(struct.pack("!HHIIBBHI", 2000 + number % 500, 443, number, number, 0x50, 0x10, 512, 0), ("10.96.0.1", 0))
"""


def watcher_on(node, master, place=None):
    with node.service_leading_to(master):
        return Watcher(node.cluster, place or node.pod, node.by_service).settle(master.ip)


@contextmanager
def freeing(node, victim):
    """Only this node loses the master. An idle watch on it has been freed."""
    with watcher_on(node, victim) as watcher, node.cluster.network.parted(node.host, victim.host):
        wait_for("a free watch", lambda: watcher.cut_at, 15)
        yield


def master_behind_service(node):
    with Session(node.pod, node.service, node.cluster.context()) as session:
        return node.cluster.certificates[session.certificate]


def says(node, *command):
    code, output = node.command(*command)
    return code, " ".join(output.split())


def nothing_is_open_or_attached_while_all_is_well(cluster):
    victim = cluster.masters[0]
    with PluggedNode(cluster, TcAndRedirects) as node:
        with watcher_on(node, victim):
            # Before any proxy runs, `doctor` looks for itself.
            assert BY_TAP_AND_CONNECT in says(node, "doctor", *node.flags)[1]
            node.start().wait_until_pods_get(BY_TAP_AND_CONNECT)
            wait_for("nothing open", lambda: not node.has_tap() and not node.has_connect_program())
            # Conntrack has none of its flows, and a count of 0 would be false.
            assert [it["flows"] for it in node.status()["backends"]] == [None] * 3
        with freeing(node, victim):
            assert node.has_tap() and node.has_connect_program()
        wait_for("nothing open", lambda: not node.has_tap() and not node.has_connect_program(), 60)
        assert wait_for("a clean bill", lambda: (it := says(node, "doctor", *node.flags))[0] == 0 and it[1])


def before_any_pod_has_used_the_service_status_does_not_guess(cluster):
    with PluggedNode(cluster, TcAndRedirects) as node:
        node.start().wait_until_pods_get("no pod has been seen to use the Service yet")
        assert (node.fence()["pods"]["freed"], node.fence()["pods"]["detoured"]) == (None, None)
        with cluster.network.parted(node.host, cluster.masters[0].host):
            wait_for("a detour", node.has_connect_program)
            assert [node.visit_service() for _ in range(12)] == [200] * 12


def both_fail_open(cluster, figure):
    victim = cluster.masters[0]
    with PluggedNode(cluster, AtConnectAndRedirects) as node:
        for number, name in enumerate(("proxy", "helper")):
            pid = node.start().daemon.pids()[number]
            with freeing(node, victim):
                os.kill(pid, signal.SIGSTOP)
                start = time.monotonic()
            # A connection gets to that master only once no program changes it.
            with node.service_leading_to(victim):
                wait_for("the master", lambda: master_behind_service(node) == victim.ip)
            figure(f"the detour at connect, SIGSTOP of the {name}: it ends", time.monotonic() - start, 3, limit=10)
            with watcher_on(node, victim) as watcher:
                os.kill(pid, signal.SIGCONT)
                time.sleep(4)
                assert watcher.cut_at == []
            node.daemon.stop()

        with freeing(node.start(), victim):
            node.daemon.stop(signal.SIGKILL)
            wait_for("no program", lambda: not node.has_connect_program(), 5)


class Exclusive(AtConnectAndRedirects):
    attach_flags = []


def where_no_program_can_be_attached_pods_are_still_freed_and_it_says_why(cluster):
    for kind, prefix, cause in (
        (Exclusive, [], "attached without `multi`"),
        (TcAndRedirects, ["setpriv", "--bounding-set=-bpf"], "without CAP_BPF"),
    ):
        with PluggedNode(cluster, kind) as node, watcher_on(node, cluster.masters[1]):
            node.start(3, *prefix).wait_until_pods_get("pods are freed by the tap, but not detoured")
            for code, output in (says(node, "status"), says(node, "doctor", *node.flags)):
                assert code == 3 and cause in output, output
            assert (node.metric("fence_working"), node.metric("fence_detour_working")) == (1, 0)
            with freeing(node, cluster.masters[0]), node.service_leading_to(cluster.masters[0]):
                # It would wait for 2 s, and then time out.
                with pytest.raises(ConnectionRefusedError):
                    node.visit_service()


def without_the_hosts_processes_it_complains_only_where_it_needs_them(cluster):
    for kind, summary, code in ((BridgePlugin, BY_NFTABLES, 0), (TcAndRedirects, "pods are not freed", 3)):
        with PluggedNode(cluster, kind) as node, watcher_on(node.start_kube_proxy(), cluster.masters[1]):
            node.start(3, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc").wait_until_pods_get(summary)
            wait_for("its verdict", lambda node=node, code=code: says(node, "status")[0] == code)
            assert ("hostPID" in says(node, "status")[1]) == bool(code)
            # `unshare` passes on no SIGTERM.
            node.daemon.stop(signal.SIGKILL)


def a_master_that_serves_a_pod_is_not_rejected_though_no_probe_reaches_it(cluster):
    victim = cluster.masters[0]
    for kind in (BridgePlugin, TcAndRedirects):
        with PluggedNode(cluster, kind) as node, ExitStack() as stack:
            node.start()
            writer = Writer(cluster, node.pod, node.by_service).settle(victim.ip)
            watcher = stack.enter_context(watcher_on(node, victim))
            with writer:
                probes = f"ip ttl 99 ip daddr {victim.ip}"
                stack.enter_context(cluster.network.dropping(probes, inside=node.host, hook="output"))
                wait_for("a verdict", lambda node=node: node.verdicts()[victim.ip] == "unreachable")
                time.sleep(6)
                assert writer.cut_at == watcher.cut_at == [] and node.fence()["fenced"] == []
            wait_for("a rejection, once it serves nobody", lambda watcher=watcher: watcher.cut_at, 15)


def a_master_that_this_node_can_hear_but_not_reach_serves_nobody(cluster, figure):
    victim = cluster.masters[0]
    with PluggedNode(cluster, TcAndRedirects) as node:
        node.start()
        with Writer(cluster, node.pod, node.by_service).settle(victim.ip) as writer:
            with cluster.network.dropping(f"ip saddr {node.host.ip} ip daddr {victim.ip}"):
                start = time.monotonic()
                figure("tap, one way is lost: freed", wait_for("a cut", lambda: writer.cut_at)[0] - start, 4.5)


SIDE_BY_SIDE = [
    nothing_is_open_or_attached_while_all_is_well,
    before_any_pod_has_used_the_service_status_does_not_guess,
    both_fail_open,
    where_no_program_can_be_attached_pods_are_still_freed_and_it_says_why,
    without_the_hosts_processes_it_complains_only_where_it_needs_them,
    a_master_that_serves_a_pod_is_not_rejected_though_no_probe_reaches_it,
    a_master_that_this_node_can_hear_but_not_reach_serves_nobody,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()


def test_a_pod_that_floods_the_tap_costs_little_and_keeps_no_other_stuck(cluster, figure):
    victim = cluster.masters[0]
    with PluggedNode(cluster, TcAndRedirects) as node, watcher_on(node, victim) as watcher:
        node.start().wait_until_pods_get(BY_TAP_AND_CONNECT)
        memory = node.daemon.kibibytes("Anonymous")
        with cluster.network.parted(node.host, victim.host), node.service_leading_to(victim):
            start, cpu = time.monotonic(), node.daemon.cpu_seconds()
            flood = node.path.add_pod().start("flood", sys.executable, "-c", FLOOD)
            figure("tap, beside a flood: freed", wait_for("a cut", lambda: watcher.cut_at, 15)[0] - start, 4.5)
            share = (node.daemon.cpu_seconds() - cpu) / (time.monotonic() - start)
            grown = node.daemon.kibibytes("Anonymous") - memory
            assert flood.is_running()
            flood.stop()
        figure.note(f"tap, beside a flood: {share:.2f} of a core, and {grown} KiB more")
        assert share < 0.25 and grown < 2048


@pytest.mark.by_hand
def test_250_pods_with_2000_flows_are_freed_in_time_and_in_10_mib(cluster, figure):
    spared, victim = cluster.masters[:2]
    with PluggedNode(cluster, TcAndRedirects) as node, crowd_on(node, 250, {victim: 8, spared: 1}) as crowd:
        node.start().wait_until_pods_get(BY_TAP_AND_CONNECT)
        # A flow that is opened after the last survey must be freed too.
        with watcher_on(node, victim) as latecomer, cluster.network.parted(node.host, victim.host):
            start = time.monotonic()
            last = max(crowd.wait_until_reset(victim), wait_for("the latecomer", lambda: latecomer.cut_at)[0])
            figure("tap, 250 pods with 2,000 flows: last one freed", last - start, 4.5)
            time.sleep(3)
            assert crowd.count_reset(spared) == 0
            peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{node.helper()}/status").read_text())[1])
            both = {kind: node.daemon.kibibytes(kind) for kind in ("Pss", "Anonymous")}
        figure.note(f"tap, 250 pods: the helper's resident peak is {peak} KiB; with the proxy it holds {both}")
        assert peak < 10 << 10
