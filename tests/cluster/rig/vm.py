"""Runs a function of the rig's under another kernel, in QEMU, whose one link leads to the test's bridge.

Usage, as the guest's first process: python3 -m rig.vm JOB_FILE
"""

import copy
import itertools
import os
import pickle
import shlex
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from .cluster import Cluster
from .network import Network
from .shell import Daemon, run

T = TypeVar("T")

ROOT_MODULES = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p"]
# The guest sees this machine's files, and can change only the test's.
INIT = """#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 root /root
for kind in proc:proc sysfs:sys cgroup2:sys/fs/cgroup devtmpfs:dev tmpfs:run tmpfs:tmp; do
  /busybox mount -t ${{kind%:*}} none /root/${{kind#*:}}
done
/busybox mkdir -p /root{shared} /root/run/kernel
/busybox mount -t 9p -o trans=virtio,msize=512000 shared /root{shared}
/busybox printf '#!/bin/sh\\nexec /usr/sbin/modprobe -d {kernel} "$@"\\n' >/root/run/kernel/modprobe
/busybox chmod +x /root/run/kernel/modprobe
echo /run/kernel/modprobe >/root/proc/sys/kernel/modprobe
exec /busybox switch_root /root /usr/bin/env {command}
"""
# The hosts outside take the numbers below these.
GUEST_NUMBERS = itertools.count(220, 4)


def make_initramfs(kernel: Path, release: str, init: str, archive: Path) -> None:
    listing = run("modprobe", "-d", kernel, "-S", release, "--show-depends", "-a", *ROOT_MODULES)
    modules = dict.fromkeys(Path(line.split()[1]) for line in listing.splitlines() if line.startswith("insmod"))
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("root", "modules"):
            Path(scratch, folder).mkdir()
        for number, module in enumerate(modules):
            shutil.copy(module, Path(scratch, f"modules/{number:02}-{module.name}"))
        shutil.copy("/bin/busybox", scratch)
        Path(scratch, "init").write_text(init)
        Path(scratch, "init").chmod(0o755)
        run("sh", "-ec", 'cd "$0"; find . | cpio --quiet -o -H newc >"$1"', scratch, archive)


def under_linux(version: str, cluster: Cluster, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` with a cluster whose new hosts are in the guest. It cannot start or stop a master."""
    kernel = Path(os.environ["LIFELINE_CACHE"], f"linux-{version}")
    if not (kernel / "ready").exists():
        raise RuntimeError(f"Linux {version} is not unpacked: run tests/cluster/kernels")
    (image,) = kernel.glob("boot/vmlinuz-*")
    number = next(GUEST_NUMBERS)
    (folder := cluster.folder / f"guest-{number}").mkdir()
    job, tap = folder / "job", f"guest{number}"
    masters = [SimpleNamespace(ip=master.ip, host=SimpleNamespace(ip=master.ip)) for master in cluster.masters]
    portable: Any = copy.copy(cluster)
    portable.network, portable.masters = None, masters
    job.write_bytes(pickle.dumps((portable, number, function, arguments)))

    wanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "KUBE_BIN", "OLD_KUBE_BIN")
    environment = ["PATH=/run/kernel:/usr/sbin:/usr/bin", *(f"{name}={os.environ[name]}" for name in wanted)]
    command = shlex.join([*environment, sys.executable, "-m", __name__, str(job)])
    init = INIT.format(shared=cluster.folder, kernel=kernel, command=command)
    make_initramfs(kernel, image.name.removeprefix("vmlinuz-"), init, folder / "initramfs")
    run("ip", "-batch", "-", stdin=f"tuntap add {tap} mode tap\nlink set {tap} master hub up\n")
    # With two processors, the emulator can let one run code that the kernel is patching on the other.
    qemu = f"""qemu-system-x86_64 -accel tcg -cpu max -m 3G -nographic -no-reboot -nodefaults -serial stdio
        -kernel {image} -initrd {folder}/initramfs -nic tap,ifname={tap},script=no,downscript=no,model=virtio
        -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap
        -virtfs local,path={cluster.folder},mount_tag=shared,security_model=none,multidevs=remap"""
    # It ends by a panic, when its first process does.
    guest = Daemon(folder / "console.log", *qemu.split(), "-append", "console=ttyS0 panic=-1 quiet mitigations=off")
    try:
        guest.process.wait(900)
    finally:
        guest.stop()
        run("ip", "link", "delete", tap)
    if not (folder / "result").exists():
        raise RuntimeError(guest.log.read_text(errors="replace")[-8000:])
    result: T = pickle.loads((folder / "result").read_bytes())
    return result


def main(job: Path) -> None:
    cluster, number, function, arguments = pickle.loads(job.read_bytes())
    cluster.network = Network.behind("eth0", number, Path(tempfile.mkdtemp()))
    try:
        job.with_name("result").write_bytes(pickle.dumps(function(cluster, *arguments)))
    except Exception:
        traceback.print_exc()
    for log in cluster.network.folder.glob("*/*.log"):
        shutil.copyfile(log, job.with_name(f"{log.parent.name}-{log.name}"))
    sys.stderr.flush()
    # Its threads would keep it waiting.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
