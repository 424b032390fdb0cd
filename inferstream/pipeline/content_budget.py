"""Counts fetched content against the memory budget.

- Content counts as part of its request, from before it is read until the request has an outcome.
- It has a pool of its own, the size of what one model must leave free of the requests' pool. A backlog of small
  requests, which fills that model's share, so leaves room for what they refer to.
- When there is no room, one request of each model is favoured and may take what it needs. The favour passes on once
  that request's sink has written its outcome, or must hold it for an earlier one. So there is always progress, and
  the excess is one request's.
"""

import threading

from inferstream.pipeline.budget import Budget, Pool
from inferstream.schemas.batch import Content, Requests


class ContentBudget:
    """Any thread may call it."""

    def __init__(self, budget: Budget, lock: threading.Condition) -> None:
        self._budget, self._lock = budget, lock
        self._pool = Pool(budget.requests.size - budget.requests.share)
        self._favoured: dict[str, Content] = {}

    def is_favoured(self, model: str, content: Content) -> bool:
        return self._favoured.get(model) is content

    def take(self, model: str, content: Content, size: int) -> bool:
        """Adds `size` bytes to `content`, if it may have them now."""
        with self._lock:
            # A request that comes back with its content goes ahead of new ones, however many outcomes wait.
            is_short = size > self._pool.room(model) or self._budget.outcomes.room(model) <= 0
            if is_short and self._favoured.setdefault(model, content) is not content:
                return False
            self._resize(model, content, content.size + size)
            return True

    def undo(self, model: str, content: Content) -> None:
        """Gives back what was taken for a file that did not arrive."""
        with self._lock:
            self._resize(model, content, sum(map(len, content.files.values())))
            if not content.size and self.is_favoured(model, content):
                del self._favoured[model]

    def drop(self, requests: Requests) -> None:
        """Frees the content of requests that will not be run again."""
        if any(requests.contents):
            with self._lock:
                for model, content in zip(requests.models, requests.contents, strict=True):
                    if content:
                        content.files = {}
                        self._resize(model, content, 0)
                self._lock.notify_all()

    def end_favour(self, requests: Requests) -> None:
        if self._favoured:
            with self._lock:
                self._favoured = {
                    model: each for model, each in self._favoured.items() if each not in requests.contents
                }

    def _resize(self, model: str, content: Content, size: int) -> None:
        change, content.size = size - content.size, size
        self._pool.add(model, change)
        self._budget.requests.add(model, change)
