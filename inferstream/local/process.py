"""Servers as child processes that never outlive this one."""

import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from inferstream.errors import SetupError

HOST = "127.0.0.1"

# The guard's standard input is a pipe from this process, which closes however this process ends, SIGKILL included.
_GUARD = 'read _; kill -s KILL -- "-$1"; [ -z "$2" ] || rm -f -- "$2"*'

# Below the range that the kernel gives to outgoing connections, so that none takes a port while its server restarts.
_unused_ports = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    """A loopback port that nothing listens on, and that no earlier call returned."""
    return next(filter(is_free, _unused_ports))


def interrupt_on_signals() -> None:
    """Raise KeyboardInterrupt on SIGTERM and on a closed terminal too, so that `with` blocks stop their servers."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)


class Process:
    """A running command, in a process group of its own, with its output appended to `log`.

    When it is stopped, or this process dies, the whole group is killed and files whose paths start with `leftovers`
    are removed.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        log: Path,
        *,
        environment: Mapping[str, str] | None = None,
        directory: Path | None = None,
        leftovers: str = "",
    ) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                cwd=directory,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(self.pid), leftovers],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def running(self) -> bool:
        if self._child.poll() is None:
            return True
        self.kill()  # at once, before the group's number can pass to a stranger
        return False

    @property
    def returncode(self) -> int | None:
        return self._child.returncode

    def output(self) -> str:
        """What this run has logged so far."""
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def failure(self, what: str) -> SetupError:
        tail = "\n".join(self.output().splitlines()[-20:])
        return SetupError(f"{self.name} {what}. Its log ends:\n{tail}")

    def wait_until(self, ready: Callable[[], bool], timeout: float = 120) -> None:
        """Return once `ready()` holds. If the process ends or time runs out first, kill it and show its log."""
        deadline = time.monotonic() + timeout
        try:
            while not ready():
                if not self.running and not ready():  # a job is ready by ending
                    raise self.failure(f"exited with status {self.returncode}")
                if time.monotonic() > deadline:
                    raise self.failure(f"was not ready after {timeout:g} s")
                time.sleep(0.05)
        except BaseException:
            self.kill()
            raise

    def finish(self, timeout: float = 120) -> str:
        """Wait for a job to succeed, and return its output."""
        self.wait_until(lambda: not self.running and self.returncode == 0, timeout)
        return self.output()

    def stop(self, grace: float = 30) -> None:
        """Send SIGTERM, and kill what is left after the process ends or `grace` seconds pass."""
        try:
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(grace)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the whole group at once, as a crash would."""
        assert self._guard.stdin
        self._guard.stdin.close()
        self._child.kill()
        self._guard.wait()
        self._child.wait()


class Server:
    """Something that runs as one `Process` on a fixed port, and can be started again after it ends."""

    name: str
    port: int
    process: Process | None = None

    @property
    def pid(self) -> int:
        assert self.process, f"{self.name} was never started"
        return self.process.pid

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.running

    def launch(self) -> None:
        """Start without waiting. Does nothing to a server that is running."""
        if self.running:
            return
        if not is_free(self.port):
            raise SetupError(f"{self.name} cannot listen on port {self.port}; stop what uses it, or choose another")
        self.process = self._spawn()

    def start(self) -> None:
        """Start, and return when ready."""
        self.launch()
        assert self.process
        self.process.wait_until(self._ready)

    def stop(self) -> None:
        if self.process:
            self.process.stop()

    def kill(self) -> None:
        if self.process:
            self.process.kill()

    def _spawn(self) -> Process:
        raise NotImplementedError

    def _ready(self) -> bool:
        raise NotImplementedError
