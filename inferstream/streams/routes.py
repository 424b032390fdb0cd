"""Which topics a configuration has the worker read, and in which formats."""

from inferstream.formats.native import NativeFormat
from inferstream.schemas.config import Config
from inferstream.streams.partition import Route


def routes_of(config: Config) -> dict[str, Route]:
    return {topic: Route([NativeFormat(config, model)]) for topic, model in config.request_topics.items()}
