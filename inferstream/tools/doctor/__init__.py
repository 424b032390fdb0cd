"""Checks a set-up as the worker would meet it, but goes on after a fault and waits for nothing.

It joins no group, writes to no topic and runs no model, so it is safe beside running workers.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from inferstream.codecs import check_config
from inferstream.config.loading import load_config
from inferstream.config.sources import RegistryConfig
from inferstream.config.store import StoreConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.signature import Signature
from inferstream.store import Store
from inferstream.streams.partition import Route
from inferstream.streams.routes import routes_of
from inferstream.telemetry import logs
from inferstream.tools.doctor.findings import Finding, counted, fault, ok
from inferstream.tools.doctor.kafka import check_kafka
from inferstream.tools.doctor.triton import check_triton

__all__ = ["Finding", "examine"]


def examine(path: Path) -> Iterator[Finding]:
    try:
        config = load_config(path)
    except SetupError as error:
        yield fault("configuration", error)
        return
    logs.hide_secrets(config)
    yield ok("configuration", f"{path}, with {counted(len(config.models), 'model')}")
    for finding in _check_all(config):
        yield replace(finding, message=logs.redact(finding.message))


def _check_all(config: Config) -> Iterator[Finding]:
    if not config.models:
        yield fault("models", "none is configured; add a [models.NAME] table, which may be empty")
    sound = []
    for name, model in config.models.items():
        try:
            check_config(model)
            sound.append(name)
        except SetupError as error:
            yield fault(f"model {name}", f"models.{name}.{error}")
    try:
        routes = routes_of(config)
    except SetupError as error:
        yield fault("sources", error)
        routes = routes_of(replace(config, sources={}))
    yield from check_kafka(config, routes)
    signatures: dict[str, Signature] = {}
    for url in config.triton.url:
        yield from check_triton(url, config, sound, signatures)
    yield from _check_formats(routes, signatures)
    if config.schema_registry.url:
        yield _check_registry(config.schema_registry)
    if config.store.url:
        yield _check_store(config.store)


def _check_formats(routes: Mapping[str, Route], signatures: Mapping[str, Signature]) -> Iterator[Finding]:
    for topic, route in routes.items():
        for format in route.formats:
            subject = format.name.replace(":", " ") or topic
            try:
                format.check(signatures)
            except SetupError as error:
                yield fault(subject, error)
            else:
                if subject.startswith("source ") and format.models <= signatures.keys():
                    yield ok(subject, f"{topic} can feed {', '.join(format.models)}")


def _check_registry(config: RegistryConfig) -> Finding:
    try:
        from inferstream.streams.registry import RegistryDeserializer

        RegistryDeserializer(config, "avro").client.get_schema_types()
    except ImportError as error:
        return fault("schema registry", f"{error.name} is missing; install inferstream[registry]")
    except Exception as error:  # Its HTTP library has many kinds.
        return fault("schema registry", f"{error or type(error).__name__}; check [schema_registry]")
    return ok("schema registry", f"{config.url} answers")


def _check_store(config: StoreConfig) -> Finding:
    try:
        store = Store(str(config.url), config.endpoint)
        store.get(store.put(b"inferstream doctor\n"))
    except SetupError as error:
        return fault("store", f"{error}; check [store], and that this user may read and write there")
    return ok("store", f"{config.url} can be written and read")
