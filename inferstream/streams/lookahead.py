"""Finds out whom a stalled model holds up, by reading on past the place where its partition has paused.

What is read here is thrown away. A model's requests are given up only for the sake of one that could be answered.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from weakref import WeakKeyDictionary

from confluent_kafka import OFFSET_BEGINNING, KafkaError, Message

from inferstream.formats.base import NotNow, Reading
from inferstream.pipeline.lane import Lane
from inferstream.pipeline.outages import Outages
from inferstream.schemas.batch import Record
from inferstream.schemas.columns import groups, pick
from inferstream.streams.fetcher import Fetcher, by_partition
from inferstream.streams.ordering import records_of
from inferstream.streams.partition import Partition

log = logging.getLogger(__name__)


class _Search:
    def __init__(self, partition: Partition) -> None:
        self.cursor = copy(partition)
        """Its `position` is how far the search has come."""
        self.last_offsets: dict[Lane, int] = {}


class Lookahead:
    """The reader's thread alone calls it. It has a connection only while it searches."""

    def __init__(
        self,
        outages: Outages,
        connect: Callable[[], Fetcher],
        read: Callable[[Partition, Sequence[Record]], list[Reading]],
    ) -> None:
        self._outages, self._connect, self._read = outages, connect, read
        self._searches = WeakKeyDictionary[Partition, _Search]()
        self._fetcher: Fetcher | None = None

    def advance(self, paused: Mapping[Partition, str]) -> None:
        """Takes one step. `paused` has the model that each partition waits for."""
        stalled = {partition: model for partition, model in paused.items() if self._outages.is_stalled(model)}
        if not stalled:
            return self.close()
        open_searches = {}
        for partition, model in stalled.items():
            search = self._searches.setdefault(partition, _Search(partition))
            behind = [lane for lane, offset in search.last_offsets.items() if offset >= partition.position]
            if lane := next(filter(self._outages.could_serve, behind), None):
                self._outages.make_way(model, lane)
            else:
                search.cursor.position = max(search.cursor.position, partition.position)
                open_searches[partition.key] = search
        self._fetcher = fetcher = self._fetcher or self._connect()
        cursors = [search.cursor for search in open_searches.values()]
        fetcher.stop([cursor for cursor in fetcher.partitions.values() if cursor not in cursors])
        fetcher.start([cursor for cursor in cursors if cursor.key not in fetcher.partitions])
        messages = fetcher.read(0)
        for key, rows in groups([(message.topic(), message.partition()) for message in messages]).items():
            if key in open_searches:
                self._note(open_searches[key], pick(messages, rows), fetcher)

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()
            self._fetcher = None

    def _note(self, search: _Search, messages: Sequence[Message], fetcher: Fetcher) -> None:
        for _, records in by_partition([message for message in messages if not message.error()]):
            try:
                tracks = self._read(search.cursor, records)
            except NotNow:
                return fetcher.stop([search.cursor])
            for requests, _ in map(Reading.split, tracks):
                for version, rows in groups(requests.versions).items():
                    lane, last = self._outages.lane_of(requests.models[0], version), records_of(requests)[rows[-1]]
                    search.last_offsets[lane] = max(last.offset(), search.last_offsets.get(lane, 0))
            search.cursor.position = records[-1].offset() + 1
        events = {error.code() for error in map(Message.error, messages) if error}
        if KafkaError._AUTO_OFFSET_RESET in events:
            fetcher.stop([search.cursor])
            search.cursor.position = OFFSET_BEGINNING
            fetcher.start([search.cursor])
        elif KafkaError._PARTITION_EOF in events and not any(map(self._outages.could_serve, search.last_offsets)):
            log.warning("Partition %s goes on waiting for a model that is down, which holds up no other", search.cursor)
