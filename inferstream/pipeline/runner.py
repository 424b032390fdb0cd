"""Runs requests on one version of a model: encode, call Triton, decode."""

import time
from collections.abc import Iterator
from itertools import count

from inferstream.codecs.base import Batch, Codec, Tensors
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected, failure_from
from inferstream.telemetry import metrics, tracing, watchdog
from inferstream.triton.endpoint import Endpoint, Metadata, Target
from inferstream.triton.errors import BadOutput, Refused, TritonError, Unavailable
from inferstream.triton.shared_memory import Lease

Setback = tuple[list[Job], Exception]
"""Jobs that failed together, so that it is not yet known which of them is at fault."""

_LARGEST_WITNESS = 2**20


class Runner:
    def __init__(self, model: str, endpoint: Endpoint, target: Target, codec: Codec) -> None:
        self.endpoint, self.target, self.codec = endpoint, target, codec
        self.checked_at = time.monotonic()
        """When Triton last confirmed the signature."""
        self.witness: Job | None = None
        """A request that succeeded. Whether it still does tells a bad request from a sick server."""
        self._model, self._codec_name = model, f"the codec of model {model}"

    def run(self, jobs: list[Job]) -> list[Setback]:
        """Tries each job once. Raises `Unavailable`; a job with no outcome and in no setback waits for content."""
        setbacks: list[Setback] = []
        with self.endpoint.lease() as lease:
            began = time.perf_counter()
            try:
                watchdog.beat(self._codec_name)
                for batch in self.codec.batches(jobs, lease.allocate):
                    try:
                        self._answer(batch, lease, began)
                    except Unavailable:
                        raise
                    except (TritonError, Rejected) as error:
                        setbacks.append((batch.jobs, error.with_traceback(None)))
                    lease.release()
                    began = time.perf_counter()
            except Unavailable:
                raise
            except Exception as error:  # A codec's fault in work on a whole batch.
                return [([job for job in jobs if job.outcome is None], error)]
            finally:
                watchdog.rest()
        return setbacks

    def _answer(self, batch: Batch, lease: Lease, began: float) -> None:
        shapes = {name: array.shape for name, array in batch.inputs.items()}
        if complaint := self.codec.model.out_of_bounds(shapes):
            raise Rejected("invalid_input", complaint)
        encoded = time.perf_counter()
        trace, inferred = tracing.begin(batch.jobs, began, encoded), None
        try:
            call = self._stream if self.target.signature.decoupled else self._infer
            watchdog.rest()
            inferred = call(batch, lease, trace.metadata if trace else ())
        finally:
            watchdog.beat(self._codec_name)
            if trace:
                trace.end(inferred)
        if (first := batch.jobs[0]).size <= _LARGEST_WITNESS:
            self.witness = Job(first.request, first.is_json, first.size, first.model, content=first.content)
        metrics.called(self._model, len(batch.jobs))
        metrics.spent("encode", encoded - began, self._model)
        metrics.spent("infer", inferred - encoded, self._model)
        metrics.spent("decode", time.perf_counter() - inferred, self._model)

    def _infer(self, batch: Batch, lease: Lease, metadata: Metadata) -> float:
        """Gives the jobs their outcomes, and returns when Triton answered. So does `_stream`."""
        version, outputs = self.endpoint.infer(self.target, batch.inputs, lease, metadata)
        inferred = time.perf_counter()
        watchdog.beat(self._codec_name)
        self.codec.finish(batch, outputs)
        size = _size(outputs) // len(batch.jobs)
        for job in batch.jobs:
            job.version = version
            job.outcome_size = size
        return inferred

    def _stream(self, batch: Batch, lease: Lease, metadata: Metadata) -> float:
        (job,), (sample,), sequence = batch.jobs, batch.samples, count()

        def responses() -> Iterator[Tensors]:
            for version, outputs in self.endpoint.stream(self.target, batch.inputs, metadata):
                job.version = version
                job.outcome_size = max(job.outcome_size, _size(outputs))
                yield outputs

        def emit(output: object) -> None:
            if job.sink:
                job.sink.partial(job, next(sequence), output)

        try:
            job.outcome = self.codec.decode_stream(responses(), sample.context, emit)
        except TritonError:
            raise
        except Exception as error:
            job.outcome = failure_from(error, "invalid_output")
        return time.perf_counter()


def failure_for(error: Exception) -> Failure:
    """The outcome of a request that alone caused `error`."""
    if isinstance(error, Refused):
        return Rejected("invalid_input", f"the model refused the input: {error}").failure
    if isinstance(error, BadOutput):
        return Rejected("invalid_output", str(error)).failure
    if isinstance(error, TritonError):
        return Rejected("inference_failed", str(error)).failure
    return failure_from(error, "inference_failed")


def _size(outputs: Tensors) -> int:
    return sum(array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0) for array in outputs.values())
