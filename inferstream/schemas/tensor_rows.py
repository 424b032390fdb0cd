"""The outputs of a batch of tensor requests, kept as the model's arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import overload

import msgspec

from inferstream.schemas.footprint import LISTED_BYTES
from inferstream.schemas.tensor import DATATYPES, Array, Tensor

_LISTED_VALUES = 1024
"""A wider output stays an array until it is written, since a list for JSON takes eight times the memory."""

Output = dict[str, Tensor | Array]


class TensorRows(Sequence[Output]):
    """The outputs of `count` requests, as a copy of `tensors`, whose first axis is the request.

    A request's own objects are made only when they are asked for, which is mostly just before they are written.
    """

    def __init__(self, tensors: Mapping[str, Array], count: int, is_json: bool) -> None:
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
        rows = zip(*map(self._split, self._tensors.values()), strict=True) if self._tensors else repeat((), self._count)
        return map(dict, map(zip, repeat(tuple(self._tensors)), rows))

    def structs(self) -> Iterator[object]:
        """Objects that are encoded just as its items are, and take half the time to make."""
        struct = _struct_of(tuple(self._tensors))
        return map(struct, *map(self._split, self._tensors.values())) if struct else iter(self)

    def _split(self, tensor: Array) -> Iterator[Tensor | Array]:
        if self._is_wide or tensor.dtype == object or not tensor.size:
            return (tensor[row, ...].copy() for row in range(self._count))
        flat = tensor.reshape(self._count, -1)
        rows = flat if self._is_json else flat.view(f"V{flat[0].nbytes}").ravel()
        return map(Tensor, repeat(DATATYPES[tensor.dtype]), repeat(tensor.shape[1:]), rows.tolist())


def for_encoding(outputs: Sequence[object]) -> Iterable[object]:
    return outputs.structs() if isinstance(outputs, TensorRows) else outputs


@lru_cache(1024)
def _struct_of(names: tuple[str, ...]) -> Callable[..., object] | None:
    fields = {f"output{index}": name for index, name in enumerate(names)}
    try:
        return msgspec.defstruct("Output", list(fields), rename=fields, gc=False) if names else None
    except ValueError:  # A name with a quote or a backslash.
        return None
