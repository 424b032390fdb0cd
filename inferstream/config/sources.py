"""The `[sources.NAME]`, `[schema_registry]` and `[formats.NAME]` tables: topics that others have laid out."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferstream.schemas.names import unknown
from inferstream.schemas.topic import Start, Topic, read_start
from inferstream.schemas.units import Duration, Location, Secret

Version = Annotated[int, Meta(ge=0)]


class SourceConfig(Struct, frozen=True, kw_only=True):
    """A topic of your own events, each of which is run through one model."""

    topic: Topic
    """The topic to read."""
    value: Literal["json", "msgpack", "avro", "protobuf", "image", "text"] = "json"
    """What its records hold. A bare image or text counts as an event with the one field `image` or `text`."""
    start: Start
    """`earliest`, `latest` or a time. It applies only where the group has no offset."""
    model: str
    """The name of a `[models.NAME]` table."""
    version: Version | None = None
    """The model's version, if not the one that its table gives."""
    params: dict[str, Any] = {}
    """The `params` of each request."""
    input: dict[str, str | list[Any]] = {}
    """For each input of the model, the dotted path of a field or an ordered list of them."""
    missing: Any = None
    """What stands in for a missing or null field: one value for all, or a table by path. By default, an error."""
    transform: Location | None = None
    """In place of `input`: `module:function` or `./file.py:function`, from an event to an input, or None to skip it."""
    id: str | None = None
    """The field that comes back as `id`. Without it, `id` is `<topic>:<partition>:<offset>`."""
    keep: list[str] = []
    """The fields that come back in `meta`."""
    to: Topic
    """The topic for results and error events. They are JSON, or MessagePack if the events are."""
    max_age: Duration | None = None
    """An event whose record is older than this is answered `deadline_exceeded`, unread."""
    dead_letters: Topic | None = None
    """The topic for its dead letters, if not `topics.dead_letters`."""
    pointer_only: bool = False
    """Whether a dead letter only says where the event is, and holds none of its data."""

    def __post_init__(self) -> None:
        read_start(self.start)
        if self.input and self.transform:
            raise ValueError("`transform` makes the whole input; remove it or `input`")
        if not (self.input or self.transform or self.is_bare):
            raise ValueError('`input` is required, such as { x = ["amount", "card.age_days"] }, or else `transform`')
        if self.missing is not None and not self.input:
            raise ValueError("`missing` applies to the fields of `input`, and there are none")
        features = self.features
        if strangers := [path for path in self.stand_ins if path not in features]:
            raise ValueError(f"`missing` has an {unknown('field of `input`', strangers[0], features)}")
        if self.is_bare and (strangers := [path for path in self.paths if path != self.value]):
            raise ValueError(f"a bare {self.value} has no field {strangers[0]!r}; its only one is {self.value!r}")

    @property
    def is_bare(self) -> bool:
        return self.value in ("image", "text")

    @property
    def features(self) -> list[str]:
        """The paths in `input`, in order."""
        return [path for paths in self.input.values() for path in paths_in(paths)]

    @property
    def paths(self) -> list[str]:
        """All that are read from an event."""
        return [*self.features, *self.keep, *filter(None, [self.id])]

    @property
    def stand_ins(self) -> dict[str, Any]:
        """`missing`, by path."""
        if isinstance(self.missing, dict):
            return dict(_dotted(self.missing))
        return {} if self.missing is None else dict.fromkeys(self.features, self.missing)


def paths_in(paths: Any) -> list[str]:
    """The paths of one input, whose lists may be nested."""
    if not paths or not isinstance(paths, str | list):
        raise ValueError(f"`input` takes the paths of fields, and lists of them, not {paths!r}")
    return [paths] if isinstance(paths, str) else [path for item in paths for path in paths_in(item)]


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a path that is not quoted as nested tables."""
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


class RegistryConfig(Struct, frozen=True, kw_only=True):
    """The Schema Registry that Avro and Protobuf sources use."""

    url: str | None = None
    """Its address, or several with commas between them."""
    username: str | None = None
    """For basic authentication; on Confluent Cloud, the API key."""
    password: Secret | None = None
    """The password or API secret."""
    options: dict[str, Secret] = {}
    """Further settings of confluent-kafka's `SchemaRegistryClient`, such as `"ssl.ca.location"`."""

    def __post_init__(self) -> None:
        if "@" in (self.url or ""):
            raise ValueError("`url` may be logged; give the credentials as `username` and `password`")
        if self.username and not self.url:
            raise ValueError("`username` has no use without `url`")


class MlserverConfig(Struct, frozen=True, kw_only=True):
    """Answers MLServer's Kafka topics in its format."""

    input: Topic = "mlserver-input"
    """The topic of requests."""
    output: Topic = "mlserver-output"
    """The topic of results."""
    errors: Topic = "mlserver-errors"
    """The topic of error events, which MLServer does not have and readers of `output` do not expect."""
    start: Start = "earliest"
    """`earliest`, `latest` or a time. It applies only where the group has no offset."""
    server_name: str = "mlserver"
    """The server's name in the `Ce-` headers."""
    namespace: str | None = None
    """The Kubernetes namespace in the `Ce-` headers."""
    versions: dict[str, dict[str, Version]] = {}
    """For each model, Triton's number for each version that callers name: `{ iris = { "v0.1.0" = 1 } }`."""

    def __post_init__(self) -> None:
        read_start(self.start)


class SeldonConfig(Struct, frozen=True, kw_only=True):
    """Answers the topics of Seldon Core 2's model gateway in its format."""

    prefix: Topic = "seldon"
    """The first part of each topic's name."""
    namespace: Topic = "default"
    """The second part."""
    models: list[str] | None = None
    """The models whose topics are read. By default, all whose task is `tensor`."""
    contents: Literal["as_request", "raw", "typed"] = "as_request"
    """The form of tensors in protobuf replies. Behind Seldon, Triton gave `raw` ones and MLServer `typed` ones."""
    schema_id: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    """The Schema Registry id of `ModelInferResponse`, for protobuf replies that must begin with it."""
    start: Start = "earliest"
    """`earliest`, `latest` or a time. It applies only where the group has no offset."""

    def __post_init__(self) -> None:
        read_start(self.start)

    def inputs(self, model: str) -> str:
        return f"{self.prefix}.{self.namespace}.model.{model}.inputs"

    def outputs(self, model: str) -> str:
        return f"{self.prefix}.{self.namespace}.model.{model}.outputs"

    @property
    def errors(self) -> str:
        return f"{self.prefix}.{self.namespace}.errors.errors"


class FormatsConfig(Struct, frozen=True, kw_only=True):
    """Other servers' wire formats. A table, even an empty one, switches that format on."""

    mlserver: MlserverConfig | None = None
    seldon: SeldonConfig | None = None
