"""Moves the memory of a busy process into huge pages.

The objects of the requests under way are spread over thousands of small pages, more than the CPU keeps the addresses
of. Looking one up is slow, above all in a virtual machine.
"""

import ctypes
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

_MADV_COLLAPSE = 25  # Linux 6.1; earlier ones refuse it, which does no harm.
_SAMPLE_SECONDS, _LONGEST_REST_SECONDS = 0.2, 30
_MAPPING = re.compile(rb"\n(\w+)-\w+ rw-p 0+ 00:00 0 .*\nSize: +(\d{4,}) kB\n.*\n.*\nRss: +(\d+)")
"""Private memory of a megabyte or more."""


def use_huge_pages() -> None:
    """Only where Linux gives them on request. Elsewhere it does so unasked, or has been told not to."""
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            threading.Thread(target=_collapse_while_busy, name="huge-pages", daemon=True).start()


def collapse() -> None:
    """Leaves out sparse memory, such as a stack, whose gaps a huge page would fill."""
    madvise = ctypes.CDLL(None).madvise
    for start, size, resident in _MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
        if int(resident) > 0.75 * int(size):
            madvise(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(size) * 1024), _MADV_COLLAPSE)


def _collapse_while_busy() -> None:
    rest = _SAMPLE_SECONDS
    while True:
        before = time.process_time()
        time.sleep(_SAMPLE_SECONDS)
        if time.process_time() - before > 0.7 * _SAMPLE_SECONDS:
            collapse()
            time.sleep(rest)
            rest = min(2 * rest, _LONGEST_REST_SECONDS)
