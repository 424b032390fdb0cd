"""How many of `map`'s calls may be under way."""

from inferstream.schemas.units import MiB

_MOST_CALLS = 4096
_MOST_BYTES = 64 * MiB


class Window:
    """It grows while replies are quick and shrinks once they are not, so that a slow model times nothing out."""

    def __init__(self, timeout: float | None, most: int | None) -> None:
        self._patience = (60 if timeout is None else timeout) / 4
        self._most = most or _MOST_CALLS
        self._usual_bytes = 1.0
        self.size = min(4, self._most)

    def note(self, seconds: float, size: int) -> None:
        """Takes account of a call that has ended."""
        self._usual_bytes = max(size, 0.99 * self._usual_bytes, 1)
        wanted = self.size + (1 if seconds < self._patience else -1)
        self.size = max(min(wanted, self._most, int(_MOST_BYTES / self._usual_bytes)), 1)
