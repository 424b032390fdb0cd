"""The counters and histograms. Each is updated once a batch at most, and no label's value comes from a caller.

Gauges cost the hot path nothing: `web.exposition` makes them from what `web.monitor` sees.
"""

import collections
import logging
import time
from functools import cache
from typing import get_args

from prometheus_client import Counter, Histogram

from inferstream.schemas.batch import Outcomes
from inferstream.schemas.columns import groups, where
from inferstream.schemas.messages import Code
from inferstream.schemas.report import Incident, Tally
from inferstream.telemetry import tracing

log = logging.getLogger(__name__)

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)

REQUESTS = Counter("inferstream_requests", "Requests answered.", ["model", "outcome"])
ERRORS = Counter("inferstream_errors", "Error events.", ["model", "code"])
RETRIES = Counter("inferstream_retries", "Requests put back to wait after a failed call.", ["model"])
CACHE = Counter("inferstream_cache", "Requests looked up in the result cache.", ["model", "result"])  # hit or miss
LOST = Counter("inferstream_lost_records", "Offsets that retention deleted before they were read.")
REWINDS = Counter("inferstream_rewinds", "Times that the worker went back to its last commit.")
FAILED_COMMITS = Counter("inferstream_failed_commits", "Commits of offsets that Kafka did not take.")
CPU_SECONDS = Counter("inferstream_cpu_seconds", "Processor time of the worker's processes.")
RESTARTS = Counter("inferstream_restarts", "Processes that were started again after a crash.")
BATCH_SIZE = Histogram("inferstream_batch_size", "Requests in one call.", ["model"], buckets=[2**n for n in range(13)])
STAGE_SECONDS = Histogram("inferstream_stage_seconds", "Time for one batch.", ["model", "stage"], buckets=_SECONDS)
DELAY_SECONDS = Histogram(
    "inferstream_delay_seconds", "From a request's timestamp to its reply, once a batch.", ["model"], buckets=_SECONDS
)

incidents: dict[tuple[str, str], Incident] = {}
"""The latest of each model and code, so that a flood of one kind hides no other."""
_tallies: dict[str, Tally] = collections.defaultdict(Tally)

# `labels` takes several times as long as a cache does.
_requests, _batch_size = cache(REQUESTS.labels), cache(BATCH_SIZE.labels)
_stage_seconds, _delay_seconds = cache(STAGE_SECONDS.labels), cache(DELAY_SECONDS.labels)


def declare(model: str) -> None:
    """Starts a model's counters at 0, without which Prometheus would miss their first rise."""
    RETRIES.labels(model)
    for outcome in "ok", "error":
        REQUESTS.labels(model, outcome)
    for code in get_args(Code):
        ERRORS.labels(model, code)


def spent(stage: str, seconds: float, model: str = "") -> None:
    """Records one batch's time in a stage. Those that all models share have no `model`."""
    _stage_seconds(model, stage).observe(seconds)
    stages = _tallies[model].stages
    stages[stage] = stages.get(stage, 0) + seconds


def called(model: str, requests: int) -> None:
    """Records a call that Triton answered."""
    _batch_size(model).observe(requests)
    tally = _tallies[model]
    tally.batches += 1
    tally.batched += requests


def answered(outcomes: Outcomes) -> None:
    """Counts outcomes whose replies have been written."""
    failures = _count_errors(outcomes.take(where(outcomes.failures))) if any(outcomes.failures) else {}
    for model, rows in groups(outcomes.requests.models).items():
        tally, failed = _tallies[model], failures.get(model, 0)
        _requests(model, "ok").inc(len(rows) - failed)
        tally.answered += len(rows)
        tally.failed += failed
        record = outcomes.requests.records[rows[len(rows) // 2]]
        if record is not None and (sent_ms := record.timestamp()[1]) > 0:
            delay = max(0.0, time.time() - sent_ms / 1000)
            _delay_seconds(model).observe(delay)
            tally.timed += len(rows)
            tally.delay += delay * len(rows)


def take_tallies() -> dict[str, Tally]:
    """What has been done since the last call, for the models that did anything."""
    global _tallies
    taken, _tallies = _tallies, collections.defaultdict(Tally)
    return dict(taken)


def _count_errors(errors: Outcomes) -> dict[str, int]:
    """An error's message may quote the input, so it goes only to the caller and into the dead letter."""
    tracing.failed(errors)
    failures: collections.Counter[str] = collections.Counter()
    kinds = [(model, each.code) for model, each in zip(errors.requests.models, errors.failures, strict=True) if each]
    latest = dict(zip(kinds, errors.requests.records, strict=True))
    for (model, code), count in collections.Counter(kinds).items():
        failures[model] += count
        ERRORS.labels(model, code).inc(count)
        _requests(model, "error").inc(count)
        record = latest[model, code]
        source = "HTTP" if record is None else f"{record.topic()}:{record.partition()}:{record.offset()}"
        incidents[model, code] = Incident(time.time(), model, code, count, source).after(incidents.get((model, code)))
        log.warning("%d x %s%s, the last from %s", count, code, model and f" for model {model}", source)
    return failures
