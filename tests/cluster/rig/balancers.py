"""What operators put between a node and its masters."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from .box import Box
from .cluster import Cluster
from .kubeadm import HOLLOW_IMAGE, hollow_image
from .machine import KUBELET
from .network import Host
from .pki import API_NAME
from .session import Session
from .shell import wait_for


def haproxy_config(bind: str, masters: list[str]) -> str:
    """With TCP checks, which a frozen apiserver passes."""
    servers = "".join(f"  server master{number} {ip}:6443 check\n" for number, ip in enumerate(masters))
    timeouts = "  timeout connect 1s\n  timeout client 1h\n  timeout server 1h\n"
    return f"global\n  maxconn 500\nlisten api\n  bind {bind}\n  balance roundrobin\n{timeouts}{servers}"


def nginx_config(bind: str, masters: list[str]) -> str:
    servers = "".join(f"    server {ip}:6443;\n" for ip in masters)
    head = "load_module /usr/lib/nginx/modules/ngx_stream_module.so;\nuser root;\nevents {}\n"
    return f"{head}stream {{\n  upstream api {{\n{servers}  }}\n  server {{ listen {bind}; proxy_pass api; }}\n}}\n"


@contextmanager
def load_balancer(cluster: Cluster) -> Iterator[Host]:
    host = cluster.network.host("balancer")
    (config := host.folder / "haproxy.cfg").write_text(haproxy_config(":6443", [it.ip for it in cluster.masters]))
    haproxy = host.start("haproxy", "haproxy", "-db", "-f", config)
    try:
        wait_for("HAProxy", lambda: Session(None, (host.ip, 6443), None)).socket.close()
        yield host
    finally:
        haproxy.stop()


def start_as_kubespray_worker(box: Box, kind: str) -> str:
    """`kind` is nginx or haproxy. Gives the path of its manifest. The files are where Kubespray has them."""
    name, file, write, command = {
        "nginx": (
            "nginx-proxy",
            "nginx.conf",
            nginx_config,
            ["nginx", "-e", "stderr", "-g", "daemon off; pid /dev/shm/pid;", "-c"],
        ),
        "haproxy": ("haproxy", "haproxy.cfg", haproxy_config, ["haproxy", "-W", "-db", "-f"]),
    }[kind]
    # With both families, as for a dual-stack cluster. Go then prefers ::1.
    binds = "127.0.0.1:6443; listen [::1]:6443" if kind == "nginx" else "127.0.0.1:6443"
    box.run("sh", "-c", "echo '::1 localhost' >>/etc/hosts")
    box.write(f"/etc/{kind}/{file}", write(binds, [it.ip for it in box.cluster.masters]), 0o644)
    # The hollow image borrows all but the last.
    paths = dict(enumerate(["/usr", "/etc/passwd", "/etc/group", f"/etc/{kind}"]))
    container = {
        "name": name,
        "image": HOLLOW_IMAGE,
        "command": [*command, f"/etc/{kind}/{file}"],
        "volumeMounts": [{"name": f"v{key}", "mountPath": path, "readOnly": True} for key, path in paths.items()],
    }
    volumes = [{"name": f"v{key}", "hostPath": {"path": path}} for key, path in paths.items()]
    spec = {"hostNetwork": True, "containers": [container], "volumes": volumes}
    manifest = f"{KUBELET['staticPodPath']}/{name}.yml"
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "kube-system"}, "spec": spec}
    box.write(manifest, json.dumps(pod), 0o640)
    # Kubespray's certificates have the name localhost, and these do not.
    box.join("localhost:6443", API_NAME)
    box.start_runtime(hollow_image(box.shared / f"{box.name}-hollow.tar"))
    box.start_kubelet()
    box.wait_ready()
    return manifest
