"""A real registry, with a certificate from the cluster's CA."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from .cluster import Cluster
from .session import Session
from .shell import run, wait_for


@contextmanager
def registry(cluster: Cluster) -> Iterator[str]:
    """Gives its name and port."""
    host = cluster.network.host("registry")
    name, folder = f"{host.name}.example", host.folder
    cluster.network.publish(name, [host.ip])
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", folder / "apiserver.key")
    cluster.pki.serving_by_hand(folder, [name], days=1)
    tls = {"certificate": str(folder / "apiserver.crt"), "key": str(folder / "apiserver.key")}
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    config = folder / "registry.yaml"
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": ":5000", "tls": tls}}))
    daemon = host.start("registry", "docker-registry", "serve", config)
    try:
        wait_for("the registry", lambda: Session(None, (host.ip, 5000), None)).socket.close()
        yield f"{name}:5000"
    finally:
        daemon.stop()
