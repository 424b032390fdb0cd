"""What a codec is: the step from requests to a model's input tensors, and from its output tensors to results."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from inferstream.config.models import ModelConfig
from inferstream.errors import Interruption, SetupError
from inferstream.schemas.batch import Content, Requests, Row
from inferstream.schemas.columns import Rows, pick
from inferstream.schemas.encoding import DECODE, UNREADABLE, as_parsed, decoders
from inferstream.schemas.footprint import COPIES, check_size, largest_request
from inferstream.schemas.inputs import NoParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Failure, Rejected, failure_from
from inferstream.schemas.names import explain, unknown
from inferstream.schemas.signature import Shape, Signature
from inferstream.schemas.tensor import DTYPES, Array

log = logging.getLogger(__name__)

Tensors = dict[str, Array]
Allocate = Callable[[Shape, np.dtype[Any]], Array]
"""Like `numpy.empty`, but where it can it gives memory that Triton reads without a copy. It lasts for one batch."""
Load = Callable[[str], bytes]
"""Gives the content behind a `sha256:` reference or a URL. The first call raises; `encode` runs again when it can."""


class Misfit(SetupError):
    """The model's signature is not one that the codec can serve."""


class Sample(Struct):
    """One request, encoded."""

    tensors: Tensors
    """The model's inputs, without a batch axis unless `rows` is given."""
    context: Any = None
    """Whatever `decode` will need to know, such as the parameters or the size of the picture."""
    rows: int | None = None
    unreserved: int = 0
    """The bytes of `tensors` that neither the request's record nor `request_bytes` accounts for."""


class Call(Struct):
    """The requests that share one call to the model."""

    rows: Rows
    """Where they are in their batch."""
    inputs: Tensors
    samples: Sequence[Sample]
    are_json: Sequence[bool]
    """The encoding of each one's reply."""


class Refusal(NamedTuple):
    """A request that cannot be encoded."""

    row: int
    failure: Failure


class Lack(NamedTuple):
    """A request that names content which has yet to be fetched."""

    row: int
    address: str


class Decoded(NamedTuple):
    """For each request of a call, its output or a `Failure`, and the bytes of memory that this holds."""

    outputs: Sequence[object]
    sizes: Sequence[int]


class _NotFetched(Interruption):
    """Sets a request aside until the content at the address that it carries has arrived."""


class Codec(ABC):
    """Subclasses give `Input`, `encode` and `decode`; the other methods are there to be overridden for speed.

    Methods are called from several threads at once. An exception fails only the request that it was raised for: a
    ValueError as the request's own fault, `Rejected` with any code, and any other as the operator's, and retryable.
    """

    Input: Any = Any
    """The type of a request's `input`, as msgspec understands types."""
    Params: Any = NoParams
    """A Struct of the parameters that a request may set, with their defaults and ranges."""
    concurrency: int = 3
    """Batches under way at once: one being prepared, one running and one being decoded."""
    class_counts: Mapping[str, int] = {}
    """The outputs to ask Triton's classification extension for, with the number of classes."""
    can_prepare: bool = False
    """Whether `prepare` does anything."""
    copies_outputs: bool = True
    """Whether `decode` gets copies. If not it gets views, which it must neither change nor return."""

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        """Raises `Misfit` for a model that it cannot serve, and `SetupError` for a wrong configuration."""
        self.config, self.model, self.limits = config, model, limits
        self.batch_rows = 1 if model.decoupled else max(model.max_batch, 1)
        """The most rows in one call."""
        self.window = self.batch_rows
        """How many requests `encode_batch` is offered at once. More than a batch lets it group them better."""
        self.row_bytes = sum(s.fixed_elements * DTYPES[s.datatype].itemsize for s in model.inputs + model.outputs)
        """The least that the tensors of one row take."""
        self.request_bytes = self.row_bytes
        """The memory that one request needs while it is worked on, beside what grows with its record."""
        self._read_input = decoders(self.Input)
        self._default_params = self._read_defaults(config)

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """Raises `SetupError`, beginning with the key, for a mistake that shows without the model."""
        cls._read_defaults(config)

    @classmethod
    def _read_defaults(cls, config: ModelConfig) -> Any:
        try:
            return msgspec.convert(config.params, cls.Params)
        except msgspec.ValidationError as error:
            raise SetupError(f"params: {explain(error, 'parameter', cls.Params)}") from error

    @abstractmethod
    def encode(self, input: Any, params: Any, load: Load) -> Sample:
        """Turns one request into tensors."""

    @abstractmethod
    def decode(self, outputs: Tensors, context: Any) -> Any:
        """Turns one request's part of the model's outputs into its `output`, in which an array becomes a tensor.

        The arrays are the request's own, and may be returned as they are.
        """

    def decode_stream(self, responses: Iterator[Tensors], context: Any, emit: Callable[[Any], None]) -> Any:
        """`decode` for a decoupled model, which answers any number of times. `emit` sends a partial reply."""
        first, second = next(responses, None), next(responses, None)
        if first is None or second is not None:
            raise ValueError("this task needs exactly one response from a decoupled model")
        return _required(self.decode(first, context))

    def is_repeatable(self, request: Row) -> bool:
        """Whether the same request would get the same result again, so that it may be cached."""
        return True

    def group(self, samples: list[Sample]) -> Iterable[list[int]]:
        """Says, by index, which samples may share a call: those with equal shapes, up to the batch limit."""
        filling: dict[Any, tuple[list[int], int]] = {}
        most_rows = min(self.batch_rows, largest_request(self.limits) // COPIES // max(self.row_bytes, 1))
        for index, sample in enumerate(samples):
            axis, rows = (0, 1) if sample.rows is None else (1, sample.rows)
            shapes = tuple([(name, tensor.shape[axis:]) for name, tensor in sample.tensors.items()])
            indexes, total = filling.get(shapes) or ([], 0)
            if indexes and total + rows > most_rows:
                yield indexes
                indexes, total = [], 0
            indexes.append(index)
            filling[shapes] = indexes, total + rows
        yield from (indexes for indexes, _ in filling.values())

    def stack(self, samples: list[Sample], allocate: Allocate) -> Tensors:
        """Joins one group into the model's inputs."""
        if not self.model.max_batch:
            return samples[0].tensors
        inputs = {}
        for name in samples[0].tensors:
            parts = [sample.tensors[name][None] if sample.rows is None else sample.tensors[name] for sample in samples]
            joined = allocate((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
            inputs[name] = np.concatenate(parts, out=joined)
        return inputs

    def prepare(self, requests: Requests) -> Requests:
        """Does quick work of `encode_batch` ahead, on the thread that has just read a full batch. See `can_prepare`."""
        return requests

    def encode_batch(self, requests: Requests, allocate: Allocate) -> Iterator[Call | Refusal | Lack]:
        """Yields the calls that answer `requests`, and says why any is in none. It adapts `encode` to batches."""
        return self._encode_each(requests, range(len(requests)), allocate)

    def decode_batch(self, call: Call, outputs: Tensors, sizes: Sequence[int]) -> Decoded:
        """Adapts `decode` to batches. `sizes` are each request's share of `outputs`.

        The memory of `outputs` is reused, so no result may be a view of it.
        """
        results, start = [], 0
        for sample in call.samples:
            rows = start if sample.rows is None else slice(start, start + sample.rows)
            start += sample.rows or 1
            try:
                own = {name: out[rows, ...] for name, out in outputs.items()} if self.model.max_batch else outputs
                if self.copies_outputs:
                    own = {name: out.copy() for name, out in own.items()}
                result = _required(self.decode(own, sample.context))
            except BaseException as error:
                result = failure_from(error, "invalid_output")
            results.append(result)
        return Decoded(results, sizes)

    def _encode_each(self, requests: Requests, rows: Rows, allocate: Allocate) -> Iterator[Call | Refusal | Lack]:
        samples: dict[int, Sample] = {}
        unreserved = 0
        is_checked = self.config.codec and type(self).stack is Codec.stack  # Another `stack` may convert.
        for row in rows:
            is_json, load = requests.are_json[row], partial(_load, requests.contents[row])
            try:
                input, params = self._input(requests.inputs[row], is_json), self._params(requests.params[row], is_json)
                sample = self.encode(input, params, load)
                if is_checked:
                    _check_sample(sample, self.model)
                if sample.rows:
                    check_size(f"the tensors of {sample.rows} rows", COPIES * sample.rows * self.row_bytes, self.limits)
                samples[row] = sample
                unreserved += sample.unreserved
                left_out: Refusal | Lack | None = None
            except _NotFetched as interruption:
                left_out = Lack(row, interruption.args[0])
            except BaseException as error:
                left_out = Refusal(row, failure_from(error, "invalid_input"))
            if left_out:
                yield left_out
            if unreserved > self.limits.memory // 64:
                yield from self._calls(requests, samples, allocate)
                samples, unreserved = {}, 0
        yield from self._calls(requests, samples, allocate)

    def _calls(self, requests: Requests, samples_by_row: dict[int, Sample], allocate: Allocate) -> Iterator[Call]:
        rows, samples = list(samples_by_row), list(samples_by_row.values())
        for indexes in self.group(samples):
            own_rows, own_samples = pick(rows, indexes), [samples[index] for index in indexes]
            yield Call(own_rows, self.stack(own_samples, allocate), own_samples, pick(requests.are_json, own_rows))

    def _input(self, input: object, is_json: bool) -> Any:
        try:
            if isinstance(input, Raw):
                return self._read_input[is_json](input)
            return msgspec.convert(self._parsed(input, is_json), self.Input)
        except (*UNREADABLE, TypeError) as error:
            raise ValueError(f"input: {explain(error, 'field', self.Input)}") from None

    def _parsed(self, input: object, is_json: bool) -> object:
        """An input that a format has parsed. A user's codec gets what a request would give it, such as base64 text."""
        return as_parsed(input, is_json=is_json and bool(self.config.codec))

    def _params(self, params: Raw, is_json: bool) -> Any:
        if not params:
            return self._default_params
        try:
            given = msgspec.convert(DECODE[is_json](params), dict[str, Any] | None)
            return msgspec.convert(self.config.params | (given or {}), self.Params)
        except UNREADABLE as error:
            raise ValueError(f"params: {explain(error, 'parameter', self.Params)}") from None


def _slip(message: str) -> Rejected:
    """A codec's mistake, in words of ours. It is the operator's to mend."""
    log.error("A codec is at fault: %s", message)
    return Rejected("inference_failed", message, retryable=True)


def _required(output: object) -> object:
    if output is None:
        raise _slip("`decode` returned None; it must return the reply's output")
    return output


def _check_sample(sample: object, model: Signature) -> None:
    """Refuses what would fail, or change the datatype of, the whole batch that it joined."""
    if not (isinstance(sample, Sample) and isinstance(sample.tensors, dict)):
        raise _slip("`encode` must return Sample({name: array})")
    datatypes = {spec.name: spec.datatype for spec in model.inputs}
    for name, tensor in sample.tensors.items():
        if name not in datatypes:
            raise _slip(f"`encode` gave an {unknown('input', name, datatypes)}")
        is_array, wanted = isinstance(tensor, np.ndarray | np.generic), DTYPES[datatypes[name]]
        if not is_array or tensor.dtype != wanted:
            given = tensor.dtype if is_array else type(tensor).__name__
            raise _slip(f"`encode` gave {name!r} as {given}; the model takes a NumPy array of {wanted}")


def _load(content: Content | None, address: str) -> bytes:
    if content is None or address not in content.files:
        raise _NotFetched(address)
    return content.files[address]
