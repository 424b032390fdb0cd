"""Turns finished jobs into records that their topics will take: a result, or an error event and a dead letter.

Each record is checked against what is known of its topic. The broker may still refuse it, and its batch with it.
Those replies are then sent again: as usual if the topic turns out to have changed, and otherwise each alone, so that
only the one which the broker objects to fails. That takes a rewind, unless they went to a caller's topic outside a
transaction: only then are their jobs kept until the broker has answered.
"""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, Message, TopicPartition

from inferstream.errors import SetupError
from inferstream.formats.base import Reply, source_of
from inferstream.formats.dead_letter import dead_letter
from inferstream.schemas.config import Limits
from inferstream.schemas.encoding import encoding_output
from inferstream.schemas.footprint import check_output_size
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.names import quote
from inferstream.schemas.units import KiB
from inferstream.streams.delivery import Delivery, Offsets, OnFailure
from inferstream.streams.output import Output
from inferstream.streams.rewind import is_about_size, is_refusal
from inferstream.streams.suspects import Suspects
from inferstream.streams.topics import FRAMING, Topics, record_size

log = logging.getLogger(__name__)

_AT_ONCE, _LARGE_OUTCOME = 128, 64 * KiB
"""So many small results are encoded before any is produced; see `schemas.columns`."""
_PURGED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)


class _Bounce(NamedTuple):
    """The replies that the broker has refused on one topic."""

    error: KafkaError
    ids: set[Any]
    jobs: list[Job]


class Outbox(Output):
    """The output that writes to Kafka. It waits while the producer is full."""

    def __init__(self, delivery: Delivery, topics: Topics, own_topics: Collection[str], limits: Limits) -> None:
        """`own_topics` are the configured ones. Callers name the others, which may come and go."""
        self._delivery, self._topics, self._own_topics, self._limits = delivery, topics, own_topics, limits
        self.commit_seconds = delivery.commit_seconds
        self._bounces: dict[str, _Bounce] = {}
        self._suspects = Suspects()
        self._ids: dict[str, int | None] = {}
        """Of the topics that the producer knows. It could not write to one that has been created again."""
        self._recent: set[str] = set()
        """The topics that may have records on their way."""
        delivery.on_delay = self._look_for_new_ids
        self._unflushed: Counter[str] = Counter()
        """The bytes sent to each narrow topic that may yet share a batch."""

    def answer(self, jobs: list[Job]) -> None:
        topics = {*self._own_topics, *filter(None, {job.request.reply_to for job in jobs})}
        self._topics.learn(topics)
        if self._bounces or self._has_new_id(topics):
            self.flush()
            self._renew_for(topics)
        for topic in filter(self._is_narrow, self._own_topics):
            if 0 < (size := self._topics[topic].limit // 2) < self._delivery.batch_bytes:
                self._delivery.limit_batches(size)
        usable = {
            topic: (facts.limit, facts.partitions)
            for topic in topics
            if not ((facts := self._topics[topic]).refusal or facts.needs_key or self._is_narrow(topic))
        }
        for topic in usable:
            self._note_use(topic)
        for start in range(0, len(jobs), _AT_ONCE):
            self._answer_together(jobs[start : start + _AT_ONCE], usable)

    def is_too_large(self, job: Job) -> bool:
        try:
            reply = None if type(job.outcome) is Failure else self._result(job)
        except Rejected as rejection:
            return rejection.failure.code == "too_large"
        if not reply:
            return False
        refusal = self._refusal(reply)
        return refusal.code == "too_large" if refusal else _size_of(reply) > self._topics[reply[0]].limit

    def answer_in_part(self, job: Job, sequence: int, output: Any) -> None:
        """A partial reply that cannot be sent is dropped: the final one says why, or makes up for it."""
        reply = None
        with suppress(Rejected), encoding_output():
            reply = job.track.format.partial(job, sequence, output)
        if reply and not self._refusal(reply) and not self._is_doubtful(job, reply):
            on_failure = partial(self._on_failure, [job.request.id])
            self._produce(reply, on_failure if self._delivery.is_atomic else lambda error, message: None)

    def hurry(self) -> None:
        self._delivery.hurry()

    def flush(self) -> None:
        """Waits until every job given to `answer` has a reply that the broker has acknowledged."""
        self._wait_for_broker()
        while self._bounces:
            for job in self._review_bounces():
                self._answer_with_care(job)
            self._wait_for_broker()
        self._recent.clear()

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        self._delivery.commit(offsets, group, wait=wait)
        self._suspects.settle(time.monotonic())

    def reset(self) -> None:
        """The cause may be that a topic has changed."""
        self._delivery.reset()
        self._ids.clear()
        self._review_bounces()
        for topic in self._own_topics:
            self._topics.forget(topic)

    def close(self) -> None:
        self._delivery.close()

    def _answer_together(self, jobs: list[Job], usable: dict[str, tuple[int, int]]) -> None:
        """Whatever goes wrong here happens again in `_answer_with_care`, and is dealt with there."""
        own, produce = self._own_topics, self._delivery.begin().produce
        replies = _small_results(jobs)
        if self._suspects:
            pairs = zip(jobs, replies, strict=True)
            replies = [None if r and self._suspects.includes(r[0], job.request.id) else r for job, r in pairs]
        # A callback for each reply would be slow to make and to free.
        on_failure = partial(self._on_failure, [job.request.id for job in jobs])
        on_bounce = on_failure if self._delivery.is_atomic else partial(self._on_bounce_among, jobs, replies)
        for job, reply in zip(jobs, replies, strict=True):
            if reply:
                topic, value, key, partition, headers = reply
                try:
                    limit, partitions = usable[topic]
                    # The job's size is more than its key and headers take. Keywords would slow the call by half.
                    if partition < partitions and len(value) + job.size < limit:
                        callback = on_failure if topic in own else on_bounce
                        produce(topic, value, key, partition, callback, None, 0, headers)
                        continue
                except Exception:
                    pass
            self._answer_with_care(job)
            produce = self._delivery.begin().produce

    def _answer_with_care(self, job: Job) -> None:
        format = job.track.format
        if type(job.outcome) is not Failure:
            try:
                reply = self._result(job)
            except Rejected as rejection:
                job.outcome = rejection.failure
            else:
                if reply is None or self._send(job, [reply]):
                    return
        if not self._send(job, format.error(job)):
            topic = job.request.reply_to
            if topic and topic not in self._own_topics and self._suspects.includes(topic, job.request.id):
                # Not even the least error event passed, so the replies that follow need not be tried.
                self._topics.bar(topic, "refuses replies")
                self._suspects.add_topic(topic, time.monotonic())
            job.outcome = Rejected("reply_topic_refused", job.outcome.message).failure
            job.request.reply_to, job.partition = None, -1
            self._require(job, format.error(job))
        if format.dead_letters and job.outcome.code != "deadline_exceeded":
            self._require(job, dead_letter(job, format))

    def _result(self, job: Job) -> Reply | None:
        """Raises `Rejected` for an output that cannot be encoded."""
        with encoding_output():
            check_output_size(job.outcome, job.is_json, self._limits)
            reply: Reply | None = job.track.format.result(job)
        return reply

    def _send(self, job: Job, forms: Iterable[Reply]) -> bool:
        """Sends the first form that its topic will take. If none, the job fails for that reason."""
        for reply in forms:
            refusal = self._refusal(reply) or self._offer(job, reply)
            if refusal is None:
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
        """Why the broker would refuse a record, as far as that can be known."""
        topic, partition = reply[0], reply[3]
        if topic in self._own_topics:
            self._topics.wait_for(topic)
        facts, size = self._topics[topic], _size_of(reply)
        if (size > facts.limit > 0 and not facts.is_hidden) or partition >= facts.partitions > 0:
            self._topics.forget(topic, older_than=0.1)  # Its limit may have been raised, or partitions added.
        facts = self._topics[topic]
        reason = facts.refusal
        if not reason and partition >= facts.partitions:
            reason = f"has no partition {partition}"
        if reason:
            return Failure("reply_topic_refused", f"the topic {quote(topic)} {reason}")
        limits = {} if facts.is_hidden else {f"the topic {quote(topic)}": facts.limit}
        for what, limit in (limits | {"`limits.memory`": self._delivery.largest_record}).items():
            if size > limit:
                return Failure("too_large", f"the reply has {size} bytes; {what} allows at most {limit}")
        return None

    def _offer(self, job: Job, reply: Reply) -> Failure | None:
        """Sends a record. If it is doubtful, this waits for the broker and returns any refusal."""
        topic = reply[0]
        if not self._is_doubtful(job, reply):
            if self._delivery.is_atomic or topic in self._own_topics:
                self._produce(reply, partial(self._on_failure, [job.request.id]))
            else:
                self._produce(reply, partial(self._on_bounce, job))
            return None
        self._note_use(topic)
        error = self._delivery.send_alone(self._keyed(reply))
        if error is None:
            self._suspects.clear(topic, job.request.id, _identity(job, reply))
            return None
        if self._topics.has_changed(topic):
            return self._refusal(reply) or self._offer(job, reply)
        message = f"the broker refused a reply of {_size_of(reply)} bytes on {quote(topic)}: {error.str()}"
        return Rejected("too_large" if is_about_size(error) else "reply_topic_refused", message).failure

    def _is_doubtful(self, job: Job, reply: Reply) -> bool:
        if self._suspects and self._suspects.includes(reply[0], job.request.id, _identity(job, reply)):
            return True
        facts = self._topics[reply[0]]
        return facts.is_hidden and _size_of(reply) > facts.limit

    def _produce(self, reply: Reply, on_failure: OnFailure) -> None:
        topic, reply = reply[0], self._keyed(reply)
        if self._is_narrow(topic):
            # The size of batches is one setting for all topics, so this topic's are cut short instead.
            if self._unflushed[topic] + _size_of(reply) > self._topics[topic].limit:
                self._wait_for_broker()
            self._unflushed[topic] += _size_of(reply)
        self._note_use(topic)
        self._delivery.send(reply, on_failure)

    def _note_use(self, topic: str) -> None:
        self._recent.add(topic)
        self._ids.setdefault(topic, self._topics[topic].id)

    def _has_new_id(self, topics: Collection[str]) -> bool:
        return any(self._topics[topic].id not in (None, self._ids[topic]) for topic in self._ids.keys() & topics)

    def _renew_for(self, topics: Collection[str]) -> None:
        """librdkafka ignores the leaders of a topic that was created again, if their epochs are below the old ones'."""
        if self._has_new_id(topics):
            self._delivery.renew("a reply topic was deleted and created again")
            self._ids = {topic: self._topics[topic].id for topic in self._recent}

    def _look_for_new_ids(self) -> None:
        self._topics.refresh(self._recent)
        self._renew_for(self._recent)

    def _keyed(self, reply: Reply) -> Reply:
        """A compacted topic refuses a record without a key."""
        topic, value, key, partition, headers = reply
        needs_key = key is None and self._topics[topic].needs_key
        return (topic, value, uuid.uuid4().bytes, partition, headers) if needs_key else reply

    def _is_narrow(self, topic: str) -> bool:
        """Whether a full batch would be too large for it."""
        return self._topics[topic].limit < self._delivery.batch_bytes + FRAMING

    def _wait_for_broker(self) -> None:
        self._delivery.flush()
        self._unflushed.clear()

    def _review_bounces(self) -> list[Job]:
        """Finds which of the refused replies must go alone next time, and returns the jobs that were kept."""
        bounces, self._bounces = self._bounces, {}
        for topic, bounce in bounces.items():
            if not is_refusal(bounce.error):
                continue
            log.warning("Kafka refused replies on %s, which are tried again: %s", topic, bounce.error.str())
            if not self._topics.has_changed(topic):
                self._suspects.add(topic, bounce.ids, time.monotonic())
                if is_about_size(bounce.error):
                    self._topics.guess_lower(topic)
        return [job for bounce in bounces.values() for job in bounce.jobs]

    def _on_failure(self, ids: list[Any], error: KafkaError, message: Message) -> None:
        self._delivery.fail(error, message)
        if is_refusal(error):
            self._bounce(error, message).ids.update(ids)

    def _on_bounce_among(self, jobs: list[Job], replies: list[Any], error: KafkaError, message: Message) -> None:
        bounced = message.topic(), message.value(), message.key() or None
        # Replies that are alike cannot be told apart. To repeat one is better than to lose one.
        for index, reply in enumerate(replies):
            if reply and (reply[0], reply[1], reply[2] or None) == bounced:
                replies[index] = None
                self._on_bounce(jobs[index], error, message)

    def _on_bounce(self, job: Job, error: KafkaError, message: Message) -> None:
        if not (is_refusal(error) or error.code() in _PURGED):
            return self._delivery.fail(error, message)
        bounce = self._bounce(error, message)
        bounce.ids.add(job.request.id)
        bounce.jobs.append(job)

    def _bounce(self, error: KafkaError, message: Message) -> _Bounce:
        return self._bounces.setdefault(str(message.topic()), _Bounce(error, set(), []))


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


def _size_of(reply: Reply) -> int:
    return record_size(reply[1], reply[2], reply[4])


def _identity(job: Job, reply: Reply) -> tuple[Any, int]:
    """The size tells a job's result and the forms of its error event apart."""
    return source_of(job.record), _size_of(reply)
