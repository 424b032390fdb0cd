"""The lanes of all models, and the way into and out of them."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

from inferstream.codecs import check_config
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.pipeline.budget import Budget
from inferstream.pipeline.content_budget import ContentBudget
from inferstream.pipeline.content_fetcher import ContentFetcher
from inferstream.pipeline.lane import Lane, Shared
from inferstream.pipeline.model import Model
from inferstream.pipeline.outages import Outages
from inferstream.schemas.batch import Outcome, Outcomes, Requests, Sink, Ticket
from inferstream.schemas.columns import groups, pick, translate
from inferstream.schemas.footprint import COPIES, largest_request
from inferstream.telemetry import watchdog
from inferstream.triton.access import check_access
from inferstream.triton.endpoint import Endpoint

log = logging.getLogger(__name__)

_THREADS = 4096  # No limit in effect: each lane bounds its own, and threads start only when needed.
_PROBE_SECONDS = 0.5


class Pipeline:
    """Takes requests, and hands their outcomes to the sinks that their tickets name. Any thread may call it.

    A request counts against the budget from `submit` until its sink passes its outcome to `release`. `submit` itself
    never refuses: a source asks `has_room` first.
    """

    def __init__(self, config: Config, on_crash: Callable[[BaseException], None]) -> None:
        self.budget = Budget(config.limits.memory)
        self.can_spill = config.store.url is not None
        self._config, self._on_crash = config, on_crash
        self._lock = threading.Condition()
        self._closed = threading.Event()
        self._gathering: set[str] = set()
        self._threads = ThreadPoolExecutor(_THREADS, "lane")
        self._content_budget = ContentBudget(self.budget, self._lock)
        self._fetcher = ContentFetcher(config, self._content_budget, self._resume, self._settle, on_crash)
        self.store = self._fetcher.store
        shared_bytes = self.budget.work.size // len(config.triton.url)
        largest_answer = largest_request(config.limits) // COPIES
        self._endpoints = [Endpoint(url, config.triton, shared_bytes, largest_answer) for url in config.triton.url]
        shared = Shared(self.budget, self._lock, self._spawn, self._settle, self._fetcher.fetch)
        self.models = {name: Model(name, config, self._endpoints, shared) for name in config.models}
        self.lanes = {name: model.default for name, model in self.models.items()}
        """For each model, the lane of requests that name no version."""
        self.outages = Outages(self.models, self._fetcher, config.limits.outage_grace, shared)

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

    def submit(self, batches: Iterable[Requests], sink: Sink) -> None:
        """Queues batches, each of which is for one model."""
        with self._lock:
            for requests in batches:
                self.budget.requests.add(requests.models[0], sum(requests.sizes))
                self.models[requests.models[0]].add(requests, sink)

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

    def spill(self, outcome: Outcome, then: Callable[[Outcomes], None]) -> None:
        """Moves an output to the store, and hands the outcome that refers to it to `then`. Needs `can_spill`."""
        self._fetcher.spill(outcome, then)

    def retain(self, outcomes: Outcomes) -> None:
        """Counts outcomes against the budget that are not on it: they never were submitted, or have been released."""
        self._count(outcomes, 1)

    def release(self, outcomes: Outcomes) -> None:
        """Gives back the memory of outcomes that their sink is done with."""
        self._content_budget.end_favour(outcomes.requests)
        self._count(outcomes, -1)

    def acknowledge(self, outcomes: Outcomes) -> None:
        """Says that a sink has done what it can with `outcomes`. Some may have to wait for earlier ones."""
        self._content_budget.end_favour(outcomes.requests)

    def reserve(self, size: int) -> None:
        """Counts `size` bytes, or so many fewer, against the requests' pool, for no model."""
        with self._lock:
            self.budget.requests.add("", size)

    def withdraw(self, condition: Callable[[Ticket | None], bool]) -> None:
        """Drops the waiting requests whose tickets meet `condition`. Those under way still reach their sink."""
        with self._lock:
            for lane in self._all_lanes():
                dropped = lane.waiting.remove(lambda requests: list(map(condition, requests.tickets)))
                self._drop(Outcomes.unserved(dropped, [None] * len(dropped)))
        self._fetcher.withdraw(condition, self._drop)

    def has_room(self, model: str, *, ample: bool = False) -> bool:
        """Whether `model` may be given more, or with `ample` a good deal more."""
        pool = self.budget.requests
        return pool.room(model) > (pool.held[model] // 3 if ample else 0)

    def has_demand(self) -> bool:
        """Whether more requests would help some model, rather than only take the interpreter from the lanes."""
        if len(self._gathering) > 1 and any(lane.busy and not lane.is_stocked for lane in self.lanes.values()):
            return False
        return not all(model.is_stocked for model in self.models.values())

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
        self._fetcher.close()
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

    def _count(self, outcomes: Outcomes, sign: int) -> None:
        with self._lock:
            for model, rows in groups(outcomes.requests.models).items():
                self.budget.requests.add(model, sign * sum(pick(outcomes.requests.sizes, rows)))
                if model:
                    self.models[model].count_outcomes(outcomes, rows, sign)
            self._lock.notify_all()

    def _drop(self, outcomes: Outcomes) -> None:
        self._content_budget.drop(outcomes.requests)
        self.release(outcomes)

    def _settle(self, outcomes: Outcomes) -> None:
        self._content_budget.drop(outcomes.requests)
        for sink, rows in groups(translate(outcomes.requests.tickets, attrgetter("sink"))).items():
            sink.finished(outcomes.take(rows))

    def _resume(self, request: Requests) -> None:
        self.models[request.models[0]].lane_for(request.versions[0]).resume(request)
