"""The fence fails open, holds no more privilege than it must, and says when it cannot work."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from rig.box import Box
from rig.clients import PROXY, Watcher
from rig.machine import BUSYBOX
from rig.network import Namespace
from rig.pods import MASQUERADE, SERVICE, Node, ruleset
from rig.proxy import Proxy, read_status
from rig.session import Session
from rig.shell import LIFELINE, wait_for

NET_ADMIN, NET_RAW, DAC_READ_SEARCH, NET_BIND_SERVICE = (1 << bit for bit in (12, 13, 2, 10))


def capabilities(status):
    """All that any thread has or could raise, from the text of its `status` files."""
    held = 0
    for mask in re.findall(r"^Cap(?:Inh|Prm|Eff|Amb):\s+(\w+)", status, re.M):
        held |= int(mask, 16)
    assert "NoNewPrivs:\t1" in status and "NoNewPrivs:\t0" not in status
    return held


def capabilities_of(pid):
    return capabilities("".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")))


@contextmanager
def fencing(cluster, node):
    """Only this node loses a master, so kube-proxy keeps it as an endpoint."""
    victim = cluster.masters[0]
    with cluster.network.parted(node.host, victim.host):
        wait_for("the fence", lambda: node.dead() == [victim.ip])
        yield victim


def has_table(node):
    return "kube-lifeline" in ruleset(node.host, "tables")


def relay_serves(cluster, host):
    with Session(host, PROXY, cluster.context()) as session:
        return session.request("/version")[0] == 200


def only_the_helper_may_touch_the_network_and_both_outlive_a_reload(cluster):
    with Node(cluster) as node:
        node.start()
        assert capabilities_of(node.daemon.process.pid) == DAC_READ_SEARCH | NET_BIND_SERVICE
        assert capabilities_of(node.helper()) == NET_ADMIN | NET_RAW
        assert node.host.run("ss", "-Hlx", "state", "listening") == ""
        for pid in node.daemon.pids():
            os.kill(pid, signal.SIGHUP)
        with fencing(cluster, node):
            assert node.fence()["active"]
            (node.host.folder / "ruleset.log").write_text(ruleset(node.host, "table", "inet", "kube-lifeline"))
        wait_for("a healthy node", lambda: node.command("status")[0] == 0)
        code, output = node.command("doctor", *node.flags)
        assert code == 0 and "sees the way to 10.96.0.1:443" in output, output


def no_rule_outlives_sigkill(cluster):
    with Node(cluster) as node:
        node.start()
        with fencing(cluster, node):
            # A stopped helper cannot notice that its channel has closed.
            os.kill(node.helper(), signal.SIGSTOP)
            node.daemon.stop(signal.SIGKILL)
            wait_for("no table", lambda: not has_table(node), 5)

        node.start()
        with fencing(cluster, node):
            os.kill(node.helper(), signal.SIGKILL)
            wait_for("no table", lambda: not has_table(node), 5)
        wait_for("word of it", lambda: "its helper is not running" in node.command("status")[1], 5)
        assert node.fence()["fenced"] == [] and relay_serves(cluster, node.host)
        with Session(node.host, ("127.0.0.1", 7446), None) as admin:
            assert admin.request("/livez/fence")[0] == 503


def nothing_matches_3_s_after_sigstop_and_a_master_that_has_recovered_meanwhile_keeps_its_clients(cluster, figure):
    with Node(cluster) as node:
        node.start()
        for name, pid in (("proxy", node.daemon.process.pid), ("helper", node.helper())):
            with fencing(cluster, node) as victim:
                assert "timeout 2s500ms" in ruleset(node.host, "set", "inet", "kube-lifeline", "lease")
                os.kill(pid, signal.SIGSTOP)
                start = time.monotonic()
                wait_for("an end of the lease", lambda: not node.dead(), 10, every=0.02)
                figure(f"fence, SIGSTOP of the {name}: nothing matches", time.monotonic() - start, 3)
            time.sleep(1)
            with Watcher(cluster, node.pod, node.by_service).settle(victim.ip) as watcher:
                os.kill(pid, signal.SIGCONT)
                time.sleep(4)
                assert watcher.cut_at == [] and node.fence()["active"]
            node.wait_usable()


def a_flush_and_a_restart_of_kube_proxy_break_nothing(cluster):
    for mode in ("nftables", "iptables"):
        with Node(cluster, mode=mode) as node:
            node.start()
            with fencing(cluster, node) as victim:
                node.host.run("nft", "flush", "ruleset")
                assert ruleset(node.host, "tables") == "table inet kube-lifeline\n" and node.dead() == [victim.ip]
                node.pod.masquerade()
                node.kube_proxy.stop()
                node.start_kube_proxy()
                assert [node.visit_service() for _ in range(12)] == [200] * 12
            wait_for("an empty fence", lambda node=node: not node.fence()["detour"])
            wait_for("kube-proxy's own rules at work", lambda node=node: node.visit_service() == 200)


def a_master_that_fails_only_new_connections_gets_a_detour_and_keeps_its_clients(cluster, figure):
    with Node(cluster) as node:
        node.start()
        victim = cluster.masters[0]
        syns = f"ip saddr {node.host.ip} ip daddr {victim.ip} tcp flags syn"
        with node.clients_on(victim, "pod") as held, cluster.network.dropping(syns):
            start = time.monotonic()
            wait_for("a detour", lambda: node.fence()["detour"], 40)
            figure("fence, a master drops SYNs: detour", time.monotonic() - start, 15)
            assert [node.visit_service() for _ in range(12)] == [200] * 12
        assert [client.cut_at for client in held["pod"]] == [[], []] and node.cuts() == []


def assert_explained(cluster, proxy, *words):
    def output(*command):
        code, text = proxy.command(*command)
        return code != 0 and all(word in " ".join(text.split()) for word in words)

    wait_for(f"{words} in status", lambda: output("status"))
    assert output("doctor", *proxy.flags) and relay_serves(cluster, proxy.host)
    assert proxy.status()["diagnosis"]["health"] == "degraded"


def without_the_capabilities_the_relay_serves_and_says_why(cluster):
    with Proxy(cluster, "--fence") as proxy:
        limited = ["setpriv", "--bounding-set=-net_admin,-net_raw", LIFELINE]
        proxy.daemon = proxy.host.start("kube-lifeline", *limited, "run", *proxy.flags)
        assert_explained(cluster, proxy, "CAP_NET_ADMIN and CAP_NET_RAW", "start it as root")


def on_a_data_path_that_bypasses_netfilter_the_relay_serves_and_says_why(cluster):
    with Proxy(cluster, "--fence") as proxy:
        # As eBPF would, this translates the Service's address where conntrack cannot see it.
        (service, port), master = SERVICE, cluster.masters[0].ip
        rules = f"""table ip bypass {{
            set ports {{ type inet_service; flags dynamic; }}
            chain out {{ type route hook output priority -400;
                ip daddr {service} update @ports {{ tcp sport }} notrack ip daddr set {master} tcp dport set 6443; }}
            chain back {{ type filter hook prerouting priority -400;
                ip saddr {master} tcp dport @ports notrack ip saddr set {service} tcp sport set {port}; }}
            }}"""
        proxy.host.run("nft", "-f", "-", stdin=rules)
        proxy.start()
        assert_explained(cluster, proxy, "bypass netfilter", "leave Services to kube-proxy")


def a_plugin_that_takes_pods_past_netfilter_is_named(cluster):
    with Node(cluster) as node:
        node.host.ip_commands("link add bpfin.cali type veth peer name bpfout.cali")
        assert_explained(cluster, node.start(), "Calico's eBPF data plane")


def start_real_pod(box):
    """The kubelet runs it, and the plugin `ptp` gives it an address. The test's clients join its network."""
    box.run("sh", "-c", "mkdir -p /opt/cni && cp -rT /usr/lib/cni /opt/cni/bin")
    addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    plugins = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
    box.host.sysctl("net/ipv4/ip_forward", 1)
    box.host.run("nft", "-f", "-", stdin=MASQUERADE)
    box.write("/etc/cni/net.d/10-pods.conflist", json.dumps(plugins))
    box.run("systemctl", "restart", "containerd")
    container = {"name": "main", "image": BUSYBOX, "imagePullPolicy": "Never", "command": ["/busybox", "sleep", "4242"]}
    metadata = {"name": "web", "namespace": "shop"}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
    box.write("/etc/kubernetes/manifests/web.yaml", json.dumps(manifest))
    pid = wait_for("the pod", lambda: box.run("pgrep", "--full", "^/busybox sleep 4242"), 40).strip()
    network, name = Path(f"/proc/{box.init}/root/proc/{pid}/ns/net"), f"pod-{box.name}"
    return Namespace(name, "10.244.0.2", box.host.folder.with_name(name), network)


def under_systemd_install_turns_it_on_and_uninstall_leaves_nothing(cluster):
    with Box(cluster) as box:
        box.start_node().install_package()
        pod, before = start_real_pod(box), box.snapshot()
        box.start_kube_proxy(f"{cluster.masters[1].ip}:6443")
        for first in (["--fence"], []):
            box.run("kube-lifeline", "install", "--yes", *first)
            kubelet = box.main_pid("kubelet")
            box.run("kube-lifeline", "install", "--yes", "--fence")
            assert box.main_pid("kubelet") == kubelet
            wait_for("the fence", lambda: (fence := read_status(box.host)["fence"])["active"] and fence["service"])

            proxy = box.main_pid("kube-lifeline")
            helper = box.run("cat", f"/proc/{proxy}/task/{proxy}/children").strip()
            held = [capabilities(box.run("sh", "-c", f"cat /proc/{pid}/task/*/status")) for pid in (proxy, helper)]
            assert held == [0, NET_ADMIN | NET_RAW]

            victim = cluster.masters[0]
            watcher = wait_for("the Service", lambda v=victim: Watcher(cluster, pod, lambda: SERVICE).settle(v.ip))
            with watcher, cluster.network.parted(box.host, victim.host):
                wait_for("a free watch", lambda watcher=watcher: watcher.cut_at, 10)
            wait_for("the pod's name", lambda: f"shop/web-{box.name} ({pod.ip})" in box.lifeline("status")[1], 5)
            box.run("kube-lifeline", "uninstall", "--yes")
            assert "kube-lifeline" not in ruleset(box.host, "tables")
            assert [line for line in box.snapshot()[0].splitlines() if "kube-proxy" not in line] == before[
                0
            ].splitlines()


def on_a_kernel_without_nftables_the_relay_serves_and_says_why(cluster):
    with Box(cluster) as box:
        box.start_node().install("--fence")
        # To the helper, this sandbox is a kernel that has no netlink interface to netfilter.
        sandbox = "[Service]\nRestrictAddressFamilies=\nRestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX\n"
        box.write("/etc/systemd/system/kube-lifeline.service.d/old.conf", sandbox, 0o644)
        box.run("systemctl", "daemon-reload")
        box.run("systemctl", "restart", "kube-lifeline")
        wait_for("a fault", lambda: read_status(box.host)["fence"]["problem"])
        assert relay_serves(cluster, box.host)
        assert "Linux 5.12 or later" in " ".join(box.attempt("kube-lifeline", "status").stdout.split())
        findings = json.loads(box.attempt("kube-lifeline", "doctor", "--json").stdout)["findings"]
        (finding,) = [each for each in findings if each["check"] == "fence"]
        assert finding["level"] == "fail" and "nf_tables" in finding["remedy"]


SIDE_BY_SIDE = [
    only_the_helper_may_touch_the_network_and_both_outlive_a_reload,
    no_rule_outlives_sigkill,
    nothing_matches_3_s_after_sigstop_and_a_master_that_has_recovered_meanwhile_keeps_its_clients,
    a_flush_and_a_restart_of_kube_proxy_break_nothing,
    a_master_that_fails_only_new_connections_gets_a_detour_and_keeps_its_clients,
    without_the_capabilities_the_relay_serves_and_says_why,
    on_a_data_path_that_bypasses_netfilter_the_relay_serves_and_says_why,
    a_plugin_that_takes_pods_past_netfilter_is_named,
    under_systemd_install_turns_it_on_and_uninstall_leaves_nothing,
    on_a_kernel_without_nftables_the_relay_serves_and_says_why,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()
