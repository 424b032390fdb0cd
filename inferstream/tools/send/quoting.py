"""The lines of a table as rows of cells.

Spreadsheets quote a cell that holds a separator, a quote or a line break. Many files with tabs quote nothing, so there
a quote may be part of a text.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

from inferstream.tools.send.entries import Note

_TAB_AFTER_TEXT = re.compile(r"\S *\t")
_QUOTED_CELL = re.compile(r'(^|\t)"[^"\t]*"\t')


def split_rows(lines: Iterable[str], separator: str, note: Note) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it starts on. Raises ValueError for a quote that leaves the rest in doubt."""
    rest, start, has_noted = iter(lines), 1, False
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(rest, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for row in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                if len(taken) > 1:
                    are_alike = taken[0].count(separator) == taken[-1].count(separator)
                    holds_cells = separator == "\t" and any("\n" in c and _TAB_AFTER_TEXT.search(c) for c in row)
                    is_stray = are_alike and holds_cells and not _QUOTED_CELL.search(taken[0])
                    if (are_alike or holds_cells) and not has_noted:
                        has_noted, choice = True, "a row each" if is_stray else "one row"
                        note(f"lines {start} to {start + len(taken) - 1} lie between quotes, and are read as {choice}")
                    if is_stray:
                        raise csv.Error
                yield start, row
                start += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            if separator != "\t":
                raise ValueError(
                    f"line {start} has a stray or unclosed quote ({error}); the rest was not read"
                ) from None
        yield start, taken[0].split("\t")
        start += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()
