"""Keeps the Python threads on one core while they can only run one at a time anyway.

Reader, lanes and writer pass each batch of small requests between them and take turns with the interpreter. Linux wakes
each on another core, which must then fetch every object from the last one's cache. That costs a tenth to a fifth of
their time.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_SAMPLE_SECONDS = 0.1
_SAMPLES_TOGETHER = 20
"""Then they are let go for one sample, and start again from the core that is free by then."""


def keep_threads_together() -> None:
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) > 1:
        threading.Thread(target=_govern, args=[cores], name="affinity", daemon=True).start()


def _govern(cores: set[int]) -> None:
    current_core = ctypes.CDLL(None).sched_getcpu
    while True:
        apart = _cores_used()
        if not 0.65 < apart < 1.05:
            time.sleep(4 * _SAMPLE_SECONDS)
            continue
        _confine([thread.native_id or 0 for thread in threading.enumerate()], {current_core()})
        # Using much less than before means that the work has run out, or that another process wants this core.
        is_worthwhile = all(_cores_used() > 0.8 * apart for _ in range(_SAMPLES_TOGETHER))
        # Threads that were started meanwhile, those of libraries too, have inherited the confinement.
        _confine([int(task.name) for task in Path("/proc/self/task").iterdir()], cores)
        if not is_worthwhile:
            time.sleep(4 * _SAMPLE_SECONDS)


def _cores_used() -> float:
    """By the Python threads, over the next sample."""
    began, before = time.monotonic(), _cpu_seconds()
    time.sleep(_SAMPLE_SECONDS)
    used = sum(seconds - before.get(thread, 0) for thread, seconds in _cpu_seconds().items())
    return used / (time.monotonic() - began)


def _cpu_seconds() -> dict[int, float]:
    seconds = {}
    for thread in filter(None, [thread.native_id for thread in threading.enumerate()]):
        with suppress(OSError):  # It has ended, which would crash `time.pthread_getcpuclockid`.
            seconds[thread] = time.clock_gettime(~thread << 3 | 6)  # Linux's id for a thread's CPU clock
    return seconds


def _confine(threads: list[int], cores: set[int]) -> None:
    for thread in threads:
        with suppress(OSError):
            os.sched_setaffinity(thread, cores)
