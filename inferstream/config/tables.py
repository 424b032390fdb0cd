"""The configuration. The text under each key is its entry in the manual."""

import re
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct, field

from inferstream.config.kafka import KafkaConfig
from inferstream.config.models import ModelConfig
from inferstream.config.sources import FormatsConfig, RegistryConfig, SourceConfig
from inferstream.config.store import StoreConfig
from inferstream.config.triton import TritonConfig
from inferstream.config.web import WebConfig
from inferstream.schemas.limits import Count, Limits
from inferstream.schemas.names import unknown
from inferstream.schemas.topic import TOPIC_NAME as TOPIC_NAME
from inferstream.schemas.topic import Topic, read_start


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
    compacted: list[Topic] = []
    """The request topics that may be compacted, so that a request which is replaced before it is read gets no reply."""
    create: bool = False
    """Whether the worker creates those of its topics that are missing."""
    partitions: Count = 4
    """The partition count of the topics that it creates."""


class Config(Struct, frozen=True, kw_only=True):
    """Everything in `inferstream.toml`."""

    kafka: KafkaConfig = KafkaConfig()
    topics: TopicsConfig = TopicsConfig()
    triton: TritonConfig = TritonConfig()
    limits: Limits = Limits()
    web: WebConfig = WebConfig()
    store: StoreConfig = StoreConfig()
    models: dict[str, ModelConfig] = {}
    sources: dict[str, SourceConfig] = {}
    schema_registry: RegistryConfig = RegistryConfig()
    formats: FormatsConfig = FormatsConfig()

    def __post_init__(self) -> None:
        for name, source in self.sources.items():
            self._check_source(name, source)
        self._check_peers()
        self._check_flow()
        own = [model.topic for model in self.models.values() if model.topic]
        if shared := {topic for topic in own if own.count(topic) > 1}:
            raise ValueError(f"several models have the topic {shared.pop()!r}; list it in `topics.requests` instead")
        if strangers := [topic for topic in self.topics.compacted if topic not in self._readers()]:
            raise ValueError(f"topics.compacted: {unknown('request topic', strangers[0], self._readers())}")
        if self.topics.replies in self.reserved_topics:
            raise ValueError("`topics.replies` is also a request or dead-letter topic; give it one of its own")

    @property
    def request_topics(self) -> dict[str, str | None]:
        """Each topic of requests in our own format, with the model that its requests need not name."""
        return dict.fromkeys(self.topics.requests) | {m.topic: name for name, m in self.models.items() if m.topic}

    @property
    def reserved_topics(self) -> set[str]:
        """The topics that no reply may go to."""
        return {*self._readers(), *self._dead_letter_topics()}

    @property
    def uncompacted_topics(self) -> set[str]:
        """The topics that must keep every record. A source's may be compacted: its events are not requests."""
        return self._readers().keys() - {*self.topics.compacted, *(source.topic for source in self.sources.values())}

    @property
    def tensor_models(self) -> list[str]:
        """The models that take and give their own tensors, as the peers' formats need."""
        return [name for name, model in self.models.items() if model.task == "tensor" and not model.codec]

    @property
    def seldon_models(self) -> list[str]:
        seldon = self.formats.seldon
        return [] if seldon is None else self.tensor_models if seldon.models is None else seldon.models

    def in_triton(self, name: str) -> str:
        """What Triton calls the model of the table `name`. Any other name is Triton's already."""
        return (self.models[name].triton_model if name in self.models else None) or name

    def allows_reply_to(self, topic: str) -> bool:
        patterns = [self.topics.replies, *self.topics.allowed_replies]
        return topic not in self.reserved_topics and any(fnmatchcase(topic, pattern) for pattern in patterns)

    def _check_source(self, name: str, source: SourceConfig) -> None:
        if not re.fullmatch(TOPIC_NAME, name):
            raise ValueError(f"the source {name!r} needs a name of letters, digits, dots, dashes and underscores")
        if source.model not in self.models:
            raise ValueError(f"sources.{name}.model: {unknown('model', source.model, self.models)}")
        if source.value in ("avro", "protobuf") and not self.schema_registry.url:
            raise ValueError(f"sources.{name} reads {source.value}, which needs `url` under [schema_registry]")
        for other_name, other in self.sources.items():
            if other.topic == source.topic and read_start(other.start) != read_start(source.start):
                raise ValueError(
                    f"the sources {name} and {other_name} share the group's offsets on {source.topic}; "
                    "give them the same `start`, or run one in a worker with a `kafka.group` of its own"
                )

    def _check_peers(self) -> None:
        versioned = self.formats.mlserver.versions if self.formats.mlserver else ()
        for key, models in {"mlserver.versions": versioned, "seldon.models": self.seldon_models}.items():
            if strangers := [model for model in models if model not in self.tensor_models]:
                raise ValueError(f"formats.{key}: {unknown('tensor model', strangers[0], self.tensor_models)}")
        if (self.formats.mlserver or self.formats.seldon) and not self.tensor_models:
            raise ValueError("the formats under [formats] carry tensors; add a model whose task is `tensor`")

    def _check_flow(self) -> None:
        """A source may read what another writes, as long as no event comes round again."""
        readers, dead_letters = self._readers(), self._dead_letter_topics()
        if shared := [topic for topic in readers if len(readers[topic]) > 1]:
            raise ValueError(f"{' and '.join(sorted(readers[shared[0]]))} both read {shared[0]}; it has one format")
        written = {f"sources.{name}.to": source.to for name, source in self.sources.items()}
        if mlserver := self.formats.mlserver:
            written |= {"formats.mlserver.output": mlserver.output, "formats.mlserver.errors": mlserver.errors}
        for key, topic in written.items():
            may_be_read = key.startswith("sources") and readers.get(topic) == {"[sources]"}
            if topic in dead_letters or (topic in readers and not may_be_read):
                raise ValueError(f"`{key}` is also a request or dead-letter topic; give it one of its own")
        if looped := dead_letters & readers.keys():
            raise ValueError(f"`dead_letters` is also a request topic, {min(looped)}; give it one of its own")
        graph: TopologicalSorter[str] = TopologicalSorter()
        for source in self.sources.values():
            graph.add(source.to, source.topic)
        try:
            graph.prepare()
        except CycleError as error:
            raise ValueError(f"sources would read their own replies: {' -> '.join(error.args[1])}") from None

    def _readers(self) -> dict[str, set[str]]:
        """Each topic that is read, with the tables that ask for it."""
        mlserver, seldon = self.formats.mlserver, self.formats.seldon
        tables = {
            "[topics]": list(self.request_topics),
            "[sources]": [source.topic for source in self.sources.values()],
            "[formats.mlserver]": [mlserver.input] if mlserver else [],
            "[formats.seldon]": list(map(seldon.inputs, self.seldon_models)) if seldon else [],
        }
        return {topic: {t for t in tables if topic in tables[t]} for topics in tables.values() for topic in topics}

    def _dead_letter_topics(self) -> set[str]:
        return {self.topics.dead_letters, *filter(None, (source.dead_letters for source in self.sources.values()))}
