"""Commands, daemons, and waiting for conditions."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

REPOSITORY = Path(__file__).resolve().parents[3]
DIST = REPOSITORY / "dist"
LIFELINE = DIST / "kube-lifeline"
KUBE_BIN = Path(os.environ["KUBE_BIN"])
OLD_KUBE_BIN = Path(os.environ["OLD_KUBE_BIN"])


def attempt(*command: object, stdin: str = "", timeout: float = 90) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)


def run(*command: object, stdin: str = "", timeout: float = 90) -> str:
    result = attempt(*command, stdin=stdin, timeout=timeout)
    if result.returncode != 0:
        raise RuntimeError(f"{result.args} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 30, every: float = 0.1) -> T:
    """Gives the first true value. A failed command or connection counts as "not yet"."""
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except (OSError, RuntimeError) as error:
            last = error
        time.sleep(every)
    raise TimeoutError(f"no {what} in {seconds} s; last error: {last}")


class Daemon:
    """A process that we started, with its output in a file."""

    def __init__(self, log: Path, *command: object) -> None:
        self.log = log
        with log.open("ab") as output:
            words = [str(word) for word in command]
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def send(self, number: int) -> None:
        self.process.send_signal(number)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def stop(self, number: int = signal.SIGKILL) -> None:
        self.send(number)
        self.process.wait(timeout=90)

    def pids(self) -> list[int]:
        """Its own and its children's."""
        pid = self.process.pid
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

    def cpu_seconds(self) -> float:
        threads = [thread for pid in self.pids() for thread in Path(f"/proc/{pid}/task").iterdir()]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def kibibytes(self, kind: str) -> int:
        """`kind` is a row of smaps_rollup, such as Rss or Pss."""
        lines = [line for pid in self.pids() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))
