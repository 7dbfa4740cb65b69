"""Upgrades from the real packages and chart of the last release. Run tests/cluster/last-release first."""

import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from rig.box import Box
from rig.charts import ADMIN_PORT, CHART, Desk, freed_from
from rig.clients import Newcomers, Watcher, Writer
from rig.pki import API_NAME
from rig.pods import Pod
from rig.proxy import Proxy, hosts_in_use, read_status
from rig.shell import DIST, LIFELINE, run, wait_for

pytestmark = [pytest.mark.node, pytest.mark.by_hand]

OLD = Path(os.environ["LIFELINE_CACHE"], "last-release")
CONFIG = "/etc/kube-lifeline/config.yaml"
INSTALLERS = {"deb": ["dpkg", "--install"], "rpm": ["rpm", "--upgrade", "--force-debian", "--nodeps"]}
WITH_FENCE, WITHOUT_FENCE = "--fence", "--allow-bypass"


def version(dist):
    return run(dist / "kube-lifeline", "--version").split()[1]


@pytest.fixture(autouse=True)
def the_last_release():
    assert (OLD / "commit").exists(), "run tests/cluster/last-release first"
    assert version(OLD / "dist") != version(DIST)


def within_reach(box, file):
    return Path(shutil.copy(file, box.shared / f"{box.name}-{file.name}"))


def install_package(box, dist, kind):
    (package,) = dist.glob(f"*.{kind}")
    return box.run(*INSTALLERS[kind], within_reach(box, package))


def start_node(box):
    """With the images of both releases."""
    box.join()
    box.start_runtime(*(within_reach(box, file) for dist in (OLD / "dist", DIST) for file in dist.glob("*.oci.tar")))
    box.start_kubelet()
    box.start_kube_proxy(f"{API_NAME}:6443")
    box.wait_ready()


def install_the_last_release(box, kind, flag):
    install_package(box, OLD / "dist", kind)
    box.run("kube-lifeline", "install", "--yes", flag)
    box.wait_until_status_says()
    assert read_status(box.host)["version"] == version(OLD / "dist")


@pytest.mark.parametrize("flag", [WITH_FENCE, WITHOUT_FENCE])
@pytest.mark.parametrize("kind", INSTALLERS)
def test_a_package_keeps_the_settings_protects_and_undoes_the_old_install(cluster, figure, kind, flag):
    with Box(cluster) as box:
        start_node(box)
        pod, before = Pod(box.host), box.snapshot()
        install_the_last_release(box, kind, flag)
        config, kubelet = box.run("cat", CONFIG), box.main_pid("kubelet")

        with Newcomers(cluster, box.host, every=0.05) as visitors:
            assert "restarted" in install_package(box, DIST, kind)
        assert visitors.took and not [each for each in visitors.failures if "Refused" in each]
        box.wait_for_lease()
        box.wait_until_status_says()
        status = read_status(box.host)
        assert (status["version"], status["fence"] is not None) == (version(DIST), flag == WITH_FENCE)
        assert (box.run("cat", CONFIG), box.main_pid("kubelet")) == (config, kubelet)

        with (
            Watcher(cluster, box.host) as watcher,
            cluster.network.parted(box.host, cluster.master(watcher.master).host),
        ):
            wait_for("a free watch", lambda: watcher.cut_at)
        if flag == WITHOUT_FENCE:
            # The changelog's step to the new defaults.
            box.run("kube-lifeline", "install", "--yes", "--fence=auto")
        box.wait_until_status_says(seconds=60)
        with freed_from(cluster, box, pod, cluster.masters[1], admin_port=7446) as seconds:
            figure(f"from the last release's {kind}, {flag}: a pod's idle watch freed", seconds, 4.5)

        box.run("kube-lifeline", "uninstall", "--yes")
        assert box.snapshot() == before
        box.wait_for_lease()


@pytest.mark.parametrize("flag", [WITH_FENCE, WITHOUT_FENCE])
def test_with_no_dns_and_a_broken_config_the_new_proxy_starts_from_what_the_old_one_saved(cluster, flag):
    with Box(cluster) as box:
        start_node(box)
        install_the_last_release(box, "deb", flag)
        for file in ("addresses.json", "config.last-good.yaml"):
            wait_for(file, lambda file=file: box.run("cat", f"/var/lib/kube-lifeline/{file}"))
        box.write(CONFIG, "upsteram: x\n", 0o644)
        with cluster.network.no_dns(box.host):
            install_package(box, DIST, "deb")
            box.wait_for_lease()
            status = read_status(box.host)
            assert (status["version"], status["fence"] is not None) == (version(DIST), flag == WITH_FENCE)
            assert ["saved" in each["sources"] for each in status["backends"]] == [True] * 3
            assert "config" in [each["cause"] for each in status["diagnosis"]["findings"]]


def test_a_proxy_that_is_run_by_hand_hands_over_every_connection(cluster):
    with Proxy(cluster) as proxy:
        proxy.program = program = Path(shutil.copy(OLD / "dist/kube-lifeline", proxy.host.folder))
        proxy.start()
        with Writer(cluster, proxy.host).settle() as writer, Watcher(cluster, proxy.host) as watcher:
            program.unlink()
            shutil.copy(LIFELINE, program)
            proxy.daemon.send(signal.SIGUSR2)
            wait_for("the upgrade", lambda: proxy.status()["version"] == version(DIST))
            served = writer.served_at
            wait_for("another reply", lambda: writer.served_at > served)
            assert (writer.cut_at, watcher.cut_at) == ([], [])
            with cluster.network.parted(proxy.host, *hosts_in_use(cluster, proxy.host)):
                wait_for("both to be freed", lambda: writer.served_after_cut and watcher.cut_at)


@pytest.mark.parametrize("values", [[], ["--reuse-values"]], ids=["new values", "reused values"])
def test_the_chart_on_a_bare_node_and_beside_the_old_packages_fence(cluster, figure, values):
    with ExitStack() as stack:
        desk = Desk(cluster, stack)
        bare, installed = boxes = [stack.enter_context(Box(cluster)) for _ in range(2)]
        for box in boxes:
            start_node(box)
        pods = [Pod(box.host) for box in boxes]
        install_the_last_release(installed, "deb", WITH_FENCE)

        def helm(*words):
            return desk.run("helm", "-n", "kube-system", *words)

        def assert_runs(dist):
            desk.run("kubectl", "-n", "kube-system", "rollout", "status", "daemonset/kube-lifeline-fence")
            assert [read_status(box.host, ADMIN_PORT)["version"] for box in boxes] == [version(dist)] * 2

        # The old chart takes the masters' name from there.
        info = f"--from-literal=kubeconfig={cluster.pki.kubeconfig('none')}"
        desk.run("kubectl", "-n", "kube-public", "create", "configmap", "cluster-info", info)
        stack.callback(desk.run, "kubectl", "-n", "kube-public", "delete", "configmap", "cluster-info")
        helm("install", "kube-lifeline", OLD / "deploy/chart", "--wait", "--set=config.log-format=json")
        stack.callback(helm, "uninstall", "kube-lifeline", "--wait")
        assert_runs(OLD / "dist")

        helm("upgrade", "kube-lifeline", CHART, "--wait", *values)
        assert_runs(DIST)
        config = desk.run("kubectl", "-n", "kube-system", "get", "configmap/kube-lifeline-fence", "-o", "yaml")
        assert "log-format: json" in config
        for box, pod, name in zip(boxes, pods, ["a bare node", "the old package"], strict=True):
            with freed_from(cluster, box, pod, cluster.masters[1]) as seconds:
                figure(f"from the last release's chart, on {name}: a pod's idle watch freed", seconds, 4.5)

        install_package(installed, DIST, "deb")
        installed.wait_until_status_says(seconds=60)
        with freed_from(cluster, installed, pods[1], cluster.masters[2]) as seconds:
            figure("from the last release's chart and package: a pod's idle watch freed", seconds, 4.5)
        bare.wait_for_lease()
