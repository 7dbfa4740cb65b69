"""Fills a level of Priority and Fairness on one master."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .cluster import Master
from .http2 import Http2, NodeClient
from .proxy import Proxy

FLOW_CONTROL = "/apis/flowcontrol.apiserver.k8s.io/v1"
# A level with one share runs three requests at once.
UPLOADS = 8
# An apiserver gives a request up after a minute, and one that is queued after 15 s.
BETWEEN_UPLOADS = 10


@contextmanager
def level_of_its_own(proxy: Proxy, when_full: str) -> Iterator[None]:
    """Puts that node's requests in a small level, so that no other test is held up. `when_full` is Queue or Reject."""
    name = proxy.host.name
    response: dict[str, object] = {"type": when_full, "queuing": {} if when_full == "Queue" else None}
    limited = {"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": response}
    everything = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": True}
    rule = {
        "subjects": [{"kind": "User", "user": {"name": f"system:node:{name}"}}],
        "resourceRules": [everything],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
    }
    specs = {
        "prioritylevelconfigurations": {"type": "Limited", "limited": limited},
        # Just ahead of the rules for all nodes, and so behind the one that exempts /readyz.
        "flowschemas": {"priorityLevelConfiguration": {"name": name}, "matchingPrecedence": 300, "rules": [rule]},
    }
    for kind, spec in specs.items():
        proxy.cluster.api(f"{FLOW_CONTROL}/{kind}", "POST", {"metadata": {"name": name}, "spec": spec})
    try:
        yield
    finally:
        for kind in reversed(specs):
            proxy.cluster.api(f"{FLOW_CONTROL}/{kind}/{name}", "DELETE")


@contextmanager
def full_level(proxy: Proxy, master: Master) -> Iterator[None]:
    """Uploads whose bodies never come hold their places, as requests do that wait for a slow webhook."""
    uploader = NodeClient(proxy.cluster, proxy.host, lambda: (master.ip, 6443)).signed_in_with(proxy.identity)
    done = threading.Event()
    with ExitStack() as stack:
        streams = Http2(stack.enter_context(uploader.connect()))

        def upload() -> None:
            while not done.is_set():
                for _ in range(UPLOADS):
                    streams.start("/api/v1/namespaces/default/events", "POST")
                done.wait(BETWEEN_UPLOADS)

        thread = threading.Thread(target=upload)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        yield
