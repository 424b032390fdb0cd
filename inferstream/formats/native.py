"""Our own format: one MessagePack map or JSON object a record, answered in the same encoding."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import call
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from inferstream.formats.base import Format, Reply, source_of
from inferstream.formats.blanks import blank_jobs, for_each, sizes_of
from inferstream.formats.deadlines import EARLIEST_MS, LATEST_MS, check_milliseconds
from inferstream.formats.headers import (
    ERROR_HEADER,
    headers_of_each,
    marked,
    names_in,
    origin_of,
    read_headers,
    without_credentials,
)
from inferstream.schemas.columns import attempt
from inferstream.schemas.config import TOPIC_NAME, Config, Limits
from inferstream.schemas.encoding import DECODE, ENCODE, UNREADABLE, decoders
from inferstream.schemas.footprint import check_parse_size, too_large
from inferstream.schemas.job import Job, Record
from inferstream.schemas.messages import ABSENT, ErrorEvent, Rejected, Request, Result
from inferstream.schemas.names import explain, quote
from inferstream.schemas.units import MiB

MAX_META_BYTES = MiB
MAX_META_DEPTH = 100

_ROUTING = _REPLY_TOPIC, _REPLY_PARTITION = "kafka_replyTopic", "kafka_replyPartition"  # Spring Kafka's
_READ_REQUEST = decoders(Request)
_UNUSUAL = Request(ABSENT)
_MILLISECONDS = msgspec.Meta(ge=EARLIEST_MS, lt=LATEST_MS)
_USUAL_DEADLINE = "deadline_ms", Annotated[int, _MILLISECONDS] | Annotated[float, _MILLISECONDS] | None, None
_READ_FIELDS = decoders(
    msgspec.defstruct("Fields", [(name, msgspec.Raw, ABSENT) for name in Request.__struct_fields__])
)
"""Decodes no value, and skips unknown fields."""
_READ_RAW = decoders(msgspec.Raw)
_SALVAGED = {"id": decoders(str | int), "model": decoders(str), "reply_to": decoders(str)}
_MEANS_JSON = [not (0x80 <= byte <= 0x9F or 0xDC <= byte <= 0xDF) for byte in range(256)]
"""By first byte: anything but a MessagePack map or array."""
_NOT_JSON = {
    rb"\A.{0,3}\0": "JSON must be in UTF-8",
    rb"[\[:,] ?-?(NaN|Infinity)": "JSON has no NaN or Infinity",
    rb"(?i)\\ud[89ab]..(?!\\ud[c-f])": "a text has half of a surrogate pair",
}
"""What encoders write that the parser's own words would not lead anyone to."""


class NativeFormat(Format):
    def __init__(self, config: Config, default_model: str | None = None) -> None:
        super().__init__(config)
        self.name = default_model or ""
        self.topics = {config.topics.replies, self.dead_letters}
        self._default_model, self._replies = default_model, config.topics.replies
        self._allows = lru_cache(4096)(self._is_allowed)
        self._envelope_bytes = config.limits.memory // 32
        """The most that a request may have beside the fields that stay encoded."""
        literal: Any = Literal
        model = ("model", literal[tuple(config.models) or None], default_model)
        self._read_usual = decoders(msgspec.defstruct("Usual", [model, _USUAL_DEADLINE], bases=(Request,)))

    def read(self, records: list[Record]) -> list[Job]:
        """Does for all usual records together what `_read_any` does for one of any kind, at a tenth of the cost."""
        values, keys = [record.value() or b" " for record in records], [record.key() for record in records]
        headers, limits = headers_of_each(records), self.config.limits
        names, sizes = names_in(headers), sizes_of(values, keys, headers)
        if max(sizes, default=0) > self._envelope_bytes:
            values = [value if len(value) <= self._envelope_bytes else b" " for value in values]
        are_json = [_MEANS_JSON[value[0]] for value in values]
        requests = attempt(call, [self._read_usual[is_json] for is_json in are_json], values, otherwise=_UNUSUAL)
        models: list[Any] = [request.model for request in requests]
        jobs = list(map(Job, requests, are_json, sizes, models, records, keys, without_credentials(headers, names)))
        for index in marked(headers, names):
            jobs[index].model = ""
        largest, is_routed = limits.record, not names.isdisjoint(_ROUTING)
        for index, job in enumerate(jobs):
            request = job.request
            try:
                if job.model and job.size <= largest:
                    if request.meta is not ABSENT:
                        _check_meta(request.meta, job.is_json, limits)
                    if is_routed or not (request.reply_to is None or self._allows(request.reply_to)):
                        self._route(job)
                    if request.id is None:
                        request.id = str(source_of(job.record))
                    continue
            except Rejected:
                pass
            jobs[index] = self._read_any(job.record)
        return jobs

    def parse(self, job: Job, value: bytes | None, *, heeds_deadline: bool = True) -> None:
        """Fills a blank job from a request's bytes, or raises `Rejected` after keeping what its error event needs."""
        if not value:
            raise Rejected("malformed_request", f"the request is {'null' if value is None else 'empty'}")
        value = value.removeprefix(BOM_UTF8) or value
        is_json = _MEANS_JSON[value[0]]
        try:
            if len(value) > (limit := self.config.limits.record):
                raise Rejected("too_large", f"the request has {len(value)} bytes; the limit is {limit}")
            if len(value) > self._envelope_bytes:
                self._check_envelope(value, is_json)
            request = _READ_REQUEST[is_json](value)
            _check_meta(request.meta, is_json, self.config.limits)
        except (*UNREADABLE, Rejected) as error:
            self._salvage(job, value, is_json)
            raise error if isinstance(error, Rejected) else _malformed(error, value, is_json) from None
        request.id = job.request.id if request.id is None else request.id
        request.model = request.model or self._default_model
        request.deadline_ms = request.deadline_ms if heeds_deadline else None
        job.request, job.is_json = request, is_json
        if request.model is None:
            raise Rejected("malformed_request", "the field `model` is missing")
        self.resolve(job)
        check_milliseconds("`deadline_ms`", request.deadline_ms)

    def result(self, job: Job) -> Reply:
        request: Any = job.request
        value = ENCODE[job.is_json](Result(request.id, "ok", job.model, job.version, job.outcome, request.meta))
        return request.reply_to or self._replies, value, job.key, job.partition, job.headers

    def partial(self, job: Job, sequence: int, output: Any) -> Reply:
        request: Any = job.request
        value = ENCODE[job.is_json](
            Result(request.id, "partial", job.model, job.version, output, request.meta, sequence)
        )
        return request.reply_to or self._replies, value, job.key, job.partition, job.headers

    def error(self, job: Job) -> Iterator[Reply]:
        request: Any = job.request
        topic, encode = request.reply_to or self._replies, ENCODE[job.is_json]
        source = source_of(job.record) if job.record is not None else None
        model = job.model or (request.model and request.model[:300])
        event = ErrorEvent(request.id, "error", model, job.outcome, source, request.meta)
        marker = (ERROR_HEADER, job.outcome.code.encode())
        yield topic, encode(event), job.key, job.partition, [*(job.headers or ()), marker]
        event.meta = ABSENT
        yield topic, encode(event), job.key, job.partition, [*(job.headers or ()), marker]
        yield topic, encode(event), job.key, job.partition, [marker]
        event.error = replace(event.error, message=event.error.message[:100])
        yield topic, encode(event), None, job.partition, [marker]
        event.id = str(source)
        yield topic, encode(event), None, job.partition, [marker]

    def _check_envelope(self, value: bytes, is_json: bool) -> None:
        fields = _READ_FIELDS[is_json](value)
        size = len(value) - len(fields.input) - len(fields.params) - len(fields.meta)
        if size > self._envelope_bytes:
            raise too_large(f"the request has {size} bytes beside `input`, `params` and `meta`", self.config.limits)

    def _read_any(self, record: Record) -> Job:
        jobs = blank_jobs([record], headers_of_each([record]))
        for_each(jobs, self._read_value)
        for_each(jobs, self._route)
        return jobs[0]

    def _read_value(self, job: Job) -> None:
        is_redriven = bool(origin_of(read_headers(job.record)))
        self.parse(job, job.record.value(), heeds_deadline=self.heeds_deadlines and not is_redriven)

    def _route(self, job: Job) -> None:
        """Decides where the reply goes, even for a request that has failed."""
        request, headers = job.request, job.headers or []
        routing = {name: value for name, value in headers if name in _ROUTING and value}
        job.headers = [header for header in headers if header[0] not in _ROUTING]
        if request.reply_to is None and _REPLY_TOPIC in routing:
            request.reply_to = routing[_REPLY_TOPIC].decode(errors="replace")
        if request.reply_to is not None and not self._allows(request.reply_to):
            topic, request.reply_to = request.reply_to, None
            raise Rejected("reply_topic_refused", f"the reply topic {quote(topic)} is not in `topics.allowed_replies`")
        if partition := routing.get(_REPLY_PARTITION):
            if len(partition) != 4 or partition[0] > 0x7F:
                raise Rejected("malformed_request", f"the header {_REPLY_PARTITION} is not a 4-byte partition number")
            job.partition = int.from_bytes(partition)

    def _is_allowed(self, topic: str) -> bool:
        return re.fullmatch(TOPIC_NAME, topic) is not None and self.config.allows_reply_to(topic)

    def _salvage(self, job: Job, value: bytes, is_json: bool) -> None:
        """Keeps those fields of a bad request that are good, so that its sender can find and read the error event."""
        with suppress(*UNREADABLE):
            _READ_RAW[is_json](value)
            job.is_json = is_json
            fields = _READ_FIELDS[is_json](value)
            for name, read in _SALVAGED.items():
                if 0 < len(getattr(fields, name)) <= self._envelope_bytes:
                    with suppress(*UNREADABLE):
                        setattr(job.request, name, read[is_json](getattr(fields, name)))
            with suppress(Rejected):
                _check_meta(fields.meta, is_json, self.config.limits)
                job.request.meta = fields.meta
        job.request.model = job.request.model or self._default_model
        with suppress(Rejected):
            self.resolve(job)


def _malformed(error: Exception, value: bytes, is_json: bool) -> Rejected:
    if isinstance(error, msgspec.ValidationError | RecursionError):
        message = explain(error, "field", Request)
        is_about_the_whole = message.startswith("Expected") and " - at " not in message
        return Rejected("malformed_request", f"a request is one object: {message}" if is_about_the_whole else message)
    hints = [hint for pattern, hint in _NOT_JSON.items() if is_json and re.search(pattern, value[:MiB])]
    message = f"the request cannot be read as {'JSON' if is_json else 'MessagePack'}: {error}"
    return Rejected("malformed_request", "; ".join([message, *hints[:1]]))


def _check_extension(code: int, data: memoryview) -> None:
    if code < 0:
        raise ValueError(f"MessagePack's extension type {code} is reserved")


_READ_META = msgspec.msgpack.Decoder(ext_hook=_check_extension).decode, DECODE[True]


def _check_meta(meta: msgspec.Raw, is_json: bool, limits: Limits) -> None:
    """`meta` is copied into the reply as bytes, so it must be something that the reply's readers can parse."""
    if len(meta) > MAX_META_DEPTH:
        if len(meta) > MAX_META_BYTES:
            raise Rejected("too_large", f"`meta` has {len(meta)} bytes; the limit is {MAX_META_BYTES}")
        check_parse_size(meta, is_json, limits)
    try:
        level = [_READ_META[is_json](meta)] if meta else []
    except (*UNREADABLE, TypeError, ValueError, OverflowError) as error:
        raise Rejected("malformed_request", f"meta: {explain(error, 'field', None)}") from None
    if len(meta) > MAX_META_DEPTH:
        for _ in range(MAX_META_DEPTH + 1):
            nested = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
            if not (level := list(chain.from_iterable(nested))):
                return
        raise Rejected("malformed_request", f"`meta` is nested more than {MAX_META_DEPTH} deep")
