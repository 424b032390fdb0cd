"""HTTP calls as a source and a sink of the pipeline."""

import asyncio
import io
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from aiohttp import web
from msgspec.structs import replace

from inferstream.config.tables import Config
from inferstream.pipeline import Pipeline
from inferstream.schemas.batch import Outcome, Outcomes, Requests, Row
from inferstream.schemas.footprint import too_large
from inferstream.schemas.messages import Failure, Rejected
from inferstream.telemetry.logs import redact
from inferstream.web.responses import PIECE, Responses

_SWEEP_SECONDS = 0.25

OVERLOADED = Failure("model_unavailable", "the worker has as many requests as its memory holds", retryable=True)


class Overloaded(Rejected):
    def __init__(self) -> None:
        self.failure = OVERLOADED


@dataclass(eq=False, slots=True)
class _Call:
    """The ticket of a request that came over HTTP."""

    sink: "Calls"
    http: web.Request
    outcome: asyncio.Future[Outcome]


class Calls:
    """The calls that arrive in one turn of the event loop are submitted together, and so share a batch."""

    def __init__(self, config: Config, pipeline: Pipeline, responses: Responses) -> None:
        self._pipeline, self._patience, self._limits = pipeline, config.web.wait, config.limits
        self._responses = responses
        self._loop = asyncio.get_running_loop()
        self._arrived: dict[str, list[Row]] = defaultdict(list)
        self._open: set[_Call] = set()
        self._sweeper: asyncio.TimerHandle | None = None
        self._receiving = 0
        """The bytes of the bodies that are still coming in."""
        self._held: Counter[str] = Counter()
        """The bytes of the calls that are open, by model."""

    async def body(self, request: web.Request, copies: int = 1) -> bytes:
        """Reads a body within the limits of size, time and memory, or raises `Rejected`.

        `copies` is how many times its size it will take to decode.
        """
        stream, largest = request.content, min(self._limits.record, self._limits.memory // 2 // copies)
        if stream.is_eof() and stream.total_bytes <= largest and "Content-Encoding" not in request.headers:
            return stream.read_nowait()
        pieces, size = io.BytesIO(), 0  # To join a list would take twice the memory.
        try:
            async with asyncio.timeout(self._patience):
                while max(size, request.content_length or 0) <= largest:
                    if not (piece := await stream.readany()):
                        return pieces.getvalue()
                    if self._receiving > max(size, self._pipeline.budget.requests.size // 2):
                        raise Overloaded
                    pieces.write(piece)
                    size += len(piece)
                    self._receiving += len(piece)
        except TimeoutError:
            raise Rejected("malformed_request", f"the body did not arrive within {self._patience}") from None
        except (web.RequestPayloadError, ConnectionError):
            raise Rejected("malformed_request", "the body is cut off or wrongly encoded") from None
        finally:
            self._receiving -= size
        if largest < self._limits.record:
            raise too_large(f"the body has over {largest} bytes", self._limits)
        raise Rejected("too_large", f"the body is larger than {largest}")

    async def run(self, request: Row, http: web.Request) -> Outcome:
        """Raises `Rejected` if the request is not taken or not waited for."""
        model, deadline_ms = request.model, request.deadline_ms
        lane = self._pipeline.lanes[model]
        if lane.is_draining:
            raise _stopping()
        if deadline_ms is None:
            if problem := lane.problem:
                raise unavailable(model, problem)
            deadline_ms = (time.time() + self._patience) * 1000
        # Calls may hold as much as is still free. Kafka's backlog always leaves some, and they leave it some.
        pool, held = self._pipeline.budget.requests, self._held[model]
        if held and held >= pool.size - pool.used:
            raise Overloaded
        if not self._arrived:
            self._loop.call_soon(self._submit)
        call = _Call(self, http, self._loop.create_future())
        self._arrived[model].append(replace(request, deadline_ms=deadline_ms, ticket=call))
        self._open.add(call)
        self._held[model] += request.size
        try:
            outcome = await call.outcome
            if may_be_large(outcome):
                await self._wait_for_room(outcome)
        finally:
            self._held[model] -= request.size
        if request.deadline_ms is None and outcome.failure and outcome.failure.code == "deadline_exceeded":
            raise unavailable(model, lane.problem or f"the request waited for over {self._patience} (`web.wait`)")
        return outcome

    def finished(self, outcomes: Outcomes) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._finish, outcomes)

    def partial(self, outcome: Outcome, sequence: int) -> None:
        """A call gets only the final reply."""

    async def stop(self, application: web.Application) -> None:
        """Answers the calls that the worker did not finish while it drained."""
        self._abandon(set(self._open), _stopping())

    def _submit(self) -> None:
        arrived, self._arrived = self._arrived, defaultdict(list)
        self._pipeline.submit(map(Requests.of, arrived.values()), self)
        self._sweeper = self._sweeper or self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _finish(self, outcomes: Outcomes) -> None:
        done = []
        for row, outcome in enumerate(outcomes):
            # The collector does not see rows, so it could not free a circle through the ticket.
            call, outcome.request.ticket = cast(_Call, outcome.request.ticket), None
            self._open.discard(call)
            if not call.outcome.done():
                call.outcome.set_result(outcome)
                if may_be_large(outcome):
                    continue
            done.append(row)
        released = outcomes if len(done) == len(outcomes) else outcomes.take(done)
        self._loop.call_soon(self._pipeline.release, released)  # after their handlers have encoded the replies

    async def _wait_for_room(self, outcome: Outcome) -> None:
        """Meanwhile the outcome stays in the budget, so that the model makes no more than can be written."""
        try:
            await self._responses.wait_for_room()
        finally:
            self._loop.call_soon(self._pipeline.release, Outcomes.of([outcome]))
        if self._responses.is_full:
            raise Overloaded

    def _sweep(self) -> None:
        """aiohttp does not tell a handler that its caller has gone."""
        if gone := {call for call in self._open if call.http.transport is None}:
            self._abandon(gone, Rejected("deadline_exceeded", "the caller hung up"))
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._open else None

    def _abandon(self, calls: set[_Call], reason: Rejected) -> None:
        self._submit()
        self._pipeline.withdraw(calls.__contains__)
        self._open -= calls
        for call in calls:
            if not call.outcome.done():
                call.outcome.set_exception(reason)


def may_be_large(outcome: Outcome) -> bool:
    """In JSON a number may take several times its bytes."""
    return 8 * outcome.size + len(outcome.request.meta) > PIECE


def _stopping() -> Rejected:
    return Rejected("model_unavailable", "the worker is stopping", retryable=True)


def unavailable(model: str, problem: str) -> Rejected:
    return Rejected("model_unavailable", f"model {model!r} cannot be called: {redact(problem)}", retryable=True)
