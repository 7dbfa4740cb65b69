"""A throw-away machine with real systemd, in which it is safe to run a kubelet."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from .cgroups import joining, scratch_cgroup
from .network import Host
from .shell import DIST, KUBE_BIN, LIFELINE, OLD_KUBE_BIN, REPOSITORY, Daemon, attempt, run, wait_for

BUSYBOX = "localhost/busybox:test"
UNITS = ["kube-lifeline.socket", "kube-lifeline.service"]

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
# Takes the place of systemctl, and kills its caller at one call. A kill by the clock lands elsewhere on each machine.
KILLING_SYSTEMCTL = """#!/bin/sh
[ "$*" != "$FATAL_CALL" ] || exec kill -KILL $PPID
exec /usr/bin/systemctl "$@"
"""


def busybox_image(archive: Path) -> Path:
    with tempfile.TemporaryDirectory() as layer:
        shutil.copy("/bin/busybox", layer)
        arch, sleep = run("dpkg", "--print-architecture").strip(), '["/busybox","sleep","86400"]'
        archive.write_bytes(
            subprocess.check_output([REPOSITORY / "packaging/oci-archive", layer, arch, BUSYBOX, sleep])
        )
    return archive


class Machine:
    def __init__(self, host: Host, shared: Path, api: Callable[[str], Any]) -> None:
        """It can read the folder `shared`. `api` gets a path from its cluster."""
        self.host, self.name, self.shared, self.api = host, host.name, shared, api
        self.disk = host.folder / "box"
        run("mount", "--mkdir", "-t", "tmpfs", "tmpfs", self.disk)
        self.power_on()

    def power_on(self) -> None:
        self._powered = ExitStack()
        self.cgroup = self._powered.enter_context(scratch_cgroup())
        apart = ["nsenter", f"--net={self.host.namespace}", "unshare", *"-mpCui --fork --kill-child".split()]
        shared = [DIST, KUBE_BIN, OLD_KUBE_BIN, self.shared]
        boot = [sys.executable, "-I", Path(__file__).with_name("boot.py"), self.host.folder, *shared]
        self.daemon = Daemon(self.host.folder / "boot.log", *joining(self.cgroup), *apart, *boot)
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

    def shut_down(self) -> None:
        """As systemd does: the services stop, and every container gets SIGTERM and 90 s. A box has no units for that."""
        self.run("systemctl", "stop", "kubelet", "containerd")
        shims = self.run("pgrep", "-d,", "containerd-shim").strip()
        self.attempt("kill", "-TERM", *self.run("pgrep", "--parent", shims).split())
        with suppress(TimeoutError):
            wait_for("its apiserver's exit", lambda: not self.attempt("pgrep", "kube-apiserver").stdout, 90, every=0.5)
        self.power_off()

    def power_off(self) -> None:
        if not self.daemon.is_running():
            return
        with (self.host.folder / "journal.log").open("a") as log:
            log.write(self.attempt("journalctl", "--no-pager", "--output=short-precise").stdout)
        self._powered.close()
        self.daemon.stop()

    def reboot(self) -> None:
        """As after a power cut. Only the files stay."""
        self.power_off()
        self.host.run("nft", "flush", "ruleset")
        self.power_on()

    def run(self, *command: object, stdin: str = "") -> str:
        return run(*self.enter, *command, stdin=stdin)

    def attempt(self, *command: object) -> subprocess.CompletedProcess[str]:
        return attempt(*self.enter, *command)

    def write(self, path: str | Path, text: str, mode: int = 0o600) -> None:
        self.run("install", "-D", f"--mode={mode:o}", "/proc/self/fd/0", path, stdin=text)

    def is_active(self, unit: str) -> bool:
        return self.attempt("systemctl", "is-active", unit).returncode == 0

    def main_pid(self, unit: str) -> int:
        return int(self.run("systemctl", "show", "--value", "--property=MainPID", unit))

    def snapshot(self) -> tuple[str, list[bool]]:
        """All that install may touch."""
        places = (
            "/etc/kubernetes /etc/kube-lifeline /etc/systemd/system /var/lib/kube-lifeline* "
            "/var/lib/private/*lifeline /usr/local/bin/kube-lifeline"
        )
        listing = f"find {places} ! -type d -printf '%m %u %p %l\\n' -type f -exec sha256sum {{}} + 2>/dev/null | sort"
        return self.run("sh", "-c", listing), [self.is_active(unit) for unit in UNITS]

    def journal(self, unit: str) -> str:
        return self.run("journalctl", "--no-pager", "--output=short-precise", "--unit", unit)

    def service(self, name: str, command: str, service_type: str = "simple") -> None:
        unit = f"[Service]\nType={service_type}\nExecStart={command}\n"
        unit += "Restart=always\nRestartSec=1\nDelegate=yes\nKillMode=process\n"
        unit += "[Install]\nWantedBy=multi-user.target\n"
        self.write(f"/etc/systemd/system/{name}.service", unit, 0o644)
        self.run("systemctl", "daemon-reload")
        self.run("systemctl", "enable", "--now", name)

    def start_runtime(self, *images: Path, more_config: str = "") -> None:
        self.write("/etc/containerd/config.toml", CONTAINERD + more_config)
        self.write(
            "/etc/cni/net.d/lo.conflist",
            json.dumps({"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]}),
        )
        # The start must wait until it is ready: `ctr` gives up on a socket that is bound but not yet listening.
        self.service("containerd", "/usr/bin/containerd", service_type="notify")
        for image in (busybox_image(self.shared / f"{self.name}.tar"), *images):
            self.run("ctr", "--connect-timeout=20s", "-n", "k8s.io", "images", "import", image)

    def install_package(self) -> None:
        self.run("dpkg", "--install", *DIST.glob("*.deb"))

    def install(self, *flags: str) -> None:
        self.install_package()
        self.run("kube-lifeline", "install", "--yes", *flags)

    def install_killed_at(self, call: str, *flags: str) -> subprocess.CompletedProcess[str]:
        """`call` is the arguments of a systemctl."""
        self.write("/opt/killing/systemctl", KILLING_SYSTEMCTL, 0o755)
        environment = ["PATH=/opt/killing:/usr/sbin:/usr/bin", f"FATAL_CALL={call}"]
        return self.attempt("env", *environment, LIFELINE, "install", "--yes", *flags)

    def lifeline(self, *words: object) -> tuple[int, str]:
        """The exit code, and what it says with its lines joined."""
        result = self.attempt("kube-lifeline", *words)
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    def wait_until_status_says(self, *words: str, seconds: float = 15) -> None:
        """With no words, until it is healthy."""

        def says() -> bool:
            code, output = self.lifeline("status")
            if (code != 0) == bool(words) and all(word in output for word in words):
                return True
            raise RuntimeError(output)

        wait_for(f"status with {words}", says, seconds, every=0.3)

    def secrets_within_reach(self, pid: int, *folders: str) -> set[str]:
        """Each private key that root could read in these folders, from inside that process's mount namespace."""
        places = [f"/proc/{pid}/root{folder}" for folder in folders]
        skipped = ["--exclude-dir=proc", "--exclude-dir=sys", "--exclude-dir=dev", "--exclude-dir=usr"]
        found = self.attempt(
            "grep", "-rlIsE", "-D", "skip", *skipped, "^-+BEGIN .*PRIVATE KEY|client-key-data", *places
        )
        return {path.removeprefix(f"/proc/{pid}/root") for path in found.stdout.splitlines()}

    def is_ready(self) -> bool:
        conditions = self.api(f"/api/v1/nodes/{self.name}")["status"].get("conditions", [])
        return any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)

    def wait_ready(self) -> None:
        wait_for(f"Ready {self.name}", self.is_ready, 90, every=0.3)

    def wait_for_lease(self, seconds: float = 30) -> None:
        """Until the kubelet has renewed its Lease once more."""
        path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{self.name}"
        before = wait_for("Lease", lambda: self.api(path))["spec"]["renewTime"]
        wait_for("renewed Lease", lambda: self.api(path)["spec"]["renewTime"] != before, seconds, every=0.3)

    def wait_for_event(self) -> Any:
        """The first that kube-lifeline has written, found as `kubectl describe node` does."""
        selector = f"involvedObject.kind=Node,involvedObject.uid={self.name},source=kube-lifeline"
        path = f"/api/v1/events?fieldSelector={selector}"
        return wait_for("an Event", lambda: self.api(path)["items"], 240, every=1)[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.power_off()
        run("umount", "--lazy", self.disk)
