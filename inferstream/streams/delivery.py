"""The producer, and the two ways in which its replies and the group's offsets become final."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat
from typing import Any, Protocol

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from inferstream.config.kafka import KafkaConfig
from inferstream.errors import SetupError
from inferstream.formats.base import Replies, Reply
from inferstream.schemas.units import KiB
from inferstream.streams.clients import client_options, in_background
from inferstream.streams.rewind import Rewind as Rewind
from inferstream.streams.rewind import is_refusal, rewind_for
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

_TRANSACTION_TIMEOUT_MS = 10_000
"""How long a killed worker's open transaction holds up readers."""
_DELAY_SECONDS = 1
_TOPIC_ERRORS = (KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION, KafkaError.TOPIC_AUTHORIZATION_FAILED)

FENCED = (KafkaException,)
"""What the producer that `begin` gives may raise. The methods of a `Delivery` raise `Rewind` or `SetupError`."""
OnFailure = Callable[[Any, Message], None]


class Offsets(Protocol):
    """The consumer group, as far as a delivery needs it."""

    def commit(self, offsets: list[TopicPartition], *, wait: bool) -> None: ...
    def confirm(self, offsets: list[TopicPartition]) -> None: ...
    def metadata(self) -> Any: ...


class Delivery:
    """At least once: commits offsets after the broker has acknowledged the replies. It is used by one thread only."""

    commit_seconds = 1.0
    is_atomic = False
    """Whether one record that fails undoes all since the last commit."""

    def __init__(self, kafka: KafkaConfig, unsent_bytes: int, *, moves: Callable[[], int] = int) -> None:
        """`moves` counts how often the brokers have moved; see `ClusterWatch`."""
        self._kafka, self._unsent_bytes, self._moves = kafka, unsent_bytes, moves
        self.largest_record = unsent_bytes // KiB * KiB
        self.batch_bytes = 512 * KiB
        self._failure: KafkaError | None = None
        self.on_delay: Callable[[], None] = lambda: None
        """Called now and then while the broker is slow to take records. It may call `renew`."""
        self._connect()

    def begin(self) -> Producer:
        """The producer, ready for records."""
        return self._producer

    def send(self, replies: Replies, on_failure: OnFailure) -> None:
        """Waits while the producer is full."""
        sent: list[None] = []
        count, refreshed_at, delays = len(replies.topics), None, self._delays()
        with self._explaining():
            while len(sent) < count:
                topics, values, keys, partitions, headers = replies.take(range(len(sent), count))
                produce: Any = self.begin().produce
                try:
                    # Keywords would slow each call by half.
                    unset = repeat(None), repeat(0)
                    sent.extend(map(produce, topics, values, keys, partitions, repeat(on_failure), *unset, headers))
                except BufferError:
                    next(delays)
                    self._producer.poll(0.005)
                except KafkaException as exception:
                    if exception.args[0].code() not in _TOPIC_ERRORS:
                        self._producer.poll(0)  # raises the cause, if the producer has failed for good
                        raise
                    reply = replies.row(len(sent))
                    if refreshed_at == len(sent):
                        on_failure(exception.args[0], Message(reply.topic, value=reply.value, key=reply.key))
                        sent.append(None)
                        continue
                    with suppress(KafkaException):  # The topic may have grown, or been made anew, since it last asked.
                        self._producer.list_topics(reply.topic, timeout=3)
                    refreshed_at = len(sent)

    def send_alone(self, reply: Reply) -> KafkaError | None:
        """Sends a record whose refusal will harm no other. Returns that refusal, if there is one."""
        errors: list[KafkaError] = []
        self.flush()
        self.send(Replies.of(reply), lambda error, _: errors.append(error))
        self.flush()
        if errors and not is_refusal(errors[0]):
            raise rewind_for(errors[0])
        return errors[0] if errors else None

    def fail(self, error: KafkaError | None, _: Message) -> None:
        """Takes the report of a record that failed, so that the next `flush` raises."""
        self._failure = self._failure or error

    def limit_batches(self, size: int) -> None:
        """Keeps batches under `size` from now on: a batch too large for its topic fails whole."""
        self.flush()
        self.batch_bytes = size
        self.renew("a reply topic needs smaller batches")

    def renew(self, reason: str) -> None:
        """Goes on with a new producer. The records that are not yet acknowledged are reported as failed."""
        with self._explaining():
            self._producer.purge()
            if self._producer.flush(2) or self._failure:
                raise Rewind(reason)
        self._connect()

    def hurry(self) -> None:
        """Sends a few waiting replies now, without the linger that fills batches under load."""
        with self._explaining():
            self._producer.poll(0)  # frees the acknowledged ones while their memory is still in the CPU's cache
            # In a transaction nothing is visible before the commit.
            if not self.is_atomic and 0 < len(self._producer) < 64:
                self._producer.flush(0.002)

    def flush(self) -> None:
        """Waits until the broker has acknowledged or refused every record."""
        with self._explaining():
            delays = self._delays()
            # After a failure a transaction's other records only wait for their time-out.
            while self._producer.flush(0.1) and not self._failure:
                next(delays)
            if self._failure:
                self._producer.poll(0)  # raises the cause, if the producer has failed for good
                raise rewind_for(self._failure)

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        """Call `flush` first."""
        if offsets:
            group.commit(offsets, wait=wait)

    def reset(self) -> None:
        """Gives up the records that are not yet acknowledged, and starts again with a new producer."""
        self.close()
        self._connect()

    def close(self) -> None:
        with suppress(KafkaException, SystemError):
            self._producer.purge()
            self._producer.flush(1)  # for the reports, which may show what the broker refused

    def _connect(self) -> None:
        self._failure = None
        self._known_moves = self._moves()
        self._producer = Producer(self._options())

    def _delays(self) -> Iterator[None]:
        """To be advanced at each turn of a wait for the broker."""
        due_at = time.monotonic() + _DELAY_SECONDS
        while True:
            self._keep_waiting()
            if time.monotonic() > due_at:
                self.on_delay()
                due_at = time.monotonic() + _DELAY_SECONDS
            yield

    def _keep_waiting(self) -> None:
        watchdog.beat()
        if self._moves() != self._known_moves:
            raise Rewind("the brokers have moved")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (KafkaException, SystemError) as exception:
            # If one callback raises and another is due, confluent-kafka wraps the exception in a SystemError.
            cause: BaseException | None = exception
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            if isinstance(cause, KafkaException):
                raise rewind_for(cause.args[0]) from exception
            raise cause or exception from None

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
            "on_delivery": self.fail,
        }
        return client_options(self._kafka, options)


class ExactlyOnce(Delivery):
    """Commits replies and offsets in one transaction, which holds only finished requests and so is short."""

    commit_seconds = 0.1
    is_atomic = True

    def __init__(
        self,
        kafka: KafkaConfig,
        unsent_bytes: int,
        transactional_id: str | None = None,
        *,
        moves: Callable[[], int] = int,
    ) -> None:
        # Workers are fenced by their place in the group, so their ids need not outlive the process.
        self._id = transactional_id or f"{kafka.group}-{uuid.uuid4()}"
        ids = f"id {transactional_id}" if transactional_id else f"ids that begin with {kafka.group}-"
        self._grant = f"the transactional {ids}"
        self._is_open = False
        self._trial: ExactlyOnce | None = None
        super().__init__(kafka, unsent_bytes, moves=moves)
        self._initialise()

    def begin(self) -> Producer:
        if not self._is_open:
            self._attempt(self._producer.begin_transaction)
            self._is_open = True
        return self._producer

    def send_alone(self, reply: Reply) -> KafkaError | None:
        """A refusal would abort the transaction. So the record is first tried in another, which is always aborted."""
        trial = self._trial or ExactlyOnce(self._kafka, self._unsent_bytes, f"{self._id}-trial", moves=self._moves)
        self._trial = trial
        refusal = Delivery.send_alone(trial, reply)
        if refusal:
            trial.reset()
        else:
            trial._attempt(lambda: trial._producer.abort_transaction(5))
            trial._is_open = False
            self.send(Replies.of(reply), self.fail)
        return refusal

    def renew(self, reason: str) -> None:
        if self._is_open:
            raise Rewind(reason)
        self.reset()

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        if offsets:
            self.begin()
            # The offsets of a topic that was deleted would be tried for ever.
            patience = _TRANSACTION_TIMEOUT_MS / 1000
            self._attempt(lambda: self._send_offsets(offsets, group.metadata()), patience)
        if self._is_open:
            self._attempt(lambda: self._producer.commit_transaction(5))
            self._is_open = False
        if offsets:
            group.confirm(offsets)

    def reset(self) -> None:
        super().reset()
        self._initialise()  # This also settles the last producer's transaction, one way or the other.

    def close(self) -> None:
        if self._trial:
            self._trial.close()
            self._trial = None
        super().close()

    def _send_offsets(self, offsets: list[TopicPartition], membership: Any) -> None:
        """librdkafka can overlook this call's time-out, and wait for ever for a coordinator that has gone."""
        sent = in_background(partial(self._producer.send_offsets_to_transaction, offsets, membership, 5))
        try:
            sent.result(6)
        except TimeoutError:
            raise Rewind("the group's coordinator did not take the transaction's offsets") from None

    def _initialise(self) -> None:
        self._is_open = False
        while True:
            try:
                return self._attempt(lambda: self._producer.init_transactions(2))
            except Rewind as error:
                if self._moves() == self._known_moves:
                    raise SetupError(f"cannot start transactions ({error}); it needs Write on {self._grant}") from error
                self._connect()

    def _attempt(self, step: Callable[[], None], patience: float = float("inf")) -> None:
        give_up_at = time.monotonic() + patience
        with self._explaining():
            while True:
                try:
                    return step()
                except KafkaException as exception:
                    if not exception.args[0].retriable() or time.monotonic() > give_up_at:
                        raise
                    log.warning("Waiting for Kafka's transaction coordinator: %s", exception.args[0].str())
                self._keep_waiting()
                self._producer.poll(0)  # raises if our login is refused

    def _options(self) -> dict[str, Any]:
        return super()._options() | {
            "transactional.id": self._id,
            "transaction.timeout.ms": _TRANSACTION_TIMEOUT_MS,
            "message.timeout.ms": _TRANSACTION_TIMEOUT_MS,
            "retry.backoff.ms": 10,  # Back-to-back transactions often find the last one still being closed.
        }
