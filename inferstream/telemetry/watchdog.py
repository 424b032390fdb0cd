"""Finds threads that have crashed, or stopped in our own code or a codec's rather than to wait for a server."""

import os
import time
from collections.abc import Callable
from threading import Thread, Timer, current_thread
from typing import Any

_working: dict[Thread, tuple[str, float]] = {}


def guard(on_crash: Callable[[BaseException], None], work: Callable[..., object], *arguments: Any) -> None:
    """Runs `work` where nobody waits for it, so that a fault there stops the worker and not just one thread."""
    try:
        work(*arguments)
    except BaseException as error:
        on_crash(error)


def beat(what: str = "") -> None:
    """Says that this thread gets on with `what`, by default its own loop, and will soon call `beat` or `rest` again."""
    _working[current_thread()] = what, time.monotonic()


def rest() -> None:
    """Says that this thread may now wait for any length of time."""
    _working.pop(current_thread(), None)


def stuck(seconds: float) -> str | None:
    """What has made no progress for that long, if anything."""
    for thread, (what, since) in _working.copy().items():
        if not thread.is_alive():
            _working.pop(thread, None)
        elif time.monotonic() - since > seconds:
            return what or f"the {thread.name}"
    return None


def exit_soon(status: int) -> None:
    """Ends the process if it has not ended by itself in a moment: Python would wait for a stuck thread for ever."""
    timer = Timer(3, os._exit, [status])
    timer.daemon = True
    timer.start()
