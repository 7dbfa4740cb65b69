"""The fence under real systemd and as a static pod, beside a real kubelet's pods, and through an upgrade."""

import json
from pathlib import Path

import pytest
from rig.clients import Watcher
from rig.data_paths import MASQUERADE
from rig.machine import BUSYBOX
from rig.network import Namespace
from rig.pods import SERVICE, ruleset, wait_for_service
from rig.proxy import read_status
from rig.sandboxed import assert_each_process_has_the_least, assert_frees_and_detours_past_netfilter
from rig.shell import DIST, LIFELINE, REPOSITORY, wait_for

pytestmark = pytest.mark.node

DROP_IN = "/etc/systemd/system/kube-lifeline.service.d/fence.conf"
RECORD = "/var/lib/kube-lifeline-install/record.json"
SAVED = "/var/lib/kube-lifeline-pod/addresses.json"


def start_real_pod(box, plugin, ip):
    """The kubelet runs it, and a real plugin gives it that address. The test's clients join its network."""
    box.run("sh", "-c", "mkdir -p /opt/cni && cp -rT /usr/lib/cni /opt/cni/bin")
    subnet = f"{ip.rpartition('.')[0]}.0/24"
    addresses = {"type": "host-local", "subnet": subnet, "rangeStart": ip, "routes": [{"dst": "0.0.0.0/0"}]}
    plugins = {"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin | {"ipam": addresses}]}
    box.host.sysctl("net/ipv4/ip_forward", 1)
    box.host.run("nft", "-f", "-", stdin=MASQUERADE)
    box.write("/etc/cni/net.d/10-pods.conflist", json.dumps(plugins))
    box.run("systemctl", "restart", "containerd")
    container = {"name": "main", "image": BUSYBOX, "imagePullPolicy": "Never", "command": ["/busybox", "sleep", "4242"]}
    metadata = {"name": "web", "namespace": "shop"}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
    box.write("/etc/kubernetes/manifests/web.yaml", json.dumps(manifest))
    pid = wait_for("the pod", lambda: box.run("pgrep", "--full", "^/busybox sleep 4242"), 60).strip()
    network, name = Path(f"/proc/{box.init}/root/proc/{pid}/ns/net"), f"pod-{box.name}"
    return Namespace(name, ip, box.host.folder.with_name(name), network)


def wait_for_the_fence(box):
    wait_for("the fence", lambda: (fence := read_status(box.host)["fence"])["active"] and fence["service"], 90)


def install_turns_it_on_and_uninstall_leaves_nothing(cluster, box):
    box.start_node().install_package()
    pod, before = start_real_pod(box, {"type": "ptp"}, "10.244.0.2"), box.snapshot()
    box.start_kube_proxy(f"{cluster.masters[1].ip}:6443")
    wait_for_service(cluster, box.host, pod)
    for first in ([], ["--fence=false"]):
        box.run("kube-lifeline", "install", "--yes", *first)
        kubelet = box.main_pid("kubelet")
        box.run("kube-lifeline", "install", "--yes", "--fence")
        assert box.main_pid("kubelet") == kubelet
        wait_for_the_fence(box)
        assert_each_process_has_the_least(box)

        victim = cluster.masters[0]
        watcher = wait_for("a watch on it", lambda v=victim: Watcher(cluster, pod, lambda: SERVICE).settle(v.ip))
        with watcher, cluster.network.parted(box.host, victim.host):
            wait_for("a free watch", lambda watcher=watcher: watcher.cut_at, 20)
        wait_for("the pod's name", lambda: f"shop/web-{box.name} ({pod.ip})" in box.lifeline("status")[1], 15)
        box.run("kube-lifeline", "uninstall", "--yes")
        assert "kube-lifeline" not in ruleset(box.host, "tables")
        assert [line for line in box.snapshot()[0].splitlines() if "kube-proxy" not in line] == before[0].splitlines()


def under_the_unit_it_names_a_macvlan_pod_and_frees_one_that_passes_netfilter_by(cluster, box):
    box.start_node().install("--fence")
    pod = start_real_pod(box, {"type": "macvlan", "master": "eth0"}, cluster.network.spare_address())
    named = f"cannot reach shop/web-{box.name} ({pod.ip})"
    # Until it talks to a master, it has nothing to lose.
    box.wait_until_status_says(seconds=60)
    with Watcher(cluster, pod, lambda: (cluster.masters[1].ip, 6443)):
        box.wait_until_status_says(named, "--allow-bypass", seconds=60)
        assert named in box.lifeline("doctor")[1]
        box.run("kube-lifeline", "install", "--yes", "--allow-bypass")
        wait_for("a mere note", lambda: (it := box.lifeline("status"))[0] == 0 and named in it[1], 60)
    assert_frees_and_detours_past_netfilter(box)


def as_a_static_pod_it_leaves_root_and_keeps_its_state(cluster, box):
    box.join()
    # As a pod without the fence has left it.
    box.write(SAVED, (REPOSITORY / "tests/fixtures/addresses-v1.json").read_text(), 0o644)
    box.write("/etc/kubernetes/manifests/kube-lifeline.yaml", box.run(LIFELINE, "manifest", "--fence"))
    box.start_runtime(*DIST.glob("*.oci.tar"))
    box.start_kubelet()
    wait_for_the_fence(box)
    assert_each_process_has_the_least(box)
    wait_for("saved addresses", lambda: cluster.masters[0].ip in box.run("cat", SAVED))
    assert_frees_and_detours_past_netfilter(box)


def an_upgrade_is_a_restart_only_if_it_changes_the_helper_or_the_unit(cluster, box):
    def upgrade_restarts():
        wait_for_the_fence(box)
        before = box.main_pid("kube-lifeline")
        box.install_package()
        wait_for_the_fence(box)
        assert_each_process_has_the_least(box)
        return box.main_pid("kube-lifeline") != before

    def as_an_older_release(*command):
        box.run(*command)
        box.run("systemctl", "daemon-reload")
        box.run("systemctl", "restart", "kube-lifeline")

    box.start_node().install("--fence")
    assert not upgrade_restarts()

    revision = box.run("pgrep", "--list-full", "-x", "lifeline-fence").split()[-1]
    as_an_older_release("sed", "-i", f"s/{revision}/{revision[::-1]}/g", "/usr/bin/kube-lifeline")
    assert upgrade_restarts()

    as_an_older_release("sed", "-i", "/KUBE_LIFELINE_UNIT/d", "/lib/systemd/system/kube-lifeline.service")
    assert upgrade_restarts()

    as_an_older_release("sed", "-i", "s/ CAP_BPF CAP_SETUID CAP_SETGID//g", DROP_IN, RECORD)
    assert upgrade_restarts()
    box.run("kube-lifeline", "uninstall", "--yes")
    assert box.attempt("test", "-e", DROP_IN).returncode == 1


SIDE_BY_SIDE = [
    install_turns_it_on_and_uninstall_leaves_nothing,
    under_the_unit_it_names_a_macvlan_pod_and_frees_one_that_passes_netfilter_by,
    as_a_static_pod_it_leaves_root_and_keeps_its_state,
    an_upgrade_is_a_restart_only_if_it_changes_the_helper_or_the_unit,
]


def test_in_a_box(side_by_side, scenario):
    side_by_side[scenario].result()
