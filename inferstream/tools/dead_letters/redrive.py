"""Sends dead letters back to their topics.

- A request and its letter's mark are written in one transaction, so a crash loses and repeats nothing.
- One re-drive runs at a time. Should one outlive its lock, the next fences it, and reads the marks only after that.
- A request that has been re-driven and failed again is left alone unless it is asked for, so nothing can loop.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from confluent_kafka.admin import NewTopic

from inferstream.errors import SetupError
from inferstream.formats.dead_letter import FORMAT_HEADER, marks_topic
from inferstream.formats.headers import ORIGIN_HEADER, passed_on, read_headers
from inferstream.formats.records import measure, source_of
from inferstream.schemas.batch import Headers
from inferstream.schemas.units import KiB, MiB
from inferstream.streams.delivery import FENCED, ExactlyOnce, Rewind
from inferstream.streams.log_reader import Cursor
from inferstream.streams.routes import routes_of
from inferstream.streams.topics import Topics, record_size
from inferstream.tools.dead_letters.letter import Letter
from inferstream.tools.dead_letters.search import Search

T = TypeVar("T")

_DONE_BEFORE = "were re-driven before"
_FAILED_AGAIN = "failed again after a re-drive; add --again to send them once more"

_CHUNK_BYTES = 4 * MiB


class _Parcel(NamedTuple):
    letter: Letter
    request: Any
    headers: Headers

    @property
    def size(self) -> int:
        return record_size(self.request.value(), self.request.key(), self.headers)


class Redrive:
    def __init__(self, search: Search, *, again: bool) -> None:
        self._search, self._again = search, again
        self._log, self._routes = search.log, routes_of(search.config)
        self._topics = Topics(self._log.admin)
        self.sent = 0
        self.left: Counter[str] = Counter()
        """How many letters were not sent, by reason."""

    @property
    def has_failed(self) -> bool:
        """Whether a letter that should have been sent could not be."""
        return bool(self.left.keys() - {_DONE_BEFORE, _FAILED_AGAIN})

    def rehearse(self) -> None:
        self.sent = sum(1 for topic in self._search.topics for _ in self._parcels(topic))

    def run(self) -> None:
        kafka = self._log.kafka
        batch_bytes = min([512 * KiB, *filter(None, (self._topics[topic].limit // 2 for topic in self._routes))])
        with self._log.lock(f"{kafka.group}.redrive", self._search.topics[0]):
            for topic in self._search.topics:
                self._create_marks(marks_topic(topic))
                # From here on any other producer with this id is fenced.
                with closing(ExactlyOnce(kafka, 1024 * MiB, marks_topic(topic))) as transactions:
                    transactions.limit_batches(batch_bytes)
                    for parcels in _chunks(self._parcels(topic), lambda parcel: parcel.size + KiB):
                        self._send(parcels, marks_topic(topic), transactions)

    def _send(self, parcels: list[_Parcel], marks: str, transactions: Any) -> None:
        try:
            produce = transactions.begin().produce
            for letter, request, headers in parcels:
                topic, number = letter.source.topic, letter.source.partition
                partition = number if number < self._topics[topic].partitions else -1
                produce(topic, request.value(), request.key(), partition, headers=headers)
                produce(marks, str(source_of(letter.record)), letter.mark)
            transactions.commit([], None, wait=True)
        except (Rewind, *FENCED) as error:
            raise SetupError(
                f"the re-drive stopped after {self.sent} letters: {error}; run it again to send the rest"
            ) from error
        self.sent += len(parcels)

    def _parcels(self, topic: str) -> Iterator[_Parcel]:
        marks = self._search.marks(topic)
        letters = self._search.letters(topic)
        with self._log.cursor() as cursor:
            for chunk in _chunks(letters, _size_of):
                # In the order of their logs, where the records that letters only point at are then found in one pass.
                for letter in sorted(chunk, key=lambda it: (it.source.topic, it.source.partition, it.source.offset)):
                    parcel = self._pack(letter, marks, cursor)
                    if isinstance(parcel, str):
                        self.left[parcel] += 1
                    else:
                        marks.add(letter.mark)
                        yield parcel

    def _pack(self, letter: Letter, marks: set[bytes], cursor: Cursor) -> _Parcel | str:
        """The letter's request, or why it stays."""
        topic, state = letter.source.topic, letter.state(marks)
        if state == "redriven":
            return _DONE_BEFORE
        if state == "failed_again" and not self._again:
            return _FAILED_AGAIN
        if topic not in self._routes:
            return f"are from {topic}, which this configuration does not read"
        facts = self._topics[topic]
        if facts.refusal:
            return f"are from {topic}, which {facts.refusal}"
        if facts.needs_key and letter.format.startswith("source:"):
            return f"would overwrite newer events in the compacted topic {topic}; use `inferstream replay`"
        if (request := letter.request(cursor)) is None:
            return f"only point at records that {topic} no longer has"
        headers = passed_on(read_headers(request))
        ours = {ORIGIN_HEADER: letter.origin or str(letter.source), FORMAT_HEADER: letter.format}
        parcel = _Parcel(letter, request, headers + [(name, text.encode()) for name, text in ours.items() if text])
        return parcel if parcel.size <= facts.limit else f"are too large for {topic}; raise its max.message.bytes"

    def _create_marks(self, topic: str) -> None:
        if self._log.partitions(topic):
            return
        try:
            self._topics.create([NewTopic(topic, 1, config={"cleanup.policy": "compact"})])
        except SetupError as error:
            raise SetupError(f"{error}; it records re-drives, so create it as a compacted topic") from error


def _size_of(letter: Letter) -> int:
    (size,), _ = measure([letter.record.value()], [letter.record.key()], [read_headers(letter.record)])
    return size


def _chunks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        if (size := size + size_of(item)) >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
