"""How much memory one request will take, worked out before it is spent.

A number in a list takes a byte or two on the wire and some 64 as a Python object, so a record's size alone says little.
"""

import re
from typing import Any

import msgspec
import numpy as np

from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.tensor import DTYPES, Binary, PackedInput, Tensor
from inferstream.schemas.units import MiB

VALUE_BYTES = 64
"""What a value in a list takes: its object, and its places in the lists and arrays that it passes through."""
LISTED_BYTES = 32
"""What a number takes while it waits in a list."""
COPIES = 3
"""How often a tensor exists at once on its way to or from Triton: as received, as parsed, and stacked or shared out."""

_STEP = 1024
# Any MessagePack value of a known length, or the head of an array or map, whose contents follow as further values.
_FOLLOWING_BYTES = {
    rb"[\xcb\xcf\xd3]": 8,
    rb"[\x00-\x9f\xc0-\xc3\xe0-\xff]": 0,
    rb"[\xca\xce\xd2\xdd\xdf]": 4,
    rb"[\xcd\xd1\xd4\xdc\xde]": 2,
    rb"[\xcc\xd0]": 1,
    **{rb"\x%02x" % (0xA0 + length): length for length in range(32)},
    **{rb"\x%02x" % (0xD4 + power): 1 + 2**power for power in range(1, 5)},
}
_VALUE = b"|".join(b"%b.{%d}" % pair for pair in _FOLLOWING_BYTES.items())
_MANY_VALUES = re.compile(b"(?:%b){%d}+" % (_VALUE, _STEP), re.DOTALL)
_ONE_VALUE = re.compile(_VALUE, re.DOTALL)
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
"""The other values: bytes, extensions and long texts, with the size of the length that they begin with."""


def largest_request(limits: Limits) -> int:
    """The most memory that one step of one request may take."""
    return limits.memory // 2


def check_size(what: str, size: int, limits: Limits) -> None:
    """Raises `Rejected` if `what` would take `size` bytes, and that is more than one request may."""
    if size > largest_request(limits):
        raise too_large(f"{what} would take {size // MiB} MiB of memory, with copies", limits, needed=2 * size)


def too_large(reason: str, limits: Limits, needed: int | None = None) -> Rejected:
    remedy = f"it would need {needed // MiB + 1}MiB or more" if needed else "raise that, or send less at once"
    return Rejected("too_large", f"{reason}: too much for a `limits.memory` of {limits.memory}; {remedy}")


def largest_unchecked(limits: Limits) -> int:
    """The size of a record that is harmless, whatever it holds."""
    return limits.memory // 32 // VALUE_BYTES


def check_parse_size(encoded: Any, is_json: bool, limits: Limits) -> int:
    """Raises `Rejected` if JSON or MessagePack has too many values to parse. Returns about how much they will take."""
    if len(encoded) <= largest_unchecked(limits):
        return 0
    data = memoryview(encoded)
    values = _count_json(data) if is_json else _count_msgpack(data, largest_request(limits) // VALUE_BYTES)
    if values * VALUE_BYTES > largest_request(limits):
        raise too_large(
            f"the request has over {largest_request(limits) // VALUE_BYTES} values in lists and maps", limits
        )
    return values * VALUE_BYTES


def check_output_size(output: Any, is_json: bool, limits: Limits) -> None:
    """Raises `Rejected` if the arrays in a request's `output` would take too much while they are being encoded."""
    check_size(f"writing the output as {'JSON' if is_json else 'bytes'}", _encoded_size(output, is_json), limits)


def size_of(value: object) -> int:
    """About the memory that a parsed value holds. A list that begins with a number is taken to hold only numbers."""
    if isinstance(value, PackedInput):
        return 2 * VALUE_BYTES + len(value.data)
    if isinstance(value, str | Binary):
        return VALUE_BYTES + len(value)
    if isinstance(value, list | tuple):
        is_numbers = not value or isinstance(value[0], float | int)
        return VALUE_BYTES + (LISTED_BYTES * len(value) if is_numbers else sum(map(size_of, value)))
    if isinstance(value, dict):
        return VALUE_BYTES * (3 + len(value)) + sum(map(size_of, value.values()))
    return 2 * VALUE_BYTES + value.nbytes if isinstance(value, np.ndarray) else VALUE_BYTES


def _encoded_size(output: Any, is_json: bool) -> int:
    if isinstance(output, Tensor) and isinstance(output.data, bytes):
        output = np.frombuffer(output.data, DTYPES[output.datatype])
    if isinstance(output, np.ndarray):
        # In JSON each number is an object and then text, but Python shares the objects of small ones.
        return output.size * (24 if output.itemsize == 1 else 96) if is_json else 4 * output.nbytes
    if isinstance(output, msgspec.Struct):
        output = msgspec.structs.astuple(output)
    elif isinstance(output, dict):
        output = list(output.values())
    is_nested = isinstance(output, list | tuple) and output and not isinstance(output[0], int | float)
    return sum(_encoded_size(part, is_json) for part in output) if is_nested else 0


def _count_json(data: memoryview) -> int:
    """Marks inside texts count too, which errs on the safe side."""
    count = 0
    for start in range(0, len(data), MiB):
        piece = np.frombuffer(data[start : start + MiB], np.uint8)
        count += sum(int(np.count_nonzero(piece == mark)) for mark in b",:[{")
    return count


def _count_msgpack(data: memoryview, most: int) -> int:
    """It stops once past `most`."""
    count = position = 0
    while position < len(data) and count <= most:
        if run := _MANY_VALUES.match(data, position):
            count, position = count + _STEP, run.end()
            continue
        for _ in range(_STEP):
            if position < len(data):
                count, position = count + 1, _end_of_value(data, position)
    return count


def _end_of_value(data: memoryview, start: int) -> int:
    if data[start] not in _LENGTH_BYTES:
        value = _ONE_VALUE.match(data, start)
        return value.end() if value else len(data)
    body = start + 1 + _LENGTH_BYTES[data[start]]
    is_extension = 0xC7 <= data[start] <= 0xC9
    return body + int.from_bytes(data[start + 1 : body]) + is_extension
