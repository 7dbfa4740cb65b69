"""Masters, each with an apiserver and a member of etcd."""

import json
import shutil
import signal
import ssl
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .network import Host, Namespace, Network
from .pki import API_NAME, Pki
from .session import Session
from .shell import KUBE_BIN, Daemon, run, wait_for


@contextmanager
def stopped(*daemons: Daemon) -> Iterator[None]:
    for daemon in daemons:
        daemon.send(signal.SIGSTOP)
    try:
        yield
    finally:
        for daemon in daemons:
            daemon.send(signal.SIGCONT)


class Master:
    etcd: Daemon
    apiserver: Daemon

    def __init__(self, cluster: "Cluster", host: Host, pki: Pki) -> None:
        self.cluster, self.host, self.ip, self.pki = cluster, host, host.ip, pki
        self.member = f"{host.name}=http://{host.ip}:2380"
        self.issue_certificate(pki)
        # A copy, so that a fault can change it for this master alone.
        self.client_ca = shutil.copy(pki.ca, host.folder / "client-ca.crt")

    def issue_certificate(self, pki: Pki) -> None:
        self.cluster.certificates[pki.serving(self.host.folder, self.host.name, self.ip)] = self.ip

    def start_etcd(self, members: list["Master"], state: str) -> None:
        flags = {
            "name": self.host.name,
            "data-dir": self.host.folder / "etcd",
            "listen-client-urls": "http://0.0.0.0:2379",
            "advertise-client-urls": f"http://{self.ip}:2379",
            "listen-peer-urls": f"http://{self.ip}:2380",
            "initial-advertise-peer-urls": f"http://{self.ip}:2380",
            "initial-cluster": ",".join(master.member for master in members),
            "initial-cluster-state": state,
            # As kubeadm sets it. Without it, bookmarks of quiet resources stand still.
            "experimental-watch-progress-notify-interval": "5s",
        }
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        self.etcd = self.host.start(
            "etcd", "etcd", "--unsafe-no-fsync", "--pre-vote", "--strict-reconfig-check=false", *words
        )

    def start_apiserver(self, **overrides: object) -> None:
        own, shared = self.host.folder, self.pki.folder
        flags: dict[str, object] = {
            "advertise-address": self.ip,
            "etcd-servers": "http://127.0.0.1:2379",
            "anonymous-auth": "false",
            "authorization-mode": "Node,RBAC",
            "enable-bootstrap-token-auth": "true",
            "service-cluster-ip-range": "10.96.0.0/12",
            "client-ca-file": self.client_ca,
            "tls-cert-file": own / "apiserver.crt",
            "tls-private-key-file": own / "apiserver.key",
            "kubelet-client-certificate": self.pki.admin,
            "kubelet-client-key": self.pki.admin,
            "kubelet-preferred-address-types": "InternalIP",
            "service-account-key-file": shared / "sa.pub",
            "service-account-signing-key-file": shared / "sa.key",
            "service-account-issuer": "https://kubernetes.default.svc",
        }
        flags |= {flag.replace("_", "-"): value for flag, value in overrides.items()}
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        self.apiserver = self.host.start("apiserver", KUBE_BIN / "kube-apiserver", *words)

    def start_as_guest(self, **overrides: object) -> None:
        """An apiserver that borrows the cluster's etcd, and stays out of its Endpoints."""
        etcd = f"http://{self.cluster.masters[0].ip}:2379"
        self.start_apiserver(etcd_servers=etcd, endpoint_reconciler_type="none", **overrides)
        self.wait_ready()

    def wait_ready(self) -> None:
        def ready() -> bool:
            with Session(None, (self.ip, 6443), self.cluster.context(self.pki)) as session:
                return session.request("/readyz")[0] == 200

        wait_for(f"ready apiserver on {self.host.name}", ready, 120, every=0.3)

    def etcdctl(self, *words: object) -> Any:
        return json.loads(
            run("env", "ETCDCTL_API=3", "etcdctl", f"--endpoints={self.ip}:2379", "-w", "json", *words) or "null"
        )

    def etcd_ids(self) -> tuple[int, int]:
        """Its member's, and the leader's."""
        status = self.etcdctl("endpoint", "status")[0]["Status"]
        return status["header"]["member_id"], status.get("leader", 0)

    def without_etcd(self) -> AbstractContextManager[None]:
        return self.cluster.network.dropping("iifname lo tcp dport 2379", inside=self.host)

    def stop(self) -> None:
        self.apiserver.stop()
        self.etcd.stop()


class Cluster:
    def __init__(self, network: Network, **apiserver_flags: object) -> None:
        self.network, self.folder = network, network.folder
        self.pki = Pki(self.folder / "pki")
        self.certificates: dict[bytes, str] = {}
        self.masters = [Master(self, self.network.host("master"), self.pki) for _ in range(3)]
        for master in self.masters:
            master.start_etcd(self.masters, "new")
        for master in self.masters:
            master.start_apiserver(**apiserver_flags)
        self.publish()
        self.wait_ready()
        # An apiserver is slow for a few seconds after it first says that it is ready.
        time.sleep(3)

    def publish(self) -> None:
        self.network.publish(API_NAME, [master.ip for master in self.masters])

    def wait_ready(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Master.wait_ready, self.masters))

    def master(self, ip: str | None) -> Master:
        return next(master for master in self.masters if master.ip == ip)

    def context(self, pki: Pki | None = None, signed_in: bool = True) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations((pki or self.pki).ca)
        if signed_in:
            context.load_cert_chain((pki or self.pki).admin)
        return context

    def api(
        self, path: str, method: str = "GET", body: object = None, timeout: float = 10, at: Master | None = None
    ) -> Any:
        """A request straight to a master, by default the oldest."""
        with Session(None, ((at or self.masters[0]).ip, 6443), self.context(), timeout) as session:
            status, reply = session.request(path, method, body)
        if status >= 300:
            raise RuntimeError(f"{method} {path}: {status} {reply!r}")
        return json.loads(reply)

    def etcd_leader(self) -> Master:
        return wait_for("etcd leader", lambda: next((it for it in self.masters if len(set(it.etcd_ids())) == 1), None))

    def lead_etcd_from(self, master: Master) -> None:
        if (leader := self.etcd_leader()) is not master:
            leader.etcdctl("move-leader", f"{master.etcd_ids()[0]:x}")

    def lead_etcd_elsewhere(self, master: Master) -> None:
        if self.etcd_leader() is master:
            self.lead_etcd_from(next(other for other in self.masters if other is not master))

    def start_controller_manager(self, host: Namespace, server: str, *flags: str) -> Daemon:
        kubeconfig, pki = host.folder / "controller-manager.conf", self.pki
        kubeconfig.write_text(pki.kubeconfig(pki.admin, server, API_NAME))
        signer = [f"--cluster-signing-cert-file={pki.ca}", f"--cluster-signing-key-file={pki.folder}/ca.key"]
        program = [KUBE_BIN / "kube-controller-manager", f"--kubeconfig={kubeconfig}", "--secure-port=0"]
        return host.start("controller-manager", *program, f"--flex-volume-plugin-dir={host.folder}", *signer, *flags)

    def remove_member(self, member: int) -> None:
        wait_for("removal from etcd", lambda: self.masters[0].etcdctl("member", "remove", f"{member:x}"), 60)

    def add_master(self, **flags: object) -> Master:
        """A new master on a new address. It is not in DNS until `publish`."""
        new = Master(self, self.network.host("master"), self.pki)
        peer = f"--peer-urls=http://{new.ip}:2380"
        wait_for("room in etcd", lambda: self.masters[0].etcdctl("member", "add", new.host.name, peer), 60)
        new.start_etcd([*self.masters, new], "existing")
        new.start_apiserver(**flags)
        new.wait_ready()
        self.masters.append(new)
        return new
