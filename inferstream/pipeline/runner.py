"""Runs requests on one version of a model: encode, call Triton, decode."""

import logging
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from inferstream.codecs.base import Batch, Codec, Tensors
from inferstream.errors import Interruption
from inferstream.pipeline.faults import Fault, Health, Setback
from inferstream.pipeline.slot import Slot
from inferstream.pipeline.witness import Witness
from inferstream.schemas.footprint import COPIES, check_parse_size, check_size, largest_unchecked, too_large
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected, failure_from
from inferstream.telemetry import metrics, tracing, watchdog
from inferstream.triton import errors
from inferstream.triton.endpoint import Endpoint, Metadata, Target, size_of_tensors
from inferstream.triton.errors import TritonError, for_callers
from inferstream.triton.shared_memory import Lease

log = logging.getLogger(__name__)

_WAITS: dict[type, Fault] = {errors.Busy: Fault.BUSY, errors.TimedOut: Fault.TIMED_OUT}


class _Room(NamedTuple):
    """The memory for an answer whose size the signature does not give."""

    slot: Slot
    expected: int

    def extend(self, size: int) -> None:
        self.slot.reserve(COPIES * size)


class Runner:
    """It lasts for as long as the model keeps its signature. Its methods raise only `Abandoned`."""

    def __init__(
        self,
        model: str,
        endpoint: Endpoint,
        target: Target,
        codec: Codec,
        witness: Witness,
        on_answer: Callable[[float], None],
    ) -> None:
        """`on_answer` is told when each call that succeeds began."""
        self.endpoint, self.target, self.codec = endpoint, target, codec
        self.checked_at = time.monotonic()
        """When Triton last confirmed the signature."""
        self._model, self._codec_name = model, f"the codec of model {model}"
        self._witness, self._on_answer = witness, on_answer
        self._confirmed_version = target.version
        self._has_fixed_answers = all(spec.is_fixed for spec in target.outputs)
        self._answer_bytes = 0

    def run(self, jobs: list[Job], slot: Slot) -> list[Setback[Job]]:
        """Tries each job once, or until `slot` is full. Otherwise one with no outcome or setback lacks content."""
        setbacks: list[Setback[Job]] = []
        jobs = self._parsable(jobs, slot)
        with self.endpoint.lease() as lease:
            began = time.perf_counter()
            try:
                watchdog.beat(self._codec_name)
                for batch in self.codec.batches(jobs, lease.allocate):
                    try:
                        self._answer(batch, lease, slot, began)
                    except errors.Unavailable as error:
                        lease.release(is_reusable=False)
                        return [self._setback(_untried(jobs), error)]  # Each further call could take as long.
                    except (TritonError, Rejected) as error:
                        setbacks.append(self._setback(batch.jobs, error))
                    if slot.is_full:
                        break
                    lease.release()
                    began = time.perf_counter()
            except Interruption:
                raise
            except BaseException as error:  # A codec's fault in work on a whole batch.
                return [self._setback(left, error)] if (left := _untried(jobs)) else []
            finally:
                watchdog.rest()
        return setbacks

    def probe(self, slot: Slot) -> Health:
        name, version, signature = self.target.name, self.target.version, self.target.signature
        try:
            if not self.endpoint.is_ready(name, version) or self.endpoint.signature(name, version) != signature:
                return Health.DOWN
        except TritonError:
            return Health.DOWN
        witness = self._witness.copy(signature)
        if witness is None:
            return Health.UNPROVEN
        produced = slot.produced
        faults = [setback.fault for setback in self.run([witness], slot)]
        slot.produced = produced
        if not faults or Fault.LOCAL in faults:
            return Health.WORKS if witness.version else Health.UNPROVEN
        if Fault.BUSY in faults:
            return Health.BUSY
        self._witness.has_failed = True
        return Health.HUNG if Fault.TIMED_OUT in faults else Health.SICK

    def _parsable(self, jobs: list[Job], slot: Slot) -> list[Job]:
        """Fails the jobs that would take too much memory to parse, and makes room for the largest of the others."""
        limits = self.codec.limits
        unchecked, needed = largest_unchecked(limits), 0
        large = [job for job in jobs if job.size > unchecked]
        for job in large:
            try:
                check_size("the copies of the request", (COPIES - 1) * job.size, limits)
                parts = job.request.input, job.request.params
                needed = max(needed, sum(check_parse_size(part, job.is_json, limits) for part in parts))
            except Rejected as rejection:
                job.outcome = rejection.failure
        slot.reserve(needed)
        return [job for job in jobs if job.outcome is None] if large else jobs

    def _answer(self, batch: Batch, lease: Lease, slot: Slot, began: float) -> None:
        shapes = {name: array.shape for name, array in batch.inputs.items()}
        if complaint := self.codec.model.out_of_bounds(shapes):
            raise Rejected("invalid_input", complaint)
        watchdog.rest()
        if (rows := sum(batch.rows)) > len(batch.jobs):  # The estimate was for one row each.
            slot.reserve(COPIES * rows * self.codec.row_bytes)
        encoded, called_at = time.perf_counter(), time.monotonic()
        trace, inferred = tracing.begin(batch.jobs, began, encoded), None
        try:
            call = self._stream if self.target.signature.decoupled else self._infer
            inferred = call(batch, lease, slot, trace.metadata if trace else ())
        finally:
            watchdog.beat(self._codec_name)
            if trace:
                trace.end(inferred)
        self._on_answer(called_at)
        self._witness.offer(self.target.signature, batch.jobs[0])
        metrics.called(self._model, len(batch.jobs))
        metrics.spent("encode", encoded - began, self._model)
        metrics.spent("infer", inferred - encoded, self._model)
        metrics.spent("decode", time.perf_counter() - inferred, self._model)

    def _infer(self, batch: Batch, lease: Lease, slot: Slot, metadata: Metadata) -> float:
        """Gives the jobs their outcomes, and returns when Triton answered. So does `_stream`."""
        room = None if self._has_fixed_answers else _Room(slot, self._answer_bytes)
        if room:
            room.extend(room.expected)
        with slot.waiting():
            version, outputs = self.endpoint.infer(self.target, batch.inputs, lease, metadata, room)
            slot.responses += 1
        inferred = time.perf_counter()
        self._confirm(version)
        watchdog.beat(self._codec_name)
        size, rows = size_of_tensors(outputs), batch.rows
        self._answer_bytes = max(size, self._answer_bytes * 3 // 4)
        row_size = size // (sum(rows) or len(batch.jobs))
        for job in batch.jobs:
            job.version = version
            job.outcome_size = row_size
        for job, own in zip(batch.jobs, rows, strict=False):
            job.outcome_size *= own
        self.codec.finish(batch, outputs)
        if self.codec.copies_outputs:  # The others keep little of them.
            slot.produced += size
        return inferred

    def _stream(self, batch: Batch, lease: Lease, slot: Slot, metadata: Metadata) -> float:
        (job,), (sample,), sequence = batch.jobs, batch.samples, count()

        def responses() -> Iterator[Tensors]:
            stream = self.endpoint.stream(self.target, batch.inputs, metadata)
            while True:
                with slot.waiting():
                    response = next(stream, None)
                    slot.responses += 1
                if response is None:
                    return
                self._confirm(response.version)
                job.version = response.version
                job.outcome_size = max(job.outcome_size, size_of_tensors(response.outputs))
                yield response.outputs

        def emit(output: object) -> None:
            if job.sink:
                job.sink.partial(job, next(sequence), output)

        try:
            job.outcome = self.codec.decode_stream(responses(), sample.context, emit)
        except TritonError:
            raise
        except BaseException as error:
            job.outcome = failure_from(error, "invalid_output")
        return time.perf_counter()

    def _confirm(self, version: str) -> None:
        """Triton's latest version can change between two calls, and with it what the codec should have asked for."""
        if version != self._confirmed_version:
            if self.endpoint.signature(self.target.name, version) != self.target.signature:
                raise errors.Unavailable(f"version {version} has another signature")
            self._confirmed_version = version

    def _setback(self, jobs: list[Job], error: BaseException) -> Setback[Job]:
        """It keeps nothing of `error`, whose traceback would keep the whole batch in memory."""
        if not isinstance(error, TritonError):
            return Setback(jobs, Fault.LOCAL, failure_from(error, "inference_failed"))
        log.debug("A call to model %s failed: %s", self._model, str(error))  # Triton's words may quote an input.
        return Setback(jobs, *self._explain(error))

    def _explain(self, error: TritonError) -> tuple[Fault, Failure]:
        reason = for_callers(str(error))
        match error:
            case errors.TooLarge():
                return Fault.LOCAL, too_large(reason, self.codec.limits).failure
            case errors.Refused():
                return Fault.REFUSED, Rejected("invalid_input", f"the model refused the input: {reason}").failure
            case errors.BadOutput():
                return Fault.REFUSED, Rejected("invalid_output", reason).failure
            case errors.Unavailable():
                return _WAITS.get(type(error), Fault.TEMPORARY), Rejected("model_unavailable", reason).failure
            case _:
                return Fault.FAILED, Rejected("inference_failed", reason).failure


def _untried(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.outcome is None and not job.lacks_content]
