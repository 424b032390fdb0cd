"""Bounds the memory that parsing Protobuf or Avro takes. `schemas.footprint` does so for JSON and MessagePack."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from inferstream.schemas.footprint import VALUE_BYTES, check_size
from inferstream.schemas.limits import Limits

_DICT_BYTES = 3 * VALUE_BYTES
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
"""Protobuf's wire types."""
_PACKED_BYTES = {
    **dict.fromkeys([Field.TYPE_DOUBLE, Field.TYPE_FIXED64, Field.TYPE_SFIXED64], 8),
    **dict.fromkeys([Field.TYPE_FLOAT, Field.TYPE_FIXED32, Field.TYPE_SFIXED32], 4),
}


def harmless_bytes(limits: Limits) -> int:
    """How many bytes need no check, whatever they hold."""
    return limits.memory // 1024


def check_protobuf_size(data: bytes, descriptor: Any, limits: Limits) -> None:
    """Raises `Rejected` for a message with too many values. Bytes that are no message are left to the parser."""
    at, size, inside = 0, 0, [(descriptor.fields_by_number, len(data))]
    with suppress(IndexError):
        while at < len(data):
            while at >= inside[-1][1]:
                inside.pop()
            tag, at = _varint(data, at)
            number, at = _varint(data, at) if tag & 7 in (_VARINT, _SIZED) else (0, at + _FIXED_BYTES.get(tag & 7, 0))
            size += VALUE_BYTES
            field = inside[-1][0].get(tag >> 3)
            if tag & 7 == _SIZED and field and field.message_type:
                inside.append((field.message_type.fields_by_number, at + number))
                size += _DICT_BYTES + VALUE_BYTES * len(inside[-1][0])
            elif tag & 7 == _SIZED:
                size += VALUE_BYTES * _packed_count(memoryview(data)[at : at + number], field)
                at += number
            check_size("parsing the request", size, limits)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise IndexError


def _packed_count(data: memoryview, field: Any) -> int:
    if not field or field.type in (Field.TYPE_STRING, Field.TYPE_BYTES):
        return 0
    if field.type in _PACKED_BYTES:
        return len(data) // _PACKED_BYTES[field.type]
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) < 0x80))


class MeteredFile(io.BytesIO):
    """Raises `Rejected` once Avro's decoder has read too many values from it. Each may be a record of its own."""

    def __init__(self, data: bytes, limits: Limits) -> None:
        super().__init__(data)
        self._limits, self._size = limits, 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._size += _DICT_BYTES
        check_size("parsing the event", self._size, self._limits)
        return super().read(size)
