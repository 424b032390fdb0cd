"""Turns outcomes into records that their topics will take: a result, or an error event and a dead letter.

Each record is checked against what is known of its topic. The broker may still refuse it, and its batch with it.
Those replies are then sent again: as usual if the topic turns out to have changed, and otherwise each alone, so that
only the one which the broker objects to fails. That takes a rewind, unless they went to a caller's topic outside a
transaction: only then are their outcomes kept until the broker has answered.
"""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from confluent_kafka import KafkaError, Message, TopicPartition
from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.formats.base import Format, Replies, Reply
from inferstream.formats.dead_letter import dead_letter
from inferstream.formats.records import source_of
from inferstream.schemas.batch import Outcome, Outcomes
from inferstream.schemas.columns import runs, translate
from inferstream.schemas.encoding import encoding_output
from inferstream.schemas.messages import Failure, Rejected, Source
from inferstream.schemas.names import quote
from inferstream.schemas.units import MiB
from inferstream.streams.delivery import Delivery, Offsets, OnFailure
from inferstream.streams.destination import Destination
from inferstream.streams.ordering import format_of, record_of, tickets_of
from inferstream.streams.rewind import is_about_size, is_refusal
from inferstream.streams.suspects import Suspects
from inferstream.streams.topics import FRAMING, Topics, record_size

log = logging.getLogger(__name__)

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 2 * MiB
"""So many results are encoded before any is produced."""
_DROPPED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._DESTROY)
"""By the producer itself. The last is for a record that was on its way when it learnt that the topic is gone."""


class _Bounce(NamedTuple):
    """The replies that the broker has refused on one topic."""

    error: KafkaError
    ids: set[str | int]
    outcomes: list[Outcome]


class _Allowed(NamedTuple):
    """What a topic is sure to take: records below `size` bytes, on fewer than `partitions`."""

    size: int
    partitions: int


class KafkaDestination(Destination):
    """Writes replies and dead letters. Its methods wait while the producer is full."""

    def __init__(self, delivery: Delivery, topics: Topics, own_topics: Collection[str]) -> None:
        """`own_topics` are the configured ones. Callers name the others, which may come and go."""
        self._delivery, self._topics, self._own_topics = delivery, topics, own_topics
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

    def answer(self, outcomes: Outcomes) -> Sequence[Failure | None]:
        topics = {*self._own_topics, *filter(None, set(outcomes.requests.reply_topics))}
        return self._send_all(outcomes, self._prepare(topics))

    def is_too_large(self, outcome: Outcome) -> bool:
        try:
            reply = format_of(outcome.request).results(Outcomes.of([outcome])).row(0)
        except Rejected as rejection:
            return rejection.failure.code == "too_large"
        refusal = self._refusal(reply)
        return refusal.code == "too_large" if refusal else _size_of(reply) > self._topics[reply.topic].limit

    def answer_in_part(self, outcome: Outcome, sequence: int) -> None:
        """A partial reply that cannot be sent is dropped: the final one says why, or makes up for it."""
        reply = None
        with suppress(Rejected), encoding_output():
            reply = format_of(outcome.request).partial(outcome, sequence)
        if reply and not self._refusal(reply) and not self._is_doubtful(outcome, reply):
            on_failure = partial(self._on_failure, [outcome.request.id])
            self._produce(reply, on_failure if self._delivery.is_atomic else lambda error, message: None)

    def hurry(self) -> None:
        self._delivery.hurry()

    def flush(self) -> None:
        """Waits until every outcome given to `answer` has a reply that the broker has acknowledged."""
        self._wait_for_broker()
        while self._bounces:
            for outcome in self._review_bounces():
                self._send_all(Outcomes.of([outcome]), {})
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

    def _prepare(self, topics: set[str]) -> dict[str, _Allowed]:
        """Makes the producer ready for `topics`. Returns those whose records need no closer look."""
        self._topics.learn(topics)
        if self._bounces or self._has_new_id(topics):
            self.flush()
            self._renew_for(topics)
        for topic in filter(self._is_narrow, self._own_topics):
            if 0 < (size := self._topics[topic].limit // 2) < self._delivery.batch_bytes:
                self._delivery.limit_batches(size)
        usable = {
            topic: _Allowed(facts.limit, facts.partitions)
            for topic in topics
            if not ((facts := self._topics[topic]).refusal or facts.needs_key or self._is_narrow(topic))
        }
        for topic in usable:
            self._note_use(topic)
        return usable

    def _send_all(self, outcomes: Outcomes, usable: Mapping[str, _Allowed]) -> list[Failure | None]:
        """Returns each one's final failure, if any. So do the methods that it calls."""
        formats: list[Format | None] = translate(tickets_of(outcomes.requests), attrgetter("format"))
        if any(outcomes.failures):
            formats = [None if failure else format for format, failure in zip(formats, outcomes.failures, strict=True)]
        largest = max(outcomes.sizes) + max(outcomes.requests.sizes)
        step = max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // (largest + 1)))
        failures: list[Failure | None] = []
        for format, rows in runs(formats):
            for start in range(0, len(rows), step):
                part = outcomes.take(rows[start : start + step])
                failures += self._send_results(part, format, usable) if format else map(self._send_error, part)
        return failures

    def _send_results(self, outcomes: Outcomes, format: Format, usable: Mapping[str, _Allowed]) -> list[Failure | None]:
        try:
            replies = format.results(outcomes)
        except Rejected as rejection:
            if len(outcomes) == 1:
                return [self._send_error(replace(outcomes[0], failure=rejection.failure))]
            halves = range(len(outcomes) // 2), range(len(outcomes) // 2, len(outcomes))
            return [failure for rows in halves for failure in self._send_results(outcomes.take(rows), format, usable)]
        failures: list[Failure | None] = [None] * len(outcomes)
        for is_sure, rows in runs(self._are_sure(outcomes, replies, usable)):
            if is_sure:
                own = replies.take(rows)
                self._delivery.send(own, self._reporter(outcomes.take(rows), own))
                continue
            for row in rows:
                outcome = outcomes[row]
                refusal = self._send_first(outcome, [replies.row(row)])
                failures[row] = refusal and self._send_error(replace(outcome, failure=refusal))
        return failures

    def _are_sure(self, outcomes: Outcomes, replies: Replies, usable: Mapping[str, _Allowed]) -> list[bool]:
        """Whether each reply is sure to pass, as far as can be known."""
        # A request's size is more than its key and headers take.
        largest = max(map(len, filter(None, replies.values)), default=0) + max(outcomes.requests.sizes)
        last_partition = max(set(replies.partitions))

        def takes_all(topic: str) -> bool:
            return topic in usable and largest < usable[topic].size and last_partition < usable[topic].partitions

        sure = translate(replies.topics, takes_all)
        if not self._suspects:
            return sure
        suspects = map(self._suspects.includes, replies.topics, outcomes.requests.ids)
        return [is_sure and not is_suspect for is_sure, is_suspect in zip(sure, suspects, strict=True)]

    def _send_error(self, outcome: Outcome) -> Failure:
        """Sends the error event and the dead letter of an outcome with a failure."""
        assert outcome.failure
        request, format = outcome.request, format_of(outcome.request)
        failure = format.censor(outcome.failure)
        refusal = self._send_first(outcome, format.error(request, failure))
        if refusal:
            topic = request.reply_topic
            if topic and topic not in self._own_topics and self._suspects.includes(topic, request.id):
                # Not even the least error event passed, so the replies that follow need not be tried.
                self._topics.bar(topic, "refuses replies")
                self._suspects.add_topic(topic, time.monotonic())
            failure = Rejected("reply_topic_refused", refusal.message).failure
            outcome = Outcome(replace(request, reply_topic=None, reply_partition=-1), failure=failure)
            self._require(outcome, failure, format.error(outcome.request, failure))
        if format.dead_letters and failure.code != "deadline_exceeded":
            self._require(outcome, failure, dead_letter(record_of(request), request.model, failure, format))
        return failure

    def _send_first(self, outcome: Outcome, forms: Iterable[Reply]) -> Failure | None:
        """Sends the first form that its topic will take. If there is none, it returns why the last was refused."""
        for reply in forms:
            refusal = self._refusal(reply) or self._offer(outcome, reply)
            if refusal is None:
                break
        return refusal

    def _require(self, outcome: Outcome, failure: Failure, forms: Iterable[Reply]) -> None:
        refusal = self._send_first(outcome, forms)
        if refusal:
            source = source_of(record_of(outcome.request))
            raise SetupError(f"cannot record why {source} failed ({failure.code}): {refusal.message}")

    def _refusal(self, reply: Reply) -> Failure | None:
        """Why the broker would refuse a record, as far as that can be known."""
        topic, partition = reply.topic, reply.partition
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

    def _offer(self, outcome: Outcome, reply: Reply) -> Failure | None:
        """Sends a record. If it is doubtful, this waits for the broker and returns any refusal."""
        topic = reply.topic
        if not self._is_doubtful(outcome, reply):
            is_kept = not self._delivery.is_atomic and topic not in self._own_topics
            ids = [outcome.request.id]
            self._produce(reply, partial(self._on_bounce, outcome) if is_kept else partial(self._on_failure, ids))
            return None
        self._note_use(topic)
        error = self._delivery.send_alone(self._keyed(reply))
        if error is None:
            self._suspects.clear(topic, outcome.request.id, _identity(outcome, reply))
            return None
        if self._topics.has_changed(topic):
            return self._refusal(reply) or self._offer(outcome, reply)
        message = f"the broker refused a reply of {_size_of(reply)} bytes on {quote(topic)}: {error.str()}"
        return Rejected("too_large" if is_about_size(error) else "reply_topic_refused", message).failure

    def _is_doubtful(self, outcome: Outcome, reply: Reply) -> bool:
        if self._suspects and self._suspects.includes(reply.topic, outcome.request.id, _identity(outcome, reply)):
            return True
        facts = self._topics[reply.topic]
        return facts.is_hidden and _size_of(reply) > facts.limit

    def _produce(self, reply: Reply, on_failure: OnFailure) -> None:
        topic, reply = reply.topic, self._keyed(reply)
        if self._is_narrow(topic):
            # The size of batches is one setting for all topics, so this topic's are cut short instead.
            if self._unflushed[topic] + _size_of(reply) > self._topics[topic].limit:
                self._wait_for_broker()
            self._unflushed[topic] += _size_of(reply)
        self._note_use(topic)
        self._delivery.send(Replies.of(reply), on_failure)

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
        needs_key = reply.key is None and self._topics[reply.topic].needs_key
        return reply._replace(key=uuid.uuid4().bytes) if needs_key else reply

    def _is_narrow(self, topic: str) -> bool:
        """Whether a full batch would be too large for it."""
        return self._topics[topic].limit < self._delivery.batch_bytes + FRAMING

    def _wait_for_broker(self) -> None:
        self._delivery.flush()
        self._unflushed.clear()

    def _review_bounces(self) -> list[Outcome]:
        """Finds which of the refused replies must go alone next time, and returns the outcomes that were kept."""
        bounces, self._bounces = self._bounces, {}
        for topic, bounce in bounces.items():
            if not is_refusal(bounce.error):
                continue
            log.warning("Kafka refused replies on %s, which are tried again: %s", topic, bounce.error.str())
            if not self._topics.has_changed(topic):
                self._suspects.add(topic, bounce.ids, time.monotonic())
                if is_about_size(bounce.error):
                    self._topics.guess_lower(topic)
        return [outcome for bounce in bounces.values() for outcome in bounce.outcomes]

    def _on_failure(self, ids: Sequence[str | int], error: KafkaError, message: Message) -> None:
        self._delivery.fail(error, message)
        if is_refusal(error):
            self._bounce(error, message).ids.update(ids)

    def _reporter(self, outcomes: Outcomes, replies: Replies) -> OnFailure:
        """One callback for all of `replies`. One for each would be slow to make and to free."""
        on_failure = partial(self._on_failure, outcomes.requests.ids)
        if self._delivery.is_atomic or set(replies.topics).issubset(self._own_topics):
            return on_failure
        reported: set[int] = set()

        def report(error: KafkaError, message: Message) -> None:
            if message.topic() in self._own_topics:
                return on_failure(error, message)
            # Replies that are alike cannot be told apart. To repeat one is better than to lose one.
            bounced = message.topic(), message.value(), message.key() or None
            for row, (topic, value, key, _, _) in enumerate(zip(*replies, strict=True)):
                if (topic, value, key or None) == bounced and row not in reported:
                    reported.add(row)
                    self._on_bounce(outcomes[row], error, message)

        return report

    def _on_bounce(self, outcome: Outcome, error: KafkaError, message: Message) -> None:
        if not (is_refusal(error) or error.code() in _DROPPED):
            return self._delivery.fail(error, message)
        bounce = self._bounce(error, message)
        bounce.ids.add(outcome.request.id)
        bounce.outcomes.append(outcome)

    def _bounce(self, error: KafkaError, message: Message) -> _Bounce:
        return self._bounces.setdefault(str(message.topic()), _Bounce(error, set(), []))


def _size_of(reply: Reply) -> int:
    return record_size(reply.value, reply.key, reply.headers)


def _identity(outcome: Outcome, reply: Reply) -> tuple[Source, int]:
    """The size tells a request's result and the forms of its error event apart."""
    return source_of(record_of(outcome.request)), _size_of(reply)
