"""All three masters of a kubeadm cluster are rolled, under real client-go writers.

Three workers meet the same roll. One takes part in the drain, one has a proxy that may not watch for drains, and one
has nginx. Each has a writer on its local proxy, and one in a pod that dials the Service.
"""

import json
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from contenders import NGINX, OURS, nginx, running, upgraded
from report import FOLDER, run_parts, table
from rig.go_writers import Ordeal, writer_flags
from rig.kubeadm import HOLLOW_IMAGE, NAME, Kubeadm
from rig.machine import Machine
from rig.network import Network
from rig.shell import run, wait_for

DRAIN, NO_DRAIN = "kube-lifeline, with `drain`", "kube-lifeline, no drain"
SERVERS = {"relay": "127.0.0.1:6443", "pod": "10.96.0.1:443"}
STAYS_DOWN = 15
# Between the removal of a member and the end of its machine, which Cluster API drains meanwhile.
LINGERS = 10
# An apiserver gives up on a write that etcd has dropped after 7 s.
ELECTION_LASTS = 8
CONNECTION_ERRORS = ("EOF", "connection re", "broken pipe", "connection lost", "no route", "dial tcp")


class Roll:
    def __init__(self, network: Network, stack: ExitStack) -> None:
        self.network, self.stack = network, stack
        self.cluster = cluster = Kubeadm(network, stack, certificates_last="24h")
        cluster.start_control_plane()
        self.workers = {kind: cluster.machine("worker") for kind in (DRAIN, NO_DRAIN, NGINX)}
        for box in self.workers.values():
            cluster.join(box)
        self.workers[DRAIN].install()
        self.start_controls()
        for box in self.workers.values():
            self.start_writers(box)
        # When a member of etcd has won one.
        self.elections: set[float] = set()
        self.lifeline("wait")

    def ips(self) -> list[str]:
        return [master.host.ip for master in self.cluster.masters]

    def kubeconfig(self, server: str) -> Any:
        config = json.loads(self.cluster.admin_conf.read_text())
        config["clusters"][0]["cluster"] |= {"server": f"https://{server}", "tls-server-name": NAME}
        return config

    def start_controls(self) -> None:
        kubectl, hosts = self.cluster.kubectl, {kind: box.host for kind, box in self.workers.items()}
        kubectl("label", "node", hosts[NO_DRAIN].name, hosts[NGINX].name, "control=yes")
        kubectl("create", "serviceaccount", "deaf")
        kubectl("create", "role", "deaf", "--verb=get,list", "--resource=services,endpoints")
        kubectl("create", "rolebinding", "deaf", "--role=deaf", "--serviceaccount=default:deaf")
        config = self.kubeconfig(f"{NAME}:6443")
        config["users"][0]["user"] = {"token": kubectl("create", "token", "deaf", "--duration=24h").strip()}
        (hosts[NO_DRAIN].folder / "kubelet.conf").write_text(json.dumps(config))
        self.stack.enter_context(running(OURS, hosts[NO_DRAIN], NAME, [], "--fence"))
        self.nginx = self.stack.enter_context(running(NGINX, hosts[NGINX], NAME, self.ips()))

    def start_writers(self, box: Machine) -> None:
        """As static pods. One that has lost its lease starts again at once."""
        box.run("sh", "-c", "mkdir -p /opt/cni && ln -sT /usr/lib/cni /opt/cni/bin")
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        plugins = [{"type": "ptp", "ipMasq": True, "ipam": addresses}]
        box.write("/etc/cni/net.d/0.conflist", json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": plugins}))
        for place, server in SERVERS.items():
            box.write(f"/run/writers/{place}.conf", json.dumps(self.kubeconfig(server)))
            flags = shlex.join(writer_flags(f"/writers/{place}.conf", f"{place}-{box.name}"))
            container = {
                "name": "writer",
                "image": HOLLOW_IMAGE,
                "command": ["sh", "-c", f"while :; do kube-controller-manager {flags} 2>>/writers/{place}.log; done"],
                "volumeMounts": [{"name": "writers", "mountPath": "/writers"}],
            }
            volume = {"name": "writers", "hostPath": {"path": "/run/writers"}}
            spec = {"hostNetwork": place == "relay", "containers": [container], "volumes": [volume]}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": place}, "spec": spec}
            box.write(f"/etc/kubernetes/manifests/{place}.yaml", json.dumps(pod))
        for place in SERVERS:
            wait_for(f"writes from the {place}", partial(self.writes, box, place), 40, every=1)

    def log(self, box: Machine, place: str) -> str:
        log = box.run("cat", f"/run/writers/{place}.log")
        (box.host.folder / f"{place}.log").write_text(log)
        return log

    def writes(self, box: Machine, place: str) -> int:
        return Ordeal.of(self.log(box, place)).writes

    def lifeline(self, *words: str) -> None:
        print(f"{time.strftime('%X')} $ kubectl lifeline {' '.join(words)}", flush=True)
        result = self.cluster.at_desk("kubectl", "lifeline", *words, "--selector=!control")
        print(result.stdout + result.stderr, end="", flush=True)
        result.check_returncode()

    def etcdctl(self, master: Machine, *words: str) -> Any:
        pki = master.disk / "etc/kubernetes/pki/etcd"
        tls = [f"--cacert={pki}/ca.crt", f"--cert={pki}/peer.crt", f"--key={pki}/peer.key"]
        output = run("env", "ETCDCTL_API=3", "etcdctl", f"--endpoints={master.host.ip}:2379", *tls, "-wjson", *words)
        return json.loads(output or "null")

    def member_of(self, master: Machine) -> tuple[str, bool]:
        """Its id in etcd, and whether it leads."""
        status = self.etcdctl(master, "endpoint", "status")[0]["Status"]
        return f"{status['header']['member_id']:x}", status["header"]["member_id"] == status.get("leader")

    def note_elections(self) -> None:
        """A master's logs end with it, so this must come before the next one goes."""
        for master in self.cluster.masters:
            lines = master.run("sh", "-c", "cat /var/log/pods/*etcd*/*/*").splitlines()
            won = (line.split()[0] for line in lines if "became leader at term" in line)
            self.elections |= {datetime.fromisoformat(stamp).timestamp() for stamp in won}

    @contextmanager
    def switched_off(self, master: Machine) -> Iterator[None]:
        with self.network.black_hole(master.host):
            master.power_off()
            master.host.run("nft", "flush", "ruleset")
            time.sleep(STAYS_DOWN)
            yield

    def shut_down(self, master: Machine) -> None:
        master.shut_down()
        self.power_cycle(master)

    def power_cycle(self, master: Machine) -> None:
        with self.switched_off(master):
            pass
        master.power_on()
        wait_for("its apiserver", partial(self.is_ready, master), 180, every=1)

    def is_ready(self, master: Machine) -> bool:
        self.cluster.kubectl(f"--server=https://{master.host.ip}:6443", "get", "--raw=/readyz", "--request-timeout=3s")
        return True

    def replace(self, master: Machine) -> None:
        """As Cluster API does: etcd's leadership moves, the member goes, and then the machine."""
        cluster = self.cluster
        cluster.masters.remove(master)
        member, is_leader = self.member_of(master)
        if is_leader:
            self.etcdctl(master, "move-leader", self.member_of(cluster.masters[0])[0])
        wait_for("its removal", lambda: self.etcdctl(cluster.masters[0], "member", "remove", member), every=1)
        time.sleep(LINGERS)
        self.network.publish(NAME, self.ips())
        with self.switched_off(master):
            cluster.kubectl("delete", "node", master.name)
        self.stack.enter_context(self.network.black_hole(master.host))
        cluster.join_as_master(new := cluster.machine("control"))
        new.install()
        host = self.workers[NGINX].host
        (host.folder / "proxy.conf").write_text(nginx(host, self.ips()))
        self.stack.enter_context(upgraded(NGINX, host, self.nginx, self.ips()))

    def all_masters(self, take_down: Callable[[Machine], None], rounds: int) -> str:
        since, agents_before = time.time(), self.lists_of_agents()
        for _ in range(rounds):
            for master in list(self.cluster.masters):
                self.lifeline("drain", master.name)
                take_down(master)
                self.lifeline("undrain", master.host.ip)
                self.lifeline("wait")
                self.note_elections()
        rows = [
            [kind, place, *self.cells(Ordeal.of(self.log(box, place), since))]
            for kind, box in self.workers.items()
            for place in SERVERS
        ]
        head = ["", "Writer", "Writes", "Lost to the roll", "To etcd's elections", "Leases lost", "Re-lists"]
        notes = [
            f"Re-lists of the kubelet and kube-proxy, with `drain`: {self.lists_of_agents() - agents_before}",
            f"Elections in etcd: {sum(at > since for at in self.elections)}, in {time.time() - since:.0f} s",
        ]
        return table([*head, "Longest wait, s"], rows) + "".join(f"\n{note}\n" for note in notes)

    def lists_of_agents(self) -> int:
        box = self.workers[DRAIN]
        logs = [box.journal("kubelet"), box.run("sh", "-c", "cat /var/log/pods/*kube-proxy*/*/*")]
        counts = [log.count("Listing and watching") for log in logs]
        assert all(counts), "one of them does not log its lists"
        return sum(counts)

    def cells(self, ordeal: Ordeal) -> list[str]:
        """A failure is etcd's if it comes just after an election, and the connection has held."""
        of_etcd = sum(
            any(0 <= at - election <= ELECTION_LASTS for election in self.elections)
            and not any(words in error for words in CONNECTION_ERRORS)
            for at, error in ordeal.failures
        )
        counts = [ordeal.writes, len(ordeal.failures) - of_etcd, of_etcd, ordeal.lost_leases, ordeal.lists]
        return [*map(str, counts), f"{ordeal.longest_wait:.1f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kube-lifeline-", ignore_cleanup_errors=True) as scratch:
        try:
            with ExitStack() as stack:
                roll = Roll(Network(Path(scratch)), stack)
                ways = {"shutdown": roll.shut_down, "termination": roll.power_cycle, "replacement": roll.replace}
                run_parts({name: partial(roll.all_masters, way) for name, way in ways.items()}, rounds=1)
        finally:
            (logs := FOLDER / "roll-logs").mkdir(parents=True, exist_ok=True)
            for log in Path(scratch).glob("*/*.log"):
                shutil.copy(log, logs / f"{log.parent.name}-{log.name}")
