"""Makes one master's etcd slow, with a relay that holds each request back."""

import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .cluster import Master
from .pods import with_rules
from .session import Session
from .shell import wait_for

PORT = 12379
RULE = f"chain turn {{ type nat hook output priority -100; ip daddr 127.0.0.1 tcp dport 2379 redirect to :{PORT}; }}"


class DelayingRelay(threading.Thread):
    def __init__(self, master: Master) -> None:
        super().__init__(daemon=True)
        self.master, self.delay, self.done = master, 0.0, threading.Event()
        self.listener = master.host.socket()
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.listener.bind(("127.0.0.1", PORT))
        self.listener.listen(512)
        self.peers: dict[socket.socket, socket.socket] = {}
        self.to_etcd: set[socket.socket] = set()

    def accept(self) -> None:
        near, far = self.listener.accept()[0], self.master.host.socket()
        far.connect((self.master.ip, 2379))
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peers |= {near: far, far: near}
        self.to_etcd.add(far)

    def run(self) -> None:
        held: deque[tuple[float, socket.socket, bytes]] = deque()
        while not self.done.is_set():
            for end in select.select([self.listener, *self.peers], [], [], 0.005)[0]:
                if end is self.listener:
                    self.accept()
                elif end in self.peers:
                    self.carry(end, held)
            while held and held[0][0] <= time.monotonic():
                _, to, data = held.popleft()
                with suppress(OSError):
                    to.sendall(data)
        for end in (self.listener, *self.peers):
            end.close()

    def carry(self, end: socket.socket, held: deque[tuple[float, socket.socket, bytes]]) -> None:
        other = self.peers[end]
        with suppress(OSError):
            if data := end.recv(1 << 16):
                if other in self.to_etcd:
                    return held.append((time.monotonic() + self.delay, other, data))
                return other.sendall(data)
        for each in (end, other):
            del self.peers[each]
            each.close()


def wait_until_etcd_serves(master: Master) -> None:
    def serves() -> bool:
        with Session(None, (master.ip, 6443), master.cluster.context(), timeout=0.5) as session:
            paths = ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/default/services/kubernetes"]
            return all(session.request(path)[0] == 200 for path in paths)

    wait_for(f"etcd for {master.host.name}", serves, 60)


@contextmanager
def relayed_etcd(master: Master) -> Iterator[DelayingRelay]:
    """It is as fast as ever until the relay's `delay` is set."""
    relay = DelayingRelay(master)
    relay.start()
    with with_rules(master.host, RULE):
        try:
            # The apiserver's connections come back by way of the relay.
            master.host.run("ss", "--kill", "src", "127.0.0.1", "sport", "=", "2379")
            wait_until_etcd_serves(master)
            yield relay
        finally:
            # The apiserver hears of the end of its connections only while they are still translated.
            relay.done.set()
            relay.join()
    wait_until_etcd_serves(master)
