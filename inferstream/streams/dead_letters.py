"""Reads dead letters, and knows which have been sent back.

Beside each dead-letter topic is a compacted one with a mark for each letter that was re-driven. A group's offset could
not say that of letters picked by a filter, and would expire.
"""

import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, defstruct, to_builtins
from msgspec.structs import asdict

from inferstream.errors import SetupError
from inferstream.formats import dead_letter as notes
from inferstream.formats.base import source_of
from inferstream.formats.headers import ERROR_HEADER, OWN_HEADERS, origin_of, read_headers
from inferstream.formats.plain import for_json
from inferstream.schemas.config import Config
from inferstream.schemas.encoding import DECODE, ENCODE, UNREADABLE, decoders
from inferstream.schemas.messages import Source
from inferstream.schemas.tensor import json_bytes
from inferstream.schemas.times import show_time
from inferstream.streams.log import EARLIEST, LATEST, Cursor, Log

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
    def place(self) -> Source:
        return source_of(self.record)

    @property
    def mark(self) -> bytes:
        """It names the record that failed, since a worker that crashed may have left two letters for one.

        The checksum tells that record from another at the same offset of a topic that was recreated.
        """
        return f"{self.source} {self.format} {zlib.crc32(self.record.value() or b''):x}".encode()

    def describe(self, state: State) -> dict[str, Any]:
        return {
            "letter": str(self.place),
            "time": show_time(self.record.timestamp()[1]),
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


class Filter(Struct, frozen=True, kw_only=True):
    """An empty field selects all."""

    places: tuple[Source, ...] = ()
    codes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    topics: tuple[str, ...] = ()
    since: int | None = None
    until: int | None = None
    is_retryable: bool = False

    def selects(self, letter: Letter) -> bool:
        at = letter.record.timestamp()[1]
        choices = (letter.code, self.codes), (letter.model, self.models), (letter.source.topic, self.topics)
        return (
            all(value in allowed for value, allowed in choices if allowed)
            and (self.since is None or at >= self.since)
            and (self.until is None or at < self.until)
            and (letter.retryable or not self.is_retryable)
        )


class Group(Struct):
    """The letters with one code and model."""

    code: str
    model: str | None
    waiting: int = 0
    failed_again: int = 0
    redriven: int = 0
    newest: str = ""
    message: str = ""
    """That of the newest."""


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
    headers = [[name, text(content)] for name, content in read_headers(request) if not name.startswith(OWN_HEADERS)]
    own = {"key": text(request.key()), "headers": headers}
    for encoding, decode in zip(("msgpack", "json"), decoders(dict[Any, Any]), strict=True):
        with suppress(*UNREADABLE, TypeError, ValueError, OverflowError):
            body = for_json(decode((value or b"").removeprefix(BOM_UTF8)))
            return own | {"encoding": encoding, "request": DECODE[True](ENCODE[True](body))}
    return own | {"encoding": None, "request": text(value)}


def marks_topic(topic: str) -> str:
    return f"{topic}.redriven"


class DeadLetters:
    """Its methods raise `KafkaException`; see `log.explained`."""

    def __init__(self, config: Config) -> None:
        self.config, self.log = config, Log(config.kafka)
        names = {config.topics.dead_letters, *(source.dead_letters for source in config.sources.values())}
        self.topics = [topic for topic in sorted(filter(None, names)) if self.log.partitions(topic)]
        if not self.topics:
            raise SetupError(f"the topic {config.topics.dead_letters} does not exist; check `topics.dead_letters`")
        self.strangers = 0
        """How many records were passed over for being no dead letters."""

    def check(self, filter: Filter) -> None:
        """Raises `SetupError` for a mistake that would otherwise just select nothing."""
        if strangers := [place for place in filter.places if place.topic not in self.topics]:
            raise SetupError(f"{strangers[0]} is not in a dead-letter topic ({', '.join(self.topics)})")
        if own := [topic for topic in filter.topics if topic in self.topics]:
            raise SetupError(f"{own[0]} holds the letters; --topic takes the topic that their requests came from")

    def find(self, filter: Filter) -> Iterator[tuple[Letter, State]]:
        """Those that are there now, oldest first within each partition."""
        for topic in self.topics:
            marks = self.marks(topic)
            yield from ((letter, state_of(letter, marks)) for letter in self.letters(topic, filter))

    def letters(self, topic: str, filter: Filter) -> Iterator[Letter]:
        places = [place for place in filter.places if place.topic == topic]
        for record in self._at(places) if filter.places else self._all(topic):
            letter = Letter.read(record)
            self.strangers += letter is None
            if letter and filter.selects(letter):
                yield letter

    def marks(self, topic: str) -> set[bytes]:
        return {record.key() for record in self._all(marks_topic(topic))}

    def summarise(self, filter: Filter) -> list[Group]:
        groups: dict[tuple[str, str], Group] = {}
        for letter, state in self.find(filter):
            group = groups.setdefault((letter.code, letter.model), Group(letter.code, letter.model or None))
            setattr(group, state, getattr(group, state) + 1)
            if (at := show_time(letter.record.timestamp()[1])) >= group.newest:
                group.newest, group.message = at, letter.message
        return sorted(groups.values(), key=lambda group: (-group.waiting - group.failed_again, group.code))

    def _all(self, topic: str) -> Iterator[Any]:
        keys = self.log.partitions(topic)
        firsts, ends = self.log.offsets(keys, EARLIEST), self.log.offsets(keys, LATEST)
        return self.log.read({key: range(firsts[key], ends[key]) for key in keys})

    def _at(self, places: list[Source]) -> list[Any]:
        with self.log.cursor() as cursor:
            records = {place: cursor.at(place) for place in places}
        if missing := [place for place, record in records.items() if record is None]:
            raise SetupError(f"there is no dead letter at {missing[0]}; `inferstream dead-letters list` shows them")
        return list(records.values())


def state_of(letter: Letter, marks: set[bytes]) -> State:
    return "redriven" if letter.mark in marks else "failed_again" if letter.origin else "waiting"
