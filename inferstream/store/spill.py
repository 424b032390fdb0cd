"""Makes a small output of a large one, by moving its bulk into files."""

import io
from typing import Any

import msgspec
import numpy as np

from inferstream.schemas.encoding import ENCODE
from inferstream.schemas.tensor import DTYPES, Array, Tensor
from inferstream.store.content import ref_of

_SMALL_PART = 256
"""The bytes up to which a tensor or file stays in the reply."""
_SMALL_OUTPUT = 4096


def split(output: Any, is_json: bool) -> tuple[Any, list[bytes]]:
    """Returns `output` with `{"ref": ...}` for each large tensor or file, and the files to store.

    Where the bulk is elsewhere, such as in text or masks, one reference stands for the whole encoded output.
    """
    files: list[bytes] = []

    def refer(file: bytes) -> dict[str, str]:
        files.append(file)
        return {"ref": ref_of(file)}

    def shrink(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            return refer(_npy(part)) if part.dtype.kind not in "OSUT" and part.nbytes > _SMALL_PART else part
        if isinstance(part, Tensor):
            # An .npy file of strings would lose their trailing zero bytes.
            is_large = part.datatype != "BYTES" and np.prod(part.shape) * DTYPES[part.datatype].itemsize > _SMALL_PART
            return refer(_npy(_array(part))) if is_large else part
        if isinstance(part, bytes) and len(part) > _SMALL_PART:
            return refer(part)
        if isinstance(part, msgspec.Struct):
            return msgspec.structs.replace(part, **shrink(msgspec.structs.asdict(part)))
        if isinstance(part, dict):
            return {name: shrink(value) for name, value in part.items()}
        return list(map(shrink, part)) if isinstance(part, list | tuple) else part

    small = shrink(output)
    if files and len(ENCODE[is_json](small)) <= _SMALL_OUTPUT:
        return small, files
    files.clear()
    return refer(ENCODE[is_json](output)), files


def _array(tensor: Tensor) -> Array:
    dtype = DTYPES[tensor.datatype]
    array = np.frombuffer(tensor.data, dtype) if isinstance(tensor.data, bytes) else np.array(tensor.data, dtype)
    return array.reshape(tensor.shape)


def _npy(array: Array) -> bytes:
    file = io.BytesIO()
    # The format has no BF16, and FP32 holds each of its values exactly.
    np.save(file, np.asarray(array, np.float32 if array.dtype == DTYPES["BF16"] else None, order="C"))
    return file.getvalue()
