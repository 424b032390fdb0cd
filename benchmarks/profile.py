"""Where a running contender spends its time: by thread from the kernel, and by line from py-spy."""

import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_VIEWS = {"gil": ("Holding the GIL", ["--gil"]), "running": ("Running, or waiting for a core", [])}


@contextmanager
def profiled(pid: int, stem: Path) -> Iterator[None]:
    """Prints the hottest threads and lines, and leaves the stacks in files that speedscope reads."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    spy = [
        Path(sys.executable).with_name("py-spy"),
        "record",
        f"--pid={pid}",
        "--format=raw",
        "--threads",
        "--nonblocking",
    ]
    before = _thread_seconds(pid)
    with ExitStack() as recorders:
        for view, (_, options) in _VIEWS.items():
            command = [*spy, *options, f"--output={stem}.{view}.txt"]
            recorder = recorders.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            recorders.callback(recorder.send_signal, signal.SIGINT)
        yield
        spent = _thread_seconds(pid) - before
    names = {}
    for view, (title, _) in _VIEWS.items():
        lines: Counter[str] = Counter()
        stacks = Path(f"{stem}.{view}.txt")
        for thread, name, line, count in re.findall(
            r"^thread \((\w+)\):? ?([^;]*);.*?([^;]*) (\d+)$", stacks.read_text(), re.M
        ):
            names[thread] = _family(name)
            lines[f"{_family(name):12.12} {line}"] += int(count)
        _print(f"{title}, of {lines.total()} samples in {stacks}", lines)
    threads: Counter[str] = Counter()
    for (thread, name), seconds in spent.items():
        threads[names.get(thread) or _family(name)] += seconds
    _print(f"CPU by thread, of {threads.total():.1f} s", threads)


def _thread_seconds(pid: int) -> Counter[tuple[str, str]]:
    seconds: Counter[tuple[str, str]] = Counter()
    with suppress(OSError, psutil.NoSuchProcess):
        for thread in psutil.Process(pid).threads():
            name = Path(f"/proc/{pid}/task/{thread.id}/comm").read_text().strip()
            seconds[str(thread.id), name] = thread.user_time + thread.system_time
    return seconds


def _family(thread: str) -> str:
    return re.sub(r"[-_\d]+$", "", thread)


def _print(title: str, shares: Counter[str]) -> None:
    print(
        title, *(f"{n / shares.total():8.1%} {line}" for line, n in shares.most_common(18)), sep="\n", file=sys.stderr
    )
