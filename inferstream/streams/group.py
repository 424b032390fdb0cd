"""This worker's membership of the consumer group. The consumer here fetches nothing; see `fetcher`."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from inferstream.errors import SetupError
from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.streams.checkpoint import Checkpoint
from inferstream.streams.clients import consumer_options
from inferstream.streams.delivery import Rewind
from inferstream.streams.partition import PartitionKey

log = logging.getLogger(__name__)

_COMMIT_PATIENCE_SECONDS, _LEAVE_PATIENCE_SECONDS = 10, 4
_DENIED = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED)


class Group:
    """It is used by one thread only, on which `poll` and `leave` call the callbacks."""

    def __init__(
        self,
        kafka: KafkaConfig,
        *,
        on_assigned: Callable[[PartitionKey, Checkpoint | None], None],
        on_revoked: Callable[[list[PartitionKey], bool], None],
    ) -> None:
        """`on_revoked` is also told whether the partitions are lost, so that it is too late to commit."""
        self._kafka, self._name, self._on_assigned, self._on_revoked = kafka, kafka.group, on_assigned, on_revoked
        self.has_joined = False
        self.unsure: set[PartitionKey] = set()
        """The partitions whose last commit failed."""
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
        if self._lookup and self._lookup.done():
            self._open(self._lookup)
        if self._unopened and not self._lookup:
            # This waits for the last owner's open transaction, so it must not block.
            self._lookup = Future()
            threading.Thread(target=self._look_up, args=(list(self._unopened), self._lookup), daemon=True).start()

    def reopen(self, keys: Collection[PartitionKey]) -> None:
        """Calls `on_assigned` for them again, with what is committed now."""
        self._unopened.update(keys)
        self._lookup = None

    def commit(self, offsets: list[TopicPartition], *, wait: bool) -> None:
        if not wait:
            try:
                return self._consumer.commit(offsets=offsets, asynchronous=True)
            except KafkaException as exception:
                return self._on_commit(exception.args[0], offsets)
        give_up_at = time.monotonic() + _COMMIT_PATIENCE_SECONDS
        while True:
            try:
                results = self._consumer.commit(offsets=offsets, asynchronous=False)
                error = next((result.error for result in results if result.error), None)
            except KafkaException as exception:
                error = exception.args[0]
            if error is None:
                return None
            if time.monotonic() > give_up_at or error.code() in (KafkaError._ASSIGNMENT_LOST, *_DENIED):
                return log.warning("The last commit failed, so some replies will be repeated: %s", error.str())
            time.sleep(0.05)  # A rebalance refuses commits for a moment.

    def metadata(self) -> Any:
        """What fences a transaction once its partitions have gone to another worker."""
        metadata = self._consumer.consumer_group_metadata()
        # An expelled member can be left with neither id nor generation, which the broker takes as no wish to be fenced.
        if not self._consumer.memberid():
            raise Rewind("this worker has been expelled from its group")
        return metadata

    def leave(self) -> None:
        if "group.instance.id" in self._options:
            # Such a member keeps its partitions if it only closes. Its id goes once it has left, after any rebalance.
            self._consumer.unsubscribe()
            give_up_at = time.monotonic() + _LEAVE_PATIENCE_SECONDS
            while self._consumer.memberid() and time.monotonic() < give_up_at:
                self._consumer.poll(0.02)
        self._consumer.close()

    def _assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.incremental_assign([])
        self.has_joined = True
        if partitions:
            log.info("Assigned %s", _describe(partitions))
        keys = [(partition.topic, partition.partition) for partition in partitions]
        self._owned.update(keys)
        self.reopen(keys)

    def _revoke(self, consumer: Consumer, partitions: list[TopicPartition], *, is_lost: bool = False) -> None:
        keys = [(partition.topic, partition.partition) for partition in partitions]
        log.info("%s %s", "Lost" if is_lost else "Handing over", _describe(partitions))
        self._give_up(keys, is_lost)
        consumer.incremental_unassign([])

    def _give_up(self, keys: list[PartitionKey], is_lost: bool) -> None:
        self._on_revoked(keys, is_lost)
        self._owned.difference_update(keys)
        self._unopened.difference_update(keys)

    def _start_over(self) -> None:
        """After an outage librdkafka can send a request between two member ids, and takes the refusal as final."""
        log.warning("The group %s took this worker for an impostor; joining it again", self._name)
        self._give_up(list(self._owned), True)
        with suppress(KafkaException):
            self._consumer.close()
        self._consumer = Consumer(self._options)
        self.join(self._topics)

    def _lose(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._revoke(consumer, partitions, is_lost=True)

    def _look_up(self, keys: list[PartitionKey], answer: Future[Any]) -> None:
        """An admin client could ask too, but librdkafka's aborts the process if the coordinator is slow to answer."""
        try:
            with closing(Consumer(consumer_options(self._kafka, {}))) as consumer:
                answer.set_result(consumer.committed([TopicPartition(*key) for key in keys], timeout=3))
        except Exception as error:
            answer.set_exception(error)

    def _open(self, lookup: Future[Any]) -> None:
        self._lookup = None
        try:
            for committed in lookup.result():
                key = (committed.topic, committed.partition)
                if key in self._unopened and not committed.error:
                    has_offset = committed.offset >= 0
                    self._on_assigned(
                        key, Checkpoint.parse(committed.offset, committed.metadata) if has_offset else None
                    )
                    self._unopened.remove(key)
        except KafkaException as exception:
            self._report(exception.args[0])

    def _on_commit(self, error: KafkaError | None, offsets: list[TopicPartition]) -> None:
        self.unsure.update((offset.topic, offset.partition) for offset in offsets if error or offset.error)

    def _report(self, error: Any) -> None:
        if error.code() in _DENIED:
            raise SetupError(f"{error.str()}; grant this worker Read on the group {self._name} and its topics")
        if error.code() == KafkaError._FATAL and "fenced" in error.str():
            return self._start_over()
        if error.fatal() or error.code() == KafkaError._FATAL:
            raise SetupError(f"cannot take part in the group {self._name}: {error.str()}")
        log.warning("Group %s: %s", self._name, error.str())


def _describe(partitions: list[TopicPartition]) -> str:
    by_topic = groupby(sorted(partitions, key=attrgetter("topic", "partition")), attrgetter("topic"))
    return ", ".join(f"{topic} {[each.partition for each in group]}" for topic, group in by_topic)
