"""Upgrades in place under the shipped unit, by the real packages, and with the fence at work."""

import signal
import threading
import time

import pytest
from rig.clients import Newcomers, Watcher, Writer
from rig.pods import Node
from rig.proxy import hosts_in_use, read_status
from rig.shell import DIST, LIFELINE, wait_for

pytestmark = pytest.mark.node

RPM = ["rpm", "--upgrade", "--force", "--force-debian", "--nodeps"]


def upgrades(box):
    return read_status(box.host)["upgrades"]["done"]


def assert_keeps_every_connection(cluster, box, upgrade):
    before = [box.main_pid(unit) for unit in ("kube-lifeline", "kubelet")]
    clients = Writer(cluster, box.host).settle(), Watcher(cluster, box.host)
    with clients[0], clients[1], Newcomers(cluster, box.host, every=0.05) as visitors:
        for count in (1, 2):
            upgrade()
            assert upgrades(box) == count
        assert [client.cut_at for client in clients] == [[], []]
    assert visitors.took and not visitors.failures
    assert [box.main_pid(unit) for unit in ("kube-lifeline", "kubelet")] == before
    box.wait_until_status_says()


def the_deb_keeps_every_connection_and_the_sandbox(cluster, box):
    box.start_node().install("--fence")
    assert_keeps_every_connection(cluster, box, box.install_package)
    proxy = box.main_pid("kube-lifeline")
    assert box.run("readlink", f"/proc/{proxy}/exe") == "/usr/bin/kube-lifeline\n"
    held = box.run("cat", f"/proc/{proxy}/status")
    assert "CapPrm:\t0000000000000000" in held and "Seccomp:\t2" in held
    # Past the watchdog's time.
    time.sleep(16)
    assert box.main_pid("kube-lifeline") == proxy and read_status(box.host)["fence"]["active"]

    with cluster.network.parted(box.host, *hosts_in_use(cluster, box.host)):
        events = wait_for("a cut", lambda: [each for each in read_status(box.host)["events"] if each["kind"] == "cut"])
        assert events[0]["client"].startswith("kubelet")

    # The package is installed all the same, and the old binary goes on.
    box.write("/etc/kube-lifeline/config.yaml", "upsteram: x\n", 0o644)
    assert "unknown key `upsteram`" in box.attempt("dpkg", "--install", *DIST.glob("*.deb")).stderr
    assert (box.main_pid("kube-lifeline"), upgrades(box)) == (proxy, 2)


def the_rpm_keeps_every_connection(cluster, box):
    box.start_node().run(*RPM, *DIST.glob("*.rpm"))
    box.run("kube-lifeline", "install", "--yes")
    assert_keeps_every_connection(cluster, box, lambda: box.run(*RPM, *DIST.glob("*.rpm")))


def install_from_a_newer_binary_keeps_every_connection(cluster, box):
    box.start_node().run(LIFELINE, "install", "--yes")
    box.run("cp", LIFELINE, "/root/kube-lifeline")

    def install_another():
        box.run("sh", "-c", "echo >>/root/kube-lifeline")
        assert "every connection kept" in box.run("/root/kube-lifeline", "install", "--yes")

    assert_keeps_every_connection(cluster, box, install_another)


def with_no_admin_listener_the_command_still_sees_the_upgrade(cluster, box):
    box.start_node().install("--admin=off")
    with Watcher(cluster, box.host) as watcher:
        assert "every connection kept" in box.run("kube-lifeline", "upgrade", "--service")
        assert "took over" in box.journal("kube-lifeline") and not watcher.cut_at


SIDE_BY_SIDE = [
    the_deb_keeps_every_connection_and_the_sandbox,
    the_rpm_keeps_every_connection,
    install_from_a_newer_binary_keeps_every_connection,
    with_no_admin_listener_the_command_still_sees_the_upgrade,
]


def test_in_a_box(side_by_side, scenario):
    side_by_side[scenario].result()


def test_the_fence_has_no_gap(cluster):
    victim, gaps, done = cluster.masters[0], [], threading.Event()
    with Node(cluster) as node, cluster.network.parted(node.start().host, victim.host):
        wait_for("the fence", lambda: node.dead() == [victim.ip] and node.fence()["detour"])
        helper, since = node.helper(), node.fence()["fenced"][0]["since"]
        # The kernel tells of each change of a set, however briefly it lasts.
        monitor = node.host.start("monitor", "stdbuf", "-oL", "nft", "monitor")

        def watch():
            while not done.wait(0.02):
                if node.dead() != [victim.ip]:
                    gaps.append(time.monotonic())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            with Newcomers(cluster, node.pod, node.by_service, every=0.05) as visitors:
                for count in range(1, 11):
                    node.daemon.send(signal.SIGUSR2)
                    wait_for("the upgrade", lambda count=count: node.status()["upgrades"]["done"] == count)
                    time.sleep(0.45)
        finally:
            done.set()
            watcher.join()
            monitor.stop()
        transactions = [each for each in monitor.log.read_text().split("# new generation") if "dead4" in each]
        assert all("add element inet kube-lifeline dead4" in each for each in transactions)
        assert not gaps and not visitors.failures
        assert (node.helper(), node.fence()["fenced"][0]["since"]) == (helper, since)
