"""The proxies in the race, each on 127.0.0.1:6443 of a host of its own."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rig.network import Host
from rig.shell import LIFELINE, Daemon, run, wait_for

DIRECT, NGINX, STOCK, TUNED, OURS = "no proxy", "nginx", "stock HAProxy", "tuned HAProxy", "kube-lifeline"
PEERS = [NGINX, STOCK, TUNED]
PROXIES = [*PEERS, OURS]


def nginx(host: Host, masters: Sequence[str]) -> str:
    """Kubespray's settings: a fixed list, and no health checks."""
    # One worker can end up with all 9,000 clients of the memory test, which take two connections each.
    servers = " ".join(f"server {ip}:6443;" for ip in masters)
    return f"""
    daemon off; pid {host.folder}/nginx.pid; error_log stderr warn;
    load_module /usr/lib/nginx/modules/ngx_stream_module.so;
    worker_processes 2; worker_rlimit_nofile 19000;
    events {{ worker_connections 18500; multi_accept on; }}
    stream {{
        upstream masters {{ least_conn; {servers} }}
        server {{ listen 127.0.0.1:6443; proxy_connect_timeout 1s; proxy_timeout 10m; proxy_pass masters; }}
    }}
    """


def haproxy(process: list[str], listener: list[str], connections: int) -> str:
    shared = ["bind 127.0.0.1:6443", "mode tcp", "balance leastconn"]
    # Its default for pipes would not fit in 20,000 descriptors beside 9,000 connections.
    limits = [f"maxconn {connections}", "maxpipes 500"]
    return "\n".join(["global", *limits, *process, "listen masters", *shared, *listener, ""])


def stock_haproxy(masters: Sequence[str], connections: int) -> str:
    """Kubespray's settings: a fixed list, slow checks, and established connections left alone."""
    timeouts = ["timeout connect 30s", "timeout check 30s", "timeout client 5m", "timeout server 15m"]
    checks = ["option httpchk GET /healthz", "http-check expect status 200"]
    each = "check check-ssl verify none inter 15s downinter 15s rise 2 fall 2 slowstart 60s"
    servers = [f"server {ip} {ip}:6443 {each}" for ip in masters]
    return haproxy([], [*timeouts, *checks, "retries 5", "option redispatch", *servers], connections)


def tuned_haproxy(name: str, connections: int) -> str:
    """Set up for this very job: it follows DNS, checks every second, and cuts what is on a master that fails."""
    holds = [f"hold {failure} 24h" for failure in ("nx", "other", "refused", "timeout")]
    dns = ["resolvers dns", "parse-resolv-conf", "timeout resolve 5s", "hold obsolete 5s", *holds]
    timeouts = ["timeout connect 1s", "timeout check 1s", "timeout client 24h", "timeout server 24h"]
    relay = ["option splice-request", "option splice-response", "retries 3", "option redispatch 1"]
    keepalive = ["option srvtcpka", "srvtcpka-idle 2s", "srvtcpka-intvl 1s"]
    checks = ["option httpchk GET /readyz", "http-check expect status 200"]
    servers = (
        f"server-template master 5 {name}:6443 resolvers dns resolve-prefer ipv4 init-addr none tcp-ut 5s "
        "check check-ssl verify none inter 1s fastinter 500ms rise 2 fall 2 on-marked-down shutdown-sessions"
    )
    process = ["nbthread 1", "tune.pipesize 1048576", *dns]
    return haproxy(process, [*timeouts, *relay, *keepalive, *checks, servers], connections)


@contextmanager
def running(
    kind: str, host: Host, name: str, masters: Sequence[str], *flags: object, connections: int = 4000
) -> Iterator[Daemon]:
    """`name` is the masters' in DNS. kube-lifeline gets `flags`, and the host's kubelet.conf."""
    config = host.folder / "proxy.conf"
    command: list[object]
    if kind == OURS:
        # One name for all, so that every copy has the same home, and one fault meets them all.
        command = ["sh", "-c", 'hostname bench; exec "$@"', "sh", LIFELINE, "run", "--upstream", name]
        command += ["--kubeconfig", host.folder / "kubelet.conf", *flags]
    elif kind == NGINX:
        config.write_text(nginx(host, masters))
        command = ["nginx", "-e", "stderr", "-c", config]
    else:
        config.write_text(tuned_haproxy(name, connections) if kind == TUNED else stock_haproxy(masters, connections))
        command = ["haproxy", "-db", "-f", config]
    daemon = host.start("proxy", *command)
    try:
        wait_for(f"{kind} to listen", lambda: run(*host.enter, "ss", "-Hltn", "src", "127.0.0.1:6443"), every=0.02)
        yield daemon
    finally:
        daemon.stop(signal.SIGTERM)
