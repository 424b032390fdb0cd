"""Collects garbage by bytes. Python goes by a count of objects, of which a few in a cycle can hold gigabytes."""

import ctypes
import gc
import mmap
import threading
import time
from pathlib import Path

_SIZES = Path("/proc/self/statm")
_SECONDS, _IDLE_SECONDS = 0.05, 0.25
_SHORTEST_REST, _LONGEST_REST = 0.25, 30.0


def collect_when_large(limit: int) -> None:
    """From now on, collects whenever the process has grown by most of `limit` bytes. Only on Linux."""
    if _SIZES.exists():
        threading.Thread(target=_watch, args=(limit,), name="garbage", daemon=True).start()


def _watch(limit: int) -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", int)  # Only glibc has it, or needs it.
    size = left = _resident()
    pause = _SECONDS
    usual, rest, due_at = left + limit * 3 // 4, _SHORTEST_REST, 0.0
    while True:
        began = time.process_time()
        time.sleep(pause)
        longest = _IDLE_SECONDS if time.process_time() - began < pause / 10 else _SECONDS
        before, size = size, _resident()
        pause = _SECONDS / 20 if abs(size - before) > limit // 64 else min(2 * pause, longest)
        if size > usual and (size > left + limit // 8 or time.monotonic() > due_at):
            gc.collect()
            trim(0)
            left = _resident()
            # What is left may be in use for good, by a cache or a tokenizer.
            rest = _SHORTEST_REST if size - left > limit // 32 else min(2 * rest, _LONGEST_REST)
            due_at = time.monotonic() + rest


def _resident() -> int:
    return int(_SIZES.read_bytes().split()[1]) * mmap.PAGESIZE
