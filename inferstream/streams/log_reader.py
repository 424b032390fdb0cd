"""Topics as a command sees them: read outside any group, and with an error where the worker would wait."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicCollection, TopicPartition

from inferstream.config.connection_errors import is_silence, why_kafka_fails
from inferstream.config.kafka import KafkaConfig
from inferstream.errors import SetupError
from inferstream.schemas.messages import Source
from inferstream.streams.admin import EARLIEST, LATEST, Admin
from inferstream.streams.clients import consumer_options
from inferstream.streams.partition import PartitionKey

_PATIENCE_SECONDS = 10
_PARTITIONS_A_CALL = 1000
"""librdkafka matches answers to questions in quadratic time."""


@contextmanager
def explained(kafka: KafkaConfig) -> Iterator[None]:
    try:
        yield
    except KafkaException as exception:
        if is_silence(exception):
            raise SetupError(why_kafka_fails(kafka)) from exception
        raise SetupError(f"Kafka refused: {exception.args[0].str()}") from exception


class Log:
    """Its methods raise `KafkaException`; see `explained`."""

    def __init__(self, kafka: KafkaConfig) -> None:
        self.kafka = kafka
        self.admin = Admin(kafka)
        self._outsiders: dict[str, Consumer] = {}

    def partitions(self, topic: str) -> list[PartitionKey]:
        """There are none if the topic does not exist."""
        described = self.admin.client.describe_topics(TopicCollection([topic]), request_timeout=_PATIENCE_SECONDS)
        try:
            return [(topic, number) for number in range(len(self.admin.result(described[topic]).partitions))]
        except KafkaException as exception:
            if exception.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                return []
            if exception.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise SetupError(f"the topic {topic} may not be read; grant Read on it") from exception
            raise

    def all_partitions(self) -> list[PartitionKey]:
        """Those of every topic that we may see, in order."""
        topics = self.admin.client.list_topics(timeout=_PATIENCE_SECONDS).topics
        return sorted((name, number) for name, topic in topics.items() for number in topic.partitions)

    def offsets(self, keys: Iterable[PartitionKey], at: int) -> dict[PartitionKey, int]:
        """The first offset whose record is from the time `at` or later, or -1. `LATEST` stops at open transactions."""
        return {key: found.offset for key, found in self.look_up(keys, at).items()}

    def look_up(self, keys: Iterable[PartitionKey], at: int) -> dict[PartitionKey, Any]:
        """Like `offsets`, but each answer has an `offset` and a `timestamp`."""
        return self.admin.look_up(keys, at, _PATIENCE_SECONDS)

    def outsider(self, group: str) -> Consumer:
        """A consumer that reads and commits the offsets of `group` without joining it."""
        if group not in self._outsiders:
            # Otherwise it would wait for the transactions of the group's members.
            options = {"group.id": group, "isolation.level": "read_uncommitted"}
            self._outsiders[group] = Consumer(consumer_options(self.kafka, options))
        return self._outsiders[group]

    def committed(self, group: str, keys: Iterable[PartitionKey]) -> dict[PartitionKey, TopicPartition]:
        """Asks in the order of `keys`, and leaves out those that have no offset.

        An admin client could list a group's offsets, but librdkafka's aborts the process if the coordinator is slow.
        """
        asked, answers = [TopicPartition(*key) for key in keys], []
        for start in range(0, len(asked), _PARTITIONS_A_CALL):
            answers += self._ask_coordinator(group, asked[start : start + _PARTITIONS_A_CALL])
        return {(found.topic, found.partition): found for found in answers if found.offset >= 0}

    def read(self, topic: str) -> Iterator[Any]:
        """The committed records that it has now, one partition after another."""
        keys = self.partitions(topic)
        firsts, ends = self.offsets(keys, EARLIEST), self.offsets(keys, LATEST)
        with self.cursor() as cursor:
            for key in keys:
                position = firsts[key]
                while position < ends[key] and (record := cursor.first_from(key, position)) is not None:
                    if record.offset() < ends[key]:
                        yield record
                    position = record.offset() + 1

    @contextmanager
    def cursor(self) -> Iterator["Cursor"]:
        options = {
            "auto.offset.reset": "earliest",
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
            "queued.max.messages.kbytes": 8192,
            "receive.message.max.bytes": 2**31 - 1,
        }
        with Consumer(consumer_options(self.kafka, options)) as consumer:
            yield Cursor(consumer, self.partitions)

    @contextmanager
    def lock(self, group: str, topic: str) -> Iterator[Consumer]:
        """Waits until no one else is in this block for `group`, which needs a topic to have members.

        The holder is the member that was given the first partition. It polls no more, so no rebalance ends until it
        leaves or dies. Should it only seem dead, the broker refuses the commits of the consumer that is yielded.
        """
        assigned: list[TopicPartition] = []

        def on_assign(consumer: Consumer, partitions: list[TopicPartition]) -> None:
            assigned[:] = partitions
            consumer.assign([])

        options = {
            "group.id": group,
            "group.protocol": "classic",
            "session.timeout.ms": 10_000,
            "heartbeat.interval.ms": 300,
            "max.poll.interval.ms": 86_400_000,
        }
        with Consumer(consumer_options(self.kafka, options)) as member:
            member.subscribe([topic], on_assign=on_assign, on_revoke=lambda *_: assigned.clear())
            while TopicPartition(topic, 0) not in assigned:
                if (event := member.poll(0.05)) is not None:
                    raise self._trouble(group, event.error())
            yield member

    def _ask_coordinator(self, group: str, asked: list[TopicPartition]) -> list[TopicPartition]:
        consumer = self.outsider(group)
        with suppress(KafkaException):
            return consumer.committed(asked, timeout=1)
        if (event := consumer.poll(0)) is not None:  # A refusal comes this way, while the call only runs out of time.
            raise self._trouble(group, event.error())
        return consumer.committed(asked, timeout=_PATIENCE_SECONDS)

    def _trouble(self, group: str, error: Any) -> Exception:
        if error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
            return KafkaException(error)
        return SetupError(f"the group {group} may not be used; grant Read on the group prefix {self.kafka.group}")


class Cursor:
    """Finds records by offset, cheaply if each is a little after the last."""

    def __init__(self, consumer: Consumer, partitions: Callable[[str], list[PartitionKey]]) -> None:
        self._consumer, self._partitions = consumer, cache(partitions)
        self._key: PartitionKey | None = None
        self._position = 0

    def at(self, place: Source) -> Any:
        """The committed record at `place`, or None."""
        key = place.topic, place.partition
        record = self.first_from(key, place.offset) if key in self._partitions(place.topic) else None
        return record if record is not None and record.offset() == place.offset else None

    def first_from(self, key: PartitionKey, offset: int) -> Any:
        """The first committed record at or after `offset`, or None."""
        if key != self._key or not 0 <= offset - self._position < 1000:
            self._consumer.assign([TopicPartition(*key, offset)])
            self._key = key
        give_up_at = time.monotonic() + 3 * _PATIENCE_SECONDS
        while time.monotonic() < give_up_at:
            record: Any = self._consumer.poll(0.5)
            if record is None:
                continue
            if error := record.error():
                if error.code() != KafkaError._PARTITION_EOF:
                    raise SetupError(f"cannot read {key[0]}:{key[1]}: {error.str()}")
                self._key = None
                return None
            self._position = record.offset() + 1
            if self._position > offset:
                return record
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
