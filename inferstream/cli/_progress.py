"""A build's phases as live bars on standard error. Off a terminal, a line for each main phase."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from inferstream.engines import Watcher


class LiveProgress(Watcher):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        name = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), name, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bars = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def start(self, phase: str, parent: str | None, steps: int | None) -> None:
        if steps and not parent and not self._console.is_terminal:
            self._console.print(f"{phase}...")
        self._tasks[phase] = self._bars.add_task("  " * len(self._tasks) + phase, total=steps)

    def advance(self, phase: str, done: int) -> None:
        self._bars.update(self._tasks[phase], completed=done)

    def finish(self, phase: str) -> None:
        self._bars.remove_task(self._tasks.pop(phase))

    def note(self, message: str) -> None:
        self._console.print(message)
