"""Steps on standard error: spinners on a terminal, plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_INSTANT = 0.3


class Steps(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True, highlight=False)
        columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        super().__init__(*columns, console=console, transient=True, disable=not console.is_interactive)

    @contextmanager
    def step(self, description: str) -> Iterator[None]:
        """Show `description` while the block runs, in any thread. A step that takes no time leaves no trace."""
        started = time.monotonic()
        task = self.add_task(description, total=None)
        announcement = Timer(_INSTANT, self.console.print, [f"  {description}..."])
        if self.disable:
            announcement.start()
        try:
            yield
        finally:
            announcement.cancel()
            self.remove_task(task)
        if (seconds := time.monotonic() - started) > _INSTANT:
            self.console.print(f"[green]✓[/] {description} [dim]{seconds:.1f} s")
