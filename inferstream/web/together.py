"""Lets the handlers that run in one turn of the event loop share one call of a function on batches."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

A = TypeVar("A")
B = TypeVar("B")


class Together(Generic[A, B]):
    """`function` gives a result for each item. If it raises, each is tried alone, so that only the cause fails."""

    def __init__(self, function: Callable[[Sequence[A]], Sequence[B]]) -> None:
        self._function = function
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[asyncio.Future[B], A] = {}

    def __call__(self, item: A) -> asyncio.Future[B]:
        if not self._waiting:
            self._loop.call_soon(self._flush)
        result = self._loop.create_future()
        self._waiting[result] = item
        return result

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._run({future: item for future, item in waiting.items() if not future.cancelled()})

    def _run(self, waiting: dict[asyncio.Future[B], A]) -> None:
        try:
            results = self._function(list(waiting.values())) if waiting else ()
        except Exception as error:
            for future, item in waiting.items():
                if len(waiting) == 1:
                    future.set_exception(error)
                else:
                    self._run({future: item})
            return
        for future, result in zip(waiting, results, strict=True):
            future.set_result(result)
