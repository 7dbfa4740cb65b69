"""kube-lifeline on a host of its own, and what a test asks of it."""

import json
import signal
from pathlib import Path
from typing import Any, Self

from .cluster import Cluster, Master
from .network import Host
from .session import Session
from .shell import LIFELINE, Daemon, attempt, wait_for


def read_admin(host: Host, path: str, port: int = 7446) -> bytes:
    with Session(host, ("127.0.0.1", port), None) as session:
        return session.request(path)[1]


def read_status(host: Host, port: int = 7446) -> Any:
    return json.loads(read_admin(host, "/status", port))


def home_of(cluster: Cluster, host: Host) -> Master:
    return cluster.master(next(it["address"] for it in read_status(host)["backends"] if it["home"]).split(":")[0])


def hosts_in_use(cluster: Cluster, host: Host) -> list[Host]:
    """The masters that have the node's connections. A client that came while the home was slow is on another."""
    in_use = [backend for backend in read_status(host)["backends"] if backend["connections"]]
    return [cluster.master(backend["address"].split(":")[0]).host for backend in in_use]


class Proxy:
    """With a node's identity, and no flag but the kubeconfig's path unless a test adds some."""

    daemon: Daemon
    program: object = LIFELINE

    def __init__(self, cluster: Cluster, *flags: object, host: Host | None = None) -> None:
        self.cluster, self.host = cluster, host or cluster.network.host("node")
        self.identity = self.host.folder / "kubelet-client-current.pem"
        self.kubeconfig = self.host.folder / "kubelet.conf"
        self.flags = ["--kubeconfig", self.kubeconfig, *flags]
        self.rotate_to(cluster.pki.node_identity(self.host.name))
        self.kubeconfig.write_text(cluster.pki.kubeconfig(self.identity))

    def rotate_to(self, identity: Path) -> None:
        """As the kubelet does it: the link is removed, and then a new one is renamed in."""
        self.identity.unlink(missing_ok=True)
        (draft := self.identity.with_suffix(".tmp")).symlink_to(identity)
        draft.rename(self.identity)

    def launch(self, *prefix: object) -> Daemon:
        return self.host.start("kube-lifeline", *prefix, self.program, "run", *self.flags)

    def start(self, usable: int = 3, *prefix: object) -> Self:
        """`prefix` is a command that runs it."""
        self.daemon = self.launch(*prefix)
        self.wait_usable(usable)
        return self

    def wait_usable(self, count: int = 3) -> None:
        def usable() -> bool:
            return sum(it["usable"] and not it["recovering"] for it in self.status()["backends"]) >= count

        wait_for(f"{count} steady backends", usable, 100, every=0.05)

    def status(self) -> Any:
        return read_status(self.host)

    def verdicts(self) -> dict[str, str]:
        return {it["address"].rsplit(":", 1)[0]: it["verdict"] for it in self.status()["backends"]}

    def metric(self, series: str) -> float:
        """`series` has its labels, and no prefix. One that is absent is 0."""
        samples = (line.rpartition(" ") for line in read_admin(self.host, "/metrics").decode().splitlines())
        return sum(float(value) for name, _, value in samples if name == f"kube_lifeline_{series}")

    def home(self) -> Master:
        return home_of(self.cluster, self.host)

    def home_address(self) -> str | None:
        return next((it["address"].split(":")[0] for it in self.status()["backends"] if it["home"]), None)

    def ports_to(self, ip: str) -> set[str]:
        """Those of its host's open connections to that address."""
        listing = self.host.run("ss", "-Htn", "state", "established", "dst", ip)
        return {line.split()[2].rpartition(":")[2] for line in listing.splitlines()}

    def cuts(self) -> list[str]:
        return [
            line for line in self.daemon.log.read_text().splitlines() if " cut backend=" in line or " fenced " in line
        ]

    def command(self, *words: object) -> tuple[int, str]:
        result = attempt(*self.host.enter, LIFELINE, *words)
        return result.returncode, result.stdout + result.stderr

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        if hasattr(self, "daemon"):
            self.daemon.stop(signal.SIGTERM)
            if failed:
                print(self.daemon.log.read_text()[-6000:])
