"""What a commit says: the lowest unanswered offset and, in its metadata, what is answered above that.

With the offset alone, one slow request would make the partition's next owner repeat every later reply.

The metadata is a prefix and then, in base64, the deflated backlogs followed by the `Context`. Version 0.2.0 wrote no
context and does not read past the backlogs, so the two can share a group during an upgrade.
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
_MAX_BYTES = (_MAX_METADATA - len(_PREFIX)) // 4 * 3 - 64
"""For the backlogs and the context. The rest is for framing."""
OFFSET_BYTES = 5
"""What one offset of a backlog can take."""


def track_bytes(name: str) -> int:
    """What a backlog can take, beside the offsets that it has `passed`."""
    return len(name.encode()) + 5 + OFFSET_BYTES


class Context(Struct, frozen=True, array_like=True):
    """What the offsets of a commit refer to. Ids and topics' names are given as digests."""

    cluster: int
    topic_id: int
    old_partitions: int
    """How many of the topic's partitions are older than the group's first commit on it."""
    formats: dict[str, str] | None
    """The names of the topic's formats, each with the model of a request that names none. None if they are too long."""
    other_ids: dict[int, int | None]
    """Of the worker's topics whose history is skipped, since the offsets of a topic are deleted with it."""


class Backlog(Struct, frozen=True):
    """The unanswered requests of one track: those at `passed`, and all from `start` on."""

    passed: frozenset[int]
    start: int


class Checkpoint(Struct, frozen=True):
    """Everything below `read` is answered, except for the `backlogs` of the tracks that are behind."""

    read: int
    backlogs: dict[str, Backlog] = {}
    context: Context | None = None

    @property
    def room(self) -> int:
        """The bytes that backlogs may take. A `Ledger` keeps within them."""
        return _MAX_BYTES - len(msgspec.msgpack.encode(self.context))

    @property
    def offset(self) -> int:
        return min((min(b.passed, default=b.start) for b in self.backlogs.values()), default=self.read)

    def is_answered(self, track: str, offset: int) -> bool:
        backlog = self.backlogs.get(track)
        if backlog is None:
            return offset < self.read
        return offset < backlog.start and offset not in backlog.passed

    def metadata(self) -> str:
        if not (self.backlogs or self.context):
            return ""
        first = self.offset
        # Differences between offsets are small, and compress well.
        steps = {
            track: [after - before for before, after in pairwise([first, *sorted(backlog.passed), backlog.start])]
            for track, backlog in self.backlogs.items()
        }
        packed = zlib.compress(msgspec.msgpack.encode((first, self.read, steps)), 1, wbits=-10)
        text = _PREFIX + base64.b64encode(packed + msgspec.msgpack.encode(self.context)).decode()
        if len(text) > _MAX_METADATA:  # Only backlogs that were inherited from version 0.2.0 can be too many.
            log.warning("%d models are behind on one partition, too many to commit; replies may repeat", len(steps))
            return Checkpoint(first, {}, self.context).metadata()
        return text

    @classmethod
    def parse(cls, offset: int, metadata: str | None) -> "Checkpoint":
        """Metadata that is not ours, or that outlived a reset of the offset, is ignored."""
        if not (metadata or "").startswith(_PREFIX):
            return cls(offset)
        inflater = zlib.decompressobj(wbits=-15)
        packed = inflater.decompress(base64.b64decode(str(metadata).removeprefix(_PREFIX)))
        first, read, steps = msgspec.msgpack.decode(packed, type=tuple[int, int, dict[str, list[int]]])
        if first != offset:
            return cls(offset)
        backlogs = {}
        for track, differences in steps.items():
            _, *passed, start = accumulate(differences, initial=first)
            backlogs[track] = Backlog(frozenset(passed), start)
        rest = inflater.unused_data
        return cls(read, backlogs, msgspec.msgpack.decode(rest, type=Context | None) if rest else None)
