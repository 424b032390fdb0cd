"""Avro and Protobuf events, read with the schemas of a Schema Registry.

confluent-kafka fetches and parses the schemas. Its deserializers take four times as long over an event as the libraries
beneath them, so those are called directly.

Schemas are fetched on another thread, so that a registry which hangs holds up only the partitions that need it.
"""

import io
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from operator import attrgetter
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from fastavro import schemaless_reader
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message_factory import GetMessageClass

from inferstream.config.sources import RegistryConfig
from inferstream.errors import SetupError
from inferstream.formats.base import NotNow
from inferstream.formats.parse_size import MeteredFile, check_protobuf_size, harmless_bytes
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected

_PATIENCE_SECONDS = 0.25
"""How long the reader waits for a schema before it turns to other partitions."""
_REFUSAL_SECONDS = 10
_NO_SUCH_SUBJECT, _NO_SUCH_SCHEMA = 40401, 40403

Reader = Callable[[bytes, Limits | None], Any]
"""It is given the limits if the data is large enough to need a check."""


class RegistryDeserializer:
    """It is called by one thread only. No error of its quotes an event or the registry's address."""

    def __init__(self, config: RegistryConfig, kind: str, names: frozenset[str] | None = None) -> None:
        """Of an event's fields, those that are not among `names` may be left out."""
        options: dict[str, Any] = {"url": str(config.url), "timeout": 5, "max.retries": 0, **config.options}
        if config.password and not config.username:
            raise SetupError("schema_registry: `password` does nothing without `username`")
        if config.username:
            options["basic.auth.user.info"] = f"{config.username}:{config.password or ''}"
        try:
            self.client = SchemaRegistryClient(options)
        except (ValueError, TypeError, OSError) as error:
            raise SetupError(f"schema_registry: {error}") from None
        self._kind, self._thread = kind.upper(), ThreadPoolExecutor(1, "registry")
        self._readers: dict[bytes, Reader] = {}
        self._lookups: dict[bytes, Future[Reader]] = {}
        self._asked_at, self._names = 0.0, names
        self._frame = b""
        """What the last event began with: its schema's id and, in Protobuf, the place of its message."""

    def read_known(self, value: bytes) -> Any:
        if not (self._frame and value.startswith(self._frame)):
            self._frame = self._identify(value)[0]
        return self._readers[self._frame](value[len(self._frame) :], None)

    def read(self, value: bytes, topic: str, limits: Limits) -> Any:
        frame, schema = self._identify(value)
        read = self._readers.get(frame) or self._await(frame, schema, f"{topic}-value")
        try:
            return read(value[len(frame) :], limits if len(value) > harmless_bytes(limits) else None)
        except Rejected:
            raise
        except Exception as error:  # Avro's decoder raises whatever the bytes lead it to.
            message = f"the event does not match its schema, {schema.id or schema.guid}: {type(error).__name__}"
            raise Rejected("malformed_request", message) from None

    def _identify(self, value: bytes) -> tuple[bytes, SchemaId]:
        schema = SchemaId(self._kind)
        try:
            return value[: schema.from_bytes(io.BytesIO(value)).tell()], schema
        except Exception:
            raise Rejected("malformed_request", "the event does not begin with a Schema Registry id") from None

    def _await(self, frame: bytes, schema: SchemaId, subject: str) -> Reader:
        # Refusals are kept for as long as look-ups go on, or records that are offered again might never all be read.
        if time.monotonic() - self._asked_at > _REFUSAL_SECONDS or len(self._lookups) > 100_000:
            self._lookups = {key: lookup for key, lookup in self._lookups.items() if not lookup.done()}
        if frame not in self._lookups:
            is_idle = all(lookup.done() for lookup in list(self._lookups.values())[-1:])
            self._lookups[frame] = self._thread.submit(self._look_up, schema, subject)
            wait([self._lookups[frame]], _PATIENCE_SECONDS if is_idle else 0)
            self._asked_at = time.monotonic()
        if not self._lookups[frame].done():
            raise NotNow(f"the Schema Registry has yet to send schema {schema.id or schema.guid}")
        if isinstance(refusal := self._lookups[frame].exception(), Rejected):
            raise Rejected(refusal.failure.code, refusal.failure.message)
        self._readers[frame] = self._lookups.pop(frame).result()
        return self._readers[frame]

    def _look_up(self, wanted: SchemaId, subject: str) -> Reader:
        name = f"schema {wanted.id or wanted.guid}"
        try:
            schema = self._fetch(wanted, subject)
        except SchemaRegistryError as error:
            if error.error_code == _NO_SUCH_SCHEMA:
                raise Rejected("malformed_request", f"the Schema Registry has no {name}") from None
            status = f"HTTP {error.http_status_code}"
            raise NotNow(f"the Schema Registry answers {status} for {name}; check [schema_registry]") from None
        except Exception as error:
            raise NotNow(f"the Schema Registry is out of reach: {type(error).__name__}") from None
        if (schema.schema_type or "AVRO") != self._kind:
            raise Rejected("malformed_request", f"{name} is {schema.schema_type}, not {self._kind}")
        try:
            return self._avro_reader(schema) if self._kind == "AVRO" else self._protobuf_reader(schema, wanted)
        except Exception as error:
            is_text = self._kind == "PROTOBUF" and "{" in schema.schema_str
            reason = "the registry gives it as text only, not serialized" if is_text else error
            raise Rejected("malformed_request", f"{name} cannot be used: {reason}") from None

    def _fetch(self, wanted: SchemaId, subject: str) -> Any:
        """Also fetches all that the schema refers to. The client keeps them, so parsing makes no call."""
        client, form = self.client, "serialized" if self._kind == "PROTOBUF" else None
        if wanted.id is None:
            schemas: list[Any] = [client.get_schema_by_guid(str(wanted.guid), form)]
        else:
            schemas = [self._by_id(wanted.id, subject, form)]
        for schema in schemas:
            for reference in schema.references or ():
                found = client.get_version(reference.subject, reference.version, True, form).schema
                if found not in schemas:
                    schemas.append(found)
        return schemas[0]

    def _by_id(self, id: int, subject: str, form: str | None) -> Any:
        """Each context numbers its schemas anew, and the subject tells the registry which is meant."""
        try:
            return self.client.get_schema(id, subject, form)
        except SchemaRegistryError as error:
            if error.error_code not in (_NO_SUCH_SUBJECT, _NO_SUCH_SCHEMA):
                raise
        return self.client.get_schema(id, None, form)  # Producers may name subjects after their records.

    # The deserializers have no public way to give a schema with its references resolved.

    def _avro_reader(self, schema: Any) -> Reader:
        parser: Any = AvroDeserializer(self.client)
        parsed = parser._get_parsed_schema(schema)
        if (parsed["type"] if isinstance(parsed, dict) else parsed) == "bytes":  # Confluent writes these bare.
            return lambda data, limits: data
        return lambda data, limits: schemaless_reader(MeteredFile(data, limits) if limits else io.BytesIO(data), parsed)

    def _protobuf_reader(self, schema: Any, wanted: SchemaId) -> Reader:
        parser: Any = ProtobufDeserializer(Empty, None, self.client)
        file, pool = parser._get_parsed_schema(schema)
        descriptor = parser._get_message_desc(pool, pool.FindFileByName(file.name), wanted.message_indexes)
        parse, convert = GetMessageClass(descriptor).FromString, _converter(descriptor, self._names)

        def read(data: bytes, limits: Limits | None) -> Any:
            if limits:
                check_protobuf_size(data, descriptor, limits)
            return convert(parse(data))

        return read


@lru_cache(4096)
def _converter(descriptor: Any, names: frozenset[str] | None = None) -> Callable[[Any], Any]:
    """Makes dicts and lists of a message. Unlike protobuf's JSON, they keep 64-bit integers, bytes and NaN."""
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return attrgetter("value")
    fields = [field for field in descriptor.fields if names is None or field.name in names]
    # A field that cannot tell zero from unset counts as set.
    scalars = [field.name for field in fields if not (field.has_presence or field.is_repeated or field.enum_type)]
    others = [(field.name, field) for field in fields if field.name not in scalars]
    get_scalars = attrgetter(*scalars, "DESCRIPTOR", "DESCRIPTOR")  # Two more, to get a tuple.

    def convert(message: Any) -> dict[str, Any]:
        event = dict(zip(scalars, get_scalars(message), strict=False))
        for name, field in others:
            if not field.has_presence or message.HasField(name):
                event[name] = _field(field, getattr(message, name))
        return event

    return convert


def _field(field: Any, value: Any) -> Any:
    if not field.is_repeated:
        return _item(field, value)
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {str(key): _item(field.message_type.fields_by_name["value"], item) for key, item in value.items()}
    return [_item(field, item) for item in value] if field.message_type or field.enum_type else value[:]


def _item(field: Any, value: Any) -> Any:
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return _converter(field.message_type)(value) if field.message_type else value
