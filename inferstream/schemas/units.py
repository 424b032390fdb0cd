"""Configuration values that are written as text: sizes, durations and places."""

import re

KiB, MiB, GiB = 2**10, 2**20, 2**30
KAFKA_MESSAGE_LIMIT = 1_048_588
"""The bytes that a broker takes in one batch by default. It is assumed where a topic's own limit may not be read."""

_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": KiB, "MiB": MiB, "GiB": GiB}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _measure(text: object, units: dict[str, int] | dict[str, float], example: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", str(text).lower())
    scales = {unit.lower(): scale for unit, scale in units.items()}
    if not match or match[2] not in scales:
        raise ValueError(f'expected a number with a unit ({", ".join(units)}), such as "{example}", not {text!r}')
    return float(match[1]) * scales[match[2]]


class Size(int):
    """A number of bytes."""

    @classmethod
    def parse(cls, text: object) -> "Size":
        return cls(_measure(text, _BYTES, "256MiB"))

    def __str__(self) -> str:
        unit = next(unit for unit in ("GiB", "MiB", "KiB", "B") if self % _BYTES[unit] == 0)
        return f"{self // _BYTES[unit]}{unit}"


class Duration(float):
    """A number of seconds."""

    @classmethod
    def parse(cls, text: object) -> "Duration":
        return cls(_measure(text, _SECONDS, "30s"))

    def __str__(self) -> str:
        unit = next((unit for unit in "dhms" if self and self % _SECONDS[unit] == 0), "ms")
        return f"{self / _SECONDS[unit]:g}{unit}"


class Location(str):
    """A file or folder, made absolute when the configuration is read, or else a name such as a URL or a hub model."""


class Secret(str):
    """Text that stays out of any log or page that shows the configuration."""

    def __repr__(self) -> str:
        return "'***'"
