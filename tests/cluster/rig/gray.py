"""Faults of one apiserver that leave it running, and ready by its own account."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from .cluster import Cluster, Master
from .pki import API_NAME, Pki
from .proxy import Proxy
from .session import Session
from .shell import run, wait_for


@contextmanager
def out_of_descriptors(master: Master) -> Iterator[None]:
    limit = ["prlimit", f"--pid={master.apiserver.process.pid}"]
    before = run(*limit, "--nofile", "--noheadings", "--output=SOFT").strip()
    run(*limit, "--nofile=3:")
    try:
        yield
    finally:
        run(*limit, f"--nofile={before}:")


def handshake_works(master: Master) -> bool:
    try:
        with Session(None, (master.ip, 6443), master.cluster.context(), name=API_NAME):
            return True
    except OSError:
        return False


@contextmanager
def serving(master: Master, names: list[str], days: int) -> Iterator[None]:
    master.pki.serving_by_hand(master.host.folder, names, days)
    wait_for("the new certificate", lambda: not handshake_works(master), 90)
    try:
        yield
    finally:
        master.issue_certificate(master.pki)
        wait_for("the old certificate", lambda: handshake_works(master), 90)


@contextmanager
def trusting_only(master: Master, pki: Pki) -> Iterator[None]:
    def is_refused() -> bool:
        with Session(None, (master.ip, 6443), master.cluster.context()) as session:
            return session.request("/api")[0] == 401

    shutil.copy(pki.ca, master.client_ca)
    wait_for("the new client CA", is_refused, 90)
    try:
        yield
    finally:
        shutil.copy(master.pki.ca, master.client_ca)
        wait_for("the old client CA", lambda: not is_refused(), 90)


@contextmanager
def identity_refused_by(master: Master, proxy: Proxy) -> Iterator[None]:
    """Gives the node a certificate from a new CA, which only the other masters have been told of."""
    cluster, before = master.cluster, proxy.identity.resolve()
    issuer = Pki(proxy.host.folder / f"pki-{time.monotonic_ns()}")
    others = [other for other in cluster.masters if other is not master]

    def takes_it(other: Master) -> bool:
        context = cluster.context(signed_in=False)
        context.load_cert_chain(issuer.admin)
        with Session(None, (other.ip, 6443), context) as session:
            return session.request("/api")[0] == 200

    for other in others:
        with open(other.client_ca, "a") as bundle:
            bundle.write(issuer.ca.read_text())
    wait_for("the new client CA", lambda: all(map(takes_it, others)), 90)
    proxy.rotate_to(issuer.node_identity(proxy.host.name))
    try:
        yield
    finally:
        proxy.rotate_to(before)


@contextmanager
def guest_as_home(cluster: Cluster, name: str) -> Iterator[tuple[Master, Callable[[], AbstractContextManager[Proxy]]]]:
    """An apiserver of the test's own, and a way to start a proxy that prefers it."""
    guest = Master(cluster, cluster.network.host(name), cluster.pki)
    guest.start_as_guest()
    upstream = f"{name}.{API_NAME}"
    cluster.network.publish(upstream, [master.ip for master in [*cluster.masters, guest]])

    @contextmanager
    def proxy() -> Iterator[Proxy]:
        with Proxy(cluster, "--upstream", upstream, "--prefer", guest.ip) as started:
            yield started.start(usable=4)

    try:
        yield guest, proxy
    finally:
        guest.apiserver.stop()
