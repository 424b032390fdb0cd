"""How fast a contender works off a backlog.

Nothing reads the replies until the contender has stopped: the broker's timestamps tell how fast they came.
"""

import os
import signal
import time
from dataclasses import dataclass

import numpy as np

from benchmarks.contenders import Contender, Deployment
from benchmarks.meter import Meter
from benchmarks.trial import Bench, Figures, checked_replies, fill
from benchmarks.workloads import Workload
from inferstream.local.process import Process

PATIENCE = 60


@dataclass(frozen=True)
class Drain:
    """Measures about the middle 80% of the replies, which leaves out start-up, joining the group and the tail."""

    workload: Workload
    contender: Contender
    share: float = 1
    """How much of the backlog it gets, so that slow and fast contenders run for similar times."""

    def __call__(self, bench: Bench) -> Figures:
        count = bench.scaled(self.workload.count * self.share)
        with bench.deploy(self.workload, count) as deployment:
            with self.contender.run(deployment) as process:
                meter = Meter(process.pid)
                wait_for_replies(deployment, process, meter, 1)
                with bench.profiling(process.pid):
                    wait_for_replies(deployment, process, meter, count)
            times = np.sort(checked_replies(deployment, count))
        first, last = _before_pause(times, 0.1), _before_pause(times, 0.9)
        return self.figures(bench, meter, last - first, times[first], times[last])

    def figures(self, bench: Bench, meter: Meter, answered: int, start: float, end: float) -> Figures:
        return meter.figures(answered, start, end)


def _before_pause(times: np.ndarray, near: float) -> int:
    """Replies come in bursts, and a window that cut one in two would count work that was done outside it."""
    low, high = int(len(times) * (near - 0.04)), int(len(times) * (near + 0.04))
    return low + int(np.diff(times[low : high + 2]).argmax())


class BusyDrain(Drain):
    """Adds what the model's own log of its calls says."""

    def figures(self, bench: Bench, meter: Meter, answered: int, start: float, end: float) -> Figures:
        began, ended, rows = np.loadtxt(bench.rig.folder / "models" / self.workload.model.name / "calls.txt", ndmin=2).T
        busy = ended.clip(start, end) - began.clip(start, end)
        return meter.figures(answered, start, end) | {
            "busy": 100 * busy.sum() / (end - start),
            "batch": rows[busy > 0].mean(),
        }


class RowDrain(Drain):
    """Adds the rows a second."""

    def __call__(self, bench: Bench) -> Figures:
        figures = super().__call__(bench)
        return figures | {"rows": figures["rate"] * getattr(self.workload, "rows", 1)}


class Release(Drain):
    """For a rival that skips what was sent before it started: the backlog builds up while the contender is frozen.

    It measures from the thaw to the last reply.
    """

    def __call__(self, bench: Bench) -> Figures:
        count = bench.scaled(self.workload.count * self.share)
        with bench.deploy(self.workload) as deployment:
            with self.contender.run(deployment) as process:
                self.contender.wait_ready(deployment, process)
                meter = Meter(process.pid)
                meter.watch(1)
                os.kill(process.pid, signal.SIGSTOP)
                fill(deployment, count)
                meter.watch()
                start = time.time()
                os.kill(process.pid, signal.SIGCONT)
                with bench.profiling(process.pid):
                    wait_for_replies(deployment, process, meter, count)
            return meter.figures(count, start, checked_replies(deployment, count).max())


def wait_for_replies(deployment: Deployment, process: Process, meter: Meter, count: int) -> None:
    seen, deadline = 0, time.monotonic() + PATIENCE
    while True:
        was_running = process.running
        meter.watch(0.2)
        now = deployment.rig.count(deployment.replies, 4)
        # The markers of transactions count as records, so reaching `count` is not enough: it must have come to rest.
        if now >= count and (now == seen or count == 1):
            return
        if now > seen:
            seen, deadline = now, time.monotonic() + PATIENCE
        elif not was_running or time.monotonic() > deadline:
            raise process.failure(f"stopped after {seen} of {count} replies")
