"""A client that speaks HTTP/2 with a node's identity, as the kubelet does."""

import socket
import ssl
import time
from pathlib import Path
from typing import Self

from h2.connection import H2Connection
from h2.events import ConnectionTerminated, DataReceived, ResponseReceived, StreamEnded, StreamReset

from .clients import Client
from .pki import SERVICE_NAME
from .session import Session

# A node may ask for both.
FROM_ETCD = "/api/v1/namespaces/default/services/kubernetes"
QUIET_WATCH = "/apis/node.k8s.io/v1/runtimeclasses?watch=1&resourceVersion=0"


class Http2:
    """The streams of one connection. The caller's thread does all the reading."""

    def __init__(self, session: Session) -> None:
        assert isinstance(session.socket, ssl.SSLSocket) and session.socket.selected_alpn_protocol() == "h2"
        self.socket: socket.socket = session.socket
        self.statuses: dict[int, int] = {}
        self.ended: set[int] = set()
        self._connection = H2Connection()
        self._connection.initiate_connection()

    def ping(self) -> None:
        """Waits for the next bytes, which on a connection with no stream are the answer."""
        self._connection.ping(bytes(8))
        self.socket.sendall(self._connection.data_to_send())
        self._read()

    def start(self, path: str, method: str = "GET") -> int:
        """Gives the stream. The body of any request but a GET is never sent."""
        stream = self._connection.get_next_available_stream_id()
        head = [(":method", method), (":scheme", "https"), (":authority", SERVICE_NAME), (":path", path)]
        self._connection.send_headers(stream, [*head, ("content-type", "application/json")], end_stream=method == "GET")
        self.socket.sendall(self._connection.data_to_send())
        return stream

    def finish(self, stream: int) -> int:
        """Gives the status, or 0 for a stream that was reset before it had one."""
        while stream not in self.ended:
            self._read()
        self.ended.remove(stream)
        return self.statuses.pop(stream, 0)

    def _read(self) -> None:
        if not (received := self.socket.recv(65536)):
            raise ConnectionError("closed")
        for event in self._connection.receive_data(received):
            if isinstance(event, ResponseReceived):
                self.statuses[event.stream_id] = int(dict(event.headers)[b":status"])
            elif isinstance(event, DataReceived):
                self._connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, StreamEnded | StreamReset):
                self.ended.add(event.stream_id)
            elif isinstance(event, ConnectionTerminated):
                raise ConnectionError("GOAWAY")
        self.socket.sendall(self._connection.data_to_send())


class NodeClient(Client):
    """Holds a watch, and reads from etcd `every` so often on the same connection. It reconnects when that breaks."""

    status = 0
    served_at = 0.0
    served_after_cut: float | None = None

    def signed_in_with(self, identity: Path) -> Self:
        self.tls = self.cluster.context(signed_in=False)
        self.tls.load_cert_chain(identity)
        self.tls.set_alpn_protocols(["h2"])
        return self

    def work(self) -> None:
        while not self.done.is_set():
            try:
                session = self.session or self.settle().session
                assert session
                self._use(session)
            except OSError:
                if self.session and not self.done.is_set():
                    self.cut_at.append(time.monotonic())
                    self.session.socket.close()
                    self.session = None
                else:
                    self.done.wait(0.05)

    def _use(self, session: Session) -> None:
        # So that nothing but a cut ends the connection, however long a reply takes.
        session.socket.settimeout(None)
        streams = Http2(session)
        streams.start(QUIET_WATCH)
        while not self.done.is_set():
            self.status = streams.finish(streams.start(FROM_ETCD))
            if self.status == 200:
                self.served_at = time.monotonic()
                if self.cut_at and not self.served_after_cut:
                    self.served_after_cut = self.served_at
            self.done.wait(self.every)
