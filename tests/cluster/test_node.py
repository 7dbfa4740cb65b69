"""The packages and the units, on real systemd with a real kubelet. Each scenario has a box of its own."""

import json
import threading
import time
from contextlib import ExitStack

import pytest
from rig.box import IDENTITY, KUBECONFIG
from rig.clients import PROXY, Watcher
from rig.machine import BUSYBOX, UNITS
from rig.pki import API_NAME, Pki
from rig.proxy import hosts_in_use, read_status
from rig.session import Session
from rig.shell import DIST, KUBE_BIN, run, wait_for

pytestmark = pytest.mark.node


def serves(box):
    with Session(box.host, PROXY, box.cluster.context()) as session:
        return session.request("/version")[0] == 200


def install_survives_restarts_and_a_dead_master_and_uninstall_restores_the_node(cluster, box):
    box.start_node()
    before, kubelet = box.snapshot(), box.main_pid("kubelet")
    box.install_package()
    assert "nothing has changed" in box.run("kube-lifeline", "install", "--dry-run")
    assert "--yes" in box.attempt("kube-lifeline", "install").stderr
    assert (box.snapshot(), box.main_pid("kubelet")) == (before, kubelet)

    assert "The fence is on" in box.run("kube-lifeline", "install", "--yes")
    assert box.run("stat", "--format=%a", KUBECONFIG) == "600\n"
    installed = box.snapshot()
    assert "Already installed" in box.run("kube-lifeline", "install", "--yes")
    assert box.snapshot() == installed
    for _ in range(2):
        box.run("systemctl", "restart", "kubelet")
        box.wait_for_lease()
    assert box.attempt("kube-lifeline", "doctor").returncode == 0, box.attempt("kube-lifeline", "doctor").stdout

    with cluster.network.parted(box.host, *hosts_in_use(cluster, box.host)):
        box.wait_for_lease(20)
        (box.host.folder / "status.log").write_text(box.attempt("kube-lifeline", "status").stdout)
        cuts = [event for event in read_status(box.host)["events"] if event["kind"] == "cut"]
        assert cuts and cuts[0]["client"].startswith("kubelet"), cuts
    with cluster.network.black_hole(box.host):
        box.run("kube-lifeline", "uninstall", "--yes")
    assert box.snapshot() == before
    box.wait_for_lease(60)


def a_failed_install_changes_nothing(cluster, box):
    """With no package, so that install brings the units and the program itself."""
    box.start_node()
    install, good = [DIST / "kube-lifeline", "install", "--yes"], box.run("cat", KUBECONFIG)
    wrong = cluster.pki.kubeconfig(IDENTITY, ca=Pki(box.host.folder / "other-pki").ca.read_text())

    def fails(why):
        before = box.snapshot()
        result = box.attempt(*install)
        assert result.returncode == 1 and why in result.stderr, result
        assert box.snapshot() == before

    box.write(KUBECONFIG, wrong)
    fails("another CA")
    box.write(KUBECONFIG, good)
    with cluster.network.dropping(f"ip saddr {box.host.ip} tcp dport 6443"):
        fails("no answer in time")
    # A kubelet that will not start behind the proxy, which shows only at the last step.
    box.write(
        "/etc/systemd/system/kubelet.service.d/picky.conf",
        f"[Service]\nExecStartPre=/bin/grep -q //{API_NAME} {KUBECONFIG}\n",
        0o644,
    )
    box.run("systemctl", "daemon-reload")
    fails("all has been put back")


def restarts_refuse_no_client_and_the_watchdog_replaces_a_stopped_process(cluster, box, figure):
    box.join()
    box.install_package()
    box.run("systemctl", "enable", "--now", "kube-lifeline")
    done, outcomes = threading.Event(), []

    def load():
        while not done.wait(0.02):
            try:
                outcomes.append(serves(box))
            except OSError as error:
                outcomes.append(type(error))

    clients = [threading.Thread(target=load, daemon=True) for _ in range(2)]
    [client.start() for client in clients]
    try:
        for command in [["restart"], ["kill", "--signal=KILL"]] * 10:
            pid = box.main_pid("kube-lifeline")
            box.run("systemctl", *command, "kube-lifeline.service")
            wait_for("new process", lambda pid=pid: read_status(box.host)["pid"] != pid)
        box.install_package()
    finally:
        done.set()
        [client.join() for client in clients]
    figure.note(
        f"20 restarts and kills, and an upgrade: {len(outcomes)} connections, {outcomes.count(ConnectionRefusedError)} refused"
    )
    assert outcomes.count(True) >= 20 and ConnectionRefusedError not in outcomes

    pid = box.main_pid("kube-lifeline")
    box.run("systemctl", "kill", "--signal=STOP", "kube-lifeline.service")
    wait_for("new process", lambda: box.main_pid("kube-lifeline") not in (0, pid), 45)
    assert "Watchdog timeout" in box.journal("kube-lifeline") and serves(box)


def the_unit_is_confined_and_still_follows_rotation(cluster, box, figure):
    box.join()
    box.install_package()
    box.run("systemctl", "start", "kube-lifeline")
    box.run("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", *UNITS, "kube-lifeline-mirror.service")
    score = float(box.run("systemd-analyze", "security", "kube-lifeline").splitlines()[-1].split(": ")[1].split()[0])
    figure.note(f"systemd-analyze security: {score} (target 2.0)")
    assert score <= 2.0
    box.give_identity(days=100)
    wait_for(
        "new certificate",
        lambda: round((read_status(box.host)["credentials"]["expires_at"] - time.time()) / 86400) == 100,
    )
    box.write("/etc/kube-lifeline/config.yaml", "observe-only: true\n", 0o644)
    box.run("systemctl", "reload", "kube-lifeline")
    wait_for("reload", lambda: read_status(box.host)["observe_only"])

    # The package's socket must not take a port that an apiserver claims, even one that is down.
    box.run("systemctl", "stop", *UNITS)
    box.write("/etc/kubernetes/manifests/kube-apiserver.yaml", "spec: {containers: [{command: [kube-apiserver]}]}")
    box.run("systemctl", "start", "kube-lifeline")
    box.wait_until_status_says("claims 127.0.0.1:6443")
    assert "6443" not in box.run("ss", "-Hltn")


def a_node_boots_with_dns_down_and_removing_the_package_does_not_strand_it(cluster, box, figure):
    box.start_node()
    original = box.run("cat", KUBECONFIG)
    box.install()
    box.run("systemctl", "stop", "kubelet", *UNITS)
    with cluster.network.no_dns(box.host):
        box.run("systemctl", "start", "kube-lifeline.socket")
        start = time.monotonic()
        assert serves(box)
        figure(
            "boot with DNS down: first request served, with the start of the service",
            time.monotonic() - start,
            1,
            limit=5,
        )
        box.run("systemctl", "start", "kubelet")
        box.wait_for_lease()
        assert {source for it in read_status(box.host)["backends"] for source in it["sources"]} == {
            "saved",
            "endpoints",
        }
    box.run("dpkg", "--remove", "kube-lifeline")
    assert box.run("cat", KUBECONFIG) == original and not any(map(box.is_active, UNITS))
    box.wait_for_lease()


def the_rpm_installs_and_its_removal_does_not_strand_the_node(cluster, box):
    before = box.start_node().snapshot()
    # On Debian, rpm does not know that /bin/sh is there.
    box.run("rpm", "--install", "--force-debian", "--nodeps", *DIST.glob("*.rpm"))
    assert box.snapshot() == before
    offers = box.run("env", f"PATH=/usr/bin:{KUBE_BIN}", "kubectl", "__complete", "lifeline", "dr")
    assert offers.startswith("drain\n") and "drain" in box.run("zcat", "/usr/share/man/man1/kubectl-lifeline.1.gz")
    box.run("kube-lifeline", "install", "--yes")
    assert serves(box)
    box.run("rpm", "--erase", "--force-debian", "kube-lifeline")
    assert box.snapshot() == before


def a_new_node_joins_by_tls_bootstrap(cluster, box):
    name, secret = "abcdef", "0123456789abcdef"
    token = {"token-id": name, "token-secret": secret, "usage-bootstrap-authentication": "true"}
    body = {
        "metadata": {"name": f"bootstrap-token-{name}"},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": token,
    }
    cluster.api("/api/v1/namespaces/kube-system/secrets", "POST", body)
    for role in ("system:node-bootstrapper", "system:certificates.k8s.io:certificatesigningrequests:nodeclient"):
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "Group", "name": "system:bootstrappers"}],
        }
        cluster.api(
            "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", "POST", binding | {"metadata": {"name": role}}
        )
    signers = (
        "--controllers=certificatesigningrequest-approving-controller,certificatesigningrequest-signing-controller"
    )
    with ExitStack() as stack:
        stack.callback(
            cluster.start_controller_manager(box.host, f"{API_NAME}:6443", signers, "--leader-elect=false").stop
        )
        # The steps of docs/rollout.md.
        box.install_package()
        box.write("/etc/kube-lifeline/config.yaml", f"upstream: {API_NAME}:6443\n", 0o644)
        box.run("sh", "-c", "echo '127.0.0.1 kubernetes' >>/etc/hosts")
        box.run("systemctl", "enable", "--now", "kube-lifeline")
        bootstrap = "/etc/kubernetes/bootstrap-kubelet.conf"
        box.write(bootstrap, cluster.pki.kubeconfig(f"{name}.{secret}", "kubernetes:6443"))
        box.start_runtime()
        box.start_kubelet(f"--bootstrap-kubeconfig={bootstrap}", rotateCertificates=True)
        box.wait_ready()
    box.run("rm", bootstrap)
    box.run("systemctl", "restart", "kubelet")
    box.wait_for_lease()
    status = read_status(box.host)
    assert (status["credentials"]["kubeconfig"], status["credentials"]["identity"]) == (KUBECONFIG, "certificate")
    assert status["connections"] and "verifies and signs in" in " ".join(box.run("kube-lifeline", "doctor").split())


def kubectl_streams_work_through_the_proxy(cluster, box):
    box.start_node().install()
    config = box.host.folder / "admin.conf"
    config.write_text(cluster.pki.kubeconfig(cluster.pki.admin, "127.0.0.1:6443", API_NAME))
    kubectl = [KUBE_BIN / "kubectl", "--kubeconfig", config, "--cache-dir", box.host.folder, "--namespace=streams"]

    def ask(*words, stdin=""):
        return run(*box.host.enter, *kubectl, *words, stdin=stdin)

    with Watcher(cluster, box.host) as quiet, ExitStack() as stack:
        ask("create", "namespace", "streams")
        ask("create", "serviceaccount", "default")
        script = "echo served >/index.html; /busybox httpd -p 8080 -h /; for n in $(/busybox seq 600); do echo $n; /busybox sleep 1; done"
        container = {
            "name": "box",
            "image": BUSYBOX,
            "imagePullPolicy": "Never",
            "command": ["/busybox", "sh", "-c", script],
        }
        spec = {
            "nodeName": box.name,
            "hostNetwork": True,
            "automountServiceAccountToken": False,
            "containers": [container],
        }
        cluster.api("/api/v1/namespaces/streams/pods", "POST", {"metadata": {"name": "box"}, "spec": spec})
        ask("wait", "--for=condition=Ready", "pod/box", "--timeout=80s")

        assert ask("exec", "-i", "box", "--", "/busybox", "wc", "-c", stdin="x" * 300_000).strip() == "300000"
        logs = box.host.start("logs", *kubectl, "logs", "--follow", "--tail=0", "box")
        stack.callback(logs.stop)
        wait_for("three new lines", lambda: sum(line.isdigit() for line in logs.log.read_text().splitlines()) >= 3)
        stack.callback(box.host.start("forward", *kubectl, "port-forward", "box", "9090:8080").stop)
        assert wait_for("forwarded page", lambda: Session(box.host, ("127.0.0.1", 9090), None).request("/")) == (
            200,
            b"served\n",
        )
        for number in range(20):
            cluster.api(
                "/api/v1/namespaces/streams/configmaps",
                "POST",
                {"metadata": {"name": f"c{number}"}, "data": {"x": "x" * 500_000}},
            )
        listed = json.loads(ask("get", "--raw", "/api/v1/namespaces/streams/configmaps"))["items"]
        assert sum(len(item["data"]["x"]) for item in listed) == 10_000_000
        assert not quiet.cut_at


def it_replaces_an_nginx_on_the_same_port_and_gives_way_to_it_again(cluster, box):
    """The steps of docs/rollout.md for RKE, whose kubelets dial 127.0.0.1:6443 already."""
    module = "load_module /usr/lib/nginx/modules/ngx_stream_module.so; daemon off; events {}"
    box.write(
        "/etc/old.conf",
        f"{module} stream {{ server {{ listen 127.0.0.1:6443; proxy_pass {cluster.masters[0].ip}:6443; }} }}",
    )
    box.service("old-proxy", "/usr/sbin/nginx -e stderr -c /etc/old.conf")
    box.join("127.0.0.1:6443", API_NAME)
    box.start_runtime()
    box.start_kubelet()
    box.wait_ready()
    kubelet = box.main_pid("kubelet")

    box.install_package()
    box.write("/etc/kube-lifeline/config.yaml", f"upstream: {[master.ip for master in cluster.masters]}", 0o644)
    assert "nginx (pid" in box.attempt("kube-lifeline", "doctor").stdout
    box.run("systemctl", "stop", "old-proxy")
    box.run("systemctl", "enable", "--now", "kube-lifeline")
    box.wait_for_lease()
    assert read_status(box.host)["connections"] and box.attempt("dpkg", "--remove", "kube-lifeline").returncode != 0

    box.run("systemctl", "disable", "--now", *UNITS)
    box.run("systemctl", "start", "old-proxy")
    box.run("dpkg", "--remove", "kube-lifeline")
    box.wait_for_lease()
    assert box.main_pid("kubelet") == kubelet


SIDE_BY_SIDE = [
    it_replaces_an_nginx_on_the_same_port_and_gives_way_to_it_again,
    install_survives_restarts_and_a_dead_master_and_uninstall_restores_the_node,
    a_failed_install_changes_nothing,
    restarts_refuse_no_client_and_the_watchdog_replaces_a_stopped_process,
    the_unit_is_confined_and_still_follows_rotation,
    a_node_boots_with_dns_down_and_removing_the_package_does_not_strand_it,
    the_rpm_installs_and_its_removal_does_not_strand_the_node,
    a_new_node_joins_by_tls_bootstrap,
    kubectl_streams_work_through_the_proxy,
]


def test_in_a_box(side_by_side, scenario):
    side_by_side[scenario].result()
