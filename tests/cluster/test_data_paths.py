"""On each data path, pods get what they get beside kube-proxy. A twin with no proxy meets the same trouble."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from rig.clients import Newcomers, Watcher, Writer
from rig.cluster import stopped
from rig.data_paths import BridgePlugin, Firewalld
from rig.drains import drained, drains_within
from rig.ebpf import AtConnect, AtConnectAndRedirects, TcAndRedirects, TcBesideKubeProxy
from rig.plugged import BY_NFTABLES, BY_NFTABLES_AND_CONNECT, BY_TAP_AND_CONNECT, PluggedNode
from rig.pods import SERVICE
from rig.shell import wait_for
from rig.switches import LikeAntrea, LikeOvnKubernetes
from rig.twins import leader_on, still_leads

WHAT_PODS_GET = {
    BridgePlugin: BY_NFTABLES,
    Firewalld: BY_NFTABLES,
    LikeAntrea: BY_NFTABLES_AND_CONNECT,
    LikeOvnKubernetes: BY_TAP_AND_CONNECT,
    TcBesideKubeProxy: BY_NFTABLES_AND_CONNECT,
    AtConnect: BY_NFTABLES_AND_CONNECT,
    TcAndRedirects: BY_TAP_AND_CONNECT,
    AtConnectAndRedirects: BY_TAP_AND_CONNECT,
}


def on_each(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


@pytest.fixture(scope="module")
def twins(cluster):
    """The fenced nodes, and their controls."""
    cluster.wait_ready()
    short_drain = drains_within(cluster, 10)
    with ExitStack() as stack:
        fenced, controls = (
            on_each(lambda kind: stack.enter_context(PluggedNode(cluster, kind, short_drain)), WHAT_PODS_GET)
            for _ in range(2)
        )
        on_each(PluggedNode.start_kube_proxy, fenced + controls)
        yield fenced, controls


@contextmanager
def pods_on(node, victim, spared):
    cluster = node.cluster
    with ExitStack() as stack:

        def client(kind, master, place=node.pod, address=node.by_service):
            try:
                return stack.enter_context(kind(cluster, place, address).settle(master.ip))
            except OSError as error:
                # Sixteen nodes share this traceback.
                error.add_note(f"from {place.name}, on {node.kind.__name__}")
                raise

        stuck = {
            "writer": client(Writer, victim),
            "idle watch": client(Watcher, victim),
            "idle watch on an IPv6 socket": client(Watcher, victim, address=node.by_mapped_service),
        }
        # The imitation translates nothing for the host.
        if node.kind is not TcAndRedirects:
            stuck["idle watch on hostNetwork"] = client(Watcher, victim, node.path.add_pod(host_network=True))
        leader = stack.enter_context(leader_on(node, victim))
        yield SimpleNamespace(
            node=node, name=node.kind.__name__, stuck=stuck, spared=client(Watcher, spared), leader=leader
        )


@contextmanager
def pods_of(twins, victim, spared):
    cluster = victim.cluster
    cluster.lead_etcd_elsewhere(victim)
    with ExitStack() as stack:
        # A fresh proxy for each test, since the last one still avoids the victim.
        for node in on_each(PluggedNode.start, twins[0]):
            stack.callback(node.daemon.stop)
        fenced, controls = (
            on_each(lambda node: stack.enter_context(pods_on(node, victim, spared)), nodes) for nodes in twins
        )
        for each in fenced:
            each.node.wait_until_pods_get(WHAT_PODS_GET[each.node.kind])
            each.node.wait_usable()
        yield fenced, controls


def assert_none_is_cut(all_pods):
    cut = [(each.name, who) for each in all_pods for who, client in each.stuck.items() if client.cut_at]
    assert cut == [] and [each.name for each in all_pods if each.spared.cut_at] == []


def assert_all_are_freed(fenced, figure, what, start, target):
    for each in fenced:
        freed = [wait_for(f"{each.name}: {who}", lambda it=it: it.cut_at, 20)[0] for who, it in each.stuck.items()]
        wait_for(f"{each.name}: service", lambda each=each: each.stuck["writer"].served_after_cut, 15)
        assert min(freed) - start > 3, each.name
        figure(f"{each.name}, {what}: last flow freed", max(freed) - start, target)


def assert_new_connections_are_detoured(fenced):
    with ExitStack() as stack:
        visitors = [
            (each.name, stack.enter_context(Newcomers(each.node.cluster, each.node.pod, address, every=0.3)))
            for each in fenced
            for address in (each.node.by_service, each.node.by_mapped_service)
        ]
        time.sleep(4)
    assert [(name, each.failures) for name, each in visitors if each.failures or not each.took] == []


def trouble(cluster, fault, victim):
    faults = {
        "vanishes": lambda: cluster.network.black_hole(victim.host),
        "freezes": lambda: stopped(victim.apiserver),
        "loses etcd": victim.without_etcd,
    }
    return faults[fault]()


def test_the_set_up_leaves_no_port_on_which_the_service_is_untranslated(twins):
    fenced, controls = twins
    flows = {node.host.name: node.host.run("conntrack", "--dump", "--dst", SERVICE[0]) for node in fenced + controls}
    assert any(flows.values())
    assert [name for name, listing in flows.items() if f"src={SERVICE[0]} " in listing] == []


def test_a_port_that_has_dialled_the_service_can_dial_its_master_as_a_detour_does(cluster, twins):
    master = cluster.masters[0]
    for node in (each for each in twins[1] if each.kind in (TcBesideKubeProxy, TcAndRedirects)):
        with node.service_leading_to(master):
            for address in (node.service, (master.ip, 6443)):
                with node.pod.socket() as client:
                    # It closes with a reset, which frees the port at once.
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.settimeout(5)
                    client.bind((node.pod.ip, 30_000))
                    assert client.connect_ex(address) == 0, (node.kind.__name__, address)


def test_pods_leave_a_drained_master_and_no_other(cluster, twins, figure):
    spared, victim = cluster.masters[:2]
    with pods_of(twins, victim, spared) as (fenced, controls), drained(cluster, victim.ip):
        start = time.monotonic()
        for each in fenced:
            moved = [wait_for(f"{each.name}: {who}", lambda it=it: it.cut_at, 20)[0] for who, it in each.stuck.items()]
            figure(f"{each.name}, a drain of 10 s: last flow moved", max(moved) - start, 10)
            writer = each.stuck["writer"]
            wait_for(f"{each.name}: service", lambda writer=writer: writer.served_after_cut, 15)
            assert writer.master != victim.ip, each.name
        assert [each.name for each in fenced if each.spared.cut_at or not still_leads(each.leader)] == []
        assert_none_is_cut(controls)


@pytest.mark.parametrize(
    ("fault", "target"),
    [
        ("vanishes", 4.5),
        pytest.param("freezes", 4.5, marks=pytest.mark.by_hand),
        pytest.param("loses etcd", 9, marks=pytest.mark.by_hand),
    ],
)
def test_pods_ride_out_a_blip_and_are_freed_from_a_master_that(cluster, twins, figure, fault, target):
    spared, victim = cluster.masters[:2]
    with pods_of(twins, victim, spared) as (fenced, controls):
        assert [each.name for each in fenced if each.node.command("status")[0] != 0] == []
        with trouble(cluster, fault, victim):
            time.sleep(2)
        wait_for("service", lambda: all(time.monotonic() - each.stuck["writer"].served_at < 0.5 for each in fenced))
        # Any rejection would have come by then.
        time.sleep(3)
        assert_none_is_cut(fenced + controls)

        with trouble(cluster, fault, victim):
            start = time.monotonic()
            assert_all_are_freed(fenced, figure, f"a master {fault}", start, target)
            assert_new_connections_are_detoured(fenced)
            for each in fenced:
                fence, shown = each.node.fence(), " ".join(each.node.command("status")[1].split())
                assert fence["flows_reset"] >= len(each.stuck) and fence["flows_detoured"] >= 20, each.name
                assert f"({each.node.pod.ip})" in shown and WHAT_PODS_GET[each.node.kind] in shown, shown
                assert each.node.has_connect_program() == (WHAT_PODS_GET[each.node.kind] != BY_NFTABLES)

            wait_for("each control's leader to lose", lambda: not any(still_leads(it.leader) for it in controls))
            assert_none_is_cut(controls)
            assert [each.name for each in fenced if each.spared.cut_at] == []
            # A leader's request gives up after 5 s, and it has 10 s.
            if target < 5:
                assert [each.name for each in fenced if not still_leads(each.leader)] == []
    wait_for("all three endpoints", lambda: victim.ip in str(cluster.api("/api/v1/namespaces/default/endpoints")), 60)
