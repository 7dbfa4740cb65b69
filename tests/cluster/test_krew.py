"""The real krew installs the plugin from its manifest and archive."""

import os

import pytest
from rig.shell import DIST, KUBE_BIN, run

pytestmark = pytest.mark.node


def test_kubectl_finds_what_krew_has_installed(tmp_path):
    arch = run("dpkg", "--print-architecture").strip()
    (archive,) = DIST.glob(f"kubectl-lifeline-*-linux-{arch}.tar.gz")
    path = f"PATH={tmp_path}/bin:{KUBE_BIN}:{os.environ['PATH']}"
    environment = ["env", path, f"KREW_ROOT={tmp_path}", "KREW_NO_UPGRADE_CHECK=1"]
    run(*environment, os.environ["KREW"], "install", f"--manifest={DIST}/lifeline.yaml", f"--archive={archive}")
    assert run(*environment, "kubectl", "lifeline", "--version").startswith("kubectl-lifeline ")
