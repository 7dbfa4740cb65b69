"""What must hold of a fence in a box, whichever sandbox it runs in."""

import re
from contextlib import ExitStack

from .box import Box
from .clients import Watcher
from .ebpf import TcAndRedirects
from .plugged import BY_TAP_AND_CONNECT
from .pods import SERVICE
from .proxy import read_status
from .session import Session
from .shell import wait_for

NET_ADMIN, NET_RAW, BPF = (1 << bit for bit in (12, 13, 39))
HELPER_USER = 65521


def capabilities(status: str) -> int:
    """All that any thread has or could raise, from the text of its `status` files."""
    held = 0
    for mask in re.findall(r"^Cap(?:Inh|Prm|Eff|Amb):\s+(\w+)", status, re.M):
        held |= int(mask, 16)
    assert "NoNewPrivs:\t1" in status and "NoNewPrivs:\t0" not in status
    return held


def ids(status: str, kind: str) -> set[int]:
    """`kind` is Uid, Gid or Groups."""
    return {int(each) for line in re.findall(rf"^{kind}:(.*)", status, re.M) for each in line.split()}


def assert_each_process_has_the_least(box: Box) -> str:
    """Gives the proxy's process id."""
    helper = box.run("pgrep", "-x", "lifeline-fence").strip()
    proxy = box.run("ps", "-o", "ppid=", helper).strip()
    of_proxy, of_helper = (box.run("sh", "-c", f"cat /proc/{pid}/task/*/status") for pid in (proxy, helper))
    assert (capabilities(of_proxy), capabilities(of_helper)) == (0, NET_ADMIN | NET_RAW | BPF)
    assert [ids(of_helper, kind) for kind in ("Uid", "Gid", "Groups")] == [{HELPER_USER}, {HELPER_USER}, set()]
    assert ids(of_proxy, "Uid").isdisjoint({0, HELPER_USER})
    return proxy


def assert_frees_and_detours_past_netfilter(box: Box, admin_port: int = 7446) -> None:
    cluster, victim = box.cluster, box.cluster.masters[0]
    with ExitStack() as stack:
        path = TcAndRedirects(box.host, SERVICE, box.cgroup, stack, ["nsenter", "--pid", f"--target={box.init}"])
        # So a new connection can work only by the detour.
        path.lead_to([victim.ip])
        pod = path.add_pod()
        watcher = stack.enter_context(Watcher(cluster, pod, lambda: SERVICE))

        def says_so() -> bool:
            if BY_TAP_AND_CONNECT not in str(fence := read_status(box.host, admin_port)["fence"]):
                raise RuntimeError(fence)
            return True

        wait_for("word of the pod", says_so, every=0.5)
        stack.enter_context(cluster.network.parted(box.host, victim.host))
        wait_for("a free watch", lambda: watcher.cut_at)
        with Session(pod, SERVICE, cluster.context()) as session:
            assert session.request("/version")[0] == 200
