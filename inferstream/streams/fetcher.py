"""Fetches the partitions that it is told to, within a bound on memory.

Kafka's limit on a fetch counts compressed bytes, and librdkafka inflates a whole response at once: 1 MB can become
gigabytes. So fetches start tiny, and are then sized by how much the records are seen to inflate. That setting needs a
new consumer, which is why this one is not the member of the group.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import msgspec
from confluent_kafka import Consumer, Message, TopicPartition

from inferstream.config.kafka import KafkaConfig
from inferstream.schemas.batch import Record
from inferstream.schemas.columns import groups, pick
from inferstream.schemas.units import KiB
from inferstream.streams.clients import consumer_options
from inferstream.streams.partition import Partition, PartitionKey

log = logging.getLogger(__name__)

_MESSAGE_OVERHEAD = 400  # in librdkafka's queue
MOST_RECORDS = 4096
_CAUTION_SECONDS = 60
"""How long fetches stay small after records were seen to inflate."""


class _Totals(msgspec.Struct):
    """From librdkafka's statistics."""

    rx_bytes: int = 0
    rxmsg_bytes: int = 0
    rxmsgs: int = 0


class Fetcher:
    """It is used by one thread only."""

    def __init__(self, kafka: KafkaConfig, prefetch_bytes: int, most_records: int = MOST_RECORDS) -> None:
        self._kafka, self._prefetch_bytes, self._most_records = kafka, prefetch_bytes, most_records
        self._wanted_bytes = max(KiB, prefetch_bytes // 2048)
        self._may_grow_at = 0.0
        self._count = min(1, most_records)
        self.partitions: dict[PartitionKey, Partition] = {}
        self._connect()

    def another(self) -> "Fetcher":
        return Fetcher(self._kafka, self._prefetch_bytes)

    def start(self, partitions: list[Partition]) -> None:
        """Fetches each from its `position`."""
        self.partitions |= {partition.key: partition for partition in partitions}
        if partitions:
            self.consumer.incremental_assign([TopicPartition(*p.key, p.position) for p in partitions])

    def stop(self, partitions: Iterable[Partition]) -> None:
        """Drops what was fetched ahead for them."""
        if keys := [partition.key for partition in partitions if self.partitions.pop(partition.key, None)]:
            self.consumer.incremental_unassign([TopicPartition(*key) for key in keys])

    def read(self, timeout: float) -> list[Message]:
        """Waits for one record or event, and returns it with those that are there already."""
        if self._wanted_bytes != self._fetch_bytes:
            self.renew()
        first = self.consumer.poll(timeout)
        if first is None:
            return []
        # Take about an eighth of the prefetch at a time, but only slowly believe that records have become small.
        messages = [first, *self.consumer.consume(max(1, self._count - 1), 0)]
        size = sum(map(len, sample := messages[::16])) / len(sample)
        self._count = min(max(1, int(self._prefetch_bytes / 8 / (size + 1))), 4 * self._count, self._most_records)
        return messages

    def renew(self) -> None:
        """Goes on with a new client, which knows nothing of the brokers and the topics."""
        self.consumer.close()
        self._connect()

    def close(self) -> None:
        self.consumer.close()

    def _connect(self) -> None:
        self._fetch_bytes, self._totals = self._wanted_bytes, _Totals()
        options = {
            "auto.offset.reset": "error",
            "enable.partition.eof": True,
            "fetch.max.bytes": self._fetch_bytes,  # A batch that is larger still comes, alone.
            "max.partition.fetch.bytes": min(self._fetch_bytes, 1024 * KiB),
            "message.max.bytes": KiB,  # librdkafka wants it no larger than a fetch; a consumer does not use it.
            "receive.message.max.bytes": 2**31 - 1,
            "queued.max.messages.kbytes": self._prefetch_bytes // 2 // KiB,
            "queued.min.messages": self._prefetch_bytes // 2 // _MESSAGE_OVERHEAD,
            "fetch.queue.backoff.ms": 10,  # By default a full queue stops fetching for a second.
            "fetch.wait.max.ms": 200,  # A partition that is added waits for the fetch that is out.
            "fetch.error.backoff.ms": 500,  # `ClusterWatch` relies on it.
            "statistics.interval.ms": 250,
            "stats_cb": self._on_statistics,
        }
        self.consumer = Consumer(consumer_options(self._kafka, options))
        self.start(list(self.partitions.values()))

    def _on_statistics(self, text: str) -> None:
        before, now = self._totals, msgspec.json.decode(text, type=_Totals)
        inflated = now.rxmsg_bytes - before.rxmsg_bytes + _MESSAGE_OVERHEAD * (now.rxmsgs - before.rxmsgs)
        if 0 < inflated < 256 * KiB:  # too little to judge by, so far
            return
        self._totals = now
        if inflated <= 0:
            return
        inflation = inflated / max(1, now.rx_bytes - before.rx_bytes)
        safe = int(min(max(KiB, self._prefetch_bytes / 2 / inflation), self._prefetch_bytes / 8))
        if safe < self._fetch_bytes * 2:
            self._may_grow_at = time.monotonic() + _CAUTION_SECONDS
        if safe * 3 <= self._fetch_bytes or (safe >= self._fetch_bytes * 4 and time.monotonic() > self._may_grow_at):
            log.debug("Records inflate %.0f times; fetching %d bytes at once", inflation, safe)
            self._wanted_bytes = safe


def by_partition(messages: Sequence[Message]) -> Iterator[tuple[PartitionKey, Sequence[Record]]]:
    """Sorts messages that are records, not events."""
    records = cast(Sequence[Record], messages)
    for topic, rows in groups([record.topic() for record in records]).items():
        same_topic = pick(records, rows)
        for number, own in groups([record.partition() for record in same_topic]).items():
            yield (topic, number), pick(same_topic, own)
