"""One batch under way: the memory that it holds."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from inferstream.errors import Interruption
from inferstream.pipeline.budget import Budget
from inferstream.schemas.batch import NO_REQUESTS, Requests

_OVERDRAFT_SECONDS = 5
"""How long a batch that does not fit waits for what is beyond its own lane's control, such as a model that hangs."""


class Abandoned(Interruption):
    """The slot's requests have been failed while it waited."""


class Slot:
    """The thread that serves the batch calls it. `release` and `abandon` need the pipeline's lock."""

    def __init__(
        self, requests: Requests, lane: str, estimate: int, share: int, budget: Budget, lock: threading.Condition
    ) -> None:
        """Counts `estimate` bytes of work against `lane`. Once the outputs take `share` bytes, the slot is full."""
        self.requests = requests
        self.produced = 0
        """The bytes of the outputs so far."""
        self.responses = 0
        self._lane, self._estimate, self._share, self._budget, self._lock = lane, estimate, share, budget, lock
        self._extra = 0
        self._waiting_since: float | None = None
        self._is_abandoned = False
        self._state_lock = threading.Lock()
        budget.work.add(lane, estimate)

    @property
    def is_full(self) -> bool:
        return self.produced > self._share

    def reserve(self, extra: int) -> None:
        """Waits until it may hold `extra` bytes above the estimate. One slot at a time may overdraw the pool."""
        more, budget, began = extra - self._extra, self._budget, time.monotonic()
        if more <= 0:
            return
        with self.waiting(), self._lock:
            while more > budget.work.room(self._lane) and self not in budget.overdrafts:
                is_clear = not budget.overdrafts and budget.outcomes.room(self._lane) > 0
                has_waited = time.monotonic() - began > _OVERDRAFT_SECONDS
                if is_clear or (has_waited and self._lane not in budget.overdrafts.values()):
                    budget.overdrafts[self] = self._lane
                else:
                    self._lock.wait(0.5)
            budget.work.add(self._lane, more)
            self._extra = extra

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Surrounds a wait that may never end. Raises `Abandoned` after it."""
        outer, self._waiting_since = self._waiting_since, time.monotonic()
        try:
            yield
        finally:
            with self._state_lock:
                self._waiting_since = outer
            if self._is_abandoned:
                raise Abandoned

    def has_waited(self, seconds: float) -> bool:
        since = self._waiting_since
        return since is not None and time.monotonic() - since >= seconds

    def abandon(self) -> Requests:
        """Takes the requests away if the slot is waiting. Its call goes on, and shows when the model is back."""
        with self._state_lock:
            if self._is_abandoned or self._waiting_since is None:
                return NO_REQUESTS
            self._is_abandoned = True
        return self.requests

    def release(self) -> None:
        self._budget.work.add(self._lane, -self._estimate - self._extra)
        self._budget.overdrafts.pop(self, None)
