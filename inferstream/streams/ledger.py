"""Which requests of a partition are unanswered, and which finished ones may be answered now. Pure.

- The requests of one partition, format and model form a track.
- A finished request is released unless an earlier one on its track with the same non-null key is not.
- So that a checkpoint stays small, at most `MAX_PASSED` requests of a partition are overtaken at a time. Beyond that
  a track keeps strictly to its order.
- A checkpoint counts a request as answered from its release. It may be committed only once the broker has
  acknowledged every reply that was released before it was taken.
- Offsets may have holes. A ledger lasts for one assignment, and once closed releases nothing.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from inferstream.schemas.job import Job
from inferstream.streams.checkpoint import Backlog, Checkpoint

MAX_PASSED = 300


class Track:
    __slots__ = ("format", "held", "ledger", "name", "passed", "queue")

    def __init__(self, ledger: "Ledger", name: str, format: Any) -> None:
        self.ledger, self.name, self.format = ledger, name, format
        self.passed: list[Job] = []
        """Unreleased jobs that a later one has overtaken."""
        self.queue: deque[Job] = deque()
        """The later jobs, none of which is released."""
        self.held = 0
        """How many of both are finished."""

    def release_held(self, released: list[Job]) -> None:
        before, queue, ledger = len(released), self.queue, self.ledger
        blocked: set[bytes | None] = set()

        def is_due(job: Job) -> bool:
            if job.is_held and job.key not in blocked:
                released.append(job)
                return True
            if job.key is not None:
                blocked.add(job.key)
            return False

        ledger.passed -= len(self.passed)
        self.passed = [job for job in self.passed if not is_due(job)]
        skipped: list[Job] = []
        while queue and len(released) - before < self.held:
            if queue[0].is_held and not blocked and not skipped:
                released.append(queue.popleft())
            elif skipped and ledger.passed + len(self.passed) + len(skipped) > MAX_PASSED:
                break
            elif is_due(job := queue.popleft()):
                self.passed += skipped
                skipped.clear()
            else:
                skipped.append(job)
        queue.extendleft(reversed(skipped))
        ledger.passed += len(self.passed)
        self.held -= len(released) - before


class Ledger:
    def __init__(self, inherited: Checkpoint) -> None:
        self.inherited = inherited
        """Where the last owner stopped. What it says of offsets not yet read again still holds."""
        self.read = inherited.offset
        self.passed = sum(len(backlog.passed) for backlog in inherited.backlogs.values())
        self.is_closed = False
        self._tracks: dict[str, Track] = {}

    def admit(self, name: str, format: Any, jobs: list[Job]) -> None:
        """Adds jobs to a track, in order. They are those that `inherited` does not count as answered."""
        track = self._tracks.get(name) or Track(self, name, format)
        for job in jobs:
            job.track = track
        if self.is_closed:
            return
        self._tracks[name] = track
        track.queue.extend(jobs)
        if backlog := self.inherited.backlogs.get(name):
            while track.queue and track.queue[0].record.offset() < backlog.start:
                track.passed.append(track.queue.popleft())

    def checkpoint(self) -> Checkpoint:
        self._tracks = {name: track for name, track in self._tracks.items() if track.passed or track.queue}
        read, backlogs = max(self.read, self.inherited.read), {}
        for name in self._tracks.keys() | (self.inherited.backlogs.keys() if self.read < read else ()):
            unread = self.inherited.backlogs.get(name, Backlog(frozenset(), read))
            passed = {offset for offset in unread.passed if offset >= self.read}
            start = max(unread.start, self.read)
            if track := self._tracks.get(name):
                passed.update(job.record.offset() for job in track.passed)
                start = track.queue[0].record.offset() if track.queue else start
            if passed or start < read:
                backlogs[name] = Backlog(frozenset(passed), start)
        return Checkpoint(read, backlogs)

    def oldest(self) -> list[Job]:
        """The first unanswered job of each track. Any thread may ask."""
        return [job for track in list(self._tracks.values()) for job in track.passed[:1] or _head(track.queue)]

    def close(self) -> list[Job]:
        """Returns the finished jobs that will now never be released."""
        self.is_closed = True
        held = [job for track in self._tracks.values() for job in (*track.passed, *track.queue) if job.is_held]
        for track in self._tracks.values():
            track.passed.clear()
            track.queue.clear()
        self._tracks.clear()
        return held


def _head(queue: deque[Job]) -> list[Job]:
    try:
        return [queue[0]]
    except IndexError:
        return []


def finish(jobs: Iterable[Job]) -> tuple[list[Job], list[Job]]:
    """Records that jobs are finished. Returns those to answer now, in order, and those whose ledger is closed."""
    released: list[Job] = []
    dropped: list[Job] = []
    touched: set[Track] = set()
    for job in jobs:
        track = job.track
        queue = track.queue
        if queue and queue[0] is job and not track.held and not track.passed:
            released.append(queue.popleft())
        elif track.ledger.is_closed:
            dropped.append(job)
        else:
            job.is_held = True
            track.held += 1
            touched.add(track)
    for track in touched:
        track.release_held(released)
    return released, dropped
