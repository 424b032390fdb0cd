"""Counts fetched content against the memory budget.

- Content counts as part of its request, from before it is read until the request has an outcome.
- It has a pool of its own, the size of what one model must leave free of the requests' pool. A backlog of small
  requests, which fills that model's share, so leaves room for what they refer to.
- When there is no room, one job of each model is favoured and may take what it needs. The favour passes on once that
  job is released, or waits in the ledger for an earlier one. So there is always progress, and the excess is one job's.
"""

import threading

from inferstream.pipeline.budget import Budget, Pool
from inferstream.schemas.job import Job


class Allowance:
    """Any thread may call it."""

    def __init__(self, budget: Budget, lock: threading.Condition) -> None:
        self._budget, self._lock = budget, lock
        self._pool = Pool(budget.requests.size - budget.requests.share)
        self._taken: dict[Job, int] = {}
        self._favoured: dict[str, Job] = {}

    def is_favoured(self, job: Job) -> bool:
        return self._favoured.get(job.model) is job

    def take(self, job: Job, size: int) -> bool:
        """Adds `size` bytes to `job`, if it may have them now."""
        with self._lock:
            # A job that comes back with its content goes ahead of new ones, however many outcomes wait to be written.
            if size > self._pool.room(job.model) or self._budget.outcomes.room(job.model) <= 0:
                favoured = self._favoured.get(job.model, job)
                if favoured is not job and not favoured.is_held:
                    return False
                self._favoured[job.model] = job
            self._hold(job, self._taken.get(job, 0) + size)
            return True

    def undo(self, job: Job) -> None:
        """Gives back what was taken for content that did not arrive."""
        with self._lock:
            self._hold(job, sum(len(content or b"") for content in (job.content or {}).values()))
            if job not in self._taken and self.is_favoured(job):
                del self._favoured[job.model]

    def drop_content(self, jobs: list[Job]) -> None:
        """Frees the content of jobs that will not be run again."""
        if self._taken:
            with self._lock:
                for job in self._taken.keys() & jobs:
                    job.content = None
                    self._hold(job, 0)
                self._lock.notify_all()

    def release(self, jobs: list[Job]) -> None:
        self.drop_content(jobs)
        if self._favoured:
            with self._lock:
                for job in set(self._favoured.values()).intersection(jobs):
                    del self._favoured[job.model]

    def _hold(self, job: Job, size: int) -> None:
        change = size - self._taken.pop(job, 0)
        if size:
            self._taken[job] = size
        job.size += change
        self._pool.add(job.model, change)
        self._budget.requests.add(job.model, change)
