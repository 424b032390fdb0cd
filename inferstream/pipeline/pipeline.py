"""The lanes of all models, and the way into and out of them."""

import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from inferstream.codecs import check_config
from inferstream.errors import SetupError
from inferstream.pipeline.allowance import Allowance
from inferstream.pipeline.budget import Budget
from inferstream.pipeline.courier import Courier
from inferstream.pipeline.lane import Lane, Shared
from inferstream.pipeline.model import Model
from inferstream.pipeline.outages import Outages
from inferstream.schemas.columns import group
from inferstream.schemas.config import Config
from inferstream.schemas.footprint import COPIES, largest_request
from inferstream.schemas.job import Job, Sink, by_model, size_of
from inferstream.telemetry import watchdog
from inferstream.triton.access import check_access
from inferstream.triton.endpoint import Endpoint

log = logging.getLogger(__name__)

_THREADS = 4096  # No limit in effect: each lane bounds its own, and threads start only when needed.
_PROBE_SECONDS = 0.5


class Pipeline:
    """Takes jobs, and hands each to its sink with an outcome. Any thread may call it.

    A job counts against the budget from `submit` until its sink passes it to `release`. `submit` itself never refuses:
    a source asks `has_room` first.
    """

    def __init__(self, config: Config, on_crash: Callable[[BaseException], None]) -> None:
        self.budget = Budget(config.limits.memory)
        self.can_spill = config.store.url is not None
        self._config, self._on_crash = config, on_crash
        self._lock = threading.Condition()
        self._closed = threading.Event()
        self._gathering: set[str] = set()
        self._threads = ThreadPoolExecutor(_THREADS, "lane")
        self._allowance = Allowance(self.budget, self._lock)
        self._courier = Courier(config, self._allowance, self._resume, on_crash)
        self.store = self._courier.store
        shared_bytes = self.budget.work.size // len(config.triton.url)
        largest_answer = largest_request(config.limits) // COPIES
        self._endpoints = [Endpoint(url, config.triton, shared_bytes, largest_answer) for url in config.triton.url]
        shared = Shared(self.budget, self._lock, self._spawn, self._settle)
        self.models = {name: Model(name, config, self._endpoints, shared) for name in config.models}
        self.lanes = {name: model.default for name, model in self.models.items()}
        """For each model, the lane of requests that name no version."""
        self.outages = Outages(self.models, self._courier, config.limits.outage_grace, shared)

    def start(self, *, may_evict: bool = False) -> None:
        """Raises `SetupError` for a model that is configured wrongly; one that Triton lacks is only an outage.

        With `may_evict`, requests that wait for an outage to end can fail for the sake of others; see `outages`.
        """
        for name, model in self._config.models.items():
            try:
                check_config(model)
            except SetupError as error:
                raise SetupError(f"models.{name}.{error}") from error
        checks = [self._threads.submit(check_access, endpoint, self._config.triton) for endpoint in self._endpoints]
        probes = [self._threads.submit(lane.probe, r) for lane in self._all_lanes() for r in lane.replicas]
        for check in checks:
            check.result()
        if errors := [misfit for probe in probes if (misfit := probe.result())]:
            raise SetupError("\n".join(dict.fromkeys(map(str, errors))))
        for endpoint in self._endpoints:
            self._spawn(partial(self._watch_server, endpoint))
        self._spawn(self._watch_queues)
        if may_evict:
            self._spawn(partial(self.outages.watch, self._closed))

    def submit(self, model: str, jobs: list[Job], sink: Sink) -> None:
        """Queues `jobs` for `model`. Those that have an outcome already are only counted against the budget."""
        fresh = []
        for job in jobs:
            if job.outcome is None:
                job.sink = sink
                fresh.append(job)
        with self._lock:
            self.budget.requests.add(model, size_of(jobs))
            if fresh:
                self.models[model].add(fresh)

    def gather(self, models: Collection[str]) -> None:
        """Until the next call, which must come soon, `models` may wait to fill their batches.

        With many models on a topic each read brings each only part of a batch, and a call costs as much as hundreds of
        small requests.
        """
        with self._lock:
            for name in self._gathering.symmetric_difference(models):
                for lane in self.models[name].lanes:
                    lane.is_gathering = name in models
                    lane.dispatch()
            self._gathering = set(models)

    def set_blocking(self, models: Collection[str]) -> None:
        """Until the next call, finished replies of other models wait for requests to `models`."""
        self.outages.blocking = set(models)

    def spill(self, job: Job) -> None:
        """Moves a finished job's output to the store, and then hands the job to its sink again. Needs `can_spill`."""
        self._courier.spill(job)

    def release(self, jobs: list[Job]) -> None:
        """Gives back the memory of jobs that their sink is done with."""
        with self._lock:
            self._allowance.release(jobs)
            for model, own in by_model(jobs).items():
                self.budget.requests.add(model, -size_of(own))
                if model:
                    self.models[model].release_outcomes(own)
            self._lock.notify_all()

    def withdraw(self, condition: Callable[[Job], bool]) -> None:
        """Drops the waiting jobs that meet `condition`. Those under way still reach their sink."""
        with self._lock:
            for lane in self._all_lanes():
                self.release(lane.waiting.remove(condition))
        self._courier.withdraw(condition, self.release)

    def has_room(self, model: str, *, ample: bool = False, wait: float = 0) -> bool:
        """Whether `model` may be given more, or with `ample` a good deal more, after at most `wait` seconds."""
        pool = self.budget.requests
        with self._lock:
            return self._lock.wait_for(lambda: pool.room(model) > (pool.held[model] // 3 if ample else 0), wait)

    def wait_for_demand(self) -> None:
        """Holds a source back while more requests would help no model, or only take the interpreter from the lanes.

        Not for long: it must also find the bad requests and the deadlines that lie behind a slow model.
        """
        models, lanes = self.models.values(), self.lanes.values()
        with self._lock:
            self._lock.wait_for(lambda: not all(model.is_stocked for model in models), 0.25)
            if len(self._gathering) > 1:
                self._lock.wait_for(lambda: all(not lane.busy or lane.is_stocked for lane in lanes), 0.05)

    def drain(self, timeout: float) -> None:
        """Starts no more batches, and waits for those under way."""
        with self._lock:
            for lane in self._all_lanes():
                lane.is_draining = True
            if not self._lock.wait_for(lambda: not any(lane.busy for lane in self._all_lanes()), timeout):
                log.warning("Batches still under way after `limits.drain` are left to the next worker")

    def close(self) -> None:
        self._closed.set()
        for lane in self._all_lanes():
            lane.is_draining = True  # Its calls are about to be cancelled, which is no fault of Triton's.
        self._courier.close()
        for endpoint in self._endpoints:
            endpoint.close()
        self._threads.shutdown(wait=False)

    def _all_lanes(self) -> list[Lane]:
        return [lane for model in self.models.values() for lane in model.lanes]

    def _watch_server(self, endpoint: Endpoint) -> None:
        """Brings lanes back up. A version that only callers name is looked for only while they do."""
        while not self._closed.wait(_PROBE_SECONDS):
            lanes = [n for m in self.models.values() for n in m.lanes if n in m.configured or n.waiting or n.busy]
            replicas = [(lane, replica) for lane in lanes for replica in lane.replicas if replica.endpoint is endpoint]
            if any(replica.busy or replica.problem for _, replica in replicas):
                endpoint.abandon_if_hung()
            for lane, replica in replicas:
                if replica.problem:
                    lane.probe(replica)

    def _watch_queues(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            for model in self.models.values():
                waiting = [lane for lane in model.lanes if lane.waiting]
                for lane in waiting:
                    lane.expire()
                    lane.retry()
                if not set(waiting).issubset(model.configured):
                    self._spawn(model.sort)

    def _spawn(self, work: Callable[[], None]) -> None:
        if not self._closed.is_set():
            self._threads.submit(watchdog.guard, self._on_crash, work)

    def _settle(self, jobs: list[Job]) -> None:
        if needy := [job for job in jobs if job.outcome is None]:
            jobs = [job for job in jobs if job.outcome is not None]
        self._allowance.drop_content(jobs)
        for sink, own in group(jobs, [job.sink for job in jobs]).items():
            sink.finished(own)
        for job in needy:
            self._courier.fetch(job)

    def _resume(self, job: Job) -> None:
        if job.outcome is not None:
            return self._settle([job])
        self.models[job.model].lane_for(job.request.version).resume([job])
