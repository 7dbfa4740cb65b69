"""The fence frees the clients that do not go through the relay, beside a real kube-proxy."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from rig.clients import Newcomers, Watcher, Writer
from rig.cluster import Master, stopped
from rig.drains import drained
from rig.ebpf import AtConnect, AtConnectAndRedirects, TcAndRedirects, TcBesideKubeProxy
from rig.pki import API_NAME
from rig.plugged import PluggedNode
from rig.pods import Node
from rig.proxy import read_admin
from rig.session import Session
from rig.shell import wait_for

PLACES = ["pod", "hostNetwork", "host process"]


@pytest.fixture(scope="module")
def nodes(cluster):
    cluster.wait_ready()
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        nodes = {
            "nftables": Node(cluster),
            "iptables": Node(cluster, mode="iptables", bridge=True),
            "observing": Node(cluster, "--observe-only"),
            "control": Node(cluster),
        }
        for node in nodes.values():
            stack.enter_context(node)
        list(pool.map(lambda kind: nodes[kind].start_kube_proxy() if kind == "control" else nodes[kind].start(), nodes))
        yield nodes


def fenced(nodes):
    return {mode: nodes[mode] for mode in ("nftables", "iptables")}


def wait_until_all_is_well(cluster, nodes, victim):
    def is_listed():
        return victim.ip in str(cluster.api("/api/v1/namespaces/default/endpoints/kubernetes")["subsets"])

    wait_for("the master among the endpoints", is_listed)
    for node in fenced(nodes).values():
        wait_for("an end of the rejection", lambda node=node: not node.fence()["fenced"] and not node.dead())
        # The detour would outlast it by the master's probation.
        node.daemon.stop()
        node.start()


def report_recovery(figure, what, clients, start):
    for place, (writer, watcher) in clients.items():
        served = wait_for(f"service for {place}", lambda writer=writer: writer.served_after_cut, 15)
        freed = wait_for(f"a free watch for {place}", lambda watcher=watcher: watcher.cut_at, 15)[0]
        figure(f"{what}, {place}: writer served again", served - start, 4.5)
        figure(f"{what}, {place}: idle watch freed", freed - start, 4.5)


@pytest.mark.parametrize(("fault", "verdict"), [("vanishes", "unreachable"), ("freezes", "frozen")])
def test_every_client_is_freed_from_a_master_that(cluster, nodes, figure, fault, verdict):
    # Another one each time, since the observing node still avoids the last.
    victim = cluster.masters[1 if fault == "vanishes" else 2]
    cluster.lead_etcd_elsewhere(victim)
    with ExitStack() as stack:
        held = {
            kind: stack.enter_context(node.clients_on(victim, *(PLACES if kind in fenced(nodes) else ["pod"])))
            for kind, node in nodes.items()
        }
        spared = stack.enter_context(
            Watcher(cluster, nodes["nftables"].pod, nodes["nftables"].by_service).settle(cluster.masters[0].ip)
        )
        # Three places with two clients each, and kube-proxy may be on it too. No probe counts.
        series = f'backend_flows{{backend="{victim.ip}:6443"}}'
        wait_for("a count of the flows", lambda: nodes["nftables"].metric(series) in (6, 7))
        stack.enter_context(
            cluster.network.black_hole(victim.host) if fault == "vanishes" else stopped(victim.apiserver)
        )
        start = time.monotonic()
        for mode in fenced(nodes):
            report_recovery(figure, f"fence, {mode}, a master {fault}", held[mode], start)

        with ExitStack() as visits:
            visitors = {
                (kind, place.name): visits.enter_context(Newcomers(cluster, place, node.by_service, every=0.15))
                for kind, node in fenced(nodes).items()
                for place in (node.pod, node.host)
            }
            time.sleep(2)
        assert {where: each.failures for where, each in visitors.items() if each.failures or not each.took} == {}
        assert spared.cut_at == []
        for kind in ("observing", "control"):
            assert [client.cut_at for client in held[kind]["pod"]] == [[], []], kind
        assert "would fence" in nodes["observing"].daemon.log.read_text() and nodes["observing"].dead() == []

        node = nodes["nftables"]
        assert node.dead() == [victim.ip]
        code, shown = node.command("status")
        assert code == 3 and re.search(rf"{victim.ip}:6443 is fenced, since \d+s ago: {verdict}", shown), shown
        assert "the Service is detoured to" in shown
        assert node.metric(f'backend_fenced{{backend="{victim.ip}:6443"}}') == 1
        wait_for("counts", lambda: node.metric("fence_flows_reset_total") >= 6, 5)
        wait_for("counts", lambda: node.metric("fence_flows_detoured_total") >= 20, 5)
        assert re.search(rf"{victim.ip}:6443 +freed: .*{node.pod.ip}", shown) and "FLOWS" in shown, shown
        assert f"this host ({node.host.ip})" in " ".join(shown.split())
        wait_for("no flow left", lambda: node.metric(series) == 0, 10)
        (node.host.folder / f"status-{fault}.log").write_text(shown)
    wait_until_all_is_well(cluster, nodes, victim)


class Ipv6Node(Node):
    service, server = ("fd00:96::1", 443), f"six.{API_NAME}:6443"

    def __init__(self, cluster, masters, **options):
        self.masters = masters
        super().__init__(cluster, **options)
        self.own_ip = self.host.add_ipv6()
        self.kubeconfig.write_text(cluster.pki.kubeconfig(self.identity, self.server))

    def register(self, node):
        with Session(None, (self.masters[0].ip, 6443), self.cluster.context()) as session:
            assert session.request("/api/v1/nodes", "POST", node)[0] == 201

    def endpoints(self):
        return [master.host.ipv6 for master in self.masters]


class PluggedIpv6Node(Ipv6Node, PluggedNode):
    pass


def are_all_endpoints(cluster, masters):
    with Session(None, (masters[0].ip, 6443), cluster.context()) as session:
        listing = session.request("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes")[1]
    return all(f'"{master.host.ipv6}"' in listing.decode() for master in masters)


@pytest.mark.by_hand
def test_the_same_holds_for_ipv6(cluster, figure):
    """Two apiservers make a cluster of their own, under another prefix in the same etcd."""
    masters = [Master(cluster, cluster.network.host("six"), cluster.pki) for _ in range(2)]
    cluster.network.publish(f"six.{API_NAME}", [master.host.add_ipv6() for master in masters])
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for master in masters:
            master.start_apiserver(
                advertise_address=master.host.ipv6,
                etcd_servers=f"http://{cluster.masters[0].ip}:2379",
                etcd_prefix="/six",
                service_cluster_ip_range="fd00:96::/112",
            )
            stack.callback(master.apiserver.stop)
        list(pool.map(Master.wait_ready, masters))
        # When two start together, one can be missing from the Service for 10 s, and no detour leads to it.
        wait_for("both masters among the endpoints", lambda: are_all_endpoints(cluster, masters), 30, every=0.3)
        nodes = {mode: stack.enter_context(Ipv6Node(cluster, masters, mode=mode)) for mode in ("nftables", "iptables")}
        places = dict.fromkeys(nodes, PLACES)
        for kind in (TcBesideKubeProxy, AtConnect, TcAndRedirects, AtConnectAndRedirects):
            nodes[kind.__name__] = stack.enter_context(PluggedIpv6Node(cluster, masters, kind=kind))
            places[kind.__name__] = ["pod"]
        list(pool.map(lambda node: node.start(usable=2), nodes.values()))
        # A new apiserver is slow at first, and the other must be fit to be a witness.
        time.sleep(3)

        with ExitStack() as drain:
            held = [drain.enter_context(nodes[mode].clients_on(masters[0], *places[mode])) for mode in nodes]
            clients = [client for each in held for pair in each.values() for client in pair]
            drain.enter_context(drained(cluster, masters[0].host.ipv6, at=masters[1]))
            wait_for("each to leave a drained master", lambda: all(client.cut_at for client in clients), 40)
        wait_for("no detour", lambda: not any(node.fence()["detour"] for node in nodes.values()), 100)

        held = {mode: stack.enter_context(nodes[mode].clients_on(masters[0], *places[mode])) for mode in nodes}
        stack.enter_context(cluster.network.black_hole(masters[0].host))
        start = time.monotonic()
        for mode, node in nodes.items():
            report_recovery(figure, f"fence, IPv6, {mode}, a master vanishes", held[mode], start)
            assert [node.visit_service() for _ in range(12)] == [200] * 12
            assert node.fence()["problem"] is None


@pytest.mark.by_hand
def test_100_000_conntrack_entries_slow_neither_the_verdict_nor_the_relay(cluster, nodes, figure):
    node, victim = nodes["nftables"], cluster.masters[0]
    node.wait_usable()
    # Half of them lead to the master that dies, so that each gets a nudge. Their pods are gone.
    node.host.ip_commands(f"route add 10.245.0.0/16 via {node.pod.ip}")
    entries = [
        f"-I -p tcp -s 10.245.{number // 500}.1 --sport {1024 + number % 500} -d {to} --dport 6443 "
        "--state ESTABLISHED -t 600\n"
        for number, to in enumerate([victim.ip, cluster.masters[1].ip] * 50_000)
    ]
    (listing := node.host.folder / "entries").write_text("".join(entries))
    node.host.run("conntrack", "--load-file", listing)
    assert int(node.host.run("conntrack", "--count")) >= 100_000
    before = node.daemon.kibibytes("Anonymous")

    relayed = Writer(cluster, node.host).settle()
    relayed_to_victim = relayed.master == victim.ip
    with node.clients_on(victim, "pod") as held, relayed, cluster.network.parted(node.host, victim.host):
        start, slowest = time.monotonic(), 0.0
        while time.monotonic() < start + 6:
            asked = time.monotonic()
            read_admin(node.host, "/livez")
            slowest = max(slowest, time.monotonic() - asked)
            time.sleep(0.02)
        what = "fence, 100,000 conntrack entries"
        report_recovery(figure, what, held, start)
        figure(f"{what}: longest wait for the relay's thread", slowest, 0.1, limit=1)
        assert len(relayed.cut_at) == relayed_to_victim and node.dead() == [victim.ip]
    grown = node.daemon.kibibytes("Anonymous") - before
    figure.note(f"{what}: the proxy and its helper grew by {grown} KiB")
    assert grown < 1024
    node.host.run("conntrack", "--flush")
