"""The requests that wait for one model. Pure: callers bring their own lock.

There is no timer. Whoever has a free slot takes what is there, so batches are small when it is quiet and full when it
is not. Those who submit jobs, told apart by their sinks, take turns, so that an HTTP call does not wait behind
a topic's backlog.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from itertools import accumulate

from inferstream.schemas.job import Job, Sink, size_of

_COPIES = 3
"""How often a request's own bytes exist again while it is worked on: parsed, stacked and serialized."""


class Batcher:
    def __init__(self) -> None:
        self._new: dict[Sink, deque[Job]] = {}
        """In the order of their turns. None is empty."""
        self._returned: deque[Job] = deque()
        self._suspects: deque[Job] = deque()

    def __len__(self) -> int:
        return sum(map(len, self._new.values())) + len(self._returned) + len(self._suspects)

    def add(self, jobs: list[Job]) -> None:
        """They must have the same sink."""
        if jobs:
            self._new.setdefault(jobs[0].sink, deque()).extend(jobs)

    def is_filling(self, count: int) -> bool:
        """Whether all that waits is new, for one sink, and less than a batch."""
        return len(self._new) == 1 and not self._returned and len(self) < count

    def put_back(self, jobs: Iterable[Job]) -> None:
        """Returns jobs that were taken before. They go first, since finished ones may be waiting for them."""
        self._returned.extend(jobs)

    def set_aside(self, jobs: Iterable[Job]) -> None:
        """Returns jobs that failed for no one knows whose fault. They go last, so that others can show whose it was."""
        self._suspects.extend(jobs)

    def recall(self) -> None:
        """Lets the jobs that were set aside go first again."""
        self._returned.extend(self._suspects)
        self._suspects.clear()

    def take(self, count: int, room: int, bytes_each: int, *, may_start_new: bool) -> tuple[list[Job], int]:
        """Takes up to `count` jobs, and at least one, that can be worked on in `room` bytes; says how many it needs."""
        if self._returned or not (may_start_new and self._new):
            return _take(self._returned or self._suspects, count, room, bytes_each)
        queue = self._new.pop(sink := next(iter(self._new)))
        taken = _take(queue, count, room, bytes_each)
        if queue:
            self._new[sink] = queue
        return taken

    def remove(self, condition: Callable[[Job], bool]) -> list[Job]:
        removed = []
        for queue in (self._returned, self._suspects, *self._new.values()):
            if matches := list(filter(condition, queue)):
                gone = set(matches)
                kept = [job for job in queue if job not in gone]
                queue.clear()
                queue.extend(kept)
                removed += matches
        self._new = {sink: queue for sink, queue in self._new.items() if queue}
        return removed


def _take(queue: deque[Job], count: int, room: int, bytes_each: int) -> tuple[list[Job], int]:
    jobs = [queue.popleft() for _ in range(min(count, len(queue)))]
    needed = bytes_each * len(jobs) + _COPIES * size_of(jobs)
    if needed > room and jobs:
        totals = list(accumulate(bytes_each + _COPIES * job.size for job in jobs))
        fitting = max(1, bisect_right(totals, room))
        queue.extendleft(reversed(jobs[fitting:]))
        return jobs[:fitting], totals[fitting - 1]
    return jobs, needed
