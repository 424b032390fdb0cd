"""What the broker says of the topics that we write.

librdkafka fails a whole batch that is too large for its topic, and holds up `flush` for a topic that does not exist.
So every record is checked against these facts before it is produced.
"""

import logging
import time
from collections.abc import Collection
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AclOperation, ConfigResource, NewTopic, ResourceType

from inferstream.errors import SetupError
from inferstream.schemas.config import TopicsConfig
from inferstream.schemas.job import Headers
from inferstream.schemas.units import KAFKA_MESSAGE_LIMIT
from inferstream.streams.admin import Admin
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

FRAMING = 100
"""More than the bytes that Kafka puts around a batch of one record."""
_REQUEST_SECONDS = 3
_MISSING = "does not exist"
_REFUSALS = {
    KafkaError.UNKNOWN_TOPIC_OR_PART: _MISSING,
    KafkaError.TOPIC_EXCEPTION: "is not a valid name",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "may not be written",
}


def record_size(value: bytes | None, key: bytes | None, headers: Headers | None) -> int:
    """What a topic's limit must allow."""
    size = FRAMING + len(value or b"") + len(key or b"")
    return size + sum(10 + len(name.encode()) + len(content or b"") for name, content in headers or ())


class TopicFacts(NamedTuple):
    learnt_at: float
    refusal: str | None = None
    partitions: int = 0
    limit: int = 0
    """The largest batch, and so the largest record, in bytes."""
    needs_key: bool = False

    def is_fresh(self, now: float) -> bool:
        return now - self.learnt_at < (0.1 if self.refusal else 30)  # A caller may be about to create its topic.


class Topics:
    """A cache for one thread. Its look-ups wait out an outage of the broker."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._facts: dict[str, TopicFacts] = {}

    def __getitem__(self, topic: str) -> TopicFacts:
        if topic not in self._facts:
            self.learn([topic])
        return self._facts[topic]

    def learn(self, topics: Collection[str]) -> None:
        """Looks up, together, those of `topics` that are unknown or have been known for too long."""
        now = time.monotonic()
        if len(self._facts) > 10_000:
            self._facts = {topic: facts for topic, facts in self._facts.items() if facts.is_fresh(now)}
        while stale := [t for t in topics if t not in self._facts or not self._facts[t].is_fresh(now)]:
            watchdog.beat()
            try:
                self._look_up(stale)
            except KafkaException as error:
                log.warning("Waiting for Kafka to describe the topic %s: %s", stale[0], error.args[0].str())
                time.sleep(0.2)

    def forget(self, topic: str, older_than: float = 0) -> None:
        if topic in self._facts and time.monotonic() - self._facts[topic].learnt_at >= older_than:
            del self._facts[topic]

    def prepare(
        self, read: Collection[str], written: Collection[str], dead_letters: Collection[str], config: TopicsConfig
    ) -> None:
        """Creates the missing topics where that is allowed. Raises `SetupError` if any cannot be used."""
        self.learn([*read, *written])
        missing = sorted(topic for topic in {*read, *written} if self[topic].refusal == _MISSING)
        if missing and not config.create:
            raise SetupError(
                f"these topics do not exist: {', '.join(missing)}; create them, or set `create = true` under [topics]"
            )
        self.create([NewTopic(topic, config.partitions) for topic in missing if topic in read])
        # A dead letter is its request and a little more.
        room = {"max.message.bytes": str(max([KAFKA_MESSAGE_LIMIT, *(self[topic].limit for topic in read)]) + 16_384)}
        options = dict.fromkeys(dead_letters, room)
        self.create([NewTopic(t, config.partitions, config=options.get(t, {})) for t in missing if t not in read])
        for topic in read:
            if self[topic].needs_key:
                log.warning("%s is compacted: a record that is replaced before it is read gets no reply", topic)
        for topic in written:
            if refusal := self[topic].refusal:
                raise SetupError(f"the topic {topic} {refusal}; grant this worker Write and DescribeConfigs on it")

    def create(self, new: list[NewTopic]) -> None:
        """Raises `SetupError` for one that neither exists nor can be created."""
        if not (topics := [each.topic for each in new]):
            return
        for topic, created in self._admin.client.create_topics(new).items():
            try:
                self._admin.result(created)
                log.info("Created the topic %s", topic)
            except KafkaException as error:
                if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise SetupError(f"cannot create the topic {topic}: {error.args[0].str()}") from error
        while any(self[topic].refusal == _MISSING for topic in topics):  # Brokers hear of it a moment later.
            time.sleep(0.05)
            self.learn(topics)

    def _look_up(self, topics: list[str]) -> None:
        described = self._admin.client.describe_topics(
            TopicCollection(topics), include_authorized_operations=True, request_timeout=_REQUEST_SECONDS
        )
        resources = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
        configs = self._admin.client.describe_configs(resources, request_timeout=_REQUEST_SECONDS)
        for topic, resource in zip(topics, resources, strict=True):
            try:
                description = self._admin.result(described[topic])
            except KafkaException as error:
                if error.args[0].code() not in _REFUSALS:
                    raise
                self._facts[topic] = TopicFacts(time.monotonic(), _REFUSALS[error.args[0].code()])
                continue
            try:
                settings = {name: entry.value for name, entry in self._admin.result(configs[resource]).items()}
            except KafkaException as error:
                if error.args[0].code() not in _REFUSALS:
                    raise
                # Without its limit, a reply that is too large would be tried for ever.
                is_hidden = error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
                self._facts[topic] = TopicFacts(time.monotonic(), "hides its size limit" if is_hidden else _MISSING)
                continue
            operations = description.authorized_operations
            is_denied = bool(operations) and not {AclOperation.WRITE, AclOperation.ALL} & set(operations)
            self._facts[topic] = TopicFacts(
                learnt_at=time.monotonic(),
                refusal="may not be written" if is_denied else None,
                partitions=len(description.partitions),
                limit=int(settings.get("max.message.bytes", KAFKA_MESSAGE_LIMIT)),
                needs_key="compact" in settings.get("cleanup.policy", ""),
            )
