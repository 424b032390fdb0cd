"""Which requests of a partition are unanswered, and which finished ones may be answered now. Pure.

- The requests of one partition, format and model form a track.
- A finished request is released unless an earlier one on its track with the same non-null key is not.
- So that a checkpoint stays small, at most `MAX_PASSED` requests of a partition are overtaken at a time. Beyond that
  a track keeps strictly to its order.
- A checkpoint must name each track that is behind, and has only so much room. If not all fit, the horizon is the first
  unanswered request of the first that does not. Nothing beyond it is released, so no checkpoint has to look past it.
- A checkpoint counts a request as answered from its release. It may be committed only once the broker has
  acknowledged every reply that was released before it was taken.
- Offsets may have holes. A ledger lasts for one assignment, and once closed releases nothing.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from inferstream.schemas.job import Job
from inferstream.streams.checkpoint import OFFSET_BYTES, Backlog, Checkpoint, track_bytes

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

    @property
    def head(self) -> Job:
        """Its first unreleased job."""
        return (self.passed or self.queue)[0]

    def release_held(self, released: list[Job], most_passed: int, horizon: float = math.inf) -> None:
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
        while queue and len(released) - before < self.held and queue[0].record.offset() < horizon:
            if queue[0].is_held and not blocked and not skipped:
                released.append(queue.popleft())
            elif skipped and ledger.passed + len(self.passed) + len(skipped) > most_passed:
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
        self.is_crowded = False
        """Whether a checkpoint may not have room for all tracks."""
        self.blocking: set[str] = set()
        """The models for whose requests finished ones wait at the horizon."""
        self._tracks: dict[str, Track] = {}
        self._room, self._track_bytes = inherited.room, 0
        self._inherited_bytes = sum(map(track_bytes, inherited.backlogs))
        self._least_horizon = inherited.read

    def admit(self, name: str, format: Any, jobs: list[Job]) -> None:
        """Adds jobs to a track, in order. They are those that `inherited` does not count as answered."""
        track = self._tracks.get(name) or Track(self, name, format)
        for job in jobs:
            job.track = track
        if self.is_closed:
            return
        if name not in self._tracks:
            self._tracks[name] = track
            self._track_bytes += track_bytes(name)
            self.is_crowded = self._track_bytes > self._free_bytes()
        track.queue.extend(jobs)
        if backlog := self.inherited.backlogs.get(name):
            while track.queue and track.queue[0].record.offset() < backlog.start:
                track.passed.append(track.queue.popleft())

    def release(self, touched: Iterable[Track], released: list[Job]) -> None:
        """Adds the jobs to `released` that may be answered now that some of the `touched` tracks' are finished."""
        if not self.is_crowded:
            most_passed = self._most_passed(self._track_bytes)
            for track in touched:
                track.release_held(released, most_passed)
            return
        before = -1
        while before < len(released):
            before, (horizon, behind) = len(released), self._horizon()
            most_passed = self._most_passed(sum(track_bytes(track.name) for track in behind))
            at_horizon = [track for track in self._tracks.values() if track.head.record.offset() == horizon]
            self.blocking = {track.head.model for track in behind + at_horizon if not track.head.is_held}
            for track in behind:
                if track.held:
                    track.release_held(released, most_passed, horizon)
            # The jobs of one record cross it together, which takes no room.
            if at_horizon and all(track.head.is_held for track in at_horizon):
                self._least_horizon = int(horizon) + 1
                for track in at_horizon:
                    track.release_held(released, most_passed, horizon + 1)
        self.is_crowded = horizon < math.inf
        if not (self.is_crowded and any(track.held for track in self._tracks.values())):
            self.blocking = set()

    def checkpoint(self) -> Checkpoint:
        read, backlogs = int(min(max(self.read, self.inherited.read), self._horizon()[0])), {}
        for name in self._tracks.keys() | (self.inherited.backlogs.keys() if self.read < self.inherited.read else ()):
            unread = self.inherited.backlogs.get(name, Backlog(frozenset(), read))
            passed = {offset for offset in unread.passed if offset >= self.read}
            start = max(unread.start, self.read)
            if track := self._tracks.get(name):
                passed.update(job.record.offset() for job in track.passed)
                start = track.queue[0].record.offset() if track.queue else start
            if passed or start < read:
                backlogs[name] = Backlog(frozenset(passed), min(start, read))
        return Checkpoint(read, backlogs, self.inherited.context)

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

    def _horizon(self) -> tuple[float, list[Track]]:
        """Forgets the tracks that are empty. Returns the horizon, and the tracks that begin before it."""
        self._tracks = {name: track for name, track in self._tracks.items() if track.passed or track.queue}
        self._track_bytes = sum(map(track_bytes, self._tracks))
        if self.read >= self.inherited.read:
            self.passed = sum(len(track.passed) for track in self._tracks.values())
        free = self._free_bytes()
        heads = {track: track.head.record.offset() for track in self._tracks.values()}
        for track in sorted(heads, key=heads.__getitem__) if self._track_bytes > free else ():
            free -= track_bytes(track.name)
            if free < 0:
                horizon = self._least_horizon = max(self._least_horizon, heads[track])
                return horizon, [track for track, head in heads.items() if head < horizon]
        return math.inf, list(heads)

    def _free_bytes(self) -> int:
        """A checkpoint's room for the tracks that have been read."""
        unread = self._inherited_bytes if self.read < self.inherited.read else 0
        return self._room - unread - OFFSET_BYTES * self.passed

    def _most_passed(self, taken_bytes: int) -> int:
        return min(MAX_PASSED, self.passed + (self._free_bytes() - taken_bytes) // OFFSET_BYTES)


def _head(queue: deque[Job]) -> list[Job]:
    try:
        return [queue[0]]
    except IndexError:
        return []


def finish(jobs: Iterable[Job]) -> tuple[list[Job], list[Job]]:
    """Records that jobs are finished. Returns those to answer now, in order, and those whose ledger is closed."""
    released: list[Job] = []
    dropped: list[Job] = []
    touched: dict[Ledger, set[Track]] = defaultdict(set)
    for job in jobs:
        track = job.track
        queue = track.queue
        if queue and queue[0] is job and not track.held and not track.passed and not track.ledger.is_crowded:
            released.append(queue.popleft())
        elif track.ledger.is_closed:
            dropped.append(job)
        else:
            job.is_held = True
            track.held += 1
            touched[track.ledger].add(track)
    for ledger, tracks in touched.items():
        ledger.release(tracks, released)
    return released, dropped
