"""One dead letter, read back from the record that `formats.dead_letter` wrote."""

import zlib
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, defstruct, to_builtins
from msgspec.structs import asdict

from inferstream.formats import dead_letter as notes
from inferstream.formats.headers import ERROR_HEADER, origin_of, passed_on, read_headers
from inferstream.formats.records import source_of
from inferstream.schemas.encoding import DECODE, ENCODE, UNREADABLE, decoders
from inferstream.schemas.messages import Source
from inferstream.schemas.plain import for_json
from inferstream.schemas.tensor import json_bytes
from inferstream.schemas.times import show_time
from inferstream.streams.log_reader import Cursor

State = Literal["waiting", "failed_again", "redriven"]

_READ_ID = decoders(defstruct("Identified", [("id", str | int)]))


class Letter(Struct):
    record: Any
    code: str
    message: str
    retryable: bool
    model: str
    source: Source
    origin: str | None
    """Where the request first was, if it has been re-driven before."""
    format: str
    omitted: str

    @classmethod
    def read(cls, record: Any) -> "Letter | None":
        """None for a record that no worker wrote."""
        headers = read_headers(record)
        values = dict(headers)

        def text(name: str) -> str:
            return (values.get(name) or b"").decode(errors="replace")

        source = parse_place(text(notes.SOURCE_HEADER))
        if source is None:
            return None
        return cls(
            record,
            code=text(ERROR_HEADER),
            message=text(notes.MESSAGE_HEADER),
            retryable=text(notes.RETRYABLE_HEADER) == "true",
            model=text(notes.MODEL_HEADER),
            source=source,
            origin=origin_of(headers),
            format=text(notes.FORMAT_HEADER),
            omitted=text(notes.OMITTED_HEADER),
        )

    @property
    def time(self) -> int:
        return int(self.record.timestamp()[1])

    @property
    def mark(self) -> bytes:
        """It names the record that failed, since a worker that crashed may have left two letters for one.

        The checksum tells that record from another at the same offset of a topic that was recreated.
        """
        return f"{self.source} {self.format} {zlib.crc32(self.record.value() or b''):x}".encode()

    def state(self, marks: set[bytes]) -> State:
        return "redriven" if self.mark in marks else "failed_again" if self.origin else "waiting"

    def describe(self, state: State) -> dict[str, Any]:
        return {
            "letter": str(source_of(self.record)),
            "time": show_time(self.time),
            "state": state,
            "id": self._id(),
            "code": self.code,
            "message": self.message,
            "retryable": self.retryable,
            "model": self.model or None,
            "source": asdict(self.source),
            "origin": self.origin,
            "format": self.format or None,
            "omitted": self.omitted or None,
        }

    def _id(self) -> str | int:
        """A source's events have fields of their own, so they go by their place."""
        for read in () if self.format.startswith("source:") else _READ_ID:
            with suppress(*UNREADABLE):
                id: str | int = read(self.record.value() or b"").id
                return id
        return self.origin or str(self.source)

    def request(self, cursor: Cursor) -> Any:
        """A record with the request's own key, value and headers, or None if that is gone from its log."""
        if self.omitted != "record":
            return self.record
        return cursor.at(self.source)


def parse_place(text: str) -> Source | None:
    with suppress(ValueError):
        topic, partition, offset = text.split(":")
        if 0 <= int(partition) < 2**31 and 0 <= int(offset) < 2**63:
            return Source(topic, int(partition), int(offset))
    return None


def decoded(request: Any) -> dict[str, Any]:
    """A request's record in JSON's types. Bytes within MessagePack become base64."""

    def text(content: bytes | None) -> Any:
        return None if content is None else to_builtins(json_bytes(content))

    value = request.value()
    headers = [[name, text(content)] for name, content in passed_on(read_headers(request))]
    own = {"key": text(request.key()), "headers": headers}
    for encoding, decode in zip(("msgpack", "json"), decoders(dict[Any, Any]), strict=True):
        with suppress(*UNREADABLE, TypeError, ValueError, OverflowError):
            body = for_json(decode((value or b"").removeprefix(BOM_UTF8)))
            return own | {"encoding": encoding, "request": DECODE[True](ENCODE[True](body))}
    return own | {"encoding": None, "request": text(value)}
