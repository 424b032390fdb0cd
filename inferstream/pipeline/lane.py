"""One model's queue and slots. A lane shares nothing with another but the budget, so none waits for another."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from inferstream.errors import SetupError
from inferstream.pipeline.batcher import Batcher
from inferstream.pipeline.blame import Undecided
from inferstream.pipeline.budget import Budget
from inferstream.pipeline.replica import Replica
from inferstream.schemas.job import Job, outcome_size_of
from inferstream.schemas.messages import Failure
from inferstream.schemas.model_config import ModelConfig
from inferstream.telemetry import metrics
from inferstream.triton.errors import Busy, TritonError

log = logging.getLogger(__name__)

_EXPIRED = Failure("deadline_exceeded", "`deadline_ms`, which is a Unix time, passed before the model could be called")
_BUSY_PAUSE_SECONDS = 0.05
_GATHER_SECONDS = 1
"""The longest that a lane waits to fill a batch, which it only does while there is a backlog."""


class Lane:
    """Methods whose docstrings do not say otherwise need `lock` to be held."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        replicas: list[Replica],
        *,
        budget: Budget,
        lock: threading.Condition,
        spawn: Callable[[Callable[[], None]], None],
        settle: Callable[[list[Job]], None],
    ) -> None:
        """`spawn` runs a function on another thread. `settle` takes jobs that are finished or need content."""
        self.name, self.replicas = name, replicas
        self.waiting = Batcher()
        self.busy = 0
        self.is_draining = False
        self.is_gathering = False
        """Whether more requests are about to come, so that it may wait to fill a batch."""
        self.is_failing = False
        """Whether it has been down since it last served a batch. A sick server reports ready between failures."""
        self._config, self._budget, self._lock, self._spawn, self._settle = config, budget, lock, spawn, settle
        self._stock, self._dispatched_at = 1, 0.0

    @property
    def problem(self) -> str | None:
        """Why no server can run the model, or None if one can. Needs no lock."""
        problems = [(replica.endpoint.url, replica.problem) for replica in self.replicas]
        return "; ".join(f"{url}: {text}" for url, text in problems) if all(text for _, text in problems) else None

    @property
    def is_stocked(self) -> bool:
        """Whether more requests would make it no faster."""
        return len(self.waiting) >= self._stock or self._budget.requests.room(self.name) <= 0

    def dispatch(self) -> None:
        """Starts a batch on each free slot for which there are requests and memory."""
        while self.waiting and not self.is_draining:
            free = [r for r in self.replicas if not r.problem and r.busy < self._slots(r)]
            room = self._budget.work.room(self.name)
            if not free or room <= 0:
                return
            replica = min(free, key=attrgetter("busy"))
            codec, slots = replica.codec, self._slots(replica) * len(self.replicas)
            self._stock = max(2 * codec.window, 2 * slots)
            if self.is_gathering and self._may_fill(codec.window):
                return
            jobs, reserved = self.waiting.take(
                codec.window,
                min(room, self._budget.work.share // slots),
                codec.request_bytes,
                may_start_new=self._budget.outcomes.room(self.name) > 0,
            )
            if not jobs:
                return
            self._dispatched_at = time.monotonic()
            # Equally busy servers take turns.
            self.replicas = [*(other for other in self.replicas if other is not replica), replica]
            self._occupy(replica, 1, reserved)
            self._spawn(partial(self._serve, replica, jobs, reserved))

    def probe(self, replica: Replica) -> SetupError | None:
        """Brings `replica` up if it can be. Returns why its codec cannot serve it, if that is so. Needs no lock."""
        try:
            replica.probe()
        except (TritonError, SetupError) as error:
            self._mark(replica, str(error))
            return error if isinstance(error, SetupError) else None
        self._mark(replica, None)
        return None

    def expire(self) -> None:
        """Fails the waiting requests whose deadlines have passed. Needs no lock."""
        now = time.time() * 1000
        self.fail(lambda job: job.request.deadline_ms is not None and job.request.is_late(now), _EXPIRED)

    def fail(self, condition: Callable[[Job], bool], failure: Failure) -> int:
        """Fails the waiting requests that meet `condition`, and counts them. Needs no lock."""
        with self._lock:
            jobs = self.waiting.remove(condition)
        for job in jobs:
            job.outcome = failure
        self._settle(jobs)
        return len(jobs)

    def _may_fill(self, count: int) -> bool:
        is_in_time = time.monotonic() - self._dispatched_at < _GATHER_SECONDS
        return is_in_time and self.waiting.is_filling(count) and self._budget.requests.room(self.name) > 0

    def _slots(self, replica: Replica) -> int:
        return self._config.concurrency or replica.codec.concurrency

    def _occupy(self, replica: Replica, slots: int, size: int) -> None:
        self.busy += slots
        replica.busy += slots
        self._budget.work.add(self.name, size)
        self._lock.notify_all()

    def _serve(self, replica: Replica, jobs: list[Job], reserved: int) -> None:
        """Runs on a thread of its own, without the lock."""
        now = time.time() * 1000
        expired = [job for job in jobs if job.request.deadline_ms is not None and job.request.is_late(now)]
        for job in expired:
            job.outcome = _EXPIRED
        suspects: dict[Job, Exception] = {}
        again: list[Job] = []
        try:
            replica.serve([job for job in jobs if job.outcome is None] if expired else jobs)
        except TritonError as error:
            suspects = error.suspects if isinstance(error, Undecided) else {}
            again = [job for job in jobs if job.outcome is None and job not in suspects]
            jobs = [job for job in jobs if job.outcome is not None]
            for job in (*again, *suspects):
                job.outcome_size = 0
            metrics.RETRIES.labels(self.name).inc(len(again) + len(suspects))
            if isinstance(error, Busy):
                time.sleep(_BUSY_PAUSE_SECONDS)
            else:
                log.debug("A call to model %s failed: %s", self.name, error)  # Triton's words may quote an input.
                self._mark(replica, "its calls fail; Triton's log, or ours at the level debug, says why")
        else:
            self.is_failing = False
        with self._lock:
            self._budget.outcomes.add(self.name, outcome_size_of(jobs))
        self._settle(jobs)
        with self._lock:
            self.waiting.put_back(again)
            self.waiting.set_aside(suspects)
            if not again and not suspects:
                self.waiting.recall()
            self._occupy(replica, -1, -reserved)
            self.dispatch()

    def _mark(self, replica: Replica, problem: str | None) -> None:
        with self._lock:
            previous, replica.problem = replica.problem, problem
            self.is_failing = bool(self.problem or (self.is_failing and self.waiting))
            self.dispatch()
        if problem and problem != previous and not self.is_draining:
            log.warning("Model %s waits for Triton at %s: %s", self.name, replica.endpoint.url, problem)
        elif previous and not problem:
            log.info("Model %s is served by Triton at %s", self.name, replica.endpoint.url)
