"""JSON, MessagePack and a little protobuf. Each pair here is indexed by `is_json`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np

from inferstream.schemas.messages import Rejected
from inferstream.schemas.tensor import PackedInput, write_tensor

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What a decoder raises for bytes that are not what it expects."""


def decoders(schema: Any = Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    return msgspec.msgpack.Decoder(schema).decode, msgspec.json.Decoder(schema).decode


def _from_numpy(value: Any, *, is_json: bool) -> Any:
    if isinstance(value, np.ndarray):
        return write_tensor(value, is_json)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"the type {type(value).__name__} has no encoding")


DECODE = decoders()
ENCODE = (
    msgspec.msgpack.Encoder(enc_hook=partial(_from_numpy, is_json=False)).encode,
    msgspec.json.Encoder(enc_hook=partial(_from_numpy, is_json=True)).encode,
)
"""These write a NumPy array as a tensor, and in JSON a non-finite number as null."""


def as_parsed(value: object, *, is_json: bool) -> object:
    """What `value` would be after it was written and parsed, except that a tuple stays one."""
    value = value.unpack() if isinstance(value, PackedInput) else value
    kept = () if is_json else (bytes, bytearray, memoryview, datetime)
    return msgspec.to_builtins(value, builtin_types=kept, enc_hook=partial(_from_numpy, is_json=is_json))


@contextmanager
def encoding_output() -> Iterator[None]:
    """Raises `Rejected` for whatever goes wrong inside, since a user's codec may return any object."""
    try:
        yield
    except Rejected:
        raise
    except Exception as error:
        raise Rejected("invalid_output", f"the output cannot be encoded: {error}") from None


@lru_cache(1024)
def protobuf_head(field: int, length: int) -> bytes:
    """What precedes the bytes of a field: its number, and their length in groups of 7 bits.

    Protobuf takes fields in any order, so one can follow a serialized message, and be copied only once.
    """
    *groups, last = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([field << 3 | 2, *(group | 0x80 for group in groups), last])
