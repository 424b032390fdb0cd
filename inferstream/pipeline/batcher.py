"""The requests that wait for one model. Pure: callers bring their own lock.

There is no timer. Whoever has a free slot takes what is there, so batches are small when it is quiet and full when it
is not. Those who submit jobs, told apart by their sinks, take turns, so that an HTTP call does not wait behind
a topic's backlog.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain

from inferstream.schemas.footprint import COPIES
from inferstream.schemas.job import Job, size_of

_RECALLED = object()


class Batcher:
    def __init__(self) -> None:
        self._turns: dict[object, deque[Job]] = {}
        """New jobs by sink, and those that were recalled. In the order of their turns; none is empty."""
        self._returned: deque[Job] = deque()
        self._aside: deque[Job] = deque()

    def __len__(self) -> int:
        # Other threads ask without the lock.
        return sum(map(len, list(self._turns.values()))) + len(self._returned) + len(self._aside)

    def __iter__(self) -> Iterator[Job]:
        return chain(self._returned, self._aside, *self._turns.values())

    @property
    def aside(self) -> int:
        return len(self._aside)

    def add(self, jobs: list[Job]) -> None:
        """They must have the same sink."""
        if jobs:
            self._turns.setdefault(jobs[0].sink, deque()).extend(jobs)

    def is_filling(self, count: int) -> bool:
        """Whether all that waits is new, for one sink, and less than a batch."""
        return len(self._turns) == 1 and _RECALLED not in self._turns and not self._returned and len(self) < count

    def put_back(self, jobs: Iterable[Job]) -> None:
        """Returns jobs that were taken before. They go first, since finished ones may be waiting for them."""
        self._returned.extend(jobs)

    def set_aside(self, jobs: Iterable[Job]) -> None:
        """Returns jobs that are not to be taken until they are recalled."""
        self._aside.extend(jobs)

    def recall(self, count: int | None = None) -> None:
        """Lets the jobs that were set aside first, or all of them, take turns with the new ones."""
        for _ in range(len(self._aside) if count is None else min(count, len(self._aside))):
            self._turns.setdefault(_RECALLED, deque()).append(self._aside.popleft())

    def take(self, count: int, room: int, bytes_each: int, *, may_start_new: bool) -> tuple[list[Job], int]:
        """Takes up to `count` jobs, and at least one, that can be worked on in `room` bytes; says how many it needs."""
        if self._returned or not self._turns:
            return _take(self._returned, count, room, bytes_each)
        turn = next(iter(self._turns)) if may_start_new else _RECALLED
        queue = self._turns.pop(turn, deque())
        taken = _take(queue, count, room, bytes_each)
        if queue:
            self._turns[turn] = queue
        return taken

    def remove(self, condition: Callable[[Job], bool]) -> list[Job]:
        removed = []
        for queue in (self._returned, self._aside, *self._turns.values()):
            if matches := list(filter(condition, queue)):
                gone = set(matches)
                kept = [job for job in queue if job not in gone]
                queue.clear()
                queue.extend(kept)
                removed += matches
        self._turns = {turn: queue for turn, queue in self._turns.items() if queue}
        return removed


def _take(queue: deque[Job], count: int, room: int, bytes_each: int) -> tuple[list[Job], int]:
    jobs = [queue.popleft() for _ in range(min(count, len(queue)))]
    needed = bytes_each * len(jobs) + COPIES * size_of(jobs)
    if needed > room and jobs:
        totals = list(accumulate(bytes_each + COPIES * job.size for job in jobs))
        fitting = max(1, bisect_right(totals, room))
        queue.extendleft(reversed(jobs[fitting:]))
        return jobs[:fitting], totals[fitting - 1]
    return jobs, needed
