"""HTTP calls as a source and a sink of the pipeline."""

import asyncio
import io
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from aiohttp import web

from inferstream.pipeline import Pipeline
from inferstream.schemas.config import Config
from inferstream.schemas.footprint import too_large
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected
from inferstream.telemetry.logs import redact
from inferstream.web.responses import PIECE, Responses

_SWEEP_SECONDS = 0.25

OVERLOADED = Failure("model_unavailable", "the worker has as many requests as its memory holds", retryable=True)


class Overloaded(Rejected):
    def __init__(self) -> None:
        self.failure = OVERLOADED


class Calls:
    """The calls that arrive in one turn of the event loop are submitted together, and so share a batch."""

    def __init__(self, config: Config, pipeline: Pipeline, responses: Responses) -> None:
        self._pipeline, self._patience, self._limits = pipeline, config.web.wait, config.limits
        self._responses = responses
        self._loop = asyncio.get_running_loop()
        self._arrived: dict[str, list[Job]] = defaultdict(list)
        self._open: dict[Job, tuple[asyncio.Future[Any], web.Request]] = {}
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

    async def run(self, job: Job, request: web.Request) -> None:
        """Gives `job` its outcome. Raises `Rejected` if it is not taken or not waited for."""
        lane, has_deadline = self._pipeline.lanes[job.model], job.request.deadline_ms is not None
        if lane.is_draining:
            raise _stopping()
        if not has_deadline:
            if problem := lane.problem:
                raise unavailable(job.model, problem)
            job.request.deadline_ms = (time.time() + self._patience) * 1000
        # Calls may hold as much as is still free. Kafka's backlog always leaves some, and they leave it some.
        pool, held, size = self._pipeline.budget.requests, self._held[job.model], job.size
        if held and held >= pool.size - pool.used:
            raise Overloaded
        if not self._arrived:
            self._loop.call_soon(self._submit)
        self._arrived[job.model].append(job)
        answered = self._loop.create_future()
        self._open[job] = answered, request
        self._held[job.model] += size
        try:
            await answered
            if _may_be_large(job):
                await self._wait_for_room(job)
        finally:
            self._held[job.model] -= size
        if not has_deadline and type(job.outcome) is Failure and job.outcome.code == "deadline_exceeded":
            raise unavailable(job.model, lane.problem or f"the request waited for over {self._patience} (`web.wait`)")

    def finished(self, jobs: list[Job]) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._finish, jobs)

    def partial(self, job: Job, sequence: int, output: Any) -> None:
        """A call gets only the final reply."""

    async def stop(self, application: web.Application) -> None:
        """Answers the calls that the worker did not finish while it drained."""
        self._abandon(list(self._open), _stopping())

    def _submit(self) -> None:
        arrived, self._arrived = self._arrived, defaultdict(list)
        for model, jobs in arrived.items():
            self._pipeline.submit(model, jobs, self)
        self._sweeper = self._sweeper or self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _finish(self, jobs: list[Job]) -> None:
        done = []
        for job in jobs:
            if (call := self._open.pop(job, None)) and not call[0].done():
                call[0].set_result(None)
                if _may_be_large(job):
                    continue
            done.append(job)
        self._loop.call_soon(self._pipeline.release, done)  # after their handlers have encoded the replies

    async def _wait_for_room(self, job: Job) -> None:
        """Meanwhile its outcome stays in the budget, so that the model makes no more than can be written."""
        try:
            await self._responses.wait_for_room()
        finally:
            self._loop.call_soon(self._pipeline.release, [job])
        if self._responses.is_full:
            raise Overloaded

    def _sweep(self) -> None:
        """aiohttp does not tell a handler that its caller has gone."""
        if gone := [job for job, (_, request) in self._open.items() if request.transport is None]:
            self._abandon(gone, Rejected("deadline_exceeded", "the caller hung up"))
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._open else None

    def _abandon(self, jobs: list[Job], reason: Rejected) -> None:
        self._submit()
        self._pipeline.withdraw(set(jobs).__contains__)
        for job in jobs:
            answered, _ = self._open.pop(job)
            if not answered.done():
                answered.set_exception(reason)


def _may_be_large(job: Job) -> bool:
    """In JSON a number may take several times its bytes."""
    return 8 * job.outcome_size + len(job.request.meta) > PIECE


def _stopping() -> Rejected:
    return Rejected("model_unavailable", "the worker is stopping", retryable=True)


def unavailable(model: str, problem: str) -> Rejected:
    return Rejected("model_unavailable", f"model {model!r} cannot be called: {redact(problem)}", retryable=True)
