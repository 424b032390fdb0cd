"""The CPU time and memory of a process and its children, and its profile."""

import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil


class Meter:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._tree = [self._root]
        self._samples: list[tuple[float, float]] = []
        self._peaks: dict[int, int] = {}

    def watch(self, seconds: float) -> None:
        """Takes samples for that long, or until the process has ended."""
        end = time.monotonic() + seconds
        with suppress(psutil.NoSuchProcess, OSError):
            self._tree = [self._root, *self._root.children(recursive=True)]
            for process in self._tree:
                for peak in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self._peaks[process.pid] = int(peak)
            while time.monotonic() < end:
                time.sleep(0.025)
                self._samples.append((time.time(), sum(sum(process.cpu_times()[:4]) for process in self._tree)))

    def cpu_seconds(self, start: float, end: float) -> float:
        before, after = np.interp([start, end], *zip(*self._samples, strict=True))
        return float(after - before)

    @property
    def peak_mib(self) -> float:
        return sum(self._peaks.values()) / 1024

    @property
    def resident_mib(self) -> float:
        return sum(process.memory_info().rss for process in self._tree) / 2**20


@contextmanager
def profiled(pid: int, stacks: Path) -> Iterator[None]:
    """Writes the stacks of the threads that are running, as speedscope reads them, and prints the hottest lines."""
    stacks.parent.mkdir(parents=True, exist_ok=True)
    spy = Path(sys.executable).with_name("py-spy")
    options = ["--pid", str(pid), "--output", stacks, "--format", "raw", "--rate", "200", "--threads", "--nonblocking"]
    with subprocess.Popen([spy, "record", *options], stdout=subprocess.DEVNULL) as recorder:
        try:
            yield
        finally:
            recorder.send_signal(signal.SIGINT)
    lines: Counter[str] = Counter()
    for row in stacks.read_text().splitlines():
        stack, samples = row.rsplit(" ", 1)
        thread, *frames = stack.split(";")
        name = re.sub(r"[-_\d]+$", "", thread.rpartition(": ")[2])
        lines[f"{name:20.20} {frames[-1] if frames else ''}"] += int(samples)
    for line, samples in lines.most_common(25):
        print(f"{samples / lines.total():8.1%} {line}", file=sys.stderr)
    print(f"{lines.total()} samples are in {stacks}", file=sys.stderr)
