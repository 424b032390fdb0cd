"""The `tensor` task: a model's own inputs and outputs, by name."""

import struct
from collections.abc import Callable, Iterator
from itertools import chain, product
from math import prod
from operator import call
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import astuple

from inferstream.codecs.base import Allocate, Batch, Codec, Load, Sample, Tensors
from inferstream.errors import SetupError
from inferstream.schemas.columns import group
from inferstream.schemas.config import Limits
from inferstream.schemas.encoding import UNREADABLE, decoders
from inferstream.schemas.footprint import COPIES, LISTED_BYTES, check_size
from inferstream.schemas.job import Job
from inferstream.schemas.messages import ABSENT, Rejected
from inferstream.schemas.model_config import ModelConfig
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Shape, Signature, TensorSpec
from inferstream.schemas.tensor import DATATYPES, DTYPES, Array, Tensor, read_tensor, write_tensor

SOLE_INPUT = ""
"""Stands for the name of a model's only required input, which a caller has no way to look up."""
_LISTED_VALUES = 1024
"""A wider output stays an array until it is written, since a list for JSON takes eight times the memory."""


class TensorParams(Struct, forbid_unknown_fields=True):
    outputs: list[str] | None = None
    """The outputs to return; by default, all."""


class TensorCodec(Codec):
    """Most requests hold one row of a fixed shape, and take a path on which all work is done for the whole batch."""

    Input = dict[str, Any]
    Params = TensorParams

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        self._inputs = {spec.name: spec for spec in model.inputs}
        self._outputs = [spec.name for spec in model.outputs]
        try:
            self._check_outputs(self._default_params.outputs)
        except ValueError as error:
            raise SetupError(str(error)) from error
        if self.batch_rows == 1:
            self.concurrency = 8
        elif any(-1 in spec.dims for spec in model.inputs):
            self.window *= 4
        is_uniform = self.batch_rows > 1 and all(spec.is_fixed and spec.datatype in _PACKING for spec in model.inputs)
        namings = [list(self._inputs), *([[SOLE_INPUT]] if len(model.inputs) == 1 else [])]
        forms = product(namings, [(), (1,)]) if is_uniform and not config.params else ()
        self._layouts = [_Layout(model.inputs, names, lead) for names, lead in forms]
        self._row_type = [(spec.name, DTYPES[spec.datatype], spec.dims) for spec in model.inputs]

    def encode(self, input: dict[str, Any], params: TensorParams, load: Load) -> Sample:
        self._check_outputs(params.outputs)
        if SOLE_INPUT in input:
            required = [name for name, spec in self._inputs.items() if not spec.optional]
            if len(required) != 1 or required[0] in input:
                raise ValueError(f"name each input; the model takes {', '.join(map(str, self.model.inputs))}")
            input = {name or required[0]: tensor for name, tensor in input.items()}
        if strangers := [name for name in input if name not in self._inputs]:
            raise ValueError(unknown("input", strangers[0], self._inputs))
        tensors, row_counts = {}, set()
        for name, spec in self._inputs.items():
            if input.get(name) is None:
                if spec.optional:
                    continue
                raise ValueError(f"input {name!r} is missing; the model takes {spec}")
            try:
                tensors[name], rows = self._fit(read_tensor(input[name], spec.datatype, load, self._check_cast), spec)
            except ValueError as error:
                raise ValueError(f"input {name!r}: {error}") from None
            row_counts.add(rows)
        if len(row_counts) != 1:
            shapes = ", ".join(f"{name!r} has shape {list(tensor.shape)}" for name, tensor in tensors.items())
            raise ValueError(f"the inputs differ in their number of rows: {shapes}" if tensors else "no input is given")
        return Sample(tensors, params.outputs, row_counts.pop())

    def decode(self, outputs: Tensors, context: list[str] | None) -> Tensors:
        return outputs if context is None else {name: outputs[name] for name in context}

    def batches(self, jobs: list[Job], allocate: Allocate) -> Iterator[Batch]:
        uniform: list[Job] = []
        rows, parts, irregular = [], [], []
        for is_json, rest in group(jobs, [job.is_json for job in jobs]).items():
            for layout in self._layouts:
                matched, packed, rest = layout.read(rest, is_json)
                if len(matched) > len(rest):  # It goes first from now on, since a mismatch is slow to find.
                    self._layouts = [layout, *(other for other in self._layouts if other is not layout)]
                if matched:
                    parts.append(_Part(slice(len(uniform), len(uniform) + len(matched)), layout.lead, is_json))
                    uniform += matched
                    rows += packed
            irregular += rest
        if uniform:
            table = np.frombuffer(b"".join(rows), self._row_type)
            yield _UniformBatch(uniform, [], {name: table[name] for name in self._inputs}, parts)
        yield from super().batches(irregular, allocate)

    def finish(self, batch: Batch, outputs: Tensors) -> None:
        if not isinstance(batch, _UniformBatch):
            return super().finish(batch, outputs)
        row_values = sum(output.size for output in outputs.values()) // len(batch.jobs)
        for part in batch.parts:
            for job in batch.jobs[part.rows] if part.is_json and row_values <= _LISTED_VALUES else ():
                job.outcome_size += row_values * LISTED_BYTES
        for part, (number, (name, output)) in product(batch.parts, enumerate(outputs.items())):
            datatype, shape = DATATYPES[output.dtype], part.lead + output.shape[1:]
            if part.is_json and row_values > _LISTED_VALUES:
                for job, row in zip(batch.jobs[part.rows], output[part.rows], strict=True):
                    job.outcome = (job.outcome or {}) | {name: np.array(row, output.dtype).reshape(shape)}
                continue
            rows = zip(batch.jobs[part.rows], _split(output[part.rows], part.is_json), strict=True)
            if number == 0:
                for job, data in rows:
                    job.outcome = {name: Tensor(datatype, shape, data)}
            else:
                for job, data in rows:
                    job.outcome[name] = Tensor(datatype, shape, data)

    def _fit(self, tensor: Array, spec: TensorSpec) -> tuple[Array, int | None]:
        """Returns the tensor and its number of rows, which is None for a single sample."""
        if tensor.ndim == 0 and spec.fits((1,)):
            return tensor[None], None
        if spec.fits(tensor.shape):
            return tensor, None
        if not (self.model.max_batch and tensor.ndim and len(tensor) and spec.fits(tensor.shape[1:])):
            several = f" or [rows, {', '.join(map(str, spec.dims))}]" if self.model.max_batch else ""
            raise ValueError(f"expected shape {list(spec.dims)}{several}, got {list(tensor.shape)}")
        if len(tensor) > self.limits.rows:
            raise Rejected("too_large", f"input {spec.name!r} has {len(tensor)} rows; the limit is {self.limits.rows}")
        return tensor, len(tensor)

    def _check_cast(self, size: int) -> None:
        check_size("converting the .npy file", COPIES * size, self.limits)

    def _check_outputs(self, names: list[str] | None) -> None:
        if strangers := [name for name in names or () if name not in self._outputs]:
            raise ValueError(f"params: {unknown('output', strangers[0], self._outputs)}")


class _Part(Struct):
    """Rows of a batch whose replies have the same form."""

    rows: slice
    lead: Shape
    is_json: bool


class _UniformBatch(Batch):
    parts: list[_Part]


_PACKING = {name: dtype.char for name, dtype in DTYPES.items() if dtype.kind in "iuf"} | {"INT64": "q", "UINT64": "Q"}


class _Layout:
    """Reads requests that hold one row of every input, with the axes `lead` before it.

    The types that it decodes into state the datatype, shape and length, so msgspec validates as it parses. A request
    that does not match is no error here: it is left to `TensorCodec.encode`, which knows every form.
    """

    def __init__(self, specs: tuple[TensorSpec, ...], names: list[str], lead: Shape) -> None:
        self.lead = lead
        fields = [(f"input{index}", _tensor_type(spec, lead + spec.dims)) for index, spec in enumerate(specs)]
        rename = {field: name for (field, _), name in zip(fields, names, strict=True)}
        self._decode = decoders(msgspec.defstruct("Input", fields, rename=rename, forbid_unknown_fields=True, gc=False))
        self._packers = [_packer(spec, len(lead + spec.dims)) for spec in specs]

    def read(self, jobs: list[Job], is_json: bool) -> tuple[list[Job], list[bytes], list[Job]]:
        """Returns the jobs that match, the bytes of each one's inputs, and the other jobs."""
        matched, rows, others = [], [], []
        decode, packers = self._decode[is_json], self._packers
        pack_sole = packers[0] if len(packers) == 1 else None
        for job in jobs:
            request = job.request
            if request.params is not ABSENT:
                others.append(job)
                continue
            # Packing at once frees each number while it is still in the CPU's cache.
            try:
                parsed = decode(request.input)
                rows.append(pack_sole(parsed.input0) if pack_sole else b"".join(map(call, packers, astuple(parsed))))
                matched.append(job)
            except (*UNREADABLE, OverflowError, struct.error):
                others.append(job)
        return matched, rows, others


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


def _packer(spec: TensorSpec, rank: int) -> Callable[[Any], bytes]:
    """Makes the function that gives the bytes of a tensor that `_tensor_type` decoded."""
    pack = struct.Struct(f"<{prod(spec.dims)}{_PACKING[spec.datatype]}").pack

    def pack_tensor(tensor: Any) -> bytes:
        if type(tensor) is not tuple:
            data = tensor.data
            return data if type(data) is bytes else pack(*data)
        if rank > 1:
            for _ in range(rank - 1):
                tensor = chain.from_iterable(tensor)
        return pack(*tensor)

    return pack_tensor


def _split(output: Array, is_json: bool) -> list[Any]:
    """The `data` that `write_tensor` would give each row, without a NumPy call for each."""
    if output.dtype == object or not output.size:
        return [write_tensor(output[row, ...], is_json).data for row in range(len(output))]
    rows = output.reshape(len(output), -1)
    data: list[Any] = rows.tolist() if is_json else rows.view(f"V{rows[0].nbytes}").ravel().tolist()
    return data
