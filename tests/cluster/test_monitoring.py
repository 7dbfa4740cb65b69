"""The metrics, the alert rules and the dashboard, with Prometheus's own tools."""

import json
import re
from urllib.parse import urlencode

import pytest
from rig.clients import Writer
from rig.pods import Node
from rig.proxy import read_admin
from rig.session import Session
from rig.shell import REPOSITORY, run, wait_for

pytestmark = pytest.mark.node

DEPLOY = REPOSITORY / "deploy"
# test_install.py and test_set_ups.py look for these.
AFTER_INSTALL = {f"kube_lifeline_{name}" for name in ("kubelet_protected", "client_unprotected", "master_missing")}


@pytest.fixture
def proxy(cluster):
    """With the fence, which has metrics of its own."""
    cluster.wait_ready()
    with Node(cluster) as node:
        yield node.start()


def test_the_alert_rules_pass_their_tests_and_each_has_a_runbook_entry():
    run("promtool", "check", "rules", DEPLOY / "alerts.yaml")
    run("promtool", "test", "rules", DEPLOY / "alerts.test.yaml")
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "alerts.yaml").read_text())
    assert alerts == re.findall(r"^### (KubeLifeline\w+)", (DEPLOY / "runbook.md").read_text(), re.MULTILINE)
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', (DEPLOY / "alerts.test.yaml").read_text()))


def test_prometheus_scrapes_the_proxy_and_each_dashboard_query_has_data(cluster, proxy):
    run("promtool", "check", "metrics", stdin=read_admin(proxy.host, "/metrics").decode())
    scrape = {"job_name": "kube-lifeline", "scrape_interval": "1s", "static_configs": [{"targets": ["127.0.0.1:7446"]}]}
    config = proxy.host.folder / "prometheus.yaml"
    config.write_text(json.dumps({"scrape_configs": [scrape], "rule_files": [str(DEPLOY / "alerts.yaml")]}))
    flags = [
        f"--config.file={config}",
        f"--storage.tsdb.path={proxy.host.folder}/tsdb",
        "--web.listen-address=127.0.0.1:9090",
    ]
    prometheus = proxy.host.start("prometheus", "prometheus", *flags)

    def values(query):
        with Session(proxy.host, ("127.0.0.1", 9090), None) as session:
            status, body = session.request("/api/v1/query?" + urlencode({"query": query}))
        found = json.loads(body)["data"]["result"] if status == 200 else []
        return [series["value"][1] for series in found if series["value"][1] != "NaN"]

    try:
        wait_for("first scrape", lambda: values('up{job="kube-lifeline"}') == ["1"], 60)
        writer = Writer(cluster, proxy.host).settle()
        with writer, cluster.network.parted(proxy.host, cluster.master(writer.master).host):
            wait_for("cut", lambda: writer.served_after_cut)
            panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
            for query in [target["expr"] for panel in panels for target in panel["targets"]]:
                wait_for(f"data for {query}", lambda query=query: values(query.replace("$__rate_interval", "1m")))
        for name in set(re.findall(r"kube_lifeline_\w+", (DEPLOY / "alerts.yaml").read_text())) - AFTER_INSTALL:
            assert values(name), name
    finally:
        prometheus.stop()
