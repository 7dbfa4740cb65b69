"""Faults that a probe on a kept connection does not meet, and links that are slow or come back."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

from rig.clients import FROM_ETCD, PROXY, Newcomers, Watcher, Writer, writer_and_watcher
from rig.gray import guest_as_home, out_of_descriptors, serving, trusting_only
from rig.pki import API_NAME, SERVICE_NAME, Pki
from rig.proxy import Proxy, read_admin
from rig.session import Session
from rig.shell import run, wait_for


def blames(proxy, master, verdict, words):
    """`status` and the metrics name that master and its fault, and no other."""

    def told():
        findings = proxy.status()["diagnosis"]["findings"]
        return len(findings) == 1 and f"{master.ip}:6443 is {verdict}" in findings[0]["message"] and findings[0]

    finding = wait_for(f"status to say {verdict}", told, 40)
    assert words in finding["message"] + finding["remedy"], finding
    code, screen = proxy.command("status")
    assert code == 3 and max(map(len, screen.splitlines())) <= 100, screen
    series = f'kube_lifeline_backend_verdict{{backend="{master.ip}:6443",verdict="{verdict}"}} 1'
    assert series in read_admin(proxy.host, "/metrics").decode()


def fails_only_new_connections(proxy, master, fault, figure, verdict, words, name=SERVICE_NAME):
    cluster = proxy.cluster
    with writer_and_watcher(cluster, proxy.host, master) as (writer, watcher), fault:
        start = time.monotonic()
        with Newcomers(cluster, proxy.host, name=name):
            wait_for("another home", lambda: proxy.home_address() != master.ip, every=0.05)
            figure(f"{words}: no new connection goes there", time.monotonic() - start, 3)
        with Newcomers(cluster, proxy.host, name=name) as later:
            blames(proxy, master, verdict, words)
            time.sleep(3)
        assert later.took and not later.failures, later.failures
        assert (writer.cut_at, watcher.cut_at) == ([], []) and writer.served_at > time.monotonic() - 3


def moves_its_clients(proxy, master, fault, figure, verdict, words, target):
    cluster = proxy.cluster
    with writer_and_watcher(cluster, proxy.host, master) as (writer, watcher), fault:
        start = time.monotonic()
        wait_for("both cuts", lambda: writer.served_after_cut and watcher.cut_at, 40)
        figure(f"{verdict}: clients moved", max(writer.served_after_cut, *watcher.cut_at) - start, target)
        assert writer.master != master.ip
        blames(proxy, master, verdict, words)


def firewalled(cluster, figure, action, words):
    with Proxy(cluster) as proxy:
        home = proxy.start().home()

        def fault():
            syns = f"ip saddr {proxy.host.ip} tcp dport 6443 tcp flags & (syn | ack) == syn"
            return cluster.network.dropping(syns, inside=home.host, hook="input", action=action)

        with Watcher(cluster, proxy.host).settle(home.ip) as watcher, fault():
            blames(proxy, home, "not accepting", words)
        assert not watcher.cut_at
    with Proxy(cluster, host=proxy.host) as proxy:
        fails_only_new_connections(proxy.start(), home, fault(), figure, "not accepting", words)


def syns_dropped(cluster, figure):
    firewalled(cluster, figure, "drop", "SYNs are dropped")


def syns_prohibited(cluster, figure):
    firewalled(cluster, figure, "reject with icmp type admin-prohibited", "prohibited")


def syns_reset(cluster, figure):
    firewalled(cluster, figure, "reject with tcp reset", "refused")


def large_packets_lost_in_either_direction(cluster, figure):
    for direction in ("ip saddr {master} ip daddr {node}", "ip saddr {node} ip daddr {master}"):
        with Proxy(cluster) as proxy:
            home = proxy.start().home()
            large = direction.format(master=home.ip, node=proxy.host.ip) + " meta length > 1200"
            moves_its_clients(proxy, home, cluster.network.dropping(large), figure, "mtu blackhole", "MTU", 12)


def faults_of_the_apiserver_itself(cluster, figure):
    with guest_as_home(cluster, "gray") as (guest, new_proxy):
        with new_proxy() as proxy:
            fails_only_new_connections(proxy, guest, out_of_descriptors(guest), figure, "not accepting", "open files")
        with new_proxy() as proxy:
            expired = serving(guest, [API_NAME, SERVICE_NAME], days=-1)
            fails_only_new_connections(proxy, guest, expired, figure, "foreign", "has expired")
        with new_proxy() as proxy:
            renamed = serving(guest, [SERVICE_NAME], days=30)
            fails_only_new_connections(proxy, guest, renamed, figure, "foreign", f"name {API_NAME}", name=API_NAME)
        with new_proxy() as proxy:
            swapped = trusting_only(guest, Pki(cluster.folder / "other-client-pki"))
            moves_its_clients(proxy, guest, swapped, figure, "rejects node", "--client-ca-file", 15)


def a_name_with_aaaa_records_on_a_node_without_ipv6(cluster):
    name = f"dual.{API_NAME}"
    cluster.network.publish(name, [*(master.ip for master in cluster.masters), "2001:db8::10", "2001:db8::11"])
    with Proxy(cluster, "--upstream", name) as proxy:
        proxy.start()
        wait_for("two verdicts", lambda: list(proxy.verdicts().values()).count("unroutable") == 2)
        code, screen = proxy.command("status")
        assert code == 0 and screen.count("no route for IPv6") == 1 and "3 of 3" in screen, screen
        report = json.loads(proxy.command("doctor", "--json", *proxy.flags)[1])
        assert all(finding["level"] == "ok" for finding in report["findings"] if finding["check"] == "master")


def on_a_slow_link(cluster, figure, round_trip):
    with Proxy(cluster) as proxy, cluster.network.delayed(proxy.host, round_trip):
        home = proxy.start().home()
        with writer_and_watcher(cluster, proxy.host, home) as (writer, watcher):
            with Newcomers(cluster, proxy.host, every=1) as newcomers:
                for _ in range(15):
                    assert proxy.status()["diagnosis"]["health"] == "healthy"
                    time.sleep(1)
            assert newcomers.took and not newcomers.failures and not proxy.cuts(), newcomers.failures
            with cluster.network.parted(proxy.host, home.host):
                start = time.monotonic()
                wait_for("both cuts", lambda: writer.cut_at and watcher.cut_at, 60)
    what = f"round trip of {round_trip} s, master black-holed: left"
    figure(what, writer.cut_at[0] - start, 2 + 8 * round_trip)


def a_round_trip_of_350_ms(cluster, figure):
    on_a_slow_link(cluster, figure, 0.35)


def a_round_trip_of_1500_ms(cluster, figure):
    on_a_slow_link(cluster, figure, 1.5)


def packets_that_come_back(cluster, figure):
    """The kernel sends a lost write again about 14 s after it, and then not until about 27 s."""
    for seconds, moves in ((12, False), (17, True)):
        with Proxy(cluster) as proxy, Watcher(cluster, proxy.start().host) as watcher:
            with Session(proxy.host, PROXY, cluster.context(), timeout=40) as session:
                session.request(FROM_ETCD)
                with cluster.network.parted(proxy.host, *(master.host for master in cluster.masters)):
                    session.socket.sendall(f"GET {FROM_ETCD} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
                    time.sleep(seconds)
                back = time.monotonic()
                try:
                    was_moved = not session.socket.recv(1)
                except OSError:
                    was_moved = True
            took = time.monotonic() - back
            assert was_moved == moves and not watcher.cut_at
            figure(f"packets back after {seconds} s: writer {'moved' if moves else 'resumes'}", took, 2 if moves else 5)


def a_write_that_the_kernel_repeats_slowly(cluster):
    """After a lost SYN-ACK the kernel waits 3 s between two tries, so 10 s of silence hold only three or four."""
    with Proxy(cluster) as proxy, ThreadPoolExecutor() as pool:
        syn_acks = f"ip daddr {proxy.start().host.ip} tcp flags & (syn | ack) == syn | ack"
        first_of_each = "meter ports { tcp dport limit rate 1/hour burst 1 packets }"
        with cluster.network.dropping(f"{syn_acks} {first_of_each}"):
            session = Session(proxy.host, PROXY, cluster.context(), timeout=40)
        with session:
            sockets = proxy.host.run("ss", "--oneline", "--tcp", "--numeric", "--info", "state", "established")
            ports = re.findall(rf"{proxy.host.ip}:(\d+) .* rto:\d{{4}}", sockets)
            assert ports, sockets
            with cluster.network.dead_flows(proxy.host, ports):
                reply = pool.submit(session.request, "/version")
                time.sleep(10)
            assert reply.result()[0] == 200 and not proxy.cuts()


def a_run_of_lost_packets_on_a_lossy_path(cluster):
    """The kernel doubles its wait for a write of many packets, so 8 s of silence hold only five retransmissions."""
    with Proxy(cluster) as proxy, Session(proxy.start().host, PROXY, cluster.context(), timeout=40) as session:
        master = cluster.certificates[session.certificate]
        ports = proxy.ports_to(master)
        some_syns = f"ip saddr {proxy.host.ip} tcp flags & (syn | ack) == syn numgen inc mod 4 == 3"
        with ThreadPoolExecutor() as pool, cluster.network.dropping(some_syns):
            with cluster.network.dead_flows(proxy.host, ports):
                reply = pool.submit(session.request, "/version?" + "x" * 20_000)
                time.sleep(8)
            assert reply.result()[0] == 200 and not proxy.cuts()


def a_virtual_address_that_leaves_this_host_and_returns(cluster, figure):
    master, virtual = cluster.masters[-1], cluster.network.spare_address()
    upstreams = ["--upstream", virtual, "--upstream", cluster.masters[0].ip, "--prefer", virtual]

    def address(verb):
        run(*master.host.enter, "ip", "address", verb, f"{virtual}/32", "dev", "eth0")

    address("add")
    with Proxy(cluster, "--listen", "127.0.0.1:7443", *upstreams, host=master.host) as proxy:
        proxy.start(usable=2)
        with Writer(cluster, proxy.host, lambda: ("127.0.0.1", 7443)).settle(master.ip) as writer:
            address("delete")
            start = time.monotonic()
            served = wait_for("service", lambda: writer.served_after_cut)
        figure("a virtual address leaves this host: writer served again", served - start, 1.2)
        assert proxy.verdicts()[virtual] == "unreachable"
        address("add")
        wait_for("its return", lambda: proxy.verdicts()[virtual] == "ready")
    address("delete")


def the_nearest_master_is_the_home(cluster):
    with guest_as_home(cluster, "far") as (far, _), cluster.network.delayed(far.host, 0.02):
        # A node whose hash puts the far one first.
        for _ in range(40):
            with Proxy(cluster, "--upstream", far.ip, "--upstream", cluster.masters[0].ip) as proxy:
                if proxy.start(usable=2).home_address() == far.ip:
                    break
        else:
            raise AssertionError("no node has the far master as its home")
        with Proxy(cluster, *proxy.flags[2:], "--prefer", "nearest", host=proxy.host) as proxy:
            proxy.start(usable=2)
            with Writer(cluster, proxy.host).settle(cluster.masters[0].ip) as writer:
                time.sleep(5)
                assert proxy.home_address() == cluster.masters[0].ip and not writer.cut_at
                with cluster.network.parted(proxy.host, cluster.masters[0].host):
                    wait_for("the far master", lambda: writer.served_after_cut and writer.master == far.ip)


SIDE_BY_SIDE = [
    syns_dropped,
    syns_prohibited,
    syns_reset,
    large_packets_lost_in_either_direction,
    faults_of_the_apiserver_itself,
    a_name_with_aaaa_records_on_a_node_without_ipv6,
    a_round_trip_of_350_ms,
    a_round_trip_of_1500_ms,
    packets_that_come_back,
    a_write_that_the_kernel_repeats_slowly,
    a_run_of_lost_packets_on_a_lossy_path,
    a_virtual_address_that_leaves_this_host_and_returns,
    the_nearest_master_is_the_home,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()
