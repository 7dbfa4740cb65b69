"""Under each fault, `status` and `doctor` name the true cause and no other."""

import json

import pytest
from rig.clients import Writer
from rig.cluster import Master, stopped
from rig.pki import API_NAME, Pki
from rig.proxy import Proxy
from rig.shell import KUBE_BIN, LIFELINE, attempt, wait_for


def node(cluster, upstream=API_NAME, name=API_NAME):
    """As `install` leaves one."""
    proxy = Proxy(cluster, "--upstream", upstream)
    proxy.kubeconfig.write_text(cluster.pki.kubeconfig(proxy.identity, "127.0.0.1:6443", name))
    return proxy


def complaints(proxy):
    output = proxy.command("doctor", "--json", *proxy.flags)[1]
    assert "PRIVATE KEY" not in output
    return [finding for finding in json.loads(output)["findings"] if finding["level"] != "ok"]


def both_name(proxy, cause, words, code=3):
    def told():
        findings = proxy.status()["diagnosis"]["findings"]
        return {it["cause"] for it in findings} == {cause} and words in findings[0]["message"]

    wait_for(f"status to name {cause} alone", told, 40)
    exit_code, screen = proxy.command("status")
    (proxy.host.folder / "status.log").write_text(screen)
    assert exit_code == code and words in screen.splitlines()[0] and "help: " in screen, screen
    assert max(map(len, screen.splitlines())) <= 100 and "\x1b" not in screen
    found = complaints(proxy)
    assert {it["check"] for it in found} == {cause} and all(it["remedy"] for it in found), found


def test_a_healthy_node(cluster):
    with node(cluster) as proxy:
        assert proxy.start().command("status")[0] == 0 and complaints(proxy) == []


def test_a_dead_master(cluster):
    with node(cluster) as proxy:
        home = proxy.start().home()
        cluster.lead_etcd_elsewhere(home)
        with Writer(cluster, proxy.host).settle(home.ip), cluster.network.black_hole(home.host):
            both_name(proxy, "master", f"{home.ip}:6443 is unreachable")
    cluster.wait_ready()


@pytest.mark.by_hand
def test_a_frozen_master(cluster):
    with node(cluster) as proxy:
        home = proxy.start().home()
        with Writer(cluster, proxy.host).settle(home.ip), stopped(home.apiserver):
            both_name(proxy, "master", f"{home.ip}:6443 is frozen")
    cluster.wait_ready()


def test_etcd_stalled(cluster):
    with node(cluster) as proxy, Writer(cluster, proxy.start().host).settle():
        with stopped(*(master.etcd for master in cluster.masters)):
            both_name(proxy, "etcd", "etcd is stalled", code=4)
    cluster.wait_ready()


def dns_down(cluster):
    with node(cluster) as proxy, cluster.network.no_dns(proxy.start().host):
        both_name(proxy, "discovery", "DNS fails")


def a_placeholder_record(cluster):
    cluster.network.publish(f"early.{API_NAME}", ["203.0.113.123"])
    with node(cluster, f"early.{API_NAME}") as proxy:
        both_name(proxy.start(usable=0), "discovery", "placeholder", code=4)


def the_nodes_own_link_down(cluster):
    with node(cluster) as proxy, cluster.network.link_down(proxy.start().host):
        both_name(proxy, "network", "own network", code=4)


def an_expired_client_certificate(cluster):
    with node(cluster) as proxy:
        proxy.start().rotate_to(cluster.pki.node_identity(proxy.host.name, days=-1))
        both_name(proxy, "credentials", "certificate has expired")


def another_clusters_apiserver_on_an_old_address(cluster):
    stranger = Master(cluster, cluster.network.host("stranger"), Pki(cluster.folder / "strangers-pki"))
    stranger.start_as_guest(etcd_prefix="/stranger")
    cluster.network.publish(f"reused.{API_NAME}", [master.ip for master in [*cluster.masters, stranger]])
    try:
        with node(cluster, f"reused.{API_NAME}") as proxy:
            both_name(proxy.start(), "master", f"{stranger.ip}:6443 is foreign")
    finally:
        stranger.apiserver.stop()


def a_missing_certificate_name(cluster):
    with node(cluster, name="") as proxy:
        proxy.start()
        for _ in range(8):
            result = attempt(
                *proxy.host.enter, KUBE_BIN / "kubectl", "--kubeconfig", proxy.kubeconfig, "get", "--raw", "/api"
            )
            assert "x509" in result.stderr
        both_name(proxy, "certificate-name", "lacks the name")
        assert proxy.daemon.log.read_text().count("mid-handshake") == 1


def the_port_taken(cluster):
    proxy = node(cluster)
    squatter = proxy.host.start("squatter", "busybox", "httpd", "-f", "-p", "127.0.0.1:6443", "-h", proxy.host.folder)
    try:
        wait_for("squatter", lambda: "6443" in attempt(*proxy.host.enter, "ss", "-Hltn").stdout)
        [found] = complaints(proxy)
        assert found["check"] == "port" and f"busybox (pid {squatter.process.pid})" in found["message"]
        assert "busybox" in attempt(*proxy.host.enter, LIFELINE, "run", *proxy.flags).stderr
        assert proxy.command("status")[0] == 5
    finally:
        squatter.stop()


SIDE_BY_SIDE = [
    dns_down,
    a_placeholder_record,
    the_nodes_own_link_down,
    an_expired_client_certificate,
    another_clusters_apiserver_on_an_old_address,
    a_missing_certificate_name,
    the_port_taken,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()
