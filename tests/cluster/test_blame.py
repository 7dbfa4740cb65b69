"""Trouble that resembles a fault of another kind, or of another party."""

import signal
import ssl
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from rig.clients import PROXY, Watcher
from rig.fairness import full_level, level_of_its_own
from rig.gray import guest_as_home
from rig.http2 import NodeClient
from rig.pki import API_NAME, SERVICE_NAME
from rig.pods import Node
from rig.proxy import Proxy
from rig.session import Session
from rig.shell import KUBE_BIN, attempt, wait_for


def kubelet_on(proxy, master, relayed=True):
    address = PROXY if relayed else (master.ip, 6443)
    return NodeClient(proxy.cluster, proxy.host, lambda: address).signed_in_with(proxy.identity).settle(master.ip)


def findings(proxy):
    return " ".join(finding["message"] for finding in proxy.status()["diagnosis"]["findings"])


def a_full_level(cluster, when_full, words):
    with Node(cluster) as node, level_of_its_own(node, when_full), ExitStack() as stack:
        home = node.start().home()
        relayed, control = (stack.enter_context(kubelet_on(node, home, each)) for each in (True, False))
        in_pod = stack.enter_context(Watcher(cluster, node.pod, node.by_service).settle(home.ip))
        with full_level(node, home):
            time.sleep(3)
        recovered = time.monotonic()
        wait_for("service", lambda: min(relayed.served_at, control.served_at) > recovered + 2)
        assert not node.cuts()

        with full_level(node, home):
            start = time.monotonic()
            wait_for("the verdict", lambda: f"{home.ip}:6443 is queue full ({words})" in findings(node), 60)
            assert "etcd" not in findings(node) and node.command("status")[0] == 3
            wait_for("service", lambda: relayed.served_after_cut, 60)
            assert relayed.master != home.ip and control.served_at < start + 1
            assert not in_pod.cut_at and not node.fence()["fenced"] and not node.fence()["detour"]
        assert all("queue full" in line for line in node.cuts())


def a_full_queue_drains_the_relay_and_spares_pods(cluster):
    a_full_level(cluster, "Queue", "requests wait in its queue")


def so_does_a_429_for_every_request(cluster):
    a_full_level(cluster, "Reject", "its queue answers 429")


def refusing(proxy, master):
    syns = f"ip saddr {proxy.host.ip} tcp dport 6443 tcp flags & (syn | ack) == syn"
    return proxy.cluster.network.dropping(syns, inside=master.host, hook="input", action="reject with tcp reset")


def an_upgrade_cuts_nothing_from_a_master_that_refuses_new_connections(cluster):
    with Proxy(cluster) as proxy:
        home = proxy.start().home()
        with Watcher(cluster, proxy.host).settle(home.ip) as watcher, refusing(proxy, home):
            proxy.daemon.send(signal.SIGUSR2)
            wait_for("the upgrade", lambda: proxy.status()["upgrades"]["done"])
            # Longer than a drain takes.
            time.sleep(36)
            assert proxy.verdicts()[home.ip] == "not accepting" and not watcher.cut_at


def nor_does_a_restart_from_its_pods(cluster):
    master = cluster.masters[0]
    with Node(cluster) as node:
        in_pod = Watcher(cluster, node.start_kube_proxy().pod, node.by_service).settle(master.ip)
        with in_pod, refusing(node, master):
            node.start(usable=2)
            time.sleep(36)
            assert node.verdicts()[master.ip] == "not accepting" and not in_pod.cut_at and not node.cuts()


def after_a_403_a_master_without_etcd_is_left_as_soon_as_ever(cluster, figure):
    with guest_as_home(cluster, "forbidding") as (guest, new_proxy), new_proxy() as proxy:

        def reads():
            return proxy.metric('probes_sent_total{kind="read"}')

        user = f"reader-{proxy.host.name}"
        proxy.rotate_to(cluster.pki.identity(f"/CN={user}", days=50))
        wait_for("the new identity", lambda: proxy.status()["credentials"]["expires_at"] < time.time() + 60 * 86400)
        time.sleep(1)
        with Session(proxy.host, PROXY, cluster.context()) as session:
            # A request that is never finished gets no reply, which calls for a read.
            session.request("/version")
            before = reads()
            time.sleep(0.5)
            session.socket.sendall(b"GET /")
            wait_for("a read", lambda: reads() > before)
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"}
        binding = {"metadata": {"name": user}, "roleRef": role, "subjects": [{"kind": "User", "name": user}]}
        time.sleep(0.5)
        cluster.api("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", "POST", binding)
        time.sleep(3)

        with kubelet_on(proxy, guest) as client, cluster.network.dropping(f"ip saddr {guest.ip} tcp dport 2379"):
            start = time.monotonic()
            figure(
                "403, then no etcd: writer served again",
                wait_for("service", lambda: client.served_after_cut) - start,
                4.5,
            )
            assert "a read from etcd hangs" in findings(proxy)


def a_client_that_rejects_a_certificate_and_goes_away_leaves_no_finding(cluster):
    with guest_as_home(cluster, "renamed") as (guest, new_proxy):

        def is_rejected(host, address):
            try:
                with Session(host, address, cluster.context(), name="kubernetes.default"):
                    return False
            except ssl.SSLCertVerificationError:
                return True

        cluster.pki.serving_by_hand(guest.host.folder, [API_NAME, SERVICE_NAME], days=30)
        wait_for("the new certificate", lambda: is_rejected(None, (guest.ip, 6443)), 90)
        with new_proxy() as proxy:
            assert is_rejected(proxy.host, PROXY)
            time.sleep(20)
            wait_for("the same home", lambda: proxy.home_address() == guest.ip)
            assert "foreign" not in proxy.verdicts().values()


def with_every_master_refusing_kubectl_fails_at_once_until_one_returns(cluster, figure):
    with Proxy(cluster) as proxy:

        def get(server):
            config = proxy.host.folder / "admin.conf"
            config.write_text(cluster.pki.kubeconfig(cluster.pki.admin, server, SERVICE_NAME))
            start = time.monotonic()
            result = attempt(
                *proxy.host.enter, KUBE_BIN / "kubectl", "--kubeconfig", config, "get", "--raw=/api", timeout=30
            )
            return result.returncode, time.monotonic() - start

        proxy.start()
        masters = f"ip daddr {{ {', '.join(master.ip for master in cluster.masters)} }} tcp dport 6443"
        with cluster.network.dropping(masters, inside=proxy.host, hook="output", action="reject with tcp reset"):
            with suppress(OSError), Session(proxy.host, PROXY, cluster.context()):
                raise AssertionError("a master has answered")
            time.sleep(3)
            for server, what in (
                (f"{API_NAME}:6443", "control with no proxy"),
                ("127.0.0.1:6443", "through the proxy"),
            ):
                code, took = get(server)
                assert code == 1
                figure(f"every master refuses: kubectl fails, {what}", took, 0.5, limit=7)
        assert get("127.0.0.1:6443")[0] == 0


SIDE_BY_SIDE = [
    a_full_queue_drains_the_relay_and_spares_pods,
    pytest.param(so_does_a_429_for_every_request, marks=pytest.mark.by_hand),
    an_upgrade_cuts_nothing_from_a_master_that_refuses_new_connections,
    nor_does_a_restart_from_its_pods,
    after_a_403_a_master_without_etcd_is_left_as_soon_as_ever,
    a_client_that_rejects_a_certificate_and_goes_away_leaves_no_finding,
    with_every_master_refusing_kubectl_fails_at_once_until_one_returns,
]


def test_on_its_own_node(side_by_side, scenario):
    side_by_side[scenario].result()


@contextmanager
def full_conntrack_table(host):
    """With entries that the kernel will not give up for new ones. The limit is the whole machine's, and stays."""
    host.run(
        "nft",
        "-f",
        "-",
        stdin="table inet tracking { chain out { type filter hook output priority 0; ct state new counter; }; }",
    )
    limit = int(host.run("cat", "/proc/sys/net/netfilter/nf_conntrack_max"))
    entry = "-I -p tcp -t 600 --state ESTABLISHED -u SEEN_REPLY,ASSURED -d 192.0.2.1 --dport 80"
    entries = "".join(f"{entry} -s 198.51.100.{each >> 15} --sport {1 + each % (1 << 15)}\n" for each in range(limit))
    try:
        attempt(*host.enter, "conntrack", "--load-file", "-", stdin=entries)
        yield
    finally:
        host.run("conntrack", "--flush")


def test_a_full_conntrack_table_is_named_and_no_master_is_blamed(cluster, proxy):
    home = proxy.home()
    with Watcher(cluster, proxy.host).settle(home.ip) as watcher, full_conntrack_table(proxy.host):
        for command in (["status"], ["doctor", *proxy.flags]):
            code, output = proxy.command(*command)
            assert code != 0 and "conntrack table is full" in output and "master" not in output, output
        # Now the admin listener can be reached, as it can whenever an entry has just expired.
        untracked = ["tcp dport 7446", "tcp sport 7446"]
        with cluster.network.dropping(*untracked, inside=proxy.host, hook="output", action="notrack", priority=-300):
            wait_for("the finding", lambda: "conntrack table is full" in findings(proxy))
            assert "master" not in findings(proxy)
        assert not watcher.cut_at
    wait_for("health", lambda: proxy.command("status")[0] == 0)


NODES, MINUTES = 50, 6.2


@pytest.mark.by_hand
def test_5_node_hours_at_20_percent_loss_cut_nothing_and_a_dead_master_is_still_left(cluster, figure):
    """Every other node has the fence on, and so judges all three masters. Each has a control beside its relayed clients."""
    cluster.wait_ready()
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(cluster, *["--fence"][: each % 2])).start() for each in range(NODES)]
        homes = {proxy: proxy.home() for proxy in proxies}
        busy = {proxy: stack.enter_context(kubelet_on(proxy, home)) for proxy, home in homes.items()}
        idle = [stack.enter_context(Watcher(cluster, proxy.host)) for proxy in proxies]
        controls = [stack.enter_context(kubelet_on(proxy, home, relayed=False)) for proxy, home in homes.items()]
        for proxy in proxies:
            stack.enter_context(cluster.network.lossy(proxy.host, 20))
        time.sleep(60 * MINUTES)
        cuts = [line for proxy in proxies for line in proxy.cuts()]
        relayed, direct = (sum(len(each.cut_at) for each in clients) for clients in ([*busy.values(), *idle], controls))
        figure.note(f"{NODES * MINUTES / 60:.1f} node-hours at 20% loss: {len(cuts)} cuts")
        figure.note(f"  connections that broke: {relayed} relayed, and {direct} of the controls with no proxy")
        assert (cuts, relayed) == ([], 0)

        victim = cluster.masters[0]
        on_it = [busy[proxy] for proxy, home in homes.items() if home is victim]
        with cluster.network.parted(victim.host, *(proxy.host for proxy in proxies)):
            start = time.monotonic()
            wait_for("every cut", lambda: all(client.cut_at for client in on_it), 60)
        figure(
            f"20% loss, master black-holed: last of {len(on_it)} nodes off it",
            max(each.cut_at[0] for each in on_it) - start,
            10,
        )
