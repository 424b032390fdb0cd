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

from msgspec.structs import replace

from inferstream.config.tables import Config
from inferstream.pipeline.content_budget import ContentBudget
from inferstream.schemas.batch import Content, Outcome, Outcomes, Requests, Ticket
from inferstream.schemas.encoding import encoding_output
from inferstream.schemas.messages import Failure, Rejected
from inferstream.store import Damaged, Missing, Store, Unreachable, digest_of
from inferstream.store.download import Downloader, Transient
from inferstream.store.spill import split
from inferstream.store.threads import DaemonThreads
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE = 32
"""Transfers under way in one line."""
_STORE_LINES = "store", "outputs"
_RETRY_SECONDS = 0.5
_ROOM_SECONDS = 0.005
_EXPIRED = Failure("deadline_exceeded", "the request's deadline passed before its content could be fetched")


@dataclass(eq=False, slots=True)
class _Transfer:
    """A file to fetch for one request, or its output to store."""

    outcome: Outcome
    """For a fetch, it has only its request."""
    finish: Callable[[Outcomes], None]
    """Takes its outcome, once it has failed or its output is stored."""
    source: str
    """One of `_STORE_LINES`, or a host."""
    address: str | None = None
    content: Content = field(default_factory=Content)
    give_up_at: float | None = None
    work: asyncio.Task[None] | asyncio.TimerHandle | None = None

    @property
    def model(self) -> str:
        return self.outcome.request.model

    @property
    def line(self) -> tuple[str, str]:
        return self.model, self.source

    @property
    def is_late(self) -> bool:
        """A request that has an output is past its deadline's reach."""
        deadline = self.outcome.request.deadline_ms
        return self.address is not None and deadline is not None and deadline < time.time() * 1000

    def fail(self, failure: Failure) -> None:
        self.finish(Outcomes.of([replace(self.outcome, output=None, failure=failure)]))


@dataclass
class _Line:
    waiting: OrderedDict[_Transfer, None] = field(default_factory=OrderedDict)
    busy: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the transfer that is next to get memory."""


class ContentFetcher:
    """Its public methods may be called from any thread, and return at once."""

    def __init__(
        self,
        config: Config,
        budget: ContentBudget,
        resume: Callable[[Requests], None],
        settle: Callable[[Outcomes], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """`resume` takes a request back once it has its content, and `settle` the outcome of one that failed."""
        self.store = Store(config.store.url, config.store.endpoint) if config.store.url else None
        self._config, self._budget, self._resume, self._settle = config, budget, resume, settle
        self._guarded = partial(watchdog.guard, on_crash)
        self._downloader = Downloader(config)
        self._transfers: dict[_Transfer, None] = {}
        self._lines: dict[tuple[str, str], _Line] = defaultdict(_Line)
        self.progress = 0
        """How many calls the store has answered."""
        self._threads = DaemonThreads(2 * _AT_ONCE, "store")
        self._closed = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonThreads(_AT_ONCE, "resolver"))
        threading.Thread(target=self._run, name="content", daemon=True).start()

    @property
    def waiting_models(self) -> set[str]:
        """The models with requests that wait for the store."""
        return {model for model, source in list(self._lines) if source in _STORE_LINES}

    def fetch(self, request: Requests, address: str) -> None:
        """Gets the content at `address` for a single request, or fails it."""
        self._call(self._admit, request, address)

    def spill(self, outcome: Outcome, then: Callable[[Outcomes], None]) -> None:
        """Puts the bulk of an output in the store, and references to it in its place."""
        self._call(self._enqueue, _Transfer(outcome, then, "outputs"))

    def withdraw(self, condition: Callable[[Ticket | None], bool], drop: Callable[[Outcomes], None]) -> None:
        """Hands the requests whose tickets meet `condition` to `drop`. Later ones are not affected."""

        def remove() -> None:
            for transfer in self._remove(lambda transfer: condition(transfer.outcome.request.ticket)):
                drop(Outcomes.of([transfer.outcome]))

        self._call(remove)

    def evict(self, model: str, failure: Failure, report: Callable[[int], None]) -> None:
        """Fails the requests for `model` that wait for the store, and tells `report` how many."""
        lines = {(model, source) for source in _STORE_LINES}
        self._call(lambda: report(self._fail(lambda transfer: transfer.line in lines, failure)))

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
            self._fail(lambda transfer: transfer.is_late, _EXPIRED)
        self._remove(lambda _: True)
        self._threads.shutdown()
        await self._downloader.close()

    def _admit(self, requests: Requests, address: str) -> None:
        request = requests[0]
        request.content = request.content or Content()
        try:
            self._enqueue(_Transfer(Outcome(request), self._settle, self._source(address), address, request.content))
        except Rejected as rejection:
            self._settle(Outcomes.failed(requests, rejection.failure))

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

    def _enqueue(self, transfer: _Transfer) -> None:
        self._transfers[transfer] = transfer.work = None
        if self._budget.is_favoured(transfer.model, transfer.content):  # Those under way may all be waiting for it.
            return self._start(transfer)
        waiting = self._lines[transfer.line].waiting
        waiting[transfer] = None
        if transfer.give_up_at or transfer.content.files:  # It has had its turn before.
            waiting.move_to_end(transfer, last=False)
        self._advance(transfer.line)

    def _advance(self, key: tuple[str, str]) -> None:
        line = self._lines[key]
        while line.waiting and line.busy < _AT_ONCE:
            self._start(line.waiting.popitem(last=False)[0])
        if not line.busy:
            del self._lines[key]

    def _start(self, transfer: _Transfer) -> None:
        self._lines[transfer.line].busy += 1
        transfer.work = self._loop.create_task(self._attempt(transfer))
        transfer.work.add_done_callback(partial(self._guarded, self._end, transfer.line))

    def _end(self, key: tuple[str, str], task: asyncio.Task[None]) -> None:
        self._lines[key].busy -= 1
        self._advance(key)
        if not task.cancelled():
            task.result()

    def _fail(self, condition: Callable[[_Transfer], bool], failure: Failure) -> int:
        transfers = self._remove(condition)
        for transfer in transfers:
            transfer.fail(failure)
        return len(transfers)

    def _remove(self, condition: Callable[[_Transfer], bool]) -> list[_Transfer]:
        transfers = list(filter(condition, self._transfers))
        for transfer in transfers:
            del self._transfers[transfer]
            if transfer.work:
                transfer.work.cancel()
            else:
                del self._lines[transfer.line].waiting[transfer]
        return transfers

    async def _attempt(self, transfer: _Transfer) -> None:
        outcome, failure = transfer.outcome, None
        try:
            if transfer.address is None:
                outcome = replace(outcome, output=await self._store_output(outcome))
            elif transfer.is_late:
                failure = _EXPIRED
            else:
                transfer.content.files[transfer.address] = await self._load(transfer, transfer.address)
        except (Missing, Transient) as error:
            self._budget.undo(transfer.model, transfer.content)
            transfer.give_up_at = transfer.give_up_at or self._loop.time() + self._config.store.wait
            patience = transfer.give_up_at - self._loop.time()
            if patience > 0:
                transfer.work = self._loop.call_later(min(patience, _RETRY_SECONDS), self._enqueue, transfer)
                return
            failure = Rejected("not_found", str(error), retryable=True).failure
        except Damaged as error:
            log.warning("%s", error)
            failure = Rejected("not_found", str(error), retryable=True).failure
        except Rejected as rejection:
            failure = rejection.failure
        del self._transfers[transfer]
        if failure:
            transfer.fail(failure)
        elif transfer.address is None:
            transfer.finish(Outcomes.of([outcome]))
        else:
            self._resume(Requests.of([outcome.request]))

    async def _load(self, transfer: _Transfer, address: str) -> bytes:
        make_room = partial(self._make_room, transfer)
        if not (self.store and address.startswith("sha256:")):
            return await self._downloader.get(address, make_room)
        size, limit = await self._outlast(self.store.size, address), self._config.limits.record
        if size > limit:
            raise Rejected("too_large", f"{address} has {size} bytes; the limit is {limit}")
        await make_room(size)
        return await self._outlast(self.store.get, address, size)

    async def _make_room(self, transfer: _Transfer, size: int) -> None:
        take = partial(self._budget.take, transfer.model, transfer.content, size)
        if self._budget.is_favoured(transfer.model, transfer.content) and take():
            return
        async with self._lines[transfer.line].turn:
            while not take():
                await asyncio.sleep(_ROOM_SECONDS)

    async def _store_output(self, outcome: Outcome) -> object:
        """Returns the output that refers to the store."""
        assert self.store
        with encoding_output():
            work = partial(split, outcome.output, outcome.request.is_json)
            small, files = await self._loop.run_in_executor(self._threads, work)
        for file in files:
            await self._outlast(self.store.put, file)
        return small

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
