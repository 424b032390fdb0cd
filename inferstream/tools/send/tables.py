"""CSV as spreadsheets save it: with any separator, a title above the header, and empty rows and columns."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from inferstream.client import InvalidInput
from inferstream.client.inputs import ONLY_INPUT
from inferstream.schemas.names import quote, unknown
from inferstream.schemas.units import MiB
from inferstream.tools.send.entries import Entry, Note, Reading
from inferstream.tools.send.numbers import decimal_mark, read_number, readings
from inferstream.tools.send.quoting import split_rows

Row = tuple[int, list[str]]
"""The line that it starts on, and its cells."""

_SEPARATORS = "\t;,|"  # A tie goes to the earlier: commas between semicolons are decimal marks.
_NO_SEPARATOR = "\0"
_TEXT_COLUMNS = ["text", "prompt", "sentence"]
_IMAGE_COLUMNS = ["image", "image_url", "path", "file", "filename", "url"]
_USUAL_COLUMNS = {"text": _TEXT_COLUMNS, "either": _TEXT_COLUMNS, "images": _IMAGE_COLUMNS, "numbers": []}
_TOTALS = {"total", "totals", "subtotal", "grand total", "sum"}
_AS_JSON = {".": str.maketrans(";,", ",?"), ",": str.maketrans(";,.", ",.?")}
_READ_NUMBERS = msgspec.json.Decoder(list[int | float]).decode


def read_table(lines: Iterator[str], name: str, folder: Path, reading: Reading, note: Note) -> Iterator[Entry]:
    """Raises ValueError if the table's layout is in doubt."""
    csv.field_size_limit(int(reading.limit))
    head = _head(lines)
    if head and (hint := re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0], re.IGNORECASE)):
        separator, head[0] = hint[1], ""
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _regularity(head, candidate))
    sample = _sample(head, separator)
    if not sample:
        return
    layout = _Layout(sample, reading)
    lone_cells = sum(len(cells) == 1 for line, cells in sample if line >= layout.first_line)
    if reading.takes != "numbers" and layout.width == 1 and lone_cells and separator not in head[layout.first_line - 2]:
        separator = _NO_SEPARATOR  # A spreadsheet quotes only its own separator, and one column does not show which.
    if reading.takes == "numbers" and not reading.columns:
        note(layout.describe())
    read = layout.reader(folder, reading.decimal or decimal_mark(layout.numeric_cells(sample), separator))
    for line, cells in _rows(chain(head, lines), separator, note):
        if line < layout.first_line or cells == layout.header:  # Joined exports repeat their header.
            continue
        if reading.takes == "numbers" and cells[0].casefold().rstrip(":") in _TOTALS:
            note(f"skipped line {line}, the {cells[0]!r}")
            continue
        id = f"{name}:{line}"
        try:
            if len(cells) > layout.width:
                raise ValueError(f"it has {len(cells)} cells, not {layout.width}; quote those that hold {separator!r}")
            cells += [""] * (layout.width - len(cells))
            if layout.id_index is not None:
                id = cells[layout.id_index] or id
            input = read(cells)
        except ValueError as error:
            input = InvalidInput(f"line {line}: {error}")
        yield Entry(input, id, len(separator.join(cells)) + 1)


class _Layout:
    """Where the rows begin, and which columns make up each input."""

    def __init__(self, sample: list[Row], reading: Reading) -> None:
        self._reading = reading
        wanted = _wanted(reading)
        names = [*chain.from_iterable(wanted.values()), *filter(None, [reading.id_column])]
        line, cells = _header(sample, names[:1] or _USUAL_COLUMNS[reading.takes])
        is_data = reading.takes == "numbers" and not names and _is_data(cells, sample[-1][1])
        if is_data:  # A first row that lacks its last cells is no title.
            line = min(line, next((at for at, row in sample if all(map(readings, row))), line))
        self.header = [] if is_data else cells
        self.first_line, self.width = line if is_data else line + 1, len(cells)
        self._keys = [_key(cell) for cell in self.header]
        self.id_index = self._index(reading.id_column or "id") if reading.id_column or "id" in self._keys else None
        self._inputs = {name: list(map(self._index, columns)) for name, columns in wanted.items()}
        self._inputs = self._inputs or {ONLY_INPUT: self._usual(sample)}
        if reading.takes != "numbers" and any(len(indexes) > 1 for indexes in self._inputs.values()):
            raise ValueError("this model takes one column for each field, as in --column text=a --column text_pair=b")

    def describe(self) -> str:
        """A model's features have no names, so only the user can tell whether this order is right."""
        names = list(map(self._name, self._inputs[ONLY_INPUT]))
        listed = ", ".join(names if len(names) <= 12 else [*names[:10], "...", names[-1]])
        return f"sending the columns {listed} from line {self.first_line}, in that order"

    def numeric_cells(self, sample: list[Row]) -> Iterator[str]:
        indexes = list(chain.from_iterable(self._inputs.values()))
        rows = (cells for line, cells in sample if line >= self.first_line and self._reading.takes == "numbers")
        return islice((cells[index] for cells in rows for index in indexes if index < len(cells)), 5000)

    def reader(self, folder: Path, mark: str | None) -> Callable[[list[str]], Any]:
        advice = "" if self._reading.columns else " (--column chooses the columns)"

        def numbers(cells: list[str], indexes: list[int]) -> list[float]:
            if mark is not None:
                try:  # Most rows are JSON but for their punctuation.
                    row = _READ_NUMBERS(f"[{';'.join([cells[i] for i in indexes]).translate(_AS_JSON[mark or '.'])}]")
                except msgspec.DecodeError:
                    row = []
                if len(row) == len(indexes):
                    return row
            return [number(cells, index) for index in indexes]

        def number(cells: list[str], index: int) -> float:
            try:
                return read_number(cells[index], mark)
            except ValueError as error:
                raise ValueError(f"column {self._name(index)}: {error}{advice}") from None

        def text(cells: list[str], index: int) -> str:
            if not cells[index]:
                raise ValueError(f"column {self._name(index)}: the cell is empty")
            return cells[index]

        if self._reading.takes == "numbers":
            return lambda cells: {name: numbers(cells, indexes) for name, indexes in self._inputs.items()}
        if ONLY_INPUT in self._inputs:
            return lambda cells: self._reading.of_text(text(cells, self._inputs[ONLY_INPUT][0]), folder)
        return lambda cells: {name: text(cells, index) for name, (index,) in self._inputs.items()}

    def _usual(self, sample: list[Row]) -> list[int]:
        if not self.header:
            return [index for index in range(self.width) if any(cells[index:][:1] > [""] for _, cells in sample)]
        named = [index for index, key in enumerate(self._keys) if key and index != self.id_index]
        if self._reading.takes == "numbers":
            return named
        if usual := [key for key in _USUAL_COLUMNS[self._reading.takes] if key in self._keys]:
            return [self._index(usual[0])]
        cells = ", ".join(map(quote, [*filter(None, self.header)][:8]))
        raise ValueError(
            f"no column is headed {_USUAL_COLUMNS[self._reading.takes][0]!r}; choose one of {cells} with --column or, "
            "if there is no header, save it as .txt"
        )

    def _index(self, column: str) -> int:
        if self._keys.count(_key(column)) > 1:
            raise ValueError(f"several columns are headed {quote(column)}")
        if _key(column) not in self._keys:
            raise ValueError(unknown("column", column, filter(None, self.header)))
        return self._keys.index(_key(column))

    def _name(self, index: int) -> str:
        return quote(self.header[index]) if self.header else str(index + 1)


def _wanted(reading: Reading) -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for option in reading.columns:
        name, _, columns = option.rpartition("=")
        wanted.setdefault(name, []).extend(columns.split(",") if reading.takes == "numbers" else [columns])
    return wanted


def _header(sample: list[Row], names: list[str]) -> Row:
    """The first row that is as wide as most, or one that has one of `names`, which settles it."""
    width = Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    wide = [(line, cells) for line, cells in sample if len(cells) >= width]
    keys = set(map(_key, names))
    return next((row for row in chain(wide[:1], sample[:30]) if keys & set(map(_key, row[1]))), wide[0])


def _is_data(cells: list[str], later: list[str]) -> bool:
    """pandas heads unnamed columns 0, 1, 2, which stand out beside a name or above fractions."""
    numbers = [cell for cell in cells if readings(cell)]
    is_numbering = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    has_fractions = (any if len(numbers) > 3 else all)("." in cell for cell in later)
    return bool(numbers) and not (is_numbering and (len(numbers) < len(cells) or has_fractions))


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == 1000 or (size > MiB and len(head) > 30):
            break
    return head


def _regularity(head: list[str], separator: str) -> tuple[int, bool]:
    """How many rows have the commonest number of cells, if that is several. With none, the usual comma wins."""
    widths = Counter(len(cells) for _, cells in _sample(head, separator) if len(cells) > 1)
    return max(widths.values(), default=0), separator == "," and not widths


def _sample(head: list[str], separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(ValueError):  # The head may end within a cell.
        rows.extend(_rows(head, separator))
    return rows


def _rows(lines: Iterable[str], separator: str, note: Note = lambda message: None) -> Iterator[Row]:
    """The rows that hold anything, without their empty last cells."""
    for line, row in split_rows(lines, separator, note):
        cells = list(map(str.strip, row))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells
