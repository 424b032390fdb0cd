"""Moments as people type them."""

import re
import time
from datetime import UTC, datetime

from inferstream.errors import SetupError
from inferstream.schemas.names import quote

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800}
_SECONDS = {name + "s": seconds for name, seconds in _UNITS.items() if len(name) > 1} | _UNITS
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-z]+) ?"
_ADVICE = "write it like 2027-01-31T14:00Z, 2027-01-31 14:00 (local time) or 2h (ago)"


def parse_time(text: str, now: float | None = None) -> int:
    """Unix time in ms, or a ValueError that names the cause. A time without a zone is this machine's local time."""
    typed, now = " ".join(text.split()), time.time() if now is None else now
    try:
        return max(0, round(_seconds(typed, now) * 1000))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{quote(typed)} {error}; {_ADVICE}") from None


def parse_span(since: str | None, until: str | None) -> tuple[int | None, int | None]:
    """Reads the options --since and --until."""
    now = time.time()

    def read(option: str, text: str | None) -> int | None:
        try:
            return None if text is None else parse_time(text, now)
        except ValueError as error:
            raise SetupError(f"{option} {error}") from None

    first, last = read("--since", since), read("--until", until)
    if first is not None and last is not None and first > last:
        raise SetupError(f"--since ({show_time(first)}) is after --until ({show_time(last)})")
    return first, last


def show_time(ms: int) -> str:
    """In UTC and to the second, in a form that `parse_time` reads."""
    last = 253_402_300_799  # Producers set timestamps as they please, and `datetime` ends with the year 9999.
    return f"{datetime.fromtimestamp(min(ms / 1000, last), UTC):%Y-%m-%dT%H:%M:%SZ}"


def _seconds(typed: str, now: float) -> float:
    lower = typed.lower()
    if lower == "now":
        return now
    if re.fullmatch(r"\d{10}(\.\d+)?", typed):
        return float(typed)
    if re.fullmatch(r"\d{13}", typed):
        return int(typed) / 1000
    if re.fullmatch(r"-?\d{1,7}(\.\d+)?", typed):
        raise ValueError("is ambiguous: it has no unit")
    if re.match(r"\d{1,2}([/.-])\d{1,2}(\1\d|$| )", typed):
        raise ValueError("is ambiguous: either the day or the month could come first")
    if re.match(r"\d{1,2}(:\d\d| ?[ap]m)", lower):
        raise ValueError("is ambiguous: it has no date")
    if re.search(r"\d ?M\b", typed):
        raise ValueError("is ambiguous: M could be minutes or months")
    relative = lower.removeprefix("-").removesuffix(" ago")
    amounts = re.findall(_AMOUNT, relative)
    if re.fullmatch(f"({_AMOUNT})+", relative) and all(unit in _SECONDS for _, unit in amounts):
        return now - sum(float(number) * _SECONDS[unit] for number, unit in amounts)
    return _absolute(typed.upper())


def _absolute(typed: str) -> float:
    typed = re.sub(r" ?(UTC|GMT|Z)$", "Z", typed)
    if zone := re.search(r"\d ?([A-Z]{3,5})$", typed):
        raise ValueError(f"is ambiguous: {zone[1]} is no offset from UTC, such as +01:00")
    typed = re.sub(r"^(\d{4})[/.-](\d\d?)[/.-](\d\d?)", lambda date: f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}", typed)
    typed = re.sub(r"[T ](\d):", r"T0\1:", re.sub(r" ([+-])", r"\1", typed))
    typed = re.sub(r"^([\d-]{10})(Z|[+-]\d\d:?\d\d)$", r"\1T00:00\2", typed)  # or the offset would pass for a time
    try:
        moment = datetime.fromisoformat(typed)
    except ValueError:
        raise ValueError("is not a time") from None
    first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
    if first < second:
        raise ValueError("is ambiguous: it came twice here, as the clocks went back")
    if first > second:
        raise ValueError("did not exist here, as the clocks went forward")
    return first
