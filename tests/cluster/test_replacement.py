"""A master is powered off, and only later replaced."""

import time
from contextlib import ExitStack

import pytest
from rig.balancers import start_as_kubespray_worker
from rig.box import Box
from rig.pki import API_NAME
from rig.proxy import Proxy, read_status
from rig.shell import wait_for

pytestmark = pytest.mark.by_hand


def test_it_is_a_finding_until_then_whether_dns_lacks_it_or_a_list_of_addresses_has_it(cluster, figure):
    cluster.wait_ready()
    old, name = cluster.masters[2], f"partial.{API_NAME}"
    cluster.network.publish(name, [master.ip for master in cluster.masters[:2]])
    with ExitStack() as stack:
        box = stack.enter_context(Box(cluster))
        start_as_kubespray_worker(box, "nginx")
        box.install()
        unnamed = stack.enter_context(Proxy(cluster, "--upstream", name, "--discover-endpoints")).start()
        box.wait_until_status_says(seconds=60)

        def findings():
            return [read_status(host)["diagnosis"]["findings"] for host in (box.host, unnamed.host)]

        cluster.lead_etcd_elsewhere(old)
        member = old.etcd_ids()[0]
        cluster.masters.remove(old)
        stack.enter_context(cluster.network.black_hole(old.host))
        old.stop()
        wait_for("findings", lambda: all(old.ip in str(each) for each in findings()))
        for _ in range(150):
            assert all(old.ip in str(each) and "DNS" not in str(each) for each in findings())
            time.sleep(1)
        assert unnamed.metric(f'master_missing{{backend="{old.ip}:6443"}}') == 1
        assert unnamed.status()["missing"] == [f"{old.ip}:6443"] and old.ip not in unnamed.verdicts()

        cluster.remove_member(member)
        new, start = cluster.add_master(), time.monotonic()
        cluster.publish()
        wait_for("health", lambda: findings() == [[], []], 100)
        figure("a master is replaced: both nodes are healthy again", time.monotonic() - start, 45)
        assert new.ip in str(read_status(box.host)["backends"])
        box.reboot()
        box.wait_until_status_says(seconds=60)
