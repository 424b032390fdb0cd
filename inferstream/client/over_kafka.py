"""Requests out, through kafka-python's producer."""

import atexit
import random
import selectors
import time
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, KafkaProducer
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.errors import KafkaError, MessageSizeTooLargeError, UnknownTopicOrPartitionError, for_code
from kafka.partitioner import DefaultPartitioner

from inferstream.client.errors import CannotConnect, InferenceError, TooLarge, TransportError
from inferstream.client.listener import CORRELATION_HEADER, Listener
from inferstream.client.transport import Call, Headers, Transport, WouldBlock
from inferstream.config.connection_errors import why_kafka_fails
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.units import KAFKA_MESSAGE_LIMIT, GiB, KiB

_FRAMING = 200
"""More than what Kafka, and our own headers, add to a request."""
_CONNECTING = {
    "bootstrap_timeout_ms": 10_000,
    "reconnect_backoff_max_ms": 1000,
    # kafka-python registers a socket anew for each read and write, which with epoll takes two system calls.
    "selector": getattr(selectors, "PollSelector", selectors.SelectSelector),
}


class _Topic(NamedTuple):
    partitions: int
    limit: int


class _InRuns(DefaultPartitioner):  # type: ignore[misc]
    """Keeps to one partition for a run of requests without a key, which makes for fewer and fuller batches."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[int, int]] = {}

    def partition(self, topic: str, key: Any, key_bytes: Any, value: Any, value_bytes: Any, cluster: Any) -> Any:
        if key is not None:
            return super().partition(topic, key, key_bytes, value, value_bytes, cluster)
        partition, left = self._runs.get(topic, (0, 0))
        if left <= 0:
            partition, left = super().partition(topic, None, None, value, value_bytes, cluster), 32 * KiB
        self._runs[topic] = partition, left - len(value)
        return partition


class KafkaTransport(Transport):
    def __init__(self, config: Config, reply_to: str | None) -> None:
        super().__init__()
        self._config, self._reply_topic = config, reply_to or config.topics.replies
        self._own_topics = {name: model.topic for name, model in config.models.items() if model.topic}
        self._topics: dict[str, _Topic | str] = {}
        """The facts of each topic that we might use, or why we cannot."""
        self._limits: dict[str, int] = {}
        """For the request topics that are ready for use."""
        self._producer: Any = None
        self._failed: Any = None
        """The last producer that failed to deliver. kafka-python's then fails all else, and has to be replaced."""
        self._listener: Listener | None = None
        self._routing: Headers = []
        self._has_published = False
        self._problem, self._retry_at = "", 0.0

    def prepare(self, model: str | None, *, awaits_reply: bool, block: bool = True) -> int:
        self._check_open()
        topic = self._topic_for(model)
        limit = self._limits.get(topic)
        if limit is None or self._failed is self._producer or (awaits_reply and not self._listener):
            if not block:
                raise WouldBlock
            with self._setting_up:
                if time.monotonic() < self._retry_at:  # Callers that queued behind a vain attempt do not repeat it.
                    raise CannotConnect(self._problem)
                try:
                    self._connect(topic, awaits_reply)
                    limit = self._limits[topic]
                except KafkaError as error:
                    self._problem, self._retry_at = why_kafka_fails(self._config.kafka, error), time.monotonic() + 1
                    raise CannotConnect(self._problem) from error
        return limit

    def send(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        headers = [*headers, (CORRELATION_HEADER, call.token), *self._routing]
        self._produce(call, value, key, headers)

    def publish(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        """The call has an outcome only if the broker does not take its request."""
        self._has_published = True
        self._produce(call, value, key, headers)

    def flush(self) -> None:
        if self._has_published and not self._is_closed and self._is_started_here:
            self._producer.flush()

    def close(self) -> None:
        super().close()
        with self._setting_up:
            if self._listener:
                self._listener.stop()
            self._close_producer()

    def _produce(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        producer = self._producer
        try:
            sent = producer.send(self._topic_for(call.model), value, key, headers)
        except BaseException as error:
            self.release(len(value))
            raise _explain(error) if isinstance(error, KafkaError) else error from None
        sent.add_both(partial(self._on_sent, producer, call, len(value)))

    def _on_sent(self, producer: Any, call: Call, size: int, outcome: object) -> None:
        self.release(size)
        if isinstance(outcome, BaseException):
            if producer is self._producer:
                self._failed = producer
            self.fail(call, _explain(outcome))

    def _close_producer(self) -> None:
        atexit.unregister(self.flush)
        if self._producer:
            try:
                self._producer.close(timeout=1)
            except KafkaError:  # When its flush times out, `close` leaves its thread running.
                self._producer._sender.force_close()

    def _topic_for(self, model: str | None) -> str:
        topic = self._own_topics.get(model or "") or next(iter(self._config.topics.requests), None)
        if topic is None and model is None:
            topic = next(iter(self._config.request_topics), None)
        if topic is None:
            raise SetupError(f"no topic takes requests for {model or 'any model'}; list one in `topics.requests`")
        return topic

    def _connect(self, topic: str, awaits_reply: bool) -> None:
        options = _CONNECTING | self._config.kafka.kafka_python_options()
        needed = [topic, self._reply_topic] if awaits_reply else [topic]
        if self._producer is self._failed or not all(isinstance(self._topics.get(name), _Topic) for name in needed):
            names = {*self._config.request_topics, self._reply_topic, self._config.topics.replies}
            self._topics = _describe(options, sorted(names))
        usable = {name: facts for name, facts in self._topics.items() if isinstance(facts, _Topic)}
        if problems := [self._topics[name] for name in needed if name not in usable]:
            raise SetupError(problems[0])
        if self._producer is self._failed:
            self._close_producer()
            self._limits = {}
            self._producer = KafkaProducer(
                **options,
                partitioner=_InRuns(),
                batch_size=min(256 * KiB, *(facts.limit // 2 for facts in usable.values())),
                max_request_size=GiB,  # Each topic's own limit is checked before.
                max_block_ms=10_000,
                metadata_max_age_ms=30_000,
                allow_auto_create_topics=False,
                metrics_enabled=False,
            )
            atexit.register(self.flush)  # kafka-python's own handler, which runs after ours, waits only a second.
        if awaits_reply and not self._listener:
            partition = random.randrange(usable[self._reply_topic].partitions)
            self._routing = [("kafka_replyPartition", partition.to_bytes(4))]
            default = self._config.topics.replies
            refusals = usable[default].partitions if default in usable and default != self._reply_topic else 0
            watched = [(default, number) for number in range(refusals)]
            self._listener = Listener(options, (self._reply_topic, partition), watched, self)
        if topic not in self._limits:  # Last, since a new producer waits 100 ms before it asks for metadata again.
            self._producer.partitions_for(topic)
            self._limits[topic] = usable[topic].limit - _FRAMING

    def _hint(self) -> str:
        if self._listener and self._listener.has_heard:
            return ""
        return f", and none so far; is a worker running, and does it reply to {self._reply_topic}?"


def _describe(options: dict[str, Any], names: list[str]) -> dict[str, _Topic | str]:
    with closing(KafkaAdminClient(**options)) as admin:
        described = admin.describe_topics(names)
        found = [topic["name"] for topic in described if not topic["error_code"]]
        resources = [ConfigResource(ConfigResourceType.TOPIC, name, ["max.message.bytes"]) for name in found]
        try:
            configs = admin.describe_configs(resources, config_filter="all").get("topic", {})
        except KafkaError:  # A caller need not be allowed to read them.
            configs = {}
    topics: dict[str, _Topic | str] = {}
    for topic in described:
        name, error = topic["name"], for_code(topic["error_code"])
        if name in found:
            limit = configs.get(name, {}).get("max.message.bytes", {}).get("value", KAFKA_MESSAGE_LIMIT)
            topics[name] = _Topic(len(topic["partitions"]), int(limit))
        elif error is UnknownTopicOrPartitionError:
            topics[name] = f"the topic {name} does not exist; create it, or check the name against the worker's"
        else:
            topics[name] = (
                f"cannot use the topic {name}: {error.__name__}; "
                "grant this caller Write on the request topic and Read on the reply topic"
            )
    return topics


def _explain(error: BaseException) -> InferenceError:
    kind = TooLarge if isinstance(error, MessageSizeTooLargeError) else TransportError
    return kind(f"Kafka did not take the request: {error}")
