"""A reply's bytes as a typed result or error, and partial replies as pieces of text."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from inferstream.client.errors import InferenceError, InvalidOutput, TextChanged
from inferstream.schemas.encoding import DECODE, UNREADABLE, decoders
from inferstream.schemas.messages import Source
from inferstream.schemas.tasks import TASKS
from inferstream.schemas.tensor import DTYPES, Array, read_npy, read_tensor

Load = Callable[[str], bytes]

CUSTOM = "custom"
"""Stands for the task of a model with a codec of its own, whose output is plain data."""


class Result(Struct, gc=False):
    """`output` is a dict of arrays for the task `tensor`, an `Embedding`, or the task's class in `schemas.outputs`."""

    id: str | int | None
    model: str
    version: str
    output: Any
    meta: Any = None
    sequence: int | None = None
    """Set in a partial reply only."""


class Embedding(Struct, omit_defaults=True):
    embedding: Array
    truncated: bool = False


class ModelInfo(Struct):
    """`confirmed` says that the configuration which Triton has loaded records that hash."""

    model: str
    version: str
    task: str
    sha256: str | None
    confirmed: bool


class _Failure(Struct):
    code: str
    message: str
    retryable: bool = False


class _Reply(Struct, gc=False):
    """Any reply. Unlike the worker's types, it admits the codes and fields of a later version."""

    status: str
    id: str | int | None = None
    model: str | None = None
    version: str = ""
    output: Any = None
    meta: Any = None
    sequence: int | None = None
    error: _Failure | None = None
    source: Source | None = None


_DECODE = decoders(_Reply)
_TENSOR = {"datatype", "shape", "data"}
_TASKS = {
    frozenset(fields.split()): task
    for fields, task in {
        "category score top": "classification",
        "embedding": "embedding",
        "objects image": "detection",
        "objects image keypoints": "keypoint",
        "objects image text": "ocr",
        "objects image rle": "instance_segmentation",
        "stuffs image": "semantic_segmentation",
        "text": "text_generation",
        "images": "text_to_image",
    }.items()
}


def read_reply(value: bytes, task: str | None = None, load: Load | None = None) -> Result | InferenceError:
    """Reads a reply in either encoding. Without `task`, the output's fields tell it. `load` resolves a `ref`."""
    try:
        reply = _DECODE[value[:1] == b"{"](value)
    except UNREADABLE as error:
        return InvalidOutput(f"the reply cannot be read: {error}")
    if failure := reply.error:
        problem = InferenceError.BY_CODE.get(failure.code, InferenceError)(failure.message)
        problem.code, problem.retryable = failure.code, failure.retryable
    else:
        try:
            output = _typed(reply.output, task, load)
            return Result(reply.id, reply.model or "", reply.version, output, reply.meta, reply.sequence)
        except (*UNREADABLE, ValueError, KeyError, TypeError, AttributeError) as error:
            problem = InvalidOutput(f"the output is not that of the task {task}: {error}")
    problem.id, problem.model, problem.meta, problem.source = reply.id, reply.model, reply.meta, reply.source
    return problem


def unwrap(outcome: Result | InferenceError) -> Result:
    if isinstance(outcome, InferenceError):
        raise outcome
    return outcome


class Pieces:
    """Partial replies, which may repeat, go missing or start again, as pieces that add up to the final text."""

    def __init__(self) -> None:
        self.is_complete = False
        self._shown = ""
        self._agreed = 0
        """How much of what was shown the current run has produced."""
        self._expected: int | None = 0

    def take(self, result: Result) -> str:
        """The text that `result` adds. Raises `TextChanged` for a final one that contradicts what was shown."""
        text: str = result.output.text
        if result.sequence is None:
            self.is_complete = True
            if not text.startswith(self._shown):
                error = TextChanged("the generation was run again and gave another text, which is in `.result`")
                error.result, error.id, error.model, error.meta = result, result.id, result.model, result.meta
                raise error
            return text[len(self._shown) :]
        if result.sequence == 0:
            self._agreed, self._expected = 0, 0
        if result.sequence != self._expected:
            return ""
        known = self._shown[self._agreed : self._agreed + len(text)]
        if not text.startswith(known):
            self._expected = None
            return ""
        self._agreed, self._expected = self._agreed + len(text), result.sequence + 1
        self._shown += text[len(known) :]
        return text[len(known) :]


def _typed(output: Any, task: str | None, load: Load | None) -> Any:
    if _is_ref(output):
        if not load:
            return output
        content = load(output["ref"])
        output = DECODE[content[:1] == b"{"](content)
    task = task or _task_of(output)
    if task == "tensor":
        return {name: _array(tensor, load) for name, tensor in output.items()}
    if task == "embedding":
        return Embedding(_array(output["embedding"], load), output.get("truncated", False))
    if task == "text_to_image":
        output = {"images": list(map(partial(_file, load), output["images"]))}
    return msgspec.convert(output, TASKS[task].output) if task in TASKS else output


def _task_of(output: Any) -> str:
    if type(output) is not dict:
        return CUSTOM
    fields = output.keys() - {"truncated"}
    if all(type(output[name]) is dict and output[name].keys() in (_TENSOR, {"ref"}) for name in fields):
        return "embedding" if fields == {"embedding"} else "tensor"
    if type(objects := output.get("objects")) is list and objects and type(objects[0]) is dict:
        fields |= objects[0].keys() & {"keypoints", "text", "rle"}
    return _TASKS.get(frozenset(fields), CUSTOM)


def _is_ref(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("ref")) is str


def _array(tensor: dict[str, Any], load: Load | None) -> Any:
    if "ref" in tensor:
        return read_npy(load(tensor["ref"])).copy() if load else tensor
    datatype, data = tensor["datatype"], tensor["data"]
    if type(data) is bytes:
        return np.ndarray(tensor["shape"], DTYPES[datatype], bytearray(data))  # The copy makes it writable.
    if "FP" in datatype or datatype == "BF16":  # JSON has null for what is not finite, which becomes NaN.
        return np.array(data, np.float64).astype(DTYPES[datatype]).reshape(tensor["shape"])
    return read_tensor(tensor, datatype)


def _file(load: Load | None, file: Any) -> Any:
    if _is_ref(file) and load:
        return load(file["ref"])
    return base64.b64decode(file) if type(file) is str else file
