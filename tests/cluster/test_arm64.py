"""The arm64 packages, with their program under QEMU's user-mode emulation. It needs Debian's qemu-user."""

import json
import os
import signal
import tarfile

import pytest
from rig.clients import writer_and_watcher
from rig.proxy import Proxy
from rig.readme import command_with
from rig.registry import registry
from rig.shell import DIST, REPOSITORY, run, wait_for

pytestmark = pytest.mark.by_hand


def test_the_program_in_the_deb_serves_and_leaves_a_dead_master(cluster):
    folder = DIST / "arm64"
    debs = list(folder.glob("*_arm64.deb"))
    assert debs, f"no package is in {folder}; the top of packaging/build says how to make one"
    assert run("rpm", "--query", "--queryformat=%{ARCH}", "--package", *folder.glob("*.rpm")) == "aarch64"

    with Proxy(cluster) as proxy:
        run("dpkg-deb", "--extract", *debs, proxy.host.folder / "deb")
        program = proxy.host.folder / "deb/usr/bin/kube-lifeline"
        proxy.daemon = proxy.host.start("kube-lifeline", "qemu-aarch64", program, "run", *proxy.flags)
        proxy.wait_usable()
        assert proxy.status()["diagnosis"]["health"] == "healthy"
        home = proxy.home()
        with writer_and_watcher(cluster, proxy.host, home) as (writer, watcher):
            with cluster.network.parted(proxy.host, home.host):
                wait_for("both cuts", lambda: writer.served_after_cut and watcher.cut_at)
        proxy.daemon.stop(signal.SIGTERM)
        assert proxy.daemon.process.returncode == 0


def test_the_published_image_has_a_program_for_each_architecture(cluster):
    desk = cluster.network.host("desk")
    with registry(cluster) as name:
        path = f"PATH={os.path.dirname(os.environ['HELM'])}:{os.environ['PATH']}"
        there = [*desk.enter, "env", "-C", REPOSITORY, path, f"SSL_CERT_FILE={cluster.pki.ca}", f"REGISTRY={name}"]
        image = run(*there, "bash", "-c", command_with("packaging/publish"), timeout=1200).split("Pushed ")[1]
        image = f"docker://{name}/kube-lifeline@{image.split(',')[0].split('@')[1]}"
        for arch, machine in (("amd64", "x86_64"), ("arm64", "aarch64")):
            folder = desk.folder / arch
            run(*there, "skopeo", f"--override-arch={arch}", "copy", image, f"dir:{folder}")
            (layer,) = json.loads((folder / "manifest.json").read_text())["layers"]
            with tarfile.open(folder / layer["digest"].split(":")[1]) as files:
                files.extractall(folder)
            assert run(f"qemu-{machine}", folder / "kube-lifeline", "--version").startswith("kube-lifeline ")
