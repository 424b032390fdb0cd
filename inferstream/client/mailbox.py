"""The way from any thread into an event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Mailbox:
    """Wakes its loop once for as many items as arrive together; `call_soon_threadsafe` would wake it for each."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._mail: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._has_rung = False

    def post(self, take: Callable[[Any], None], item: Any) -> None:
        """Has the loop call `take(item)`."""
        self._mail.append((take, item))
        if not self._has_rung:
            self._has_rung = True
            with suppress(RuntimeError):  # The loop is closed, and nobody waits.
                self.loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        self._has_rung = False
        while self._mail:
            take, item = self._mail.popleft()
            take(item)
