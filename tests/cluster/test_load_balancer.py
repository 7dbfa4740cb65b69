"""Behind a real HAProxy."""

import json
import time

import pytest
from rig.balancers import load_balancer
from rig.box import Box
from rig.clients import Newcomers, Watcher, Writer
from rig.cluster import stopped
from rig.pki import API_NAME
from rig.proxy import Proxy, hosts_in_use, read_status
from rig.shell import run, wait_for


@pytest.fixture(scope="module")
def balancers(cluster):
    """Two hosts with HAProxy, and an address for one of them to hold."""
    with load_balancer(cluster) as one, load_balancer(cluster) as other:
        yield [one, other]


@pytest.fixture
def virtual(cluster, balancers):
    address = cluster.network.spare_address()
    run(*balancers[0].enter, "ip", "address", "add", f"{address}/24", "dev", "eth0")
    return address


@pytest.mark.by_hand
def test_flows_that_a_moved_address_leaves_behind_are_reset(cluster, balancers, virtual, figure):
    old, new = balancers
    with Proxy(cluster, "--upstream", virtual, "--load-balancer") as proxy:
        proxy.start(usable=1)
        # The new holder's RSTs would end the flows for us. A stateful firewall drops them, and so does this.
        with (
            Writer(cluster, proxy.host).settle() as writer,
            Watcher(cluster, proxy.host) as watcher,
            cluster.network.dropping(f"ip saddr {virtual} ip daddr {proxy.host.ip} tcp flags & rst == rst"),
        ):
            run(*new.enter, "ip", "address", "add", f"{virtual}/24", "dev", "eth0")
            run(*old.enter, "ip", "address", "delete", f"{virtual}/24", "dev", "eth0")
            start = time.monotonic()
            # Stands for the gratuitous ARP.
            run(*proxy.host.enter, "ip", "neighbour", "flush", "to", virtual)
            wait_for("both resets", lambda: writer.served_after_cut and watcher.cut_at)
        figure("virtual IP moved: writer served again", writer.served_after_cut - start, 7)
        figure("virtual IP moved: idle watch freed", watcher.cut_at[0] - start, 12)


@pytest.mark.by_hand
def test_one_dial_in_three_dropped_fails_and_cuts_nothing(cluster, virtual):
    with Proxy(cluster, "--upstream", virtual, "--load-balancer") as proxy:
        proxy.start(usable=1)
        every_third = f"ip daddr {virtual} tcp flags == syn numgen inc mod 3 == 0"
        with Writer(cluster, proxy.host).settle() as writer, cluster.network.dropping(every_third):
            with Newcomers(cluster, proxy.host) as newcomers:
                time.sleep(6)
        assert len(newcomers.took) > 15 and (newcomers.failures, writer.cut_at, proxy.cuts()) == ([], [], [])
        # The kernel's own second SYN would have come after a second.
        assert sorted(newcomers.took)[len(newcomers.took) * 5 // 6] < 1


def test_the_apiservers_come_first_and_doctor_sees_the_balancer(cluster, virtual):
    with Proxy(cluster, "--upstream", virtual, "--load-balancer", "--discover-endpoints") as proxy:
        proxy.start(usable=4)
        assert proxy.home() in cluster.masters
        findings = json.loads(proxy.command("doctor", "--json", *proxy.flags[:4])[1])["findings"]
        assert any(it["level"] == "warn" and "looks like a load balancer" in it["message"] for it in findings)
        # kube-proxy's identity may list EndpointSlices, and may not get Endpoints.
        proxy.rotate_to(cluster.pki.identity("/CN=system:kube-proxy"))
        proxy.daemon.stop()
        proxy.start(usable=4)
        [endpoints] = [it for it in proxy.status()["upstreams"] if it["name"] == "endpoints"]
        assert len(endpoints["addresses"]) >= 3 and not endpoints["failures"]


def test_with_no_flag_the_kubelet_is_freed_from_a_master_that_freezes_behind_it(cluster, balancers, figure):
    cluster.wait_ready()
    address = (balancers[0].ip, 6443)
    with Box(cluster) as box:
        box.join("{}:{}".format(*address), API_NAME)
        box.start_runtime()
        box.start_kubelet()
        box.install()
        box.wait_until_status_says()
        box.wait_for_lease()

        def cuts():
            events = read_status(box.host)["events"]
            return [each for each in events if each["kind"] == "cut" and each["client"].startswith("kubelet")]

        victim = cluster.master(hosts_in_use(cluster, box.host)[0].ip)
        with Writer(cluster, cluster.network.host("control"), lambda: address).settle(victim.ip) as control:
            with stopped(victim.apiserver):
                time.sleep(1.5)
            box.wait_for_lease()
            assert cuts() == []

            with stopped(victim.apiserver):
                start = time.time()
                cut = wait_for("a cut", cuts)[0]
                figure("frozen behind HAProxy, no flag: the kubelet freed", cut["at"] - start, 3)
                wait_for("another master", lambda: set(hosts_in_use(cluster, box.host)) - {victim.host})
                time.sleep(3)
                assert not control.cut_at and time.monotonic() - control.served_at > 2
