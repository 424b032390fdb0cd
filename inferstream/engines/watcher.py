"""How a build reports its progress."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Watcher:
    """Override what you want to see. TensorRT calls these methods from threads of its own."""

    cancelled = False
    """Set it, from any thread, to end the build as Ctrl-C does."""

    def start(self, phase: str, parent: str | None, steps: int | None) -> None:
        """A phase has begun, perhaps within another."""

    def advance(self, phase: str, done: int) -> None:
        """`done` of its steps are complete."""

    def finish(self, phase: str) -> None:
        """It has ended."""

    def note(self, message: str) -> None:
        """Something that the user should know, such as a warning from TensorRT."""
        log.warning("%s", message)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.start(name, None, None)
        try:
            yield
        finally:
            self.finish(name)
        if self.cancelled:
            raise KeyboardInterrupt
