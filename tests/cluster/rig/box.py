"""A throw-away machine with real systemd, in which it is safe to run a kubelet."""

import json
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Self

from .cluster import Cluster
from .network import Host
from .shell import DIST, KUBE_BIN, OLD_KUBE_BIN, REPOSITORY, Daemon, attempt, run, wait_for

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
IDENTITY = Path("/var/lib/kubelet/pki/kubelet-client-current.pem")
BUSYBOX = "localhost/busybox:test"

CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX}"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
"""
# The box has no cpu or memory controller.
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "staticPodPath": "/etc/kubernetes/manifests",
    "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ca.crt"}},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "featureGates": {"KubeletInUserNamespace": True},
}


def busybox_image(archive: Path) -> Path:
    with tempfile.TemporaryDirectory() as layer:
        shutil.copy("/bin/busybox", layer)
        arch, sleep = run("dpkg", "--print-architecture").strip(), '["/busybox","sleep","86400"]'
        archive.write_bytes(
            subprocess.check_output([REPOSITORY / "packaging/oci-archive", layer, arch, BUSYBOX, sleep])
        )
    return archive


class Box:
    def __init__(self, cluster: Cluster, host: Host | None = None) -> None:
        self.cluster, self.host = cluster, host or cluster.network.host("node")
        self.name = self.host.name
        mounts = run("findmnt", "--noheadings", "--types", "cgroup2", "--output", "TARGET")
        self.cgroup = Path(mounts.splitlines()[0], f"kube-lifeline-test-{uuid.uuid4().hex}")
        self.cgroup.mkdir()
        join = ["sh", "-ec", 'echo 0 >"$0/cgroup.procs"; exec "$@"', self.cgroup]
        apart = ["nsenter", f"--net={self.host.namespace}", "unshare", *"-mpCui --fork --kill-child".split()]
        shared = [DIST, KUBE_BIN, OLD_KUBE_BIN, cluster.pki.folder]
        boot = [sys.executable, "-I", Path(__file__).with_name("boot.py"), self.host.folder, *shared]
        self.daemon = Daemon(self.host.folder / "boot.log", *join, *apart, *boot)
        self.init = wait_for("box", lambda: self.daemon.pids()[1:])[0]
        self.enter = [
            "nsenter",
            "--all",
            "--root",
            "--wd",
            "--target",
            self.init,
            "env",
            "-i",
            "PATH=/usr/local/bin:/usr/sbin:/usr/bin",
        ]
        wait_for("systemd", lambda: Path(f"/proc/{self.init}/comm").read_text() == "systemd\n")
        wait_for("journal", lambda: self.is_active("systemd-journald"))

    def run(self, *command: object, stdin: str = "") -> str:
        return run(*self.enter, *command, stdin=stdin)

    def attempt(self, *command: object) -> subprocess.CompletedProcess[str]:
        return attempt(*self.enter, *command)

    def write(self, path: str | Path, text: str, mode: int = 0o600) -> None:
        self.run("install", "-D", f"--mode={mode:o}", "/proc/self/fd/0", path, stdin=text)

    def is_active(self, unit: str) -> bool:
        return self.attempt("systemctl", "is-active", unit).returncode == 0

    def journal(self, unit: str) -> str:
        return self.run("journalctl", "--no-pager", "--output=short-precise", "--unit", unit)

    def service(self, name: str, command: str) -> None:
        unit = f"[Service]\nExecStart={command}\nRestart=always\nRestartSec=1\nDelegate=yes\nKillMode=process\n"
        self.write(f"/etc/systemd/system/{name}.service", unit, 0o644)
        self.run("systemctl", "daemon-reload")
        self.run("systemctl", "start", name)

    def give_identity(self, days: int = 365) -> None:
        """A root-only certificate behind a link, as the kubelet leaves it after each rotation."""
        dated = IDENTITY.with_name(f"kubelet-client-{uuid.uuid4().hex}.pem")
        self.write(dated, self.cluster.pki.node_identity(self.name, days).read_text())
        self.run("ln", "-sfn", dated, IDENTITY)
        self.run("chmod", "700", IDENTITY.parent)

    def join(self, server: str = "", name: str = "") -> None:
        self.give_identity()
        pki = self.cluster.pki
        self.write(KUBECONFIG, pki.kubeconfig(IDENTITY, server, name) if server else pki.kubeconfig(IDENTITY))

    def start_runtime(self, *images: Path) -> None:
        self.write("/etc/containerd/config.toml", CONTAINERD)
        self.write(
            "/etc/cni/net.d/lo.conflist",
            json.dumps({"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]}),
        )
        self.service("containerd", "/usr/bin/containerd")
        for image in (busybox_image(self.cluster.pki.folder / f"{self.name}.tar"), *images):
            self.run("ctr", "--connect-timeout=20s", "-n", "k8s.io", "images", "import", image)

    def start_kubelet(self, *flags: str, **settings: object) -> None:
        self.write("/etc/kubernetes/ca.crt", self.cluster.pki.ca.read_text())
        self.write("/var/lib/kubelet/config.yaml", json.dumps(KUBELET | settings))
        self.run("mkdir", "-p", KUBELET["staticPodPath"])
        words = [
            "--config=/var/lib/kubelet/config.yaml",
            f"--kubeconfig={KUBECONFIG}",
            f"--node-ip={self.host.ip}",
            "--vmodule=reflector=4",
            *flags,
        ]
        self.service("kubelet", f"{KUBE_BIN}/kubelet {' '.join(words)}")

    def start_kube_proxy(self, server: str, name: str = "", old: bool = False) -> None:
        pki = self.cluster.pki
        self.write(
            "/etc/kubernetes/kube-proxy.conf", pki.kubeconfig(pki.identity("/CN=system:kube-proxy"), server, name)
        )
        run(*self.host.enter, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet")
        program = (
            f"{OLD_KUBE_BIN}/kube-proxy --proxy-mode=iptables"
            if old
            else f"{KUBE_BIN}/kube-proxy --proxy-mode=nftables"
        )
        hands_off = (
            "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
        )
        self.service(
            "kube-proxy",
            f"{program} {hands_off} --oom-score-adj=0 --vmodule=reflector=4 --kubeconfig=/etc/kubernetes/kube-proxy.conf",
        )

    def has_rule_for(self, ip: str) -> bool:
        listings = (
            attempt("nsenter", f"--net={self.host.namespace}", *words.split())
            for words in ("nft list ruleset", "iptables-save")
        )
        return any(ip in listing.stdout for listing in listings)

    def install_package(self) -> None:
        self.run("dpkg", "--install", *DIST.glob("*.deb"))

    def install(self, *flags: str) -> None:
        self.install_package()
        self.run("kube-lifeline", "install", "--yes", *flags)

    def start_node(self) -> Self:
        self.join()
        self.start_runtime()
        self.start_kubelet()
        self.wait_ready()
        return self

    def is_ready(self) -> bool:
        conditions = self.cluster.api(f"/api/v1/nodes/{self.name}")["status"].get("conditions", [])
        return any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)

    def wait_ready(self) -> None:
        wait_for(f"Ready {self.name}", self.is_ready, 90, every=0.3)

    def wait_for_lease(self, seconds: float = 30) -> None:
        """Until the kubelet has renewed its Lease once more."""
        path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{self.name}"
        before = wait_for("Lease", lambda: self.cluster.api(path))["spec"]["renewTime"]
        wait_for("renewed Lease", lambda: self.cluster.api(path)["spec"]["renewTime"] != before, seconds, every=0.3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        (self.host.folder / "journal.log").write_text(
            self.attempt("journalctl", "--no-pager", "--output=short-precise").stdout
        )
        (self.cgroup / "cgroup.kill").write_text("1")
        self.daemon.stop()
        wait_for("empty box", lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text())
        for folder in [*sorted((it for it in self.cgroup.rglob("*") if it.is_dir()), reverse=True), self.cgroup]:
            folder.rmdir()
