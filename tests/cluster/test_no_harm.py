"""Faults under which nothing may be cut or fenced, and no new connection may fail for the proxy's sake."""

import time
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
from rig.clients import PROXY, Newcomers, Watcher, Writer, writer_and_watcher
from rig.cluster import stopped
from rig.http2 import NodeClient
from rig.pki import API_NAME, Pki
from rig.pods import Node
from rig.proxy import Proxy
from rig.session import Session
from rig.shell import wait_for

LARGE_OBJECTS = "/api/v1/namespaces/large/configmaps"


@contextmanager
def unharmed(cluster, proxy, newcomers=True):
    """Holds a writer and a watch through the block, and for long enough after it that a late cut would show.

    Behind a fence they are in a pod, with a watch on each master.
    """
    is_fenced = isinstance(proxy, Node)
    where = (proxy.pod, proxy.by_service) if is_fenced else (proxy.host,)
    with ExitStack() as stack:
        writer = stack.enter_context(Writer(cluster, *where).settle())
        masters = [master.ip for master in cluster.masters] if is_fenced else [None]
        watchers = [stack.enter_context(Watcher(cluster, *where).settle(master)) for master in masters]
        # Only the relay can hold a new connection through a fault.
        visitors = stack.enter_context(Newcomers(cluster, *where) if newcomers and not is_fenced else nullcontext())
        time.sleep(0.5)
        yield
        end = time.monotonic()
        wait_for("service after the fault", lambda: writer.served_at > end + 4)
    assert proxy.cuts() == []
    assert [client.cut_at for client in (writer, *watchers) if client.cut_at] == []
    assert not visitors or (visitors.took and not visitors.failures), visitors.failures


def wait_until_all_are_ready(proxy):
    """On a busy machine, a sound master is `slow` now and then."""
    wait_for("three ready backends", lambda: set(proxy.verdicts().values()) == {"ready"})


@pytest.fixture
def fenced(cluster):
    cluster.wait_ready()
    with Node(cluster) as node:
        yield node.start()


def test_a_12_s_etcd_stall_on_all_masters(cluster, proxy, fenced):
    with unharmed(cluster, proxy), unharmed(cluster, fenced), stopped(*(master.etcd for master in cluster.masters)):
        time.sleep(12)
        assert "ready" not in proxy.verdicts().values()


def test_an_etcd_election(cluster, proxy, fenced):
    # During the election every master can be slow, and then the proxy has no home.
    home = proxy.home()
    leader = next(master for master in cluster.masters if master is not home)
    cluster.lead_etcd_from(leader)
    old = leader.etcd_ids()[0]
    with unharmed(cluster, proxy), unharmed(cluster, fenced), stopped(leader.etcd):
        wait_for("new leader", lambda: home.etcd_ids()[1] not in (0, old))


def test_a_2_s_pause_of_one_apiserver(cluster, proxy, fenced):
    with unharmed(cluster, proxy), unharmed(cluster, fenced), stopped(proxy.home().apiserver):
        time.sleep(2)


@pytest.mark.by_hand
def test_rotation_of_the_ca(cluster, proxy, fenced):
    """Clients trust both CAs, each apiserver moves to the new one, and the old one is dropped."""
    new = Pki(cluster.folder / "next-pki")
    both = cluster.pki.ca.read_text() + new.ca.read_text()

    def serve_from(pki):
        for master in cluster.masters:
            master.issue_certificate(pki)
        for master in cluster.masters:
            wait_for(
                "reloaded certificate",
                lambda m=master: Session(None, (m.ip, 6443), cluster.context(pki)).__exit__() is None,
            )

    with unharmed(cluster, proxy, newcomers=False), unharmed(cluster, fenced):
        try:
            proxy.kubeconfig.write_text(cluster.pki.kubeconfig(proxy.identity, ca=new.ca.read_text()))
            wait_for("three foreign backends", lambda: set(proxy.verdicts().values()) == {"foreign"})
            assert Session(proxy.host, PROXY, cluster.context()).request("/version")[0] == 200
            proxy.kubeconfig.write_text(cluster.pki.kubeconfig(proxy.identity, ca=both))
            wait_until_all_are_ready(proxy)
            serve_from(new)
            fenced.kubeconfig.write_text(cluster.pki.kubeconfig(fenced.identity, ca=new.ca.read_text()))
            proxy.kubeconfig.write_text(cluster.pki.kubeconfig(proxy.identity, ca=new.ca.read_text()))
            time.sleep(3)
            wait_until_all_are_ready(proxy)
        finally:
            serve_from(cluster.pki)


def test_with_anonymous_access_off_and_no_credentials_failover_still_works(cluster, figure):
    with Session(None, (cluster.masters[0].ip, 6443), cluster.context(signed_in=False)) as anonymous:
        assert anonymous.request("/readyz")[0] == 401
    with Proxy(cluster) as proxy:
        proxy.kubeconfig.write_text(cluster.pki.kubeconfig("not-a-valid-token"))
        proxy.start()
        with unharmed(cluster, proxy):
            assert set(proxy.verdicts().values()) == {"unknown"}
        code, output = proxy.command("status")
        assert code == 3 and "401" in output and "--kubeconfig" in output and "not-a-valid-token" not in output
        home = proxy.home()
        cluster.lead_etcd_elsewhere(home)
        with Writer(cluster, proxy.host).settle(home.ip) as writer, cluster.network.black_hole(home.host):
            start = time.monotonic()
            figure(
                "every probe gets 401, master black-holed: writer served again",
                wait_for("service", lambda: writer.served_after_cut) - start,
                1.2,
            )


# These touch one node each and take minutes, so they run side by side.


def loss_of_10_percent_for_a_minute(cluster, proxy, _):
    with unharmed(cluster, proxy, newcomers=False), cluster.network.lossy(proxy.host, 10):
        # A handshake can outlast a client's 10 s at this loss with no proxy at all. The proxy must only not fail it.
        with Newcomers(cluster, proxy.host) as visitors:
            time.sleep(60)
        assert len(visitors.took) > 200 and all("Timeout" in failure for failure in visitors.failures), (
            visitors.failures
        )


def loss_of_20_percent_for_40_s(cluster, proxy, _):
    with ExitStack() as stack:
        ways = [lambda: PROXY, lambda: (cluster.masters[0].ip, 6443)]
        clients = [NodeClient(cluster, proxy.host, way).signed_in_with(proxy.identity).settle() for way in ways]
        # With the fence off, the second is the control.
        for client in clients:
            stack.enter_context(client)
        with cluster.network.lossy(proxy.host, 20):
            time.sleep(40)
        assert proxy.cuts() == [] and all(client.served_at and not client.cut_at for client in clients)


def a_round_trip_of_200_ms(cluster, proxy, _):
    with cluster.network.delayed(proxy.host, 0.2), unharmed(cluster, proxy):
        time.sleep(15)
        assert min(it["probe_seconds"] for it in proxy.status()["backends"]) >= 0.2


def dns_down_for_a_minute(cluster, proxy, _):
    with unharmed(cluster, proxy, newcomers=False), cluster.network.no_dns(proxy.host):
        # Longer than an address takes to be retired and drained.
        time.sleep(62)
        with unharmed(cluster, proxy):
            assert max(it["failures"] for it in proxy.status()["upstreams"]) > 5 and len(proxy.verdicts()) == 3


def the_link_down_for_3_s(cluster, proxy, _):
    # An interface that goes down loses its default route, which only the way to the Service needs.
    for at_host in (False,) if isinstance(proxy, Node) else (False, True):
        with unharmed(cluster, proxy), cluster.network.link_down(proxy.host, at_host):
            # With no route, the kernel tries to send a write after 3 s, and then not until 6 s.
            time.sleep(3.6 if at_host else 3)
            assert set(proxy.verdicts().values()) == {"unreachable"}
        time.sleep(5)


def the_proxy_stopped_for_10_s(cluster, proxy, _):
    with unharmed(cluster, proxy, newcomers=False):
        with stopped(proxy.daemon):
            time.sleep(2)
            # Any earlier, and the client's own 10 s would run out.
            visitors = Newcomers(cluster, proxy.host).__enter__()
            time.sleep(8)
        visitors.__exit__()
        assert visitors.took and not visitors.failures, visitors.failures


def a_client_that_stops_reading_for_a_minute(cluster, proxy, _):
    where = (proxy.pod, proxy.service) if isinstance(proxy, Node) else (proxy.host, PROXY)
    with Session(*where, cluster.context()) as session:
        # A watch, since the apiserver itself ends any other request after a minute.
        events = session.open(f"{LARGE_OBJECTS}?watch=1&resourceVersion=0")
        time.sleep(60)
        assert all(len(events.readline()) > 900_000 for _ in range(24))
    assert not proxy.cuts()


def rotation_of_the_kubelets_certificate(cluster, proxy, _):
    with unharmed(cluster, proxy):
        for days in (100, 200):
            proxy.rotate_to(cluster.pki.node_identity(proxy.host.name, days))
            wait_for(
                "new certificate",
                lambda days=days: round((proxy.status()["credentials"]["expires_at"] - time.time()) / 86400) == days,
            )
    wait_until_all_are_ready(proxy)


def removal_from_dns_drains_only_that_master(cluster, proxy, figure):
    home, name = proxy.home(), f"shrinking.{API_NAME}"
    cluster.network.publish(name, [master.ip for master in cluster.masters])
    proxy.kubeconfig.write_text(cluster.pki.kubeconfig(proxy.identity, f"{name}:6443"))
    wait_for(
        "new upstream",
        lambda: (
            proxy.status()["upstreams"][0]["name"] == f"{name}:6443" and proxy.status()["upstreams"][0]["addresses"]
        ),
    )
    with writer_and_watcher(cluster, proxy.host, home) as (writer, watcher):
        cluster.network.publish(name, [master.ip for master in cluster.masters if master is not home])
        start = time.monotonic()
        wait_for("drain", lambda: writer.cut_at and watcher.cut_at, 110)
    figure("master removed from DNS: drained", max(writer.cut_at + watcher.cut_at) - start, 70)
    assert min(writer.cut_at + watcher.cut_at) - start > 30


def a_round_trip_of_1500_ms(cluster, proxy, _):
    with unharmed(cluster, proxy), cluster.network.delayed(proxy.host, 1.5):
        time.sleep(30)
        wait_until_all_are_ready(proxy)


def all_packets_lost_for_12_s(cluster, proxy, _):
    with unharmed(cluster, proxy), cluster.network.black_hole(proxy.host):
        time.sleep(12)


RELAYED = [
    loss_of_10_percent_for_a_minute,
    loss_of_20_percent_for_40_s,
    a_round_trip_of_200_ms,
    dns_down_for_a_minute,
    the_link_down_for_3_s,
    the_proxy_stopped_for_10_s,
    a_client_that_stops_reading_for_a_minute,
    rotation_of_the_kubelets_certificate,
    removal_from_dns_drains_only_that_master,
]
FENCED = [
    loss_of_10_percent_for_a_minute,
    loss_of_20_percent_for_40_s,
    a_round_trip_of_1500_ms,
    dns_down_for_a_minute,
    the_link_down_for_3_s,
    all_packets_lost_for_12_s,
    the_proxy_stopped_for_10_s,
    a_client_that_stops_reading_for_a_minute,
    rotation_of_the_kubelets_certificate,
]
LONG = [
    loss_of_10_percent_for_a_minute,
    dns_down_for_a_minute,
    a_client_that_stops_reading_for_a_minute,
    removal_from_dns_drains_only_that_master,
]
SIDE_BY_SIDE = [
    pytest.param(
        (kind, scenario), id=f"{name}-{scenario.__name__}", marks=pytest.mark.by_hand if scenario in LONG else ()
    )
    for name, kind, scenarios in (("relayed", Proxy, RELAYED), ("fenced", Node, FENCED))
    for scenario in scenarios
]


@pytest.fixture(scope="module")
def large_objects(cluster):
    """More than the sockets' buffers hold. Writing them can stall a master, so that comes before any scenario."""
    cluster.api("/api/v1/namespaces", "POST", {"metadata": {"name": "large"}})
    for number in range(24):
        cluster.api(LARGE_OBJECTS, "POST", {"metadata": {"name": f"c{number}"}, "data": {"x": "x" * 900_000}})
    yield
    for number in range(24):
        cluster.api(f"{LARGE_OBJECTS}/c{number}", "DELETE")


def play(scenario, cluster, figure, starting_line):
    kind, steps = scenario
    with kind(cluster) as proxy:
        proxy.start()
        # So many kube-proxies, starting at once, can starve an apiserver. The proxy would be right to leave it.
        starting_line.wait()
        proxy.wait_usable()
        steps(cluster, proxy, figure)


@pytest.mark.usefixtures("large_objects")
def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()
