"""Turns finished jobs into records that their topics will take: a result, or an error event and a dead letter."""

import logging
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from inferstream.errors import SetupError
from inferstream.formats.base import Reply, source_of
from inferstream.formats.dead_letter import dead_letter
from inferstream.schemas.encoding import encoding_output
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.names import quote
from inferstream.schemas.units import KiB
from inferstream.streams.delivery import Delivery, Offsets, Rewind
from inferstream.streams.output import Output
from inferstream.streams.topics import FRAMING, Topics, record_size
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

_AT_ONCE, _LARGE_OUTCOME = 128, 64 * KiB
"""So many small results are encoded before any is produced; see `schemas.columns`."""
_TOPIC_ERRORS = (KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION, KafkaError.TOPIC_AUTHORIZATION_FAILED)


class Outbox(Output):
    """It waits while the producer is full."""

    def __init__(self, delivery: Delivery, topics: Topics, own_topics: Collection[str]) -> None:
        """`own_topics` are the configured ones. Callers name the others, which may come and go."""
        self._delivery, self._topics, self._own_topics = delivery, topics, own_topics
        self.commit_seconds = delivery.commit_seconds
        self._bounced: list[tuple[Job, str, KafkaError]] = []

    def answer(self, jobs: list[Job]) -> None:
        topics = {*self._own_topics, *filter(None, {job.request.reply_to for job in jobs})}
        self._topics.learn(topics)
        for topic in topics:
            self._fit_batches(topic)
        usable = {
            topic: (facts.limit, facts.partitions)
            for topic in topics
            if not (facts := self._topics[topic]).refusal and not facts.needs_key
        }
        for start in range(0, len(jobs), _AT_ONCE):
            self._answer_together(jobs[start : start + _AT_ONCE], usable)

    def is_too_large(self, job: Job) -> bool:
        reply = None
        with suppress(Rejected), encoding_output():
            reply = type(job.outcome) is not Failure and job.track.format.result(job)
        return bool(reply and (refusal := self._refusal(reply)) and refusal.code == "too_large")

    def answer_in_part(self, job: Job, sequence: int, output: Any) -> None:
        """A partial reply that cannot be sent is dropped: the final one says why, or makes up for it."""
        reply = None
        with suppress(Rejected), encoding_output():
            reply = job.track.format.partial(job, sequence, output)
        if reply and not self._refusal(reply):
            self._produce(reply, lambda error, message: None)

    def hurry(self) -> None:
        self._delivery.hurry()

    def flush(self) -> None:
        """Waits until every job given to `answer` has a reply that the broker has acknowledged."""
        self._delivery.flush()
        while bounced := self._bounced:
            self._bounced = []
            for topic in {topic for _, topic, _ in bounced}:
                self._topics.forget(topic)
            for job, topic, error in bounced:
                is_about_size = error.code() in (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
                if not (is_about_size and self._topics[topic].limit < self._delivery.batch_bytes):
                    _refuse(job, f"the broker refused the reply on {quote(topic)}: {error.str()}")
                self._answer_with_care(job)
            self._delivery.flush()

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        self._delivery.commit(offsets, group, wait=wait)

    def reset(self) -> None:
        """The cause may be that a topic has changed."""
        self._delivery.reset()
        self._bounced.clear()
        for topic in self._own_topics:
            self._topics.forget(topic)

    def close(self) -> None:
        self._delivery.close()

    def _answer_together(self, jobs: list[Job], usable: dict[str, tuple[int, int]]) -> None:
        """Whatever goes wrong here happens again in `_answer_with_care`, and is dealt with there."""
        own, produce = self._own_topics, self._delivery.begin().produce
        replies = _small_results(jobs)
        on_bounce = partial(self._on_bounce_among, jobs, replies)  # One for each would be slow to make and to free.
        for job, reply in zip(jobs, replies, strict=True):
            if reply:
                topic, value, key, partition, headers = reply
                try:
                    limit, partitions = usable[topic]
                    # The job's size is more than its key and headers take. Keywords would slow the call by half.
                    if partition < partitions and len(value) + job.size < limit:
                        produce(topic, value, key, partition, None if topic in own else on_bounce, None, 0, headers)
                        continue
                except Exception:
                    pass
            self._answer_with_care(job)
            produce = self._delivery.begin().produce

    def _answer_with_care(self, job: Job) -> None:
        format = job.track.format
        if type(job.outcome) is not Failure:
            try:
                with encoding_output():
                    reply = format.result(job)
            except Rejected as rejection:
                job.outcome = rejection.failure
            else:
                if reply is None or self._send(job, [reply]):
                    return
        if not self._send(job, format.error(job)):
            _refuse(job, job.outcome.message)
            self._require(job, format.error(job))
        if format.dead_letters and job.outcome.code != "deadline_exceeded":
            self._require(job, dead_letter(job, format))

    def _send(self, job: Job, forms: Iterable[Reply]) -> bool:
        """Sends the first form that its topic will take. If none, the job fails for that reason."""
        for reply in forms:
            refusal = self._refusal(reply)
            if refusal is None:
                self._produce(reply, None if reply[0] in self._own_topics else partial(self._on_bounce, job))
                return True
        assert refusal
        job.outcome = refusal
        return False

    def _require(self, job: Job, forms: Iterable[Reply]) -> None:
        failure = job.outcome
        if not self._send(job, forms):
            raise SetupError(
                f"cannot record why {source_of(job.record)} failed ({failure.code}): {job.outcome.message}"
            )

    def _refusal(self, reply: Reply) -> Failure | None:
        topic, value, key, partition, headers = reply
        if partition >= self._topics[topic].partitions > 0:
            self._topics.forget(topic, older_than=0.1)  # Partitions may have been added.
        facts = self._topics[topic]
        reason = facts.refusal
        if not reason and partition >= facts.partitions:
            reason = f"has no partition {partition}"
        if reason:
            return Failure("reply_topic_refused", f"the topic {quote(topic)} {reason}")
        size = record_size(value, key, headers)
        limits = {f"the topic {quote(topic)}": facts.limit, "`limits.memory`": self._delivery.largest_record}
        for what, limit in limits.items():
            if size > limit:
                return Failure("too_large", f"the reply has {size} bytes; {what} allows at most {limit}")
        return None

    def _produce(self, reply: Reply, on_failure: Callable[[KafkaError | None, Message], None] | None) -> None:
        topic, value, key, partition, _ = reply
        headers: Any = reply[4]
        self._fit_batches(topic)
        if key is None and self._topics[topic].needs_key:
            key = uuid.uuid4().bytes  # A compacted topic refuses a record without one.
        is_refreshed = False
        while True:
            producer = self._delivery.begin()
            try:
                return producer.produce(topic, value, key, partition, on_failure, headers=headers)
            except BufferError:
                watchdog.beat()
                producer.poll(0.005)
            except KafkaException as exception:
                error = exception.args[0]
                if error.code() not in _TOPIC_ERRORS or (is_refreshed and on_failure is None):
                    raise Rewind(error.str()) from exception
                if is_refreshed and on_failure:
                    return on_failure(error, Message(topic))
                with suppress(KafkaException):  # The topic may have grown, or been made anew, since the producer asked.
                    producer.list_topics(topic, timeout=3)
                is_refreshed = True

    def _fit_batches(self, topic: str) -> None:
        if 0 < (limit := self._topics[topic].limit) < self._delivery.batch_bytes + FRAMING:
            self._delivery.limit_batches(limit // 2)

    def _on_bounce_among(self, jobs: list[Job], replies: list[Any], error: KafkaError | None, message: Message) -> None:
        bounced = message.topic(), message.value(), message.key() or None
        # Replies that are alike cannot be told apart. To fail one too many is better than to lose one.
        for index, reply in enumerate(replies):
            if reply and (reply[0], reply[1], reply[2] or None) == bounced:
                replies[index] = None
                self._on_bounce(jobs[index], error, message)

    def _on_bounce(self, job: Job, error: KafkaError | None, message: Message) -> None:
        if error:
            self._bounced.append((job, str(message.topic()), error))


def _small_results(jobs: list[Job]) -> list[Any]:
    """With None for a job that has none, or a large one: many of those would take much memory."""
    replies = []
    for job in jobs:
        try:
            is_small = type(job.outcome) is not Failure and job.outcome_size < _LARGE_OUTCOME
            replies.append(job.track.format.result(job) if is_small else None)
        except Exception:
            replies.append(None)
    return replies


def _refuse(job: Job, message: str) -> None:
    """Fails a job whose reply cannot go where it asked, so that its error event goes to the default place."""
    job.outcome = Rejected("reply_topic_refused", message).failure
    job.request.reply_to, job.partition = None, -1
