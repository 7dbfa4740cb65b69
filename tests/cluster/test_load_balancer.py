"""--load-balancer, behind a real HAProxy on a virtual address."""

import json
import time
from contextlib import ExitStack

import pytest
from rig.clients import Newcomers, Watcher, Writer
from rig.proxy import Proxy
from rig.shell import run, wait_for


@pytest.fixture(scope="module")
def balancers(cluster):
    """Two hosts with HAProxy, and an address for one of them to hold."""
    servers = "".join(f"  server {it.host.name} {it.ip}:6443\n" for it in cluster.masters)
    with ExitStack() as stack:
        hosts = [cluster.network.host("balancer") for _ in range(2)]
        for host in hosts:
            config = host.folder / "haproxy.cfg"
            config.write_text(
                f"global\n  maxconn 500\nlisten api\n  bind :6443\n  balance roundrobin\n  timeout connect 1s\n  timeout client 1h\n  timeout server 1h\n{servers}"
            )
            stack.callback(host.start("haproxy", "haproxy", "-db", "-f", config).stop)
        yield hosts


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
