"""A node's whole life, on a cluster that kubeadm has made. After each step it is protected, or `status` says so."""

import time
from contextlib import ExitStack

import pytest
from rig.box import IDENTITY, KUBECONFIG
from rig.kubeadm import NAME, VERSION, WAIVED, Kubeadm
from rig.proxy import read_status
from rig.shell import wait_for

pytestmark = pytest.mark.node

RUN_INSTALL = "help: run `kube-lifeline install`"


@pytest.fixture(scope="module")
def kubeadm(network):
    """Two masters. The second has been behind the proxy from its first request."""
    with ExitStack() as stack:
        kubeadm = Kubeadm(network, stack)
        first, second = kubeadm.machine("control"), kubeadm.machine("control")
        kubeadm.init(first)
        install(second, "--join=control-plane", f"--upstream={NAME}")
        kubeadm.join_as_master(second)
        yield kubeadm


def install(box, *flags):
    """Gives the first word of the last line."""
    return box.run("kube-lifeline", "install", "--yes", *flags).splitlines()[-1].split(":")[0]


def rotations(box):
    return box.journal("kubelet").count("Certificate rotation detected")


def black_hole_the_kubelets_master(kubeadm, box):
    """Waits until the kubelet has left that master and renewed its Lease. Gives whether the proxy made it leave."""
    rotations_before = rotations(box)

    def master_in_use():
        backends = read_status(box.host)["backends"]
        in_use = [each["address"] for each in backends if each["connections"]]
        return sum(each["usable"] for each in backends) >= 2 and in_use and in_use[0]

    address, start = wait_for("the kubelet's master", master_in_use), time.time()

    def kubelet_is_cut():
        status = read_status(box.host)
        events = [each for each in status["events"] if each["at"] > start]
        # On a master, other clients may share the kubelet's backend and be cut first.
        if any(each["kind"] == "cut" and each["client"].startswith("kubelet") for each in events):
            return True
        raise RuntimeError(f"since {address} became a black hole: {events}; backends: {status['backends']}")

    with kubeadm.network.dropping(f"ip saddr {address.split(':')[0]} tcp sport 6443", inside=box.host):
        try:
            was_cut = wait_for("cut of the kubelet", kubelet_is_cut, 10)
        except TimeoutError:
            # A kubelet closes its own connections when it takes up a new certificate. If it then dials the other
            # master, the proxy has nothing of the kubelet's to cut. Nothing else excuses a missing cut.
            if rotations(box) == rotations_before:
                raise
            was_cut = False
        box.wait_for_lease(10)
    return was_cut


def assert_protected(kubeadm, box):
    box.wait_until_status_says(seconds=90)
    if not black_hole_the_kubelets_master(kubeadm, box):
        # That trial has shown nothing of the proxy.
        assert black_hole_the_kubelets_master(kubeadm, box)


def assert_joined_through_the_proxy(box, port):
    assert f"server: https://kubernetes:{port}\n" in box.run("cat", KUBECONFIG)
    assert "kube-lifeline" in box.run("cat", "/etc/hosts")


def test_a_master_that_joins_is_protected_from_its_first_request(kubeadm):
    box = kubeadm.masters[1]
    assert_joined_through_the_proxy(box, 7443)
    assert_protected(kubeadm, box)
    assert install(box) == "unchanged"

    # From its next start, the kubelet needs the hosts file no more.
    box.run("systemctl", "restart", "kubelet")
    assert "server: https://127.0.0.1:7443\n" in box.run("cat", KUBECONFIG)
    assert "kube-lifeline" not in box.run("cat", "/etc/hosts")
    box.wait_for_lease()


def test_with_no_flags_a_master_knows_the_others_and_the_proxy_can_read_only_the_kubelets_key(kubeadm):
    box = kubeadm.masters[0]
    assert f"server: https://{box.host.ip}:6443\n" in box.run("cat", KUBECONFIG)
    install(box)
    everyone = {f"{master.host.ip}:6443" for master in kubeadm.masters}
    wait_for("every master", lambda: {each["address"] for each in read_status(box.host)["backends"]} == everyone)
    assert_protected(kubeadm, box)

    folders = ["/etc/kubernetes", "/var/lib/kubelet", "/run/kube-lifeline-mirror", "/var/lib/kube-lifeline-install"]
    secrets = {f"/etc/kubernetes/{name}" for name in ("pki/ca.key", "pki/sa.key", "admin.conf")}
    assert secrets < box.secrets_within_reach(1, *folders)
    within_reach = box.secrets_within_reach(box.main_pid("kube-lifeline"), *folders)
    assert within_reach == {f"/run/kube-lifeline-mirror{IDENTITY}"}


@pytest.mark.by_hand
def test_the_life_of_a_worker(kubeadm):
    box = kubeadm.machine("worker")
    kubeadm.join(box)
    assert install(box, "--fence=false") == "changed"
    box.wait_until_status_says("a dead master would hold", "install --fence", seconds=60)
    assert "kube-proxy (pid" in box.lifeline("doctor")[1]
    kubelet = box.main_pid("kubelet")
    assert (install(box, "--fence"), box.main_pid("kubelet")) == ("changed", kubelet)
    assert_protected(kubeadm, box)
    expiry = read_status(box.host)["credentials"]["expires_at"]

    box.reboot()
    assert_protected(kubeadm, box)

    kubeadm.kubeadm(box, "upgrade", "node", WAIVED)
    box.run("systemctl", "restart", "kubelet")
    assert_protected(kubeadm, box)

    wait_for("a renewed certificate", lambda: read_status(box.host)["credentials"]["expires_at"] > expiry, 100)
    assert_protected(kubeadm, box)

    kubeadm.reset(box)
    box.wait_until_status_says("the kubelet is not protected")
    kubeadm.join(box)
    box.wait_until_status_says(f"points at {NAME}:6443, not at the proxy", RUN_INSTALL)
    assert install(box) == "changed" and read_status(box.host)["fence"]
    assert_protected(kubeadm, box)

    # The apiserver needs the port that systemd holds for the proxy.
    kubeadm.reset(box)
    kubeadm.join_as_master(box, "--ignore-preflight-errors=Port-6443")
    box.wait_until_status_says("has moved aside", RUN_INSTALL)
    assert install(box) == "changed" and read_status(box.host)["listen"] == ["127.0.0.1:7443"]
    assert_protected(kubeadm, box)

    box.run("kube-lifeline", "uninstall", "--yes")
    assert f"server: https://{box.host.ip}:6443\n" in box.run("cat", KUBECONFIG)
    assert (
        box.run("find", "/etc", "/var/lib", "-maxdepth", "3", "-name", "kube-lifeline*", "!", "-path", "*dpkg*") == ""
    )
    box.wait_for_lease()


@pytest.mark.by_hand
def test_a_worker_that_joins_is_protected_from_its_first_request_each_time(kubeadm):
    box = kubeadm.machine("worker")
    install(box, "--join=worker", f"--upstream={NAME}", "--fence")
    for turn in range(2):
        if turn:
            kubeadm.reset(box)
        kubeadm.join(box)
        assert_joined_through_the_proxy(box, 6443)
        assert_protected(kubeadm, box)
    box.run("kube-lifeline", "uninstall", "--yes")
    assert f"server: https://{NAME}:6443\n" in box.run("cat", KUBECONFIG)
    assert "kube-lifeline" not in box.run("cat", "/etc/hosts")
    box.wait_for_lease()


@pytest.mark.by_hand
def test_the_life_of_a_master(kubeadm):
    if len(kubeadm.masters) < 3:
        kubeadm.join_as_master(kubeadm.machine("control"))
    box = kubeadm.masters[0]
    install(box, "--fence")

    upgrade = ["--yes", "--force", f"--patches={kubeadm.patches}", "--skip-phases=preflight", "--etcd-upgrade=false"]
    kubeadm.kubeadm(box, "upgrade", "apply", VERSION, *upgrade)
    box.run("systemctl", "restart", "kubelet")
    assert_protected(kubeadm, box)

    # The new certificates count from the next start of each component.
    kubeadm.kubeadm(box, "certs", "renew", "all")
    box.reboot()
    assert_protected(kubeadm, box)
