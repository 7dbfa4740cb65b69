"""No user and no container on a node can take all of the proxy's connections from its kubelet."""

import pytest
from rig.proxy import read_status
from rig.shell import wait_for

pytestmark = pytest.mark.node

LIMIT = 200
# More than the proxy and the kernel can queue together. Each stalls in its ClientHello, so that no apiserver ends it.
FLOOD = """
import contextlib, resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (10000, 10000))
held = []
for _ in range(9000):
    with contextlib.suppress(OSError):
        held.append(socket.create_connection(("127.0.0.1", 6443), timeout=1))
        held[-1].send(b"\\x16")
open("/tmp/flooded", "w")
time.sleep(120)
"""


def floods(cluster, box, user, name):
    box.start_node().install(f"--max-connections={LIMIT}")
    box.run("systemctl", "stop", "kubelet")
    box.run("chmod", "1777", "/tmp")
    box.write("/flood.py", FLOOD, 0o644)
    box.service("flood", f"/usr/bin/python3 /flood.py\nUser={user}\nLimitNOFILE=10000")
    wait_for("the flood", lambda: box.attempt("test", "-e", "/tmp/flooded").returncode == 0, 60)
    box.wait_until_status_says(f"at the limit of {LIMIT} connections", name)

    box.run("systemctl", "start", "kubelet")
    box.wait_for_lease(15)
    assert read_status(box.host)["connections"] <= LIMIT


def an_unprivileged_user(cluster, box):
    floods(cluster, box, "nobody", "user 65534 holds")


def root_in_a_cgroup_of_its_own_as_in_a_container(cluster, box):
    floods(cluster, box, "root", "python3[")


SIDE_BY_SIDE = [an_unprivileged_user, root_in_a_cgroup_of_its_own_as_in_a_container]


@pytest.mark.by_hand
def test_the_kubelet_gets_in_past(side_by_side, scenario):
    side_by_side[scenario].result()
