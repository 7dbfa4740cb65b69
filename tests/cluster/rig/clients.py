"""Clients that record what they live through."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from .cluster import Cluster, Master
from .network import Namespace
from .pki import SERVICE_NAME
from .session import Session

PROXY = ("127.0.0.1", 6443)
FROM_ETCD = "/api/v1/namespaces/default"
QUIET_WATCH = "/api/v1/namespaces/default/limitranges?watch=1&resourceVersion=0"
# Longer than any stall that a test rides out, so that a client never gives up on a live connection.
LONGEST_WAIT = 40


class Client:
    """Runs `work` in a thread until the `with` block ends."""

    def __init__(
        self,
        cluster: Cluster,
        host: Namespace,
        address: Callable[[], tuple[str, int]] = lambda: PROXY,
        *,
        name: str = SERVICE_NAME,
        every: float = 0.2,
    ) -> None:
        """`name` is the one that it verifies, and `every` is the pause between two new connections."""
        self.name, self.every = name, every
        self.cluster, self.host, self.address = cluster, host, address
        self.tls = cluster.context()
        self.done = threading.Event()
        self.session: Session | None = None
        self.master: str | None = None
        self.cut_at: list[float] = []
        self._thread = threading.Thread(target=self.work, daemon=True)

    def connect(self, timeout: float = 10) -> Session:
        return Session(self.host, self.address(), self.tls, timeout, self.name)

    def settle(self, on: str | None = None) -> Self:
        """Connects, and again until it lands `on` that master. The misses stay open so that leastconn moves on."""
        with contextlib.ExitStack() as misses:
            for miss in range(80):
                # A master that has just started can be missing from the Service for 10 s.
                time.sleep(1 if miss >= 60 else 0)
                session = self.connect()
                if on in (None, self.cluster.certificates[session.certificate]):
                    session.socket.settimeout(LONGEST_WAIT)
                    self.session, self.master = session, self.cluster.certificates[session.certificate]
                    return self
                misses.enter_context(session)
        raise RuntimeError(f"no connection from {self.host.name} landed on {on}")

    def work(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.done.set()
        if self.session:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.session.socket, socket.SHUT_RDWR)
        self._thread.join(15)
        if self.session:
            self.session.socket.close()


class Writer(Client):
    """Reads from etcd every 50 ms on one connection, and reconnects at once when that breaks."""

    path = FROM_ETCD
    served_at = 0.0
    served_after_cut: float | None = None
    longest_wait = 0.0

    def work(self) -> None:
        while not self.done.is_set():
            try:
                session = self.session or self.settle().session
                assert session
                if session.request(self.path)[0] == 200:
                    before, self.served_at = self.served_at, time.monotonic()
                    self.longest_wait = max(self.longest_wait, self.served_at - (before or self.served_at))
                    if self.cut_at and not self.served_after_cut:
                        self.served_after_cut = self.served_at
            except OSError as error:
                if self.session and not self.done.is_set() and not isinstance(error, TimeoutError):
                    self.cut_at.append(time.monotonic())
                    self.session.socket.close()
                    self.session = None
                    continue
            self.done.wait(0.05)


class Watcher(Client):
    """Holds one watch on which nothing happens."""

    def __enter__(self) -> Self:
        session = self.session or self.settle().session
        assert session
        self.response = session.open(QUIET_WATCH)
        session.socket.settimeout(None)
        return super().__enter__()

    def work(self) -> None:
        with contextlib.suppress(Exception), self.response:
            self.response.read()
        if not self.done.is_set():
            self.cut_at.append(time.monotonic())


@contextlib.contextmanager
def writer_and_watcher(cluster: Cluster, host: Namespace, master: Master) -> Iterator[tuple[Writer, Watcher]]:
    """Both on that master. Left to itself, a client goes elsewhere if its home has just been slow."""
    with Writer(cluster, host).settle(master.ip) as writer, Watcher(cluster, host).settle(master.ip) as watcher:
        yield writer, watcher


class Newcomers(Client):
    """Opens one connection after another, whatever became of the last, and times it up to its first answer."""

    opened = 0

    def work(self) -> None:
        self.took: list[float] = []
        self.failures: list[str] = []
        visits: list[threading.Thread] = []
        while not self.done.wait(self.every if visits else 0):
            visits.append(threading.Thread(target=self.visit, daemon=True))
            visits[-1].start()
            self.opened += 1
        for visit in visits:
            visit.join()

    def visit(self) -> None:
        start = time.monotonic()
        try:
            with self.connect() as session:
                session.request("/version")
            self.took.append(time.monotonic() - start)
        except OSError as error:
            self.failures.append(repr(error))
