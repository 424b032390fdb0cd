"""Every metric. Each is updated once a batch at most, and no label's value comes from a caller."""

import collections
import logging
from operator import attrgetter

from prometheus_client import Counter, Gauge, Histogram

from inferstream.schemas.job import Job

log = logging.getLogger(__name__)

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)

REQUESTS = Counter("inferstream_requests", "Requests answered.", ["model", "outcome"])
ERRORS = Counter("inferstream_errors", "Error events.", ["model", "code"])
RETRIES = Counter("inferstream_retries", "Requests put back to wait after a failed call.", ["model"])
CACHE = Counter("inferstream_cache", "Requests looked up in the result cache.", ["model", "result"])  # hit or miss
BATCH_SIZE = Histogram("inferstream_batch_size", "Requests in one call.", ["model"], buckets=[2**n for n in range(13)])
STAGE_SECONDS = Histogram("inferstream_stage_seconds", "Time for one batch.", ["model", "stage"], buckets=_SECONDS)
MODEL_UP = Gauge("inferstream_model_up", "Whether the model can be called.", ["model"], multiprocess_mode="livemin")


def answered(jobs: list[Job], errors: list[Job]) -> None:
    """Counts jobs whose replies have been written. `errors` are those of them that failed."""
    counts = collections.Counter(map(attrgetter("model"), jobs))
    for (model, code), count in collections.Counter((job.model, job.outcome.code) for job in errors).items():
        ERRORS.labels(model, code).inc(count)
        REQUESTS.labels(model, "error").inc(count)
        counts[model] -= count
        log.warning("%s for model %r, %d times; the dead letters say more", code, model, count)
    for model, count in (+counts).items():
        REQUESTS.labels(model, "ok").inc(count)
