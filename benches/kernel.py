"""What a proxy costs outside its own process: the bytes that the kernel keeps for it, and the whole machine's CPU."""

import fcntl
import os
import re
import struct
import termios
import time
from pathlib import Path

from rig.network import Host
from rig.shell import Daemon


def busy_seconds() -> float:
    """Of all cores, from some fixed moment. The kernel times their idleness exactly, and only samples their work."""
    _, idle = Path("/proc/uptime").read_text().split()
    return time.monotonic() * (os.cpu_count() or 1) - float(idle)


def in_sockets(host: Host, which: str) -> int:
    """The receive and send queues of the TCP sockets that the `ss` filter matches, with the kernel's overhead."""
    listing = host.run("ss", "-Htmn", *which.split())
    return sum(int(received) + int(sent) for received, sent in re.findall(r"skmem:\(r(\d+),.*?,w(\d+),", listing))


def in_pipes(proxy: Daemon) -> int:
    descriptors = [each for pid in proxy.pids() for each in Path(f"/proc/{pid}/fd").iterdir() if each.is_fifo()]
    # By inode, since a pipe has two ends.
    return sum(map(unread, {each.stat().st_ino: each for each in descriptors}.values()))


def unread(pipe: Path) -> int:
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as opened:
        return int(struct.unpack("i", fcntl.ioctl(opened, termios.FIONREAD, bytes(4)))[0])
