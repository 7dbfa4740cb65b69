"""Day two on one node: `install` run again, typos, forward proxies, and clients that go past the proxy."""

import json
import shutil
import signal
import time

import pytest
import yaml
from rig.box import IDENTITY, KUBECONFIG
from rig.clients import PROXY
from rig.machine import UNITS
from rig.pki import API_NAME
from rig.pods import SERVICE, Pod, wait_for_service
from rig.proxy import read_admin, read_status
from rig.session import Session
from rig.shell import LIFELINE, REPOSITORY, Daemon, wait_for

pytestmark = pytest.mark.node

CONFIG = "/etc/kube-lifeline/config.yaml"
MANIFEST = "/etc/kubernetes/manifests/bootstrap-apiserver.yaml"


def install(box, *flags):
    """The first word of the last line, and whether the kubelet and the proxy were restarted."""
    before = [box.main_pid(unit) for unit in ("kubelet", "kube-lifeline")]
    word = box.run("kube-lifeline", "install", "--yes", *flags).splitlines()[-1].split(":")[0]
    return word, *(box.main_pid(unit) != pid for unit, pid in zip(("kubelet", "kube-lifeline"), before, strict=True))


def metrics(box):
    return read_admin(box.host, "/metrics").decode()


def serves(box):
    with Session(box.host, PROXY, box.cluster.context()) as session:
        return session.request("/version")[0] == 200


def install_converges_and_status_sees_a_rewritten_kubeconfig(cluster, box, figure):
    box.start_node().install_package()
    before = box.snapshot()
    assert install(box, "--max-connections=77") == ("changed", True, True)
    assert install(box) == install(box, "--max-connections=77") == ("unchanged", False, False)
    assert install(box, "--rebalance=10m") == ("changed", False, False)
    assert install(box, "--fence") == ("changed", False, False)
    assert install(box, "--fence=false") == ("changed", False, True)
    assert box.attempt("test", "-e", "/etc/systemd/system/kube-lifeline.service.d").returncode != 0
    box.run("systemctl", "disable", "--now", *UNITS)
    assert install(box) == ("changed", False, True)

    installed, original = box.run("cat", KUBECONFIG), cluster.pki.kubeconfig(IDENTITY)
    box.write(KUBECONFIG, original)
    box.run("systemctl", "restart", "kubelet")
    start = time.monotonic()
    box.wait_until_status_says("the kubelet is not protected", "run `kube-lifeline install`")
    figure("a rewritten kubeconfig: status says so", time.monotonic() - start, 15)
    assert "kube_lifeline_kubelet_protected 0" in metrics(box) and box.lifeline("doctor")[0] == 3
    assert install(box) == ("changed", True, False)
    box.wait_until_status_says(seconds=5)

    # The file is right again, but the kubelet has read the other.
    box.write(KUBECONFIG, original)
    box.run("systemctl", "restart", "kubelet")
    box.wait_for_lease()
    box.write(KUBECONFIG, installed)
    box.wait_until_status_says("is connected straight to")
    assert install(box) == ("changed", True, False)

    assert install(box, "--listen=127.0.0.1:7443") == ("changed", True, True)
    assert read_status(box.host)["max_connections"] == 77 and 'rebalance: "10m"' in box.run("cat", CONFIG)
    wait_for("a protected kubelet", lambda: "kube_lifeline_kubelet_protected 1" in metrics(box))
    box.run("kube-lifeline", "uninstall", "--yes")
    assert box.snapshot() == before


def install_finishes_what_a_killed_one_began(cluster, box):
    """With no package, so that install brings the units and the program itself."""
    box.start_node()
    before, original = box.snapshot(), box.run("cat", KUBECONFIG)

    def kill_install_at(call, *flags):
        result = box.install_killed_at(call, *flags)
        assert result.returncode == -signal.SIGKILL, (call, result)

    for call in ("daemon-reload", "start kube-lifeline.service", "restart kubelet.service"):
        kill_install_at(call, "--fence=false")
    # Every file is right now, but nobody has seen the kubelet come up behind the proxy.
    box.run("systemctl", "stop", "kubelet")
    assert install(box) == ("changed", True, True)
    box.wait_for_lease()

    # The drop-in is written, but the proxy still runs without it. The kubelet has no need of a restart.
    kill_install_at("daemon-reload", "--fence")
    assert install(box, "--fence") == ("changed", False, True)
    wait_for("the fence", lambda: (read_status(box.host)["coverage"] or {}).get("fenced"))

    # A run that had nothing to do leaves nothing to finish.
    kill_install_at("reload kube-lifeline.service")
    assert install(box) == ("unchanged", False, False)

    box.run("sh", "-c", f"echo '# edited since' >>{KUBECONFIG}")
    box.run("kube-lifeline", "uninstall", "--yes")
    assert box.run("cat", KUBECONFIG) == original + "# edited since\n"
    box.write(KUBECONFIG, original)
    assert box.snapshot() == before


def a_pod_that_goes_past_the_proxy_is_named_until_the_fence_is_on(cluster, box, figure):
    box.start_node().install("--fence=false")
    pod = Pod(box.host)
    box.start_kube_proxy("127.0.0.1:6443", API_NAME)
    wait_for_service(cluster, box.host, pod)
    box.wait_until_status_says()
    in_pod = [*box.enter[:2], f"--net={pod.namespace}", *box.enter[2:]]
    request = "GET /api/v1/namespaces/default/limitranges?watch=1&resourceVersion=0 HTTP/1.0"
    watch = f"exec openssl s_client -quiet -cert {cluster.pki.admin} {SERVICE[0]}:443 <<<$'{request}\\r\\n\\r'"
    client, start = Daemon(pod.folder / "client.log", *in_pod, "bash", "-c", watch), time.monotonic()
    box.wait_until_status_says("a dead master would hold openssl[", "install --fence")
    figure("a pod goes past the proxy: status says so", time.monotonic() - start, 15)
    assert 'kube_lifeline_client_unprotected{client="openssl"} 1' in metrics(box)
    assert "the pod of openssl[" in box.lifeline("doctor")[1]

    install(box, "--allow-bypass")
    wait_for("a mere note", lambda: (output := box.lifeline("status"))[0] == 0 and "note: a dead master" in output[1])
    assert "kube_lifeline_bypass_allowed 1" in metrics(box)
    install(box, "--fence", "--allow-bypass=false")
    wait_for("the fence", lambda: (read_status(box.host)["coverage"] or {}).get("fenced"))
    box.wait_until_status_says()
    client.stop()


def a_typo_in_the_config_fails_the_reload_and_no_start(cluster, box):
    box.start_node().install()
    good = box.run("cat", CONFIG) + "admin: 127.0.0.1:7450\n"
    # Only root may read it, so it reaches the proxy by way of the mirror.
    box.write(CONFIG, good, 0o600)
    box.run("systemctl", "reload", "kube-lifeline")
    kept = "/var/lib/kube-lifeline/config.last-good.yaml"
    wait_for("a copy of the config", lambda: box.run("cat", kept) == good)

    box.write(CONFIG, good + "upsteram: x\n", 0o644)
    assert box.attempt("systemctl", "reload", "kube-lifeline").returncode != 0
    wait_for("the message", lambda: "error: " + CONFIG in box.journal("kube-lifeline"))
    box.wait_until_status_says("running on the last config that worked", "unknown key `upsteram`")
    assert box.lifeline("check-config")[0] == box.lifeline("run")[0] == 2
    box.reboot()
    box.wait_until_status_says("running on the last config that worked", "unknown key `upsteram`")
    box.wait_for_lease()

    box.write(CONFIG, good.replace(API_NAME, "apj.cluster.example"), 0o644)
    box.run("systemctl", "restart", "kube-lifeline")
    box.wait_until_status_says("apj.cluster.example")
    # It is valid, so it is in force. It has found no master, so it is not the one to fall back on.
    assert box.run("cat", kept) == good

    box.write(CONFIG, good, 0o644)
    box.run("systemctl", "reload", "kube-lifeline")
    box.wait_until_status_says()


def an_unclear_manifest_stops_nothing_and_a_claim_strands_no_kubelet(cluster, box):
    box.start_node().install()
    box.write(MANIFEST, "spec: {containers: [{command: [kube-apiserver, --bind-adress=10.0.0.1]}]}")
    for verb in ("stop", "start"):
        box.run("systemctl", verb, *UNITS)
    time.sleep(6)
    assert serves(box) and "look for a typo" in box.lifeline("doctor")[1]

    # No apiserver ever comes up.
    proxy = box.main_pid("kube-lifeline")
    box.write(MANIFEST, "spec: {containers: [{command: [kube-apiserver]}]}")
    box.wait_until_status_says("has moved aside")
    assert ":6443" not in box.run("ss", "-Hltn") and box.main_pid("kube-lifeline") == proxy
    box.wait_for_lease()
    box.reboot()
    box.wait_for_lease(60)
    wait_for("a free port", lambda: ":6443" not in box.run("ss", "-Hltn"))

    box.run("rm", MANIFEST)
    wait_for("the port back", lambda: serves(box))


def a_forward_proxy_is_passed_by_or_is_the_reason_for_a_refusal(cluster, box):
    box.start_node().install_package()
    box.write("/etc/default/kubelet", "# ours\nHTTPS_PROXY='http://user:secret@127.0.0.1:3128'\n")
    box.write("/etc/systemd/system/kubelet.service.d/proxy.conf", "[Service]\nEnvironmentFile=/etc/default/kubelet\n")
    box.run("systemctl", "daemon-reload")

    def refuses(why, *flags):
        before = box.snapshot()
        code, output = box.lifeline("install", "--yes", *flags)
        assert code == 1 and why in output and "secret" not in output, output
        assert box.snapshot() == before

    with cluster.network.dropping(f"ip saddr {box.host.ip} tcp dport 6443"):
        refuses("the kubelet goes through HTTPS_PROXY")
    refuses(f"add {box.host.ip} to NO_PROXY", f"--listen={box.host.ip}:6443")
    good = box.run("cat", KUBECONFIG)
    box.write(KUBECONFIG, good.replace("    server:", "    proxy-url: http://user:secret@127.0.0.1:3128\n    server:"))
    refuses("has a proxy-url")
    box.run("rm", KUBECONFIG)
    refuses("add kubernetes to NO_PROXY", "--join=worker", f"--upstream={API_NAME}")

    box.write(KUBECONFIG, good)
    assert install(box)[0] == "changed"
    box.wait_for_lease()


def it_follows_the_kubelets_own_flag_and_installs_where_usr_is_read_only(cluster, box):
    box.join()
    box.run("cp", KUBECONFIG, "/opt/kubeconfig")
    box.start_runtime()
    box.start_kubelet("--kubeconfig", "/opt/kubeconfig")
    box.wait_ready()
    box.run("mount", "-o", "rbind,ro", "/usr", "/usr")
    before = box.snapshot()
    box.run(LIFELINE, "install", "--yes")
    assert "127.0.0.1:6443" in box.run("cat", "/opt/kubeconfig") and "127.0.0.1" not in box.run("cat", KUBECONFIG)
    wait_for("health", lambda: box.run("/opt/bin/kube-lifeline", "status"))
    assert box.run("/opt/bin/kube-lifeline", "install", "--yes").splitlines()[-1].startswith("unchanged")
    box.run("/opt/bin/kube-lifeline", "uninstall", "--yes")
    assert box.snapshot() == before and box.attempt("test", "-e", "/opt/bin/kube-lifeline").returncode != 0


def the_ansible_tasks_tell_changed_from_unchanged_from_failed(cluster, box):
    box.start_node().install_package()
    tasks = yaml.safe_load((REPOSITORY / "deploy/ansible-tasks.yaml").read_text())
    box.write("/root/play.yaml", json.dumps([{"hosts": "localhost", "gather_facts": False, "tasks": tasks}]))
    play = ["env", "LC_ALL=C.UTF-8", shutil.which("ansible-playbook"), "/root/play.yaml"]
    assert "changed=1" in box.run(*play) and "changed=0" in box.run(*play)
    box.write(CONFIG, "upsteram: x\n")
    assert "failed=1" in box.attempt(*play).stdout


def the_kops_hook_comes_after_the_unit_that_starts_it(cluster, box):
    """That unit stands in for kops, which starts the hook and waits for it, and then writes the kubeconfig."""
    box.start_node().install_package()
    (hook,) = yaml.safe_load((REPOSITORY / "deploy/kops-hook.yaml").read_text())["hooks"]
    box.write(f"/etc/systemd/system/{hook['name']}", hook["manifest"], 0o644)
    box.run("cp", KUBECONFIG, "/root/as-kops-writes-it")
    steps = f"systemctl restart {hook['name']}; sleep 5; cp /root/as-kops-writes-it {KUBECONFIG}"
    kops = f"[Service]\nType=oneshot\nExecStart=sh -ec '{steps}'\n"
    box.write("/etc/systemd/system/kops-configuration.service", kops, 0o644)
    box.run("systemctl", "daemon-reload")
    box.run("systemctl", "start", "kops-configuration")
    wait_for("the kubelet behind the proxy", lambda: read_status(box.host)["connections"])
    box.wait_until_status_says()


SIDE_BY_SIDE = [
    install_converges_and_status_sees_a_rewritten_kubeconfig,
    install_finishes_what_a_killed_one_began,
    a_pod_that_goes_past_the_proxy_is_named_until_the_fence_is_on,
    a_typo_in_the_config_fails_the_reload_and_no_start,
    an_unclear_manifest_stops_nothing_and_a_claim_strands_no_kubelet,
    a_forward_proxy_is_passed_by_or_is_the_reason_for_a_refusal,
    it_follows_the_kubelets_own_flag_and_installs_where_usr_is_read_only,
    the_ansible_tasks_tell_changed_from_unchanged_from_failed,
    the_kops_hook_comes_after_the_unit_that_starts_it,
]


def test_in_a_box(side_by_side, scenario):
    side_by_side[scenario].result()
