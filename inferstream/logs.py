"""Logging for the commands that run for long."""

import logging
import time


class RateLimit(logging.Filter):
    """Lets each logging statement through `burst` times in `seconds`, so that no flood of requests fills the log."""

    def __init__(self, burst: int = 10, seconds: float = 30) -> None:
        super().__init__()
        self._burst, self._seconds = burst, seconds
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        statement, now = (record.pathname, record.lineno), time.monotonic()
        opened_at, count = self._windows.get(statement, (now, 0))
        if now - opened_at > self._seconds:
            if count > self._burst:
                record.msg = f"{record.msg} (and {count - self._burst} like it)"
            opened_at, count = now, 0
        self._windows[statement] = opened_at, count + 1
        return count < self._burst


def set_up(level: str = "info") -> None:
    handler = logging.StreamHandler()
    handler.addFilter(RateLimit())
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", handlers=[handler])
    logging.getLogger("inferstream").setLevel(level.upper())
    logging.getLogger("faust").setLevel(logging.CRITICAL)  # It would log a traceback for each fault that we report.
