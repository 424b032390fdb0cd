"""Runs several workers, each in a process of its own, and keeps them running.

- All accept connections on one socket. Each leaves its counters and its report in a shared folder, so that whichever
  is asked can answer for all.
- A process that crashes, or stops reporting, is started again after a pause that grows while it keeps doing so.
- A set-up error in one stops them all, since a restart would only repeat it.
- A process whose supervisor has died drains and exits.

Processes are forked, which is safe because this one has no threads and has loaded no client library.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.telemetry import logs
from inferstream.web.listener import reserve
from inferstream.web.siblings import Sibling

log = logging.getLogger(__name__)

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_STEADY_SECONDS = 60
"""A process that has run for this long is not in a loop of crashes."""
_LAST_COMMIT_SECONDS = 25
"""What a stopping process is given beyond `limits.drain`."""
_START_SECONDS = 120


class _Child:
    def __init__(self, sibling: Sibling) -> None:
        self.sibling = sibling
        self.process: BaseProcess | None = None
        self.started_at = self.due_at = self.heard_at = self.pause = 0.0
        self._stamp = 0

    def is_silent(self, seconds: float) -> bool:
        """Whether it has written no report for that long."""
        with suppress(FileNotFoundError):
            if (stamp := self.sibling.report_file.stat().st_mtime_ns) != self._stamp:
                self._stamp, self.heard_at = stamp, time.monotonic()
        return time.monotonic() - self.heard_at > seconds


class Supervisor:
    def __init__(self, config: Config, work: Callable[[Sibling], None]) -> None:
        """`work` runs in each process, until that gets SIGTERM."""
        self._config, self._work = config, work
        self._patience = config.limits.drain + _LAST_COMMIT_SECONDS
        self._is_stopping = False
        # Only this process keeps the writing end, so the pipe closes however it ends.
        self._lifeline, self._lifeline_end = os.pipe()

    def run(self, count: int) -> None:
        """Returns after SIGTERM or SIGINT, once all have drained. Raises `SetupError` if any has not."""
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        with reserve(self._config.web) as listener, TemporaryDirectory(prefix="inferstream-") as folder:
            children = [_Child(Sibling(number + 1, count, Path(folder), listener)) for number in range(count)]
            try:
                while not self._is_stopping:
                    for child in children:
                        self._tend(child)
                    wait([child.process.sentinel for child in children if child.process], 0.25)
            finally:
                failures = self._stop(children)
        if failures:
            raise SetupError(failures[0])

    def _tend(self, child: _Child) -> None:
        sibling, process, now = child.sibling, child.process, time.monotonic()
        if process is None:
            if now >= child.due_at:
                self._start(child)
        elif process.is_alive():
            if child.is_silent(self._config.web.stuck_after):
                log.error("Process %d is stuck, and is killed", sibling.number)
                process.kill()
                process.join()
        elif sibling.mistake_file.exists():
            raise SetupError(sibling.mistake_file.read_text())
        elif not self._is_stopping:
            sibling.report_file.unlink(missing_ok=True)
            is_looping = now - child.started_at < _STEADY_SECONDS
            child.pause = min(max(_FIRST_PAUSE, 2 * child.pause * is_looping), _LONGEST_PAUSE)
            child.process, child.due_at, child.sibling = None, now + child.pause, sibling._replace(is_restart=True)
            log.error("Process %d %s; it starts again in %g s", sibling.number, _fate(process), child.pause)

    def _start(self, child: _Child) -> None:
        child.started_at = time.monotonic()
        child.heard_at = child.started_at + _START_SECONDS
        child.process = multiprocessing.get_context("fork").Process(target=self._be_child, args=[child.sibling])
        # Or a signal could reach the child while it still has this process's handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        child.process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _stop(self, children: list[_Child]) -> list[str]:
        """Returns what went wrong."""
        running = [(child.sibling, child.process) for child in children if child.process]
        for _, process in running:
            process.terminate()
        give_up_at, failures = time.monotonic() + self._patience, []
        for sibling, process in running:
            process.join(max(0, give_up_at - time.monotonic()))
            process.kill()
            process.join()
            if sibling.mistake_file.exists():
                failures.append(sibling.mistake_file.read_text())
            elif process.exitcode not in (0, -signal.SIGTERM):  # The signal itself ends one that is still loading.
                failures.append(f"process {sibling.number} {_fate(process)} before it had drained; replies may repeat")
        return failures

    def _be_child(self, sibling: Sibling) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us all, and the supervisor passes it on.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        os.close(self._lifeline_end)
        supervisor = os.getppid()
        threading.Thread(target=self._outlive_no_one, name="lifeline", daemon=True).start()
        logs.set_process(sibling.number)
        _share_counters(sibling)
        try:
            self._work(sibling)
        except SetupError as error:
            sibling.mistake_file.write_text(str(error))
        finally:
            if os.getppid() != supervisor:
                shutil.rmtree(sibling.folder, ignore_errors=True)

    def _outlive_no_one(self) -> None:
        os.read(self._lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(self._patience)
        os._exit(1)


def _share_counters(sibling: Sibling) -> None:
    """Keeps them in files that are named by its number, so that a process that is started again counts on."""
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(sibling.folder)
    from prometheus_client import values

    values.ValueClass = values.MultiProcessValue(lambda: sibling.number)  # type: ignore[no-untyped-call]


def _fate(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
