"""Real helm installs, upgrades and removes the chart, on a node where `install` has put a proxy too."""

import json
import os
import re
import time
from contextlib import ExitStack

import pytest
from rig.box import Box
from rig.clients import Watcher
from rig.pki import API_NAME
from rig.pods import SERVICE, Pod, ruleset
from rig.proxy import read_status
from rig.sandboxed import assert_each_process_has_the_least, assert_frees_and_detours_past_netfilter
from rig.session import Session
from rig.shell import DIST, KUBE_BIN, REPOSITORY, attempt, run, wait_for

pytestmark = pytest.mark.node

HELM, CHART = os.environ["HELM"], REPOSITORY / "deploy/chart"
MONITORING = ["--set", "podMonitor.enabled=true,alerts.enabled=true,dashboard.enabled=true"]
ADMIN_PORT = 7447


def test_the_chart_is_clean_and_of_this_version():
    for values in ([], MONITORING):
        run(HELM, "lint", "--strict", CHART, "--set", f"upstream={API_NAME}", *values)
    version = re.search(r'^version = "(.*)"', (REPOSITORY / "Cargo.toml").read_text(), re.M)[1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("observeOnly=false", "--set upstream=NAME:PORT"),
        ("upstream=a,observeonly=true", "observeonly"),
        ("upstream=a,ports.admin=70000", "admin"),
        ("upstream=a,config.fence=false", "fence"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    result = attempt(HELM, "template", CHART, "--set", values)
    assert result.returncode != 0 and complaint in result.stderr, result.stderr


def start_controllers(cluster, stack, host):
    """Those that turn a DaemonSet into a running pod. Gives the kubeconfig that they use."""
    for node in cluster.api("/api/v1/nodes")["items"]:
        cluster.api(f"/api/v1/nodes/{node['metadata']['name']}", "DELETE")
    controllers = "--controllers=daemonset,garbagecollector,root-ca-cert-publisher"
    flags = [controllers, "--leader-elect=false", f"--root-ca-file={cluster.pki.ca}"]
    stack.callback(cluster.start_controller_manager(host, f"{API_NAME}:6443", *flags).stop)
    kubeconfig = host.folder / "controller-manager.conf"
    scheduler = [KUBE_BIN / "kube-scheduler", f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    stack.callback(host.start("scheduler", *scheduler).stop)
    return kubeconfig


def add_prometheus_operators_types(cluster):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("PodMonitor", "PrometheusRule"):
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        cluster.api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "POST", definition)


def test_install_upgrade_and_uninstall(cluster, figure):
    cluster.wait_ready()
    desk = cluster.network.host("desk")
    with ExitStack() as stack:
        kubeconfig = start_controllers(cluster, stack, desk)
        add_prometheus_operators_types(cluster)
        box = stack.enter_context(Box(cluster))
        box.join()
        box.start_runtime(*DIST.glob("*.oci.tar"))
        box.start_kubelet()
        box.wait_ready()
        box.install()
        pod, before = Pod(box.host), box.snapshot()

        def helm(*words):
            return run(*desk.enter, HELM, f"--kubeconfig={kubeconfig}", "-n", "kube-system", *words, timeout=120)

        def kubectl(*words):
            return desk.run(KUBE_BIN / "kubectl", f"--kubeconfig={kubeconfig}", "-n", "kube-system", *words)

        def status():
            return read_status(box.host, ADMIN_PORT)

        def assert_frees_a_pod(victim):
            watcher = wait_for("the Service", lambda: Watcher(cluster, pod, lambda: SERVICE).settle(victim.ip))
            wait_for("its flow", lambda: any(victim.ip in it["address"] and it["flows"] for it in status()["backends"]))
            with watcher, cluster.network.parted(box.host, victim.host):
                start = time.monotonic()
                freed = wait_for("a free watch", lambda: watcher.cut_at)[0]
                figure("chart: a pod's idle watch freed", freed - start, 4.5)
                # The fence lets the other proxy's probes pass, so that one sees silence and not a refusal.
                time.sleep(2)
                assert "shutting down" not in str(read_status(box.host)["backends"])

        # No value is given, and the Service does not work yet: this node has no kube-proxy.
        notes = helm("install", "kube-lifeline", CHART, "--wait")
        assert "those are today's addresses" in notes and "kube-lifeline install" in notes
        wait_for("the fence", lambda: status()["fence"]["active"] and status()["fence"]["service"], 60)
        box.start_kube_proxy(f"{API_NAME}:6443")
        assert "healthy" in kubectl("exec", "daemonset/kube-lifeline-fence", "--", "/kube-lifeline", "status")
        assert_frees_a_pod(cluster.masters[1])
        proxy = assert_each_process_has_the_least(box)
        assert box.secrets_within_reach(proxy, "/") == set()
        assert read_status(box.host)["coverage"]["fenced"]

        # kubeadm publishes the masters' name, and the node's own proxy gets a fence too.
        publish = ["init", "phase", "bootstrap-token", f"--config={cluster.pki.folder}/kubeadm.yaml"]
        desk.run(KUBE_BIN / "kubeadm", *publish, f"--kubeconfig={kubeconfig}")
        notes = helm("upgrade", "kube-lifeline", CHART, "--wait", *MONITORING, "--set=shutdownDelaySeconds=10")
        assert f"first ask https://{API_NAME}:6443" in notes and "warning" not in notes
        wait_for(
            "the new pod", lambda: f"{API_NAME}:6443" in str(status()["upstreams"]) and status()["fence"]["service"]
        )
        with Session(desk, (box.host.ip, ADMIN_PORT), None) as scrape:
            assert b"kube_lifeline_fence_working 1" in scrape.request("/metrics")[1]
        rules = json.loads(kubectl("get", "prometheusrule/kube-lifeline-fence", "-o", "json"))["spec"]
        (desk.folder / "rules.json").write_text(json.dumps(rules))
        assert "SUCCESS" in run("promtool", "check", "rules", desk.folder / "rules.json")
        dashboard = json.loads(kubectl("get", "configmap/kube-lifeline-fence-dashboard", "-o", "json"))["data"]
        assert dashboard["kube-lifeline.json"] == (REPOSITORY / "deploy/dashboard.json").read_text()
        assert [line for line in box.snapshot()[0].splitlines() if "kube-proxy" not in line] == before[0].splitlines()

        box.run("kube-lifeline", "install", "--yes", "--fence")
        wait_for("a fence that stands by", lambda: read_status(box.host)["fence"]["standing_by"])
        assert_frees_a_pod(cluster.masters[2])
        assert "kube-lifeline-2" not in ruleset(box.host, "tables") and read_status(box.host)["coverage"]["fenced"]
        box.run("kube-lifeline", "uninstall", "--yes")
        assert_frees_and_detours_past_netfilter(box, ADMIN_PORT)

        helm("uninstall", "kube-lifeline", "--wait")
        wait_for("no table", lambda: "kube-lifeline" not in ruleset(box.host, "tables"), 60)
        wait_for("no pod's files", lambda: not box.run("find", "/var/lib/kubelet/pods", "-mindepth", "1"), 90)
        assert box.attempt("pgrep", "lifeline").stdout == ""
        kinds = "daemonsets,pods,configmaps,serviceaccounts,roles,rolebindings,podmonitors,prometheusrules"
        assert "-fence" not in kubectl("get", kinds, "--all-namespaces", "-o", "name")
