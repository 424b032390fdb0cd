"""A configured model: a lane for each of its versions, so that one that is broken holds up no other."""

import threading
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from inferstream.pipeline.cache import ResultCache
from inferstream.pipeline.lane import Lane, Shared
from inferstream.pipeline.replica import Replica
from inferstream.pipeline.witness import Witness
from inferstream.schemas.columns import group
from inferstream.schemas.config import Config
from inferstream.schemas.job import Job, outcome_size_of
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.names import quote
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError, for_callers

Version = str | int | None


class Model:
    """A version that the configuration names is waited for. One that only a request names must be loaded already."""

    def __init__(self, name: str, config: Config, endpoints: list[Endpoint], shared: Shared) -> None:
        self.name = name
        self._config, self._table, self._endpoints, self._shared = config, config.models[name], endpoints, shared
        self._cache = ResultCache(name, self._table.cache) if self._table.cache else None
        self._by_version: dict[str, Lane] = {}
        self._unsorted = Lane(f"{name}:?", name, self._table, [], shared)
        """Holds the requests for versions that have no lane, until Triton has said which it has."""
        self._sorting = threading.Lock()
        self.lanes = [self._unsorted]
        self.default = self._by_version[""] = self._open(self._table.version)
        for version in _pinned_versions(name, config) - {self._table.version}:
            self._open(version)
        self.configured = self.lanes[1:]

    @property
    def problem(self) -> str | None:
        """Why a version that the configuration names cannot be run, if so."""
        return next(filter(None, (lane.problem for lane in self.configured)), None)

    @property
    def is_stocked(self) -> bool:
        """Needs the lock."""
        return any(lane.is_stocked for lane in self.lanes if lane is self.default or not lane.is_failing)

    def lane_for(self, version: Version) -> Lane:
        return self._by_version.get(_key(version), self._unsorted)

    def add(self, jobs: list[Job]) -> None:
        """Needs the lock. The jobs must have the same sink."""
        for lane, own in self._by_lane(jobs).items():
            if not lane.waiting and lane.is_failing and lane not in self.configured:
                self._shared.spawn(self.sort)
            lane.waiting.add(own)
            lane.dispatch()

    def sort(self) -> None:
        """Opens lanes for the versions that requests name, and fails the requests for those that Triton lacks."""
        if not self._sorting.acquire(blocking=False):
            return
        try:
            while self._sort_waiting() and self._unsorted.waiting:
                pass
        finally:
            self._sorting.release()

    def release_outcomes(self, jobs: list[Job]) -> None:
        """Needs the lock."""
        has_versions = len(self.lanes) > 2
        for lane, own in (self._by_lane(jobs) if has_versions else {self.default: jobs}).items():
            self._shared.budget.outcomes.add(lane.name, -outcome_size_of(own))
        for lane in self.lanes:
            lane.dispatch()

    def _by_lane(self, jobs: list[Job]) -> dict[Lane, list[Job]]:
        versions = [job.request.version for job in jobs]
        lanes = {version: self.lane_for(version) for version in set(versions)}
        return group(jobs, list(map(lanes.__getitem__, versions))) if len(lanes) != 1 else {lanes[versions[0]]: jobs}

    def _sort_waiting(self) -> bool:
        """Returns whether Triton answered. Its answer may be out of date for a job that came after the question."""
        with self._shared.lock:
            down = [lane for lane in self.lanes if lane.problem and lane not in self.configured]
            waiting = {lane: set(lane.waiting) for lane in (self._unsorted, *down)}
        loaded = self._loaded_versions() if any(waiting.values()) else set()
        if not loaded:
            return False
        versions = {_key(job.request.version) for jobs in waiting.values() for job in jobs}
        failures = {version: self._bring_up(version, loaded) for version in versions}
        for lane, jobs in waiting.items():
            refused = lane.hand_over({job for job in jobs if failures[_key(job.request.version)]})
            for job in refused:
                job.outcome = failures[_key(job.request.version)]
            self._shared.settle(refused)
        with self._shared.lock:
            for lane, own in self._by_lane(self._unsorted.hand_over(waiting[self._unsorted])).items():
                lane.resume(own)
        return True

    def _loaded_versions(self) -> set[str]:
        loaded: set[str] = set()
        for replica in self.default.replicas:
            with suppress(TritonError):
                loaded.update(replica.loaded_versions())
        return loaded

    def _bring_up(self, version: str, loaded: Collection[str]) -> Failure | None:
        """Returns why `version` cannot be served, if waiting would not help."""
        if version not in loaded:
            return Rejected("unknown_model", f"model {self.name!r} has no version {quote(version)} loaded").failure
        lane = self._by_version.get(version) or self._open(int(version))
        misfits = list(filter(None, [lane.probe(replica) for replica in lane.replicas if replica.problem]))
        return Rejected("unknown_model", for_callers(str(misfits[0]))).failure if misfits and lane.problem else None

    def _open(self, version: int | None) -> Lane:
        name, table = self.name, self._table
        if version != table.version:
            name, table = f"{name}:{version}", replace(table, version=version, sha256=None)
        witness, limits = Witness(name, self._shared.budget.witnesses), self._config.limits
        replicas = [Replica(self.name, table, endpoint, limits, self._cache, witness) for endpoint in self._endpoints]
        with self._shared.lock:
            lane = self._by_version[_key(version)] = Lane(name, self.name, table, replicas, self._shared)
            lane.is_draining = self._unsorted.is_draining
            self.lanes = [*self.lanes, lane]
        return lane


def _key(version: Version) -> str:
    text = "" if version is None else str(version)
    return text.lstrip("0") or text[:1]


def _pinned_versions(model: str, config: Config) -> set[int | None]:
    """Those that sources and formats give their requests."""
    mlserver = config.formats.mlserver
    versions = {source.version for source in config.sources.values() if source.model == model} - {None}
    return versions.union(mlserver.versions.get(model, {}).values() if mlserver else ())
