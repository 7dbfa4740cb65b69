"""The annotation that drains masters, as an operator writes it by hand."""

from collections.abc import Iterator
from contextlib import contextmanager

from .cluster import Cluster, Master

ANNOTATION = "kube-lifeline/drain"
SERVICE_PATH = "/api/v1/namespaces/default/services/kubernetes"


def drains_within(cluster: Cluster, seconds: int) -> str:
    """A flag for the proxy."""
    (config := cluster.folder / f"drain-{seconds}.yaml").write_text(f"timings: {{drain: {seconds}s}}")
    return f"--config={config}"


def annotate(cluster: Cluster, value: str | None, at: Master | None = None) -> None:
    service = cluster.api(SERVICE_PATH, at=at)
    service["metadata"]["annotations"] = {} if value is None else {ANNOTATION: value}
    cluster.api(SERVICE_PATH, "PUT", service, at=at)


def backdate(cluster: Cluster, time: str) -> None:
    """As if every field had been written then. The apiserver drops a change of the times alone."""
    service = cluster.api(SERVICE_PATH)
    for manager in service["metadata"]["managedFields"]:
        manager |= {"time": time, "manager": f"{manager['manager']}-of-old"}
    cluster.api(SERVICE_PATH, "PUT", service)


@contextmanager
def drained(cluster: Cluster, value: str, at: Master | None = None) -> Iterator[None]:
    annotate(cluster, value, at)
    try:
        yield
    finally:
        annotate(cluster, None, at)
