"""The queue and slots of one version of a model. A lane shares nothing with another but the budget."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.pipeline.batcher import Batcher, Selector, everyone
from inferstream.pipeline.budget import Budget
from inferstream.pipeline.faults import Health, Wait
from inferstream.pipeline.replica import Replica
from inferstream.pipeline.results import Results, Served
from inferstream.pipeline.slot import Abandoned, Slot
from inferstream.schemas.batch import NO_REQUESTS, Outcomes, Requests, Sink
from inferstream.schemas.columns import where
from inferstream.schemas.footprint import COPIES
from inferstream.schemas.messages import Failure
from inferstream.telemetry import metrics
from inferstream.triton.errors import TritonError

log = logging.getLogger(__name__)

_EXPIRED = Failure("deadline_exceeded", "`deadline_ms`, which is a Unix time, passed before the model could be called")
_OVERLOOKED = Failure("inference_failed", "the codec neither encoded the request nor failed it")
_BUSY_PAUSE_SECONDS = 0.05
_GATHER_SECONDS = 1
"""The longest that a lane waits to fill a batch, which it only does while there is a backlog."""
_SEE_LOG = "Triton's log, or ours at the level debug, says why"
_UNDECIDED = {Health.WORKS: "it fails them for no certain cause", Health.UNPROVEN: "it has failed every one so far"}


class Shared(NamedTuple):
    """What all lanes have in common."""

    budget: Budget
    lock: threading.Condition
    spawn: Callable[[Callable[[], None]], None]
    """Runs a function on another thread."""
    settle: Callable[[Outcomes], None]
    """Hands outcomes to their sinks."""
    fetch: Callable[[Requests, str], None]
    """Takes a request that lacks the content at an address."""


class Lane:
    """`add` and `dispatch` need the lock. The other methods take it themselves, if they need it."""

    def __init__(self, name: str, model: str, config: ModelConfig, replicas: list[Replica], shared: Shared) -> None:
        self.name, self.model, self.replicas = name, model, replicas
        self.waiting = Batcher()
        self.is_draining = False
        self.is_gathering = False
        """Whether more requests are about to come, so that it may wait to fill a batch."""
        self.is_failing = not replicas
        """Whether it is down, or its last batch had to wait. A sick server reports ready between failures."""
        self._config = config
        self._budget, self._lock, self._spawn, self._settle, self._fetch = shared
        self._slots: set[Slot] = set()
        self._stock, self._dispatched_at = 1, 0.0
        self._progress, self._is_unproven = 0, False
        self._output_bytes = 0
        """What the outputs of one request have lately taken. The signature does not say, if rows or sizes vary."""

    @property
    def busy(self) -> int:
        return len(self._slots)

    @property
    def problem(self) -> str | None:
        """Why no server can run it, or None if one can."""
        problems = [(replica.endpoint.url, replica.problem) for replica in self.replicas]
        return "; ".join(f"{url}: {text}" for url, text in problems) if all(text for _, text in problems) else None

    @property
    def progress(self) -> int:
        """A number that rises whenever it gets something done."""
        return self._progress + sum(slot.responses for slot in self._slots.copy())

    @property
    def waits_for_triton(self) -> bool:
        """Whether it has requests that only an answer from Triton can move on."""
        return bool(self._slots or (self.is_failing and self.waiting))

    @property
    def is_stocked(self) -> bool:
        """Whether more requests would make it no faster."""
        return len(self.waiting) - self.waiting.aside >= self._stock or self._budget.requests.room(self.model) <= 0

    def add(self, requests: Requests, sink: Sink) -> None:
        self.waiting.add(requests, sink)
        codec = next((replica.codec for replica in self.replicas if not replica.problem), None)
        if codec and codec.can_prepare:
            self.waiting.cut(sink, codec.window, codec.prepare)
        self.dispatch()

    def dispatch(self) -> None:
        """Starts a batch on each free slot for which there are requests and memory."""
        while self.waiting and not self.is_draining:
            free = [r for r in self.replicas if not r.problem and r.busy < self._concurrency(r)]
            room = self._budget.work.room(self.name)
            if not free or room <= 0:
                return
            replica = min(free, key=attrgetter("busy"))
            codec, slots = replica.codec, self._concurrency(replica) * len(self.replicas)
            self._stock, share = max(2 * codec.window, 2 * slots), self._budget.work.share // slots
            if self.is_gathering and self._may_fill(codec.window):
                return
            requests, estimate = self.waiting.take(
                codec.window,
                min(room, share),
                max(codec.request_bytes, COPIES * self._output_bytes),
                may_start_new=self._budget.outcomes.room(self.name) > 0,
            )
            if not requests:
                return
            self._dispatched_at = time.monotonic()
            # Equally busy servers take turns.
            self.replicas = [*(other for other in self.replicas if other is not replica), replica]
            slot = Slot(requests, self.name, estimate, share, self._budget, self._lock)
            self._slots.add(slot)
            replica.busy += 1
            self._lock.notify_all()
            self._spawn(partial(self._serve, replica, slot))

    def probe(self, replica: Replica) -> SetupError | None:
        """Brings `replica` up if it can be. Returns why its codec cannot serve it, if that is so."""
        try:
            replica.probe()
        except (TritonError, SetupError) as error:
            self._mark(replica, str(error))
            return error if isinstance(error, SetupError) else None
        self._mark(replica, None)
        return None

    def is_healthy(self) -> bool:
        """Whether a server would answer a request now. It makes a call, which may hang."""
        with self._lock:
            slot = Slot(NO_REQUESTS, self.name, 0, 0, self._budget, self._lock)
        try:
            good = [Health.WORKS] if self._slots else [Health.WORKS, Health.UNPROVEN]  # Its first calls may hang.
            return any(replica.health(slot) in good for replica in self.replicas)
        finally:
            with self._lock:
                slot.release()

    def retry(self) -> None:
        """Gives a few of the requests that were set aside another try. If that decides any, the rest follow."""
        with self._lock:
            self.waiting.recall(self._stock)
            self.dispatch()

    def expire(self) -> None:
        """Fails the waiting requests whose deadlines have passed."""
        now = time.time() * 1000
        with self._lock:
            expired = self.waiting.remove(lambda requests: requests.are_late(now))
        self.fail(expired, _EXPIRED)

    def hand_over(self, selector: Selector) -> Requests:
        """Gives up waiting requests, now that their fate is known."""
        with self._lock:
            requests = self.waiting.remove(selector)
            self._progress += bool(requests)
            return requests

    def resume(self, requests: Requests) -> None:
        """Takes requests that have waited elsewhere."""
        with self._lock:
            self.waiting.put_back(requests)
            self.dispatch()

    def evict(self, failure: Failure, patience: float) -> int:
        """Fails the requests that wait, those in calls that have hung for `patience` seconds too, and counts them."""
        with self._lock:
            is_hung = any(slot.has_waited(patience) for slot in self._slots)
            if self._is_unproven and not (is_hung or self.problem):
                # Its calls do return, so a request that has not been tried may be the first that it answers.
                requests = self.waiting.remove(attrgetter("histories"))
            else:
                requests = Requests.join([*(slot.abandon() for slot in self._slots), self.waiting.remove(everyone)])
        self.fail(requests, failure)
        return len(requests)

    def fail(self, requests: Requests, failure: Failure) -> None:
        """Fails requests that have been taken out of it."""
        if requests:
            self._settle(Outcomes.failed(requests, failure))

    def _may_fill(self, count: int) -> bool:
        is_in_time = time.monotonic() - self._dispatched_at < _GATHER_SECONDS
        return is_in_time and self.waiting.is_filling(count) and self._budget.requests.room(self.model) > 0

    def _concurrency(self, replica: Replica) -> int:
        return self._config.concurrency or replica.codec.concurrency

    def _serve(self, replica: Replica, slot: Slot) -> None:
        """Runs on a thread of its own."""
        results, rows = Results(slot.requests), range(len(slot.requests))
        results.failures = dict.fromkeys(where(slot.requests.are_late(time.time() * 1000)), _EXPIRED)
        timely = results.untried(rows) if results.failures else rows
        try:
            wait = replica.serve(results, timely, slot) if timely else None
        except Abandoned:
            return self._finish(replica, slot, Served(None), None)
        served = results.close()
        if wait:
            metrics.RETRIES.labels(self.model).inc(len(served.left))
            self._react(replica, wait.health)
        elif timely:
            self.is_failing = self._is_unproven = False
            slot.responses += 1  # even if the cache or the codec gave them all
        if served.left and not (wait or slot.is_full):
            self.fail(served.left, _OVERLOOKED)
            served = served._replace(left=NO_REQUESTS)
        self._finish(replica, slot, served, wait)

    def _react(self, replica: Replica, health: Health) -> None:
        self.is_failing, self._is_unproven = True, health is Health.UNPROVEN
        if health is Health.BUSY:
            time.sleep(_BUSY_PAUSE_SECONDS)
        elif health in _UNDECIDED:
            log.warning("Requests for model %s wait, since %s; %s", self.name, _UNDECIDED[health], _SEE_LOG)
        else:
            self._mark(replica, f"its calls fail; {_SEE_LOG}")

    def _finish(self, replica: Replica, slot: Slot, served: Served, wait: Wait | None) -> None:
        done, lacking, left = served
        if done:
            with self._lock:
                self._budget.outcomes.add(self.name, sum(done.sizes))
            self._settle(done)
        for request, address in lacking:
            self._fetch(request, address)
        with self._lock:
            if self.waiting.aside and done and any(done.requests.histories):  # One was decided, so the others may be.
                self.waiting.recall()
            health = wait.health if wait else None
            # These let the other requests go first, which may show whose fault it is.
            if health in _UNDECIDED or (health is Health.SICK and self.problem):
                self.waiting.set_aside(left)
            else:
                self.waiting.put_back(left)
            if slot.produced and done:
                self._output_bytes = max(slot.produced // len(done), self._output_bytes // 2)
            self._slots.remove(slot)
            self._progress += slot.responses
            replica.busy -= 1
            slot.release()
            self._lock.notify_all()
            self.dispatch()

    def _mark(self, replica: Replica, problem: str | None) -> None:
        with self._lock:
            previous, replica.problem = replica.problem, problem
            self.is_failing = bool(self.problem or (self.is_failing and self.waiting))
            if not problem:
                self.retry()
        if problem and problem != previous and not self.is_draining:
            log.warning("Model %s waits for Triton at %s: %s", self.name, replica.endpoint.url, problem)
        elif previous and not problem:
            log.info("Model %s is served by Triton at %s", self.name, replica.endpoint.url)
