"""Ten minutes of churn and faults leave nothing behind."""

import itertools
import time
from contextlib import ExitStack

import pytest
from rig.clients import PROXY, Newcomers, Watcher, Writer
from rig.cluster import stopped
from rig.pki import API_NAME
from rig.proxy import Proxy, read_admin
from rig.shell import wait_for


@pytest.mark.by_hand
def test_soak(cluster, figure):
    network, name = cluster.network, f"soak.{API_NAME}"
    masters = [master.ip for master in cluster.masters]
    network.publish(name, masters)
    with Proxy(cluster, "--upstream", name, "--discover-endpoints") as proxy:
        host, daemon = proxy.host, proxy.start().daemon
        faults = [
            lambda master: network.parted(host, master.host),
            lambda master: stopped(master.apiserver),
            lambda master: master.without_etcd(),
            lambda _: network.lossy(host, 10),
            lambda _: network.link_down(host),
            lambda _: network.no_dns(host),
        ]

        def one_round(fault, master):
            network.publish(name, [*masters, network.spare_address()])
            proxy.rotate_to(cluster.pki.node_identity(host.name))
            with ExitStack() as stack:
                stack.enter_context(Writer(cluster, host))
                stack.enter_context(Watcher(cluster, host))
                stack.enter_context(Newcomers(cluster, host))
                for _ in range(100):
                    stack.enter_context(host.socket()).connect(PROXY)
                with fault(master):
                    time.sleep(7)
                time.sleep(5)
            read_admin(host, "/metrics")

        def at_rest():
            network.publish(name, masters)
            wait_for("rest", lambda: (it := proxy.status())["connections"] == 0 and len(it["backends"]) == 3, 120)
            time.sleep(15)
            return daemon.descriptors(), daemon.kibibytes("Anonymous")

        cold = at_rest()
        rounds = zip(itertools.cycle(faults), itertools.cycle(cluster.masters * 2 + cluster.masters[:1]))
        # The allocator keeps what the first burst took, so that is the start to come back to.
        one_round(*next(rounds))
        warm, end = at_rest(), time.monotonic() + 600
        while time.monotonic() < end:
            one_round(*next(rounds))
        last = at_rest()
        figure.note(
            f"soak, descriptors and KiB of heap: {cold} cold, {warm} after one round, {last} at the end; {len(proxy.cuts())} cut lines"
        )
        assert proxy.cuts() and last[0] <= warm[0] and last[1] <= warm[1] + 512
