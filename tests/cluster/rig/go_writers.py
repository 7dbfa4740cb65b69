"""Real client-go as a busy writer: a controller manager that renews its lease 8 times a second, beside its watches."""

import re
from dataclasses import dataclass, field
from datetime import datetime

LINE = re.compile(r"^([IEW])(\d{4} [\d:.]+) +\d+ (\w+)\.go:\d+\] (.*)$", re.M)


def writer_flags(kubeconfig: object, lease: str) -> list[str]:
    """The pause comes after each reply."""
    return [
        f"--kubeconfig={kubeconfig}",
        f"--leader-elect-resource-name={lease}",
        "--leader-elect-retry-period=110ms",
        "--controllers=podgc",
        "--secure-port=0",
        "--flex-volume-plugin-dir=/tmp",
        "--vmodule=reflector=4,round_trippers=6",
    ]


@dataclass
class Ordeal:
    """What a writer has lived through, by its log."""

    writes: int = 0
    longest_wait: float = 0
    lost_leases: int = 0
    lists: int = 0
    # When each request failed, and the error.
    failures: list[tuple[float, str]] = field(default_factory=list)

    @classmethod
    def of(cls, log: str, since: float = 0) -> "Ordeal":
        ordeal, last_write = cls(), None
        for level, stamp, file, text in LINE.findall(log):
            at = datetime.strptime(f"{datetime.now().year}{stamp}", "%Y%m%d %H:%M:%S.%f").timestamp()
            if at < since:
                continue
            if 'verb="PUT"' in text and 'status="200 OK"' in text:
                ordeal.writes += 1
                ordeal.longest_wait, last_write = max(ordeal.longest_wait, at - (last_write or at)), at
            elif (level, file) == ("E", "leaderelection"):
                ordeal.failures.append((at, text))
            ordeal.lost_leases += "failed to renew lease" in text
            ordeal.lists += "Listing and watching" in text
        return ordeal
