"""A partition, for as long as this worker owns it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING

from inferstream.formats.base import Format
from inferstream.streams.checkpoint import Checkpoint
from inferstream.streams.ledger import Ledger

PartitionKey = tuple[str, int]


class Route(NamedTuple):
    """How one topic is read."""

    formats: list[Format]
    start: Callable[[int, bool], int] = lambda partition, is_added: OFFSET_BEGINNING
    """The first offset of a partition for which the group has committed none. It may raise `KafkaException`."""
    end: Mapping[int, int] | None = None
    """For a bounded run, the offset before which each partition ends."""
    partitions: int = 0
    """How many the topic had when the worker started."""


class Partition:
    """The reader's thread moves `position` and the writer's keeps the `ledger`. After a rewind there is a new one."""

    def __init__(self, key: PartitionKey, route: Route, checkpoint: Checkpoint) -> None:
        self.key, self.formats = key, route.formats
        self.end = None if route.end is None else route.end.get(key[1], 0)
        names = {format.name for format in route.formats}
        if not all(track.partition("/")[0] in names for track in checkpoint.backlogs):
            # Those requests now belong to other tracks, and would pass for answered.
            checkpoint = Checkpoint(checkpoint.offset)
        self.ledger = Ledger(checkpoint)
        self.position = checkpoint.offset
        """The next offset to read."""
        self.last_seen = (-1, -1)
        """The offset and timestamp of the last record taken or, while it is paused, of the next."""

    def __str__(self) -> str:
        return f"{self.key[0]}:{self.key[1]}"


def track_name(format: Format, model: str | None) -> str:
    """It has the model as the request names it, which no change of the configuration can alter."""
    return f"{format.name}/{model or ''}"
