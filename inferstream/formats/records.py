"""What every format starts from: records as columns, with the headers that their replies may have."""

from collections.abc import Iterable, Mapping, Sequence, Sized

from msgspec import Struct
from msgspec.structs import replace

from inferstream.formats.headers import (
    OWN_HEADERS,
    UNREADABLE_HEADER,
    headers_of_each,
    is_credential,
    origin_of,
)
from inferstream.schemas.batch import Headers, Record, Requests, Row
from inferstream.schemas.columns import join
from inferstream.schemas.messages import Failure, Source

REQUEST_OVERHEAD = 800
"""The bytes that a request's objects and its places in columns take, beside those of its record."""
_HEADER_OVERHEAD = 300
_ROUGHLY_COUNTED = 4 * REQUEST_OVERHEAD
_UNREADABLE = Failure("malformed_request", "a header's name is not UTF-8")


class Records(Struct, frozen=True, gc=False):
    """One read of one partition."""

    records: Sequence[Record | None]
    values: Sequence[bytes | None]
    keys: Sequence[bytes | None]
    headers: Sequence[Headers | None]
    """Without ours and without credentials."""
    sizes: Sequence[int]
    header_names: frozenset[str] = frozenset()
    marked: Mapping[int, Headers] = {}
    """All the headers of the rows that have one of ours."""
    ids: Sequence[str | int] = ()
    """The default ids of calls over HTTP, which have no record."""

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Records":
        values, keys = [record.value() for record in records], [record.key() for record in records]
        headers, marked = headers_of_each(records), {}
        sizes, names = measure(values, keys, headers)
        if ours := {name for name in names if name.startswith(OWN_HEADERS)}:
            marked = {row: own for row, own in enumerate(headers) if own and not ours.isdisjoint(dict(own))}
        if private := ours.union(filter(is_credential, names)):
            headers = without(headers, private)
        return cls(records, values, keys, headers, sizes, frozenset(names), marked)

    def __len__(self) -> int:
        return len(self.values)

    def requests(self, template: Row) -> Requests:
        """A copy of `template` for each record, with what does not depend on the format."""
        blank = Requests.repeat(template, len(self))
        return replace(blank, keys=self.keys, headers=self.headers, records=self.records, sizes=self.sizes)

    def failures(self) -> dict[int, Failure]:
        """For the rows that no format can read."""
        return {row: _UNREADABLE for row, headers in self.marked.items() if UNREADABLE_HEADER in headers}

    def origin(self, row: int) -> str | None:
        """Where a dead letter that was sent back first was."""
        return origin_of(self.marked[row]) if row in self.marked else None

    def default_id(self, row: int) -> str:
        """The id of a request that has none: where it is in the log, or first was."""
        record = self.records[row]
        if record is None:
            return str(self.ids[row])
        return self.origin(row) or f"{record.topic()}:{record.partition()}:{record.offset()}"


def source_of(record: Record) -> Source:
    return Source(record.topic(), record.partition(), record.offset())


def without(headers: Sequence[Headers | None], names: set[str]) -> list[Headers | None]:
    return [own and [header for header in own if header[0] not in names] for own in headers]


def measure(
    values: Sequence[bytes | None], keys: Sequence[bytes | None], headers: Sequence[Headers | None]
) -> tuple[list[int], set[str]]:
    """The memory that each record's request takes at most, and the names of all their headers."""
    flat = join(filter(None, headers))
    names = {name for name, _ in flat}
    longest_header = _longest(names) + _longest([content for _, content in flat]) + _HEADER_OVERHEAD
    largest = _longest(values) + _longest(keys) + _longest(headers) * longest_header + REQUEST_OVERHEAD
    if largest <= _ROUGHLY_COUNTED:  # To count small ones as all alike takes a third of the time.
        return [largest] * len(values), names
    sizes = [len(value or b"") + len(key or b"") + REQUEST_OVERHEAD for value, key in zip(values, keys, strict=True)]
    for row, own in enumerate(headers):
        sizes[row] += sum(len(name) + len(content or b"") + _HEADER_OVERHEAD for name, content in own or ())
    return sizes, names


def _longest(column: Iterable[Sized | None]) -> int:
    return max(map(len, filter(None, column)), default=0)
