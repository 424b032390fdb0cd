"""Tensors on the wire, and the NumPy arrays that they stand for."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from math import prod
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from inferstream.schemas.names import explain, quote, unknown

Array = NDArray[Any]
Binary = bytes | bytearray | memoryview

MAX_RANK = 16
_NESTING = {list, tuple}
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


class Tensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """`data` is little-endian bytes or a list."""

    datatype: str
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=MAX_RANK)]
    data: Any


class PackedInput(msgspec.Struct, gc=False):
    """A parsed input that is one tensor of numbers. It waits as bytes, which is quicker than as an object for each."""

    form: tuple[str, str | None, tuple[int, ...]]
    """Its name, datatype and shape. Without a datatype it is a plain list for a model of floats, as FP64."""
    data: bytes

    def unpack(self) -> dict[str, object]:
        """The input as a request would give it."""
        name, datatype, shape = self.form
        if datatype is None:
            return {name: np.frombuffer(self.data, DTYPES["FP64"]).tolist()}
        return {name: {"datatype": datatype, "shape": shape, "data": self.data}}


def write_tensor(array: Array, is_json: bool) -> Tensor:
    """In JSON a BYTES element is text, or `{"base64": ...}` where it is not UTF-8."""
    if array.dtype.kind in "OSUT":
        elements = list(map(_bytes_element, array.ravel().tolist()))
        return Tensor("BYTES", array.shape, list(map(json_bytes, elements)) if is_json else elements)
    if array.dtype not in DATATYPES:
        raise TypeError(f"a tensor cannot hold {array.dtype}")
    return Tensor(DATATYPES[array.dtype], array.shape, array.ravel().tolist() if is_json else array.tobytes())


def read_tensor(
    value: Any,
    datatype: str,
    load: Callable[[str], bytes] | None = None,
    check_cast: Callable[[int], None] = lambda size: None,
) -> Array:
    """Reads any form of tensor as `datatype`, or raises a ValueError that says why not.

    `load` resolves a `ref`. `check_cast` is told what an .npy file will take as another datatype, and may raise.
    """
    if isinstance(value, np.ndarray):
        return _from_list(value.tolist(), datatype) if value.dtype == object else _cast(value, datatype)
    if not isinstance(value, dict) or (datatype == "BYTES" and value.keys() == {"base64"}):
        return _from_list(value, datatype)
    if value.keys() == {"npy"} or (value.keys() == {"ref"} and load):
        if "ref" in value and not (isinstance(value["ref"], str) and value["ref"].startswith("sha256:")):
            raise ValueError("`ref` must be sha256:<hex>")
        array = read_npy(load(value["ref"]) if load and "ref" in value else _binary(value["npy"], "npy"))
        if array.dtype != DTYPES[datatype]:
            check_cast(array.size * (48 if datatype == "BYTES" else DTYPES[datatype].itemsize))
        return _cast(array, datatype)
    try:
        tensor = msgspec.convert(value, Tensor)
    except msgspec.ValidationError as error:
        raise ValueError(explain(error, "field", Tensor)) from None
    if tensor.datatype not in DTYPES:
        raise ValueError(unknown("datatype", tensor.datatype, DTYPES))
    if tensor.datatype != datatype:
        raise ValueError(f"expected datatype {datatype}, got {tensor.datatype}")
    if datatype == "BYTES" or not isinstance(tensor.data, str | Binary):
        array = _from_list(tensor.data, datatype)
        if array.size != prod(tensor.shape):
            raise ValueError(f"shape {list(tensor.shape)} needs {prod(tensor.shape)} values, got {array.size}")
        return array.reshape(tensor.shape)
    data, needed = _binary(tensor.data, "data"), prod(tensor.shape) * DTYPES[datatype].itemsize
    if len(data) != needed:
        raise ValueError(f"{datatype} of shape {list(tensor.shape)} needs {needed} bytes, got {len(data)}")
    return _cast(np.frombuffer(data, np.uint8 if datatype == "BOOL" else DTYPES[datatype]), datatype).reshape(
        tensor.shape
    )


def read_npy(content: bytes) -> Array:
    """Reads an .npy file without pickle, and without trusting its header for the size."""
    file = io.BytesIO(content)
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except Exception as error:  # The header is Python source, and its parser raises errors of many kinds.
        raise ValueError(f"not a valid .npy file: {error}") from None
    if dtype.kind not in "biufSU" or not dtype.itemsize:
        raise ValueError(f"the .npy file holds {dtype}, not real numbers or text")
    needed, present = prod(shape) * dtype.itemsize, len(content) - file.tell()
    if needed != present or min(shape, default=0) < 0:
        raise ValueError(f"the .npy header promises {needed} bytes for shape {list(shape)}, but {present} follow it")
    return np.frombuffer(content, dtype, offset=file.tell()).reshape(shape, order="F" if is_fortran else "C")


def size_of_tensors(tensors: Mapping[str, Array]) -> int:
    return sum(array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0) for array in tensors.values())


def join_elements(elements: Iterable[bytes]) -> bytes:
    """The raw form of a BYTES tensor, in which each element follows its length."""
    return b"".join([part for element in elements for part in (len(element).to_bytes(4, "little"), element)])


def split_elements(data: bytes) -> list[bytes]:
    elements, end = [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        elements.append(data[start:end])
    if end != len(data):
        raise ValueError("its last element is cut off")
    return elements


def _from_list(value: Any, datatype: str) -> Array:
    # NumPy would guess a type from the values, and make numbers of strings or strings of numbers.
    shape: list[int] = []
    items, kinds = [value], {type(value)}
    while not kinds.isdisjoint(_NESTING):
        if not kinds <= _NESTING or len(set(map(len, items))) > 1:
            raise ValueError("the nested lists differ in length or depth")
        if len(shape) == MAX_RANK:
            raise ValueError(f"nested more than {MAX_RANK} deep")
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
        kinds = set(map(type, items))
    if datatype == "BYTES":
        return np.array(list(map(_bytes_element, items)), object).reshape(shape)
    if strangers := kinds - ({bool, int, float} if datatype == "BOOL" else {int, float}):
        stranger = next(item for item in items if type(item) in strangers)
        raise ValueError(f"{datatype} cannot hold {_name(stranger)}")
    dtype = DTYPES[datatype]
    if dtype.kind in "iu":
        # Whole numbers stay Python's: a float64 would round those above 2**53.
        if float in kinds:
            items = list(map(_whole, items))
        limits = np.iinfo(dtype)
        for extreme in (min(items, default=0), max(items, default=0)):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"{datatype} cannot hold {extreme}")
        return np.array(items, dtype).reshape(shape)
    try:
        return _cast(np.array(items, np.float64), datatype).reshape(shape)
    except OverflowError:
        raise ValueError(f"{datatype} cannot hold a number that large") from None


def _cast(array: Array, datatype: str) -> Array:
    """Converts `array`, allowing floats to be rounded but no other change of value."""
    dtype = DTYPES[datatype]
    if array.dtype == dtype:
        return array
    if (datatype == "BYTES") != (array.dtype.kind in "SU"):
        raise ValueError(f"expected {datatype}, got {array.dtype}")
    if datatype == "BYTES":
        return _from_list(array.tolist(), datatype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if dtype.kind in "biu":
            # A float just past the largest integer may saturate to a value that compares equal to it.
            is_past = (
                array >= float(np.iinfo(dtype).max + 1) if array.dtype.kind == "f" and dtype.kind != "b" else False
            )
            changed = (cast != array) | is_past
        else:
            changed = np.isinf(cast) & np.isfinite(array)
    if changed.any():
        raise ValueError(f"{datatype} cannot hold {array[changed].flat[0]}")
    return cast


def _name(value: Any) -> str:
    if isinstance(value, bytes):
        return "bare bytes, which need a `datatype` and a `shape`"
    return "null" if value is None else quote(value)


def _whole(number: float) -> int:
    if number % 1:
        raise ValueError(f"expected whole numbers, got {number}")
    return int(number)


def _binary(value: Any, field: str) -> bytes:
    if isinstance(value, Binary):
        return bytes(value)
    try:
        return base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise ValueError(f"`{field}` must be bytes, which in JSON are base64 text") from None


def _bytes_element(value: Any) -> bytes:
    if isinstance(value, str | Binary):
        return value.encode() if isinstance(value, str) else bytes(value)
    if isinstance(value, dict) and value.keys() == {"base64"}:
        return _binary(value["base64"], "base64")
    raise ValueError(f"BYTES holds text or bytes, not {_name(value)}")


def json_bytes(value: bytes) -> str | dict[str, bytes]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": value}
