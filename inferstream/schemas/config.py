"""The configuration. The text under each key is its entry in the manual."""

from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct, field

from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.schemas.model_config import ModelConfig
from inferstream.schemas.store_config import StoreConfig
from inferstream.schemas.triton_config import TritonConfig
from inferstream.schemas.units import Duration, MiB, Size
from inferstream.schemas.web_config import WebConfig

TOPIC_NAME = r"[A-Za-z0-9._-]{1,249}"
Topic = Annotated[str, Meta(pattern=f"^{TOPIC_NAME}$")]
Count = Annotated[int, Meta(ge=1)]


class TopicsConfig(Struct, frozen=True, kw_only=True):
    """Where requests come from and replies go."""

    requests: list[Topic] = field(default_factory=lambda: ["inference.requests"])
    """Requests for any model."""
    replies: Topic = "inference.replies"
    """Results and error events of requests that name no reply topic."""
    allowed_replies: list[str] = field(default_factory=lambda: ["inference.replies.*"])
    """Glob patterns that `reply_to` may match. A request or dead-letter topic is never allowed."""
    dead_letters: Topic = "inference.dead-letters"
    """The original bytes of each failed request, with the error in headers."""
    create: bool = False
    """Whether the worker creates those of its topics that are missing."""
    partitions: Count = 4
    """The partition count of the topics that it creates."""


class Limits(Struct, frozen=True, kw_only=True):
    """Bounds on memory, on waiting and on one request."""

    memory: Size = Size(512 * MiB)
    """What the worker may hold on top of its idle size."""
    outage_grace: Duration = Duration(60)
    """How long a model that is down may block a topic that it shares with a healthy one."""
    drain: Duration = Duration(20)
    """How long a stopping worker waits for the batches that are under way."""
    record: Size = Size(64 * MiB)
    """The largest request, and the largest content that one may refer to."""
    rows: Count = 100_000
    """The most rows in one request."""
    pixels: Count = 120_000_000
    """The most pixels in one image."""
    text: Count = 1_000_000
    """The most characters in one text or prompt."""

    def __post_init__(self) -> None:
        if self.memory < 32 * MiB:
            raise ValueError('`memory` must be at least "32MiB"')


class Config(Struct, frozen=True, kw_only=True):
    """Everything in `inferstream.toml`."""

    kafka: KafkaConfig = KafkaConfig()
    topics: TopicsConfig = TopicsConfig()
    triton: TritonConfig = TritonConfig()
    limits: Limits = Limits()
    web: WebConfig = WebConfig()
    store: StoreConfig = StoreConfig()
    models: dict[str, ModelConfig] = {}

    def __post_init__(self) -> None:
        own = [model.topic for model in self.models.values() if model.topic]
        if shared := {topic for topic in own if own.count(topic) > 1}:
            raise ValueError(f"several models have the topic {shared.pop()!r}; list it in `topics.requests` instead")
        if self.topics.replies in self.reserved_topics:
            raise ValueError("`topics.replies` is also a request or dead-letter topic; give it one of its own")
        if self.topics.dead_letters in self.request_topics:
            raise ValueError("`topics.dead_letters` is also a request topic; give it one of its own")

    @property
    def request_topics(self) -> dict[str, str | None]:
        """Each topic of requests in our own format, with the model that its requests need not name."""
        return dict.fromkeys(self.topics.requests) | {m.topic: name for name, m in self.models.items() if m.topic}

    @property
    def reserved_topics(self) -> set[str]:
        """The topics that no reply may go to."""
        return {*self.request_topics, self.topics.dead_letters}

    def allows_reply_to(self, topic: str) -> bool:
        patterns = [self.topics.replies, *self.topics.allowed_replies]
        return topic not in self.reserved_topics and any(fnmatchcase(topic, pattern) for pattern in patterns)
