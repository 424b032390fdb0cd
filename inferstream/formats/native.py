"""Our own format: one MessagePack map or JSON object a record, answered in the same encoding."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from operator import call, ne
from typing import cast

import msgspec
from msgspec.structs import replace

from inferstream.config.tables import TOPIC_NAME, Config
from inferstream.formats.base import Format, Reading, Replies, Reply, checked_value
from inferstream.formats.deadlines import check_milliseconds
from inferstream.formats.headers import ERROR_HEADER
from inferstream.formats.meta import check_meta
from inferstream.formats.records import Records, source_of, without
from inferstream.schemas.batch import Headers, Outcome, Outcomes, Requests, Row
from inferstream.schemas.columns import attempt, translate, where
from inferstream.schemas.encoding import ENCODE, UNREADABLE, decoders
from inferstream.schemas.footprint import too_large
from inferstream.schemas.messages import ABSENT, ErrorEvent, Failure, Rejected, Request, Result
from inferstream.schemas.names import explain, quote
from inferstream.schemas.tensor_rows import for_encoding
from inferstream.schemas.units import MiB

Failures = dict[int, Failure]
"""By row. A request's first fault is the one that it is told of."""

_REPLY_TOPIC, _REPLY_PARTITION = "kafka_replyTopic", "kafka_replyPartition"  # Spring Kafka's
_ROUTING = {_REPLY_TOPIC, _REPLY_PARTITION}
_BLANK = Row()
_READ_REQUEST = decoders(Request)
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


class NativeReplies(Format):
    """A format that answers with our own results and error events."""

    reply_topic: str
    """For the requests that name none."""

    def write(self, outcomes: Outcomes) -> Replies:
        requests = outcomes.requests
        outputs = for_encoding(outcomes.outputs)
        results = map(Result, requests.ids, repeat("ok"), requests.models, outcomes.versions, outputs, requests.metas)
        values = list(map(call, translate(requests.are_json, ENCODE.__getitem__), results))
        topics = translate(requests.reply_topics, lambda topic: topic or self.reply_topic)
        return Replies(topics, values, requests.keys, requests.reply_partitions, requests.headers)

    def partial(self, outcome: Outcome, sequence: int) -> Reply:
        request = outcome.request
        result = Result(request.id, "partial", request.model, outcome.version, outcome.output, request.meta, sequence)
        topic, value = request.reply_topic or self.reply_topic, ENCODE[request.is_json](result)
        return Reply(topic, value, request.key, request.reply_partition, request.headers)

    def error(self, request: Row, failure: Failure) -> Iterator[Reply]:
        source = None if request.record is None else source_of(request.record)
        model = request.model or (request.name and request.name[:300])
        event = ErrorEvent(request.id, "error", model, failure, source, request.meta)
        marker: Headers = [(ERROR_HEADER, failure.code.encode())]

        def reply(key: bytes | None, headers: Headers) -> Reply:
            topic = request.reply_topic or self.reply_topic
            return Reply(topic, ENCODE[request.is_json](event), key, request.reply_partition, headers)

        yield reply(request.key, [*(request.headers or ()), *marker])
        event.meta = ABSENT
        yield reply(request.key, [*(request.headers or ()), *marker])
        yield reply(request.key, marker)
        event.error = replace(failure, message=failure.message[:100])
        yield reply(None, marker)
        event.id = str(source)
        yield reply(None, marker)


class NativeFormat(NativeReplies):
    """Each step of `read` is a pass over the batch, which then looks closer at the rows that call for it."""

    def __init__(self, config: Config, default_model: str | None = None) -> None:
        super().__init__(config)
        self.name = self.default_model = default_model or ""
        self.reply_topic = config.topics.replies
        self.topics = {self.reply_topic, self.dead_letters}
        self._allows = lru_cache(4096)(self._is_allowed)
        self._envelope_bytes = config.limits.memory // 32
        """The most that a request may have beside the fields that stay encoded."""
        self._unchecked_bytes = min(self._envelope_bytes, config.limits.record)

    def read(self, records: Records) -> Reading:
        failures = records.failures()
        parsed, are_json = self._parse(records, failures)
        metas = self._metas(parsed, are_json, failures)
        names, models = self._names_and_models(parsed, failures)
        requests = replace(
            records.requests(_BLANK),
            ids=_ids(parsed, records),
            inputs=[request.input for request in parsed],
            params=[request.params for request in parsed],
            metas=metas,
            are_json=are_json,
            names=names,
            models=models,
            versions=[request.version for request in parsed],
            deadlines_ms=self._deadlines(parsed, records, failures),
            reply_topics=[request.reply_to for request in parsed],
        )
        return Reading(self._route(requests, records, failures), failures)

    def _parse(self, records: Records, failures: Failures) -> tuple[list[Request], list[bool]]:
        values = records.values
        are_json = [_MEANS_JSON[value[0]] if value else True for value in values]
        readers: list[Callable[[bytes | None], Request]] = translate(are_json, _READ_REQUEST.__getitem__)
        if max(records.sizes) > self._unchecked_bytes:
            for row in where(size > self._unchecked_bytes for size in records.sizes):
                readers[row] = _decline

        def mend(row: int, _: Exception) -> Request:
            try:
                return self._parse_with_checks(values[row], are_json[row])
            except Rejected as rejection:
                failures.setdefault(row, rejection.failure)
            request, are_json[row] = self._salvage(values[row] or b"", are_json[row])
            return request

        return attempt(call, readers, values, mend=mend), are_json

    def _parse_with_checks(self, value: bytes | None, is_json: bool) -> Request:
        """For a value that is large, or is no request as it stands. Raises `Rejected`."""
        value = checked_value(value, self.config.limits).removeprefix(BOM_UTF8)
        try:
            if len(value) > self._envelope_bytes:
                fields = _READ_FIELDS[is_json](value)
                size = len(value) - len(fields.input) - len(fields.params) - len(fields.meta)
                if size > self._envelope_bytes:
                    reason = f"the request has {size} bytes beside `input`, `params` and `meta`"
                    raise too_large(reason, self.config.limits)
            request: Request = _READ_REQUEST[is_json](value)
        except UNREADABLE as error:
            raise _malformed(error, value, is_json) from None
        return request

    def _salvage(self, value: bytes, is_json: bool) -> tuple[Request, bool]:
        """The good fields of a bad request, so that its sender can find the error event, and that event's encoding."""
        request, value, answers_in_json = Request(ABSENT), value.removeprefix(BOM_UTF8), True
        with suppress(*UNREADABLE):
            _READ_RAW[is_json](value)
            answers_in_json = is_json
            fields = _READ_FIELDS[is_json](value)
            request.meta = fields.meta
            for name, read in _SALVAGED.items():
                if 0 < len(getattr(fields, name)) <= self._envelope_bytes:
                    with suppress(*UNREADABLE):
                        setattr(request, name, read[is_json](getattr(fields, name)))
        return request, answers_in_json

    def _metas(self, parsed: list[Request], are_json: list[bool], failures: Failures) -> list[msgspec.Raw]:
        metas = [request.meta for request in parsed]
        for row in where(metas) if any(metas) else ():
            try:
                check_meta(metas[row], are_json[row], self.config.limits)
            except Rejected as rejection:
                failures.setdefault(row, rejection.failure)
                metas[row] = ABSENT
        return metas

    def _names_and_models(self, parsed: list[Request], failures: Failures) -> tuple[Sequence[str | None], list[str]]:
        names = translate([request.model for request in parsed], lambda name: name or self.default_model or None)
        models = translate(names, lambda name: self._models.get(name, ""))
        if models == names:
            return models, models
        for row in where(map(ne, names, models)):
            try:
                self.resolve(names[row], parsed[row].version)
            except Rejected as rejection:
                failures.setdefault(row, rejection.failure)
        return names, models

    def _deadlines(self, parsed: list[Request], records: Records, failures: Failures) -> list[float | None]:
        if not self.heeds_deadlines:
            return [None] * len(parsed)
        deadlines: list[float | None] = [request.deadline_ms for request in parsed]
        for row in filter(records.origin, records.marked):  # A dead letter that was sent back is late by nature.
            deadlines[row] = None
        for row, deadline in enumerate(deadlines) if deadlines.count(None) < len(deadlines) else ():
            try:
                check_milliseconds("`deadline_ms`", deadline)
            except Rejected as rejection:
                failures.setdefault(row, rejection.failure)
        return deadlines

    def _route(self, requests: Requests, records: Records, failures: Failures) -> Requests:
        """Decides where each reply goes, even for a request that has failed."""
        if not records.header_names.isdisjoint(_ROUTING):
            requests = _follow_headers(requests, failures)
        refused = {topic for topic in set(requests.reply_topics) if topic is not None and not self._allows(topic)}
        if not refused:
            return requests
        topics, partitions = list(requests.reply_topics), list(requests.reply_partitions)
        for row in where(topic in refused for topic in topics):
            message = f"the reply topic {quote(topics[row])} is not in `topics.allowed_replies`"
            failures.setdefault(row, Rejected("reply_topic_refused", message).failure)
            topics[row], partitions[row] = None, -1
        return replace(requests, reply_topics=topics, reply_partitions=partitions)

    def _is_allowed(self, topic: str) -> bool:
        return re.fullmatch(TOPIC_NAME, topic) is not None and self.config.allows_reply_to(topic)


def _decline(value: bytes | None) -> Request:
    raise ValueError("it must be checked before it is parsed")


def _ids(parsed: list[Request], records: Records) -> list[str | int]:
    ids = [request.id for request in parsed]
    if all(ids):
        return cast(list[str | int], ids)
    return [records.default_id(row) if id is None else id for row, id in enumerate(ids)]


def _follow_headers(requests: Requests, failures: Failures) -> Requests:
    topics, partitions = list(requests.reply_topics), list(requests.reply_partitions)
    for row, headers in enumerate(requests.headers):
        for name, value in headers or ():
            if not value:
                continue
            if name == _REPLY_TOPIC and requests.reply_topics[row] is None:
                topics[row] = value.decode(errors="replace")
            elif name == _REPLY_PARTITION and len(value) == 4 and value[0] <= 0x7F:
                partitions[row] = int.from_bytes(value)
            elif name == _REPLY_PARTITION:
                message = f"the header {_REPLY_PARTITION} is not a 4-byte partition number"
                failures.setdefault(row, Failure("malformed_request", message))
    headers_left = without(requests.headers, _ROUTING)
    return replace(requests, reply_topics=topics, reply_partitions=partitions, headers=headers_left)


def _malformed(error: Exception, value: bytes, is_json: bool) -> Rejected:
    if isinstance(error, msgspec.ValidationError | RecursionError):
        message = explain(error, "field", Request)
        is_about_the_whole = message.startswith("Expected") and " - at " not in message
        return Rejected("malformed_request", f"a request is one object: {message}" if is_about_the_whole else message)
    hints = [hint for pattern, hint in _NOT_JSON.items() if is_json and re.search(pattern, value[:MiB])]
    message = f"the request cannot be read as {'JSON' if is_json else 'MessagePack'}: {error}"
    return Rejected("malformed_request", "; ".join([message, *hints[:1]]))
