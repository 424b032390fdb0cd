import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import os, threading, time
from inferstream.app import affinity

affinity._cores_used = lambda: time.sleep(0.01) or load
load, cores = 0.9, os.sched_getaffinity(0)
affinity.keep_threads_together()
while len(os.sched_getaffinity(0)) > 1:
    pass
late = threading.Thread(target=time.sleep, args=[60], daemon=True)
late.start()
load = 0.1
while not os.sched_getaffinity(0) == os.sched_getaffinity(late.native_id) == cores:
    pass
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_busy_threads_share_a_core_and_all_are_let_go_when_the_work_ends():
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=30, check=False).returncode == 0


HUGE_PAGES = """
import mmap, re
from inferstream.app.huge_pages import collapse

def mebibytes(name):
    return int(re.search(name + r": +(\\d+)", open("/proc/self/smaps_rollup").read())[1]) // 1024

dense, sparse = (mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE) for _ in range(2))
sparse.madvise(mmap.MADV_DONTDUMP)  # These keep each a mapping of its own.
dense.madvise(mmap.MADV_DONTFORK)
dense[::4096], sparse[:: 2**20] = b"d" * 2**14, b"s" * 64
before = mebibytes("Rss")
collapse()
assert mebibytes("AnonHugePages") > 0 and mebibytes("Rss") < before + 32
assert dense[::4096] == b"d" * 2**14
"""
MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


@pytest.mark.skipif(not MODE.exists() or "[madvise]" not in MODE.read_text() or LINUX < (6, 1), reason="no huge pages")
def test_memory_in_use_moves_into_huge_pages_and_sparse_memory_does_not_grow():
    assert subprocess.run([sys.executable, "-c", HUGE_PAGES], timeout=30, check=False).returncode == 0
