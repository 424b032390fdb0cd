"""Tells a Unix time in milliseconds from one in another unit, which would always, or never, have passed."""

import time

from inferstream.schemas.messages import Rejected

EARLIEST_MS, LATEST_MS = 10**11, 10**14
"""The years 1973 and 5138. Any time between them is in milliseconds."""


def check_milliseconds(name: str, value: float | None) -> None:
    """A later time passes unless it is about now in a finer unit, since callers write the largest integer for never."""
    if value is None or EARLIEST_MS <= value < LATEST_MS:
        return
    units = {"seconds": 1, "microseconds": 10**6, "nanoseconds": 10**9}
    alike = [unit for unit, scale in units.items() if 0.9 < value / scale / time.time() < 1.1]
    if alike or not value >= EARLIEST_MS:
        mistake = f"one in {alike[0]}" if alike else "a duration, or seconds"
        raise Rejected("malformed_request", f"{name} is a Unix time in milliseconds, but {value} looks like {mistake}")
