"""One measurement of one contender."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from benchmarks.checker import check
from benchmarks.contenders import Deployment
from benchmarks.profile import profiled
from benchmarks.rig import Record, Rig
from benchmarks.workloads import Workload

Figures = dict[str, float]
"""By the names in `report.METRICS`."""


@dataclass
class Bench(ExitStack):
    """What the trials of one case share. Leaving it deletes their backlogs."""

    rig: Rig
    scale: float
    minutes: float
    profile: Path | None = None
    """Where the profile of the next trial goes, if one is wanted."""
    _backlogs: dict[tuple[Workload, int], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        ExitStack.__init__(self)

    def scaled(self, count: float) -> int:
        return max(20, round(count * self.scale))

    @contextmanager
    def deploy(self, workload: Workload, backlog: int = 0, retention: int = -1) -> Iterator[Deployment]:
        """The model and topics for one run, with the first `backlog` requests waiting."""
        self.rig.load(workload.model)
        deployment = Deployment(self.rig, workload)
        is_shared = backlog and workload.shares_backlog
        with self.rig.topics(*deployment.replies, deployment.dead_letters, retention=retention), ExitStack() as own:
            if (workload, backlog) in self._backlogs:
                deployment.requests = self._backlogs[workload, backlog]
            else:
                topic = self.rig.topics(deployment.requests, partitions=workload.partitions, retention=retention)
                (self if is_shared else own).enter_context(topic)
                fill(deployment, backlog)
                if is_shared:
                    self._backlogs[workload, backlog] = deployment.requests
            yield deployment

    def profiling(self, pid: int) -> AbstractContextManager[None]:
        return profiled(pid, self.profile) if self.profile else nullcontext()


class Trial(Protocol):
    def __call__(self, bench: Bench) -> Figures: ...


def fill(deployment: Deployment, count: int) -> None:
    workload, replies = deployment.workload, deployment.replies[0]
    deployment.rig.fill(deployment.requests, (workload.record(n, replies) for n in range(count)), workload.compression)


def checked_replies(deployment: Deployment, count: int) -> np.ndarray:
    """Checks the replies, and gives the Unix time at which each was appended, by the number of its request."""
    positions = {topic: position for position, topic in enumerate(deployment.replies)}
    keys, times = [], []

    def replies() -> Iterator[tuple[int, Record]]:
        for message in deployment.rig.read(deployment.replies):
            keys.append(key := message.key())
            times.append(message.timestamp()[1])
            yield positions[message.topic()], Record(message.value(), key, message.headers())

    check(deployment.workload, count, replies())
    return np.array(times)[np.argsort([int(key[1:]) for key in keys])] / 1000
