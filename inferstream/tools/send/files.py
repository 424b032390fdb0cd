"""Files and folders as a stream of inputs. What cannot be read becomes an entry too, so nothing goes unaccounted."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import chardet
import msgspec

from inferstream.client import InvalidInput
from inferstream.errors import SetupError
from inferstream.schemas.units import MiB
from inferstream.tools.send.entries import Entry, Note, Reading
from inferstream.tools.send.tables import read_table

STANDARD_INPUT = Path("-")

_IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
_TABLES, _JSON_LINES = {".csv", ".tsv"}, {".jsonl", ".ndjson"}
_DATA = {".json", *_JSON_LINES, *_TABLES}
_IN_FOLDERS = {"images": _IMAGES, "either": _IMAGES | {".txt"}, "text": _DATA | {".txt"}, "numbers": _DATA | {".npy"}}
_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".docx", ".pdf", ".npz", ".zip", ".gz"}
_LIKELY = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_HEAD = 16 * MiB
"""How much of a file tells its encoding."""
_LARGEST_JSON = 256 * MiB
_UNDECODED = re.compile("[\udc80-\udcff]")
_ONE_DOCUMENT = re.compile(r"\s*(?:[{[]\s*$|\[\s*{)")
_SPACE = re.compile(r"\s*")


def list_files(paths: Iterable[Path], reading: Reading, note: Note) -> list[Path]:
    """Replaces each folder by the files under it that suit the model, in the order of their names and numbers."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found: list[Path] = []
        for folder, folders, names in os.walk(path, onerror=_refuse):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            found += [Path(folder, name) for name in names if not name.startswith(".")]
        suited = [file for file in found if file.suffix.lower() in _IN_FOLDERS[reading.takes]]
        if skipped := sorted({file.suffix or file.name for file in set(found) - set(suited)}):
            note(f"{path}: skipped {len(found) - len(suited)} of {len(found)} files ({', '.join(skipped[:5])})")
        files += sorted(suited, key=_natural)
    return files


def check_options(paths: list[Path], reading: Reading) -> None:
    """Raises `SetupError` for an option that applies to none of the files."""
    has_table = any(_is_table(path, reading) for path in paths)
    for option, value, kind, applies in [
        ("--column", reading.columns, "a table", has_table),
        ("--id", reading.id_column, "a table", has_table),
        ("--decimal", reading.decimal, "a table of numbers", has_table and reading.takes == "numbers"),
        ("--encoding", reading.encoding, "text", not all(_is_sent_whole(path, reading) for path in paths)),
    ]:
        if paths and value and not applies:
            raise SetupError(f"{option} is for {kind}, and none of the files is read as that")


def read_file(path: Path, reading: Reading, note: Note) -> Iterator[Entry]:
    suffix, name = path.suffix.lower(), os.fsencode(path).decode(errors="replace")

    def remark(message: str) -> None:
        note(f"{name}: {message}")

    try:
        if suffix in _OTHER_FORMATS:
            raise ValueError(f"cannot read a {suffix} file; save it as CSV, JSON Lines, text, .npy or an image")
        if _is_sent_whole(path, reading):
            yield Entry(reading.of_file(path), name, path.stat().st_size)
            return
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            lines = _lines(file, reading, remark)
            lines = chain([first := next(lines, "")], lines)
            if suffix == ".json" or (suffix in _JSON_LINES and _ONE_DOCUMENT.match(first)):
                yield from _read_json(lines, name, path.parent, reading)
            elif _is_table(path, reading):
                yield from read_table(lines, name, path.parent, reading, remark)
            else:
                yield from _read_lines(lines, name, path.parent, reading, suffix in _JSON_LINES)
    except OSError as error:
        yield Entry(InvalidInput(f"cannot read {name}: {error.strerror}"), name)
    except ValueError as error:
        yield Entry(InvalidInput(str(error)), name)


def _refuse(error: OSError) -> None:
    raise SetupError(f"cannot read the folder {error.filename}: {error.strerror}")


def _is_sent_whole(path: Path, reading: Reading) -> bool:
    suffix = path.suffix.lower()
    is_text = suffix in {*_DATA, ".txt"} or not (path.is_file() or path.is_dir())  # Pipes hold text.
    return suffix in {*_IMAGES, ".npy"} or (not is_text and reading.takes != "text")


def _is_table(path: Path, reading: Reading) -> bool:
    """Spreadsheets save tables as .txt too."""
    suffix = path.suffix.lower()
    if suffix in _DATA or _is_sent_whole(path, reading):
        return suffix in _TABLES
    return bool(reading.columns or reading.id_column) or (suffix == ".txt" and reading.takes == "numbers")


def _natural(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path).casefold()))]


def _lines(file: Any, reading: Reading, note: Note) -> Iterator[str]:
    file = io.BufferedReader(file, _HEAD if file.seekable() else MiB)  # A pipe may fill slowly.
    encoding = reading.encoding or chardet.detect(file.peek(), max_bytes=_HEAD, include_encodings=_LIKELY)["encoding"]
    text = io.TextIOWrapper(file, "utf-8" if encoding == "ascii" else encoding, "surrogateescape")
    if encoding == "Windows-1252":
        note("not UTF-8, so read as Windows-1252; --encoding names another")
    for number, line in enumerate(iter(partial(text.readline, reading.limit + 1), ""), 1):
        if len(line) > reading.limit:
            raise ValueError(f"line {number} is longer than the limit of {reading.limit} bytes; the rest was not read")
        if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
            raise ValueError(f"line {number} is not text in {text.encoding}, so the rest was not read; see --encoding")
        yield line.lstrip("\ufeff").rstrip("\x1a")  # Files that were joined keep their marks of start and end.


def _read_lines(lines: Iterable[str], name: str, folder: Path, reading: Reading, is_json: bool) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        try:
            value = _loads(text) if is_json or reading.takes == "numbers" else text
            input = reading.of_text(value, folder) if type(value) is str else value
        except (ValueError, RecursionError) as error:
            input = InvalidInput(f"line {number} is not one JSON value: {_reason(error)}")
        yield Entry(input, f"{name}:{number}", len(line))


def _read_json(lines: Iterator[str], name: str, folder: Path, reading: Reading) -> Iterator[Entry]:
    """One input, a list of objects or texts, or several such values one after another."""
    whole = io.StringIO()
    for line in lines:
        if whole.write(line) and whole.tell() > _LARGEST_JSON:
            raise ValueError(f"it is larger than {_LARGEST_JSON // MiB} MiB; save it as JSON Lines (.jsonl)")
    text, decode, values = whole.getvalue().rstrip(), json.JSONDecoder().raw_decode, []
    position = 0
    try:
        while position < len(text):
            value, position = decode(text, _SPACE.match(text, position).end())  # type: ignore[union-attr]
            values.append(value if type(value) is list and all(type(v) in (dict, str) for v in value) else [value])
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(f"not valid JSON{where}: {_reason(error)}") from None
    inputs = list(chain.from_iterable(values))
    for number, value in enumerate(inputs, 1):
        input = reading.of_text(value, folder) if type(value) is str else value
        yield Entry(input, name if len(inputs) == 1 else f"{name}:{number}", len(text) // len(inputs))


def _loads(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # The slower parser reads Python's NaN, and words its complaints for people.
        return json.loads(text)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} (column {error.colno})"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)
