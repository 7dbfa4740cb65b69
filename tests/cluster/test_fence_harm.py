"""The fence is never worse than no fence. Each trouble meets a control node too, or a client that has no fence."""

import signal
import socket
import time
from contextlib import ExitStack, contextmanager

import pytest
from rig.clients import Newcomers, Watcher
from rig.cluster import Master, stopped
from rig.ebpf import TcAndRedirects
from rig.gray import identity_refused_by
from rig.pki import API_NAME
from rig.plugged import BY_TAP_AND_CONNECT, PluggedNode
from rig.pods import Node, generation
from rig.session import Session
from rig.shell import wait_for
from rig.slow_etcd import relayed_etcd
from rig.twins import leader_on, pods_on, still_leads, twins


def a_master_that_is_silent_again_and_again_cuts_no_pod_and_stays_avoided(cluster):
    victim = cluster.masters[0]
    with twins(cluster) as nodes, pods_on(nodes[0], victim, 0.5) as fenced, pods_on(nodes[1], victim, 0.5) as control:
        for seconds in (2, 3, 1, 3):
            cluster.network.silence(victim.host, [node.host for node in nodes], seconds)
            time.sleep(6 - seconds)
            assert nodes[0].fence()["detour"]["backend"] != f"{victim.ip}:6443"
    assert (fenced.cut, fenced.failed, nodes[0].cuts()) == (control.cut, 0, [])
    assert control.cut == 0 and control.longest_wait > 3


def a_master_that_refuses_the_kubelets_certificate_keeps_its_pods(cluster):
    victim = cluster.masters[1]
    with Node(cluster) as node, pods_on(node.start(), victim, 0.5) as pods, identity_refused_by(victim, node):
        wait_for("the verdict", lambda: node.verdicts()[victim.ip] == "rejects node")
        time.sleep(8)
        assert node.verdicts()[victim.ip] == "rejects node"
    assert (pods.cut, pods.failed, node.cuts()) == (0, 0, [])


def no_new_connection_fails_when_the_master_of_the_detour_stops_listening(cluster):
    with Node(cluster) as node, cluster.network.parted(node.start().host, cluster.masters[0].host):
        target = cluster.master(wait_for("a detour", lambda: node.fence()["detour"])["backend"].split(":")[0])
        syns = f"ip saddr {node.host.ip} tcp dport 6443 tcp flags & (syn | ack) == syn"
        refusing = cluster.network.dropping(syns, inside=target.host, hook="input", action="reject with tcp reset")
        with ExitStack() as stack:
            # A proxy that is stopped cannot move its detour, so each of these meets the refusal.
            with stopped(node.daemon):
                stack.enter_context(refusing)
                visitors = [Newcomers(cluster, place, node.by_service, every=0.1) for place in (node.pod, node.host)]
                with pytest.raises(ConnectionRefusedError):
                    Session(node.pod, (target.ip, 6443), None)
                for each in visitors:
                    stack.enter_context(each)
                time.sleep(0.3)
            # As an apiserver that stops does, it ends the probes' connection too.
            with cluster.network.dropping(
                f"ip saddr {node.host.ip}", inside=target.host, hook="input", action="reject with tcp reset"
            ):
                time.sleep(3)
                assert node.fence()["detour"]["backend"] != f"{target.ip}:6443"
        assert [each.failures for each in visitors] == [[], []] and all(each.took for each in visitors)


def a_connection_that_waits_for_a_vanished_master_takes_the_detour_though_no_master_has_a_route_to_pods(cluster):
    victim = cluster.masters[0]
    with Node(cluster) as node, node.start().service_leading_to(victim):
        node.host.run("nft", "delete table inet plugin")
        with cluster.network.parted(node.host, victim.host):
            with Session(node.pod, node.service, cluster.context(), timeout=20) as session:
                assert cluster.certificates[session.certificate] != victim.ip


def a_new_connection_from_the_port_of_an_old_one_takes_the_detour(cluster):
    """Conntrack outlasts a socket that was reset, and one that went without a word, as with its pod."""
    victim, tcp_repair = cluster.masters[0], 19

    def connect_from(place, address):
        with place.socket() as again:
            again.settimeout(10)
            again.bind(address)
            return again.connect_ex(node.service)

    with Node(cluster) as node, ExitStack() as stack:
        node.start()
        gone = {}
        for place in (node.pod, node.host):
            with Watcher(cluster, place, node.by_service).settle(victim.ip).session as session:
                gone[place] = session.socket.getsockname()
                session.socket.setsockopt(socket.IPPROTO_TCP, tcp_repair, 1)
        with Watcher(cluster, node.pod, node.by_service).settle(victim.ip) as watcher:
            reset = watcher.session.socket.getsockname()
            stack.enter_context(cluster.network.parted(node.host, victim.host))
            wait_for("a free watch", lambda: watcher.cut_at, every=0.01)
        assert [connect_from(*each) for each in [(node.pod, reset), *gone.items()]] == [0, 0, 0]


def a_load_balancer_that_the_endpoints_list_is_never_rejected(cluster):
    """The masters stand for the balancer's addresses: the upstream and the endpoints both list them."""
    victim = cluster.masters[2]
    with Node(cluster, "--load-balancer") as node:
        watcher = Watcher(cluster, node.start().pod, node.by_service).settle(victim.ip)
        with watcher, cluster.network.parted(node.host, victim.host):
            wait_for("the verdict", lambda: node.verdicts()[victim.ip] == "unreachable")
            time.sleep(5)
            assert (node.fence()["fenced"], node.fence()["detour"], watcher.cut_at) == ([], None, [])


@contextmanager
def master_that_is_no_endpoint(cluster):
    """Gives it, and a name that lists it beside the others."""
    guest = Master(cluster, cluster.network.host("guest"), cluster.pki)
    guest.start_as_guest()
    try:
        name = f"{guest.host.name}.{API_NAME}"
        cluster.network.publish(name, [master.ip for master in [*cluster.masters, guest]])
        yield guest, name
    finally:
        guest.apiserver.stop()


def a_pod_that_reaches_a_master_before_the_list_names_it_is_freed_whatever_status_has_counted(cluster, figure):
    with master_that_is_no_endpoint(cluster) as (guest, name), Node(cluster, "--upstream", name) as node:
        node.start(usable=4)
        with node.service_leading_to(guest):
            # A report uses a count for 2 s.
            time.sleep(2)
            assert node.metric(f'backend_flows{{backend="{guest.ip}:6443"}}') == 0
            watcher = Watcher(cluster, node.pod, node.by_service).settle(guest.ip)
        with watcher, cluster.network.black_hole(guest.host):
            start = time.monotonic()
            freed = wait_for("a free watch", lambda: watcher.cut_at)[0]
            figure("fence, a master vanishes before it is listed: idle watch freed", freed - start, 4.5)


def an_unlisted_master_is_watched_while_it_has_flows(cluster, figure, retire_after, wait):
    with master_that_is_no_endpoint(cluster) as (guest, name):
        with Node(cluster, "--upstream", name) as used, Node(cluster, "--upstream", name) as unused:
            for node in (used, unused):
                (config := node.host.folder / "config.yaml").write_text(f"timings: {{retire-after: {retire_after}}}")
                node.flags += ["--config", config]
                node.start(usable=4)
            with used.service_leading_to(guest):
                watcher = Watcher(cluster, used.pod, used.by_service).settle(guest.ip)
            with watcher:
                cluster.network.publish(name, [master.ip for master in cluster.masters])
                time.sleep(wait)
                wait_for("the master dropped where it has no flow", lambda: guest.ip not in unused.verdicts())
                wait_for("the verdict", lambda: used.verdicts()[guest.ip] == "retired")
                wait_for("a healthy node", lambda: used.command("status")[0] == 0)
                assert "watched while it has flows" in " ".join(used.command("status")[1].split())
                assert used.metric(f'backend_flows{{backend="{guest.ip}:6443"}}') == 1
                with cluster.network.black_hole(guest.host):
                    start = time.monotonic()
                    freed = wait_for("a free watch", lambda: watcher.cut_at)[0]
                    figure("fence, an unlisted master vanishes: idle watch freed", freed - start, 4.5)
                    wait_for("the master dropped", lambda: guest.ip not in used.verdicts())


def a_master_that_has_left_every_list_is_watched_while_it_has_flows(cluster, figure):
    an_unlisted_master_is_watched_while_it_has_flows(cluster, figure, "1s", 0)


def so_it_is_80_s_later_on_the_defaults(cluster, figure):
    an_unlisted_master_is_watched_while_it_has_flows(cluster, figure, "30s", 80)


def so_it_is_where_conntrack_has_no_flow_to_count(cluster):
    with master_that_is_no_endpoint(cluster) as (guest, name):
        with PluggedNode(cluster, TcAndRedirects, "--upstream", name) as node:
            (config := node.host.folder / "config.yaml").write_text("timings: {retire-after: 1s}")
            node.flags += ["--config", config]
            with node.service_leading_to(guest):
                watcher = Watcher(cluster, node.pod, node.by_service).settle(guest.ip)
            with watcher:
                node.start(usable=4).wait_until_pods_get(BY_TAP_AND_CONNECT)
                cluster.network.publish(name, [master.ip for master in cluster.masters])
                wait_for("the verdict", lambda: node.verdicts()[guest.ip] == "retired")
                # A count would have found no flow by then.
                time.sleep(3)
                with cluster.network.black_hole(guest.host):
                    wait_for("a free watch", lambda: watcher.cut_at)
                    wait_for("the master dropped", lambda: guest.ip not in node.verdicts())


SIDE_BY_SIDE = [
    a_master_that_is_silent_again_and_again_cuts_no_pod_and_stays_avoided,
    a_master_that_refuses_the_kubelets_certificate_keeps_its_pods,
    no_new_connection_fails_when_the_master_of_the_detour_stops_listening,
    a_connection_that_waits_for_a_vanished_master_takes_the_detour_though_no_master_has_a_route_to_pods,
    a_new_connection_from_the_port_of_an_old_one_takes_the_detour,
    a_load_balancer_that_the_endpoints_list_is_never_rejected,
    a_master_that_has_left_every_list_is_watched_while_it_has_flows,
    pytest.param(so_it_is_where_conntrack_has_no_flow_to_count, marks=pytest.mark.by_hand),
    pytest.param(so_it_is_80_s_later_on_the_defaults, marks=pytest.mark.by_hand),
    pytest.param(
        a_pod_that_reaches_a_master_before_the_list_names_it_is_freed_whatever_status_has_counted,
        marks=pytest.mark.by_hand,
    ),
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()


def cached_reads_served(node, seconds):
    served, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        try:
            with Session(node.pod, node.service, node.cluster.context(), timeout=0.5) as session:
                served += session.request("/api/v1/namespaces?resourceVersion=0")[0] == 200
        except OSError:
            pass
        time.sleep(0.05)
    return served


@pytest.mark.by_hand
def test_a_slow_etcd_cuts_no_pod_a_lost_one_does_and_its_master_is_let_back_when_the_others_stop(cluster, figure):
    cluster.wait_ready()
    victim, *others = cluster.masters
    with relayed_etcd(victim) as etcd, twins(cluster) as (node, control):
        with pods_on(node, victim) as fenced, pods_on(control, victim) as unfenced:
            etcd.delay = 2.9
            wait_for("the verdict", lambda: node.verdicts()[victim.ip] == "not ready")
            time.sleep(6)
            assert node.fence()["detour"]
        assert (fenced.cut, fenced.failed, node.cuts()) == (unfenced.cut, 0, [])
        assert unfenced.cut == 0 and unfenced.longest_wait > 2.9

        etcd.delay = 3600
        wait_for("the fence", lambda: node.dead() == [victim.ip])
        with stopped(*(other.apiserver for other in others)):
            start = time.monotonic()
            wait_for("an end of it", lambda: victim.ip not in node.dead(), 10, every=0.02)
            figure("fence, the other masters stop: the fenced one is let back", time.monotonic() - start, 2)
            served, served_without = (cached_reads_served(each, 2) for each in (node, control))
        figure.note(f"  cached reads served in 2 s: {served}, and {served_without} with no fence")
        assert served > 0 and served >= served_without


@pytest.mark.by_hand
@pytest.mark.parametrize("is_the_same", [True, False], ids=["the same address", "a new address"])
@pytest.mark.parametrize("away", [2, 75])
def test_no_new_connection_fails_while_a_master_stops_and_comes_back_at(cluster, figure, is_the_same, away):
    cluster.wait_ready()
    victim = cluster.masters[-1]
    cluster.lead_etcd_elsewhere(victim)
    with twins(cluster) as nodes, ExitStack() as stack:
        victim.apiserver.send(signal.SIGTERM)
        # Until the detour or kube-proxy's change is in the kernel, a connection may meet the stop on either node.
        wait_for("a detour", lambda: nodes[0].elements("detoured4"), every=0.02)
        visitors = [stack.enter_context(Newcomers(cluster, each.pod, each.by_service, every=0.05)) for each in nodes]
        victim.apiserver.process.wait(100)
        time.sleep(away)
        if is_the_same:
            victim.start_apiserver()
            victim.wait_ready()
        else:
            cluster.masters.remove(victim)
            cluster.remove_member(victim.etcd_ids()[0])
            victim.stop()
            cluster.add_master()
            cluster.publish()
        time.sleep(15)
    fenced, control = (f"{len(each.failures)} of {each.opened}" for each in visitors)
    figure.note(f"a master away for {away} s: {fenced} new connections fail, and {control} with no fence")
    assert visitors[0].took and not visitors[0].failures


@pytest.mark.by_hand
def test_kube_proxy_goes_on_beside_144_000_iptables_rules(cluster, figure):
    victim = cluster.masters[0]
    chains = range(12_000)
    rules = [f":BULK-{chain} - [0:0]" for chain in chains]
    rules += [
        f"-A BULK-{chain} -d 192.0.2.{rule} -p tcp -m tcp --dport 80 -m comment --comment bulk -j RETURN"
        for chain in chains
        for rule in range(12)
    ]
    with twins(cluster, mode="iptables") as nodes:
        for node in nodes:
            node.host.run("iptables-restore", "--noflush", stdin="\n".join(["*nat", *rules, "COMMIT\n"]))
        with cluster.network.parted(nodes[0].host, victim.host):
            wait_for("the fence", lambda: nodes[0].fence()["fenced"])
            for node, what in zip(nodes, ("a master is fenced", "control"), strict=True):
                # Only a full sync runs `iptables-save`, and each start is one.
                node.kube_proxy.stop()
                service = {"metadata": {"generateName": "bulk-"}, "spec": {"ports": [{"port": 80}]}}
                ip = cluster.api("/api/v1/namespaces/default/services", "POST", service)["spec"]["clusterIP"]
                start, before = time.monotonic(), generation(node.host)
                node.start_kube_proxy()
                listing = ["iptables", "--list-rules", "KUBE-SERVICES"]
                wait_for("its rule", lambda n=node, i=ip, c=listing: i in n.host.run(*c), 60, every=0.5)
                figure(f"144,000 iptables rules, {what}: a new Service works", time.monotonic() - start, 10, limit=30)
                assert generation(node.host) > before
            assert nodes[0].fence()["fenced"]


@pytest.mark.by_hand
def test_a_real_scheduler_keeps_its_lease_20_times_of_20(cluster, figure):
    kept, kept_without = 0, 0
    with twins(cluster) as (node, control):
        for trial in range(20):
            victim = cluster.masters[trial % 3]
            cluster.wait_ready()
            cluster.lead_etcd_elsewhere(victim)
            # A fresh proxy, since pods are moved from a frozen master only once a minute.
            node.daemon.stop()
            node.start()
            with leader_on(node, victim) as leader, leader_on(control, victim) as unfenced:
                # Against the 2 s between its renewals.
                time.sleep(2 + trial / 10)
                with stopped(victim.apiserver) if trial % 2 else cluster.network.black_hole(victim.host):
                    time.sleep(14)
                    kept += still_leads(leader)
                    kept_without += still_leads(unfenced)
    figure.note(f"kube-scheduler kept its lease {kept} times of 20, and {kept_without} with no fence")
    assert kept == 20 and kept_without < 10
