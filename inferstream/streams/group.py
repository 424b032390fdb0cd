"""This worker's membership of the consumer group. The consumer here fetches nothing; see `fetcher`."""

import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from inferstream.config.kafka import KafkaConfig
from inferstream.errors import SetupError
from inferstream.streams.checkpoint import Checkpoint
from inferstream.streams.clients import consumer_options, in_background
from inferstream.streams.partition import PartitionKey
from inferstream.streams.rewind import Rewind
from inferstream.telemetry import metrics

log = logging.getLogger(__name__)

_COMMIT_PATIENCE_SECONDS, _LEAVE_PATIENCE_SECONDS = 10, 4
_DENIED = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED)
_EXPELLED = ("UNKNOWN_MEMBER_ID", "FENCED_INSTANCE_ID", "FENCED_MEMBER_EPOCH", "_ASSIGNMENT_LOST", "_FATAL")
_NO_TOPIC = ("UNKNOWN_TOPIC_OR_PART", "UNKNOWN_TOPIC_ID")
_REBALANCING = ("REBALANCE_IN_PROGRESS", "ILLEGAL_GENERATION", "STALE_MEMBER_EPOCH")
_GENERATION_PATIENCE_SECONDS, _RETRY_SECONDS = 2, 0.2


def look_up_commits(
    kafka: KafkaConfig, keys: Collection[PartitionKey], *, stable: bool = True
) -> dict[PartitionKey, Checkpoint | None]:
    """The group's last commit for each partition that gets an answer; if `stable`, after any open transaction.

    An admin client could ask too, but librdkafka's aborts the process if the coordinator is slow to answer.
    """
    options = {} if stable else {"isolation.level": "read_uncommitted"}
    with closing(Consumer(consumer_options(kafka, options))) as consumer:
        answers = consumer.committed([TopicPartition(*key) for key in keys], timeout=3)
    return {
        (found.topic, found.partition): Checkpoint.parse(found.offset, found.metadata) if found.offset >= 0 else None
        for found in answers
        if not found.error
    }


class Group:
    """It is used by one thread only, on which `poll` and `start_over` call the callbacks."""

    def __init__(
        self,
        kafka: KafkaConfig,
        *,
        on_assigned: Callable[[PartitionKey, Checkpoint | None], None],
        on_revoked: Callable[[list[PartitionKey], bool], None],
    ) -> None:
        """`on_revoked` is also told whether the partitions are lost, so that it is too late to commit."""
        self._kafka, self._name, self._on_assigned, self._on_revoked = kafka, kafka.group, on_assigned, on_revoked
        self.has_joined = self._has_left = False
        self.unsure: set[PartitionKey] = set()
        """The partitions whose last commit failed."""
        self.confirmed: dict[PartitionKey, int] = {}
        """The offsets that the broker is known to have taken."""
        self._refusal: str | None = None
        self._fault: SetupError | None = None
        self._open_at = 0.0
        self._owned: set[PartitionKey] = set()
        self._unopened: set[PartitionKey] = set()
        self._lookup: Future[Any] | None = None
        options: dict[str, Any] = {
            "group.protocol": kafka.group_protocol,
            "on_commit": self._on_commit,
            "topic.metadata.refresh.interval.ms": 5000,  # how soon added partitions are noticed
        }
        if kafka.group_protocol == "classic":
            options |= {
                # After a long outage a member comes back under a new id. This lets the broker see that it is the same
                # one, rather than wait a whole session for the old.
                "group.instance.id": f"inferstream-{uuid.uuid4()}",
                "partition.assignment.strategy": "cooperative-sticky",
                "session.timeout.ms": int(kafka.session_timeout * 1000),
                "max.poll.interval.ms": max(300_000, int(kafka.session_timeout * 1000)),
                "heartbeat.interval.ms": min(1000, int(kafka.session_timeout * 1000 / 3)),
            }
        self._options = consumer_options(kafka, options)
        self._consumer = Consumer(self._options)

    @property
    def is_settled(self) -> bool:
        """Whether it has joined, and has passed on every partition that it was given."""
        return self.has_joined and not self._unopened

    def join(self, topics: Collection[str]) -> None:
        self._topics = topics
        self._consumer.subscribe(list(topics), on_assign=self._assign, on_revoke=self._revoke, on_lost=self._lose)

    def poll(self) -> None:
        while (event := self._consumer.poll(0)) is not None:
            self._report(event.error())
        if self._fault:
            raise self._fault
        if self._lookup and self._lookup.done():
            self._open(self._lookup)
        if self._unopened and not self._lookup and time.monotonic() >= self._open_at:
            # This waits for the last owner's open transaction, so it must not block.
            self._lookup = in_background(partial(look_up_commits, self._kafka, list(self._unopened)))

    def reopen(self, keys: Collection[PartitionKey], pause: float = 0) -> None:
        """Calls `on_assigned` for them again, after `pause` seconds, with what is committed then."""
        self._open_at = time.monotonic() + pause
        self._unopened.update(keys)
        self._lookup = None

    def commit(self, offsets: list[TopicPartition], *, wait: bool) -> None:
        if not wait:
            try:
                return self._consumer.commit(offsets=offsets, asynchronous=True)
            except KafkaException as exception:
                return self._on_commit(exception.args[0], offsets)
        began = time.monotonic()
        while True:
            try:
                results = self._consumer.commit(offsets=offsets, asynchronous=False)
                error = next((result.error for result in results if result.error), None)
            except KafkaException as exception:
                error = exception.args[0]
            if error is None:
                return self.confirm(offsets)
            if time.monotonic() - began >= _patience_for(error):
                self._count_refusal(error)
                return log.warning("The last commit failed, so some replies will be repeated: %s", error.str())
            time.sleep(0.05)

    def confirm(self, offsets: list[TopicPartition]) -> None:
        """Records that the broker has taken them."""
        self.confirmed = self.confirmed | {(offset.topic, offset.partition): offset.offset for offset in offsets}

    def metadata(self) -> Any:
        """What fences a transaction once its partitions have gone to another worker."""
        metadata = self._consumer.consumer_group_metadata()
        # An expelled member can be left with neither id nor generation, which the broker takes as no wish to be fenced.
        if not self._consumer.memberid():
            raise Rewind("this worker has been expelled from its group")
        return metadata

    def leave(self) -> None:
        """Follows the last commit. It does not wait long: the group also drops a member that has gone silent."""
        self._has_left = True
        with suppress(TimeoutError):
            in_background(partial(self._leave, self._consumer)).result(_LEAVE_PATIENCE_SECONDS)

    def start_over(self) -> None:
        """Gives up all partitions as lost, and joins again with a new client."""
        self._give_up(list(self._owned), True)
        old, self._consumer = self._consumer, Consumer(self._options)
        in_background(partial(_close, old))  # One that has been fenced may never finish closing.
        self.join(self._topics)

    def _is_member(self, consumer: Consumer) -> bool:
        """If not, it is being closed on another thread."""
        return consumer is self._consumer and not self._has_left

    def _leave(self, consumer: Consumer) -> None:
        if "group.instance.id" in self._options:
            # Such a member keeps its partitions if it only closes. Its id goes once it has left, after any rebalance.
            with suppress(KafkaException, SetupError):
                consumer.unsubscribe()
                give_up_at = time.monotonic() + _LEAVE_PATIENCE_SECONDS
                while consumer.memberid() and time.monotonic() < give_up_at:
                    consumer.poll(0.02)
        _close(consumer)

    def _assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.incremental_assign([])
        if not self._is_member(consumer):
            return
        self.has_joined = True
        if partitions:
            log.info("Assigned %s", _describe(partitions))
        keys = [(partition.topic, partition.partition) for partition in partitions]
        self._owned.update(keys)
        self.reopen(keys)

    def _revoke(self, consumer: Consumer, partitions: list[TopicPartition], *, is_lost: bool = False) -> None:
        keys = [(partition.topic, partition.partition) for partition in partitions]
        log.info("%s %s", "Lost" if is_lost else "Handing over", _describe(partitions))
        if self._is_member(consumer):
            self._give_up(keys, is_lost)
        consumer.incremental_unassign([])

    def _give_up(self, keys: list[PartitionKey], is_lost: bool) -> None:
        self._on_revoked(keys, is_lost)
        self._owned.difference_update(keys)
        self._unopened.difference_update(keys)

    def _lose(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._revoke(consumer, partitions, is_lost=True)

    def _open(self, lookup: Future[Any]) -> None:
        self._lookup = None
        with self._retrying():
            for key, checkpoint in lookup.result().items():
                if key in self._unopened:
                    with self._retrying():
                        self._on_assigned(key, checkpoint)
                        self._unopened.remove(key)

    @contextmanager
    def _retrying(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as exception:
            self._open_at = time.monotonic() + _RETRY_SECONDS
            self._report(exception.args[0])

    def _on_commit(self, error: KafkaError | None, offsets: list[TopicPartition]) -> None:
        self.confirm([offset for offset in offsets if not (error or offset.error)])
        self.unsure.update((offset.topic, offset.partition) for offset in offsets if error or offset.error)
        error = error or next((offset.error for offset in offsets if offset.error), None)
        if error and not self._has_left:
            self._count_refusal(error)
            if error.name() != self._refusal:
                level = logging.INFO if error.name() in _REBALANCING else logging.WARNING
                log.log(level, "A commit failed, and will be tried again: %s", error.str())
        self._refusal = error.name() if error else None

    def _count_refusal(self, error: KafkaError) -> None:
        metrics.FAILED_COMMITS.inc()
        if error.name() == "OFFSET_METADATA_TOO_LARGE":
            self._fault = SetupError(
                "Kafka refuses this worker's commits; set the brokers' offset.metadata.max.bytes to at least 4096"
            )

    def _report(self, error: Any) -> None:
        if error.code() in _DENIED:
            raise SetupError(f"{error.str()}; grant this worker Read on the group {self._name} and its topics")
        if error.code() == KafkaError._FATAL and "fenced" in error.str():
            # After an outage librdkafka can send a request between two member ids, and takes the refusal as final.
            log.warning("The group %s took this worker for an impostor; joining it again", self._name)
            return self.start_over()
        if error.fatal() or error.code() == KafkaError._FATAL:
            raise SetupError(f"cannot take part in the group {self._name}: {error.str()}")
        log.warning("Group %s: %s", self._name, error.str())


def _close(consumer: Consumer) -> None:
    with suppress(KafkaException, SetupError, SystemError):
        consumer.close()


def _patience_for(error: KafkaError) -> float:
    """How long a commit is tried again. Once the group has expelled a member, none can succeed before the next poll."""
    if error.code() in _DENIED or error.name() in (*_EXPELLED, *_NO_TOPIC, "OFFSET_METADATA_TOO_LARGE"):
        return 0
    return _GENERATION_PATIENCE_SECONDS if error.name() == "ILLEGAL_GENERATION" else _COMMIT_PATIENCE_SECONDS


def _describe(partitions: list[TopicPartition]) -> str:
    by_topic = groupby(sorted(partitions, key=attrgetter("topic", "partition")), attrgetter("topic"))
    return ", ".join(f"{topic} {[each.partition for each in group]}" for topic, group in by_topic)
