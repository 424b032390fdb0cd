"""Logging for the commands that run for long: plain or JSON, rate-limited, and free of payloads and secrets."""

import json
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from inferstream.schemas.plain import printable
from inferstream.schemas.units import Secret

_LIBRDKAFKA = "%s [%s] %s"
"""The template with which confluent-kafka passes on each line of librdkafka's."""
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")
_SENSITIVE_NAME = re.compile("auth|cookie|credential|key|pass|secret|token", re.IGNORECASE)
# Faust logs a traceback for each fault that we report, and the others quote what callers sent.
_SILENCED = ("faust", "mode", "opentelemetry.trace", "PIL")

_secrets: set[str] = set()


class RateLimit(logging.Filter):
    """Lets each statement through `burst` times in `seconds`, and the same warning once, whatever floods the worker."""

    def __init__(self, burst: int = 10, seconds: float = 30) -> None:
        super().__init__()
        self._burst, self._seconds = burst, seconds
        self._windows: dict[object, _Window] = {}
        self._warned_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        # Each of the clients says the same about each broker, over and over.
        is_chatter = record.msg == _LIBRDKAFKA
        statement = _LIBRDKAFKA if is_chatter else (record.pathname, record.lineno)
        now, text = time.monotonic(), record.getMessage()
        window = self._windows.setdefault(statement, _Window(now))
        if now - window.opened_at > self._seconds:
            window.opened_at, window.shown = now, 0
        self._warned_at = {said: at for said, at in self._warned_at.items() if now - at <= self._seconds}
        if window.shown >= (1 if is_chatter else self._burst) or text in self._warned_at:
            window.dropped += 1
            return False
        if record.levelno == logging.INFO:  # After news of a recovery, the same trouble is news too.
            self._warned_at.clear()
        elif record.levelno > logging.INFO:
            self._warned_at[text] = now
        record.dropped, window.dropped = window.dropped, 0
        window.shown += 1
        return True


class _Window(Struct):
    opened_at: float
    shown: int = 0
    dropped: int = 0


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to standard error."""

    is_json = False
    process: int | None = None
    held: list[str] | None = None

    def handle(self, record: logging.LogRecord) -> bool:
        assert self.lock
        with self.lock:  # Filters are called without it.
            return bool(super().handle(record))

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is None:
            super().emit(record)
        else:
            self.held.append(self.format(record))

    def format(self, record: logging.LogRecord) -> str:
        message, dropped = redact(record.getMessage()), getattr(record, "dropped", 0)
        stack = redact(_stack(record.exc_info[1])) if record.exc_info and record.exc_info[1] else None
        if self.is_json:
            fields = {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
                "process": self.process,
                "suppressed": dropped,
                "traceback": stack,
            }
            return json.dumps({name: value for name, value in fields.items() if value})
        parts = [
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created)),
            record.levelname.ljust(7),
            self.process and f"[{self.process}]",
            printable(message),
            dropped and f"(and {dropped} like it)",
        ]
        return " ".join(part for part in parts if part) + (f"\n{stack}" if stack else "")


_handler = _Handler()


def set_up(level: str = "info", format: str = "plain") -> None:
    """At the level debug nothing is held back: the log may then quote what Triton or a codec said of an input."""
    _handler.is_json = format == "json"
    _handler.setStream(sys.stderr)
    logging.basicConfig(handlers=[_handler], level=logging.ERROR if level == "error" else logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("inferstream").setLevel(level.upper())
    for name in _SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    if level != "debug":
        _handler.filters = [RateLimit()]
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It writes past `logging`, and each failed call says the same.


def set_process(number: int) -> None:
    """Marks each line as that of one of several processes."""
    _handler.process = number


def hold() -> None:
    """Keeps lines back until `release`, so that a set-up error can be all that is printed."""
    if not _is_debugging():
        _handler.held = []


def release(*, discard: bool = False) -> None:
    assert _handler.lock
    with _handler.lock:
        lines, _handler.held = _handler.held or [], None
        _handler.stream.write("" if discard else "".join(f"{line}\n" for line in lines))
        _handler.flush()


def hide_secrets(config: Struct) -> None:
    """Has `redact` remove each secret of `config`, should a library or a server repeat one."""
    _secrets.update(secret for secret in _find_secrets(config) if len(secret) > 5)  # Shorter ones would hit words.


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _URL_PASSWORD.sub("***@", text)


def _find_secrets(value: Any) -> Iterator[str]:
    if isinstance(value, Secret):
        yield value
    elif isinstance(value, Struct):
        for item in astuple(value):
            yield from _find_secrets(item)
    elif isinstance(value, dict):
        # Every raw option and header is typed as a secret, though most are plain words that a message may need.
        for name, item in value.items():
            if not isinstance(item, str) or len(item) >= 16 or _SENSITIVE_NAME.search(name):
                yield from _find_secrets(item)


def _stack(error: BaseException) -> str:
    """An exception's message may quote an input, so only its type and its place are told."""
    if _is_debugging():
        return "".join(traceback.format_exception(error)).rstrip()
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


def _is_debugging() -> bool:
    return logging.getLogger("inferstream").isEnabledFor(logging.DEBUG)
