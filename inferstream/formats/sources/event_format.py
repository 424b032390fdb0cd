"""A topic of users' own events, answered with our replies."""

import json
import logging
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.formats.base import Reply, value_of
from inferstream.formats.blanks import blank_jobs
from inferstream.formats.dead_letter import FORMAT_HEADER
from inferstream.formats.deadlines import check_milliseconds
from inferstream.formats.headers import headers_of_each, marked, names_in, origin_of
from inferstream.formats.native import NativeFormat
from inferstream.formats.parse_size import harmless_bytes
from inferstream.formats.sources.event_fields import Fields, misfit, tensor_for_json
from inferstream.formats.sources.json_numbers import number_reader
from inferstream.formats.sources.unmatched import SAMPLE, UnmatchedPaths
from inferstream.schemas.columns import attempt
from inferstream.schemas.config import Config, Limits
from inferstream.schemas.encoding import ENCODE, UNREADABLE, decoders
from inferstream.schemas.footprint import check_parse_size
from inferstream.schemas.inputs import GenerationInput, ImageInput, ImageOrTextInput, PaintingInput, TextInput
from inferstream.schemas.job import Headers, Job, Record
from inferstream.schemas.messages import ABSENT, Failure, Rejected, Request, failure_from
from inferstream.schemas.names import explain, unknown
from inferstream.schemas.signature import Signature

log = logging.getLogger(__name__)

_SCHEMA_ID_BYTES, _SCHEMA_ID_HEADER = 5, "__value_schema_id"
"""Confluent's serializers put the schema's id before the value, or in this header."""
_TOMBSTONE = object()
_PROMPTS: dict[str, Any] = {"text_generation": GenerationInput, "text_to_image": PaintingInput}
_MAY_QUOTE_DATA = ("invalid_input", "not_found", "inference_failed", "invalid_output", "model_unavailable")


class Deserializer(Protocol):
    """Gives the event in a record's value as dicts and lists."""

    def read(self, value: bytes, topic: str, limits: Limits) -> Any:
        """Raises `Rejected` or `NotNow`."""

    def read_known(self, value: bytes) -> Any:
        """For small values. Looks nothing up, and raises anything for a value that `read` must judge."""


class SourceFormat(NativeFormat):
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
            field = "prompt" if model.task in _PROMPTS and source.value == "text" else source.value
            source = replace(source, input={field: source.value})
        self.name, self.source = f"source:{name}", source
        self.dead_letters, self.keeps_dead_bytes = source.dead_letters or self.dead_letters, not source.pointer_only
        self.topics, self._replies = {source.to, source.dead_letters or config.topics.dead_letters}, source.to
        self._key, self._is_json = f"sources.{name}", source.value != "msgpack"
        self._takes_tensors = source.model in config.tensor_models
        self._params = Raw(ENCODE[self._is_json](source.params)) if source.params else ABSENT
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
        is_plain = source.value == "json" and source.input and self._takes_tensors
        self._read_parts = (number_reader(source) if is_plain else None) or self._read_fields

    @property
    def models(self) -> set[str]:
        return {self.source.model}

    def check(self, signatures: Mapping[str, Signature]) -> None:
        source, model = self.source, self.config.models[self.source.model]
        if self._transform or model.codec:
            return None
        if not self._takes_tensors:
            schema = TextInput if model.tokenizer else ImageInput if model.image else ImageOrTextInput
            return self._check_names(list(_PROMPTS.get(model.task, schema).__struct_fields__))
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
        self._fields.numeric = {spec.name for spec in signature.inputs if spec.datatype != "BYTES"}

    def read(self, records: list[Record]) -> list[Job]:
        """The loop here does for a usual event what `_read_event` does for every kind."""
        now, headers, source = time.time() * 1000, headers_of_each(records), self.source
        jobs = blank_jobs(records, headers, source.model)
        if source.version is not None or source.params or not self._is_json or source.max_age is not None:
            for job in jobs:
                request, job.is_json = job.request, self._is_json
                request.version, request.params = source.version, self._params
                request.deadline_ms = self._deadline(job.record)
        if self._unmatched.paths:
            self._look_for_paths(jobs[:SAMPLE], headers)
        names = names_in(headers)
        if self._transform or source.is_bare or _SCHEMA_ID_HEADER in names:
            return [job for job, own in zip(jobs, headers, strict=True) if self._read_event(job, own or [], now)]
        largest = min(self.config.limits.record, harmless_bytes(self.config.limits))
        values = [
            job.record.value() if job.size <= largest and now <= (job.request.deadline_ms or now) else None
            for job in jobs
        ]
        for index in marked(headers, names):
            values[index] = None
        answered = []
        for job, own, parts in zip(jobs, headers, attempt(self._read_parts, values, otherwise=None), strict=True):
            if parts:
                request = job.request
                request.input, id, request.meta = parts
                job.size += len(request.input) + len(request.meta)
                if id is not None:
                    request.id = id
            elif not self._read_event(job, own or [], now):
                continue
            answered.append(job)
        return answered

    def result(self, job: Job) -> Reply:
        if job.outcome is _TOMBSTONE:
            return job.request.reply_to or self._replies, None, job.key, -1, job.headers
        return NativeFormat.result(self, job)

    def error(self, job: Job) -> Iterator[Reply]:
        # What the codec or the model says of an event may quote it.
        if self.source.pointer_only and job.sink and job.outcome.code in _MAY_QUOTE_DATA:
            job.outcome = replace(job.outcome, message="the details are withheld, since the source is `pointer_only`")
        return super().error(job)

    def _check_names(self, known: list[str]) -> None:
        if strangers := [name for name in self.source.input if name not in known]:
            raise SetupError(f"{self._key}.input: {unknown('input of the model', strangers[0], known)}")

    def _deadline(self, record: Record) -> float | None:
        if self._max_age_ms is None or (timestamp := record.timestamp()[1]) < 0:
            return None
        return timestamp + self._max_age_ms

    def _look_for_paths(self, jobs: list[Job], headers: list[Headers | None]) -> None:
        for job, own in zip(jobs, headers, strict=False):
            if self._unmatched.paths:
                with suppress(Rejected):
                    self._unmatched.see(self._event(job, own or []))
        self._unmatched.report()

    def _read_fields(self, value: bytes) -> tuple[Raw, Any, Raw]:
        """A usual event's input, id and meta."""
        event, fields, encode = self._decode_known(value), self._fields, ENCODE[self._is_json]
        meta = Raw(encode(fields.meta(event))) if self.source.keep else ABSENT
        return Raw(encode(fields.input(event))), fields.id(event), meta

    def _read_event(self, job: Job, headers: Headers, now_ms: float) -> bool:
        """Says whether the event is to be answered."""
        request, value = job.request, job.record.value()
        if origin_of(headers) is not None:  # A dead letter that was sent back.
            if dict(headers).get(FORMAT_HEADER) not in (None, self.name.encode()):
                return False
            request.deadline_ms = None
        job.headers = [header for header in job.headers or () if header[0] != _SCHEMA_ID_HEADER]
        if value is None:
            job.outcome = _TOMBSTONE if job.key is not None else Failure("malformed_request", "the event is null")
        else:
            try:
                if request.deadline_ms and request.deadline_ms < now_ms:
                    check_milliseconds("the record's timestamp", job.record.timestamp()[1])
                    raise Rejected("deadline_exceeded", "the event is older than the source's `max_age`")
                if not self._fill(request, self._event(job, headers)):
                    return False
            except Rejected as rejection:
                job.outcome = job.outcome or rejection.failure
        job.size += len(request.input) + len(request.meta)
        return True

    def _event(self, job: Job, headers: Headers) -> Any:
        kind = self.source.value
        if kind == "text" and not job.record.value():
            return {kind: ""}
        value = value_of(job.record, self.config.limits)
        try:
            if self.source.is_bare:
                return {kind: value.decode("utf-8-sig") if kind == "text" else value}
            if kind == "json":
                return self._read_json(value[_SCHEMA_ID_BYTES:] if value[0] == 0 else value.removeprefix(BOM_UTF8))
            if kind == "msgpack":
                self._check_size(value)
            return self._decode((dict(headers).get(_SCHEMA_ID_HEADER) or b"") + value)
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

    def _fill(self, request: Request, event: Any) -> bool:
        """Says whether the event is to be answered. Its id and `meta` come first, since an error event has them too."""
        encode = ENCODE[self._is_json]
        try:
            if self.source.keep:
                request.meta = Raw(encode(self._fields.meta(event)))
            if (id := self._fields.id(event)) is not None:
                request.id = id
            input = self._apply(self._transform, event) if self._transform else self._fields.input(event)
            if input is None:
                return False
            if self._transform and self._is_json and self._takes_tensors and isinstance(input, dict):
                input = {name: tensor_for_json(tensor) for name, tensor in input.items()}
            request.input = Raw(encode(input))
        except Rejected:
            raise
        except Exception as error:  # A transform may return anything.
            raise Rejected("invalid_input", f"the input cannot be encoded: {self._describe(error)}") from None
        return True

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
