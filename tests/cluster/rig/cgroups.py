"""A node's cgroups, and network namespaces whose processes and sockets belong to one."""

import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .network import Namespace
from .shell import run, wait_for

# A socket belongs to the cgroup of the process that made it, wherever it is passed.
SOCKET_MAKER = """
import socket
channel = socket.socket(fileno=0)
while request := channel.recv(64):
    with socket.socket(*map(int, request.split())) as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""


@contextmanager
def scratch_cgroup() -> Iterator[Path]:
    """At the end, each process in it is killed."""
    mounts = run("findmnt", "--noheadings", "--types", "cgroup2", "--output", "TARGET")
    top = Path(mounts.splitlines()[0], f"kube-lifeline-test-{uuid.uuid4().hex}")
    top.mkdir()
    try:
        yield top
    finally:
        (top / "cgroup.kill").write_text("1")
        wait_for("an empty cgroup", lambda: "populated 0" in (top / "cgroup.events").read_text())
        for folder in [*sorted((each for each in top.rglob("*") if each.is_dir()), reverse=True), top]:
            folder.rmdir()


@contextmanager
def frozen(cgroup: Path) -> Iterator[None]:
    """Of all signals, only a fatal one takes effect meanwhile."""
    (cgroup / "cgroup.freeze").write_text("1")
    try:
        wait_for("a frozen cgroup", lambda: "frozen 1" in (cgroup / "cgroup.events").read_text())
        yield
    finally:
        (cgroup / "cgroup.freeze").write_text("0")


def joining(cgroup: Path) -> list[str]:
    """The prefix that runs a command in it."""
    return ["sh", "-ec", 'echo 0 >"$0/cgroup.procs"; exec "$@"', str(cgroup)]


class Inhabited(Namespace):
    """One with a process in it, as a pod has. That process ends with its cgroup."""

    def __init__(
        self, name: str, ip: str, folder: Path, cgroup: Path, existing: Path | None = None, among: Sequence[str] = ()
    ) -> None:
        """`among` is a prefix that enters the PID namespace in which it is to be seen."""
        cgroup.mkdir(parents=True)
        self.cgroup, self._turn = cgroup, threading.Lock()
        super().__init__(name, ip, folder, existing)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [*self.enter, *among, sys.executable, "-ISc", SOCKET_MAKER]
            self._maker = subprocess.Popen(command, stdin=theirs.fileno())
        self.socket().close()

    @property
    def enter(self) -> list[str]:
        return [*joining(self.cgroup), *super().enter]

    def socket(self, kind: int = socket.SOCK_STREAM, family: int = socket.AF_INET, protocol: int = 0) -> socket.socket:
        with self._turn:
            self._channel.send(f"{family:d} {kind:d} {protocol:d}".encode())
            return socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])
