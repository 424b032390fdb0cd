"""The producer, and the two ways in which its replies and the group's offsets become final."""

import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from inferstream.errors import SetupError
from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.schemas.units import KiB
from inferstream.streams.clients import client_options
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

_TRANSACTION_TIMEOUT_MS = 10_000
"""How long a killed worker's open transaction holds up readers."""


class Rewind(Exception):
    """Replies may have been lost. Everything since the last commit must be done again."""


FENCED = (KafkaException, SystemError)
"""What any call to a producer may raise once it has been fenced; the latter if it then reports on a record as well."""


class Offsets(Protocol):
    """The consumer group, as far as a delivery needs it."""

    def commit(self, offsets: list[TopicPartition], *, wait: bool) -> None: ...
    def metadata(self) -> Any: ...


class Delivery:
    """At least once: commits offsets after the broker has acknowledged the replies. It is used by one thread only."""

    commit_seconds = 1.0

    def __init__(self, kafka: KafkaConfig, unsent_bytes: int) -> None:
        self._kafka, self._unsent_bytes = kafka, unsent_bytes
        self.largest_record = unsent_bytes // KiB * KiB
        self.batch_bytes = 512 * KiB
        self._failure: KafkaError | None = None
        self._producer = Producer(self._options())

    def begin(self) -> Producer:
        """The producer, ready for records."""
        return self._producer

    def limit_batches(self, size: int) -> None:
        """Keeps batches under `size` from now on: a batch too large for its topic fails whole."""
        self.flush()
        self.batch_bytes = size
        self.reset()

    def hurry(self) -> None:
        """Sends a few waiting replies now, without the linger that fills batches under load."""
        self._producer.poll(0)  # frees the acknowledged ones while their memory is still in the CPU's cache
        if 0 < len(self._producer) < 64:
            self._producer.flush(0.002)

    def flush(self) -> None:
        """Waits until the broker has acknowledged or refused every record."""
        while self._producer.flush(0.5):
            watchdog.beat()
        if self._failure:
            raise Rewind(self._failure.str())

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        """Call `flush` first."""
        if offsets:
            group.commit(offsets, wait=wait)

    def reset(self) -> None:
        """Gives up the records that are not yet acknowledged, and starts again with a new producer."""
        self.close()
        self._failure = None
        self._producer = Producer(self._options())

    def close(self) -> None:
        with suppress(*FENCED):
            self._producer.purge()
            self._producer.flush(0)

    def _options(self) -> dict[str, Any]:
        options = {
            "enable.idempotence": True,
            "partitioner": "murmur2_random",  # as in Java's client
            "message.timeout.ms": 0,  # An outage of any length fails nothing.
            "request.timeout.ms": 5000,
            "topic.metadata.propagation.max.ms": 2000,  # how long a topic that was deleted holds up `flush`
            "allow.auto.create.topics": False,
            "message.max.bytes": 1_000_000_000,  # Each topic's own limit is checked before a record is produced.
            "batch.size": self.batch_bytes,
            "queue.buffering.max.messages": self._unsent_bytes // 400,
            "queue.buffering.max.kbytes": self._unsent_bytes // KiB,
            "delivery.report.only.error": True,
            "on_delivery": self._on_failure,
        }
        return client_options(self._kafka, options)

    def _on_failure(self, error: KafkaError | None, _: Message) -> None:
        self._failure = self._failure or error


class ExactlyOnce(Delivery):
    """Commits replies and offsets in one transaction, which holds only finished requests and so is short."""

    commit_seconds = 0.1

    def __init__(self, kafka: KafkaConfig, unsent_bytes: int, transactional_id: str | None = None) -> None:
        # Workers are fenced by their place in the group, so their ids need not outlive the process.
        self._id = transactional_id or f"{kafka.group}-{uuid.uuid4()}"
        ids = f"id {transactional_id}" if transactional_id else f"ids that begin with {kafka.group}-"
        self._grant = f"the transactional {ids}"
        self._is_open = False
        super().__init__(kafka, unsent_bytes)
        self._initialise()

    def begin(self) -> Producer:
        if not self._is_open:
            self._attempt(self._producer.begin_transaction)
            self._is_open = True
        return self._producer

    def limit_batches(self, size: int) -> None:
        if self._is_open:
            self.batch_bytes = size
            raise Rewind("a reply topic needs smaller batches")
        super().limit_batches(size)

    def hurry(self) -> None:
        """Nothing is visible before the commit."""
        self._producer.poll(0)

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        if offsets:
            producer = self.begin()
            self._attempt(lambda: producer.send_offsets_to_transaction(offsets, group.metadata(), 5))
        if self._is_open:
            self._attempt(lambda: self._producer.commit_transaction(5))
            self._is_open = False

    def reset(self) -> None:
        super().reset()
        self._initialise()  # This also settles the last producer's transaction, one way or the other.

    def _initialise(self) -> None:
        self._is_open = False
        try:
            self._attempt(lambda: self._producer.init_transactions(2))
        except Rewind as error:
            raise SetupError(f"cannot start transactions ({error}); it needs Write on {self._grant}") from error

    def _attempt(self, step: Callable[[], None]) -> None:
        while True:
            watchdog.beat()
            try:
                return step()
            except SystemError as exception:
                raise Rewind("the producer was fenced") from exception
            except KafkaException as exception:
                error = exception.args[0]
                if not error.retriable():
                    raise Rewind(error.str()) from exception
                log.warning("Waiting for Kafka's transaction coordinator: %s", error.str())
            with suppress(*FENCED):  # The next attempt reports it.
                self._producer.poll(0)  # raises if our login is refused

    def _options(self) -> dict[str, Any]:
        return super()._options() | {
            "transactional.id": self._id,
            "transaction.timeout.ms": _TRANSACTION_TIMEOUT_MS,
            "message.timeout.ms": _TRANSACTION_TIMEOUT_MS,
            "retry.backoff.ms": 10,  # Back-to-back transactions often find the last one still being closed.
        }
