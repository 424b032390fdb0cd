"""Finds the dead letters that a filter selects, and knows which have been sent back.

Beside each dead-letter topic is a compacted one with a mark for each letter that was re-driven. A group's offset could
not say that of letters picked by a filter, and would expire.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from msgspec import Struct

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.formats.dead_letter import marks_topic
from inferstream.schemas.messages import Source
from inferstream.schemas.names import unknown
from inferstream.schemas.times import parse_span, show_time
from inferstream.streams.log_reader import Log
from inferstream.tools.dead_letters.letter import Letter, State, parse_place


class Filter(Struct, frozen=True, kw_only=True):
    """Named and written as on the command line. An empty field selects all."""

    places: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    topics: tuple[str, ...] = ()
    since: str | None = None
    until: str | None = None
    retryable: bool = False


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


class Search:
    """Its methods raise `KafkaException`; see `streams.log_reader.explained`."""

    def __init__(self, config: Config, filter: Filter) -> None:
        """Raises `SetupError` for a mistake that would otherwise just select nothing."""
        self._filter = filter
        self._places = [_place(text, config.topics.dead_letters) for text in filter.places]
        self._since, self._until = parse_span(filter.since, filter.until)
        self.config, self.log = config, Log(config.kafka)
        names = {config.topics.dead_letters, *(source.dead_letters for source in config.sources.values())}
        self.topics = [topic for topic in sorted(name for name in names if name) if self.log.partitions(topic)]
        if not self.topics:
            raise SetupError(f"the topic {config.topics.dead_letters} does not exist; check `topics.dead_letters`")
        if elsewhere := [place for place in self._places if place.topic not in self.topics]:
            raise SetupError(f"{elsewhere[0]} is not in a dead-letter topic ({', '.join(self.topics)})")
        if own := [topic for topic in filter.topics if topic in self.topics]:
            raise SetupError(f"{own[0]} holds the letters; --topic takes the topic that their requests came from")
        self._check_names()
        self.strangers = 0
        """How many records were passed over for being no dead letters."""

    def __iter__(self) -> Iterator[tuple[Letter, State]]:
        """Those that are there now, oldest first within each partition."""
        for topic in self.topics:
            marks = self.marks(topic)
            yield from ((letter, letter.state(marks)) for letter in self.letters(topic))

    def only(self) -> tuple[Letter, State, Any]:
        """The letter at the filter's one place, with its state and its `request`."""
        for letter, state in self:
            with self.log.cursor() as cursor:
                return letter, state, letter.request(cursor)
        raise SetupError(f"the record at {self._places[0]} is not a dead letter")

    def summarise(self) -> list[Group]:
        groups: dict[tuple[str, str], Group] = {}
        for letter, state in self:
            group = groups.setdefault((letter.code, letter.model), Group(letter.code, letter.model or None))
            setattr(group, state, getattr(group, state) + 1)
            if (at := show_time(letter.time)) >= group.newest:
                group.newest, group.message = at, letter.message
        return sorted(groups.values(), key=lambda group: (-group.waiting - group.failed_again, group.code))

    def letters(self, topic: str) -> Iterator[Letter]:
        for record in self._named(topic) if self._places else self.log.read(topic):
            letter = Letter.read(record)
            self.strangers += letter is None
            if letter and self._selects(letter):
                yield letter

    def marks(self, topic: str) -> set[bytes]:
        return {record.key() for record in self.log.read(marks_topic(topic))}

    def _check_names(self) -> None:
        """A model or topic that the configuration no longer has must be that of some letter."""
        models, topics = set(self.config.models), self.config.reserved_topics - set(self.topics)
        letters = (Letter.read(record) for topic in self.topics for record in self.log.read(topic))
        with closing(letters):
            while not (models.issuperset(self._filter.models) and topics.issuperset(self._filter.topics)):
                if not (letter := next(filter(None, letters), None)):
                    break
                models.add(letter.model)
                topics.add(letter.source.topic)
        for kind, names, known in ("model", self._filter.models, models), ("topic", self._filter.topics, topics):
            if strangers := [name for name in names if name not in known]:
                raise SetupError(f"--{kind}: {unknown(kind, strangers[0], sorted(known - {''}))}")

    def _named(self, topic: str) -> list[Any]:
        with self.log.cursor() as cursor:
            records = {place: cursor.at(place) for place in self._places if place.topic == topic}
        if missing := [place for place, record in records.items() if record is None]:
            raise SetupError(f"there is no dead letter at {missing[0]}; `inferstream dead-letters list` shows them")
        return list(records.values())

    def _selects(self, letter: Letter) -> bool:
        filter = self._filter
        choices = (letter.code, filter.codes), (letter.model, filter.models), (letter.source.topic, filter.topics)
        return (
            all(value in allowed for value, allowed in choices if allowed)
            and (self._since is None or letter.time >= self._since)
            and (self._until is None or letter.time < self._until)
            and (letter.retryable or not filter.retryable)
        )


def _place(text: str, usual_topic: str) -> Source:
    if place := parse_place(text) or parse_place(f"{usual_topic}:{text}"):
        return place
    raise SetupError(f"{text!r} is not a letter's place; write TOPIC:PARTITION:OFFSET as `list` prints it")
