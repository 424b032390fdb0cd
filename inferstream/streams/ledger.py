"""Which requests of a partition are unanswered, and which finished ones may be answered now. Pure.

- The requests of one partition, format and model form a track.
- A finished request is due unless an earlier one on its track with the same non-null key is unanswered.
- So that a checkpoint stays small, at most `MAX_PASSED` requests of a partition are overtaken at a time. Beyond that
  a track keeps strictly to its order.
- A checkpoint must name each track that is behind, and has only so much room. If not all fit, the horizon is the first
  unanswered request of the first that does not. Nothing beyond it is due, so no checkpoint has to look past it.
- A checkpoint counts a request as answered from when it was due. It may be committed only once the broker has
  acknowledged the replies to all of those.
- Offsets may have holes. A ledger lasts for one assignment, and once it is closed nothing is due.
"""

import math
from collections.abc import Sequence
from operator import is_
from typing import Generic, TypeVar

from inferstream.schemas.batch import Record
from inferstream.streams.checkpoint import OFFSET_BYTES, Backlog, Checkpoint, track_bytes

MAX_PASSED = 300

H = TypeVar("H")
"""What a ledger holds for a finished request until it is due."""


class _Track(Generic[H]):
    def __init__(self, name: str, model: str) -> None:
        self.name, self.model = name, model
        self.passed: list[Record] = []
        """Unanswered requests that a later one has overtaken."""
        self.queue: list[Record] = []
        """The later requests, none of which is answered."""
        self.held: dict[int, H] = {}
        """Those of both that are finished, by offset."""

    @property
    def head(self) -> int:
        """The offset of its first unanswered request."""
        return (self.passed or self.queue)[0].offset()

    def take_due(self, most_passed: int, horizon: float) -> dict[int, H]:
        """`most_passed` is how many of its own requests may be overtaken."""
        due: dict[int, H] = {}
        held, blocked = self.held, set[bytes | None]()

        def take_if_due(record: Record) -> bool:
            offset, key = record.offset(), record.key()
            if offset in held and key not in blocked:
                due[offset] = held.pop(offset)
                return True
            if key is not None:
                blocked.add(key)
            return False

        passed = [record for record in self.passed if not take_if_due(record)]
        skipped: list[Record] = []
        end = 0
        for place, record in enumerate(self.queue):
            if not held or (skipped and len(passed) + len(skipped) > most_passed) or record.offset() >= horizon:
                break
            if take_if_due(record):
                passed += skipped
                skipped, end = [], place + 1
            else:
                skipped.append(record)
        self.passed = passed
        del self.queue[:end]
        return due


class Ledger(Generic[H]):
    def __init__(self, inherited: Checkpoint) -> None:
        self.inherited = inherited
        """Where the last owner stopped. What it says of offsets not yet read again still holds."""
        self.read = inherited.offset
        self.passed = sum(len(backlog.passed) for backlog in inherited.backlogs.values())
        self.is_closed = False
        self.blocking: set[str] = set()
        """The models for whose requests finished ones wait at the horizon."""
        self._is_crowded = False
        """Whether a checkpoint may not have room for all tracks."""
        self._tracks: dict[str, _Track[H]] = {}
        self._room, self._track_bytes = inherited.room, 0
        self._inherited_bytes = sum(map(track_bytes, inherited.backlogs))
        self._least_horizon = inherited.read

    def admit(self, name: str, model: str, records: Sequence[Record]) -> None:
        """Adds requests to a track, in order. They are those that `inherited` does not count as answered."""
        if self.is_closed:
            return
        if name not in self._tracks:
            self._tracks[name] = _Track(name, model)
            self._track_bytes += track_bytes(name)
            self._is_crowded = self._track_bytes > self._free_bytes()
        track, backlog = self._tracks[name], self.inherited.backlogs.get(name)
        if backlog and records[0].offset() < backlog.start:
            overtaken = [record for record in records if record.offset() < backlog.start]
            track.passed += overtaken
            records = records[len(overtaken) :]
        track.queue += records

    def finish_in_turn(self, name: str, records: Sequence[Record]) -> bool:
        """If these finished requests are the next of their track, and nothing waits for them, they are due at once."""
        track = self._tracks.get(name)
        if not track or track.held or track.passed or self._is_crowded or not all(map(is_, records, track.queue)):
            return False
        del track.queue[: len(records)]
        return True

    def finish(self, name: str, finished: dict[int, H]) -> list[dict[int, H]]:
        """Takes finished requests by offset. Returns those that are due now, in order, with a dict for each track."""
        track = self._tracks[name]
        track.held |= finished
        due = self._take_all_due() if self._is_crowded else [self._take_due(track, self._track_bytes, math.inf)]
        return list(filter(None, due))

    def checkpoint(self) -> Checkpoint:
        read, backlogs = int(min(max(self.read, self.inherited.read), self._horizon()[0])), {}
        for name in self._tracks.keys() | (self.inherited.backlogs.keys() if self.read < self.inherited.read else ()):
            unread = self.inherited.backlogs.get(name, Backlog(frozenset(), read))
            passed = {offset for offset in unread.passed if offset >= self.read}
            start = max(unread.start, self.read)
            if track := self._tracks.get(name):
                passed.update(record.offset() for record in track.passed)
                start = track.queue[0].offset() if track.queue else start
            if passed or start < read:
                backlogs[name] = Backlog(frozenset(passed), min(start, read))
        return Checkpoint(read, backlogs, self.inherited.context)

    def oldest(self) -> list[tuple[str, Record]]:
        """The first unanswered request of each track, with its model. Any thread may ask."""
        tracks = list(self._tracks.values())
        return [(track.model, record) for track in tracks for record in track.passed[:1] or track.queue[:1]]

    def close(self) -> set[H]:
        """Returns what it holds for finished requests, which will now never be due."""
        self.is_closed, tracks, self._tracks = True, self._tracks, {}
        return {each for track in tracks.values() for each in track.held.values()}

    def _take_due(self, track: _Track[H], taken_bytes: int, horizon: float) -> dict[int, H]:
        """`taken_bytes` are those that the tracks take of a checkpoint's room."""
        most = min(MAX_PASSED, self.passed + (self._free_bytes() - taken_bytes) // OFFSET_BYTES)
        elsewhere = self.passed - len(track.passed)
        due = track.take_due(most - elsewhere, horizon)
        self.passed = elsewhere + len(track.passed)
        return due

    def _take_all_due(self) -> list[dict[int, H]]:
        """Moves the horizon on for as long as that makes further requests due."""
        due: list[dict[int, H]] = []
        while True:
            horizon, behind = self._horizon()
            taken_bytes = sum(track_bytes(track.name) for track in behind)
            at_horizon = [track for track in self._tracks.values() if track.head == horizon]
            self.blocking = {track.model for track in behind + at_horizon if track.head not in track.held}
            found = [self._take_due(track, taken_bytes, horizon) for track in behind if track.held]
            # The requests of one record cross it together, which takes no room.
            if at_horizon and all(track.head in track.held for track in at_horizon):
                self._least_horizon = int(horizon) + 1
                found += [self._take_due(track, taken_bytes, horizon + 1) for track in at_horizon]
            if not any(found):
                break
            due += found
        self._is_crowded = horizon < math.inf
        if not (self._is_crowded and any(track.held for track in self._tracks.values())):
            self.blocking = set()
        return due

    def _horizon(self) -> tuple[float, list[_Track[H]]]:
        """Forgets the tracks that are empty. Returns the horizon, and the tracks that begin before it."""
        self._tracks = {name: track for name, track in self._tracks.items() if track.passed or track.queue}
        self._track_bytes = sum(map(track_bytes, self._tracks))
        if self.read >= self.inherited.read:
            self.passed = sum(len(track.passed) for track in self._tracks.values())
        free = self._free_bytes()
        heads = {track: track.head for track in self._tracks.values()}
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
