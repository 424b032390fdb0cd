"""What a codec is: the step from requests to a model's input tensors, and from its output tensors to results."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from inferstream.errors import Interruption, SetupError
from inferstream.schemas.config import Limits
from inferstream.schemas.encoding import DECODE, UNREADABLE, decoders
from inferstream.schemas.footprint import COPIES, check_size, largest_request
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Rejected, failure_from
from inferstream.schemas.model_config import ModelConfig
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


class Batch(Struct):
    """The requests of one call to the model."""

    jobs: list[Job]
    samples: list[Sample]
    inputs: Tensors

    @property
    def rows(self) -> list[int]:
        """The rows of each sample."""
        return [sample.rows or 1 for sample in self.samples]


class NoParams(Struct, forbid_unknown_fields=True):
    pass


class _NotFetched(Interruption):
    """Sets a request aside until its content has arrived."""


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
    copies_outputs: bool = True
    """Whether `decode` gets copies. If not it gets views, which it must neither change nor return."""

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        """Raises `Misfit` for a model that it cannot serve, and `SetupError` for a wrong configuration."""
        self.config, self.model, self.limits = config, model, limits
        self.batch_rows = 1 if model.decoupled else max(model.max_batch, 1)
        """The most rows in one call."""
        self.window = self.batch_rows
        """How many requests `batches` is offered at once. More than a batch lets it group them better."""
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
        return self.decode(first, context)

    def is_repeatable(self, job: Job) -> bool:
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

    def batches(self, jobs: list[Job], allocate: Allocate) -> Iterator[Batch]:
        """Yields the calls that answer `jobs`. A job that is in none has failed, or waits for content."""
        encoded, samples, unreserved = [], [], 0
        is_checked = self.config.codec and type(self).stack is Codec.stack  # Another `stack` may convert.
        for job in jobs:
            try:
                sample = self.encode(self._input(job), self._params(job), partial(_load, job))
                if is_checked:
                    _check_sample(sample, self.model)
                if sample.rows:
                    check_size(f"the tensors of {sample.rows} rows", COPIES * sample.rows * self.row_bytes, self.limits)
                samples.append(sample)
                encoded.append(job)
                unreserved += sample.unreserved
            except _NotFetched:
                continue
            except BaseException as error:
                job.outcome = failure_from(error, "invalid_input")
            if unreserved > self.limits.memory // 64:
                yield from self._grouped(encoded, samples, allocate)
                encoded, samples, unreserved = [], [], 0
        yield from self._grouped(encoded, samples, allocate)

    def _grouped(self, jobs: list[Job], samples: list[Sample], allocate: Allocate) -> Iterator[Batch]:
        for indexes in self.group(samples):
            group = [samples[index] for index in indexes]
            yield Batch([jobs[index] for index in indexes], group, self.stack(group, allocate))

    def finish(self, batch: Batch, outputs: Tensors) -> None:
        """Gives each job its outcome. The memory of `outputs` is reused, so no outcome may be a view of it."""
        start = 0
        for job, sample in zip(batch.jobs, batch.samples, strict=True):
            rows = start if sample.rows is None else slice(start, start + sample.rows)
            start += sample.rows or 1
            try:
                own = {name: out[rows, ...] for name, out in outputs.items()} if self.model.max_batch else outputs
                if self.copies_outputs:
                    own = {name: out.copy() for name, out in own.items()}
                job.outcome = self.decode(own, sample.context)
                if job.outcome is None:
                    raise _slip("`decode` returned None; it must return the reply's output")
            except BaseException as error:
                job.outcome = failure_from(error, "invalid_output")

    def _input(self, job: Job) -> Any:
        try:
            return self._read_input[job.is_json](job.request.input)
        except UNREADABLE as error:
            raise ValueError(f"input: {explain(error, 'field', self.Input)}") from None

    def _params(self, job: Job) -> Any:
        if not job.request.params:
            return self._default_params
        try:
            given = msgspec.convert(DECODE[job.is_json](job.request.params), dict[str, Any] | None)
            return msgspec.convert(self.config.params | (given or {}), self.Params)
        except UNREADABLE as error:
            raise ValueError(f"params: {explain(error, 'parameter', self.Params)}") from None


def _slip(message: str) -> Rejected:
    """A codec's mistake, in words of ours. It is the operator's to mend."""
    log.error("A codec is at fault: %s", message)
    return Rejected("inference_failed", message, retryable=True)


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


def _load(job: Job, address: str) -> bytes:
    job.content = job.content or {}
    content = job.content.setdefault(address, None)
    if content is None:
        raise _NotFetched
    return content
