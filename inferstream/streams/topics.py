"""What the broker says of the topics that we use.

librdkafka fails a whole batch that is too large for its topic, and holds up `flush` for a topic that does not exist.
So every record is checked against these facts before it is produced.
"""

import logging
import time
import zlib
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AclOperation, ConfigResource, NewTopic, ResourceType

from inferstream.config.tables import TopicsConfig
from inferstream.errors import SetupError
from inferstream.schemas.batch import Headers
from inferstream.schemas.units import KAFKA_MESSAGE_LIMIT
from inferstream.streams.admin import Admin
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

FRAMING = 100
"""More than the bytes that Kafka puts around a batch of one record."""
COMPACTED = (
    "is compacted, which drops a waiting request whose key comes again; "
    "set its cleanup.policy to delete or, if that is meant, list it in `topics.compacted`"
)
_REQUEST_SECONDS = 3
_RECREATION_SECONDS = 30
"""How long a configured topic that has been deleted is waited for."""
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


def id_of(description: Any) -> int:
    """A digest of a topic's id, which changes when the topic is created again. Brokers before 2.8 give all the same."""
    return zlib.crc32(str(description.topic_id).encode())


class TopicFacts(NamedTuple):
    refusal: str | None = None
    """Why it cannot be written, if it cannot."""
    id: int | None = None
    partitions: int = 0
    limit: int = 0
    """The largest batch, and so the largest record, in bytes."""
    needs_key: bool = False
    """Whether it is compacted."""
    is_hidden: bool = False
    """Whether its settings may not be read, so that `limit` and `needs_key` are guesses."""


class _Entry(NamedTuple):
    facts: TopicFacts
    learnt_at: float
    seconds: float

    def is_fresh(self, now: float) -> bool:
        return now - self.learnt_at < self.seconds


class Topics:
    """A cache for one thread. Its look-ups wait out an outage of the broker."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._entries: dict[str, _Entry] = {}

    def __getitem__(self, topic: str) -> TopicFacts:
        if topic not in self._entries:
            self.learn([topic])
        return self._entries[topic].facts

    def learn(self, topics: Collection[str]) -> None:
        """Looks up, together, those of `topics` that are unknown or have been known for too long."""
        now = time.monotonic()
        if len(self._entries) > 10_000:
            self._entries = {topic: entry for topic, entry in self._entries.items() if entry.is_fresh(now)}
        while stale := [t for t in set(topics) if t not in self._entries or not self._entries[t].is_fresh(now)]:
            watchdog.beat()
            try:
                self._look_up(stale)
            except KafkaException as error:
                log.warning("Waiting for Kafka to describe the topic %s: %s", stale[0], error.args[0].str())
                time.sleep(0.2)

    def forget(self, topic: str, older_than: float = 0) -> None:
        if topic in self._entries and time.monotonic() - self._entries[topic].learnt_at >= older_than:
            del self._entries[topic]

    def has_changed(self, topic: str) -> bool:
        """Looks it up again, and says whether it differs from what was known."""
        known = self[topic]
        self.refresh([topic])
        return self[topic] != known

    def refresh(self, topics: Collection[str]) -> None:
        for topic in self._entries.keys() & topics:
            self._note(topic, self[topic], seconds=0)
        self.learn(topics)

    def bar(self, topic: str, refusal: str) -> None:
        """Takes it for unwritable, for a moment."""
        if not self[topic].refusal:
            self._note(topic, self[topic]._replace(refusal=refusal), seconds=2)

    def guess_lower(self, topic: str) -> None:
        """Follows the refusal of a batch for its size."""
        if self[topic].is_hidden:
            self._note(topic, self[topic]._replace(limit=self[topic].limit // 8))

    def wait_for(self, topic: str) -> None:
        """Gives a topic that has been deleted the time to be created again. Raises `SetupError` if it is not."""
        if self[topic].refusal != _MISSING:
            return
        log.warning("The topic %s has been deleted; replies wait for it to be created again", topic)
        give_up_at = time.monotonic() + _RECREATION_SECONDS
        while self[topic].refusal == _MISSING:
            if time.monotonic() > give_up_at:
                raise SetupError(f"the topic {topic} has been deleted; create it again")
            time.sleep(0.1)
            self.learn([topic])

    def cluster_id(self, topic: str) -> int:
        """A digest of it. Raises `KafkaException` if no broker answers a question about `topic`."""
        return zlib.crc32(str(self._admin.client.list_topics(topic, timeout=_REQUEST_SECONDS).cluster_id).encode())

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
        for topic in written:
            if refusal := self[topic].refusal or (self[topic].is_hidden and "hides its size limit"):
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
                self._note(topic, self._facts(topic, described[topic], configs[resource]))
            except KafkaException as error:
                if error.args[0].code() not in _REFUSALS:
                    raise
                self._note(topic, TopicFacts(_REFUSALS[error.args[0].code()]))

    def _facts(self, topic: str, described: Future[Any], configs: Future[Any]) -> TopicFacts:
        description = self._admin.result(described)
        operations = description.authorized_operations
        is_denied = bool(operations) and not {AclOperation.WRITE, AclOperation.ALL} & set(operations)
        facts = TopicFacts("may not be written" if is_denied else None, id_of(description), len(description.partitions))
        try:
            settings = {name: entry.value for name, entry in self._admin.result(configs).items()}
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise
            known = self._entries[topic].facts if topic in self._entries else TopicFacts()
            return facts._replace(is_hidden=True, limit=known.limit if known.id == facts.id else KAFKA_MESSAGE_LIMIT)
        return facts._replace(
            limit=int(settings.get("max.message.bytes", KAFKA_MESSAGE_LIMIT)),
            needs_key="compact" in settings.get("cleanup.policy", ""),
        )

    def _note(self, topic: str, facts: TopicFacts, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = 0.1 if facts.refusal else 30  # A caller may be about to create its topic.
        self._entries[topic] = _Entry(facts, time.monotonic(), seconds)
