"""`kubectl lifeline` on a cluster that kubeadm has made, with real kubelets."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml
from rig.kubeadm import Kubeadm
from rig.proxy import read_status
from rig.shell import DIST, REPOSITORY, wait_for

pytestmark = [pytest.mark.node, pytest.mark.by_hand]


@pytest.fixture(scope="module")
def fleet(network):
    """Three masters and a worker with `install`, one worker with the chart, and one with no proxy."""
    with ExitStack() as stack:
        kubeadm = Kubeadm(network, stack, certificates_last="24h")
        kubeadm.start_control_plane()
        installed, charted, bare = workers = [kubeadm.machine("worker") for _ in range(3)]
        for box in workers:
            kubeadm.join(box)
        installed.install()
        charted.run("ctr", "-n", "k8s.io", "images", "import", *DIST.glob("*.oci.tar"))
        values = {"nodeSelector": {"kubernetes.io/hostname": charted.name}, "ports": {"admin": 7999}}
        chart = ["lifeline", REPOSITORY / "deploy/chart", "-n", "kube-system", f"--set-json={json.dumps(values)}"]
        kubeadm.at_desk(os.environ["HELM"], "install", *chart, "--wait").check_returncode()
        kubeadm.kubectl("label", "node", bare.name, "bare=yes")

        def lifeline(*words, code=0):
            result = kubeadm.at_desk("kubectl", "lifeline", *words)
            print(f"$ kubectl lifeline {' '.join(words)}\n{result.stdout}{result.stderr}")
            if code is not None and result.returncode != code:
                raise RuntimeError(f"exit {result.returncode}: {result.stdout}{result.stderr}")
            return " ".join((result.stdout + result.stderr).split())

        wait_for("health", lambda: lifeline("status", "-l", "!bare"), 150, every=5)
        yield SimpleNamespace(kubeadm=kubeadm, installed=installed, charted=charted, bare=bare, lifeline=lifeline)


def states(fleet, *flags):
    status = json.loads(fleet.lifeline("status", "-o", "json", *flags, code=3))
    return {node["name"]: node["state"] for node in status["nodes"] if node["state"] != "healthy"}


def test_status_reads_install_and_the_chart_and_takes_no_node_on_trust(fleet, figure):
    text = fleet.lifeline("status", "-o", "wide", code=3)
    assert "5 of 6 nodes are healthy" in text and f"unprotected: {fleet.bare.name} why: no proxy runs there" in text
    assert all(f"{master.host.ip}:6443 {master.name} 5/5" in text for master in fleet.kubeadm.masters)

    with fleet.kubeadm.network.dropping("tcp dport 10250", inside=fleet.installed.host):
        start = time.monotonic()
        assert states(fleet) == {fleet.bare.name: "unprotected", fleet.installed.name: "unknown"}
        figure("status, with a kubelet that hangs", time.monotonic() - start, 6)


def test_it_works_though_a_master_in_the_kubeconfigs_name_is_dead(fleet):
    kubeadm = fleet.kubeadm
    with kubeadm.network.parted(kubeadm.desk, kubeadm.masters[0].host):
        for _ in range(3):
            assert states(fleet) == {fleet.bare.name: "unprotected"}


def test_the_rights_in_the_manual_are_enough_and_a_lack_of_them_is_named(fleet):
    kubectl = fleet.kubeadm.kubectl
    assert "forbidden" in fleet.lifeline("status", "--as=operator", code=1)
    kubectl("create", "clusterrole", "lister", "--verb=list", "--resource=nodes,pods")
    kubectl("create", "clusterrolebinding", "lister", "--clusterrole=lister", "--user=operator")
    kubectl("create", "role", "drainer", "--verb=get,patch", "--resource=services", "--resource-name=kubernetes")
    kubectl("create", "rolebinding", "drainer", "--role=drainer", "--user=operator")
    assert "pods/portforward" in fleet.lifeline("status", "--as=operator", code=5)
    system = ["-n", "kube-system"]
    kubectl(*system, "create", "role", "forwarder", "--verb=get,create", "--resource=pods/portforward")
    kubectl(*system, "create", "rolebinding", "forwarder", "--role=forwarder", "--user=operator")
    assert states(fleet, "--as=operator") == {fleet.bare.name: "unprotected"}


def test_of_two_operators_at_once_one_is_refused_or_both_drains_hold(fleet):
    first, second, _ = fleet.kubeadm.masters

    def both(*flags):
        def drain(master):
            return fleet.lifeline("drain", master.name, "--no-wait", *flags, code=None)

        with ThreadPoolExecutor() as pool:
            refusals = sum("is not drained" in text for text in pool.map(drain, (first, second)))
        drained = json.loads(fleet.lifeline("status", "-o", "json", code=None))["drained"]
        fleet.lifeline("undrain", "--all")
        return refusals, len(drained)

    assert both() == (1, 1)
    assert both("--min-masters=1") == (0, 2)


def test_a_drain_outlasts_the_masters_reboot_and_wait_returns_a_minute_after_it(fleet, figure):
    master = fleet.kubeadm.masters[0]
    text = fleet.lifeline("drain", master.name, code=3)
    assert text.endswith(f"from these nodes: {fleet.bare.name}: no proxy runs there")

    def verdicts():
        statuses = [read_status(fleet.installed.host), read_status(fleet.charted.host, 7999)]
        return {it["verdict"] for each in statuses for it in each["backends"] if master.host.ip in it["address"]}

    master.reboot()
    wait_for("its absence", lambda: "drained" not in verdicts())
    wait_for("its return", lambda: verdicts() == {"drained"}, 150, every=1)
    assert "is still drained" in fleet.lifeline("wait", "--timeout=5s", code=1)
    start = time.monotonic()
    fleet.lifeline("undrain", master.name)
    assert f"without the word of {fleet.bare.name}" in fleet.lifeline("wait")
    assert time.monotonic() - start >= 60
    figure("wait, after an undrain", time.monotonic() - start, 70)


def test_the_ansible_play_rolls_a_master(fleet):
    kubeadm, master = fleet.kubeadm, fleet.kubeadm.masters[1]
    fleet.bare.install()
    (play,) = yaml.safe_load((REPOSITORY / "deploy/roll-masters.yaml").read_text())
    # A box cannot reboot itself. The kubelet starts the apiserver again.
    (reboot,) = [task for task in play["tasks"] if "ansible.builtin.reboot" in task]
    apiserver = master.run("pgrep", "kube-apiserver").strip()
    reboot.clear()
    reboot["delegate_to"] = "localhost"
    reboot["ansible.builtin.command"] = {"argv": [*map(str, master.enter), "kill", "-KILL", apiserver]}
    (playbook := kubeadm.desk.folder / "play.yaml").write_text(json.dumps([play]))
    (inventory := kubeadm.desk.folder / "hosts.ini").write_text(
        "[masters]\n" + "".join(f"{each.name}\n" for each in kubeadm.masters)
    )
    result = kubeadm.at_desk("LC_ALL=C.UTF-8", "ansible-playbook", "-v", "-i", inventory, "-l", master.name, playbook)
    assert result.returncode == 0 and "all clients have left" in result.stdout, result.stdout + result.stderr
    assert master.run("pgrep", "kube-apiserver").strip() != apiserver
    fleet.lifeline("status")
