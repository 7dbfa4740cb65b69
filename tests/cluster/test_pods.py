"""A real kubelet runs the image, as a static pod beside a real apiserver and from the DaemonSet."""

import json
from contextlib import ExitStack

import pytest
from rig.box import IDENTITY
from rig.cluster import Master
from rig.pki import API_NAME
from rig.proxy import read_status
from rig.session import Session
from rig.shell import DIST, KUBE_BIN, LIFELINE, wait_for

pytestmark = pytest.mark.node

MANIFESTS = "/etc/kubernetes/manifests"


def on_a_master(cluster, box, port, **flags):
    # The apiserver runs beside the box, with these flags. Its manifest is there to be read, and names no real image.
    command = [
        "kube-apiserver",
        f"--advertise-address={box.host.ip}",
        *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()),
    ]
    spec = {
        "hostNetwork": True,
        "containers": [
            {"name": "apiserver", "image": "localhost/none", "imagePullPolicy": "Never", "command": command}
        ],
    }
    box.write(
        f"{MANIFESTS}/kube-apiserver.yaml",
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kube-apiserver"}, "spec": spec}),
    )
    box.join()
    manifest = box.run(LIFELINE, "manifest")
    assert manifest.startswith(f"# The proxy listens on 127.0.0.1:{port}: this host's apiserver")
    box.join(f"127.0.0.1:{port}", API_NAME)
    own = Master(cluster, box.host, cluster.pki)

    def is_on_its_own_apiserver():
        status = read_status(box.host)
        return {it["address"] for it in status["backends"] if it["connections"]} == {f"{own.ip}:6443"}

    with ExitStack() as stack:
        stack.callback(lambda: own.apiserver.stop())
        own.start_as_guest(**flags)
        box.write(f"{MANIFESTS}/kube-lifeline.yaml", manifest)
        box.start_runtime(*DIST.glob("*.oci.tar"))
        box.start_kubelet()
        box.wait_ready()
        wait_for("the kubelet on its own apiserver, which DNS does not list", is_on_its_own_apiserver, 70)
        box.give_identity(days=100)
        wait_for(
            "new certificate",
            lambda: (status := read_status(box.host))["credentials"]["expires_at"] - status["now"] < 101 * 86400,
        )

        box.write("/etc/kubernetes/pki/ca.key", (cluster.pki.folder / "ca.key").read_text())
        proxy = box.run("pgrep", "--full", "^/kube-lifeline run").strip()
        assert box.secrets_within_reach(proxy, "/") == {f"/mirror{IDENTITY}"}

        own.apiserver.stop()
        box.wait_for_lease(20)
        assert box.is_ready()

        # Now the other order: the proxy starts first, and the apiserver must still get its port.
        started = read_status(box.host)["started_at"]
        box.write(f"{MANIFESTS}/kube-lifeline.yaml", manifest.replace("cpu: 10m", "cpu: 11m"))
        wait_for("new pod", lambda: read_status(box.host)["started_at"] != started, 60)
        own.start_as_guest(**flags)
        wait_for("the kubelet back on its own apiserver", is_on_its_own_apiserver, 100)
        box.wait_for_lease(20)


def static_pod_on_6443(cluster, box):
    on_a_master(cluster, box, 6443, bind_address=box.host.ip)


def static_pod_on_7443(cluster, box):
    on_a_master(cluster, box, 7443)


def the_daemonsets_pod_serves(cluster, box):
    box.join()
    box.start_runtime(*DIST.glob("*.oci.tar"))
    box.start_kubelet()
    box.wait_ready()
    box.write("/root/admin.conf", cluster.pki.kubeconfig(cluster.pki.admin))
    create = [
        KUBE_BIN / "kubectl",
        "--kubeconfig=/root/admin.conf",
        "create",
        "--dry-run=server",
        "-o",
        "json",
        "-f",
        "-",
    ]
    accepted = json.loads(box.run(*create, stdin=box.run(LIFELINE, "manifest", "--daemonset")))
    # No scheduler runs here, so the pod is bound by hand.
    cluster.api("/api/v1/namespaces", "POST", {"metadata": {"name": "daemons"}})
    cluster.api("/api/v1/namespaces/daemons/serviceaccounts", "POST", {"metadata": {"name": "default"}})
    spec = accepted["spec"]["template"]["spec"] | {"nodeName": box.name}
    cluster.api("/api/v1/namespaces/daemons/pods", "POST", {"metadata": {"name": "kube-lifeline"}, "spec": spec})
    assert (
        wait_for("service", lambda: Session(box.host, ("127.0.0.1", 7443), cluster.context()).request("/version"), 90)[
            0
        ]
        == 200
    )
    wait_for("healthy proxy", lambda: read_status(box.host)["diagnosis"]["health"] == "healthy")


SIDE_BY_SIDE = [
    pytest.param(static_pod_on_6443, marks=pytest.mark.by_hand),
    pytest.param(static_pod_on_7443, marks=pytest.mark.by_hand),
    the_daemonsets_pod_serves,
]


def test_in_a_box(side_by_side, scenario):
    side_by_side[scenario].result()
