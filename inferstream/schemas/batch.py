"""Requests and their outcomes on the way through the worker, as columns. One request is a batch of one.

A batch is a value: each stage returns a new one and changes none that it was given. `take` copies, so a request that
must wait does not keep the rest of its batch in memory.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from math import inf
from operator import attrgetter, itemgetter
from typing import Protocol

from msgspec import Raw, Struct
from msgspec.structs import astuple

from inferstream.schemas.columns import Rows, join, pick, where
from inferstream.schemas.messages import ABSENT, Failure

Headers = list[tuple[str, bytes | None]]
Version = str | int | None


class Record(Protocol):
    """A record of the log, as confluent-kafka gives it. For its headers, see `formats.headers`."""

    def topic(self) -> str: ...
    def partition(self) -> int: ...
    def offset(self) -> int: ...
    def timestamp(self) -> tuple[int, int]: ...
    def key(self) -> bytes | None: ...
    def value(self) -> bytes | None: ...


class Sink(Protocol):
    """What takes outcomes from the pipeline. Both methods are called from its threads and must not block."""

    def finished(self, outcomes: "Outcomes") -> None:
        """Takes outcomes, in any order. It must pass each to `Pipeline.release` when done with it."""

    def partial(self, outcome: "Outcome", sequence: int) -> None:
        """Takes a piece of a streamed result."""


class Ticket(Protocol):
    """What a source gives its requests, to know them by when their outcomes come back."""

    @property
    def sink(self) -> Sink: ...


class History(Struct, gc=False):
    """What is known of a request that has been in a failed call; see `pipeline.faults`. Times are monotonic."""

    fault: Enum | None = None
    """How it last failed alone."""
    tries: int = 0
    """How often it has failed alone in that way, with the model at work in between."""
    failing_since: float = inf
    failed_at: float = -inf
    crashes: int = 0
    """How often a working model went down while it was under way."""
    crashed_since: float = inf
    refusals: int = 0
    """How often a full queue turned it away."""


class Content(Struct, eq=False):
    """The files that one request names by hash or URL, as far as they have been fetched."""

    files: dict[str, bytes] = {}
    size: int = 0
    """The bytes that are set aside for them."""


class Row(Struct, gc=False):
    """One request of a batch. Rows are made for the code that needs one, and do not travel."""

    id: str | int = ""
    input: object = ABSENT
    """`Raw` if it is still encoded. A format that had to parse it hands over what it parsed."""
    params: Raw = ABSENT
    meta: Raw = ABSENT
    is_json: bool = True
    """The encoding of what is `Raw`, and of the reply: JSON or MessagePack."""
    name: str | None = None
    """The model, as the request names it."""
    model: str = ""
    """The configured model that serves it, or "" if there is none."""
    version: Version = None
    deadline_ms: float | None = None
    reply_topic: str | None = None
    reply_partition: int = -1
    """-1 leaves the choice to the key."""
    key: bytes | None = None
    headers: Headers | None = None
    """Those of its reply."""
    record: Record | None = None
    """None for a call over HTTP."""
    size: int = 0
    """The bytes of memory that it holds while it waits, without its content."""
    ticket: Ticket | None = None
    history: History | None = None
    content: Content | None = None


_FIELDS = list(map(attrgetter, Row.__struct_fields__))


class Requests(Struct, frozen=True, eq=False, gc=False):
    """A column for each field of `Row`."""

    ids: Sequence[str | int]
    inputs: Sequence[object]
    params: Sequence[Raw]
    metas: Sequence[Raw]
    are_json: Sequence[bool]
    names: Sequence[str | None]
    models: Sequence[str]
    versions: Sequence[Version]
    deadlines_ms: Sequence[float | None]
    reply_topics: Sequence[str | None]
    reply_partitions: Sequence[int]
    keys: Sequence[bytes | None]
    headers: Sequence[Headers | None]
    records: Sequence[Record | None]
    sizes: Sequence[int]
    tickets: Sequence[Ticket | None]
    histories: Sequence[History | None]
    contents: Sequence[Content | None]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Requests":
        return cls(*[tuple(map(get, rows)) for get in _FIELDS])

    @classmethod
    def repeat(cls, row: Row, count: int) -> "Requests":
        return cls(*[(value,) * count for value in astuple(row)])

    @classmethod
    def join(cls, batches: Sequence["Requests"]) -> "Requests":
        if len(batches) <= 1:
            return batches[0] if batches else NO_REQUESTS
        return cls(*map(join, zip(*map(astuple, batches), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> Row:
        return Row(*map(itemgetter(row), astuple(self)))

    def __iter__(self) -> Iterator[Row]:
        return map(Row, *astuple(self))

    def take(self, rows: Rows) -> "Requests":
        if rows == range(len(self)):
            return self
        if not rows:
            return NO_REQUESTS
        is_slice = isinstance(rows, range) or len(rows) == 1
        get = itemgetter(slice(rows[0], rows[-1] + 1)) if is_slice else itemgetter(*rows)
        return Requests(*map(get, astuple(self)))

    def split(self, mask: Sequence[object]) -> tuple["Requests", "Requests"]:
        """Those for which `mask` is true, and the others."""
        if not any(mask):
            return NO_REQUESTS, self
        return self.take(where(mask)), self.take([row for row, is_chosen in enumerate(mask) if not is_chosen])

    def are_late(self, now_ms: float) -> Sequence[bool]:
        """It is empty if none has a deadline."""
        deadlines = self.deadlines_ms
        return [deadline is not None and deadline < now_ms for deadline in deadlines] if any(deadlines) else ()

    def sizes_with_content(self) -> Sequence[int]:
        if not any(self.contents):
            return self.sizes
        return [
            size + (content.size if content else 0) for size, content in zip(self.sizes, self.contents, strict=True)
        ]


NO_REQUESTS = Requests.repeat(Row(), 0)


class Outcome(Struct, gc=False):
    """What became of one request. With neither an output nor a failure, it was a tombstone."""

    request: Row
    output: object = None
    failure: Failure | None = None
    version: str = ""
    """The version of the model that answered."""
    size: int = 0
    """The bytes of memory that the output holds."""


class Outcomes(Struct, frozen=True, eq=False, gc=False):
    """A column for each field of `Outcome`."""

    requests: Requests
    outputs: Sequence[object]
    failures: Sequence[Failure | None]
    versions: Sequence[str]
    sizes: Sequence[int]

    @classmethod
    def of(cls, rows: Sequence[Outcome]) -> "Outcomes":
        """There must be at least one."""
        requests, *columns = zip(*map(astuple, rows), strict=True)
        return cls(Requests.of(requests), *columns)

    @classmethod
    def unserved(cls, requests: Requests, failures: Sequence[Failure | None]) -> "Outcomes":
        """For requests that no model has answered."""
        count = len(requests)
        return cls(requests, (None,) * count, failures, ("",) * count, (0,) * count)

    @classmethod
    def failed(cls, requests: Requests, failure: Failure) -> "Outcomes":
        return cls.unserved(requests, (failure,) * len(requests))

    @classmethod
    def join(cls, batches: Sequence["Outcomes"]) -> "Outcomes":
        """There must be at least one."""
        if len(batches) == 1:
            return batches[0]
        requests, *columns = zip(*map(astuple, batches), strict=True)
        return cls(Requests.join(requests), *map(join, columns))

    def __len__(self) -> int:
        return len(self.failures)

    def __getitem__(self, row: int) -> Outcome:
        return Outcome(*map(itemgetter(row), astuple(self)))

    def __iter__(self) -> Iterator[Outcome]:
        return map(Outcome, *astuple(self))

    def take(self, rows: Rows) -> "Outcomes":
        if rows == range(len(self)):
            return self
        requests, *columns = astuple(self)
        return Outcomes(requests.take(rows), *[pick(column, rows) for column in columns])
