"""A cluster that the real kubeadm makes, on throw-away machines."""

import base64
import json
import os
import ssl
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .machine import BUSYBOX, KUBELET, Machine
from .network import Network
from .session import Session
from .shell import DIST, KUBE_BIN, REPOSITORY, attempt, run, wait_for

NAME = "kubeadm.cluster.example"
VERSION = "v1.34.3"
TOKEN, CERTIFICATE_KEY = "abcdef.0123456789abcdef", "0" * 64
REGISTRY, ETCD_TAG = "localhost/k8s", "3.4.23-0"
HOLLOW_IMAGE = f"{REGISTRY}/etcd:{ETCD_TAG}"
PROGRAMS = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"]
# A box is no whole machine, and has no registry to pull from.
WAIVED = "--ignore-preflight-errors=SystemVerification,NumCPU,Mem,Swap,ImagePull"
LOGS_LISTS = {"logging": {"vmodule": [{"filePattern": "reflector", "verbosity": 4}]}}

# As Kubernetes's own packages have it.
KUBELET_COMMAND = (
    f"{KUBE_BIN}/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf "
    "--kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS\n"
    "EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env"
)
RUNTIME = """[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/base.json"
"""


def hollow_image(archive: Path) -> Path:
    """It has only links into /usr, which each container gets from its machine. Real images would take minutes."""
    with tempfile.TemporaryDirectory() as layer:
        for name in ("bin", "sbin", "lib", "lib64"):
            os.symlink(f"usr/{name}", Path(layer, name))
        arch = run("dpkg", "--print-architecture").strip()
        command = [str(REPOSITORY / "packaging/oci-archive"), layer, arch, HOLLOW_IMAGE, "[]"]
        archive.write_bytes(subprocess.check_output(command))
    return archive


def configuration(folder: Path, certificates_last: str) -> str:
    kubeadm = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    init = {
        "kind": "InitConfiguration",
        "bootstrapTokens": [{"token": TOKEN}],
        "certificateKey": CERTIFICATE_KEY,
        "patches": {"directory": str(folder / "patches")},
    }
    cluster = {
        "kind": "ClusterConfiguration",
        "kubernetesVersion": VERSION,
        "controlPlaneEndpoint": f"{NAME}:6443",
        "imageRepository": REGISTRY,
        "encryptionAlgorithm": "ECDSA-P256",
        "etcd": {"local": {"imageTag": ETCD_TAG}},
        "dns": {"disabled": True},
        "controllerManager": {"extraArgs": [{"name": "cluster-signing-duration", "value": certificates_last}]},
    }
    # kubeadm drops an empty list. A Lease is renewed four times in its duration.
    kubelet = KUBELET | {"enforceNodeAllocatable": ["none"], "nodeLeaseDurationSeconds": 8} | LOGS_LISTS
    del kubelet["authentication"]
    kube_proxy = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables",
        "oomScoreAdj": 0,
        **LOGS_LISTS,
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }
    return "\n---\n".join(map(json.dumps, [kubeadm | init, kubeadm | cluster, kubelet, kube_proxy]))


class Kubeadm:
    """Each machine lasts until `stack` closes."""

    def __init__(self, network: Network, stack: ExitStack, certificates_last: str = "2m") -> None:
        """By default each kubelet really rotates its certificate, about once a minute."""
        self.network, self.stack, self.desk = network, stack, network.host("desk")
        # One network may see several clusters, one after the other.
        self.folder = network.folder / f"kubeadm-{self.desk.name}"
        self.patches = self.folder / "patches"
        self.patches.mkdir(parents=True)
        # Debian's etcd is older than the routes that kubeadm probes.
        probes = [f"/spec/containers/0/{kind}Probe" for kind in ("liveness", "readiness", "startup")]
        (self.patches / "etcd+json.json").write_text(json.dumps([{"op": "remove", "path": each} for each in probes]))
        (self.folder / "init.yaml").write_text(configuration(self.folder, certificates_last))
        self.image = hollow_image(self.folder / "hollow.tar")
        self.masters: list[Machine] = []
        self.admin_conf = self.folder / "admin.conf"

    def machine(self, role: str) -> Machine:
        """With the packages of Kubernetes and of kube-lifeline, and in no cluster."""
        box = self.stack.enter_context(Machine(self.network.host(role), self.folder, self.api))
        box.host.sysctl("net/ipv4/ip_forward", 1)
        programs = [KUBE_BIN / name for name in [*PROGRAMS, "kubeadm", "kubelet", "kubectl"]]
        box.run("ln", "-s", *programs, "/usr/local/bin")
        box.run("mkdir", "-p", "/usr/lib/modules")
        base = json.loads(box.run("ctr", "oci", "spec"))
        lent = [
            {"destination": str(path), "source": str(path), "type": "bind", "options": ["rbind", "ro"]}
            for path in ("/usr", KUBE_BIN.parent)
        ]
        base["mounts"] += lent
        base["process"]["rlimits"] = []
        box.write("/etc/containerd/base.json", json.dumps(base))
        box.start_runtime(self.image, more_config=RUNTIME)
        tag = ["ctr", "-n", "k8s.io", "images", "tag"]
        box.run(*tag, HOLLOW_IMAGE, *(f"{REGISTRY}/{name}:{VERSION}" for name in PROGRAMS))
        box.run(*tag, BUSYBOX, f"{REGISTRY}/pause:3.10.1")
        box.service("kubelet", KUBELET_COMMAND)
        box.install_package()
        return box

    def kubeadm(self, box: Machine, *words: object) -> str:
        output = run(*box.enter, "kubeadm", *words, timeout=300)
        with (box.host.folder / "kubeadm.log").open("a") as log:
            log.write(output)
        return output

    def init(self, box: Machine) -> None:
        self.publish(box)
        flags = [f"--config={self.folder}/init.yaml", "--upload-certs", WAIVED]
        self.kubeadm(box, "init", *flags)
        admin = json.loads(
            box.run("kubectl", "--kubeconfig=/etc/kubernetes/admin.conf", *"config view --raw -o json".split())
        )
        self.admin_conf.write_text(json.dumps(admin))
        identity = b"".join(base64.b64decode(part) for part in admin["users"][0]["user"].values())
        (self.folder / "admin.pem").write_bytes(identity)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.tls.load_verify_locations(cadata=box.run("cat", "/etc/kubernetes/pki/ca.crt"))
        self.tls.load_cert_chain(self.folder / "admin.pem")

    def publish(self, master: Machine) -> None:
        self.masters.append(master)
        self.network.publish(NAME, [each.host.ip for each in self.masters])

    def join(self, box: Machine, *flags: str) -> None:
        discovery = [f"{NAME}:6443", f"--token={TOKEN}", "--discovery-token-unsafe-skip-ca-verification"]
        self.kubeadm(box, "join", *discovery, WAIVED, *flags)
        box.wait_ready()

    def join_as_master(self, box: Machine, *flags: str) -> None:
        self.join(box, "--control-plane", f"--certificate-key={CERTIFICATE_KEY}", f"--patches={self.patches}", *flags)
        self.publish(box)

    def at_desk(self, *command: object) -> subprocess.CompletedProcess[str]:
        """As the operator, on a host outside the cluster that has kubectl and the plugin."""
        environment = [f"PATH={KUBE_BIN}:{DIST}:{os.environ['PATH']}", f"KUBECONFIG={self.admin_conf}"]
        return attempt(*self.desk.enter, "env", f"HOME={self.desk.folder}", *environment, *command, timeout=700)

    def kubectl(self, *words: object) -> str:
        result = self.at_desk("kubectl", *words)
        if result.returncode != 0:
            raise RuntimeError(f"kubectl {words} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
        return result.stdout

    def start_control_plane(self) -> None:
        """Three masters, each with the proxy installed."""
        self.init(self.machine("control"))
        for _ in range(2):
            self.join_as_master(self.machine("control"))
        for master in self.masters:
            master.install()

    def reset(self, box: Machine) -> None:
        self.kubeadm(box, "reset", "--force")
        self.api(f"/api/v1/nodes/{box.name}", "DELETE")

    def api(self, path: str, method: str = "GET") -> Any:
        """A request straight to the first master that answers."""

        def ask() -> Any:
            for master in self.masters:
                try:
                    with Session(None, (master.host.ip, 6443), self.tls, timeout=2) as session:
                        return session.request(path, method)
                except OSError:
                    continue

        status, reply = wait_for("an apiserver", ask)
        if status >= 300:
            raise RuntimeError(f"{method} {path}: {status} {reply!r}")
        return json.loads(reply)
