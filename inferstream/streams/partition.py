"""A partition, for as long as this worker owns it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING

from inferstream.formats.base import Format
from inferstream.streams.checkpoint import Checkpoint, Context
from inferstream.streams.ledger import Ledger
from inferstream.streams.ordering import Held
from inferstream.streams.tracks import inherit

PartitionKey = tuple[str, int]


class Route(NamedTuple):
    """How one topic is read."""

    formats: list[Format]
    models: dict[str, str]
    """For the name of each format, the model of a request that names none, or ""."""
    start: Callable[[int, bool], int] = lambda partition, is_added: OFFSET_BEGINNING
    """The first offset of a partition for which the group has committed none. It may raise `KafkaException`."""
    skips_history: bool = False
    """Whether `start` must be told if the partition was added since the group began."""
    end: Mapping[int, int] | None = None
    """For a bounded run, the offset before which each partition ends."""


class Partition:
    """The reader's thread moves `position` and the writer's keeps the `ledger`. After a rewind there is a new one."""

    def __init__(self, key: PartitionKey, route: Route, checkpoint: Checkpoint, context: Context) -> None:
        """`checkpoint` is where the last owner stopped, and `context` is for this one's commits."""
        self.key, self.formats, self.topic_id = key, route.formats, context.topic_id
        self.end = None if route.end is None else route.end.get(key[1], 0)
        inherited = inherit(checkpoint, route.models)
        self.ledger = Ledger[Held](Checkpoint(inherited.read, inherited.backlogs, context))
        self.old_ledgers: list[Ledger[Held]] = []
        """Those of deleted topics of the same name. Their requests are still answered, with nothing to commit."""
        self.position = inherited.offset
        """The next offset to read."""
        self.last_seen = (-1, -1)
        """The offset and timestamp of the last record taken or, while it is paused, of the next."""

    def __str__(self) -> str:
        return f"{self.key[0]}:{self.key[1]}"
