"""What a commit says: the lowest unanswered offset and, in its metadata, what is answered above that.

With the offset alone, one slow request would make the partition's next owner repeat every later reply.
"""

import base64
import logging
import zlib
from itertools import accumulate, pairwise

import msgspec
from msgspec import Struct

log = logging.getLogger(__name__)

_PREFIX = "inferstream1:"
_MAX_METADATA = 4096  # the broker's default `offset.metadata.max.bytes`


class Backlog(Struct, frozen=True):
    """The unanswered requests of one track: those at `passed`, and all from `start` on."""

    passed: frozenset[int]
    start: int


class Checkpoint(Struct, frozen=True):
    """Everything below `read` is answered, except for the `backlogs` of the tracks that are behind."""

    read: int
    backlogs: dict[str, Backlog] = {}

    @property
    def offset(self) -> int:
        return min((min(b.passed, default=b.start) for b in self.backlogs.values()), default=self.read)

    def is_answered(self, track: str, offset: int) -> bool:
        backlog = self.backlogs.get(track)
        if backlog is None:
            return offset < self.read
        return offset < backlog.start and offset not in backlog.passed

    def metadata(self) -> str:
        if not self.backlogs:
            return ""
        first = self.offset
        # Differences between offsets are small, and compress well.
        steps = {
            track: [after - before for before, after in pairwise([first, *sorted(backlog.passed), backlog.start])]
            for track, backlog in self.backlogs.items()
        }
        packed = zlib.compress(msgspec.msgpack.encode((first, self.read, steps)), 1, wbits=-10)
        text = _PREFIX + base64.b64encode(packed).decode()
        if len(text) > _MAX_METADATA:
            log.warning("%d models are behind on one partition, too many to commit; replies may repeat", len(steps))
            return ""
        return text

    @classmethod
    def parse(cls, offset: int, metadata: str | None) -> "Checkpoint":
        """Metadata that is not ours, or that outlived a reset of the offset, is ignored."""
        if not (metadata or "").startswith(_PREFIX):
            return cls(offset)
        packed = zlib.decompress(base64.b64decode(str(metadata).removeprefix(_PREFIX)), wbits=-15)
        first, read, steps = msgspec.msgpack.decode(packed, type=tuple[int, int, dict[str, list[int]]])
        if first != offset:
            return cls(offset)
        backlogs = {}
        for track, differences in steps.items():
            _, *passed, start = accumulate(differences, initial=first)
            backlogs[track] = Backlog(frozenset(passed), start)
        return cls(read, backlogs)
