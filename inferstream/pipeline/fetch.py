"""Fetches the content that requests name by hash or URL."""

from collections.abc import Callable

from inferstream.schemas.config import Config
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure


class Fetcher:
    def __init__(self, config: Config, resume: Callable[[Job], None]) -> None:
        """`resume` takes a job back once it has its content or an outcome."""
        self._resume = resume

    def fetch(self, job: Job) -> None:
        job.outcome = Failure("invalid_input", "this worker has no content store and may fetch from no host")
        self._resume(job)

    def spill(self, job: Job) -> None:
        self._resume(job)

    def close(self) -> None:
        pass
