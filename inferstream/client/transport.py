"""What Kafka and HTTP have in common: the calls that await a reply, their timeouts, and bounds on their bytes."""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from math import inf
from typing import Any

from msgspec import Struct

from inferstream.client.errors import DeadlineExceeded, InferenceError, TransportError
from inferstream.client.replies import Load, Result, read_reply
from inferstream.schemas.units import MiB

log = logging.getLogger("inferstream.client")

Outcome = Result | InferenceError
Headers = list[tuple[str, bytes]]

UNSENT_BYTES = 32 * MiB
_WINDOW_CALLS, _WINDOW_BYTES = 4096, 64 * MiB
_REQUEST_OVERHEAD = 1000
_TICK = 0.002


class WouldBlock(Exception):
    """A call that was told not to block has to."""


class Call(Struct, gc=False):
    """`deliver` gets any partial results, then exactly one final outcome. It is called from our threads."""

    deliver: Callable[[Any], None]
    model: str
    task: str | None
    id: str | int | None
    meta: Any
    timeout: float | None
    wants_partials: bool = False
    token: bytes = b""
    started: float = 0
    ended: float = 0
    is_expected: bool = False
    size: int = 0
    """The bytes of its request, and then of its reply if that is larger."""

    @property
    def expiry(self) -> float:
        return inf if self.timeout is None else self.started + self.timeout

    def blame(self, error: InferenceError) -> InferenceError:
        error.id, error.model, error.meta = self.id, self.model, self.meta
        return error


class Window:
    """How many of `map`'s calls may be under way: fewer once replies are slow, so that none of them times out."""

    def __init__(self, timeout: float | None, most: int | None) -> None:
        self._patience = (60 if timeout is None else timeout) / 4
        self._most = most or _WINDOW_CALLS
        self._usual_bytes = 1.0
        self.size = min(4, self._most)

    def note(self, seconds: float, size: int) -> None:
        """Takes account of a call that has ended."""
        self._usual_bytes = max(size, 0.99 * self._usual_bytes, 1)
        wanted = self.size + (1 if seconds < self._patience else -1)
        self.size = max(min(wanted, self._most, int(_WINDOW_BYTES / self._usual_bytes)), 1)


class Transport(ABC):
    """Any thread may call any method. Nothing connects, and no thread starts, before the first request."""

    load: Load | None = None

    def __init__(self) -> None:
        self._calls: dict[bytes, Call] = {}
        self._numbers, self._prefix = count(), b""
        self._unsent, self._counting, self._has_room = 0, threading.Lock(), threading.Event()
        self._next_expiry, self._alarm = inf, threading.Event()
        self._setting_up = threading.Lock()
        self._loaders = ThreadPoolExecutor(8, "inferstream-store")
        self._process = 0
        self._is_closed = False

    @abstractmethod
    def prepare(self, model: str | None, *, awaits_reply: bool, block: bool = True) -> int:
        """Connects if need be, and returns the size of the largest request for `model`. Raises `SetupError`."""

    @abstractmethod
    def send(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        """Sends the request of a call that was admitted, and calls `release` once it no longer holds `value`."""

    def publish(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        """Like `send`, for a transport whose `prepare` admits that no reply is awaited."""
        raise NotImplementedError

    def flush(self) -> None:
        """Waits for what was published."""

    def new_token(self) -> bytes:
        """Tells one call from all others, of any client."""
        return b"%s-%d" % (self._prefix, next(self._numbers))

    def admit(self, call: Call, *, block: bool) -> None:
        """Waits for room for the call's request. One that is larger than all the room goes alone."""
        size = call.size + _REQUEST_OVERHEAD
        while True:
            with self._counting:
                if not self._unsent or self._unsent + size <= UNSENT_BYTES:
                    self._unsent += size
                    return
                self._has_room.clear()
            if not block:
                raise WouldBlock
            if self._is_closed or time.monotonic() > call.expiry:
                raise TransportError(f"earlier requests are still unsent, and fill the {UNSENT_BYTES // MiB} MiB")
            self._has_room.wait(0.05)

    def release(self, request_size: int) -> None:
        with self._counting:
            self._unsent -= request_size + _REQUEST_OVERHEAD
            if not self._has_room.is_set() and self._unsent < UNSENT_BYTES // 2:
                self._has_room.set()

    def expect(self, call: Call) -> None:
        """Comes before the request is sent, so that even a reply that comes at once finds its call."""
        call.is_expected = True
        self._calls[call.token] = call
        if call.expiry < self._next_expiry:
            self._alarm.set()
        if self._is_closed:
            self.fail(call, TransportError("the client is closed"))

    def forget(self, call: Call) -> None:
        self._calls.pop(call.token, None)

    def receive(self, token: bytes, value: bytes) -> bool:
        """Takes a reply, and says whether a call awaited it: none does if it is a repeat, late or someone else's."""
        call = self._calls.get(token)
        if call is None:
            return False
        call.size = max(call.size, len(value))
        try:
            self._settle(call, read_reply(value, call.task, self.load and _refuse_to_block))
        except WouldBlock:  # The store must not hold up the replies to other calls.
            self._loaders.submit(self._receive_stored, call, value)
        return True

    def fail(self, call: Call, error: InferenceError) -> None:
        """Ends a call, unless it has ended or was forgotten."""
        if not call.is_expected or self._calls.pop(call.token, None) is not None:
            self._deliver(call, call.blame(error))

    def fail_all(self, reason: str) -> None:
        for call in list(self._calls.values()):
            self.fail(call, TransportError(reason))

    def close(self) -> None:
        self._is_closed = True
        self._alarm.set()
        self.fail_all("the client was closed before the reply came")
        self._loaders.shutdown(wait=False, cancel_futures=True)

    @property
    def _is_started_here(self) -> bool:
        return self._process == os.getpid()

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the client is closed")
        if not self._is_started_here:
            with self._setting_up:
                if not self._process:
                    self._start()
                    self._process = os.getpid()
            if not self._is_started_here:
                raise RuntimeError("this client was used before the process forked; make one in each process")

    def _start(self) -> None:
        self._prefix = os.urandom(8).hex().encode()
        threading.Thread(target=self._expire, name="inferstream-timeouts", daemon=True).start()

    def _settle(self, call: Call, outcome: Outcome) -> None:
        is_partial = type(outcome) is Result and outcome.sequence is not None
        is_wanted = call.wants_partials if is_partial else self._calls.pop(call.token, None) is not None
        if is_wanted:
            self._deliver(call, outcome)

    def _deliver(self, call: Call, outcome: Outcome) -> None:
        call.ended = time.monotonic()
        call.deliver(outcome)

    def _receive_stored(self, call: Call, value: bytes) -> None:
        def load(ref: str) -> bytes:
            assert self.load
            content = self.load(ref)
            call.size += len(content)
            return content

        try:
            self._settle(call, read_reply(value, call.task, load))
        except Exception as error:
            self.fail(call, error if isinstance(error, InferenceError) else TransportError(str(error)))

    def _expire(self) -> None:
        while not self._is_closed:
            self._alarm.clear()
            self._next_expiry = inf  # A call that comes during the sweep sets the alarm.
            now, earliest = time.monotonic(), inf
            for call in list(self._calls.values()):
                if call.expiry <= now:
                    self.fail(call, DeadlineExceeded(f"no reply within {call.timeout:g} s{self._hint()}"))
                else:
                    earliest = min(earliest, call.expiry)
            self._next_expiry = earliest
            time.sleep(max(_TICK, 10 * (time.monotonic() - now)))  # Sweeps may take a tenth of the time at most.
            self._alarm.wait(min(earliest - time.monotonic(), 3600))

    def _hint(self) -> str:
        return ""


def _refuse_to_block(ref: str) -> bytes:
    raise WouldBlock
