"""The fence beside what else a node has: another fence, its own firewall, and a name full of dead addresses."""

import signal
import socket
import time

from rig.data_paths import POD_RANGE
from rig.pki import API_NAME
from rig.pods import Node, generation, ruleset, with_rules
from rig.proxy import read_admin, read_status
from rig.shell import LIFELINE, wait_for

SECOND_ADMIN, SECOND_GROUP = 7447, 4242


def assert_frees_idle_watches(node, figure, what):
    victim = node.cluster.masters[0]
    with node.clients_on(victim, "pod", "hostNetwork", "host process") as held:
        with node.cluster.network.parted(node.host, victim.host):
            start = time.monotonic()
            freed = [wait_for(place, lambda w=watcher: w.cut_at, 15)[0] for place, (_, watcher) in held.items()]
            figure(f"fence, {what}: last idle watch freed", max(freed) - start, 4.5)
            # Its own probes meet silence, and no reset.
            time.sleep(2)
            assert node.verdicts()[victim.ip] == "unreachable"
        wait_for("an end of it", lambda: victim.ip not in node.dead())


def a_second_fence_stands_by_and_takes_over(cluster, figure):
    def second():
        return read_status(node.host, SECOND_ADMIN)["fence"]

    def pings():
        lines = read_admin(node.host, "/metrics", SECOND_ADMIN).decode().splitlines()
        return sum(float(line.split()[1]) for line in lines if 'probes_sent_total{kind="ping"}' in line)

    def takes_over(fence, what):
        start = time.monotonic()
        wait_for("a takeover", lambda: fence()["active"], every=0.05)
        figure(f"fence, the one at work is {what}: the other takes over", time.monotonic() - start, 5)

    first, *others = cluster.masters
    with Node(cluster) as node:
        node.start()
        flags = [*node.flags, "--listen=127.0.0.1:7444", f"--admin=127.0.0.1:{SECOND_ADMIN}"]
        apart = ["setpriv", f"--regid={SECOND_GROUP}", "--clear-groups"]
        daemon = node.host.start("second", *apart, LIFELINE, "run", *flags)
        try:
            wait_for("a fence that stands by", lambda: second()["standing_by"] and second()["service"])
            assert "stands by" in node.command("status", f"--admin=127.0.0.1:{SECOND_ADMIN}")[1]
            # Between them, the two find every master unreachable.
            blind_spots = [
                f"meta skgid 0 ip ttl 99 ip daddr {first.ip}",
                f"meta skgid {SECOND_GROUP} ip daddr {{ {others[0].ip}, {others[1].ip} }}",
            ]
            before = pings()
            with cluster.network.dropping(*blind_spots, inside=node.host, hook="output"):
                wait_for("the fence", lambda: node.dead() == [first.ip])
                time.sleep(2)
                assert [node.visit_service() for _ in range(12)] == [200] * 12
                # The fence would have had it send nearly four a second.
                assert pings() - before < 12 and "kube-lifeline-2" not in ruleset(node.host, "tables")

            node.daemon.send(signal.SIGSTOP)
            takes_over(second, "stopped")
            node.daemon.send(signal.SIGCONT)
            wait_for("the first to stand by", lambda: node.fence()["standing_by"])
            assert ruleset(node.host, "tables").count("kube-lifeline") == 1
        finally:
            daemon.stop()
        takes_over(node.fence, "killed")
        node.wait_usable()
        assert_frees_idle_watches(node, figure, "after a takeover")


def it_commits_only_when_its_orders_change(cluster):
    victim = cluster.masters[0]
    with Node(cluster) as node:
        # Its commits would count too.
        node.start().kube_proxy.stop()
        with cluster.network.parted(node.host, victim.host):
            wait_for("the fence", lambda: node.dead() == [victim.ip])

            def quiet_spell():
                before = generation(node.host)
                time.sleep(4)
                return generation(node.host) == before

            # On a busy machine the detour can move, as another master is slow.
            wait_for("4 s without a commit", quiet_spell, 20)
            assert node.dead() == [victim.ip]


def a_mark_or_a_ttl_of_anothers_has_no_effect_nor_has_a_rule_that_rewrites_ours(cluster, figure):
    rewrite = "chain early { type route hook output priority -500; ip ttl set 64 meta priority set 0; }"
    with Node(cluster) as node:
        node.start()
        with node.host.socket() as marked:
            marked.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 0x11)
            marked.settimeout(10)
            marked.connect(node.service)
        node.host.sysctl("net/ipv4/ip_default_ttl", 99)
        with with_rules(node.host, rewrite):
            assert_frees_idle_watches(node, figure, "the host has our TTL, and a rule rewrites it")


def an_ingress_policy_and_a_default_deny_output_chain_stop_no_nudge(cluster, figure):
    # kube-router's chain for a pod, which sees what the host sends too.
    policy = f"""chain pod {{ ct state established,related accept; ct state invalid drop; reject; }}
        chain forwarded {{ type filter hook forward priority 0; ip daddr {POD_RANGE} jump pod; }}
        chain sent {{ type filter hook output priority 0; ip daddr {POD_RANGE} jump pod; }}
        chain deny {{ type filter hook output priority 0; policy drop;
            oif lo accept; ct state established,related accept; tcp dport {{ 443, 6443 }} accept; udp dport 53 accept; }}"""
    for bridge in (False, True):
        with Node(cluster, bridge=bridge) as node, with_rules(node.host, policy):
            assert_frees_idle_watches(
                node.start(), figure, f"an ingress policy {'on a bridge' if bridge else 'behind a route'}"
            )


def with_58_dead_addresses_in_the_name_a_watch_is_freed_as_soon_as_ever(cluster, figure):
    name = f"crowded.{API_NAME}"
    # The hub forwards nothing.
    dead = [f"10.76.0.{number}" for number in range(1, 59)]
    cluster.network.publish(name, [*dead, *(master.ip for master in cluster.masters)])
    with Node(cluster, "--upstream", name) as node:
        node.start()
        wait_for("58 fenced addresses", lambda: len(node.fence()["fenced"]) == 58, 60)
        assert_frees_idle_watches(node, figure, "58 dead addresses")


SIDE_BY_SIDE = [
    a_second_fence_stands_by_and_takes_over,
    it_commits_only_when_its_orders_change,
    a_mark_or_a_ttl_of_anothers_has_no_effect_nor_has_a_rule_that_rewrites_ours,
    an_ingress_policy_and_a_default_deny_output_chain_stop_no_nudge,
    with_58_dead_addresses_in_the_name_a_watch_is_freed_as_soon_as_ever,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()
