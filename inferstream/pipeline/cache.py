"""Remembers one model's results.

Before each batch Triton is asked which version would answer it, so a result is never given for another. Its count of
answered calls shows a model that was loaded again under the same number, for it then starts from 0.
"""

import hashlib
import io
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from msgspec import Raw
from tritonclient.grpc import service_pb2

from inferstream.pipeline.faults import Wait
from inferstream.pipeline.results import Answer, Results
from inferstream.pipeline.runner import Runner
from inferstream.schemas.batch import Row
from inferstream.schemas.columns import Rows
from inferstream.telemetry import metrics
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError, Unavailable

_ENTRY_OVERHEAD = 500
"""The bytes that a key and its place in the cache take."""

Place = tuple[Endpoint, str, str]
"""A server, a model's name there, and a version or "" for the latest."""


class ResultCache:
    """The replicas of a model share it, and any thread may call it."""

    def __init__(self, name: str, size: int) -> None:
        # A pickle's size is known, and no reply can change it. Only what this process made is ever unpickled.
        self._results: LRUCache[object, bytes] = LRUCache(size, lambda result: len(result) + _ENTRY_OVERHEAD)
        self._hits, self._misses = metrics.CACHE.labels(name, "hit"), metrics.CACHE.labels(name, "miss")
        self._lock = threading.Lock()
        self._epoch = 0
        """It is part of each key, so that a result under way while the cache is emptied is never found."""
        self._calls: dict[Place, int] = {}
        """How many calls each is known to have answered."""
        self._steps: dict[Place, list[Place]] = {}

    def serve(self, runner: Runner, results: Results, rows: Rows, run: Callable[[Rows], Wait | None]) -> Wait | None:
        """Gives `rows` their remembered results, has `run` serve the others, and remembers theirs."""
        place = (runner.endpoint, runner.target.name, runner.target.version)
        versions = self._versions(place)
        state, version = (self._epoch, *versions.values()), versions[place]
        digests = [_digest_if_repeatable(runner, request) for request in results.requests.take(rows)]
        keys = {row: (state, digest) for row, digest in zip(rows, digests, strict=True) if digest}
        with self._lock:
            found = {row: self._results[key] for row, key in keys.items() if key in self._results}
        if found:
            outputs, sizes = zip(*map(pickle.loads, found.values()), strict=True)
            results.add(Answer(list(found), outputs, sizes, version))
        self._hits.inc(len(found))
        if len(found) == len(rows):
            return None
        remembered = len(results.answers)
        wait = run([row for row in rows if row not in found])
        answers = results.answers[remembered:]
        settled = set(results.failures).union(*(answer.rows for answer in answers))
        self._misses.inc(len(settled.intersection(keys)))
        for answer in answers:
            for row, output, size in zip(answer.rows, answer.outputs, answer.sizes, strict=True):
                if row in keys and answer.version == version:
                    self._keep(keys[row], output, size)
        if answers:
            with self._lock:
                self._calls |= {used: self._calls[used] or 1 for used in versions}
        return wait

    def _keep(self, key: object, output: object, size: int) -> None:
        # It may be larger than the cache or, from a user's codec, of a type that pickle refuses.
        with suppress(ValueError, TypeError, AttributeError, RecursionError, pickle.PicklingError):
            result = pickle.dumps((output, size), pickle.HIGHEST_PROTOCOL)
            with self._lock:
                self._results[key] = result

    def _versions(self, place: Place) -> dict[Place, str]:
        """The version that would answer now and, for an ensemble, those of its steps."""
        endpoint, name, version = place
        before = self._calls.get(place, 0)  # It is read first, since other threads may ask later and hear sooner.
        loaded = _ask(endpoint, "ModelStatistics", service_pb2.ModelStatisticsRequest(name=name, version=version))
        latest = max(loaded.model_stats, key=lambda statistics: int(statistics.version), default=None)
        if latest is None:
            raise Unavailable(f"Triton has not loaded {name!r}")
        calls = latest.inference_stats.success.count
        with self._lock:
            self._calls[place] = calls if calls < before else max(calls, self._calls.get(place, 0))
            if calls < before:
                self._epoch += 1
                self._results.clear()
                self._steps.clear()
        if (steps := self._steps.get(place)) is None:
            config = _ask(endpoint, "ModelConfig", service_pb2.ModelConfigRequest(name=name, version=version)).config
            steps = self._steps[place] = [
                (endpoint, step.model_name, "" if step.model_version < 0 else str(step.model_version))
                for step in config.ensemble_scheduling.step
            ]
        versions = {place: latest.version}
        for step in steps:
            versions |= self._versions(step)
        return versions


def _digest_if_repeatable(runner: Runner, request: Row) -> bytes | None:
    with suppress(BaseException):  # A user's codec may raise for a request that `encode` is about to refuse.
        return _digest(request) if runner.codec.is_repeatable(request) else None
    return None


def _ask(endpoint: Endpoint, method: str, request: Any) -> Any:
    try:
        return endpoint.rpc(method, request)
    except TritonError as error:
        raise Unavailable(str(error)) from None


def _digest(request: Row) -> bytes:
    """A `ref` stands for its content, but a URL does not: a result is kept under what was fetched from it."""
    files = request.content.files if request.content else {}
    fetched = [file for address, file in files.items() if not address.startswith("sha256:")]
    input = request.input if isinstance(request.input, Raw) else _flattened(request.input)
    parts = [input, request.params, *fetched]
    digest = hashlib.sha256(repr((request.is_json, input is request.input, *map(len, parts))).encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _flattened(input: object) -> bytes:
    """Bytes that are the same for equal inputs. A pickle's memo would make them depend on which parts are shared."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True
    pickler.dump(input)
    return file.getvalue()
