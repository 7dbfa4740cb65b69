"""What real helm makes of the chart, and what that does on real nodes."""

import json
import re
import shutil
import time
from contextlib import ExitStack

import pytest
import yaml
from rig.balancers import load_balancer
from rig.box import Box
from rig.charts import ADMIN_PORT, CHART, HELM, Desk, freed_from
from rig.pki import API_NAME
from rig.pods import Pod, ruleset
from rig.proxy import read_admin, read_status
from rig.readme import command_with
from rig.registry import registry
from rig.sandboxed import assert_each_process_has_the_least, assert_frees_and_detours_past_netfilter
from rig.session import Session
from rig.shell import DIST, REPOSITORY, attempt, run, wait_for

pytestmark = pytest.mark.node

MONITORING = ["--set", "podMonitor.enabled=true,alerts.enabled=true,dashboard.enabled=true"]
DIGEST = f"sha256:{'0' * 64}"


def rendered(chart, *flags):
    return {each["kind"]: each for each in yaml.safe_load_all(run(HELM, "template", chart, *flags)) if each}


def test_the_chart_is_clean_of_this_version_and_needs_no_value_and_no_cluster():
    for values in ([], MONITORING):
        run(HELM, "lint", "--strict", CHART, *values)
    version = re.search(r'^version = "(.*)"', (REPOSITORY / "Cargo.toml").read_text(), re.M)[1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
    assert "DaemonSet" in rendered(CHART)
    assert not [path for path in (CHART / "templates").iterdir() if "lookup" in path.read_text()]


def test_it_takes_what_charts_take(tmp_path):
    values = {
        "affinity": {"nodeAffinity": {}},
        "podAnnotations": {"note": "a: b\n"},
        "podLabels": {"team": "1", "app.kubernetes.io/name": "other"},
        "updateStrategy": {"type": "OnDelete"},
        "serverName": "api.example",
        "upstream": "api.example:443",
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    objects = rendered(CHART, "--values", tmp_path / "values.yaml")
    spec, files = objects["DaemonSet"]["spec"], objects["ConfigMap"]["data"]
    metadata = spec["template"]["metadata"]
    assert spec["updateStrategy"]["type"] == "OnDelete" and spec["template"]["spec"]["affinity"] == values["affinity"]
    assert metadata["annotations"]["note"] == "a: b\n" and metadata["labels"]["team"] == "1"
    assert spec["selector"]["matchLabels"].items() <= metadata["labels"].items()
    assert yaml.safe_load(files["kubeconfig.yaml"])["clusters"][0]["cluster"]["tls-server-name"] == "api.example"
    assert yaml.safe_load(files["config.yaml"])["upstream"] == "api.example:443"


@pytest.mark.parametrize(
    ("values", "image"),
    [
        (f"image.tag=1,image.digest={DIGEST}", f"localhost/kube-lifeline:1@{DIGEST}"),
        ("global.imageRegistry=mirror.example", "mirror.example/kube-lifeline:"),
        ("global.imageRegistry=mirror.example/,image.repository=old:5000/a/b", "mirror.example/a/b:"),
        ("global.imageRegistry=mirror.example,image.repository=a/b", "mirror.example/a/b:"),
    ],
)
def test_the_image_is_named_as_the_values_say(values, image):
    (container,) = rendered(CHART, "--set-string", values)["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert container["image"].startswith(image)


def test_as_a_subchart_it_can_be_turned_off(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/kube-lifeline")
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: platform, version: 1.0.0}")
    assert "DaemonSet" in rendered(tmp_path, "--set=kube-lifeline.enabled=true,global.region=north")
    assert rendered(tmp_path, "--set=kube-lifeline.enabled=false,kube-lifeline.alerts.enabled=true") == {}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("observeonly=true", "observeonly"),
        ("ports.admin=70000", "admin"),
        ("config.fence=false", "fence"),
        ("image.digest=latest", "digest"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    result = attempt(HELM, "template", CHART, "--set", values)
    assert result.returncode != 0 and complaint in result.stderr, result.stderr


@pytest.fixture(scope="module")
def desk(cluster):
    cluster.wait_ready()
    with ExitStack() as stack:
        yield Desk(cluster, stack)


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


def test_a_published_chart_is_ready_only_where_it_protects_and_names_who_it_does_not(cluster, desk, figure):
    with registry(cluster) as name, load_balancer(cluster) as balancer, Box(cluster) as box:
        # The other architecture needs a cross compiler, and test_arm64.py has it.
        told = [f"REGISTRY={name}/team", f"ARCHITECTURES={run('dpkg', '--print-architecture').strip()}"]
        desk.run(*told, "bash", "-c", command_with("packaging/publish"))
        box.write("/etc/ssl/certs/registry.pem", cluster.pki.ca.read_text(), 0o644)
        box.join(f"{balancer.ip}:6443", API_NAME)
        box.start_runtime()
        box.start_kubelet()
        box.start_kube_proxy(f"{balancer.ip}:6443", API_NAME)
        box.wait_ready()
        pod = Pod(box.host)

        def kubectl(*words):
            return desk.run("kubectl", "-n", "kube-system", *words)

        def helm_upgrade(*flags):
            chart = f"oci://{name}/team/charts/kube-lifeline"
            return attempt(*desk.enter, "helm", "upgrade", "kube-lifeline", chart, "-n", "kube-system", *flags)

        # As under Kubespray, cluster-info names one master. That one is down.
        down = cluster.masters[0]
        info = f"--from-literal=kubeconfig={cluster.pki.kubeconfig('none', f'{down.ip}:6443')}"
        desk.run("kubectl", "-n", "kube-public", "create", "configmap", "cluster-info", info)
        with cluster.network.parted(box.host, down.host):
            start = time.monotonic()
            notes = desk.run(*told, "bash", "-c", command_with("helm install"))
            figure.note(f"helm install --wait from a registry, with a master down: {time.monotonic() - start:.0f} s")
            assert read_admin(box.host, "/readyz/fence", ADMIN_PORT) == b"ok\n" and "warning" not in notes
        image = kubectl("get", "daemonset/kube-lifeline-fence", "-o", "jsonpath={..image}")
        assert re.fullmatch(rf"{name}/team/kube-lifeline:[0-9.]+@sha256:\w{{64}}", image)

        def summary():
            return read_status(box.host, ADMIN_PORT)["diagnosis"]["summary"]

        with freed_from(cluster, box, pod, cluster.masters[1]) as seconds:
            figure("published chart: a pod's idle watch freed", seconds, 4.5)
        behind = f"not protected, behind the load balancer {balancer.ip}:6443"
        words = [behind, "kubelet", "kube-proxy"]
        wait_for("word of the balancer", lambda: all(word in summary() for word in words), 150)
        assert f"fenced client off {cluster.masters[1].ip}:6443" in box.wait_for_event()["message"]

        # A node of a kind that runs no DaemonSet.
        labels = {"kubernetes.io/os": "linux", "compute-type": "serverless"}
        cluster.api("/api/v1/nodes", "POST", {"metadata": {"name": "serverless", "labels": labels}})
        assert helm_upgrade("--wait", "--timeout=5s").returncode != 0
        term = {"matchExpressions": [{"key": "compute-type", "operator": "NotIn", "values": ["serverless"]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
        assert helm_upgrade("--wait", f"--set-json=affinity={json.dumps(affinity)}").returncode == 0
        cluster.api("/api/v1/nodes/serverless", "DELETE")

        # As an admission policy might.
        patch = [{"op": "remove", "path": "/spec/template/spec/containers/0/securityContext/capabilities/add/0"}]
        kubectl("patch", "daemonset/kube-lifeline-fence", "--type=json", f"--patch={json.dumps(patch)}")
        wait_for("the reason", lambda: b"CAP_NET_ADMIN" in read_admin(box.host, "/readyz/fence", ADMIN_PORT), 60)
        rollout = ["kubectl", "-n", "kube-system", "rollout", "status", "daemonset/kube-lifeline-fence"]
        assert attempt(*desk.enter, *rollout, "--timeout=8s").returncode != 0
        desk.run("helm", "uninstall", "kube-lifeline", "-n", "kube-system", "--wait")
        wait_for("no pod", lambda: "-fence" not in kubectl("get", "pods", "-o", "name"), 60)
    cluster.api(f"/api/v1/nodes/{box.name}", "DELETE")


def assert_the_plugin_drains_through_both(cluster, desk, box):
    """The chart's proxy, and the one that `install` has set up."""

    def fleet():
        return json.loads(attempt(*desk.enter, "kubectl", "lifeline", "status", "-o", "json").stdout)

    # `drain` refuses while another master is out, and the node has only just been parted from one.
    wait_for("three good masters", lambda: [master["ready"] for master in fleet()["masters"]] == [1, 1, 1])
    (node,) = fleet()["nodes"]
    assert len(node["versions"]) == 2 and node["fence"] and node["notes"] == [], node
    master = cluster.masters[0].ip
    desk.run("kubectl", "lifeline", "drain", master, "--no-wait")
    try:
        for port in (7446, ADMIN_PORT):
            wait_for("the drain", lambda port=port: read_status(box.host, port)["drains"]["masters"])
    finally:
        assert desk.run("kubectl", "lifeline", "undrain", master) == f"{master} is no longer drained\n"


def test_install_upgrade_and_uninstall_beside_an_installed_proxy(cluster, desk, figure):
    add_prometheus_operators_types(cluster)
    desk.run("kubectl", "create", "namespace", "lifeline")
    with Box(cluster) as box:
        box.join()
        box.start_runtime(*DIST.glob("*.oci.tar"))
        box.start_kubelet()
        box.start_kube_proxy(f"{API_NAME}:6443")
        box.wait_ready()
        box.install("--fence=false")
        pod, before = Pod(box.host), box.snapshot()

        def helm(*words):
            return desk.run("helm", "-n", "lifeline", *words)

        def kubectl(*words):
            return desk.run("kubectl", "-n", "lifeline", *words)

        def status():
            return read_status(box.host, ADMIN_PORT)

        def assert_frees_a_pod(victim):
            with freed_from(cluster, box, pod, victim) as seconds:
                figure("chart: a pod's idle watch freed", seconds, 4.5)
                # The fence lets the other proxy's probes pass, so that one sees silence and not a refusal.
                time.sleep(2)
                assert "shutting down" not in str(read_status(box.host)["backends"])

        kubectl("label", "namespace", "lifeline", "pod-security.kubernetes.io/enforce=privileged")
        notes = helm("install", "kube-lifeline", CHART, "--wait")
        assert "once its pod is Ready" in notes and "no registry has localhost/kube-lifeline" in notes
        assert "healthy" in kubectl("exec", "daemonset/kube-lifeline-fence", "--", "/kube-lifeline", "status")
        assert_frees_a_pod(cluster.masters[1])
        proxy = assert_each_process_has_the_least(box)
        assert box.secrets_within_reach(proxy, "/") == set()
        assert read_status(box.host)["coverage"]["fenced"]
        assert_the_plugin_drains_through_both(cluster, desk, box)

        values = f"--set=shutdownDelaySeconds=10,upstream={API_NAME},serverName={API_NAME}"
        helm("upgrade", "kube-lifeline", CHART, "--wait", *MONITORING, values)
        wait_for(
            "the new pod", lambda: f"{API_NAME}:6443" in str(status()["upstreams"]) and status()["fence"]["service"]
        )
        with Session(desk.host, (box.host.ip, ADMIN_PORT), None) as scrape:
            assert b"kube_lifeline_fence_working 1" in scrape.request("/metrics")[1]
        rules = json.loads(kubectl("get", "prometheusrule/kube-lifeline-fence", "-o", "json"))["spec"]
        (desk.host.folder / "rules.json").write_text(json.dumps(rules))
        assert "SUCCESS" in run("promtool", "check", "rules", desk.host.folder / "rules.json")
        dashboard = json.loads(kubectl("get", "configmap/kube-lifeline-fence-dashboard", "-o", "json"))["data"]
        assert dashboard["kube-lifeline.json"] == (REPOSITORY / "deploy/dashboard.json").read_text()
        assert box.snapshot() == before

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
