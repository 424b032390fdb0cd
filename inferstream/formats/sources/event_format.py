"""A topic of users' own events, answered with our replies."""

import json
import logging
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.structs import replace

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.formats.base import NO_ID, Reading, Replies, convertible_value, read_each
from inferstream.formats.dead_letter import FORMAT_HEADER
from inferstream.formats.deadlines import check_milliseconds
from inferstream.formats.native import NativeReplies
from inferstream.formats.parse_size import harmless_bytes
from inferstream.formats.records import Records
from inferstream.formats.sources.event_fields import Fields, misfit
from inferstream.formats.sources.unmatched import UnmatchedPaths
from inferstream.schemas.batch import Outcomes, Record, Row
from inferstream.schemas.encoding import ENCODE, UNREADABLE, as_parsed, decoders
from inferstream.schemas.footprint import check_parse_size, size_of
from inferstream.schemas.inputs import ImageInput, ImageOrTextInput, TextInput
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import ABSENT, Failure, Rejected, failure_from
from inferstream.schemas.names import explain, unknown
from inferstream.schemas.signature import Signature
from inferstream.schemas.tasks import PROMPTED

log = logging.getLogger(__name__)

_SCHEMA_ID_BYTES, _SCHEMA_ID_HEADER = 5, "__value_schema_id"
"""Confluent's serializers put the schema's id before the value, or in this header."""
_MAY_QUOTE_DATA = ("invalid_input", "not_found", "inference_failed", "invalid_output", "model_unavailable")


class Deserializer(Protocol):
    """Gives the event in a record's value as dicts and lists."""

    def read(self, value: bytes, topic: str, limits: Limits) -> Any:
        """Raises `Rejected` or `NotNow`."""

    def read_known(self, value: bytes) -> Any:
        """For small values. Looks nothing up, and raises anything for a value that `read` must judge."""


class _OwnFailure(Failure, frozen=True):
    """One that the source has worded itself, so that it quotes no data."""


class SourceFormat(NativeReplies):
    """One `[sources.NAME]` table."""

    def __init__(
        self,
        config: Config,
        name: str,
        *,
        deserialize: Deserializer | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        """`deserialize` is needed for the values that use a registry, and `transform` if the source names one."""
        super().__init__(config)
        source, model = config.sources[name], config.models[config.sources[name].model]
        if source.is_bare and not (source.input or transform or source.model in config.tensor_models):
            field = "prompt" if model.task in PROMPTED and source.value == "text" else source.value
            source = replace(source, input={field: source.value})
        self.name, self.source, self.default_model = f"source:{name}", source, source.model
        self.dead_letters, self.keeps_dead_bytes = source.dead_letters or self.dead_letters, not source.pointer_only
        self.topics, self.reply_topic = {source.to, source.dead_letters or config.topics.dead_letters}, source.to
        self._key, self._is_json = f"sources.{name}", source.value != "msgpack"
        self._takes_tensors = source.model in config.tensor_models
        params = Raw(ENCODE[self._is_json](source.params)) if source.params else ABSENT
        self._template = Row(
            NO_ID, params=params, is_json=self._is_json, name=source.model, model=source.model, version=source.version
        )
        self._unchecked_bytes = 0 if source.is_bare else min(config.limits.record, harmless_bytes(config.limits))
        self._max_age_ms = None if source.max_age is None else source.max_age * 1000
        self._fields = Fields(source, takes_tensors=self._takes_tensors)
        self._decode = (
            partial(deserialize.read, topic=source.topic, limits=config.limits)
            if deserialize
            else decoders(Any if transform else self._fields.schema())[self._is_json]
        )
        self._select = decoders(self._fields.schema(Raw))[self._is_json]
        self._decode_known = deserialize.read_known if deserialize else self._decode
        self._transform, self._unmatched = transform, UnmatchedPaths(name, source, self._fields)

    @property
    def models(self) -> set[str]:
        return {self.source.model}

    def check(self, signatures: Mapping[str, Signature]) -> None:
        source, model = self.source, self.config.models[self.source.model]
        if self._transform or model.codec:
            return None
        if not self._takes_tensors:
            schema = TextInput if model.tokenizer else ImageInput if model.image else ImageOrTextInput
            return self._check_names(list(PROMPTED.get(model.task, schema).__struct_fields__))
        if not source.input:
            raise SetupError(f'{self._key}: name the model\'s input, as in `input = {{ NAME = "{source.value}" }}`')
        if source.version is not None or not (signature := signatures.get(source.model)):
            return None
        self._check_names([spec.name for spec in signature.inputs])
        for spec in signature.inputs:
            if spec.name not in source.input:
                if not spec.optional:
                    raise SetupError(f"{self._key}.input: the model also takes {spec}; name its fields")
            elif complaint := misfit(source.input[spec.name], spec, is_batched=signature.max_batch > 0):
                raise SetupError(f"{self._key}.input.{spec.name}: {complaint}")
        self._fields.fit(signature.inputs)

    def read(self, records: Records) -> Reading:
        requests, settled = read_each(records, self._template, self._fill)
        self._unmatched.report()
        own = {row: fault and _OwnFailure(fault.code, fault.message, fault.retryable) for row, fault in settled.items()}
        return Reading(requests, own)

    def write(self, outcomes: Outcomes) -> Replies:
        replies = super().write(outcomes)
        values = zip(replies.values, outcomes.requests.inputs, strict=True)
        return replies._replace(values=[None if input is None else value for value, input in values])

    def censor(self, failure: Failure) -> Failure:
        # What the codec or the model says of an event may quote it.
        if self.source.pointer_only and failure.code in _MAY_QUOTE_DATA and not isinstance(failure, _OwnFailure):
            return replace(failure, message="the details are withheld, since the source is `pointer_only`")
        return failure

    def _check_names(self, known: list[str]) -> None:
        if strangers := [name for name in self.source.input if name not in known]:
            raise SetupError(f"{self._key}.input: {unknown('input of the model', strangers[0], known)}")

    def _fill(self, request: Row, records: Records, row: int) -> bool:
        """Says whether the event is to be answered."""
        value = records.values[row]
        is_sent_back = row in records.marked and records.origin(row) is not None
        if is_sent_back and dict(records.marked[row]).get(FORMAT_HEADER) not in (None, self.name.encode()):
            return False
        schema_id = b""
        if _SCHEMA_ID_HEADER in records.header_names and request.headers:
            schema_id = dict(request.headers).get(_SCHEMA_ID_HEADER) or b""
            request.headers = [header for header in request.headers if header[0] != _SCHEMA_ID_HEADER]
        if value is None:
            if request.key is None:
                raise Rejected("malformed_request", "the event is null")
            request.input = None
            return True
        if self._max_age_ms is not None and request.record is not None and not is_sent_back:
            request.deadline_ms = _deadline(request.record, self._max_age_ms)
        event = self._event(value, schema_id)
        if self._unmatched.paths:
            self._unmatched.see(event)
        return self._map(event, request)

    def _event(self, value: bytes, schema_id: bytes) -> Any:
        if len(value) <= self._unchecked_bytes and not schema_id:
            try:
                return self._decode_known(value)
            except Exception:  # What follows mends the value, or says what is wrong with it.
                pass
        kind = self.source.value
        if kind == "text" and not value:
            return {kind: ""}
        value = convertible_value(value, self.config.limits)
        try:
            if self.source.is_bare:
                return {kind: value.decode("utf-8-sig") if kind == "text" else value}
            if kind == "json":
                return self._read_json(value[_SCHEMA_ID_BYTES:] if value[0] == 0 else value.removeprefix(BOM_UTF8))
            if kind == "msgpack":
                self._check_size(value)
            return self._decode(schema_id + value)
        except (*UNREADABLE, TypeError, ValueError, OverflowError) as error:
            is_plain = isinstance(error, msgspec.DecodeError | RecursionError)
            reason = "it is not UTF-8" if isinstance(error, UnicodeError) else type(error).__name__
            reason = explain(error, "field", None) if is_plain else reason
            raise Rejected("malformed_request", f"the event cannot be read as {kind}: {reason}") from None

    def _check_size(self, value: bytes) -> None:
        """Without a transform, only the fields that the source reads count."""
        try:
            check_parse_size(value, self._is_json, self.config.limits)
        except Rejected:
            if self._transform:
                raise
            check_parse_size(ENCODE[self._is_json](self._select(value)), self._is_json, self.config.limits)

    def _read_json(self, value: bytes) -> Any:
        try:
            self._check_size(value)
            return self._decode(value)
        except msgspec.DecodeError:
            if not (b"NaN" in value or b"Infinity" in value):
                raise
        # They are no JSON, but Python's producers write them, often in fields that the model has no use for.
        check_parse_size(value, True, self.config.limits)
        return self._decode(msgspec.json.encode(json.loads(value, parse_constant=lambda _: None)))

    def _map(self, event: Any, request: Row) -> bool:
        """Says whether the event is to be answered. Its id and `meta` come first, since an error event has them too."""
        try:
            if self.source.keep:
                request.meta = Raw(ENCODE[self._is_json](self._fields.meta(event)))
                request.size += len(request.meta)
            id = self._fields.id(event)
            if id is not None:
                request.id = id
            input = self._plain(self._apply(self._transform, event)) if self._transform else self._fields.input(event)
        except Rejected:
            raise
        except Exception as error:  # A transform may return anything.
            raise Rejected("invalid_input", f"the input cannot be encoded: {self._describe(error)}") from None
        request.input = input
        request.size += size_of(input)
        return input is not None

    def _plain(self, input: object) -> object:
        """A copy of what a transform returned, which it may yet change. Arrays stay arrays for a tensor model."""
        if self._takes_tensors and isinstance(input, dict):
            return {
                name: value.copy() if isinstance(value, np.ndarray) else as_parsed(value, is_json=False)
                for name, value in input.items()
            }
        return as_parsed(input, is_json=self._is_json)

    def _apply(self, transform: Callable[[Any], Any], event: Any) -> Any:
        try:
            return transform(event[self.source.value] if self.source.is_bare else event)
        except BaseException as error:
            failure = self._failure_from(error)
        raise Rejected(failure.code, failure.message, retryable=failure.retryable)

    def _failure_from(self, error: Any) -> Failure:
        origin = f"the transform of {self._key}"
        if not self.source.pointer_only:
            return failure_from(error, "invalid_input", origin)
        message = (
            f"{origin} raised {type(error).__name__}"  # Its words may quote the event, so not even the log has them.
        )
        if isinstance(error, ValueError | Rejected):
            return replace(failure_from(error, "invalid_input"), message=message)
        log.error("%s", message)
        return Failure("inference_failed", message, retryable=True)

    def _describe(self, error: BaseException) -> str:
        return type(error).__name__ if self.source.pointer_only else f"{type(error).__name__}: {error}"


def _deadline(record: Record, max_age_ms: float) -> float | None:
    """Raises `Rejected` if it has passed."""
    timestamp = record.timestamp()[1]
    if timestamp < 0:
        return None
    if timestamp + max_age_ms < time.time() * 1000:
        check_milliseconds("the record's timestamp", timestamp)
        raise Rejected("deadline_exceeded", "the event is older than the source's `max_age`")
    return timestamp + max_age_ms
