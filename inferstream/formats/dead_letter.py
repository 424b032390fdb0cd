"""Dead letters: a failed request's own key, value and headers, with what went wrong in further headers."""

from collections.abc import Iterator

from inferstream.formats.base import Format, Reply
from inferstream.formats.headers import (
    ERROR_HEADER,
    ORIGIN_HEADER,
    UNREADABLE_HEADER,
    is_credential,
    passed_on,
    read_headers,
)
from inferstream.formats.records import source_of
from inferstream.schemas.batch import Headers, Record
from inferstream.schemas.messages import Failure

MESSAGE_HEADER = "inferstream-message"
RETRYABLE_HEADER = "inferstream-retryable"
MODEL_HEADER = "inferstream-model"
SOURCE_HEADER = "inferstream-source"
"""`topic:partition:offset` of the record that failed."""
FORMAT_HEADER = "inferstream-format"
"""Which reader of that topic it failed in, where that is not our own format on a topic of `topics.requests`."""
OMITTED_HEADER = "inferstream-omitted"
"""What the letter lacks: `headers`, for being credentials or not UTF-8, or the `record`, to which it only points."""


def marks_topic(topic: str) -> str:
    """Where it is recorded which letters of `topic` have been sent back."""
    return f"{topic}.redriven"


def dead_letter(record: Record, model: str, failure: Failure, format: Format) -> Iterator[Reply]:
    """The dead letter of a request that failed, then ever smaller forms of it."""
    topic = format.dead_letters
    notes = {
        ERROR_HEADER: failure.code,
        SOURCE_HEADER: str(source_of(record)),
        RETRYABLE_HEADER: str(failure.retryable).lower(),
        MODEL_HEADER: model,
        FORMAT_HEADER: format.name,
    }
    ours: Headers = [(name, text.encode()) for name, text in notes.items() if text]
    message = (MESSAGE_HEADER, failure.message.encode())
    original = read_headers(record)
    origin = [header for header in original if header[0] == ORIGIN_HEADER]
    headers = [*passed_on(original), *origin]
    if UNREADABLE_HEADER in original or any(is_credential(name) for name, _ in original):
        headers.append((OMITTED_HEADER, b"headers"))
    pointer = [*origin, *ours, (OMITTED_HEADER, b"record")]
    if format.keeps_dead_bytes:  # The message may quote the data, so it goes only where that may.
        yield Reply(topic, record.value(), record.key(), -1, [*headers, *ours, message])
        yield Reply(topic, record.value(), record.key(), -1, [*headers, *ours])
        yield Reply(topic, None, None, -1, [*pointer, message])
    yield Reply(topic, None, None, -1, pointer)
    yield Reply(topic, None, None, -1, [*ours, (OMITTED_HEADER, b"record")])
