"""A node whose pods are on a given data path."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from .cgroups import joining, scratch_cgroup
from .cluster import Cluster, Master
from .data_paths import DataPath
from .network import Namespace
from .pods import Node, wait_for_service
from .shell import Daemon, run, wait_for

BY_NFTABLES = "pods are freed and detoured, by nftables"
BY_NFTABLES_AND_CONNECT = "pods are freed by nftables, and detoured at connect"
BY_TAP_AND_CONNECT = "pods are freed by the tap, and detoured at connect"


class PluggedNode(Node):
    path: DataPath

    def __init__(self, cluster: Cluster, kind: type[DataPath], *flags: object) -> None:
        self.kind, self.stack = kind, ExitStack()
        self.cgroup = self.stack.enter_context(scratch_cgroup())
        super().__init__(cluster, *flags, mode=kind.kube_proxy_mode or "")

    def first_pod(self, bridge: bool) -> Namespace:
        self.path = self.kind(self.host, self.service, self.cgroup, self.stack)
        if self.path.balances:
            self.path.lead_to(self.endpoints())
        return self.path.add_pod()

    def by_mapped_service(self) -> tuple[str, int]:
        """As Java dials it, from an IPv6 socket."""
        return f"::ffff:{self.service[0]}", self.service[1]

    def start_kube_proxy(self) -> Self:
        if self.mode:
            super().start_kube_proxy()
            # The plugin may serve the pod before kube-proxy serves the host.
            wait_for_service(self.cluster, self.host, self.host, self.service)
        else:
            wait_for_service(self.cluster, self.host, self.pod, self.service)
        return self

    def launch(self, *prefix: object) -> Daemon:
        """Under the node's cgroup, where a plugin's `connect` program applies to it too."""
        (service := self.cgroup / "system").mkdir(exist_ok=True)
        return super().launch(*joining(service), *prefix)

    @contextmanager
    def service_leading_to(self, master: Master) -> Iterator[None]:
        with ExitStack() as stack:
            if self.path.balances:
                self.path.lead_to([master.ip])
                stack.callback(self.path.lead_to, self.endpoints())
            else:
                stack.enter_context(super().service_leading_to(master))
            yield

    def wait_until_pods_get(self, summary: str) -> None:
        def says_so() -> bool:
            if (pods := self.fence()["pods"]) and pods["summary"] == summary:
                return True
            raise RuntimeError(pods)

        wait_for(f"word that {summary}", says_so, 60, every=0.5)

    def has_tap(self) -> bool:
        """Whether the helper has a packet socket that takes every protocol."""
        sockets = self.host.run("ss", "--no-header", "--packet", "--processes").splitlines()
        return any("*:*" in line and f"pid={self.helper()}," in line for line in sockets)

    def has_connect_program(self) -> bool:
        return "kube_lifeline" in run("bpftool", "cgroup", "tree", self.cgroup)

    def __exit__(self, failed: object, *_: object) -> None:
        with self.stack:
            super().__exit__(failed)
