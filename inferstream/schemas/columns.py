"""Functions on columns: sequences with one item for each request of a batch.

A short pass over a column takes a fraction of the time of a loop that does every step for one request after another.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, count, groupby
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")

Rows = Sequence[int]
"""Indexes into columns. A range is the cheapest, since it becomes a slice."""


def attempt(function: Callable[..., T], *columns: Iterable[Any], mend: Callable[[int, Exception], T]) -> list[T]:
    """`map` as a list. Where `function` raises, `mend` gets the row and the exception, and gives the item."""
    items: list[T] = []
    remaining = map(function, *columns)
    while True:
        try:
            items.extend(remaining)
            return items
        except Exception as error:
            items.append(mend(len(items), error))


def where(column: Iterable[object]) -> list[int]:
    """The rows whose items are true."""
    return list(compress(count(), column))


def translate(column: Sequence[K], function: Callable[[K], T]) -> list[T]:
    """`map` as a list, for a column of few distinct items. It calls `function` once for each."""
    if _is_uniform(column):
        return [function(column[0])] * len(column)
    translations = {item: function(item) for item in set(column)}
    return list(map(translations.__getitem__, column))


def pick(column: Sequence[T], rows: Rows) -> Sequence[T]:
    """The items at `rows`."""
    if isinstance(rows, range):
        return column if len(rows) == len(column) else column[rows.start : rows.stop]
    items = column if isinstance(column, list | tuple | range) else list(column)
    return [items[row] for row in rows]


def merge(length: int, parts: Sequence[tuple[Rows, Sequence[T]]], default: T) -> Sequence[T]:
    """The opposite of `pick`: a column in which each part's items are at its rows."""
    if len(parts) == 1 and parts[0][0] == range(length):
        return parts[0][1]
    column = [default] * length
    for rows, items in parts:
        for row, item in zip(rows, items, strict=True):
            column[row] = item
    return column


def join(columns: Iterable[Iterable[T]]) -> list[T]:
    return list(chain.from_iterable(columns))


def groups(column: Sequence[K]) -> dict[K, Rows]:
    """The rows of each distinct item."""
    if _is_uniform(column):
        return {column[0]: range(len(column))}
    rows: dict[K, list[int]] = defaultdict(list)
    for row, item in enumerate(column):
        rows[item].append(row)
    return dict(rows)


def runs(column: Sequence[K]) -> Iterator[tuple[K, range]]:
    """Each stretch of equal items, with its rows."""
    if _is_uniform(column):
        yield column[0], range(len(column))
        return
    rows = range(0)
    for item, stretch in groupby(column):
        rows = range(rows.stop, rows.stop + len(list(stretch)))
        yield item, rows


def _is_uniform(column: Sequence[object]) -> bool:
    return bool(column) and column[0] == column[-1] and column.count(column[0]) == len(column)
