"""The `tensor` task: a model's own inputs and outputs, by name."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from inferstream.codecs.base import Allocate, Call, Codec, Decoded, Lack, Load, Refusal, Sample, Tensors
from inferstream.codecs.row_reader import PACKABLE, RowReader
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.batch import Requests
from inferstream.schemas.columns import Rows, groups, join, merge, pick, where
from inferstream.schemas.footprint import COPIES, check_size, largest_unchecked
from inferstream.schemas.inputs import TensorParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature, TensorSpec
from inferstream.schemas.tensor import DTYPES, Array, PackedInput, read_tensor
from inferstream.schemas.tensor_rows import TensorRows

SOLE_INPUT = ""
"""Stands for the name of a model's only required input, which a caller has no way to look up."""
_SMALL_ROW = 512
"""Rows up to this size may wait packed: the overhead that is counted for each request has room for them."""


class _Form(NamedTuple):
    """What decides the shape of a request's output."""

    rows: int | None
    """None for one row that came without a batch axis."""
    outputs: tuple[str, ...] | None


class _PackedInputs(list[object]):
    """A column of inputs, with the call that `codec` has made of those that it could pack. A copy is a plain column."""

    codec: Codec
    call: Call | None


class TensorCodec(Codec):
    """Requests that hold one row of a fixed shape are packed as they are parsed. `encode` reads every other form."""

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
        is_uniform = self.batch_rows > 1 and all(spec.is_fixed and spec.datatype in PACKABLE for spec in model.inputs)
        namings = [list(self._inputs), *([[SOLE_INPUT]] if len(model.inputs) == 1 else [])]
        forms = product(namings, [None, 1]) if is_uniform and not config.params else ()
        self._readers = [RowReader(model.inputs, names, rows) for names, rows in forms]
        self.can_prepare = bool(self._readers) and self.row_bytes <= _SMALL_ROW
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
        rows = row_counts.pop()
        return Sample(tensors, _Form(rows, None if params.outputs is None else tuple(params.outputs)), rows)

    def decode(self, outputs: Tensors, context: _Form) -> Tensors:
        return outputs if context.outputs is None else {name: outputs[name] for name in context.outputs}

    def prepare(self, requests: Requests) -> Requests:
        if max(requests.sizes) > largest_unchecked(self.limits):
            return requests
        inputs = _PackedInputs(requests.inputs)
        inputs.codec, inputs.call = self, self._pack(requests)
        return replace(requests, inputs=inputs)

    def encode_batch(self, requests: Requests, allocate: Allocate) -> Iterator[Call | Refusal | Lack]:
        inputs = requests.inputs
        call = inputs.call if isinstance(inputs, _PackedInputs) and inputs.codec is self else self._pack(requests)
        if call:
            yield call
        packed = call.rows if call else ()
        if len(packed) < len(requests):
            yield from self._encode_each(requests, sorted(set(range(len(requests))).difference(packed)), allocate)

    def _pack(self, requests: Requests) -> Call | None:
        """The call for those of `requests` that hold one row, in a form that a `RowReader` knows."""
        everyone = range(len(requests))
        unread: Rows = [row for row in everyone if not requests.params[row]] if any(requests.params) else everyone
        parts: list[Rows] = []
        packed: list[bytes] = []
        samples: list[Sample] = []
        for reader in self._readers:
            found = reader.pack(pick(requests.inputs, unread), pick(requests.are_json, unread))
            if all(found):
                matched, unread = unread, ()
            else:
                matched, unread = pick(unread, where(found)), pick(unread, where(not each for each in found))
            if len(matched) > len(unread):  # It goes first from now on, since a mismatch is slow to find.
                self._readers = [reader, *(other for other in self._readers if other is not reader)]
            parts.append(matched)
            packed += found  # What did not match is empty.
            samples += [Sample({}, _Form(reader.rows, None), reader.rows)] * len(matched)
            if not unread:
                break
        rows = parts[0] if len(parts) == 1 else join(parts)
        if not rows:
            return None
        table = np.frombuffer(b"".join(packed), self._row_type)
        return Call(rows, {name: table[name] for name in self._inputs}, samples, pick(requests.are_json, rows))

    def decode_batch(self, call: Call, outputs: Tensors, sizes: Sequence[int]) -> Decoded:
        count, forms = len(call.rows), [sample.context for sample in call.samples]
        if not self.model.max_batch:
            outputs = {name: output[None] for name, output in outputs.items()}
        results, held = [], []
        for form, same_form in groups(forms).items():
            lead = () if form.rows is None else (form.rows,)
            for is_json, own in groups(pick(call.are_json, same_form)).items():
                members, tensors = pick(same_form, own), self.decode(outputs, form)
                if len(members) < count:
                    starts = list(accumulate([each.rows or 1 for each in forms], initial=0))
                    places = np.add.outer(pick(starts, members), np.arange(form.rows or 1)).ravel()
                    tensors = {name: tensor[places] for name, tensor in tensors.items()}
                shaped = {name: each.reshape(len(members), *lead, *each.shape[1:]) for name, each in tensors.items()}
                rows = TensorRows(shaped, len(members), is_json)
                results.append((members, rows))
                held.append((members, [sizes[members[0]] + rows.listed_bytes] * len(members)))
        return Decoded(merge(count, results, None), merge(count, held, 0))

    def _parsed(self, input: object, is_json: bool) -> object:
        if not isinstance(input, PackedInput):
            return input  # `read_tensor` takes arrays too.
        name, datatype, _ = input.form
        is_rounded = datatype is None and name in self._inputs and "INT" in self._inputs[name].datatype
        if is_rounded and (np.abs(np.frombuffer(input.data)) >= 2**53).any():
            raise ValueError("the model now takes integers, and these were read as floats; restart the worker")
        return input.unpack()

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
