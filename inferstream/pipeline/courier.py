"""Fetches the content that requests name by hash or URL, and stores the outputs that are too large for a reply.

Each model has a line for the store and one for each host, so that none that is slow or down holds up another. All of
it runs on one event loop, on a thread of its own; calls to the store block, and run on further threads.
"""

import asyncio
import logging
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from inferstream.pipeline.allowance import Allowance
from inferstream.schemas.config import Config
from inferstream.schemas.encoding import encoding_output
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected
from inferstream.store import Damaged, Missing, Store, Unreachable, digest_of
from inferstream.store.download import Downloader, Transient
from inferstream.store.spill import split
from inferstream.store.threads import DaemonThreads
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE = 32
"""Jobs under way in one line."""
_STORE_LINES = "store", "outputs"
_RETRY_SECONDS = 0.5
_ROOM_SECONDS = 0.005
_EXPIRED = Failure("deadline_exceeded", "the request's deadline passed before its content could be fetched")


@dataclass
class _Line:
    waiting: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    busy: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the job that is next to get memory."""


@dataclass(slots=True)
class _Errand:
    line: tuple[str, str]
    address: str | None
    """What to fetch, or None to store the output."""
    give_up_at: float | None = None
    work: asyncio.Task[None] | asyncio.TimerHandle | None = None


class Courier:
    """Its public methods may be called from any thread, and return at once."""

    def __init__(
        self,
        config: Config,
        allowance: Allowance,
        resume: Callable[[Job], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """`resume` takes a job back once it has its content or an outcome."""
        self.store = Store(config.store.url, config.store.endpoint) if config.store.url else None
        self._config, self._allowance, self._resume = config, allowance, resume
        self._guarded = partial(watchdog.guard, on_crash)
        self._downloader = Downloader(config)
        self._errands: dict[Job, _Errand] = {}
        self._lines: dict[tuple[str, str], _Line] = defaultdict(_Line)
        self.progress = 0
        """How many calls the store has answered."""
        self._threads = DaemonThreads(2 * _AT_ONCE, "store")
        self._closed = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonThreads(_AT_ONCE, "resolver"))
        threading.Thread(target=self._run, name="courier", daemon=True).start()

    @property
    def waiting_models(self) -> set[str]:
        """The models with requests that wait for the store."""
        return {model for model, source in list(self._lines) if source in _STORE_LINES}

    def fetch(self, job: Job) -> None:
        """Gets the content that `job` lacks, or fails it."""
        self._call(self._admit, job)

    def spill(self, job: Job) -> None:
        """Puts the bulk of a finished job's output in the store, and references to it in its place."""
        self._call(self._enqueue, job, _Errand((job.model, "outputs"), None))

    def withdraw(self, condition: Callable[[Job], bool], release: Callable[[list[Job]], None]) -> None:
        """Hands the jobs that meet `condition` to `release` rather than resume them. Later ones are not affected."""
        self._call(lambda: release(self._remove(condition)))

    def evict(self, model: str, failure: Failure, report: Callable[[int], None]) -> None:
        """Fails the requests for `model` that wait for the store, and tells `report` how many."""
        lines = {(model, source) for source in _STORE_LINES}
        self._call(lambda: report(self._fail(lambda job: self._errands[job].line in lines, failure)))

    def close(self) -> None:
        self._call(self._closed.set)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._guarded, function, *arguments)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._guarded(runner.run, self._watch())

    async def _watch(self) -> None:
        while not self._closed.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _RETRY_SECONDS)
            # A job that has an output is past its deadline's reach.
            self._fail(lambda job: job.outcome is None and job.request.is_late(time.time() * 1000), _EXPIRED)
        self._remove(lambda _: True)
        self._threads.shutdown()
        await self._downloader.close()

    def _admit(self, job: Job) -> None:
        address = next((address for address, content in (job.content or {}).items() if content is None), None)
        try:
            if address is None:
                raise Rejected("inference_failed", "the codec neither encoded the request nor failed it")
            self._enqueue(job, _Errand((job.model, self._source(address)), address))
        except Rejected as rejection:
            job.outcome = rejection.failure
            self._resume(job)

    def _source(self, address: str) -> str:
        if not address.startswith("sha256:"):
            return str(self._downloader.check(address).origin()).lower()
        try:
            digest_of(address)
        except ValueError as error:
            raise Rejected("invalid_input", str(error)) from None
        if not self.store:
            raise Rejected("invalid_input", "the request has a `ref`, but the worker has no `store.url`")
        return "store"

    def _enqueue(self, job: Job, errand: _Errand) -> None:
        self._errands[job], errand.work = errand, None
        if self._allowance.is_favoured(job):  # Those under way may all be waiting for it.
            return self._start(job)
        waiting = self._lines[errand.line].waiting
        waiting[job] = None
        if errand.give_up_at or any((job.content or {}).values()):  # It has had its turn before.
            waiting.move_to_end(job, last=False)
        self._advance(errand.line)

    def _advance(self, key: tuple[str, str]) -> None:
        line = self._lines[key]
        while line.waiting and line.busy < _AT_ONCE:
            self._start(line.waiting.popitem(last=False)[0])
        if not line.busy:
            del self._lines[key]

    def _start(self, job: Job) -> None:
        errand = self._errands[job]
        self._lines[errand.line].busy += 1
        errand.work = self._loop.create_task(self._attempt(job, errand))
        errand.work.add_done_callback(partial(self._guarded, self._end, errand.line))

    def _end(self, key: tuple[str, str], task: asyncio.Task[None]) -> None:
        self._lines[key].busy -= 1
        self._advance(key)
        if not task.cancelled():
            task.result()

    def _fail(self, condition: Callable[[Job], bool], failure: Failure) -> int:
        jobs = self._remove(condition)
        for job in jobs:
            job.outcome = failure
            self._resume(job)
        return len(jobs)

    def _remove(self, condition: Callable[[Job], bool]) -> list[Job]:
        jobs = list(filter(condition, self._errands))
        for job in jobs:
            errand = self._errands.pop(job)
            if errand.work:
                errand.work.cancel()
            else:
                del self._lines[errand.line].waiting[job]
        return jobs

    async def _attempt(self, job: Job, errand: _Errand) -> None:
        try:
            if errand.address is None:
                await self._store_output(job)
            elif job.request.is_late(time.time() * 1000):
                job.outcome = _EXPIRED
            else:
                job.content = (job.content or {}) | {errand.address: await self._load(job, errand, errand.address)}
        except (Missing, Transient) as error:
            self._allowance.undo(job)
            errand.give_up_at = errand.give_up_at or self._loop.time() + self._config.store.wait
            if (left := errand.give_up_at - self._loop.time()) > 0:
                errand.work = self._loop.call_later(min(left, _RETRY_SECONDS), self._enqueue, job, errand)
                return
            job.outcome = Rejected("not_found", str(error), retryable=True).failure
        except Damaged as error:
            log.warning("%s", error)
            job.outcome = Rejected("not_found", str(error), retryable=True).failure
        except Rejected as rejection:
            job.outcome = rejection.failure
        del self._errands[job]
        self._resume(job)

    async def _load(self, job: Job, errand: _Errand, address: str) -> bytes:
        make_room = partial(self._make_room, job, self._lines[errand.line])
        if not (self.store and address.startswith("sha256:")):
            return await self._downloader.get(address, make_room)
        size = await self._outlast(self.store.size, address)
        if size > (limit := self._config.limits.record):
            raise Rejected("too_large", f"{address} has {size} bytes; the limit is {limit}")
        await make_room(size)
        return await self._outlast(self.store.get, address, size)

    async def _make_room(self, job: Job, line: _Line, size: int) -> None:
        if self._allowance.is_favoured(job) and self._allowance.take(job, size):
            return
        async with line.turn:
            while not self._allowance.take(job, size):
                await asyncio.sleep(_ROOM_SECONDS)

    async def _store_output(self, job: Job) -> None:
        assert self.store
        with encoding_output():
            small, files = await self._loop.run_in_executor(self._threads, split, job.outcome, job.is_json)
        for file in files:
            await self._outlast(self.store.put, file)
        job.outcome = small

    async def _outlast(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls the store until it answers."""
        while True:
            try:
                answer = await self._loop.run_in_executor(self._threads, method, *arguments)
            except Unreachable as error:
                log.warning("Requests wait: %s", str(error))
            except (Missing, Damaged):
                self.progress += 1
                raise
            else:
                self.progress += 1
                return answer
            await asyncio.sleep(_RETRY_SECONDS)
