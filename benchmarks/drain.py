"""How fast a contender works off a backlog."""

import time
from dataclasses import dataclass

import numpy as np

from benchmarks.contenders import Contender, Deployment
from benchmarks.meter import Meter
from benchmarks.trial import Bench, Figures, checked_replies
from benchmarks.workloads import Workload
from inferstream.local.process import Process

PATIENCE = 60


@dataclass(frozen=True)
class Drain:
    """Nothing reads the replies until the contender has stopped: the broker's timestamps tell how fast they came.

    The figures are those of the middle 80% of the replies, which leaves out start-up, joining the group and the tail.
    """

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
                meter.watch(0.3)  # the markers of transactions count as records, so a few replies may be on their way
            times = np.sort(checked_replies(deployment, count))
        start, end = times[count // 10], times[-count // 10]
        answered = np.count_nonzero((start < times) & (times <= end))
        seconds, cpu_seconds = max(end - start, 1e-3), max(meter.cpu_seconds(start, end), 1e-3)
        return {
            "rate": answered / seconds,
            "per_cpu": answered / cpu_seconds,
            "memory": meter.peak_mib,
            "window": seconds,
        }


def wait_for_replies(deployment: Deployment, process: Process, meter: Meter, count: int) -> None:
    seen, deadline = 0, time.monotonic() + PATIENCE
    while seen < count:
        was_running = process.running
        meter.watch(0.2)
        if (now := deployment.rig.count(deployment.replies, 4)) > seen:
            seen, deadline = now, time.monotonic() + PATIENCE
        elif not was_running or time.monotonic() > deadline:
            raise process.failure(f"stopped after {seen} of {count} replies")
