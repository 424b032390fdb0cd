"""What a check says."""

from typing import Literal

from msgspec import Struct

from inferstream.errors import one_line


class Finding(Struct, frozen=True):
    """A `fault` keeps requests from being answered. A `warning` may be meant."""

    status: Literal["ok", "warning", "fault"]
    subject: str
    message: str
    """Unless all is well, the cause and then the remedy."""


def ok(subject: str, message: str) -> Finding:
    return Finding("ok", subject, message)


def warning(subject: str, message: object) -> Finding:
    return Finding("warning", subject, one_line(message))


def fault(subject: str, message: object) -> Finding:
    return Finding("fault", subject, one_line(message))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
