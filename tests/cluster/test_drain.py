"""An operator drains a master by its annotation."""

import signal
import time
from contextlib import ExitStack

import pytest
from rig.clients import Newcomers, Watcher
from rig.drains import annotate, backdate, drained, drains_within
from rig.go_writers import Ordeal, writer_flags
from rig.pki import API_NAME
from rig.proxy import Proxy
from rig.shell import KUBE_BIN, wait_for
from rig.twins import twins

SPAN = 16


def start_writer(stack, node, place, server):
    """Gives a function that reads what it has lived through since a time."""
    pki, name = node.cluster.pki, f"writer-{time.monotonic_ns()}"
    (kubeconfig := place.folder / f"{name}.conf").write_text(pki.kubeconfig(pki.admin, server, API_NAME))
    daemon = place.start(name, KUBE_BIN / "kube-controller-manager", *writer_flags(kubeconfig, name))
    stack.callback(daemon.stop)

    def ordeal(since=0):
        return Ordeal.of(daemon.log.read_text(), since)

    wait_for("its writes and its watches", lambda: ordeal().writes > 8 and ordeal().lists >= 2, 60)
    return ordeal


def backend(proxy, master):
    return next(it for it in proxy.status()["backends"] if it["address"] == f"{master.ip}:6443")


def says(proxy, code, words):
    def check():
        actual, text = proxy.command("status")
        if actual == code and words in " ".join(text.split()):
            return True
        raise RuntimeError(text)

    wait_for(words, check)


def test_busy_clients_leave_and_lose_no_request_when_the_master_then_vanishes(cluster, figure):
    cluster.wait_ready()
    with twins(cluster, drains_within(cluster, SPAN)) as (node, control), ExitStack() as stack:
        master, service = node.home(), "{}:{}".format(*node.service)
        writers = [start_writer(stack, node, node.host, "127.0.0.1:6443")]
        with node.service_leading_to(master), control.service_leading_to(master):
            writers.append(start_writer(stack, node, node.pod, service))
            unprotected = start_writer(stack, control, control.pod, service)
        idle = stack.enter_context(node.clients_on(master, "pod", "hostNetwork", "host process"))
        elsewhere = next(each for each in cluster.masters if each is not master)
        spared = stack.enter_context(Watcher(cluster, node.pod, node.by_service).settle(elsewhere.ip))
        wait_for("clients on it", lambda: backend(node, master)["connections"] and backend(node, master)["flows"] >= 7)

        since, start = time.time(), time.monotonic()
        with drained(cluster, master.ip):
            wait_for("a detour", lambda: node.fence()["detour"] and node.home() is not master, every=0.02)
            figure("a drained master is avoided", time.monotonic() - start, 2)
            # A client that knows only this master has nowhere better to go.
            with Newcomers(cluster, node.pod, lambda: (master.ip, 6443), every=0.5) as pinned:
                wait_for("an empty relay", lambda: not backend(node, master)["connections"], SPAN + 5)
                wait_for("cuts", lambda: all(client.cut_at for pair in idle.values() for client in pair), SPAN + 5)
            wait_for("no flow", lambda: backend(node, master)["flows"] == 0, SPAN + 5, every=0.5)
            figure("a drained master has no client left", time.monotonic() - start, SPAN)
            assert pinned.took and pinned.failures == [] and not spared.cut_at
            says(node, 0, f"note: {master.ip} was drained")

            with cluster.network.parted(master.host, node.host, control.host):
                wait_for("the control to lose a write", lambda: unprotected(since).failures)
        for ordeal in (writer(since) for writer in writers):
            assert (ordeal.failures, ordeal.lost_leases, ordeal.lists) == ([], 0, 0)
            assert ordeal.writes > 4 * (time.time() - since)


def test_a_drain_outlasts_the_proxy_and_is_a_finding_only_when_old_or_unreadable(cluster, proxy):
    master = proxy.home()

    def wait_until_drained():
        wait_for("the drain", lambda: proxy.verdicts().get(master.ip) == "drained")

    with drained(cluster, f" {master.ip}:6443,\n"):
        wait_until_drained()
        annotate(cluster, "master-1\x1b[2J")
        says(proxy, 3, r'is ignored: "master-1\u{1b}[2J" is not an IP address')
        assert proxy.verdicts()[master.ip] == "drained"

        # The new binary cannot read the annotation either, so only the hand-over can tell it.
        proxy.daemon.send(signal.SIGUSR2)
        wait_for("the upgrade", lambda: proxy.status()["upgrades"]["done"] and proxy.status()["drains"]["problem"])
        wait_until_drained()

        annotate(cluster, ",".join(each.ip for each in cluster.masters))
        says(proxy, 0, "which this node ignores while no other master is good")
        wait_for("its old home", lambda: proxy.home() is master)

        annotate(cluster, master.ip)
        backdate(cluster, "2020-01-01T00:00:00Z")
        proxy.daemon.stop(signal.SIGTERM)
        proxy.start(usable=2)
        wait_until_drained()
        says(proxy, 3, f"help: if that is over, run `kubectl lifeline undrain {master.ip}`")
    says(proxy, 0, "healthy: 3 of 3 backends usable")


def new_credentials(proxy, _master):
    proxy.rotate_to(proxy.cluster.pki.node_identity(proxy.host.name, days=100))
    wait_for("new credentials", lambda: proxy.status()["credentials"]["expires_at"] < time.time() + 101 * 86400)


def a_reset(proxy, master):
    ports = proxy.ports_to(master.ip)
    from_them = f"tcp sport {{ {', '.join(ports)} }}"
    with proxy.cluster.network.dropping(from_them, inside=master.host, action="reject with tcp reset"):
        wait_for("an end to each", lambda: not ports & proxy.ports_to(master.ip), 60)


def the_routine_renewal(proxy, master):
    ports = proxy.ports_to(master.ip)
    wait_for("a renewal", lambda: not ports <= proxy.ports_to(master.ip), 320, every=1)


@pytest.mark.parametrize(
    "replace", [new_credentials, a_reset, pytest.param(the_routine_renewal, marks=pytest.mark.by_hand)]
)
def test_the_watch_adds_no_connection_and_goes_on_after(cluster, proxy, replace):
    wait_for("a watch", lambda: proxy.status()["drains"]["watching"])
    master = proxy.home()
    replace(proxy, master)
    time.sleep(2)
    # The other is for the cluster's list of masters.
    assert len(proxy.ports_to(master.ip)) <= 2
    with drained(cluster, master.ip):
        wait_for("the drain", lambda: proxy.verdicts()[master.ip] == "drained", 5)


def test_an_identity_that_may_not_watch_loses_only_drains(cluster):
    with Proxy(cluster) as proxy:
        proxy.rotate_to(cluster.pki.identity("/CN=nobody"))
        master = proxy.start().home()
        with drained(cluster, master.ip), Watcher(cluster, proxy.host).settle(master.ip) as watcher:
            says(proxy, 0, "note: this node cannot watch for drains: the apiserver answers 403")
            assert proxy.verdicts()[master.ip] == "ready" and not watcher.cut_at
            with cluster.network.parted(proxy.host, master.host):
                wait_for("a free watch", lambda: watcher.cut_at, 10)


def test_the_watch_neither_hides_a_shutdown_nor_holds_it_up(cluster, proxy):
    """An apiserver that is stopping waits a minute for any connection that still has a watch."""
    wait_for("a watch", lambda: proxy.status()["drains"]["watching"])
    master = proxy.home()
    try:
        with Watcher(cluster, proxy.host).settle(master.ip):
            master.apiserver.send(signal.SIGTERM)
            wait_for("the verdict", lambda: proxy.verdicts()[master.ip] == "shutting down", 10)
        wait_for("no connection", lambda: not proxy.ports_to(master.ip), 10)
        other = next(each for each in cluster.masters if each is not master)
        with drained(cluster, other.ip, at=other):
            wait_for("the drain", lambda: proxy.verdicts()[other.ip] == "drained", 5)
    finally:
        master.apiserver.stop()
        master.start_apiserver()
        master.wait_ready()
