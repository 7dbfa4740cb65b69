"""`install` with no flag, on the nodes that people have. Each scenario has a box of its own."""

import json
import signal
import time
from contextlib import ExitStack

import pytest
from rig.balancers import load_balancer, nginx_config, start_as_kubespray_worker
from rig.box import IDENTITY, KUBECONFIG
from rig.clients import Newcomers, Watcher, Writer
from rig.machine import UNITS
from rig.pki import API_NAME
from rig.pods import SERVICE, Node, Pod, ruleset, wait_for_service, with_rules
from rig.proxy import hosts_in_use, read_admin, read_status
from rig.readme import command_with
from rig.shell import DIST, LIFELINE, wait_for

pytestmark = pytest.mark.node

CONFIG = "/etc/kube-lifeline/config.yaml"


def stays_healthy(box, seconds):
    box.wait_until_status_says(seconds=60)
    for _ in range(seconds):
        time.sleep(1)
        # A busy machine can make a master slow for a moment.
        findings = read_status(box.host)["diagnosis"]["findings"]
        assert [each for each in findings if " is slow " not in each["message"]] == []


def assert_removal_is_refused(box, why):
    before = box.snapshot()
    for command in (["kube-lifeline", "uninstall", "--yes"], ["dpkg", "--remove", "kube-lifeline"]):
        result = box.attempt(*command)
        assert result.returncode != 0 and "nothing to dial" in result.stderr and why in result.stderr, result
    assert box.snapshot() == before
    box.wait_for_lease()


def the_readmes_install_protects_the_whole_node_and_an_event_tells_of_a_failover(cluster, box, figure):
    box.start_node().start_kube_proxy(f"{API_NAME}:6443")
    pod = Pod(box.host)
    box.run("useradd", "--create-home", "stranger")
    box.write("/etc/sudoers.d/stranger", "stranger ALL=(ALL) NOPASSWD: ALL\n", 0o440)
    box.run("install", "-D", LIFELINE, f"/home/stranger/{DIST.name}/kube-lifeline")

    def types(command, answer=""):
        on_a_terminal = ["script", "--quiet", "--return", "/dev/null", "--command", f"cd; {command}"]
        return box.run("runuser", "--user", "stranger", "--", *on_a_terminal, stdin=answer)

    assert "changed: the kubelet goes through" in types(command_with("kube-lifeline install"), "y\n")
    stays_healthy(box, 20)
    assert "healthy" in wait_for("health", lambda: types(command_with("kube-lifeline status")))

    victim = wait_for("the kubelet's master", lambda: hosts_in_use(cluster, box.host))[0]
    wait_for_service(cluster, box.host, pod)
    watcher = wait_for("a watch on it", lambda: Watcher(cluster, pod, lambda: SERVICE).settle(victim.ip))
    with watcher, cluster.network.parted(box.host, victim):
        start = time.monotonic()
        wait_for("a free watch", lambda: watcher.cut_at)
        box.wait_for_lease()
    event = box.wait_for_event()
    figure.note(f"an installed proxy wrote its Event after {time.monotonic() - start:.0f} s: {event['message']}")
    assert event["type"] == "Warning" and f"off {victim.ip}:6443 (unreachable)" in event["message"]
    assert "relayed connection" in event["message"] and "fenced client" in event["message"]


def where_the_fence_cannot_work_it_is_a_note_unless_it_was_asked_for(cluster, box):
    box.start_node().start_kube_proxy(f"{API_NAME}:6443")
    policy = "[Service]\nCapabilityBoundingSet=~CAP_NET_ADMIN\nAmbientCapabilities=~CAP_NET_ADMIN\n"
    box.write("/etc/systemd/system/kube-lifeline.service.d/policy.conf", policy, 0o644)
    box.install()
    stays_healthy(box, 15)
    said = box.lifeline("status")[1]
    assert "note: the fence does not protect pods" in said and "kubelet goes through the proxy" in said
    assert b"kube_lifeline_fence_working" not in read_admin(box.host, "/metrics")
    box.run("kube-lifeline", "install", "--yes", "--fence")
    box.wait_until_status_says("degraded: the fence does not protect pods")


def a_node_that_was_installed_without_the_fence_stays_so(cluster, box):
    box.start_node().install("--fence=false")
    assert read_status(box.host)["fence"] is None and "endpoints" in str(read_status(box.host)["upstreams"])
    # As 0.2.0 wrote it.
    box.run("sed", "-i", "/^fence\\|^discover-endpoints/d", CONFIG)
    # Such a node runs on that config already. Otherwise install would reload it, and the proxy save a new copy.
    box.run("systemctl", "reload", "kube-lifeline")
    last_good = "/var/lib/kube-lifeline/config.last-good.yaml"
    wait_for("the proxy's copy of the config", lambda: box.run("cat", last_good) == box.run("cat", CONFIG))
    before = box.snapshot()
    assert "unchanged" in box.run("kube-lifeline", "install", "--yes")
    assert box.snapshot() == before and read_status(box.host)["fence"] is None


def no_removal_leaves_a_kubelet_that_named_localhost_before_with_nothing_to_dial(cluster, box):
    box.join("localhost:6443", API_NAME)
    box.start_runtime()
    box.start_kubelet()
    box.install(f"--upstream={API_NAME}")
    box.wait_ready()
    assert_removal_is_refused(box, "names localhost:6443")

    # The kubelet has yet to read this, so the removal must restart it.
    box.write(KUBECONFIG, cluster.pki.kubeconfig(IDENTITY))
    box.run("dpkg", "--remove", "kube-lifeline")
    assert not any(map(box.is_active, UNITS))
    box.wait_for_lease()


def nor_one_whose_only_master_has_gone_since(cluster, box):
    first = cluster.masters[1]
    box.start_node(f"{first.ip}:6443", API_NAME)
    box.install()
    wait_for("every master", lambda: len(read_status(box.host)["backends"]) == 3)
    with cluster.network.parted(box.host, first.host):
        assert_removal_is_refused(box, f"would go back to {first.ip}:6443")
    box.run("kube-lifeline", "uninstall", "--yes")


def behind_a_balancer_it_goes_to_the_masters_once_it_can_and_blames_none_until_then(cluster, box):
    with load_balancer(cluster) as balancer:
        address = f"{balancer.ip}:6443"

        def in_use():
            return [each["address"] for each in read_status(box.host)["backends"] if each["connections"]]

        with cluster.network.parted(box.host, *(master.host for master in cluster.masters)):
            box.start_node(address, API_NAME)
            box.install()
            stays_healthy(box, 15)
            assert in_use() == [address] and "cannot reach the masters" in box.lifeline("status")[1]
            assert "unreachable" not in box.lifeline("doctor")[1]
        wait_for("the kubelet on a master", lambda: in_use() and address not in in_use(), 100)

        box.start_kube_proxy(address, API_NAME)
        box.wait_until_status_says(f"not protected, behind the load balancer {address}: kube-proxy", seconds=40)
        assert "point them at 127.0.0.1:6443" in box.lifeline("status")[1]
        assert b'kube_lifeline_client_unprotected{client="kube-proxy"} 1' in read_admin(box.host, "/metrics")
        box.start_kube_proxy("127.0.0.1:6443", API_NAME)
        box.run("systemctl", "restart", "kube-proxy")
        box.wait_until_status_says(seconds=40)


def a_kubelet_that_signs_in_by_a_plugin_is_protected_and_only_it_runs_that(cluster, box):
    identity = cluster.pki.node_identity(box.name).read_text()
    version = "client.authentication.k8s.io/v1beta1"
    status = {"clientCertificateData": identity, "clientKeyData": identity}
    box.write("/opt/answer.json", json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
    box.write("/opt/plugin", "#!/bin/sh\ncat /proc/$PPID/comm >>/opt/callers\ncat /opt/answer.json\n", 0o755)
    plugin = f"exec: {{apiVersion: {version}, command: /opt/plugin}}"
    box.write(KUBECONFIG, cluster.pki.kubeconfig("TOKEN").replace("token: TOKEN", plugin))
    box.start_runtime()
    box.start_kubelet()
    box.wait_ready()
    box.install()
    box.wait_for_lease()
    stays_healthy(box, 10)
    said = box.lifeline("status")[1]
    assert "readiness is unknown" in said and "note: the fence does not protect pods" in said
    with cluster.network.parted(box.host, *wait_for("a master in use", lambda: hosts_in_use(cluster, box.host))):
        wait_for("a cut", lambda: any(event["kind"] == "cut" for event in read_status(box.host)["events"]))
        box.wait_for_lease()
    assert set(box.run("cat", "/opt/callers").split()) == {"kubelet"}


def takes_over_from(kind):
    def scenario(cluster, box, figure):
        manifest = start_as_kubespray_worker(box, kind)
        box.install_package()
        before, kubelet = box.snapshot(), box.main_pid("kubelet")
        assert f"remove {manifest}" in box.run("kube-lifeline", "install", "--dry-run")

        def refuses_no_client(verb):
            with Newcomers(cluster, box.host, every=0.1) as newcomers:
                box.run("kube-lifeline", verb, "--yes")
            figure.note(
                f"{verb} beside {kind}: {len(newcomers.failures)} of {newcomers.opened} new connections failed, "
                f"and the slowest took {max(newcomers.took):.1f} s"
            )
            # A request that is in flight when the old listener's process ends cannot be saved.
            assert not [failure for failure in newcomers.failures if "Refused" in failure]
            box.wait_for_lease()

        refuses_no_client("install")
        assert box.attempt("test", "-e", manifest).returncode == 1
        assert "hold" not in ruleset(box.host, "tables")
        stays_healthy(box, 8)
        status = read_status(box.host)
        assert status["connections"] and "endpoints" in str(status["upstreams"])
        assert "unchanged" in box.run("kube-lifeline", "install", "--yes")
        refuses_no_client("uninstall")
        assert (box.snapshot(), box.main_pid("kubelet")) == (before, kubelet)

    scenario.__name__ = f"it_takes_over_from_kubesprays_{kind}_and_gives_the_node_back"
    return scenario


def a_takeover_that_is_killed_or_an_old_proxy_that_stays_down_strands_no_kubelet(cluster, box):
    start_as_kubespray_worker(box, "nginx")
    box.install_package()
    assert box.install_killed_at("start kube-lifeline.socket").returncode == -signal.SIGKILL
    wait_for("the proxy", lambda: read_status(box.host)["connections"])
    box.run("kube-lifeline", "install", "--yes")

    box.run("sed", "-i", "s/^events/eventz/", "/etc/nginx/nginx.conf")
    result = box.attempt("kube-lifeline", "uninstall", "--yes")
    assert result.returncode == 1 and "did not come up" in result.stderr, result
    box.wait_for_lease(60)


def a_reload_looks_nothing_up_as_root_and_a_stopped_mirror_is_a_finding(cluster, box):
    box.join()
    box.install_package()
    box.write(CONFIG, f"upstream: {API_NAME}\n", 0o644)
    box.run("systemctl", "start", "kube-lifeline")
    box.wait_until_status_says(seconds=60)
    with with_rules(box.host, "chain root { type filter hook output priority 0; skuid 0 th dport 53 counter; }"):
        box.run("systemctl", "reload", "kube-lifeline")
        assert "counter packets 0 " in ruleset(box.host)
        box.run("kube-lifeline", "check-config")
        assert "counter packets 0 " not in ruleset(box.host)

    for stop in (["kill", "--signal=STOP"], ["stop"]):
        box.run("systemctl", *stop, "kube-lifeline-mirror")
        box.wait_until_status_says("the mirror has stopped", "systemctl restart kube-lifeline-mirror", seconds=30)
        assert b"kube_lifeline_mirror_working 0" in read_admin(box.host, "/metrics")
        box.run("systemctl", "restart", "kube-lifeline-mirror")
        box.wait_until_status_says(seconds=30)
    box.run("chmod", "a-w", "/var/lib/private/kube-lifeline")
    box.wait_until_status_says("cannot save the masters' addresses")


def with_the_fence_on_a_master_that_leaves_dns_is_drained_and_its_pods_stay(cluster, figure):
    name, victim = f"leaving.{API_NAME}", cluster.masters[2]
    cluster.network.publish(name, [master.ip for master in cluster.masters])
    with Node(cluster, "--upstream", name, "--prefer", victim.ip) as node:
        node.start()
        with (
            Writer(cluster, node.host).settle(victim.ip) as relayed,
            Watcher(cluster, node.pod, node.by_service).settle(victim.ip) as in_pod,
        ):
            cluster.network.publish(name, [master.ip for master in cluster.masters[:2]])
            start = time.monotonic()
            wait_for("the drain", lambda: relayed.served_after_cut, 140)
            figure("a master leaves DNS, with the fence on: relay drained", relayed.cut_at[0] - start, 70)
            assert relayed.master != victim.ip and not in_pod.cut_at
        wait_for("a mere note", lambda: "has left its upstream's name" in str(node.status()["diagnosis"]["notes"]))


def the_fence_frees_the_clients_of_an_untouched_nginx(cluster):
    victim, nginx = cluster.masters[0], ("127.0.0.1", 8443)
    with Node(cluster) as fenced, Node(cluster) as control, ExitStack() as stack:
        fenced.start()
        watchers = []
        for host in (fenced.host, control.host):
            config = host.folder / "nginx.conf"
            config.write_text(nginx_config("{}:{}".format(*nginx), [master.ip for master in cluster.masters]))
            flags = ["-e", "stderr", "-g", f"daemon off; pid {host.folder}/pid;", "-c", config]
            stack.callback(host.start("nginx", "nginx", *flags).stop, signal.SIGTERM)
            watcher = wait_for("nginx", lambda host=host: Watcher(cluster, host, lambda: nginx).settle(victim.ip))
            watchers.append(stack.enter_context(watcher))
        with cluster.network.parted(victim.host, fenced.host, control.host):
            wait_for("a free watch", lambda: watchers[0].cut_at)
            assert not watchers[1].cut_at


SIDE_BY_SIDE = [
    the_readmes_install_protects_the_whole_node_and_an_event_tells_of_a_failover,
    where_the_fence_cannot_work_it_is_a_note_unless_it_was_asked_for,
    a_node_that_was_installed_without_the_fence_stays_so,
    no_removal_leaves_a_kubelet_that_named_localhost_before_with_nothing_to_dial,
    nor_one_whose_only_master_has_gone_since,
    behind_a_balancer_it_goes_to_the_masters_once_it_can_and_blames_none_until_then,
    a_kubelet_that_signs_in_by_a_plugin_is_protected_and_only_it_runs_that,
    takes_over_from("nginx"),
    takes_over_from("haproxy"),
    a_takeover_that_is_killed_or_an_old_proxy_that_stays_down_strands_no_kubelet,
    a_reload_looks_nothing_up_as_root_and_a_stopped_mirror_is_a_finding,
    with_the_fence_on_a_master_that_leaves_dns_is_drained_and_its_pods_stay,
    the_fence_frees_the_clients_of_an_untouched_nginx,
]


def test_in_a_box(side_by_side, scenario):
    side_by_side[scenario].result()
