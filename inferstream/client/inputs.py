"""What callers hold, as the `input` of a request."""

import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from inferstream.client.errors import InferenceError
from inferstream.client.replies import CUSTOM
from inferstream.schemas.tasks import PROMPTED, TASKS
from inferstream.schemas.tensor import DATATYPES, DTYPES, Array, Tensor

ONLY_INPUT = ""
"""The name that stands for a model's only required input."""

_NPY = b"\x93NUMPY"
_PICTURED = {name for name, task in TASKS.items() if task.takes_only_pictures}
_EXACT = {dtype: name for dtype, name in DATATYPES.items() if name not in ("FP64", "INT64", "BYTES")}
_LONGEST_LIST = 1024
_SMALLEST_STORED = 1024


class Item(Struct, gc=False):
    """An input to `map` with options of its own, which replace those of the whole call."""

    input: Any
    id: str | int | None = None
    key: str | bytes | None = None
    meta: Any = None
    params: Mapping[str, Any] | None = None


class Ref(str):
    """`sha256:<hex>`, as an input: the content that has that hash in the store."""

    is_tensor = False

    @classmethod
    def of(cls, text: str, content: bytes) -> "Ref":
        ref = cls(text)
        ref.is_tensor = content.startswith(_NPY)
        return ref


def as_file(content: Any) -> bytes:
    """What the store keeps for an array, a picture, a path or bytes."""
    if isinstance(content, np.ndarray):
        return _npy(content.astype(np.float32) if DATATYPES.get(content.dtype) == "BF16" else content)
    if _is_pillow(content):
        return _png(content)
    return Path(content).read_bytes() if isinstance(content, os.PathLike) else bytes(memoryview(content))


def is_slow(value: Any) -> bool:
    """Whether `wire_input` would read a file or compress a picture."""
    values = value.values() if type(value) is dict else [value]
    return any(isinstance(item, os.PathLike) or _is_pillow(item) for item in values)


def check_several(inputs: object) -> None:
    """These can be iterated, but their letters, bytes or keys are not what anyone means to send."""
    if isinstance(inputs, str | bytes | Mapping):
        raise TypeError(f"`map` takes several inputs, not a {type(inputs).__name__}; use `infer` for one")


def wire_input(value: Any, task: str | None, takes_images: bool) -> Any:
    """Raises ValueError for a value that is no input, and OSError for a file that cannot be read."""
    if isinstance(value, np.ndarray) and task in (*_PICTURED, "classification", "embedding"):
        return {"image": _png(value)}
    if isinstance(value, np.ndarray | list | tuple):
        if task not in (None, "tensor", CUSTOM):
            raise ValueError("this model takes one input a request; use `map` for several")
        return {ONLY_INPUT: _field(value)}
    if isinstance(value, InferenceError):  # It stands for an input that could not be read, and fails in its place.
        raise value
    if isinstance(value, Ref):
        return {ONLY_INPUT: _field(value)} if value.is_tensor or task == "tensor" else _field(value)
    if isinstance(value, str):
        if takes_images or task in _PICTURED:
            return _pointer(value)
        return {"prompt" if task in PROMPTED else ONLY_INPUT if task == "tensor" else "text": value}
    if isinstance(value, Mapping):
        return {name: str(item) if name == "ref" else _field(item) for name, item in value.items()}
    content = _field(value)
    if type(content) is bytes:
        return {ONLY_INPUT if task == "tensor" else "image": content}
    return {ONLY_INPUT: content}


def by_reference(input: dict[str, Any], put: Callable[[bytes], str]) -> dict[str, Any]:
    """The same input, with its image or its large tensors in the store."""
    if input.keys() == {"image"} and type(input["image"]) is bytes:
        return {"ref": put(input["image"])}
    files = {name: _as_npy(value) for name, value in input.items()}
    return input | {name: {"ref": put(file)} for name, file in files.items() if len(file) > _SMALLEST_STORED}


def _pointer(text: str) -> dict[str, str]:
    """Text is never opened as a file: a service may be passing on what a stranger typed."""
    if text.startswith("sha256:"):
        return {"ref": text}
    if text.startswith(("http://", "https://")):
        return {"image_url": text}
    raise ValueError("this model takes an image, not text; name a file with pathlib.Path")


def _field(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _tensor(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        return _tensor(np.stack(value))
    if isinstance(value, Ref):
        return {"ref": str(value)}
    if isinstance(value, bytes | bytearray | memoryview | os.PathLike) or _is_pillow(value):
        file = value if type(value) is bytes else as_file(value)
        return {"npy": file} if file.startswith(_NPY) else file
    if isinstance(value, io.IOBase):
        raise ValueError("an open file is no input; pass what its read() gives, or a pathlib.Path")
    return value


def _tensor(array: Array) -> Any:
    """NumPy's default types are seldom a model's, so they go in the forms that the worker converts."""
    if datatype := _EXACT.get(array.dtype):
        return Tensor(datatype, array.shape, array.tobytes())
    if array.dtype.kind in "OSUT" or 0 < array.size <= _LONGEST_LIST:
        return array.tolist()
    return {"npy": _npy(array)}


def _as_npy(tensor: Any) -> bytes:
    """Empty for what an .npy file cannot hold."""
    if type(tensor) is dict:
        return tensor["npy"] if type(tensor.get("npy")) is bytes else b""
    if type(tensor) is Tensor:
        return as_file(np.frombuffer(tensor.data, DTYPES[tensor.datatype]).reshape(tensor.shape))
    array = np.asarray(tensor if type(tensor) in (list, tuple) else None)
    return _npy(array) if array.dtype.kind in "biuf" else b""


def _npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _is_pillow(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def _png(picture: Any) -> bytes:
    from PIL import Image, ImageOps

    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((), (3,), (4,)) or picture.ndim < 2:
            raise ValueError(f"a picture is uint8 RGB as height x width x 3, not {picture.dtype} {list(picture.shape)}")
        picture = Image.fromarray(picture)
    picture = ImageOps.exif_transpose(picture)
    if picture.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        picture = picture.convert("RGB")
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
