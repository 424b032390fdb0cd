"""A configured model: a lane for each of its versions, so that one that is broken holds up no other."""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from inferstream.config.tables import Config
from inferstream.pipeline.cache import ResultCache
from inferstream.pipeline.lane import Lane, Shared
from inferstream.pipeline.replica import Replica
from inferstream.pipeline.witness import Witness
from inferstream.schemas.batch import Outcomes, Requests, Sink, Version
from inferstream.schemas.columns import Rows, groups, pick, translate
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.names import quote
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError, for_callers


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
        return any(lane.is_stocked for lane in self.lanes if lane is self.default or not lane.is_failing)

    def lane_for(self, version: Version) -> Lane:
        return self._by_version.get(_key(version), self._unsorted)

    def add(self, requests: Requests, sink: Sink) -> None:
        """Needs the lock."""
        for lane, rows in self._by_lane(requests.versions).items():
            if not lane.waiting and lane.is_failing and lane not in self.configured:
                self._shared.spawn(self.sort)
            lane.add(requests.take(rows), sink)

    def sort(self) -> None:
        """Opens lanes for the versions that requests name, and fails the requests for those that Triton lacks."""
        if not self._sorting.acquire(blocking=False):
            return
        try:
            while self._sort_waiting() and self._unsorted.waiting:
                pass
        finally:
            self._sorting.release()

    def count_outcomes(self, outcomes: Outcomes, rows: Rows, sign: int) -> None:
        """Adds the outputs at `rows` to the budget or, with a `sign` of -1, takes them off. Needs the lock."""
        sizes = pick(outcomes.sizes, rows)
        for lane, own in self._by_lane(pick(outcomes.requests.versions, rows)).items():
            self._shared.budget.outcomes.add(lane.name, sign * sum(pick(sizes, own)))
        for lane in self.lanes:
            lane.dispatch()

    def _by_lane(self, versions: Sequence[Version]) -> dict[Lane, Rows]:
        return groups(translate(versions, self.lane_for))

    def _sort_waiting(self) -> bool:
        """Returns whether Triton answered. Its answer may be out of date for a request that came after the question."""
        with self._shared.lock:
            down = [lane for lane in self.lanes if lane.problem and lane not in self.configured]
            waiting = {lane: set(lane.waiting) for lane in (self._unsorted, *down)}
        loaded = self._loaded_versions() if any(waiting.values()) else set()
        if not loaded:
            return False
        versions = {version for batches in waiting.values() for requests in batches for version in requests.versions}
        failures = {version: self._bring_up(_key(version), loaded) for version in versions}

        def is_decided(lane: Lane, requests: Requests) -> Sequence[object]:
            if requests not in waiting[lane]:
                return ()
            return [lane is self._unsorted or failures[version] for version in requests.versions]

        for lane in waiting:
            with self._shared.lock:
                decided = lane.hand_over(partial(is_decided, lane))
                refused, accepted = decided.split([failures[version] for version in decided.versions])
                for target, rows in self._by_lane(accepted.versions).items():
                    target.resume(accepted.take(rows))
            if refused:
                self._shared.settle(Outcomes.unserved(refused, [failures[version] for version in refused.versions]))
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
