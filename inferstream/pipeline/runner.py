"""Runs requests on one version of a model: encode, call Triton, decode."""

import logging
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from msgspec import Raw

from inferstream.codecs.base import Call, Codec, Decoded, Lack, Refusal, Tensors
from inferstream.errors import Interruption
from inferstream.pipeline.faults import Fault, Health, Setback
from inferstream.pipeline.results import Answer, Results
from inferstream.pipeline.slot import Slot
from inferstream.pipeline.witness import Witness
from inferstream.schemas.batch import Outcome, Row
from inferstream.schemas.columns import Rows, pick
from inferstream.schemas.footprint import COPIES, check_parse_size, check_size, largest_unchecked, too_large
from inferstream.schemas.messages import Failure, Rejected, failure_from
from inferstream.schemas.tensor import size_of_tensors
from inferstream.telemetry import metrics, tracing, watchdog
from inferstream.triton import errors
from inferstream.triton.endpoint import Endpoint, Metadata, Target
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


class _Response(NamedTuple):
    decoded: Decoded
    version: str
    arrived_at: float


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

    def run(self, results: Results, rows: Rows, slot: Slot) -> list[Setback[int]]:
        """Tries each of `rows` once, or until `slot` is full. What becomes of it is in `results`, or in a setback."""
        setbacks: list[Setback[int]] = []
        rows = self._parsable(results, rows, slot)
        with self.endpoint.lease() as lease:
            began = time.perf_counter()
            try:
                watchdog.beat(self._codec_name)
                for step in self.codec.encode_batch(results.requests.take(rows), lease.allocate):
                    if isinstance(step, Refusal):
                        results.failures[rows[step.row]] = step.failure
                        continue
                    if isinstance(step, Lack):
                        results.lacking[rows[step.row]] = step.address
                        continue
                    own = pick(rows, step.rows)
                    try:
                        self._answer(step, results, own, lease, slot, began)
                    except errors.Unavailable as error:
                        lease.release(is_reusable=False)
                        return [self._setback(results.untried(rows), error)]  # Each further call could take as long.
                    except (TritonError, Rejected) as error:
                        setbacks.append(self._setback(own, error))
                    if slot.is_full:
                        break
                    lease.release()
                    began = time.perf_counter()
            except Interruption:
                raise
            except BaseException as error:  # A codec's fault in work on a whole batch.
                left = results.untried(rows)
                return [self._setback(left, error)] if left else []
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
        witness = self._witness.get(signature)
        if witness is None:
            return Health.UNPROVEN
        produced, results = slot.produced, Results(witness)
        faults = [setback.fault for setback in self.run(results, range(1), slot)]
        slot.produced = produced
        if not faults or Fault.LOCAL in faults:
            return Health.WORKS if results.answers else Health.UNPROVEN
        if Fault.BUSY in faults:
            return Health.BUSY
        self._witness.has_failed = True
        return Health.HUNG if Fault.TIMED_OUT in faults else Health.SICK

    def _parsable(self, results: Results, rows: Rows, slot: Slot) -> Rows:
        """Fails the rows that would take too much memory to parse, and makes room for the largest of the others."""
        requests, limits = results.requests, self.codec.limits
        sizes, unchecked, needed = requests.sizes_with_content(), largest_unchecked(limits), 0
        if max(pick(sizes, rows), default=0) <= unchecked:
            return rows
        for row in rows:
            parts = [part for part in (requests.inputs[row], requests.params[row]) if isinstance(part, Raw)]
            try:
                if isinstance(requests.inputs[row], Raw) or requests.contents[row]:
                    check_size("the copies of the request", (COPIES - 1) * sizes[row], limits)
                needed = max(needed, sum(check_parse_size(part, requests.are_json[row], limits) for part in parts))
            except Rejected as rejection:
                results.failures[row] = rejection.failure
        slot.reserve(needed)
        return [row for row in rows if row not in results.failures]

    def _answer(self, call: Call, results: Results, rows: Rows, lease: Lease, slot: Slot, began: float) -> None:
        """`rows` are those of `call` in `results`."""
        shapes = {name: array.shape for name, array in call.inputs.items()}
        if complaint := self.codec.model.out_of_bounds(shapes):
            raise Rejected("invalid_input", complaint)
        watchdog.rest()
        tensor_rows = next(iter(shapes.values()))[0] if self.codec.model.max_batch and shapes else 1
        if tensor_rows > len(rows):  # The estimate was for one row each.
            slot.reserve(COPIES * tensor_rows * self.codec.row_bytes)
        encoded, called_at, first = time.perf_counter(), time.monotonic(), results.requests[rows[0]]
        trace = tracing.begin(results.requests, rows, began, encoded)
        metadata, inferred, version = trace.metadata if trace else (), None, ""
        try:
            if self.target.signature.decoupled:
                decoded, version, inferred = self._stream(call, first, slot, metadata)
            else:
                decoded, version, inferred = self._infer(call, tensor_rows, lease, slot, metadata)
        finally:
            watchdog.beat(self._codec_name)
            if trace:
                results.traced_headers |= trace.end(inferred, version)
        results.add(Answer(rows, decoded.outputs, decoded.sizes, version))
        self._on_answer(called_at)
        self._witness.offer(self.target.signature, first)
        metrics.called(self._model, len(rows))
        metrics.spent("encode", encoded - began, self._model)
        metrics.spent("infer", inferred - encoded, self._model)
        metrics.spent("decode", time.perf_counter() - inferred, self._model)

    def _infer(self, call: Call, tensor_rows: int, lease: Lease, slot: Slot, metadata: Metadata) -> _Response:
        room = None if self._has_fixed_answers else _Room(slot, self._answer_bytes)
        if room:
            room.extend(room.expected)
        with slot.waiting():
            version, outputs = self.endpoint.infer(self.target, call.inputs, lease, metadata, room)
            slot.responses += 1
        inferred = time.perf_counter()
        self._confirm(version)
        watchdog.beat(self._codec_name)
        size = size_of_tensors(outputs)
        self._answer_bytes = max(size, self._answer_bytes * 3 // 4)
        row_size = size // max(tensor_rows, len(call.rows))
        if tensor_rows > len(call.rows):
            sizes = [row_size * (sample.rows or 1) for sample in call.samples]
        else:
            sizes = [row_size] * len(call.rows)
        decoded = self.codec.decode_batch(call, outputs, sizes)
        if self.codec.copies_outputs:  # The others keep little of them.
            slot.produced += size
        return _Response(decoded, version, inferred)

    def _stream(self, call: Call, request: Row, slot: Slot, metadata: Metadata) -> _Response:
        (sample,), sequence = call.samples, count()
        version, size = "", 0

        def responses() -> Iterator[Tensors]:
            nonlocal version, size
            stream = self.endpoint.stream(self.target, call.inputs, metadata)
            while True:
                with slot.waiting():
                    response = next(stream, None)
                    slot.responses += 1
                if response is None:
                    return
                self._confirm(response.version)
                version, size = response.version, max(size, size_of_tensors(response.outputs))
                yield response.outputs

        def emit(output: object) -> None:
            if request.ticket:
                request.ticket.sink.partial(Outcome(request, output, None, version), next(sequence))

        try:
            output = self.codec.decode_stream(responses(), sample.context, emit)
        except TritonError:
            raise
        except BaseException as error:
            output = failure_from(error, "invalid_output")
        return _Response(Decoded([output], [size]), version, time.perf_counter())

    def _confirm(self, version: str) -> None:
        """Triton's latest version can change between two calls, and with it what the codec should have asked for."""
        if version != self._confirmed_version:
            if self.endpoint.signature(self.target.name, version) != self.target.signature:
                raise errors.Unavailable(f"version {version} has another signature")
            self._confirmed_version = version

    def _setback(self, rows: Rows, error: BaseException) -> Setback[int]:
        """It keeps nothing of `error`, whose traceback would keep the whole batch in memory."""
        if not isinstance(error, TritonError):
            return Setback(rows, Fault.LOCAL, failure_from(error, "inference_failed"))
        log.debug("A call to model %s failed: %s", self._model, str(error))  # Triton's words may quote an input.
        return Setback(rows, *self._explain(error))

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
