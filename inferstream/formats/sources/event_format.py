"""A topic of users' own events, answered with our replies."""

import json
import logging
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.formats.base import Reply, blank_job, value_of
from inferstream.formats.dead_letter import FORMAT_HEADER
from inferstream.formats.headers import OWN_HEADERS, origin_of, read_headers
from inferstream.formats.native import NativeFormat
from inferstream.formats.sources.event_fields import Fields, misfit, number_reader, tensor_for_json
from inferstream.schemas.config import Config
from inferstream.schemas.encoding import ENCODE, UNREADABLE, decoders
from inferstream.schemas.inputs import GenerationInput, ImageInput, ImageOrTextInput, PaintingInput, TextInput
from inferstream.schemas.job import HEADER_OVERHEAD, JOB_OVERHEAD, Job, Record
from inferstream.schemas.messages import ABSENT, Failure, Rejected, Request
from inferstream.schemas.names import explain, unknown
from inferstream.schemas.signature import Signature

log = logging.getLogger(__name__)

Deserialize = Callable[[bytes], Any]
"""Gives the event in a record's value as dicts and lists. It may raise `Rejected` or `NotNow`."""

_SCHEMA_ID_BYTES, _SCHEMA_ID_HEADER = 5, "__value_schema_id"
"""Confluent's serializers put the schema's id before the value, or in this header."""
_TOMBSTONE = object()
_TOO_OLD = Failure("deadline_exceeded", "the event is older than the source's `max_age`")
_PROMPTS: dict[str, Any] = {"text_generation": GenerationInput, "text_to_image": PaintingInput}
_MAY_QUOTE_DATA = ("invalid_input", "not_found", "inference_failed", "invalid_output", "model_unavailable")


class SourceFormat(NativeFormat):
    def __init__(
        self,
        config: Config,
        name: str,
        *,
        deserialize: Deserialize | None = None,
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
        self._decode = deserialize or decoders(Any if transform else self._fields.schema)[self._is_json]
        self._transform, self._logged = transform, set[type]()
        is_plain = source.value == "json" and source.input and self._takes_tensors
        self._read_numbers = number_reader(source) if is_plain else None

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
        """The loop here does for an event of numbers what `_read_event` does for every kind."""
        now, read_numbers = time.time() * 1000, self._read_numbers
        if read_numbers is None:
            return [job for record in records if (job := self._read_event(record, now))]
        jobs: list[Job] = []
        deadline, largest, has_max_age = None, self.config.limits.record, self._max_age_ms is not None
        model, version, params = self.source.model, self.source.version, self._params
        for record in records:
            value: Any = record.value()
            key, headers = record.key(), read_headers(record)
            try:
                size = len(value)
                for name, content in headers:
                    size += HEADER_OVERHEAD + len(name) + len(content or b"")
                    if name.startswith((OWN_HEADERS, _SCHEMA_ID_HEADER)):
                        raise LookupError
                if size > largest or (has_max_age and (deadline := self._deadline(record)) and deadline < now):
                    raise LookupError
                input, id, meta = read_numbers(value)
            except Exception:
                jobs += filter(None, [self._read_event(record, now)])
                continue
            if id is None:
                id = f"{record.topic()}:{record.partition()}:{record.offset()}"
            size += JOB_OVERHEAD + len(input) + len(meta) + len(key or b"")
            request = Request(input, model, id, version, params, None, deadline, meta)
            jobs.append(Job(request, True, size, model, record, key, headers))
        return jobs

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
        timestamp = record.timestamp()[1]
        return None if self._max_age_ms is None or timestamp < 0 else timestamp + self._max_age_ms

    def _read_event(self, record: Record, now_ms: float) -> Job | None:
        job, headers, value = blank_job(record), read_headers(record), record.value()
        request, is_redriven = job.request, origin_of(headers) is not None
        if is_redriven and dict(headers).get(FORMAT_HEADER) not in (None, self.name.encode()):
            return None
        request.model, request.version, request.params = self.source.model, self.source.version, self._params
        request.deadline_ms = None if is_redriven else self._deadline(record)
        job.model, job.is_json = self.source.model, self._is_json
        job.headers = [header for header in job.headers or () if header[0] != _SCHEMA_ID_HEADER]
        if value is None:
            job.outcome = _TOMBSTONE if job.key is not None else Failure("malformed_request", "the event is null")
        elif request.deadline_ms and request.deadline_ms < now_ms:
            job.outcome = _TOO_OLD
        else:
            try:
                if not self._fill(request, self._event(job)):
                    return None
            except Rejected as rejection:
                job.outcome = job.outcome or rejection.failure
        job.size += len(request.input) + len(request.meta)
        return job

    def _event(self, job: Job) -> Any:
        kind = self.source.value
        if kind == "text" and not job.record.value():
            return {kind: ""}
        value = value_of(job.record, self.config.limits)
        try:
            if self.source.is_bare:
                return {kind: value.decode("utf-8-sig") if kind == "text" else value}
            if kind == "json":
                return self._read_json(value[_SCHEMA_ID_BYTES:] if value[0] == 0 else value.removeprefix(BOM_UTF8))
            return self._decode((dict(read_headers(job.record)).get(_SCHEMA_ID_HEADER) or b"") + value)
        except (*UNREADABLE, TypeError, ValueError, OverflowError) as error:
            is_plain = isinstance(error, msgspec.DecodeError | RecursionError)
            reason = "it is not UTF-8" if isinstance(error, UnicodeError) else type(error).__name__
            reason = explain(error, "field", None) if is_plain else reason
            raise Rejected("malformed_request", f"the event cannot be read as {kind}: {reason}") from None

    def _read_json(self, value: bytes) -> Any:
        try:
            return self._decode(value)
        except msgspec.DecodeError:
            if not (b"NaN" in value or b"Infinity" in value):
                raise
        # They are no JSON, but Python's producers write them, often in fields that the model has no use for.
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
            if self._is_json and self._takes_tensors and isinstance(input, dict):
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
        except (Exception, SystemExit) as error:
            if type(error) not in self._logged:
                self._logged.add(type(error))
                details = None if self.source.pointer_only else error
                log.warning(
                    "The transform of %s raised its first %s", self._key, type(error).__name__, exc_info=details
                )
            raise Rejected("invalid_input", f"the transform raised {self._describe(error)}") from None

    def _describe(self, error: BaseException) -> str:
        return type(error).__name__ if self.source.pointer_only else f"{type(error).__name__}: {error}"
