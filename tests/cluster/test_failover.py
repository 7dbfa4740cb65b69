"""No client stays on a dead master. All on the defaults."""

import time
from contextlib import contextmanager

import pytest
from rig.clients import Newcomers, Watcher, Writer, writer_and_watcher
from rig.cluster import stopped
from rig.http2 import NodeClient
from rig.pki import SERVICE_NAME
from rig.shell import KUBE_BIN, run, wait_for

REASONS = {"black-holed": "unreachable", "stopped": "frozen", "without etcd": "not ready"}


@contextmanager
def killed(master):
    master.apiserver.stop()
    try:
        yield
    finally:
        master.start_apiserver()
        master.wait_ready()


def test_kubectl_works_through_the_proxy(cluster, proxy):
    config = proxy.host.folder / "admin.conf"
    config.write_text(cluster.pki.kubeconfig(cluster.pki.admin, "127.0.0.1:6443", SERVICE_NAME))
    kubectl = [*proxy.host.enter, KUBE_BIN / "kubectl", "--kubeconfig", config, "--cache-dir", proxy.host.folder]
    run(*kubectl, "create", "configmap", "through", "--from-literal=by=proxy")
    assert run(*kubectl, "get", "configmap", "through", "-o", "jsonpath={.data.by}") == "proxy"
    assert "system:masters" in run(*kubectl, "auth", "whoami")
    assert proxy.status()["credentials"]["identity"] == "certificate"


@pytest.mark.parametrize(
    ("fault", "client", "target", "new_target", "verdict"),
    [
        ("black-holed", Writer, 1.2, 0.5, 1),
        ("black-holed", Watcher, 1.5, None, 1),
        ("stopped", Writer, 3, 1.5, 2.5),
        ("stopped", Watcher, 3, None, 2.5),
        ("without etcd", Writer, 4.5, None, 3.4),
        ("without etcd", Watcher, 8, None, 4),
    ],
)
def test_a_client_is_moved_off_a_failed_master(cluster, proxy, figure, fault, client, target, new_target, verdict):
    """`verdict` is the most that the proxy may report, from its first suspicion to its cut.

    Its clock stops while it is starved, so that bound needs no room for a noisy machine.
    """
    home = proxy.home()
    cluster.lead_etcd_elsewhere(home)
    trouble = {
        "black-holed": cluster.network.black_hole(home.host),
        "stopped": stopped(home.apiserver),
        "without etcd": home.without_etcd(),
    }
    victim = Watcher(cluster, proxy.host)
    if client is Writer:
        victim = NodeClient(cluster, proxy.host, every=0.05).signed_in_with(proxy.identity)
    with victim.settle(home.ip):
        time.sleep(1)
        with trouble[fault]:
            start = time.monotonic()
            if new_target:
                with Newcomers(cluster, proxy.host) as newcomers:
                    time.sleep(2)
                assert not newcomers.failures
                figure(f"master {fault}: slowest new connection", max(newcomers.took), new_target)
            freed = wait_for(
                "cut", lambda: victim.served_after_cut if client is Writer else victim.cut_at and victim.cut_at[0]
            )
    figure(
        f"master {fault}: {'writer served again' if client is Writer else 'idle watch freed'}", freed - start, target
    )
    assert len(victim.cut_at) == 1
    assert proxy.metric(f'connections_closed_total{{reason="{REASONS[fault]}"}}') >= 1
    reported = proxy.metric("time_to_cut_seconds_sum") / proxy.metric("time_to_cut_seconds_count")
    figure(f"master {fault}: the proxy's own time to its verdict", reported, verdict, limit=verdict)


def test_a_killed_apiserver_fails_no_new_connection(cluster, proxy):
    home = proxy.home()
    with killed(home), Newcomers(cluster, proxy.host) as newcomers:
        time.sleep(2)
        assert proxy.verdicts()[home.ip] == "shutting down"
    assert len(newcomers.took) >= 5 and not newcomers.failures


def test_one_dead_flow_is_reset_and_its_neighbour_is_not(cluster, proxy, figure):
    home = proxy.home()
    with Writer(cluster, proxy.host).settle(home.ip) as bystander:
        before = proxy.ports_to(home.ip)
        with writer_and_watcher(cluster, proxy.host, home) as (writer, watcher):
            ports = proxy.ports_to(home.ip) - before
            with cluster.network.dead_flows(proxy.host, ports):
                start = time.monotonic()
                wait_for("both resets", lambda: writer.cut_at and watcher.cut_at)
    figure("dead flow: writer reset", writer.cut_at[0] - start, 7)
    figure("dead flow: idle watch reset", watcher.cut_at[0] - start, 5.5)
    assert not bystander.cut_at
    wait_for("two logged cuts", lambda: sum("dead flow" in line for line in proxy.cuts()) == 2)
