"""The CPU time and memory of a process and its children."""

import re
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil


class Meter:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._tree = [self._root]
        self._samples: list[tuple[float, float]] = []
        self._peaks: dict[int, int] = {}
        self.watch()

    def watch(self, seconds: float = 0) -> None:
        """Takes a sample, and more for that long, or until the process has ended."""
        end = time.monotonic() + seconds
        with suppress(psutil.NoSuchProcess, OSError):
            self._tree = [self._root, *self._root.children(recursive=True)]
            for process in self._tree:
                for peak in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self._peaks[process.pid] = int(peak)
            while True:
                self._samples.append((time.time(), sum(sum(process.cpu_times()[:4]) for process in self._tree)))
                if time.monotonic() >= end:
                    return
                time.sleep(0.025)

    def figures(self, answered: int, start: float, end: float) -> dict[str, float]:
        """For that many requests, answered between two Unix times."""
        before, after = np.interp([start, end], *zip(*self._samples, strict=True))
        seconds, cpu_seconds = max(end - start, 1e-3), max(after - before, 1e-3)
        peak = sum(self._peaks.values()) / 1024
        return {"rate": answered / seconds, "per_cpu": answered / cpu_seconds, "memory": peak, "window": seconds}

    @property
    def resident_mib(self) -> float:
        return sum(process.memory_info().rss for process in self._tree) / 2**20
