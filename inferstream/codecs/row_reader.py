"""Packs the inputs of tensor requests into the rows of an array, without a NumPy call for each."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from math import prod
from operator import attrgetter, call
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np
from msgspec import Meta, Raw

from inferstream.schemas.columns import attempt, groups, merge, pick, translate, where
from inferstream.schemas.encoding import decoders
from inferstream.schemas.signature import Shape, TensorSpec
from inferstream.schemas.tensor import DTYPES, PackedInput

PACKABLE = {name: dtype.char for name, dtype in DTYPES.items() if dtype.kind in "iuf"} | {"INT64": "q", "UINT64": "Q"}
"""The datatypes that `struct` can pack, with its code for each."""


class RowReader:
    """Reads inputs that hold one row of each of `specs`, under `names`. With `rows` 1, that row has a batch axis.

    The types that it decodes into state the datatype, shape and length, so msgspec validates as it parses.
    """

    def __init__(self, specs: Sequence[TensorSpec], names: list[str], rows: int | None) -> None:
        self.rows = rows
        shapes = [spec.dims if rows is None else (rows, *spec.dims) for spec in specs]
        fields = {f"input{index}": name for index, name in enumerate(names)}
        types = list(zip(fields, map(_tensor_type, specs, shapes), strict=True))
        schema = msgspec.defstruct("Input", types, rename=fields, forbid_unknown_fields=True, gc=False)
        self._decode, self._convert = decoders(schema), partial(msgspec.convert, type=schema)
        self._get = attrgetter(*fields)
        self._sole = (names[0], specs[0].datatype, shapes[0]) if len(specs) == 1 else None
        packers = list(map(_packer, specs, shapes))
        self._pack = packers[0] if len(packers) == 1 else lambda tensors: b"".join(map(call, packers, tensors))

    def pack(self, inputs: Sequence[object], are_json: Sequence[bool]) -> Sequence[bytes]:
        """The bytes of each input's tensors, one after another, or none if it has another form."""
        parts = []
        for kind, rows in groups(list(map(type, inputs))).items():
            own = pick(inputs, rows)
            if kind is PackedInput:
                parts.append((rows, self._repack(cast(Sequence[PackedInput], own))))
                continue
            decoders = translate(pick(are_json, rows), self._decode.__getitem__)
            parsed = map(call, decoders, own) if kind is Raw else map(self._convert, own)
            # Each is packed as soon as it is parsed, which frees its numbers while they are still in the CPU's cache.
            parts.append((rows, attempt(self._pack, map(self._get, parsed), mend=lambda row, error: b"")))
        return merge(len(inputs), parts, b"")

    def _repack(self, inputs: Sequence[PackedInput]) -> list[bytes]:
        if not self._sole:
            return [b""] * len(inputs)
        name, datatype, shape = self._sole
        dtype, plain = DTYPES[datatype], (name, None, shape)
        size = prod(shape) * dtype.itemsize
        packed = [each.data if each.form == self._sole and len(each.data) == size else b"" for each in inputs]
        lists = where([each.form == plain for each in inputs]) if dtype.kind == "f" and not all(packed) else []
        if lists:
            with np.errstate(over="ignore"):
                table = np.frombuffer(b"".join([inputs[row].data for row in lists]), DTYPES["FP64"]).astype(dtype)
            are_too_large = np.isinf(table).reshape(len(lists), -1).any(1).tolist()
            for row, data, is_too_large in zip(lists, table.view(f"V{size}").tolist(), are_too_large, strict=True):
                packed[row] = b"" if is_too_large else data
        return packed


def _tensor_type(spec: TensorSpec, shape: Shape) -> Any:
    def exactly(length: int, kind: Any) -> Any:
        return Annotated[kind, Meta(min_length=length, max_length=length)]

    literal: Any = Literal
    sequence: Any = tuple
    dtype = DTYPES[spec.datatype]
    nested: Any = float if dtype.kind == "f" else int
    flat = exactly(prod(shape), sequence[nested, ...])
    for length in reversed(shape):
        nested = exactly(length, sequence[nested, ...])
    fields = [
        ("datatype", literal[spec.datatype]),
        ("shape", sequence[tuple(literal[length] for length in shape)]),
        ("data", exactly(prod(shape) * dtype.itemsize, bytes) | flat),
    ]
    return msgspec.defstruct("Packed", fields, forbid_unknown_fields=True, gc=False) | nested


def _packer(spec: TensorSpec, shape: Shape) -> Callable[[Any], bytes]:
    """Makes the function that gives the bytes of a tensor that `_tensor_type` decoded."""
    pack, rank = struct.Struct(f"<{prod(shape)}{PACKABLE[spec.datatype]}").pack, len(shape)

    def pack_tensor(tensor: Any) -> bytes:
        if type(tensor) is not tuple:
            data = tensor.data
            return data if type(data) is bytes else pack(*data)
        if rank > 1:
            for _ in range(rank - 1):
                tensor = chain.from_iterable(tensor)
        return pack(*tensor)

    return pack_tensor
