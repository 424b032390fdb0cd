import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, threading, time
from inferstream.runtime import affinity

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
