"""Replies as the lines of a JSON Lines file."""

import fcntl
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import replace

from inferstream.codecs.compare import array_of
from inferstream.errors import SetupError
from inferstream.formats.records import source_of
from inferstream.schemas.batch import Outcome, Outcomes
from inferstream.schemas.encoding import DECODE, ENCODE, encoding_output
from inferstream.schemas.footprint import check_output_size, largest_unchecked
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Failure, Rejected, Source
from inferstream.schemas.outputs import Embedding
from inferstream.schemas.plain import for_json
from inferstream.schemas.tensor import Tensor, json_bytes
from inferstream.streams.destination import Destination
from inferstream.streams.ordering import format_of, record_of

_NATIVE: dict[str, Any] = {"FP32": "f", "FP64": "d", "INT32": "i", "INT64": "q"}


def failure_of(outcome: Outcome) -> Failure | None:
    """As its error event would give it: a format may withhold the details."""
    return outcome.failure and format_of(outcome.request).censor(outcome.failure)


def is_tombstone(outcome: Outcome) -> bool:
    return outcome.request.input is None and not outcome.failure


class _Line(Struct, gc=False):
    id: str | int | None
    status: str
    model: str | None
    key: Any
    source: Source
    version: Any = UNSET
    output: Any = UNSET
    error: Any = UNSET
    meta: Any = UNSET


class JsonLines(Destination):
    """Appends a line for each reply to a file, or to standard output for the path `-`."""

    def __init__(self, path: Path, limits: Limits, *, is_new: bool) -> None:
        self._path, self._limits, self._is_file = path, limits, False
        with writing(self._path):
            self._file = sys.stdout.buffer if str(path) == "-" else path.open("ab")
            if str(path) != "-" and path.is_file():
                self._is_file = True
                self._claim(is_new)

    def answer(self, outcomes: Outcomes) -> Sequence[Failure | None]:
        failures = []
        with writing(self._path):
            for outcome in outcomes:
                line, failure = _line(outcome, self._limits)
                self._file.write(line + b"\n")
                failures.append(failure)
        return failures

    def flush(self, *_: Any) -> None:
        with writing(self._path):
            self._file.flush()
            if self._is_file:
                os.fsync(self._file)

    def _claim(self, is_new: bool) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another replay is writing {self._path}; give each process a file of its own") from None
        if not self._path.stat().st_size:
            return
        if is_new:
            raise SetupError(f"{self._path} exists; remove it, choose another, or resume its replay with --name")
        with self._path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            whole = content.rfind(b"\n") + 1
            is_ours = all(b'{"id":'.startswith(content[start : start + 6]) for start in (0, whole))
        if not is_ours:
            raise SetupError(f"{self._path} is not the output of a replay; choose another file")
        self._file.truncate(whole)  # A process that was killed may have left half a line.


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error


def _line(outcome: Outcome, limits: Limits) -> tuple[bytes, Failure | None]:
    request, output, failure = outcome.request, outcome.output, failure_of(outcome)
    key, source = request.key and json_bytes(request.key), source_of(record_of(request))
    line = _Line(request.id, "ok", request.model or request.name, key, source)
    if request.meta:
        line.meta = _on_one_line(request.meta) if request.is_json else for_json(DECODE[False](request.meta))
    try:
        if failure:
            line.status, line.error = "error", failure
        elif is_tombstone(outcome):
            line.status = "tombstone"
        else:
            if outcome.size > largest_unchecked(limits):
                check_output_size(output, True, limits)
            line.version, line.output = outcome.version, output if request.is_json else with_lists(output)
        with encoding_output():
            return ENCODE[True](line), failure
    except Rejected as rejection:
        return _line(replace(outcome, failure=rejection.failure), limits)


def _on_one_line(meta: Raw) -> Raw:
    return Raw(msgspec.json.format(meta, indent=-1))


def with_lists(output: Any) -> Any:
    """An output that was made for MessagePack, with its tensors as a JSON reply has them."""
    if type(output) is Tensor:
        if output.datatype in _NATIVE and type(output.data) is bytes:  # A NumPy call for each is slow.
            return Tensor(
                output.datatype, output.shape, memoryview(output.data).cast(_NATIVE[output.datatype]).tolist()
            )
        return array_of(output)
    if type(output) is dict:
        if type(output.get("datatype")) is str and output.keys() == {"datatype", "shape", "data"}:
            return array_of(Tensor(**output))
        return {name: with_lists(value) for name, value in output.items()}
    if type(output) is Embedding:
        return replace(output, embedding=with_lists(output.embedding))
    return with_lists(DECODE[False](output)) if type(output) is Raw else output
