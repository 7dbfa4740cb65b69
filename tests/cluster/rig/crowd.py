"""Many pods with idle flows. Each has only a sleeping process, so that hundreds fit."""

import select
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .cgroups import joining
from .clients import QUIET_WATCH
from .cluster import Master
from .network import Namespace
from .plugged import PluggedNode
from .session import Session
from .shell import wait_for


class Crowd:
    def __init__(self) -> None:
        self.sessions: dict[Master, list[Session]] = {}

    def count_reset(self, master: Master) -> int:
        poll = select.poll()
        for session in self.sessions[master]:
            poll.register(session.socket, select.POLLHUP)
        return len(poll.poll(0))

    def wait_until_reset(self, master: Master) -> float:
        """Gives the time at which the last flow was."""
        wait_for("the last reset", lambda: self.count_reset(master) == len(self.sessions[master]), every=0.02)
        return time.monotonic()


@contextmanager
def crowd_on(node: PluggedNode, size: int, flows_of_each: dict[Master, int]) -> Iterator[Crowd]:
    crowd, pods, tls = Crowd(), [], node.cluster.context()
    for _ in range(size):
        pods.append(pod := Namespace(*node.path.next_pod()))
        node.path.plug_in(pod, pod.name.split("-")[0])
        (cgroup := node.cgroup / "kubepods" / pod.name).mkdir()
        pod.start("pause", *joining(cgroup), "sleep", "3600")
    with ExitStack() as stack:
        for master, count in flows_of_each.items():
            with node.service_leading_to(master):
                sessions = [stack.enter_context(Session(pod, node.service, tls)) for pod in pods * count]
            for session in sessions:
                stack.enter_context(session.open(QUIET_WATCH))
            crowd.sessions[master] = sessions
        yield crowd
