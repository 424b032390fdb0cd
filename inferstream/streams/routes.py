"""Which topics a configuration has the worker read, and in which formats."""

from collections.abc import Callable
from functools import partial
from typing import Any

from inferstream.config import plugins
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.formats.base import Format
from inferstream.formats.native import NativeFormat
from inferstream.formats.peers.mlserver import MlserverFormat
from inferstream.formats.peers.seldon import SeldonFormat
from inferstream.formats.sources.event_fields import field_names
from inferstream.formats.sources.event_format import SourceFormat
from inferstream.schemas.topic import Start, read_start
from inferstream.streams.partition import Route
from inferstream.streams.start import Starts


def routes_of(config: Config) -> dict[str, Route]:
    """Nothing is connected to until a route is used. To run a format otherwise, pass a changed `config`."""
    routes = {topic: route_of([NativeFormat(config, model)]) for topic, model in config.request_topics.items()}
    starts = Starts(config.kafka)

    def add(topic: str, start: Start, format: Format) -> None:
        route = route_of([*routes[topic].formats, format] if topic in routes else [format])
        skips_history = read_start(start) != "earliest"
        routes[topic] = route._replace(start=partial(starts.offset, topic, start), skips_history=skips_history)

    for name, source in config.sources.items():
        add(source.topic, source.start, source_format(config, name))
    if mlserver := config.formats.mlserver:
        add(mlserver.input, mlserver.start, MlserverFormat(config, mlserver))
    if seldon := config.formats.seldon:
        for model in config.seldon_models:
            add(seldon.inputs(model), seldon.start, SeldonFormat(config, seldon, model))
    return routes


def route_of(formats: list[Format]) -> Route:
    """One that begins at the earliest offset."""
    return Route(formats, {format.name: format.default_model for format in formats})


def source_format(config: Config, name: str) -> SourceFormat:
    source = config.sources[name]
    transform = _import_transform(f"sources.{name}.transform", source.transform) if source.transform else None
    if source.value not in ("avro", "protobuf"):
        return SourceFormat(config, name, transform=transform)
    try:
        from inferstream.streams.registry import RegistryDeserializer
    except ImportError as error:
        raise SetupError(f"sources.{name} needs {error.name}; install inferstream[registry]") from error
    deserialize = RegistryDeserializer(config.schema_registry, source.value, None if transform else field_names(source))
    return SourceFormat(config, name, deserialize=deserialize, transform=transform)


def _import_transform(key: str, name: str) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = plugins.load(key, name)
    if not callable(function):
        raise SetupError(f"{key}: {name} is not a function")
    return function
