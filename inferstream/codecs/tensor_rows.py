"""Between the rows of a tensor and the requests or replies that each hold one, without a NumPy call for each."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from operator import attrgetter, call
from typing import Annotated, Any, Literal, overload

import msgspec
from msgspec import Meta, Raw

from inferstream.codecs.base import Tensors
from inferstream.schemas.columns import attempt
from inferstream.schemas.encoding import decoders
from inferstream.schemas.footprint import LISTED_BYTES
from inferstream.schemas.signature import Shape, TensorSpec
from inferstream.schemas.tensor import DATATYPES, DTYPES, Array, Tensor

PACKABLE = {name: dtype.char for name, dtype in DTYPES.items() if dtype.kind in "iuf"} | {"INT64": "q", "UINT64": "Q"}
"""The datatypes that `struct` can pack, with its code for each."""
_LISTED_VALUES = 1024
"""A wider output stays an array until it is written, since a list for JSON takes eight times the memory."""

Output = dict[str, Tensor | Array]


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
        packers = list(map(_packer, specs, shapes))
        self._pack = packers[0] if len(packers) == 1 else lambda tensors: b"".join(map(call, packers, tensors))

    def pack(self, inputs: Sequence[object], are_json: Sequence[bool]) -> list[bytes]:
        """The bytes of each input's tensors, one after another, or none if it has another form."""
        decode, convert = self._decode, self._convert
        readers = [decode[is_json] if type(input) is Raw else convert for input, is_json in zip(inputs, are_json)]  # noqa: B905
        # Each is packed as soon as it is parsed, which frees its numbers while they are still in the CPU's cache.
        return attempt(self._pack, map(self._get, map(call, readers, inputs)), mend=lambda row, error: b"")


class TensorRows(Sequence[Output]):
    """The outputs of `count` requests, as a copy of `tensors`, whose first axis is the request.

    A request's own objects are made only when they are asked for, which is mostly just before they are written.
    """

    def __init__(self, tensors: Tensors, count: int, is_json: bool) -> None:
        self._tensors, self._count, self._is_json = (
            {name: each.copy() for name, each in tensors.items()},
            count,
            is_json,
        )
        values = sum(tensor.size for tensor in tensors.values()) // max(count, 1)
        self._is_wide = is_json and values > _LISTED_VALUES
        self.listed_bytes = values * LISTED_BYTES if is_json and not self._is_wide else 0
        """What the objects of one request take beside its share of the tensors."""

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, rows: int) -> Output: ...
    @overload
    def __getitem__(self, rows: slice) -> "TensorRows": ...
    def __getitem__(self, rows: int | slice) -> "Output | TensorRows":
        if isinstance(rows, int):
            row = range(self._count)[rows]
            return next(iter(self[row : row + 1]))
        tensors = {name: tensor[rows] for name, tensor in self._tensors.items()}
        return TensorRows(tensors, len(range(self._count)[rows]), self._is_json)

    def __iter__(self) -> Iterator[Output]:
        outputs: list[Output] = [{} for _ in range(self._count)]
        for name, tensor in self._tensors.items():
            if self._is_wide or tensor.dtype == object or not tensor.size:
                for row, output in enumerate(outputs):
                    output[name] = tensor[row, ...].copy()
                continue
            datatype, shape, flat = DATATYPES[tensor.dtype], tensor.shape[1:], tensor.reshape(self._count, -1)
            rows = flat if self._is_json else flat.view(f"V{flat[0].nbytes}").ravel()
            for output, data in zip(outputs, rows.tolist(), strict=True):
                output[name] = Tensor(datatype, shape, data)
        return iter(outputs)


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
