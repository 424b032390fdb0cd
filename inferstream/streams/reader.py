"""The thread that turns records into requests, as fast as there is memory for them."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.formats.base import NotNow, Reading
from inferstream.formats.records import Records
from inferstream.pipeline import Pipeline
from inferstream.schemas.batch import Record, Requests, Sink
from inferstream.schemas.columns import groups
from inferstream.streams.fetcher import MOST_RECORDS, Fetcher, by_partition
from inferstream.streams.lookahead import Lookahead
from inferstream.streams.ordering import TrackTicket, records_of
from inferstream.streams.partition import Partition
from inferstream.streams.tracks import track_name
from inferstream.streams.watch import ClusterWatch
from inferstream.telemetry import metrics, watchdog

log = logging.getLogger(__name__)

_QUICKEST_RECREATION_SECONDS = 0.1


class Bookkeeper(Sink, Protocol):
    def admit(self, partition: Partition, position: int, tracks: Sequence[Requests]) -> None:
        """Takes what was read up to `position`, a batch for each track, before any of it can finish."""

    def catch_up(self, may_read: Callable[[], bool], timeout: float) -> None:
        """Writes on the caller's thread until all that is finished is written and `may_read` holds."""

    def carry_on(self) -> None:
        """Says that the caller of `catch_up` is about to wait, so that it must write on its own thread."""

    def restart(self, partition: Partition, offset: int | None) -> None:
        """Reads a partition anew if its topic was created again; else from `offset`, if its log was cut back."""


class Reader:
    """`open`, `close`, `renew` and `stop` may be called from any thread."""

    def __init__(self, fetcher: Fetcher, pipeline: Pipeline, watch: ClusterWatch) -> None:
        self._fetcher, self._pipeline, self._watch = fetcher, pipeline, watch
        self._known_moves, self._started_at = watch.moves, 0.0
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._paused: dict[Partition, Callable[[], bool]] = {}
        """Each with the test of whether it may go on."""
        self._full: dict[Partition, str] = {}
        """Those that are paused for want of memory, each with the model that has none."""
        self._lookahead = Lookahead(pipeline.outages, fetcher.another, self._read)
        self._is_stopping = False

    def open(self, partitions: list[Partition]) -> None:
        self._orders.put(partial(self._start, [p for p in partitions if p.end is None or p.position < p.end]))

    def close(self, partitions: list[Partition]) -> None:
        self._orders.put(partial(self._close, partitions))

    def renew(self) -> None:
        self._orders.put(self._fetcher.renew)

    def stop(self) -> None:
        self._is_stopping = True

    def run(self, writer: Bookkeeper) -> None:
        self._writer = writer
        while not self._is_stopping:
            watchdog.beat()
            while not self._orders.empty():
                self._orders.get()()
            if resumed := [partition for partition, may_go_on in self._paused.items() if may_go_on()]:
                self._paused = {partition: test for partition, test in self._paused.items() if partition not in resumed}
                self._start(resumed)
            self._full = {partition: model for partition, model in self._full.items() if partition in self._paused}
            self._lookahead.advance(self._full)
            if self._known_moves != self._watch.moves:
                self._known_moves = self._watch.moves
                self._fetcher.renew()
            # Not for long: bad requests and deadlines may lie behind a slow model.
            writer.catch_up(self._pipeline.has_demand, 0.25)
            messages = self._fetcher.read(0)
            if not messages:
                writer.carry_on()
                messages = self._fetcher.read(0.05)
            if messages:
                self._watch.confirm(self._started_at - _QUICKEST_RECREATION_SECONDS)
            self._check_ids()
            began = time.perf_counter()
            self._sort(messages)
            if messages:
                metrics.spent("read", time.perf_counter() - began)
        writer.carry_on()
        self._lookahead.close()
        self._fetcher.close()

    def _start(self, partitions: list[Partition]) -> None:
        self._fetcher.start(partitions)
        self._started_at = time.monotonic()

    def _check_ids(self) -> None:
        """Stops the partitions whose topics have been deleted, before a record of a new topic is taken for theirs."""
        ids = self._watch.ids
        for partition in [p for p in self._fetcher.partitions.values() if ids.get(p.key[0], p.topic_id) != p.topic_id]:
            topic = partition.key[0]
            if ids[topic] is None:
                log.warning("The topic %s has been deleted; its partitions wait for it to be created again", topic)
                self._pause(partition, partial(self._exists, topic))
            else:
                self._fetcher.stop([partition])
                self._writer.restart(partition, None)

    def _exists(self, topic: str) -> bool:
        return self._watch.ids[topic] is not None

    def _close(self, partitions: list[Partition]) -> None:
        self._fetcher.stop(partitions)
        for partition in partitions:
            self._paused.pop(partition, None)
        keys = {partition.key for partition in partitions}
        self._pipeline.withdraw(lambda ticket: isinstance(ticket, TrackTicket) and ticket.partition in keys)

    def _sort(self, messages: list[Message]) -> None:
        """Deals with the records of each partition together, and then with the events that followed them."""
        events = list(filter(Message.error, messages))
        if events:
            messages = [message for message in messages if not message.error()]
        fresh: list[Requests] = []
        for key, records in by_partition(messages):
            if key in self._fetcher.partitions:
                fresh += self._take(self._fetcher.partitions[key], records)
        is_backlog = len(messages) >= MOST_RECORDS // 2
        self._pipeline.gather({requests.models[0] for requests in fresh} if is_backlog else ())
        self._pipeline.submit(fresh, self._writer)
        for event in events:
            self._handle(event)

    def _take(self, partition: Partition, records: Sequence[Record]) -> list[Requests]:
        """Returns the requests that need a model. It pauses the partition if they cannot be taken now."""
        first, last, end = records[0], records[-1], partition.end
        partition.last_seen = first.offset(), first.timestamp()[1]
        position = last.offset() + 1
        if end is not None and position > end:
            records = [record for record in records if record.offset() < end]
        try:
            tracks = self._read(partition, records)
        except NotNow as reason:
            log.warning("Partition %s waits: %s", partition, reason)
            retry_at = time.monotonic() + 1
            self._pause(partition, lambda: time.monotonic() > retry_at)
            return []
        for model in {track.requests.models[0] for track in tracks}:
            has_room = partial(self._pipeline.has_room, model)
            # To pause throws away what was fetched ahead, so a model that is just about to make room is given a moment.
            if not (self._paused or has_room()):
                self._writer.catch_up(has_room, 0.05)
            if not has_room():
                self._full[partition] = model
                self._pause(partition, partial(self._pipeline.has_room, model, ample=True))
                return []
        partition.last_seen = last.offset(), last.timestamp()[1]
        self._advance(partition, position, [track.requests for track in tracks])
        parts = [track.split() for track in tracks]
        for _, settled in parts:
            if settled:
                self._pipeline.retain(settled)
                self._writer.finished(settled)
        return [fresh for fresh, _ in parts if fresh]

    def _read(self, partition: Partition, records: Sequence[Record]) -> list[Reading]:
        """A reading for each track, with its tickets, and without what the partition's last owner has answered."""
        if not records:
            return []
        columns, inherited, tracks = Records.of(records), partition.ledger.inherited, []
        for format in partition.formats:
            reading = format.read(columns)
            for name, rows in groups(reading.requests.names).items():
                track, unanswered = track_name(format.name, name), rows
                if partition.position < inherited.read:
                    own = records_of(reading.requests)
                    unanswered = [row for row in rows if not inherited.is_answered(track, own[row].offset())]
                if unanswered:
                    requests, settled = reading.take(unanswered)
                    ticket = TrackTicket(self._writer, partition.key, partition.ledger, track, format)
                    tracks.append(Reading(replace(requests, tickets=(ticket,) * len(requests)), settled))
        return tracks

    def _advance(self, partition: Partition, position: int, tracks: Sequence[Requests]) -> None:
        if partition.end is not None and position >= partition.end:
            position = partition.end
            self._fetcher.stop([partition])
        partition.position = position
        self._writer.admit(partition, position, tracks)

    def _pause(self, partition: Partition, may_go_on: Callable[[], bool]) -> None:
        self._fetcher.stop([partition])
        self._paused[partition] = may_go_on

    def _handle(self, event: Any) -> None:
        error, partition = event.error(), self._fetcher.partitions.get((event.topic(), event.partition()))
        if error.code() == KafkaError._PARTITION_EOF:
            if partition and event.offset() > partition.position:  # past transaction markers and aborted records
                self._advance(partition, event.offset(), [])
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            if partition:
                self._find_place(partition)
        elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise SetupError(f"the topic {event.topic()} may not be read; grant this worker Read on it")
        elif error.fatal():
            raise KafkaException(error)
        else:
            log.warning("Cannot fetch %s: %s", partition or event.topic(), error.str())

    def _find_place(self, partition: Partition) -> None:
        """The broker does not have the offset that is next, or could not be asked where the log starts."""
        self._pause(partition, lambda: True)
        try:
            first, end = self._fetcher.consumer.get_watermark_offsets(TopicPartition(*partition.key), timeout=3)
        except (KafkaException, TypeError):  # It returns None when time runs out.
            return
        if 0 <= partition.position < first:
            log.error(
                "REQUESTS WERE LOST: offsets %d to %d of %s were deleted before they were read; raise its retention",
                *(partition.position, first - 1, partition),
            )
            metrics.LOST.inc(first - partition.position)
            self._advance(partition, first, [])
        elif partition.position > end:
            del self._paused[partition]
            self._writer.restart(partition, first)
