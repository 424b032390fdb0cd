"""Keeps what stays down, be it a model, one of its versions or the store, from holding up other requests for good.

Something is *stalled* once requests have waited for it for `limits.outage_grace`, with nothing done. They go on waiting
until it is known that they hold up a request that could be answered. Then they fail as retryable.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

from inferstream.pipeline.content_fetcher import ContentFetcher
from inferstream.pipeline.lane import Lane, Shared
from inferstream.pipeline.model import Model
from inferstream.schemas.batch import Version
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.units import Duration

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25


class Stall:
    """How long something has had work and done none. It counts ticks, so a worker that was frozen blames nothing."""

    def __init__(self) -> None:
        self.seconds = self._idle_seconds = 0.0
        self._progress = 0

    def tick(self, progress: int, has_work: bool, grace: float) -> None:
        """To be idle for a moment, as after an eviction, is no sign of recovery."""
        self._idle_seconds = 0 if has_work else self._idle_seconds + TICK_SECONDS
        if progress != self._progress or self._idle_seconds > max(grace, 5):
            self.seconds = 0
        elif has_work:
            self.seconds += TICK_SECONDS
        self._progress = progress


class Outages:
    """Any thread may call it."""

    def __init__(self, models: Mapping[str, Model], fetcher: ContentFetcher, grace: Duration, shared: Shared) -> None:
        self.blocking: Collection[str] = ()
        """Models for whose requests the finished replies of others wait."""
        self._models, self._fetcher, self._grace, self._spawn = models, fetcher, grace, shared.spawn
        self._stalls: dict[Lane, Stall] = defaultdict(Stall)
        self._store = Stall()
        self._default_progress: dict[Lane, int] = {}
        """For each lane that only callers name, the progress of the default one when it last held up nothing."""
        self._checking: set[Lane] = set()

    def watch(self, closed: threading.Event) -> None:
        while not closed.wait(TICK_SECONDS):
            self._store.tick(self._fetcher.progress, bool(self._fetcher.waiting_models), self._grace)
            lanes = [lane for model in self._models.values() for lane in model.lanes]
            for lane in lanes:
                self._stalls[lane].tick(lane.progress, lane.waits_for_triton, self._grace)
            troubled = [lane for lane in lanes if self._stalls[lane].seconds]
            # The grace runs only while another lane is up, or a server that loads its models in turn would use it up.
            others = (replica for lane in lanes if not self._is_down(lane) for replica in lane.replicas)
            if troubled and not any(replica.is_ready() for replica in others):
                for lane in troubled:
                    self._stalls[lane].seconds = min(self._stalls[lane].seconds, TICK_SECONDS)
            for model in self._models.values():
                self._protect_default_version(model)
            for name in self.blocking:
                self._evict(name)

    def is_stalled(self, model: str) -> bool:
        return bool(self._stalled_lanes(model)) or self._waits_for_store(model)

    def lane_of(self, model: str, version: Version) -> Lane:
        lane = self._models[model].lane_for(version)
        return lane if lane.replicas else self._models[model].default

    def could_serve(self, lane: Lane) -> bool:
        """Whether nothing is known that would keep a request for `lane` from being answered."""
        return not self._is_down(lane) and not self._waits_for_store(lane.model)

    def make_way(self, model: str, lane: Lane) -> None:
        """Soon fails what `model` has stalled, if `lane`, which it holds up, proves to be healthy."""
        if lane not in self._checking:
            self._checking.add(lane)
            self._spawn(partial(self._evict_if_healthy, model, lane))

    def _evict_if_healthy(self, model: str, other: Lane) -> None:
        began = time.monotonic()
        if other.is_healthy():
            # If the whole server had hung and has just come back, `model` gets the time to show that it has too.
            time.sleep(min(time.monotonic() - began, 5) + TICK_SECONDS)
            self._evict(model)
        else:  # The whole server may be sick, and then nobody would gain.
            for lane in self._stalled_lanes(model):
                self._stalls[lane].seconds = TICK_SECONDS
        self._checking.discard(other)

    def _protect_default_version(self, model: Model) -> None:
        """Replies for a model leave in order, so a version that only callers name holds up all that were answered."""
        for lane in model.lanes:
            if lane.replicas and lane not in model.configured:
                progress = model.default.progress
                is_in_the_way = progress != self._default_progress.setdefault(lane, progress)
                if self._stalls[lane].seconds >= self._grace and is_in_the_way:
                    self._evict_lane(lane)
                if not lane.waits_for_triton:
                    self._default_progress[lane] = progress

    def _evict(self, model: str) -> None:
        for lane in self._stalled_lanes(model):
            self._evict_lane(lane)
        if self._waits_for_store(model):
            self._fetcher.evict(model, self._failure("the store"), partial(self._report, model))

    def _evict_lane(self, lane: Lane) -> None:
        name = lane.name if lane.replicas else lane.model
        self._report(name, lane.evict(self._failure(f"model {name!r}"), self._grace / 2))

    def _is_down(self, lane: Lane) -> bool:
        return bool(lane.problem) or self._stalls[lane].seconds >= (TICK_SECONDS if lane.is_failing else self._grace)

    def _stalled_lanes(self, model: str) -> list[Lane]:
        lanes = self._models[model].lanes if model else []
        return [lane for lane in lanes if self._stalls[lane].seconds >= self._grace]

    def _waits_for_store(self, model: str) -> bool:
        return self._store.seconds >= self._grace and model in self._fetcher.waiting_models

    def _failure(self, what: str) -> Failure:
        message = f"{what} has answered nothing for over {self._grace}, and held up other requests"
        return Rejected("model_unavailable", message, retryable=True).failure

    @staticmethod
    def _report(name: str, count: int) -> None:
        if count:
            log.error("Model %s holds up other models; %d of its requests become dead letters", name, count)
