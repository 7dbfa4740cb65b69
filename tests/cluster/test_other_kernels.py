"""What this machine's kernel may lack, on Debian's 6.1 and 6.12 under QEMU. Run tests/cluster/kernels first."""

import time
from contextlib import ExitStack

import pytest
from rig.clients import Watcher, Writer
from rig.data_paths import Ipvs
from rig.drains import drained
from rig.ebpf import AtConnectAndRedirects, Netkit, TcAndRedirects
from rig.plugged import BY_NFTABLES, BY_TAP_AND_CONNECT, PluggedNode
from rig.shell import wait_for
from rig.twins import leader_on, still_leads
from rig.vm import under_linux

pytestmark = pytest.mark.by_hand


def trial(cluster, kind, summary):
    """In the guest, which is too slow for twins: one node loses a master without the proxy, and then with it."""
    spared, victim = cluster.masters[:2]
    with PluggedNode(cluster, kind) as node:
        node.start_kube_proxy()
        for is_fenced in (False, True):
            with ExitStack() as stack:

                def client(kind, master, stack=stack):
                    return stack.enter_context(kind(cluster, node.pod, node.by_service).settle(master.ip))

                # Of several, some have an odd port, which the imitation's masquerade changes.
                stuck = [client(Writer, victim), *(client(Watcher, victim) for _ in range(8))]
                elsewhere, leader = client(Watcher, spared), stack.enter_context(leader_on(node, victim))
                if is_fenced:
                    node.start().wait_until_pods_get(summary)
                stack.enter_context(cluster.network.parted(node.host, victim.host))
                start = time.monotonic()
                if not is_fenced:
                    wait_for("a lost lease", lambda leader=leader: not still_leads(leader))
                    assert not any(each.cut_at for each in stuck)
                    continue
                freed = max(wait_for("a free flow", lambda each=each: each.cut_at)[0] for each in stuck) - start
                assert [node.visit_service() for _ in range(12)] == [200] * 12
                time.sleep(max(0, start + 15 - time.monotonic()))
                assert still_leads(leader) and not elsewhere.cut_at
    return freed


def drain_trial(cluster, kind, summary):
    spared, victim = cluster.masters[:2]
    with PluggedNode(cluster, kind) as node, ExitStack() as stack:
        node.start_kube_proxy()

        def client(kind, master):
            return stack.enter_context(kind(cluster, node.pod, node.by_service).settle(master.ip))

        with node.service_leading_to(victim):
            leaving = [client(Writer, victim), *(client(Watcher, victim) for _ in range(8))]
        elsewhere = client(Watcher, spared)
        node.start().wait_until_pods_get(summary)
        with drained(cluster, victim.ip):
            start = time.monotonic()
            moved = max(wait_for("a move", lambda each=each: each.cut_at, 40)[0] for each in leaving) - start
            wait_for("service", lambda: leaving[0].served_after_cut)
            assert leaving[0].master != victim.ip and not elsewhere.cut_at
    return moved


@pytest.mark.parametrize(
    ("kind", "summary"), [(Ipvs, BY_NFTABLES), (Netkit, BY_TAP_AND_CONNECT)], ids=["ipvs", "netkit"]
)
def test_pods_leave_a_drained_master(cluster, figure, kind, summary):
    cluster.wait_ready()
    moved = under_linux("6.12", cluster, drain_trial, kind, summary)
    figure(f"Linux 6.12, {kind.__name__}: last flow moved off a drained master", moved, 30)


@pytest.mark.parametrize(
    ("linux", "kind", "summary"),
    [
        pytest.param("6.1", Ipvs, BY_NFTABLES, id="ipvs-6.1"),
        pytest.param("6.12", Ipvs, BY_NFTABLES, id="ipvs-6.12"),
        pytest.param("6.12", Netkit, BY_TAP_AND_CONNECT, id="netkit-6.12"),
        # It has no netkit.
        pytest.param("6.1", TcAndRedirects, BY_TAP_AND_CONNECT, id="tc-6.1"),
        pytest.param("6.1", AtConnectAndRedirects, BY_TAP_AND_CONNECT, id="connect-6.1"),
    ],
)
def test_pods_are_freed_and_a_leader_keeps_its_lease(cluster, figure, linux, kind, summary):
    cluster.wait_ready()
    figure(f"Linux {linux}, {kind.__name__}: last flow freed", under_linux(linux, cluster, trial, kind, summary), 4.5)
